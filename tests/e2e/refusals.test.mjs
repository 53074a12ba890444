import assert from 'node:assert/strict';
import { after, before, test } from 'node:test';

import { failureOf } from './support/agent.mjs';
import { clients, legacyPython } from './support/clients.mjs';
import { startGateway } from './support/gateway.mjs';

let gateway;
before(async () => (gateway = await startGateway()));
after(() => gateway?.stop());

const drivers = [...clients, legacyPython];
for (const [index, { name, version, drive }] of drivers.entries()) {
  test(`a session survives the rate limit: ${name}`, async () => {
    const agents = { a: { rate_limit: { per_second: 0.001, burst: 6 } } };
    const { keys } = await gateway.admin('PUT', `workspaces/limited${index}`, { agents });
    const calls = Array.from({ length: 8 }, () => ({ name: 'agnt_credits_balance', arguments: {} }));
    const { outcomes } = await drive({ url: keys[0].mcp_url, key: keys[0].key }, calls);
    assert.equal(outcomes[0].isError, false);
    for (const outcome of outcomes.slice(-2)) {
      if (version === '2025-11-25') {
        assert.equal(failureOf(outcome).code, 'RATE_LIMITED');
        assert.ok(failureOf(outcome).retry_after > 900);
      } else {
        assert.ok('rpcError' in outcome, JSON.stringify(outcome));
      }
    }
  });
}
