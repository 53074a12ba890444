// Measures tool search: how often the right tool comes first or in the first five, and how much the list shrinks.

import { readFile } from 'node:fs/promises';
import { parseArgs } from 'node:util';

import { startGateway } from '../support/gateway.mjs';
import { startMock } from '../support/mock.mjs';

const USAGE = `usage: rank-tools.mjs REQUESTS.tsv SLUG=SPEC... [--misses]
  REQUESTS.tsv  on each line a request, a tab, and the right tools with spaces between them; # starts a comment
  --misses      print each request that has no right tool in its first five results`;
const WORKSPACE = 'workspaces/search';
const PREFIX = 'connection_';
const LIMIT = 5;

/**
 * @typedef {{query: string, labels: string[], where: string}} Request
 * @typedef {{mcp_url: string, key: string}} Agent
 */

/**
 * @param {string} path
 * @returns {Promise<Request[]>}
 */
async function readRequests(path) {
  const requests = (await readFile(path, 'utf8')).split('\n').flatMap((line, index) => {
    if (line.startsWith('#') || line.trim() === '') return [];
    const where = `${path}:${index + 1}`;
    const fields = line.split('\t').map((field) => field.trim());
    if (fields.length !== 2 || fields.includes('')) throw new Error(`${where}: expected a request, a tab and tools`);
    return [{ query: fields[0], labels: fields[1].split(/ +/), where }];
  });
  if (requests.length === 0) throw new Error(`${path} holds no requests`);
  return requests;
}

/**
 * @param {Agent} agent
 * @param {string} method
 * @param {object} params
 * @returns {Promise<{result: any, bytes: number}>} `bytes` counts the whole body of the answer
 */
async function ask({ mcp_url, key }, method, params) {
  const headers = { authorization: `Bearer ${key}`, 'content-type': 'application/json' };
  const body = JSON.stringify({ jsonrpc: '2.0', id: 1, method, params });
  const response = await fetch(mcp_url, { method: 'POST', headers, body });
  const text = await response.text();
  const result = response.ok && JSON.parse(text).result;
  if (!result || result.isError) throw new Error(`${method}: ${response.status} ${text}`);
  return { result, bytes: Buffer.byteLength(text) };
}

/** @param {{tools: {name: string}[]}} list */
const namesOf = ({ tools }) => tools.map(({ name }) => name);

/** @type {(part: number, whole: number, digits?: number) => string} */
const percent = (part, whole, digits = 1) => `${((100 * part) / whole).toFixed(digits)}%`;

const { values: options, positionals } = parseArgs({
  allowPositionals: true,
  options: { misses: { type: 'boolean' } },
});
const [requestsPath, ...sources] = positionals;
if (sources.length === 0 || !sources.every((source) => /^[^=]+=./.test(source))) {
  console.error(USAGE);
  process.exit(2);
}
const requests = await readRequests(requestsPath);

await using running = new AsyncDisposableStack();
const upstream = await startMock(() => ({ status: 404 }));
running.defer(upstream.stop);
const gateway = running.adopt(await startGateway(), (gateway) => gateway.stop());
await gateway.admin('PUT', WORKSPACE, {});
for (const source of sources) {
  const [slug, ...path] = source.split('=');
  const text = await readFile(path.join('='), 'utf8');
  await gateway.admin('PUT', `${WORKSPACE}/connections/${slug}`, { openapi: { text }, base_url: upstream.url });
}

const picks = { tools: [`${PREFIX}*`] };
const whole = await ask(await gateway.admin('PUT', `${WORKSPACE}/agents/plain`, picks), 'tools/list', {});
const tools = new Set(namesOf(whole.result).filter((name) => name.startsWith(PREFIX)));
const unknown = requests.flatMap(({ labels, where }) =>
  labels.filter((label) => !tools.has(label)).map((label) => `${where}: ${label} is no tool`),
);
if (unknown.length > 0) throw new Error(unknown.join('\n'));

const searcher = await gateway.admin('PUT', `${WORKSPACE}/agents/searcher`, {
  ...picks,
  tool_search: true,
  rate_limit: { per_second: requests.length, burst: requests.length + 1 },
});
const short = await ask(searcher, 'tools/list', {});

const hits = { first: 0, listed: 0 };
for (const { query, labels } of requests) {
  const search = { name: 'agnt_tools_search', arguments: { query, limit: LIMIT } };
  const { result } = await ask(searcher, 'tools/call', search);
  const found = namesOf(JSON.parse(result.content[0].text)).slice(0, LIMIT);
  const rank = found.findIndex((name) => labels.includes(name));
  if (rank === 0) hits.first++;
  if (rank >= 0) hits.listed++;
  else if (options.misses) {
    const results = found.map((name, index) => `${index + 1}. ${name}`);
    console.log([query, `wanted ${labels.join(' or ')}`, ...results].join('\n    '));
  }
}

const saved = percent(whole.bytes - short.bytes, whole.bytes, 2);
console.log(`tools: ${tools.size}`);
console.log(`top 1: ${hits.first} of ${requests.length} (${percent(hits.first, requests.length)})`);
console.log(`top ${LIMIT}: ${hits.listed} of ${requests.length} (${percent(hits.listed, requests.length)})`);
console.log(`listed bytes: ${whole.bytes} without tool_search, ${short.bytes} with it (${saved} fewer)`);
