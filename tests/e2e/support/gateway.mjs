// Runs the real toolgate binary, with its embedded PostgreSQL, on a free loopback port.

import { spawn } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { mkdtemp, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { fileURLToPath } from 'node:url';

export const binary = process.env.TOOLGATE_BIN ?? fileURLToPath(new URL('../../../target/debug/toolgate', import.meta.url));

/**
 * @typedef {object} Gateway
 * @property {string} url
 * @property {string} folder its data folder
 * @property {string} token the admin token
 * @property {() => number | undefined} pid
 * @property {() => string} stdout all that it has printed
 * @property {() => string} log all that it has logged
 * @property {(method: string, path: string, body?: unknown) => Promise<any>} admin calls `/admin/v1/<path>`, and throws on an error
 * @property {() => Promise<void>} pause stops the process and keeps its data
 * @property {() => Promise<void>} resume starts it again on the same port
 * @property {() => Promise<void>} stop stops it and deletes its data
 */

/**
 * @param {{command?: 'serve' | 'demo', flags?: string[]}} [options]
 * @returns {Promise<Gateway>}
 */
export async function startGateway({ command = 'serve', flags = ['--allow-egress', '127.0.0.0/8'] } = {}) {
  const folder = await mkdtemp(join(tmpdir(), 'toolgate-e2e-'));
  const token = randomBytes(16).toString('hex');
  const env = { TOOLGATE_NO_LOCAL_MODEL: 'true', ...process.env, DATABASE_URL: '', TOOLGATE_ADMIN_TOKEN: token, TOOLGATE_LOG_FORMAT: 'json' };
  let [address, stdout, log] = ['127.0.0.1:0', '', ''];
  /** @type {import('node:child_process').ChildProcessWithoutNullStreams} */
  let child;

  const resume = async () => {
    child = spawn(binary, [command, '--listen', address, '--data-dir', folder, '--workers', '1', ...flags], { env });
    child.stdout.on('data', (chunk) => (stdout += chunk));
    address = await new Promise((resolve, reject) => {
      createInterface(child.stderr).on('line', (line) => {
        log += `${line}\n`;
        if (line.includes('"message":"listening"')) resolve(JSON.parse(line).address);
      });
      child.on('error', reject).on('close', () => reject(new Error(`toolgate ended:\n${log}`)));
    });
  };
  const pause = async () => {
    if (child.exitCode !== null || child.signalCode !== null) return;
    child.kill('SIGTERM');
    const [code] = await once(child, 'close');
    if (code !== 0) throw new Error(`toolgate ended with ${code}:\n${log}`);
  };
  await resume();
  const url = `http://${address}`;

  return {
    url,
    folder,
    token,
    pid: () => child.pid,
    stdout: () => stdout,
    log: () => log,
    pause,
    resume,
    stop: () => pause().finally(() => rm(folder, { recursive: true, force: true })),
    admin: adminOf(url, token),
  };
}

/** @type {(url: string, token: string) => Gateway['admin']} */
export const adminOf = (url, token) => async (method, path, body) => {
  const headers = { authorization: `Bearer ${token}` };
  const response = await fetch(`${url}/admin/v1/${path}`, { method, headers, body: JSON.stringify(body) });
  const text = await response.text();
  if (!response.ok) throw new Error(`${method} ${path}: ${response.status} ${text}`);
  return JSON.parse(text);
};
