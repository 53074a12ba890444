// The database, memory, files and skills through each official client, and the built-in tools' schemas.

import assert from 'node:assert/strict';
import { after, before, test } from 'node:test';

import { clients } from './support/clients.mjs';
import { startGateway } from './support/gateway.mjs';
import { inspect, schemaFaults } from './support/schemas.mjs';

const TOTAL = `export default async (_: unknown, tools: any) =>
  (await tools.call('agnt_db_execute_sql', { sql: 'SELECT sum(cents) FROM orders' })).rows[0].sum`;
const AGENT = {
  tool_search: true,
  workspace_db: { enabled: true },
  code_execution: { enabled: true, skills: ['total'] },
  memory_enabled: true,
  observability_enabled: true,
};

let gateway;
before(async () => (gateway = await startGateway()));
after(() => gateway?.stop());

const endpoint = ({ mcp_url, key }) => ({ url: mcp_url, key });
async function deploy(slug) {
  const skills = { total: { description: 'Sums the orders', source: TOTAL } };
  const workspace = { features: ['prospector'], skills, agents: { a: AGENT } };
  return endpoint((await gateway.admin('PUT', `workspaces/${slug}`, workspace)).keys[0]);
}

test("the metaschema and the Inspector accept every built-in tool, and the Builder's", async () => {
  const agent = await deploy('schemas');
  const builder = endpoint(await gateway.admin('POST', 'workspaces/schemas/keys', { scope: 'builder' }));
  for (const { tools, errors, warnings } of [await inspect(agent), await inspect(builder)]) {
    assert.ok(tools.length >= 8 && tools.every(({ description }) => description.length > 20));
    assert.deepEqual([...errors, ...warnings, ...tools.flatMap(schemaFaults)], []);
  }
});

for (const [index, client] of clients.entries()) {
  test(`${client.name} uses its workspace`, async () => {
    const calls = [
      ['agnt_db_apply_migration', { name: 'orders', sql: 'CREATE TABLE orders (cents int)' }],
      ['agnt_db_insert', { table: 'orders', rows: [{ cents: 5 }, { cents: 7 }] }],
      ['agnt_memory_remember', { content: 'Orders are in cents' }],
      ['agnt_files_upload', { name: 'dot.png', base64: 'iVBORw==' }],
      ['agnt_typescript_run_skill', { skill: 'total' }],
      ['agnt_memory_search', { query: 'order' }],
      ['agnt_files_read', { name: 'dot.png' }],
    ].map(([name, args]) => ({ name, arguments: args }));
    const { outcomes } = await client.drive(await deploy(`w${index}`), calls);
    const [total, found, image] = outcomes.slice(-3).map(({ content }) => content[0]);
    assert.equal(JSON.parse(total.text).result, 12);
    assert.equal(JSON.parse(found.text).items[0].content, 'Orders are in cents');
    assert.deepEqual(image, { type: 'image', mimeType: 'image/png', data: 'iVBORw==' });
  });
}
