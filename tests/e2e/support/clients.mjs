// The official MCP clients behind one interface: connect, list the tools, and make some calls.

import * as modern from '@modelcontextprotocol/client';
import { Client as LegacyClient } from '@modelcontextprotocol/sdk/client/index.js';
import { StreamableHTTPClientTransport as LegacyTransport } from '@modelcontextprotocol/sdk/client/streamableHttp.js';

import { local, run } from './program.mjs';

/**
 * @typedef {{url: string, key: string}} Endpoint
 * @typedef {Record<string, unknown>} Fields
 * @typedef {{name: string, arguments: Fields, _meta?: Fields, progress?: boolean}} Call `progress` asks for it
 * @typedef {{progress: number, total?: number, message?: string}} Progress
 * @typedef {object} Report
 * @property {number} [refused] the HTTP status that kept the client from connecting
 * @property {string} [version] the protocol revision that it negotiated
 * @property {import('./agent.mjs').Tool[]} tools
 * @property {any[]} outcomes for each call its result, or `{rpcError: code}`
 * @property {Progress[]} [progress] every progress notification, in order
 */

const IDENTITY = { name: 'toolgate-e2e', version: '1.0.0' };

/**
 * @param {any} client
 * @param {any} Transport
 * @param {Endpoint} endpoint
 * @param {Call[]} calls
 * @returns {Promise<Report>}
 */
async function driveTypeScript(client, Transport, { url, key }, calls) {
  let status = 0;
  const transport = new Transport(new URL(url), {
    requestInit: { headers: { authorization: `Bearer ${key}` } },
    /** @type {typeof fetch} */
    fetch: async (...args) => {
      const response = await fetch(...args);
      status = response.status;
      return response;
    },
  });
  try {
    await client.connect(transport);
  } catch (error) {
    if (status < 400) throw error;
    return { refused: status, tools: [], outcomes: [] };
  }
  try {
    const { tools } = await client.listTools();
    const outcomes = [];
    /** @type {Progress[]} */
    const progress = [];
    for (const { progress: asks, ...call } of calls) {
      const options = asks ? { onprogress: (/** @type {Progress} */ step) => progress.push(step) } : {};
      const result =
        client instanceof LegacyClient ? client.callTool(call, undefined, options) : client.callTool(call, options);
      outcomes.push(await result.catch((/** @type {any} */ error) => ({ rpcError: error.code })));
    }
    return { version: transport.protocolVersion, tools, outcomes, progress };
  } finally {
    await client.close();
  }
}

/** @type {(venv: string, script: string, endpoint: Endpoint, calls: Call[]) => Promise<Report>} */
async function drivePython(venv, script, { url, key }, calls) {
  const input = JSON.stringify({ url, key, calls });
  const { code, stdout, stderr } = await run(local(`${venv}/bin/python`), [local(script)], { input });
  if (code !== 0) throw new Error(`the Python client failed:\n${stderr}`);
  return JSON.parse(stdout);
}

/** @type {{name: string, version: string, drive: (endpoint: Endpoint, calls: Call[]) => Promise<Report>}[]} */
export const clients = [
  {
    name: 'TypeScript, legacy',
    version: '2025-11-25',
    drive: (endpoint, calls) => driveTypeScript(new LegacyClient(IDENTITY), LegacyTransport, endpoint, calls),
  },
  {
    name: 'TypeScript, modern',
    version: '2026-07-28',
    drive(endpoint, calls) {
      const client = new modern.Client(IDENTITY, { versionNegotiation: { mode: 'auto' } });
      return driveTypeScript(client, modern.StreamableHTTPClientTransport, endpoint, calls);
    },
  },
  {
    name: 'Python',
    version: '2026-07-28',
    drive: (endpoint, calls) => drivePython('.venv', 'support/client.py', endpoint, calls),
  },
];

/** The last Python client of the legacy protocol. It reports only `outcomes`. */
export const legacyPython = {
  name: 'Python, legacy',
  version: '2025-11-25',
  /** @type {(endpoint: Endpoint, calls: Call[]) => Promise<Pick<Report, 'outcomes'>>} */
  drive: (endpoint, calls) => drivePython('legacy/.venv', 'legacy/client.py', endpoint, calls),
};
