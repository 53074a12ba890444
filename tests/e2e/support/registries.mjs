// What a confined `npx` or `uvx` needs to download from the registries that this machine is set to use.

import { lookup } from 'node:dns/promises';

import { local, run } from './program.mjs';

/** @param {string} url */
async function egressFlags(url) {
  const { hostname, port, protocol } = new URL(url);
  const addresses = await lookup(hostname, { all: true, family: 4 });
  return addresses.flatMap(({ address }) => [
    '--allow-egress',
    `${address}:${port || (protocol === 'http:' ? 80 : 443)}`,
  ]);
}

/** @returns {Promise<{flags: string[], npx: Record<string, string>, uvx: Record<string, string>}>} the gateway's flags, and each program's `env` */
export async function registries() {
  const [npm, pip] = await Promise.all([
    run('npm', ['config', 'get', 'registry']),
    // Only its help names the index whether or not one is configured.
    run(local('.venv/bin/pip'), ['install', '--help'], { env: { COLUMNS: '1000' } }),
  ]);
  const registry = npm.stdout.trim();
  const index = /--index-url <url>[^(]*\(default:?\s+(\S+?)\)/.exec(pip.stdout)?.[1];
  if (!index) throw new Error(`pip names no index:\n${pip.stdout}${pip.stderr}`);
  return {
    flags: (await Promise.all([registry, index].map(egressFlags))).flat(),
    npx: { npm_config_registry: registry, npm_config_audit: 'false', npm_config_update_notifier: 'false' },
    uvx: { UV_DEFAULT_INDEX: index, UV_PYTHON_DOWNLOADS: 'never' },
  };
}
