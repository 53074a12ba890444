// The modern server behind the gateway. It checks no header and no envelope, so the gateway earns those passes itself.

import { once } from 'node:events';
import { createServer } from 'node:http';
import { json } from 'node:stream/consumers';

import { listen } from '../support/mock.mjs';
import { complete, PROMPTS } from './prompts.mjs';
import { read, RESOURCES, TEMPLATES } from './resources.mjs';
import { RpcError, text, TOOLS } from './tools.mjs';

/**
 * @typedef {import('./tools.mjs').Notify} Notify
 * @typedef {{id: unknown, notify: Notify, closed: Promise<unknown>}} Exchange
 * @typedef {Record<string, (params: any, exchange: Exchange) => object | Promise<object>>} Methods
 */

export const CACHING = { ttlMs: 0, cacheScope: 'private' };
const CAPABILITIES = {
  tools: { listChanged: true },
  prompts: { listChanged: true },
  resources: { subscribe: true },
  completions: {},
  logging: {},
};

/**
 * @template T
 * @param {Record<string, T>} items
 * @param {string} name
 */
export function named(items, name) {
  if (!Object.hasOwn(items, name)) throw new RpcError(400, { code: -32602, message: `there is no ${name}` });
  return items[name];
}

/** @returns {Methods} */
function createMethods() {
  /** @type {Set<{filter: any, notify: Notify}>} */
  const listeners = new Set();
  const editions = { tools: 1, prompts: 1 };

  /** @type {(wants: (filter: any) => boolean, method: string, params?: object) => object} */
  const announce = (wants, method, params = {}) => {
    for (const { filter, notify } of listeners) if (wants(filter)) notify(method, params);
    return { content: [text('Announced.')] };
  };
  /** @param {'tools' | 'prompts'} list */
  const change = (list) => {
    editions[list]++;
    return announce((filter) => filter[`${list}ListChanged`], `notifications/${list}/list_changed`);
  };
  /** @type {typeof TOOLS} */
  const tools = {
    ...TOOLS,
    test_trigger_tool_change: { run: () => change('tools') },
    test_trigger_prompt_change: { run: () => change('prompts') },
    test_trigger_resource_update: {
      inputSchema: { type: 'object', properties: { uri: { type: 'string' } } },
      run: ({ arguments: { uri } }) =>
        announce((filter) => filter.resourceSubscriptions?.includes(uri), 'notifications/resources/updated', { uri }),
    },
  };

  return {
    'server/discover': () => ({ supportedVersions: ['2026-07-28'], capabilities: CAPABILITIES, ...CACHING }),
    'tools/list': () => ({
      tools: Object.entries(tools).map(([name, { inputSchema = { type: 'object' } }]) => ({
        name,
        description: `The conformance suite's ${name}, edition ${editions.tools}.`,
        inputSchema,
      })),
      ...CACHING,
    }),
    'tools/call': (params, { notify }) => named(tools, params.name).run(params, notify),
    'prompts/list': () => ({
      prompts: Object.entries(PROMPTS).map(([name, prompt]) => ({
        name,
        description: `The conformance suite's ${name}, edition ${editions.prompts}.`,
        arguments: prompt.arguments,
      })),
      ...CACHING,
    }),
    'prompts/get': (params) => named(PROMPTS, params.name).get(params),
    'completion/complete': ({ argument }) => ({ completion: complete(argument.value) }),
    'resources/list': () => ({ resources: RESOURCES, ...CACHING }),
    'resources/templates/list': () => ({ resourceTemplates: TEMPLATES, ...CACHING }),
    'resources/read': ({ uri }) => ({ contents: [read(uri)], ...CACHING }),
    async 'subscriptions/listen'({ notifications }, { id, notify, closed }) {
      const _meta = { 'io.modelcontextprotocol/subscriptionId': id };
      /** @type {{filter: any, notify: Notify}} */
      const listener = { filter: notifications, notify: (method, params) => notify(method, { ...params, _meta }) };
      listener.notify('notifications/subscriptions/acknowledged', { notifications });
      listeners.add(listener);
      await closed;
      listeners.delete(listener);
      return { _meta };
    },
  };
}

/**
 * An answer is JSON, unless a notification comes before it.
 * @param {Methods} methods
 * @param {import('node:http').IncomingMessage} request
 * @param {import('node:http').ServerResponse} response
 */
async function answer(methods, request, response) {
  const { id, method, params } = /** @type {any} */ (await json(request));
  /** @param {object} message */
  const encode = (message) => JSON.stringify({ jsonrpc: '2.0', ...message });
  /** @type {Notify} */
  const notify = (method, params) => {
    if (!response.headersSent) response.writeHead(200, { 'content-type': 'text/event-stream' });
    response.write(`data: ${encode({ method, params })}\n\n`);
  };
  /** @type {(status: number, message: object) => void} */
  const finish = (status, message) => {
    if (response.headersSent) response.end(`data: ${encode(message)}\n\n`);
    else response.writeHead(status, { 'content-type': 'application/json' }).end(encode(message));
  };
  try {
    if (!Object.hasOwn(methods, method)) throw new RpcError(404, { code: -32601, message: `no method ${method}` });
    const result = await methods[method](params, { id, notify, closed: once(response, 'close') });
    finish(200, { id, result: { resultType: 'complete', ...result } });
  } catch (error) {
    if (!(error instanceof RpcError)) throw error;
    finish(error.status, { id, error: error.error });
  }
}

/** @param {Methods} methods */
export function serve(methods) {
  return listen(
    createServer((request, response) => answer(methods, request, response).catch((error) => response.destroy(error))),
  );
}

export const startFixture = () => serve(createMethods());
