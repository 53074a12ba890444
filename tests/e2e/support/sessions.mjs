// The official TypeScript clients of both generations, connected, behind one interface where theirs differ.

import * as modern from '@modelcontextprotocol/client';
import { Client as LegacyClient } from '@modelcontextprotocol/sdk/client/index.js';
import { StreamableHTTPClientTransport as LegacyTransport } from '@modelcontextprotocol/sdk/client/streamableHttp.js';
import * as schemas from '@modelcontextprotocol/sdk/types.js';

/**
 * @typedef {import('./clients.mjs').Endpoint} Endpoint
 * @typedef {object} Options
 * @property {Record<string, any>} [capabilities]
 * @property {(params: any) => any} [elicit] answers `elicitation/create`
 * @property {(params: any) => any} [sample] answers `sampling/createMessage`
 * @property {modern.ClientExtension[]} [extensions] of a modern client
 * @typedef {object} Session
 * @property {LegacyClient | modern.Client} client
 * @property {(name: string, args?: Record<string, unknown>, options?: object) => Promise<any>} call
 * @property {(uri: string) => Promise<string[]>} subscribe gives a list that grows by the URI of each update
 * @property {() => Promise<void>} close
 */

const IDENTITY = { name: 'toolgate-e2e', version: '1.0.0' };

/** @param {string} key */
const withKey = (key) => ({ requestInit: { headers: { authorization: `Bearer ${key}` } } });

/** @type {(endpoint: Endpoint, options?: Options) => Promise<Session>} */
async function connectLegacy({ url, key }, { capabilities, elicit, sample } = {}) {
  const client = new LegacyClient(IDENTITY, { capabilities });
  if (elicit) client.setRequestHandler(schemas.ElicitRequestSchema, ({ params }) => elicit(params));
  if (sample) client.setRequestHandler(schemas.CreateMessageRequestSchema, ({ params }) => sample(params));
  await client.connect(new LegacyTransport(new URL(url), withKey(key)));
  return {
    client,
    call: (name, args = {}, options) => client.callTool({ name, arguments: args }, undefined, options),
    async subscribe(uri) {
      /** @type {string[]} */
      const updates = [];
      client.setNotificationHandler(schemas.ResourceUpdatedNotificationSchema, ({ params }) => {
        updates.push(params.uri);
      });
      await client.subscribeResource({ uri });
      return updates;
    },
    close: () => client.close(),
  };
}

/** @type {(endpoint: Endpoint, options?: Options) => Promise<Session>} */
async function connectModern({ url, key }, { capabilities, elicit, sample, extensions } = {}) {
  const client = new modern.Client(IDENTITY, {
    capabilities,
    extensions,
    versionNegotiation: { mode: { pin: '2026-07-28' } },
  });
  if (elicit) client.setRequestHandler('elicitation/create', ({ params }) => elicit(params));
  if (sample) client.setRequestHandler('sampling/createMessage', ({ params }) => sample(params));
  await client.connect(new modern.StreamableHTTPClientTransport(new URL(url), withKey(key)));
  return {
    client,
    call: (name, args = {}, options) => client.callTool({ name, arguments: args }, options),
    async subscribe(uri) {
      /** @type {string[]} */
      const updates = [];
      client.setNotificationHandler('notifications/resources/updated', ({ params }) => {
        updates.push(params.uri);
      });
      await client.listen({ resourceSubscriptions: [uri] });
      return updates;
    },
    close: () => client.close(),
  };
}

export const generations = [
  { name: 'TypeScript, legacy', version: '2025-11-25', connect: connectLegacy },
  { name: 'TypeScript, modern', version: '2026-07-28', connect: connectModern },
];
