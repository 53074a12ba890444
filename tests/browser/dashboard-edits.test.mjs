// What a form shows is what it saves, also after a lost response, a reload or a colleague's change.

import assert from 'node:assert/strict';
import { describe, test } from 'node:test';

import { operations, startApi, startServer, useDashboard } from './dashboard-support.mjs';

describe('unsaved edits', () => {
  const fixture = useDashboard();
  const toolsOf = async (admin) => (await admin('GET', 'agents/bot/tools')).items.map(({ name }) => name).filter((name) => name.startsWith('connection_'));

  test('a top-up whose response was lost is added once, even after a reload', async (t) => {
    const { page, admin } = await fixture.enter(t, 'lost', {}, { asOperator: true });
    await page.open('usage/ledger');
    await page.field('Amount, in cents').fill('300');
    await page.route('**/credits', (route) => route.fetch({ headers: { ...route.request().headers(), 'sec-fetch-site': 'same-origin' } }).then(() => route.abort()), { times: 1 });
    await page.press('Add credits');
    assert.equal((await admin('GET', 'credits')).balance_cents, 300);
    await page.reload();
    await page.sees('sending it again changes nothing');
    await page.press('Add credits');
    assert.equal((await admin('GET', 'credits')).balance_cents, 300);
  });

  test('two people cannot make the same correction', async (t) => {
    const { page, admin } = await fixture.enter(t, 'twice', {}, { asOperator: true });
    await admin('POST', 'credits', { amount_cents: 500, idempotency_key: 'first' });
    await page.open('usage/ledger');
    await admin('POST', 'credits/corrections', { top_up: 'first', amount_cents: 200, reason: 'typo', idempotency_key: 'theirs' });
    await page.getByText('Correct', { exact: true }).click();
    await page.field('Cents to take back').fill('200');
    await page.field('Why').fill('typo');
    await page.press('Take back');
    await page.confirm('Take back');
    await page.sees('from “500” to “300”');
    assert.equal((await admin('GET', 'credits')).balance_cents, 300);
  });

  test("the picker's boxes follow its patterns, and are what is saved", async (t) => {
    const { shop } = await startApi(t);
    const bot = { tools: ['connection_shop_people', 'connection_shop_stock'], exclude_tools: ['*_stock'], always_ask: ['*_people'] };
    const { page, admin } = await fixture.enter(t, 'boxes', { connections: { shop }, agents: { bot } });
    await page.open('agents/bot/settings');
    await page.field('Exclude by name or pattern').fill('');
    await page.field('Ask first, by name or pattern').fill('');
    assert.equal(await page.field('connection_shop_stock').isChecked(), true);
    assert.equal(await page.field('Ask first for connection_shop_people').isChecked(), false);
    await page.field('Also pick by pattern').fill('connection_shop_*r*');
    assert.equal(await page.field('connection_shop_refunds').isChecked(), true);
    await page.field('connection_shop_refunds').uncheck();
    await page.press('Save');
    assert.deepEqual((await toolsOf(admin)).sort(), ['orders', 'people', 'stock'].map((name) => `connection_shop_${name}`));
  });

  test('an edit of a tool that a colleague has renamed is named as lost', async (t) => {
    const { shop } = await startApi(t);
    const { page, admin } = await fixture.enter(t, 'renamed', { connections: { shop }, agents: { bot: { tools: ['connection_shop_stock'] } } });
    await page.open('agents/bot/settings');
    await page.field('Ask first for connection_shop_stock').check();
    await admin('PATCH', 'connections/shop?update_agents', { overrides: { stock: { name: 'inventory' } } });
    await page.press('Save');
    await page.sees(/could not be kept.*always_ask connection_shop_stock/);
  });

  test('a secret that was not kept is asked for again, and nothing can be typed into a form that is being sent', async (t) => {
    const { shop } = await startApi(t);
    const { page } = await fixture.enter(t, 'secret', { connections: { shop: { ...shop, auth: { type: 'bearer', secret: 'old' } } } });
    await page.open('connections/shop');
    await page.field('Secret').fill('new');
    await page.field('Price of a call, in cents').fill('2');
    await page.reload();
    assert.match(await page.mistakeAt('auth.secret'), /Type this again/);

    let isInert;
    await page.route('**/connections/*', async (route) => {
      isInert ??= await page.evaluate(() => document.querySelector('form[aria-busy]').inert);
      await route.fallback();
    });
    await page.press('Save');
    assert.equal(isInert, true);
  });

  test('a question is asked again if more would be lost than it said', async (t) => {
    let spec = operations(['a', 'b', 'c']);
    const { api } = await startApi(t, () => ({ body: JSON.stringify(spec) }));
    const { page, admin } = await fixture.enter(t, 'again', { connections: { shop: { openapi: { url: api.url }, base_url: api.url } } });
    await page.open('connections/shop');
    spec = operations(['a', 'b']);
    await page.press('Fetch again');
    await page.sees('removes 1 tool');
    spec = operations(['a']);
    await page.dialog.getByRole('button', { name: 'Fetch again' }).click();
    await page.sees('removes 2 tools');
    assert.equal((await admin('GET', 'connections/shop')).tool_count, 3);
  });

  test("a remote tool's override has a preview, and one that would remove the tool is not saved", async (t) => {
    const server = await startServer(t, [{ name: 'read' }, { name: 'write' }]);
    const { page, admin } = await fixture.enter(t, 'remote', { mcp_servers: { notes: { url: server.url } } });
    await page.open('servers/notes/override?key=read');
    await page.press('Preview');
    await page.sees('"name": "notes_read"');
    await page.field('New name').fill('write');
    await page.press('Save');
    await page.sees('Correct the marked fields');
    assert.equal((await admin('GET', 'mcp-servers/notes')).tool_count, 2);
  });

  test('the arguments of a held call are still there after a visit to the Inbox', async (t) => {
    const { shop } = await startApi(t);
    const bot = { tools: ['connection_shop_stock'], always_ask: ['connection_shop_stock'], approval_wait_seconds: 0 };
    const { page } = await fixture.enter(t, 'held', { connections: { shop }, agents: { bot } });
    await page.open('agents/bot/try?tool=connection_shop_stock');
    await page.field('id').fill('mug');
    await page.press('Call it');
    await page.follow('Open it in the Inbox');
    await page.press('Approve');
    await page.goBack();
    assert.deepEqual([await page.field('id').inputValue(), page.askedToLeave], ['mug', 0]);
  });
});
