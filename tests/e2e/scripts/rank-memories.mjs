// Measures memory search with the model that toolgate downloads and runs: how often a paraphrase finds its memory among a thousand.
// Its argument is `held-out`, the default, or `tuning`.

import { readFile } from 'node:fs/promises';
import { setTimeout as sleep } from 'node:timers/promises';

import { sentences } from '../memory/others.mjs';
import { deployBuiltIn } from '../support/agent.mjs';
import { startGateway } from '../support/gateway.mjs';
import { local } from '../support/program.mjs';

const [MEMORIES, TARGET] = [1000, 0.9];
const MAX_DOWNLOAD_SECONDS = 600;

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
 * @returns {Promise<number>} the share that is in the first five
 */
async function measure(title) {
  process.env.TOOLGATE_NO_LOCAL_MODEL = String(title !== 'hybrid');
  const gateway = await startGateway();
  try {
    const call = await deployBuiltIn(gateway, { memory_enabled: true });
    const deadline = Date.now() + 1000 * MAX_DOWNLOAD_SECONDS;
    while ((await call('agnt_memory_search', { query: 'ready' })).mode !== title) {
      if (Date.now() > deadline) throw new Error('the model was not loaded');
      await sleep(1000);
    }
    const store = [...memories].sort().map((content) => ({ content }));
    while (store.length > 0) await call('agnt_memory_commit', { store: store.splice(0, 10) });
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

await measure('full_text');
process.exitCode = (await measure('hybrid')) >= TARGET ? 0 : 1;
