// Benchmarks skills, uploads and memory search, each as a ratio or a difference within one run. It fails if one misses.

import { readFile } from 'node:fs/promises';
import { crc32 } from 'node:zlib';

import { randomFrom, sentences } from '../memory/others.mjs';
import { deployBuiltIn } from '../support/agent.mjs';
import { startGateway } from '../support/gateway.mjs';
import { startMock } from '../support/mock.mjs';
import { run } from '../support/program.mjs';
import { byTurns } from '../support/turns.mjs';

const DIMENSIONS = 384;

/** @type {Map<string, Float32Array>} */
const directions = new Map();

/**
 * A made-up embedding, which costs next to nothing: the sum of one random direction for each word.
 * @param {string} text
 */
function embed(text) {
  const sum = new Float32Array(DIMENSIONS);
  for (const word of text.toLowerCase().match(/\w+/g) ?? []) {
    const random = randomFrom(crc32(word));
    const direction = directions.get(word) ?? Float32Array.from(sum, () => random() - 0.5);
    directions.set(word, direction);
    direction.forEach((part, at) => (sum[at] += part));
  }
  return Array.from(sum, (part) => Math.round(part * 1e4) / 1e4);
}

/** @type {Record<string, (gateway: import('../support/gateway.mjs').Gateway) => Promise<[string, boolean]>>} */
const BENCHMARKS = {
  async skill(gateway) {
    const skills = { add: { description: 'Adds', source: 'export default (input: {n: number}) => input.n + 1' } };
    const call = await deployBuiltIn(gateway, { code_execution: { enabled: true, skills: ['add'] } }, { skills });
    const runSkill = async (/** @type {number} */ n) => {
      const { result } = await call('agnt_typescript_run_skill', { skill: 'add', input: { n } });
      if (result !== n + 1) throw new Error(`the skill gave ${result}`);
    };
    const [ours, node] = await byTurns(101, runSkill, () => run(process.execPath, ['-e', '']));
    const figures = `${ours.toFixed(1)} ms, and Node ${process.version} starts and exits in ${node.toFixed(1)} ms`;
    return [`a call of a trivial skill takes ${figures}: ${(ours / node).toFixed(2)}x`, ours / node < 0.25];
  },

  async upload(gateway) {
    const megabytes = async (/** @type {string} */ field) =>
      Number((await readFile(`/proc/${gateway.pid()}/status`, 'utf8')).split(`${field}:`)[1].split('kB')[0]) / 1e3;
    await gateway.admin('PUT', 'workspaces/files', {});
    const [url, headers] = [
      `${gateway.url}/admin/v1/workspaces/files/files/large`,
      { authorization: `Bearer ${gateway.token}` },
    ];
    const chunk = Buffer.alloc(1 << 20, 'toolgate');
    const body = ReadableStream.from(Array(1024).fill(chunk));
    const before = await megabytes('VmRSS');
    await fetch(url, { method: 'PUT', headers, body, duplex: 'half' });
    let size = 0;
    for await (const part of (await fetch(url, { headers })).body ?? []) size += part.length;
    if (size !== 1 << 30) throw new Error(`${size} bytes came back`);
    const growth = (await megabytes('VmHWM')) - before;
    return [`uploading and downloading 1 GB raises resident memory by at most ${growth.toFixed(0)} MB`, growth < 50];
  },

  async memory(gateway) {
    const [others, random] = [sentences(), randomFrom(2)];
    // A few rare words each, so that no two memories are the same.
    const sentence = () =>
      `${others.next().value} ${[1, 2, 3].map(() => `w${Math.floor(20_000 ** random())}`).join(' ')}`;
    const queries = Array.from({ length: 211 }, sentence);
    const searches = [];
    for (const count of [10_000, 100_000]) {
      const call = await deployBuiltIn(gateway, { memory_enabled: true });
      for (let stored = 0; stored < count; stored += 200) {
        await call('agnt_memory_commit', { store: Array.from({ length: 200 }, () => ({ content: sentence() })) });
      }
      searches.push(async (/** @type {number} */ round) => {
        const { mode, items } = await call('agnt_memory_search', { query: queries[round] });
        if (mode !== 'hybrid' || items.length !== 5) throw new Error(`a ${mode} search found ${items.length}`);
      });
    }
    const [small, large] = await byTurns(201, ...searches);
    const figures = `${large.toFixed(1)} ms among 100,000 memories and ${small.toFixed(1)} ms among 10,000`;
    return [`a search takes ${figures}: ${(large / small).toFixed(2)}x`, large / small <= 3];
  },
};

const embedder = await startMock(({ body }) => {
  embedder.received.length = 0;
  const data = JSON.parse(body.toString()).input.map((/** @type {string} */ text) => ({ embedding: embed(text) }));
  return { body: JSON.stringify({ data }) };
});
for (const name of process.argv.length > 2 ? process.argv.slice(2) : Object.keys(BENCHMARKS)) {
  const gateway = await startGateway({ flags: ['--embeddings-url', embedder.url, '--embeddings-model', 'made-up'] });
  const [figures, isMet] = await BENCHMARKS[name](gateway).finally(gateway.stop);
  console.log(`${name}: ${figures}${isMet ? '' : ', which misses the target'}`);
  if (!isMet) process.exitCode = 1;
}
await embedder.stop();
