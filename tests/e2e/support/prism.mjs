// Prism, a mock that validates each request against a spec, on loopback.

import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtemp, rm, writeFile } from 'node:fs/promises';
import { request } from 'node:http';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';

import { startMock } from './mock.mjs';
import { until } from './poll.mjs';
import { local } from './program.mjs';
import { requestsOnly } from './spec.mjs';

/** Prism serves no base path. A `base_url` with a path of its own keeps the gateway from adding the spec's. */
const BASE_PATH = '/mock';
const FLAGS = ['--host', '127.0.0.1', '--port', '0', '--multiprocess=false', '--cors=false'];

/**
 * @param {string} body of Prism's answer
 * @returns {string[]}
 */
function reasonsOf(body) {
  if (!body.startsWith('{')) return [body];
  const { title, detail, validation } = JSON.parse(body);
  return validation?.map((/** @type {any} */ fault) => fault.message) ?? [`${title}: ${detail}`];
}

/**
 * @param {string} file
 * @returns {Promise<{origin: string, stop: () => Promise<string>}>} `stop` gives the end of its standard error
 */
async function launch(file) {
  const child = spawn(process.execPath, [local('node_modules/.bin/prism'), 'mock', file, ...FLAGS]);
  const closed = once(child, 'close');
  let [stdout, stderr] = ['', ''];
  child.stdout.on('data', (chunk) => (stdout = stdout.slice(-4000) + chunk));
  child.stderr.on('data', (chunk) => (stderr = stderr.slice(-4000) + chunk));
  const stop = async () => {
    child.kill('SIGKILL');
    await closed;
    return stderr;
  };
  const address = () => {
    if (child.exitCode !== null || child.signalCode !== null) throw new Error(`Prism ended:\n${stdout}${stderr}`);
    return /listening on (http:\/\/127\.0\.0\.1:\d+)\D/.exec(stdout)?.[1];
  };
  try {
    return { origin: await until('Prism to listen', address, 120), stop };
  } catch (error) {
    await stop();
    throw error;
  }
}

/**
 * The gateway calls a relay in front of Prism. It records each request as it was sent, answers with Prism's reasons
 * one to a line, and starts Prism again when a request has crashed it.
 * @param {any} spec
 * @returns {Promise<import('./mock.mjs').Mock>}
 */
export async function startPrism(spec) {
  await using setUp = new AsyncDisposableStack();
  const folder = setUp.adopt(await mkdtemp(join(tmpdir(), 'toolgate-prism-')), (path) => rm(path, { recursive: true }));
  const file = join(folder, 'spec.json');
  await writeFile(file, JSON.stringify(requestsOnly(spec)));
  let prism = await launch(file);
  setUp.defer(async () => void (await prism.stop()));

  const relay = await startMock(async ({ method, url, headers, body }) => {
    const outgoing = request(prism.origin, { method, headers, path: url.slice(BASE_PATH.length), agent: false });
    try {
      const [response] = await once(outgoing.end(body), 'response');
      const reasons = new Set(reasonsOf(await text(response)));
      return { status: response.statusCode, type: 'text/plain', body: [...reasons].join('\n') };
    } catch (error) {
      const cause = /^\w*Error: .*/m.exec(await prism.stop())?.[0] ?? error;
      prism = await launch(file);
      return { status: 500, type: 'text/plain', body: `Prism crashed: ${cause}` };
    }
  });
  setUp.defer(relay.stop);
  const running = setUp.move();
  return { url: relay.url + BASE_PATH, received: relay.received, stop: () => running.disposeAsync() };
}
