// Approvals, budgets, webhooks, the Builder, sessions and the prospector, through each official client.

import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';

import { Webhook } from 'standardwebhooks';

import { failureOf } from './support/agent.mjs';
import { clients } from './support/clients.mjs';
import { startGateway } from './support/gateway.mjs';
import { startMock } from './support/mock.mjs';
import { until } from './support/poll.mjs';

const operation = (operationId, summary) => ({ operationId, summary });
const SPEC = {
  openapi: '3.1.0',
  paths: {
    '/people': { get: operation('people', 'List customers') },
    '/refunds/{order}': { post: operation('refund', 'Refund an order') },
  },
};
const [PEOPLE, REFUND] = ['connection_shop_people', 'connection_shop_refund'];

let gateway, shop;
before(async () => {
  shop = await startMock(() => ({ body: '[{"Email": "ann@x.example", "status": "active"}]' }));
  gateway = await startGateway();
});
after(() => Promise.all([shop?.stop(), gateway?.stop()]));

for (const [index, client] of clients.entries()) {
  describe(client.name, () => {
    const workspace = `workspaces/w${index}`;
    const admin = (method, path, body) => gateway.admin(method, `${workspace}/${path}`, body);
    const endpoint = ({ mcp_url, key }) => ({ url: mcp_url, key });
    const deploy = async (slug, config) => endpoint(await admin('PUT', `agents/${slug}`, config));
    const outcomes = async (agent, ...calls) => {
      const shaped = calls.map(([name, args = {}, _meta]) => ({ name, arguments: args, _meta }));
      return (await client.drive(agent, shaped)).outcomes;
    };
    const results = async (agent, ...calls) =>
      (await outcomes(agent, ...calls)).map((outcome) => {
        assert.equal(outcome.isError, false, JSON.stringify(outcome));
        return JSON.parse(outcome.content[0].text);
      });
    const race = async (count, agent, ...calls) =>
      (await Promise.all(Array.from({ length: count }, () => outcomes(agent, ...calls)))).flat();
    const codes = (all) => all.map((outcome) => (outcome.isError ? failureOf(outcome).code : 'ok')).sort();
    const pending = (slug) =>
      until('an approval', async () => (await admin('GET', `approvals?status=pending&agent=${slug}`)).items[0]);

    before(async () => {
      await gateway.admin('PUT', workspace, {
        features: ['prospector'],
        connections: { shop: { openapi: { inline: SPEC }, base_url: shop.url, cost_cents: 2 } },
        lead_lists: { customers: { tool: PEOPLE, key_field: 'email' } },
      });
      await admin('POST', 'credits', { amount_cents: 1000, idempotency_key: 'first' });
    });

    test('a held call runs when it is approved in time, and hears of a denial', async () => {
      const agent = await deploy('patient', { tools: ['*'], always_ask: [REFUND], approval_wait_seconds: 45 });
      const calls = outcomes(agent, [REFUND, { order: 'a' }], [REFUND, { order: 'b' }]);
      await admin('POST', `approvals/${(await pending('patient')).id}/approve`);
      await admin('POST', `approvals/${(await pending('patient')).id}/deny`, { reason: 'Already paid' });
      const [approved, denied] = await calls;
      assert.equal(approved.isError, false);
      assert.deepEqual([failureOf(denied).code, failureOf(denied).reason], ['APPROVAL_DENIED', 'Already paid']);
    });

    test('racing calls share an approval, which runs one, and one repeat gets its result', async () => {
      const agent = await deploy('hasty', { tools: ['*'], always_ask: [REFUND], approval_wait_seconds: 0 });
      const call = [REFUND, { order: `race${index}` }];
      const ids = (await race(3, agent, call)).map((outcome) => failureOf(outcome).approval_id);
      assert.equal(new Set(ids).size, 1);
      await admin('POST', `approvals/${ids[0]}/approve`);
      const refunds = () => shop.received.filter(({ url }) => url === `/refunds/race${index}`).length;
      await until('the call to run by itself', async () => (await admin('GET', `approvals/${ids[0]}`)).outcome);
      assert.equal(refunds(), 1);
      assert.deepEqual(codes(await race(4, agent, call)), [...Array(3).fill('APPROVAL_REQUIRED'), 'ok']);
      assert.equal(refunds(), 1);
    });

    test('racing calls stop at the budget, and the free tools go on', async () => {
      const agent = await deploy('thrifty', { tools: ['*'], budget: { cents_per_day: 7 } });
      const spent = codes(await race(3, agent, [PEOPLE], [PEOPLE]));
      assert.deepEqual(spent, [...Array(3).fill('BUDGET_EXCEEDED'), ...Array(3).fill('ok')]);
      const [balance, recent] = await results(agent, ['agnt_credits_balance'], ['agnt_usage_recent']);
      assert.deepEqual([balance.budgets[0].remaining_cents, recent.items.length], [1, 7]);
      const ledger = await admin('GET', 'credits/ledger');
      const sum = ledger.items.reduce((cents, entry) => cents + entry.amount_cents, 0);
      assert.deepEqual([sum, ledger.balance_cents], [balance.balance_cents, balance.balance_cents]);
    });

    test('the official library verifies deliveries, and a person answers a question', async (t) => {
      const receiver = await startMock(() => ({ status: 204 }));
      t.after(receiver.stop);
      const { secret } = await admin('PUT', 'webhooks/ops', {
        url: receiver.url,
        events: ['escalation.pending', 'agent.message'],
      });
      const agent = await deploy('asker', {});
      const message = { endpoint: 'ops', text: 'Café ☕' };
      await results(agent, ['escalate_to_human', { question: 'Refund?' }], ['agnt_webhooks_send', message]);
      await until('two deliveries', () => receiver.received.length === 2);
      const verify = ({ body, headers }) => new Webhook(secret).verify(body.toString(), headers);
      const events = Object.fromEntries(receiver.received.map(verify).map(({ type, data }) => [type, data]));
      assert.equal(events['agent.message'].text, message.text);
      assert.throws(() => verify({ ...receiver.received[0], body: receiver.received[1].body }), /signature/);

      const { id } = events['escalation.pending'];
      await admin('POST', `escalations/${id}/answer`, { answer: 'Half' });
      assert.equal((await results(agent, ['escalate_to_human', { escalation_id: id }]))[0].answer, 'Half');
    });

    test('a request becomes a proposal, and once that is accepted, a tool', async () => {
      const agent = await deploy('modest', { tools: [PEOPLE] });
      const hasRefund = async () => (await client.drive(agent, [])).tools.some(({ name }) => name === REFUND);
      await results(agent, ['agnt_request_config_change', { request: 'refund an order' }]);

      const builder = endpoint(await admin('POST', 'keys', { scope: 'builder' }));
      const [request] = (await results(builder, ['list_config_requests']))[0].items;
      const [found, { config }] = await results(
        builder,
        ['search_tools', { query: request.request }],
        ['get_agent', { agent: request.agent }],
      );
      const patch = { tools: [...config.tools, found.tools[0].name] };
      const proposed = { agent: request.agent, patch, request_id: request.id };
      const [proposal] = await results(builder, ['propose_agent_patch', proposed]);
      assert.deepEqual([proposal.tools_added, proposal.tools_removed, await hasRefund()], [[REFUND], [], false]);

      await admin('POST', `proposals/${proposal.proposal_id}/accept`);
      assert.ok(await hasRefund());
      const [decided] = await results(agent, ['agnt_request_config_change', { request_id: request.id }]);
      assert.equal(decided.status, 'accepted');
      const actions = (await admin('GET', 'audit?limit=3')).items.map(({ action }) => action);
      assert.deepEqual(actions, ['config.update', 'decision.accept', 'decision.accept']);
    });

    test('an observer reads the session in which leads were fetched and worked', async () => {
      const agent = await deploy('seller', { tools: [PEOPLE], record_payloads: true });
      const [list, session] = [{ list: 'customers' }, { 'toolgate/sessionId': 'chat-1' }];
      const [, , , leads] = await results(
        agent,
        ['agnt_prospect_refresh', list, session],
        ['agnt_prospect_update_lead', { ...list, key: 'ann@x.example', status: 'won' }, session],
        ['agnt_prospect_lists'],
        ['agnt_prospect_leads', { ...list, status: 'won' }],
      );
      assert.deepEqual(leads.items[0].fields, { email: 'ann@x.example', source_status: 'active' });
      const body = JSON.stringify({ session_id: 'chat-1', idempotency_key: '1', model: 'm', input_tokens: 70 });
      const headers = { authorization: `Bearer ${agent.key}` };
      await fetch(agent.url.replace(/mcp$/, 'compute-usage'), { method: 'POST', headers, body });

      const [sessions, calls, stats, agents] = await results(
        await deploy('observer', { observability_enabled: true }),
        ['agnt_observability_list_sessions'],
        ['agnt_observability_read_session', { session_id: 'chat-1' }],
        ['agnt_observability_tool_stats', { agent: 'seller', tool: PEOPLE }],
        ['agnt_observability_list_agents'],
      );
      assert.partialDeepStrictEqual(sessions.items, [{ agent: 'seller', calls: 3, cost_cents: 2, input_tokens: 70 }]);
      assert.match(calls.items.find(({ tool_name }) => tool_name === PEOPLE).result, /ann@x\.example/);
      assert.partialDeepStrictEqual(stats.items, [{ calls: 1, cost_cents: 2 }]);
      assert.ok(agents.items.some((listed) => listed.agent === 'seller' && listed.record_payloads));
    });
  });
}
