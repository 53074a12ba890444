// Clients that stay connected with their default timeouts, while a test plays the model: it calls, reads, and calls again.

import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { createInterface } from 'node:readline';

import { local } from './program.mjs';
import { generations } from './sessions.mjs';

/**
 * @typedef {import('./clients.mjs').Endpoint} Endpoint
 * @typedef {object} Caller
 * @property {(name: string, args: Record<string, unknown>, seconds?: number) => Promise<string>} call gives the text
 *   of the result or of the client's error. `seconds` replaces the timeout of an official client
 * @property {() => Promise<void>} close
 * @typedef {{name: string, open: (endpoint: Endpoint) => Promise<Caller>}} Kind
 */

/** @type {(generation: (typeof generations)[number]) => Kind} */
const typeScript = ({ name, connect }) => ({
  name,
  async open(endpoint) {
    const { call, close } = await connect(endpoint);
    return {
      call: (name, args, seconds) =>
        call(name, args, seconds ? { timeout: seconds * 1000 } : {}).then(
          (result) => result.content[0].text,
          (error) => error.message,
        ),
      close,
    };
  },
});

/** @type {(name: string, venv: string, script: string) => Kind} */
const python = (name, venv, script) => ({
  name,
  async open({ url, key }) {
    const child = spawn(local(`${venv}/bin/python`), [local(script), url, key], { env: {} });
    let log = '';
    child.stderr.on('data', (chunk) => (log += chunk));
    const closed = once(child, 'close');
    const lines = createInterface(child.stdout)[Symbol.asyncIterator]();
    const read = async () => {
      const { done, value } = await lines.next();
      if (!done) return JSON.parse(value);
      await closed;
      throw new Error(`${script} ended:\n${log}`);
    };
    await read();
    return {
      call(name, args, seconds) {
        child.stdin.write(`${JSON.stringify({ name, arguments: args, seconds })}\n`);
        return read();
      },
      async close() {
        child.kill('SIGKILL');
        await closed;
      },
    };
  },
});

export const officialClients = [
  ...generations.map(typeScript),
  python('Python, legacy', 'legacy/.venv', 'legacy/session.py'),
  python('Python, modern', '.venv', 'support/session.py'),
];

export const agentsSdks = [
  python('OpenAI Agents SDK, legacy', 'legacy/.venv', 'support/agents_sdk.py'),
  python('OpenAI Agents SDK, modern', '.venv', 'support/agents_sdk.py'),
];
