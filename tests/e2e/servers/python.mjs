// Runs server.py, the modern server on the official Python SDK.

import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { createInterface } from 'node:readline';

import { local } from '../support/program.mjs';

/** @returns {Promise<import('./index.mjs').Server>} */
export async function startPythonServer() {
  /** @type {string[]} */
  const events = [];
  let port = '0';
  /** @type {import('node:child_process').ChildProcessWithoutNullStreams} */
  let child;

  const resume = async () => {
    let log = '';
    child = spawn(local('.venv/bin/python'), [local('servers/server.py'), port]);
    child.stderr.on('data', (chunk) => (log += chunk));
    port = await new Promise((resolve, reject) => {
      createInterface(child.stdout).on('line', (line) => {
        if (line.startsWith('port ')) resolve(line.slice('port '.length));
        else events.push(line);
      });
      child.on('error', reject).on('close', () => reject(new Error(`the Python server ended:\n${log}`)));
    });
  };
  const stop = async () => {
    if (child.exitCode !== null || child.signalCode !== null) return;
    child.kill('SIGKILL');
    await once(child, 'close');
  };
  await resume();
  return { url: `http://127.0.0.1:${port}/mcp`, events, stop, resume };
}
