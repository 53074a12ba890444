// A model repeats a write that its client has given up on, or that toolgate has not finished. The vendor acts once.

import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';

import { deployAgent, PREFIX } from './support/agent.mjs';
import { agentsSdks, officialClients } from './support/callers.mjs';
import { startGateway } from './support/gateway.mjs';
import { startMock } from './support/mock.mjs';
import { until } from './support/poll.mjs';

const SPEC = {
  openapi: '3.1.0',
  paths: Object.fromEntries(
    ['order', 'reserve', 'refund'].map((operationId) => [`/${operationId}`, { post: { operationId } }]),
  ),
};
const PRICE = 2;
const CREDIT = 100;
const RECEIPT = '{"receipt":7}';
/** The Agents SDK's default. The official clients wait for a minute or more, and toolgate answers before that. */
const SHORT_TIMEOUT_SECONDS = 5;
/** A call with no key is protected once its loss is stored, so an instant repeat could overtake the cancellation. */
const MODEL_TURN_MS = 500;
/** The Agents SDK does not tell its model why a call has failed. */
const GAVE_UP = /timed out|^An error occurred while running the tool/i;

function errorIn(text) {
  assert.match(text, /^\{"error":/);
  return JSON.parse(text).error;
}

let gateway;
before(async () => (gateway = await startGateway()));
after(() => gateway?.stop());

/** A vendor that answers an operation only after `finish`, and a client of it. Only `reserve` has no price. */
async function openShop(t, kind, settings, config) {
  const answers = { order: Promise.withResolvers(), reserve: Promise.withResolvers(), refund: Promise.withResolvers() };
  const vendor = await startMock(({ url }) => answers[url.slice(1)].promise);
  t.after(vendor.stop);
  const prices = { cost_cents: PRICE, overrides: { reserve: { cost_cents: 0 } } };
  const connection = { openapi: { inline: SPEC }, base_url: vendor.url, ...prices, ...settings };
  const agent = await deployAgent(gateway, connection, config);
  const admin = (method, path, body) => gateway.admin(method, `${agent.workspace}/${path}`, body);
  await admin('POST', 'credits', { amount_cents: CREDIT, idempotency_key: 'first' });
  const caller = await kind.open(agent);
  t.after(caller.close);

  const call = (operation, seconds) => caller.call(PREFIX + operation, {}, seconds);
  const finish = (operation) => answers[operation].resolve({ body: RECEIPT });
  return {
    admin,
    call,
    finish,
    requests: (operation) => vendor.received.filter(({ url }) => url === `/${operation}`).length,
    balance: async () => (await admin('GET', 'credits')).balance_cents,
    /** Nothing shows that a repeat is waiting, so the vendor gives it a second to arrive. */
    async repeatWhileItRuns(operation) {
      await sleep(MODEL_TURN_MS);
      const [text] = await Promise.all([call(operation), sleep(1000).then(() => finish(operation))]);
      return text;
    },
  };
}

describe('one request reaches the vendor', { concurrency: true }, () => {
  for (const kind of [...officialClients, ...agentsSdks]) {
    const isAgentsSdk = agentsSdks.includes(kind);

    test(`${kind.name}: a write that is still running`, async (t) => {
      // The default wait of 45 seconds is too long for the Agents SDK.
      const config = isAgentsSdk ? { call_wait_seconds: 3 } : {};
      const shop = await openShop(t, kind, { timeout_seconds: 120 }, config);
      assert.equal(errorIn(await shop.call('reserve')).code, 'STILL_RUNNING');
      const repeated = await shop.repeatWhileItRuns('reserve');
      assert.deepEqual([repeated, shop.requests('reserve')], [RECEIPT, 1]);
    });

    test(`${kind.name}: with toolgate's default waits`, { concurrency: 1 }, async (t) => {
      const shop = await openShop(t, kind, {}, { always_ask: [`${PREFIX}refund`] });

      await t.test('a late approval', async () => {
        const balance = await shop.balance();
        shop.finish('refund');
        const { code, approval_id: id } = errorIn(await shop.call('refund'));
        assert.deepEqual([code, shop.requests('refund')], ['APPROVAL_REQUIRED', 0]);
        await shop.admin('POST', `approvals/${id}/approve`);
        await until('the call to run by itself', () => shop.requests('refund') > 0);
        const repeated = await shop.call('refund');
        assert.deepEqual([repeated, shop.requests('refund'), await shop.balance()], [RECEIPT, 1, balance - PRICE]);
      });

      await t.test('a write with a price that the client gives up on', async () => {
        const balance = await shop.balance();
        assert.match(await shop.call('order', SHORT_TIMEOUT_SECONDS), GAVE_UP);
        const repeated = await shop.repeatWhileItRuns('order');
        assert.deepEqual([repeated, shop.requests('order'), await shop.balance()], [RECEIPT, 1, balance - PRICE]);
      });

      await t.test('a write with no price that the client gives up on', async () => {
        assert.match(await shop.call('reserve', SHORT_TIMEOUT_SECONDS), GAVE_UP);
        const repeated = await shop.repeatWhileItRuns('reserve');
        assert.deepEqual([repeated, shop.requests('reserve')], [RECEIPT, 1]);
      });
    });
  }
});
