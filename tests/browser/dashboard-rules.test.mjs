// Rules are edited, tried and saved in the dashboard.

import assert from 'node:assert/strict';
import { describe, test } from 'node:test';

import { HOSTILE, callAs, inspect, startApi, useDashboard } from './dashboard-support.mjs';

const REFUND = 'connection_shop_refund';
const BODY = { content: { 'application/json': { schema: { type: 'object', properties: { amount: { type: 'number' } } } } } };
const SPEC = { openapi: '3.1.0', paths: { '/refunds': { post: { operationId: 'refund', requestBody: BODY } } } };

describe("an agent's rules in the dashboard", () => {
  const fixture = useDashboard();

  test('a new agent asks before writes, and its rules are tried before they are saved', async (t) => {
    const { shop } = await startApi(t);
    const { page, admin } = await fixture.enter(t, 'acme', { connections: { shop: { ...shop, openapi: { inline: SPEC } } } });
    await page.open('new/agent');
    await page.field('Name').fill('support');
    await page.field('Also pick by pattern').fill('connection_shop_*');
    await page.field('Fields to mask').fill('**.note');
    await page.press('Create agent');
    await page.confirm('Done');
    await page.waitForURL(/try/);
    assert.partialDeepStrictEqual(await admin('GET', 'agents/support'), { writes: 'ask', redact: { fields: ['**.note'] } });

    await page.follow('Rules');
    const addRule = async (decision) => {
      await page.press('Add a rule');
      const rule = page.locator('[data-rows=rules] > [data-row]').last();
      await rule.getByLabel('Tools').fill(REFUND);
      await rule.getByLabel('Decision').selectOption(decision);
      return rule;
    };
    const allow = await addRule('allow');
    await allow.getByText('Allow only so much').click();
    await allow.getByLabel('Argument to add up').fill('body.amount');
    await allow.getByLabel('Most in a day').fill('1000');
    const deny = await addRule('deny');
    await deny.getByLabel('Reason').fill(HOSTILE);
    await page.press('Add a condition', deny);
    await deny.getByLabel('Argument', { exact: true }).fill('body.amout');
    await deny.getByLabel('Test').fill('{"gt": 500}');
    await page.press('Save');
    await page.sees('it would never apply');
    await page.press('Move up', deny);
    await page.press('Save');
    await page.sees('the nearest is');
    await page.field('Argument').fill('body.amount');

    await page.field('Tool').fill(REFUND);
    for (const [amount, shown] of [['"501"', `is denied: decided by rules[0]. Reason: ${HOSTILE}`], [20, 'is allowed: decided by rules[1]. It counts 20, and 1000 is left.']]) {
      await page.field('Arguments').fill(`{"body": {"amount": ${amount}}}`);
      await page.press('Show the decision');
      await page.sees(shown);
    }
    await inspect(page, 'rules');
    assert.equal((await admin('GET', 'agents/support')).rules, undefined);
    await page.press('Save');
    await page.sees('Saved.');
    const rules = [
      { tools: [REFUND], when: { 'body.amount': { gt: 500 } }, then: 'deny', reason: HOSTILE },
      { tools: [REFUND], then: 'allow', up_to: { sum: 'body.amount', per_day: 1000 } },
    ];
    await page.press('Save');
    await page.follow('Tools and settings');
    await page.press('Save');
    assert.deepEqual((await admin('GET', 'agents/support')).rules, rules);

    const key = await admin('POST', 'keys', { scope: 'agent', agent: 'support' });
    assert.equal((await callAs(key, REFUND, { body: { amount: 501 } })).isError, true);
    await page.open('usage');
    await page.sees('Decided by rules[0]');
  });
});
