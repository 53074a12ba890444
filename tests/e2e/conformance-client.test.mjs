// The conformance suite's client scenarios, with toolgate as the client of the suite's servers and issuers.

import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';

import { faultsOf, provesSomething, requiredBy, runClientScenario } from './conformance/suite.mjs';
import { startGateway } from './support/gateway.mjs';

const NOT_APPLICABLE = {
  'auth/basic-cimd': "it accepts only one fixed URL as the client id, and toolgate's is under its own public URL",
};

let gateway;
before(async () => (gateway = await startGateway()));
after(() => gateway?.stop());

for (const revision of ['2025-11-25', '2026-07-28']) {
  const scenarios = await requiredBy(revision, 'client');
  describe(revision, { concurrency: 2 }, () => {
    for (const scenario of scenarios) {
      test(scenario, { skip: NOT_APPLICABLE[scenario] }, async () => {
        const { code, output, checks } = await runClientScenario(gateway, revision, scenario);
        assert.deepEqual(faultsOf(checks), [], output);
        assert.ok(provesSomething(checks) && code === 0, output);
      });
    }
  });
}
