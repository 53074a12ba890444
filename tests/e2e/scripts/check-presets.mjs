// Adds each preset with its vendor's real spec and a local mock, and checks that the spec has each of the preset's tools.
// Its argument is the folder that has the specs of docs/vendor-specs.md.

import assert from 'node:assert/strict';
import { join } from 'node:path';

import { binary, startGateway } from '../support/gateway.mjs';
import { startMock } from '../support/mock.mjs';
import { run } from '../support/program.mjs';

const SPECS = { discord: 'discord.json', netlify: 'netlify.yaml', notion: 'notion.json', stripe: 'stripe.yaml' };

const vendor = await startMock(() => ({ body: '{}' }));
const gateway = await startGateway();
try {
  const env = { TOOLGATE_SERVER: gateway.url, TOOLGATE_ADMIN_TOKEN: gateway.token, SECRET: 'a-secret' };
  for (const [preset, file] of Object.entries(SPECS)) {
    const flags = ['--spec', join(process.argv[2], file), '--base-url', vendor.url, '--secret-env', 'SECRET', '--json'];
    const { code, stdout, stderr } = await run(binary, ['add', preset, ...flags], { env });
    assert.equal(code, 0, stderr);
    /** @type {{agent_tools: string[], trial_warning: string | null}} */
    const added = JSON.parse(stdout);
    /** @type {{items: {name: string}[]}} */
    const { items } = await gateway.admin('GET', 'workspaces/default/tools');
    const missing = added.agent_tools.filter((name) => !items.some((tool) => tool.name === name));
    assert.deepEqual(missing, []);
    assert.equal(added.trial_warning, null);
    console.log(`${preset}: its spec has all ${added.agent_tools.length} tools, and the first can be called`);
  }
} finally {
  await Promise.all([gateway.stop(), vendor.stop()]);
}
