// Measures memory search with a real embedding model: how often a paraphrase finds its memory among a thousand.
// Its argument is `held-out`, the default, or `tuning`.

import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { readFile } from 'node:fs/promises';
import { createInterface } from 'node:readline';

import { sentences } from '../memory/others.mjs';
import { deployBuiltIn } from '../support/agent.mjs';
import { startGateway } from '../support/gateway.mjs';
import { local, run } from '../support/program.mjs';

const [MEMORIES, TARGET] = [1000, 0.9];
const PACKAGES = ['onnxruntime==1.*', 'tokenizers==0.22.*', 'numpy==2.*'];

/** @param {string} name */
async function readPairs(name) {
  const lines = (await readFile(local(`memory/${name}.tsv`), 'utf8')).trim().split('\n');
  return lines.filter((line) => !line.startsWith('#')).map((line) => line.split('\t'));
}
const pairs = await readPairs(process.argv[2] ?? 'held-out');
const memories = new Set(pairs.map(([memory]) => memory));
for (const others = sentences(); memories.size < MEMORIES;) memories.add(others.next().value);

/**
 * @param {string} title
 * @param {string[]} flags
 * @returns {Promise<number>} the share that is in the first five
 */
async function measure(title, flags) {
  const gateway = await startGateway({ flags });
  try {
    const call = await deployBuiltIn(gateway, { memory_enabled: true });
    const store = [...memories].sort().map((content) => ({ content }));
    while (store.length > 0) await call('agnt_memory_commit', { store: store.splice(0, 50) });
    /** @type {number[]} */
    const places = [];
    for (const [memory, query] of pairs) {
      const { mode, items } = await call('agnt_memory_search', { query, limit: 5 });
      if (mode !== title) throw new Error(`expected a ${title} search, and got a ${mode} one`);
      places.push(items.findIndex((/** @type {{content: string}} */ item) => item.content === memory));
    }
    const [first, found] = [places.filter((place) => place === 0).length, places.filter((place) => place >= 0).length];
    console.log(`${title}: of ${pairs.length} among ${MEMORIES}, ${first} came first and ${found} in the first five`);
    return found / pairs.length;
  } finally {
    await gateway.stop();
  }
}

const environment = local('memory/.venv');
for (const [program, ...args] of [
  ['python3', '-m', 'venv', environment],
  [`${environment}/bin/pip`, 'install', '--quiet', ...PACKAGES],
]) {
  const { code, stderr } = await run(program, args);
  if (code !== 0) throw new Error(stderr);
}
const embedder = spawn(`${environment}/bin/python`, [local('memory/embedder.py')]);
try {
  let log = '';
  embedder.stderr.on('data', (chunk) => (log += chunk));
  const ended = once(embedder, 'close').then(() => Promise.reject(new Error(`the embedder ended:\n${log}`)));
  const [port] = await Promise.race([once(createInterface(embedder.stdout), 'line'), ended]);
  await measure('full_text', []);
  const flags = ['--embeddings-url', `http://127.0.0.1:${port}/v1`, '--embeddings-model', 'all-MiniLM-L6-v2'];
  process.exitCode = (await measure('hybrid', flags)) >= TARGET ? 0 : 1;
} finally {
  embedder.kill();
}
