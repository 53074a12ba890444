// A real authorization server, oidc-provider, and an API that takes its tokens.

import { generateKeyPairSync, randomBytes } from 'node:crypto';
import { createServer } from 'node:http';

import Provider from 'oidc-provider';

import { listen, startMock } from './mock.mjs';

/** The secret has characters that HTTP Basic authentication must form-encode. */
export const CLIENT = { id: 'gateway', secret: `s+c:r%t/${randomBytes(16).toString('hex')}` };

/**
 * @typedef {object} Issuer
 * @property {string} url
 * @property {{seconds: number}} lifetime of the access tokens issued from now on
 * @property {{grant: string, access_token: string, refresh_token?: string}[]} issued each answer with tokens
 * @property {string[]} refused the error of each other answer of the token endpoint
 * @property {import('./mock.mjs').Mock} api answers with the owner and scope of a live token, and else with 401
 * @property {(token: string) => Promise<void>} drop forgets one access token and leaves its grant alone
 * @property {(token: string) => Promise<void>} revoke ends a grant, by RFC 7009
 * @property {() => Promise<void>} stop
 */

/**
 * Refresh tokens rotate, and a second use of one revokes the grant.
 * @param {string} redirectUri
 * @returns {Promise<Issuer>}
 */
export async function startIssuer(redirectUri) {
  const server = createServer();
  const { url, stop } = await listen(server);
  const lifetime = { seconds: 3600 };
  const provider = new Provider(url, {
    clients: [
      {
        client_id: CLIENT.id,
        client_secret: CLIENT.secret,
        grant_types: ['authorization_code', 'refresh_token', 'client_credentials'],
        id_token_signed_response_alg: 'ES256',
        redirect_uris: [redirectUri],
      },
    ],
    clockTolerance: 0,
    cookies: { keys: [randomBytes(16).toString('hex')] },
    features: { clientCredentials: { enabled: true }, revocation: { enabled: true, allowedPolicy: () => true } },
    findAccount: (_, accountId) => ({ accountId, claims: () => ({ sub: accountId }) }),
    jwks: { keys: [generateKeyPairSync('ec', { namedCurve: 'P-256' }).privateKey.export({ format: 'jwk' })] },
    pkce: { required: () => true },
    rotateRefreshToken: true,
    scopes: ['openid', 'offline_access', 'books'],
    ttl: {
      AccessToken: () => lifetime.seconds,
      ClientCredentials: () => lifetime.seconds,
      ...Object.fromEntries(['Grant', 'IdToken', 'Interaction', 'RefreshToken', 'Session'].map((kind) => [kind, 3600])),
    },
  });

  /** @type {Issuer['issued']} */
  const issued = [];
  /** @type {string[]} */
  const refused = [];
  provider.on('grant.success', (context) => {
    issued.push({ grant: context.oidc.params?.grant_type, .../** @type {any} */ (context.body) });
  });
  provider.on('grant.error', (_, error) => refused.push(error.error));
  server.on('request', provider.callback());

  /** @param {string} token */
  const find = async (token) => (await provider.AccessToken.find(token)) ?? provider.ClientCredentials.find(token);
  const api = await startMock(async ({ headers }) => {
    const token = await find(headers.authorization?.replace(/^Bearer /, '') ?? '');
    if (!token) return { status: 401 };
    return {
      body: JSON.stringify({ owner: 'accountId' in token ? token.accountId : token.clientId, scope: token.scope }),
    };
  });

  return {
    url,
    lifetime,
    issued,
    refused,
    api,
    drop: async (token) => (await find(token))?.destroy(),
    async revoke(token) {
      const authorization = `Basic ${btoa(`${CLIENT.id}:${encodeURIComponent(CLIENT.secret)}`)}`;
      const request = { method: 'POST', headers: { authorization }, body: new URLSearchParams({ token }) };
      const response = await fetch(`${url}/token/revocation`, request);
      if (!response.ok) throw new Error(`revocation: ${response.status} ${await response.text()}`);
    },
    stop: () => api.stop().then(stop),
  };
}
