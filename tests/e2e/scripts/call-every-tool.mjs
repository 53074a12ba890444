// Calls every tool of a spec through the gateway against Prism, and prints each call that either of them rejects.

import { parseArgs } from 'node:util';

import { deployAgent, failureOf, PREFIX } from '../support/agent.mjs';
import { generateArguments } from '../support/arguments.mjs';
import { startGateway } from '../support/gateway.mjs';
import { startPrism } from '../support/prism.mjs';
import { credentialsFor, readSpec } from '../support/spec.mjs';
import { withPointers } from './lib/pointers.mjs';

const USAGE = `usage: call-every-tool.mjs SPEC [--seed TEXT] [--against SPEC] [--json]
  --against  the spec that Prism holds, if it is another, such as the API's next version
  --json     one JSON line for each rejection, with the arguments and the request`;

/**
 * @typedef {object} Rejection
 * @property {'generator' | 'gateway' | 'Prism'} by
 * @property {string[]} reasons
 * @property {string} [request]
 * @property {string} [body]
 */

/**
 * @param {import('../support/agent.mjs').Agent} agent
 * @param {import('../support/mock.mjs').Mock} prism
 * @param {string} tool
 * @param {unknown} args
 * @returns {Promise<Rejection | undefined>}
 */
async function attempt(agent, prism, tool, args) {
  if (!args) return { by: 'generator', reasons: ['found no arguments that pass the schema'] };
  const failure = failureOf(await agent.call(tool, args));
  const [sent] = prism.received.splice(0);
  if (!failure) return sent ? undefined : { by: 'gateway', reasons: ['it reported success and sent nothing'] };
  if (failure.code !== 'UPSTREAM_ERROR') return { by: 'gateway', reasons: [`${failure.code}: ${failure.message}`] };
  const reasons = (failure.body ?? '').split('\n');
  return { by: 'Prism', reasons, request: `${sent.method} ${sent.url}`, body: sent.body.toString() };
}

const { values: options, positionals } = parseArgs({
  allowPositionals: true,
  options: { seed: { type: 'string', default: '1' }, against: { type: 'string' }, json: { type: 'boolean' } },
});
if (positionals.length !== 1) {
  console.error(USAGE);
  process.exit(2);
}

await using running = new AsyncDisposableStack();
const { text, spec } = await readSpec(positionals[0]);
const mocked = options.against ? (await readSpec(options.against)).spec : spec;
const prism = running.adopt(await startPrism(withPointers(mocked)), (prism) => prism.stop());
const gateway = running.adopt(await startGateway(), (gateway) => gateway.stop());
const agent = await deployAgent(gateway, { openapi: { text }, base_url: prism.url, ...credentialsFor(spec) });
const tools = await agent.tools();
if (tools.length === 0) throw new Error('the spec gives no tools');

for (const pass of ['required', 'optional']) {
  let accepted = 0;
  for (const { name, inputSchema } of tools) {
    const args = generateArguments(inputSchema, { seed: `${options.seed} ${name}`, optional: pass === 'optional' });
    const rejection = await attempt(agent, prism, name, args);
    if (!rejection) {
      accepted++;
      continue;
    }
    process.exitCode = 1;
    const tool = name.slice(PREFIX.length);
    if (options.json) console.log(JSON.stringify({ tool, pass, ...rejection, arguments: args }));
    else console.log([`${tool} (${pass}): rejected by ${rejection.by}`, ...rejection.reasons].join('\n    '));
  }
  console.error(`${pass} arguments: ${accepted} of ${tools.length} accepted`);
}
