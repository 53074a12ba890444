// The README's first command, as an official client sees it.

import assert from 'node:assert/strict';
import { test } from 'node:test';

import { clients } from './support/clients.mjs';
import { startGateway } from './support/gateway.mjs';
import { until } from './support/poll.mjs';

test("each client's priced call through the demo is one usage row", async (t) => {
  const demo = await startGateway({ command: 'demo', flags: [] });
  t.after(demo.stop);
  await until('the guide', () => demo.stdout().includes('Ctrl-C'));
  const { mcp_url: url } = await demo.admin('GET', 'workspaces/demo/agents/shopper');
  const { key } = await demo.admin('POST', 'workspaces/demo/keys', { scope: 'agent', agent: 'shopper' });
  const since = new Date().toISOString();
  for (const [earlier, client] of clients.entries()) {
    const { outcomes } = await client.drive({ url, key }, [{ name: 'data_catalog_search_products', arguments: {} }]);
    assert.equal(outcomes[0].isError, false, client.name);
    // The demo has made some calls of its own before.
    const { items } = await demo.admin('GET', `workspaces/demo/usage?since=${since}`);
    assert.deepEqual(
      items.map((row) => [row.status, row.cost_cents]),
      Array(earlier + 1).fill(['success', 0.5]),
    );
  }
});
