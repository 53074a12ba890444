// An authorization server that knows one client, and an API that takes its tokens.

import { randomBytes } from 'node:crypto';

import { startMock } from './mock.mjs';
import { startProvider } from './provider.mjs';

/** The secret has characters that HTTP Basic authentication must form-encode. */
export const CLIENT = { id: 'gateway', secret: `s+c:r%t/${randomBytes(16).toString('hex')}` };

/**
 * @typedef {object} Issuer
 * @property {string} url
 * @property {{seconds: number}} lifetime of the access tokens issued from now on
 * @property {import('./provider.mjs').Issued[]} issued each answer with tokens
 * @property {string[]} refused the error of each other answer of the token endpoint
 * @property {import('./mock.mjs').Mock} api answers with the owner and scope of a live token, and else with 401
 * @property {(token: string) => Promise<void>} drop forgets one access token and leaves its grant alone
 * @property {(token: string) => Promise<void>} revoke ends a grant, by RFC 7009
 * @property {() => Promise<void>} stop
 */

/**
 * @param {string} redirectUri
 * @returns {Promise<Issuer>}
 */
export async function startIssuer(redirectUri) {
  const { url, provider, lifetime, issued, refused, stop } = await startProvider({
    clients: [
      {
        client_id: CLIENT.id,
        client_secret: CLIENT.secret,
        grant_types: ['authorization_code', 'refresh_token', 'client_credentials'],
        redirect_uris: [redirectUri],
      },
    ],
    features: { clientCredentials: { enabled: true }, revocation: { enabled: true, allowedPolicy: () => true } },
    scopes: ['openid', 'offline_access', 'books'],
  });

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
