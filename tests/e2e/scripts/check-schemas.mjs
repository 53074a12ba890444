// Checks that every operation of each spec becomes a tool whose schema clients accept.

import { basename } from 'node:path';
import { isDeepStrictEqual, parseArgs } from 'node:util';

import { deployAgent, PREFIX } from '../support/agent.mjs';
import { binary, startGateway } from '../support/gateway.mjs';
import { startMock } from '../support/mock.mjs';
import { run } from '../support/program.mjs';
import { inspect, schemaBytes, schemaFaults } from '../support/schemas.mjs';
import { operationsOf, readSpec } from '../support/spec.mjs';

const { values: options, positionals: paths } = parseArgs({
  allowPositionals: true,
  options: { warnings: { type: 'boolean' } },
});
if (paths.length === 0) {
  console.error("usage: check-schemas.mjs SPEC... [--warnings]\n  --warnings  print each of the Inspector's warnings");
  process.exit(2);
}

await using running = new AsyncDisposableStack();
const upstream = running.adopt(await startMock(() => ({ status: 404 })), (mock) => mock.stop());
const gateway = running.adopt(await startGateway(), (gateway) => gateway.stop());

for (const path of paths) {
  const offline = await run(binary, ['openapi', path, '--slug', 'x', '--json']);
  if (offline.code !== 0) throw new Error(offline.stderr);
  /** @type {{tools: import('../support/agent.mjs').Tool[], skipped: {operation: string, reason: string}[]}} */
  const { tools, skipped } = JSON.parse(offline.stdout);
  const { text, spec } = await readSpec(path);
  const operations = operationsOf(spec).length;
  const live = await inspect(await deployAgent(gateway, { openapi: { text }, base_url: upstream.url }));

  const faults = [
    ...skipped.map(({ operation, reason }) => `skipped ${operation}: ${reason}`),
    ...tools.flatMap(schemaFaults),
    ...live.errors,
  ];
  if (tools.length + skipped.length < operations) faults.push('some operations are neither tools nor skipped');
  const schemasOf = (/** @type {typeof tools} */ list) =>
    new Map(list.filter(({ name }) => name.startsWith(PREFIX)).map((tool) => [tool.name, tool.inputSchema]));
  if (!isDeepStrictEqual(schemasOf(live.tools), schemasOf(tools)))
    faults.push('the live tools differ from the offline ones');

  const sizes = `${tools.length} tools of ${operations} operations, largest schema ${Math.max(0, ...tools.map(schemaBytes))} bytes`;
  console.log(`${basename(path)}: ${sizes}, ${faults.length} faults, ${live.warnings.length} Inspector warnings`);
  for (const line of [...faults, ...(options.warnings ? live.warnings : [])]) console.log(`    ${line}`);
  if (faults.length > 0) process.exitCode = 1;
}
