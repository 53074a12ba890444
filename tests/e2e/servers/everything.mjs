// Runs the reference server `server-everything` over HTTP.

import { spawn } from 'node:child_process';
import { once } from 'node:events';

import { linkIn, local } from '../support/program.mjs';

const PROGRAM = local('node_modules/@modelcontextprotocol/server-everything/dist/index.js');
const PATHS = { sse: '/sse', streamableHttp: '/mcp' };

/**
 * @param {keyof typeof PATHS} transport
 * @returns {Promise<{url: string, stop: () => Promise<void>}>}
 */
export async function startEverything(transport) {
  const args = ['--import', local('support/loopback.mjs'), PROGRAM, transport];
  const child = spawn(process.execPath, args, { env: { PORT: '0' } });
  let log = '';
  child.stderr.on('data', (chunk) => (log += chunk));
  const closed = once(child, 'close');
  const origin = await Promise.race([linkIn(child.stdout), closed]);
  if (typeof origin !== 'string') throw new Error(`server-everything ended:\n${log}`);
  return {
    url: origin + PATHS[transport],
    async stop() {
      child.kill('SIGKILL');
      await closed;
    },
  };
}
