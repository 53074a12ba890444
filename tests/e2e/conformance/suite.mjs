// Runs the official conformance suite, and reads what it found.

import { glob, mkdtemp, readdir, readFile, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';

import { parse } from 'yaml';

import { local, run, runUntilLink } from '../support/program.mjs';

const PACKAGE = 'node_modules/@modelcontextprotocol/conformance';

/**
 * @typedef {'SUCCESS' | 'FAILURE' | 'WARNING' | 'SKIPPED' | 'INFO'} Status
 * @typedef {{id: string, status: Status, description: string, errorMessage?: string}} Check
 */

/**
 * @param {string} url
 * @param {string[]} flags
 * @returns {Promise<{code: number, output: string, scenarios: Map<string, Check[]>}>}
 */
export async function runSuite(url, flags) {
  const folder = await mkdtemp(join(tmpdir(), 'toolgate-conformance-'));
  try {
    const args = [local(`${PACKAGE}/dist/index.js`), 'server', '--url', url, '--output-dir', folder, ...flags];
    const { code, stdout, stderr } = await run(process.execPath, args);
    return { code, output: stdout + stderr, scenarios: await scenariosIn(folder) };
  } finally {
    await rm(folder, { recursive: true });
  }
}

/**
 * Runs one client scenario, in which driver.mjs makes the gateway the client.
 * @param {import('../support/gateway.mjs').Gateway} gateway
 * @param {string} revision
 * @param {string} scenario
 * @returns {Promise<{code: number, output: string, checks: Check[]}>}
 */
export async function runClientScenario(gateway, revision, scenario) {
  const folder = await mkdtemp(join(tmpdir(), 'toolgate-conformance-'));
  try {
    const args = ['--import', local('support/loopback.mjs'), local(`${PACKAGE}/dist/index.js`), 'client'];
    args.push('--scenario', scenario, '--spec-version', revision, '--output-dir', folder);
    // The suite splits the command at spaces, so it holds no absolute path.
    args.push('--command', 'node conformance/driver.mjs');
    const env = { TOOLGATE_URL: gateway.url, TOOLGATE_ADMIN_TOKEN: gateway.token };
    const { code, stdout, stderr } = await run(process.execPath, args, { cwd: local('.'), env });
    const [file] = await Array.fromAsync(glob(join(folder, '**/checks.json')));
    if (!file) throw new Error(`${scenario} did not run:\n${stdout}${stderr}`);
    return { code, output: stdout + stderr, checks: JSON.parse(await readFile(file, 'utf8')) };
  } finally {
    await rm(folder, { recursive: true });
  }
}

/**
 * @param {string} issuer
 * @param {string[]} flags
 * @param {Pick<import('../support/sign-in.mjs').SignIn, 'allow' | 'signal'>} signIn
 * @returns {Promise<Map<string, Check[]>>}
 */
export async function runAuthorizationSuite(issuer, flags, { allow, signal }) {
  const folder = await mkdtemp(join(tmpdir(), 'toolgate-conformance-'));
  try {
    const args = [
      local(`${PACKAGE}/dist/index.js`),
      'authorization',
      '--url',
      issuer,
      '--output-dir',
      folder,
      ...flags,
    ];
    const { link, finish } = await runUntilLink(process.execPath, args, signal);
    await allow(link);
    await finish();
    return await scenariosIn(folder);
  } finally {
    await rm(folder, { recursive: true });
  }
}

/**
 * @param {string} folder
 * @returns {Promise<Map<string, Check[]>>}
 */
async function scenariosIn(folder) {
  const scenarios = new Map();
  for (const name of await readdir(folder)) {
    const checks = JSON.parse(await readFile(join(folder, name, 'checks.json'), 'utf8'));
    scenarios.set(name.replace(/^(authorization-)?server-|-[\d-]{10}T[\d-]+Z$/g, ''), checks);
  }
  return scenarios;
}

/**
 * @param {string} revision
 * @param {'server' | 'client'} role
 * @returns {Promise<string[]>} the scenarios that it requires
 */
export const requiredBy = async (revision, role) =>
  parse(await readFile(local(`${PACKAGE}/requirements/${revision}.yaml`), 'utf8'))[role];

/** @param {Check[]} checks */
export const faultsOf = (checks) =>
  checks
    .filter(({ status }) => status === 'FAILURE' || status === 'WARNING')
    .map(({ id, errorMessage, description }) => `${id}: ${errorMessage ?? description}`);

/**
 * Every scenario gets a check of its messages against the schema, which says nothing of the scenario's subject.
 * @param {Check[]} checks
 */
export const provesSomething = (checks) =>
  checks.some(({ id, status }) => status === 'SUCCESS' && !id.startsWith('wire-'));
