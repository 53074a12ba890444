// The TypeScript server as an OAuth resource, with an authorization server that knows no client in advance.

import { errors } from 'oidc-provider';

import { startProvider } from '../support/provider.mjs';
import { startTypeScriptServer } from './typescript.mjs';

export const SCOPE = 'tools';
// Not at the well-known path, so that only the 401's `WWW-Authenticate` leads to it.
const METADATA = '/about-this-resource';

/**
 * @typedef {object} ProtectedServer
 * @property {string} url
 * @property {import('../support/provider.mjs').RunningProvider} issuer
 * @property {Record<string, any>[]} registered the metadata of each client that registered
 * @property {() => Promise<void>} stop
 */

/** @returns {Promise<ProtectedServer>} */
export async function startProtectedServer() {
  const server = await startTypeScriptServer(async (request, response) => {
    if (request.url === METADATA) {
      const metadata = { resource: server.url, authorization_servers: [issuer.url], scopes_supported: [SCOPE] };
      response.writeHead(200, { 'content-type': 'application/json' }).end(JSON.stringify(metadata));
      return false;
    }
    const token = await issuer.provider.AccessToken.find(request.headers.authorization?.replace(/^Bearer /, '') ?? '');
    if (token?.aud === server.url && token.scopes.has(SCOPE)) {
      request.auth = { extra: { owner: token.accountId } };
      return true;
    }
    const challenge = `Bearer error="invalid_token", resource_metadata="${new URL(METADATA, server.url)}"`;
    response.writeHead(401, { 'www-authenticate': challenge }).end();
    return false;
  });

  const issuer = await startProvider({
    expiresWithSession: () => false,
    features: {
      registration: { enabled: true },
      // There is no default resource: a token has this audience only if every request for it named it.
      resourceIndicators: {
        enabled: true,
        getResourceServerInfo(_, resource) {
          if (resource !== server.url) throw new errors.InvalidTarget();
          return { scope: SCOPE, audience: resource, accessTokenFormat: 'opaque' };
        },
      },
    },
    issueRefreshToken: (_, client) => client.grantTypeAllowed('refresh_token'),
    scopes: ['openid', 'offline_access', SCOPE],
  });

  /** @type {ProtectedServer['registered']} */
  const registered = [];
  issuer.provider.on('registration_create.success', (_, client) => registered.push(client.metadata()));
  return { url: server.url, issuer, registered, stop: () => server.stop().then(issuer.stop) };
}
