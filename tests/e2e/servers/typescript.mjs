// A legacy server on the official TypeScript SDK: it keeps sessions, and answers with SSE.

import { randomUUID } from 'node:crypto';
import { createServer } from 'node:http';
import { setTimeout as sleep } from 'node:timers/promises';

import { McpServer } from '@modelcontextprotocol/sdk/server/mcp.js';
import { StreamableHTTPServerTransport } from '@modelcontextprotocol/sdk/server/streamableHttp.js';
import { z } from 'zod';

import { listen } from '../support/mock.mjs';

/**
 * @typedef {import('node:http').IncomingMessage & {auth?: any}} Request
 * @typedef {(request: Request, response: import('node:http').ServerResponse) => Promise<boolean>} Guard
 *   sees each request first, and gives false when it has answered it
 */

/** @param {string} words */
const say = (words) => ({ content: [{ type: /** @type {const} */ ('text'), text: words }] });

/** @param {string[]} events */
function withTools(events) {
  const server = new McpServer({ name: 'typescript-fixture', version: '1.0.0' });
  /** @type {(name: string, config: any, run: (args: any, extra: any) => any) => void} */
  const tool = (name, config, run) => {
    server.registerTool(name, /** @type {{inputSchema: {}}} */ ({ inputSchema: {}, ...config }), (args, extra) => {
      events.push(`called ${name}`);
      return run(args, extra);
    });
  };

  tool('Echo-Text', { description: 'Says the text back.', inputSchema: { text: z.string() } }, ({ text }) => say(text));
  tool('getLogo', { description: 'Draws the logo.', annotations: { readOnlyHint: true } }, () => ({
    content: [{ type: 'image', mimeType: 'image/png', data: 'iVBORw0KGgoA//4=' }],
  }));
  const numbers = { inputSchema: { a: z.int(), b: z.int() }, outputSchema: { sum: z.int() } };
  tool('math.add', { description: 'Adds two numbers.', ...numbers }, ({ a, b }) => ({
    ...say(`${a + b}`),
    structuredContent: { sum: a + b },
  }));
  const region = z.string().meta({ 'x-mcp-header': 'Region' });
  tool('route', { description: 'Picks a depot.', inputSchema: { region } }, (args) => say(`via ${args.region}`));
  tool('jam', { description: 'Always fails.' }, () => ({ ...say('out of paper'), isError: true }));
  tool('count', { description: 'Reports three steps.' }, async (_, { _meta, sendNotification }) => {
    for (const progress of _meta?.progressToken === undefined ? [] : [1, 2, 3]) {
      const params = { progressToken: _meta.progressToken, progress, total: 3, message: `step ${progress}` };
      await sendNotification({ method: 'notifications/progress', params });
    }
    return say('counted');
  });
  // The SDK aborts the signal on `notifications/cancelled`, and not when the caller merely hangs up.
  tool('stall', { description: 'Takes two minutes.' }, async (_, { signal }) => {
    await sleep(120_000, undefined, { signal, ref: false }).catch(() => events.push('cancelled stall'));
    return say('done');
  });
  tool('whoami', { description: 'Names the owner of the token.' }, (_, { authInfo }) =>
    say(authInfo?.extra.owner ?? 'nobody'),
  );
  return server;
}

/**
 * @param {Guard} [guard]
 * @returns {Promise<import('./index.mjs').Server>}
 */
export async function startTypeScriptServer(guard = async () => true) {
  /** @type {string[]} */
  const events = [];
  /** @type {Map<string, StreamableHTTPServerTransport>} */
  const sessions = new Map();

  const open = async () => {
    /** @type {StreamableHTTPServerTransport} */
    const transport = new StreamableHTTPServerTransport({
      sessionIdGenerator: randomUUID,
      onsessioninitialized: (id) => void sessions.set(id, transport),
      onsessionclosed: (id) => void sessions.delete(id),
    });
    await withTools(events).connect(transport);
    return transport;
  };
  const http = createServer(async (request, response) => {
    if (!(await guard(request, response))) return;
    const id = request.headers['mcp-session-id'];
    const transport = typeof id === 'string' ? sessions.get(id) : await open();
    if (transport) await transport.handleRequest(request, response);
    else response.writeHead(404).end();
  });

  const { url, stop } = await listen(http);
  return {
    url: `${url}/mcp`,
    events,
    stop: () => stop().then(() => sessions.clear()),
    resume: async () => void (await listen(http, Number(new URL(url).port))),
  };
}
