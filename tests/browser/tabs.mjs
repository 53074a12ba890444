// Chromium's tabs over the bare DevTools protocol. Playwright makes every page look visible, so it cannot hide one.

import { spawn } from 'node:child_process';
import { EventEmitter, once } from 'node:events';
import { mkdtemp, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';

import { launchOptions } from './support.mjs';

const QUIET = ['--no-first-run', '--disable-background-networking', '--disable-component-update', '--disable-sync'];

/** Starts a browser that ends with the test, and gives the function that opens a tab in its one window. */
export async function openTabs(t) {
  const folder = await mkdtemp(join(tmpdir(), 'toolgate-chromium-'));
  const { executablePath, args } = launchOptions();
  const sandbox = process.getuid?.() === 0 ? ['--no-sandbox'] : [];
  const flags = ['--headless', '--remote-debugging-pipe', `--user-data-dir=${folder}`, ...QUIET, ...sandbox, ...args];
  const child = spawn(executablePath, [...flags, 'about:blank'], { stdio: ['ignore', 'ignore', 'ignore', 'pipe', 'pipe'] });
  const [, , , commands, output] = child.stdio;
  const exited = once(child, 'exit');
  t.after(async () => {
    child.kill();
    await exited;
    await rm(folder, { recursive: true, force: true, maxRetries: 10 });
  });

  const replies = new EventEmitter();
  let [unfinished, lastId] = ['', 0];
  output.setEncoding('utf8').on('data', (chunk) => {
    const messages = (unfinished + chunk).split('\0');
    unfinished = messages.pop();
    for (const message of messages.map((text) => JSON.parse(text))) replies.emit(String(message.id), message);
  });
  async function send(method, params, sessionId) {
    const id = ++lastId;
    commands.write(`${JSON.stringify({ id, method, params, sessionId })}\0`);
    const [{ result, error }] = await once(replies, String(id), { signal: AbortSignal.timeout(30_000) });
    if (error || result.exceptionDetails) throw new Error(`${method}: ${JSON.stringify(error ?? result.exceptionDetails)}`);
    return result;
  }

  return async (url) => {
    const { targetId } = await send('Target.createTarget', { url });
    const { sessionId } = await send('Target.attachToTarget', { targetId, flatten: true });
    return {
      show: () => send('Target.activateTarget', { targetId }),
      async evaluate(run) {
        const params = { expression: `(${run})()`, awaitPromise: true, returnByValue: true };
        return (await send('Runtime.evaluate', params, sessionId)).result.value;
      },
    };
  };
}
