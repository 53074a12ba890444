// A real Gitea on a free loopback port. It is installed from conda-forge on first use, under target/.

import { execFile, spawn } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { existsSync } from 'node:fs';
import { mkdtemp, rm, writeFile } from 'node:fs/promises';
import { createServer } from 'node:http';
import { tmpdir } from 'node:os';
import { delimiter, join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';

import { listen } from '../e2e/support/mock.mjs';
import { until } from '../e2e/support/poll.mjs';
import { addressOf, postJson } from './people-support.mjs';

const VERSION = '1.25.5';
const PREFIX = fileURLToPath(new URL(`../../target/gitea-${VERSION}`, import.meta.url));
const PROGRAM = join(PREFIX, 'bin/gitea');

const run = promisify(execFile);

const settings = (url) => `
; CI runs as root.
I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = ${new URL(url).port}
ROOT_URL = ${url}/
OFFLINE_MODE = true
DISABLE_SSH = true
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
[security]
INSTALL_LOCK = true
[oauth2]
JWT_SIGNING_ALGORITHM = ES256
[cron.update_checker]
ENABLED = false
[log]
LEVEL = Warn
`;

/** It has an admin, `owner`, and an ordinary account for each of `names`. All have the same password. */
export async function startGitea(t, names) {
  if (!existsSync(PROGRAM)) {
    await run('micromamba', ['create', '--yes', '--quiet', '--prefix', PREFIX, '--override-channels', '--channel', 'conda-forge', `gitea=${VERSION}`]);
  }
  const folder = await mkdtemp(join(tmpdir(), 'toolgate-gitea-'));
  const { url, stop: freePort } = await listen(createServer());
  await writeFile(join(folder, 'app.ini'), settings(url));
  const paths = ['--work-path', folder, '--config', join(folder, 'app.ini')];
  const options = { cwd: folder, env: { ...process.env, HOME: folder, PATH: `${PREFIX}/bin${delimiter}${process.env.PATH}` } };
  const password = randomBytes(16).toString('hex');
  await run(PROGRAM, ['migrate', ...paths], options);
  await run(PROGRAM, ['admin', 'user', 'create', ...paths, '--admin', '--username', 'owner', '--email', addressOf('owner'), '--password', password], options);

  await freePort();
  const server = spawn(PROGRAM, ['web', ...paths], options);
  const closed = once(server, 'close');
  t.after(async () => {
    server.kill('SIGKILL');
    await closed;
    await rm(folder, { recursive: true, force: true });
  });
  let log = '';
  for (const stream of [server.stdout, server.stderr]) stream.on('data', (chunk) => (log += chunk));
  await until('Gitea', () => {
    if (server.exitCode !== null) throw new Error(`Gitea ended:\n${log}`);
    return fetch(`${url}/api/healthz`).then(({ ok }) => ok, () => false);
  });

  const tokenRequest = { name: 'tests', scopes: ['all'] };
  // A token is checked much faster than a password.
  const { sha1: token } = await postJson(`${url}/api/v1/users/owner/tokens`, tokenRequest, { authorization: `Basic ${btoa(`owner:${password}`)}` });
  const post = (path, body) => postJson(`${url}/api/v1/${path}`, body, { authorization: `Bearer ${token}` });
  for (const username of names) await post('admin/users', { username, email: addressOf(username), password, must_change_password: false });
  return { url, password, token, post };
}
