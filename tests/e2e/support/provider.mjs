// A real authorization server, oidc-provider, on a free loopback port.

import { generateKeyPairSync, randomBytes } from 'node:crypto';
import { createServer } from 'node:http';

import Provider from 'oidc-provider';

import { listen } from './mock.mjs';

/**
 * @typedef {{grant: string, resource?: string, access_token: string, refresh_token?: string}} Issued
 * @typedef {object} RunningProvider
 * @property {string} url
 * @property {Provider} provider
 * @property {{seconds: number}} lifetime of the access tokens issued from now on
 * @property {Issued[]} issued each answer with tokens, and the grant and resource that were asked for
 * @property {string[]} refused the error of each other answer of the token endpoint
 * @property {() => Promise<void>} stop
 */

/**
 * PKCE is required. Refresh tokens rotate, and a second use of one revokes the grant.
 * @param {import('oidc-provider').Configuration} configuration
 * @returns {Promise<RunningProvider>}
 */
export async function startProvider(configuration) {
  const server = createServer();
  const { url, stop } = await listen(server);
  const lifetime = { seconds: 3600 };
  const provider = new Provider(url, {
    clientDefaults: { id_token_signed_response_alg: 'ES256' },
    clockTolerance: 0,
    cookies: { keys: [randomBytes(16).toString('hex')] },
    findAccount: (_, accountId) => ({ accountId, claims: () => ({ sub: accountId }) }),
    jwks: { keys: [generateKeyPairSync('ec', { namedCurve: 'P-256' }).privateKey.export({ format: 'jwk' })] },
    pkce: { required: () => true },
    rotateRefreshToken: true,
    ttl: {
      AccessToken: () => lifetime.seconds,
      ClientCredentials: () => lifetime.seconds,
      ...Object.fromEntries(['Grant', 'IdToken', 'Interaction', 'RefreshToken', 'Session'].map((kind) => [kind, 3600])),
    },
    ...configuration,
  });

  /** @type {Issued[]} */
  const issued = [];
  /** @type {string[]} */
  const refused = [];
  provider.on('grant.success', ({ oidc, body }) => {
    issued.push({ grant: oidc.params?.grant_type, resource: oidc.body?.resource, .../** @type {any} */ (body) });
  });
  provider.on('grant.error', (_, error) => refused.push(error.error));
  server.on('request', provider.callback());
  return { url, provider, lifetime, issued, refused, stop };
}
