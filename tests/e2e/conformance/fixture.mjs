// The modern server behind the gateway. It checks no header and no envelope, so the gateway earns those passes itself.

import { createServer } from 'node:http';
import { json } from 'node:stream/consumers';

import { listen } from '../support/mock.mjs';
import { RpcError, TOOLS } from './tools.mjs';

const CACHING = { ttlMs: 0, cacheScope: 'private' };

/**
 * @param {string} method
 * @param {any} params
 * @param {import('./tools.mjs').Notify} notify
 * @returns {Promise<object>}
 */
async function resultOf(method, params, notify) {
  if (method === 'server/discover')
    return { supportedVersions: ['2026-07-28'], capabilities: { tools: {} }, ...CACHING };
  if (method === 'tools/list') {
    const tools = Object.entries(TOOLS).map(([name, { inputSchema = { type: 'object' } }]) => ({
      name,
      description: `The conformance suite's ${name}.`,
      inputSchema,
    }));
    return { tools, ...CACHING };
  }
  if (method !== 'tools/call') throw new RpcError(404, { code: -32601, message: `no method ${method}` });
  if (!Object.hasOwn(TOOLS, params.name)) throw new RpcError(400, { code: -32602, message: `no tool ${params.name}` });
  return TOOLS[params.name].run(params, notify);
}

/**
 * An answer is JSON, unless a notification comes before it.
 * @param {import('node:http').IncomingMessage} request
 * @param {import('node:http').ServerResponse} response
 */
async function answer(request, response) {
  const { id, method, params } = /** @type {any} */ (await json(request));
  /** @param {object} message */
  const encode = (message) => JSON.stringify({ jsonrpc: '2.0', ...message });
  /** @type {import('./tools.mjs').Notify} */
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
    finish(200, { id, result: { resultType: 'complete', ...(await resultOf(method, params, notify)) } });
  } catch (error) {
    if (!(error instanceof RpcError)) throw error;
    finish(error.status, { id, error: error.error });
  }
}

export const startFixture = () =>
  listen(createServer((request, response) => answer(request, response).catch((error) => response.destroy(error))));
