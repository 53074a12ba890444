// Lists of more than a thousand, and pages that tell the truth.

import assert from 'node:assert/strict';
import { readFile } from 'node:fs/promises';
import { describe, test } from 'node:test';

import { callAs, numbered, startApi, startServer, useDashboard } from './dashboard-support.mjs';
import { eventually, tool } from './support.mjs';

async function inBatches(items, run) {
  for (let start = 0; start < items.length; start += 20) await Promise.all(items.slice(start, start + 20).map(run));
}

async function exported(page) {
  const [download] = await Promise.all([page.waitForEvent('download'), page.getByRole('button', { name: 'Export CSV' }).click()]);
  return (await readFile(await download.path(), 'utf8')).trim().split('\n').slice(1);
}

describe("the dashboard's lists and figures", () => {
  const fixture = useDashboard();

  test('the Inbox starts with the oldest, and counts all that waits', async (t) => {
    const { shop } = await startApi(t);
    const server = await startServer(t, [{ name: 'first' }]);
    const careful = { tools: ['*'], always_ask: ['*_refunds'], approval_wait_seconds: 0 };
    const config = { connections: { shop }, mcp_servers: { far: { url: server.url } }, agents: { a: careful, b: careful } };
    const { page, admin, agents } = await fixture.enter(t, 'backlog', config);
    server.tools = numbered(1005, 'tool').map((name) => ({ name }));
    await admin('POST', 'mcp-servers/far/refresh');
    await page.reload();
    await page.sees('The MCP server far has changed its tools');
    await callAs(agents[0], 'escalate_to_human', { question: 'The oldest question' });
    await inBatches(numbered(1010, 'order '), (id, index) => callAs(agents[index % 2], 'connection_shop_refunds', { id }));
    await page.open('inbox');
    assert.equal(await page.locator('#waiting').innerText(), '2016');
    await page.sees('1,012 waiting items');
    assert.match((await page.locator('.case').allInnerTexts()).slice(0, 2).join(), /Review 1,005 changes[^]*The oldest question/);
    await page.follow('Next page');
    assert.equal(await page.getByText('The oldest question').count(), 0);
    await page.search('waiting items', ' Order 1009 ');
    assert.equal(await page.locator('.case').count(), 1);

    await page.open('servers/far/changes');
    await page.sees('1,005 changes');
    await page.search('changes', 'tool1004');
    await page.press('Accept');
    await page.sees('This no longer waits.');
    server.tools.push({ name: 'unseen' });
    await admin('POST', 'mcp-servers/far/refresh');
    await page.press('Accept all');
    await page.confirm('Accept all');
    await page.sees('no longer those that you listed');
    await page.press('Accept all');
    await page.confirm('Accept all');
    assert.equal((await admin('GET', 'mcp-servers/far')).health.tools, 1006);
    assert.equal(await page.locator('#waiting').innerText(), '1011');
  });

  test('agents, keys, sessions, calls, leads and the audit log page, search and give their total', async (t) => {
    const config = { agents: Object.fromEntries([...numbered(1010, 'bot'), 'zed'].map((slug) => [slug, {}])), lead_lists: { people: { key_field: 'email' } } };
    const { page, admin, agents } = await fixture.enter(t, 'many', config);
    const last = agents.at(-1);
    await inBatches(numbered(1010, 'talk'), (session) => callAs(last, 'agnt_credits_balance', {}, session));
    await callAs(agents[0], 'agnt_files_list', {}, 'talk1009');
    await page.open('agents');
    await page.sees('1,011 agents');
    await page.follow('Next page');
    assert.equal(await page.getByRole('link', { name: 'bot0', exact: true }).count(), 0);
    await page.search('agents', 'ZE');
    await page.follow('zed');
    await page.sees('1,010 sessions');
    await page.search('sessions', 'talk1009');
    await page.follow('talk1009');
    assert.deepEqual(await page.locator('tbody td:nth-child(2)').allInnerTexts(), ['zed']);
    await page.open('usage');
    await page.sees('1,011 calls');
    await page.open('agents/zed/connect');
    await page.sees(last.key.slice(0, 10));
    await page.open('workspace/keys');
    await page.sees('1,012 keys');
    await page.open('usage/audit');
    await page.search('entries', 'zed');
    await page.sees('2 entries found');

    await page.open('workspace/lead-lists/people');
    await page.sees('Agents cannot see leads while the prospector is off.');
    const csv = ['Email,Town', ...numbered(1010, 'p').map((name) => `${name}@x.example,Town of ${name}`)].join('\n');
    await page.setInputFiles('[type=file]', { name: 'a.csv', mimeType: 'text/csv', buffer: Buffer.from(csv) });
    await page.press('Import');
    await page.sees('1,010 leads');
    await page.search('leads', 'of p1009');
    await page.sees('town: Town of p1009');
    await page.press('Delete', page.locator('tbody'));
    await page.sees('Delete the lead p1009@x.example?');
    await page.confirm('Delete');
    assert.equal((await admin('GET', 'lead-lists/people/leads?total')).total, 1009);
  });

  test('money is exact and adds up, and a budget shows what is left', async (t) => {
    const { shop } = await startApi(t);
    const config = { connections: { shop: { ...shop, cost_cents: 0.5 } }, agents: { bot: { tools: ['*'], budget: { cents_per_month: 500 } } } };
    const { page, admin, agents } = await fixture.enter(t, 'money', config);
    await admin('POST', 'credits', { amount_cents: 1000, idempotency_key: 'ten' });
    await inBatches(numbered(201, ''), (id) => callAs(agents[0], 'connection_shop_orders', { id }));
    await page.open('usage/ledger');
    const [balance, ...entries] = await page.locator('.figure strong, td.n').allInnerTexts();
    assert.deepEqual([balance, entries.at(-1)], ['$8.995', '+$10.00']);
    // The calls may lie on both sides of a full hour.
    if (entries.length === 2) assert.equal(entries[0], '−$1.005');
    await page.open('agents');
    await page.sees('$3.995 of $5.00 this month');
  });

  test('the picker counts what the agent will list', async (t) => {
    const { shop } = await startApi(t);
    const { page, admin } = await fixture.enter(t, 'tokens', { connections: { shop }, agents: { bot: { tools: ['connection_shop_orders', 'connection_gone_tool'] } } });
    await page.open('agents/bot/settings');
    await page.field('connection_shop_stock').check();
    await page.field('Observability').check();
    await page.press('Save');
    const { items } = await admin('GET', 'agents/bot/tools');
    const tokens = items.reduce((sum, tool) => sum + tool.tokens, 0).toLocaleString('en');
    await page.sees(`2 of 4 picked · with built-in tools it lists ${items.length}, about ${tokens} tokens`);
    await page.follow('Agents');
    assert.match(await page.locator('tbody tr').innerText(), new RegExp(`^bot\\s+enabled\\s+${items.length}\\s`));
  });

  test('a source that cannot work looks broken, and its page follows it', async (t) => {
    const { shop } = await startApi(t);
    const server = await startServer(t, null);
    const { page, admin } = await fixture.enter(t, 'broken', { connections: { shop: { ...shop, auth: { type: 'bearer' } } }, mcp_servers: { far: { url: server.url } } });
    await page.open('connections');
    assert.deepEqual(await page.locator('.badge.bad').allInnerTexts(), ['broken', 'down']);
    await page.follow('shop');
    assert.match(await page.locator('#status').innerText(), /lacks a `secret`[^]*Correct its settings/);
    await page.open('servers/far');
    await page.sees('0 tools');
    server.tools = [{ name: 'show' }];
    await admin('POST', 'mcp-servers/far/refresh');
    await page.sees('far_show');
    assert.deepEqual([await page.locator('#status').innerText(), await page.locator('#count').innerText()], ['Health ok', '1 tool']);
  });

  test('logs and exports name what is gone, and what was asked and answered can be read', async (t) => {
    const { shop } = await startApi(t, () => ({ body: 'The recorded result' }));
    const bot = { tools: ['*'], always_ask: ['*_refunds'], approval_wait_seconds: 0 };
    const { page, admin, agents } = await fixture.enter(t, 'names', { connections: { shop }, agents: { bot, gone: { ...bot, record_payloads: true } } });
    await callAs(agents[1], 'connection_shop_orders', { id: 'the recorded argument' });
    await callAs(await admin('POST', 'keys', { scope: 'builder' }), 'list_agents');
    await callAs(agents[0], 'connection_shop_refunds', { id: 'the held argument' });
    await callAs(agents[0], 'escalate_to_human', { question: 'How much?' });
    await admin('DELETE', 'agents/gone?purge');
    const colleague = await admin('POST', 'keys', { scope: 'workspace' });
    const headers = { authorization: `Bearer ${colleague.key}` };
    for (const method of ['PUT', 'DELETE']) await fetch(`${fixture.gateway.url}/admin/v1/workspaces/names/files/a.txt`, { method, headers, body: 'a' });
    await admin('DELETE', `keys/${colleague.id}`);

    await page.open('usage');
    assert.deepEqual(await page.locator('tbody td:nth-child(2)').allInnerTexts(), ['bot', 'bot', 'Builder', 'gone deleted']);
    assert.deepEqual((await exported(page)).map((line) => JSON.parse(line.split(',').at(-5))), ['bot', 'bot', 'Builder', 'gone']);
    await page.getByText('Arguments and result').click();
    for (const text of ['the recorded argument', 'The recorded result']) await page.sees(text);
    await page.open('usage/audit?search=a.txt');
    const who = `the key ${colleague.key.slice(0, 10)}…`;
    assert.deepEqual(await page.locator('tbody td:is(:nth-child(2), :nth-child(3))').allInnerTexts(), [who, 'file.delete', who, 'file.create']);

    await page.open('inbox');
    await page.press('Deny');
    await page.getByLabel('Your answer').fill('The sent answer');
    await page.press('Send answer');
    for (const [tab, text] of [['All held calls', '"id": "the held argument"'], ['All questions', 'The answer: The sent answer']]) {
      await page.follow(tab);
      await page.locator('tbody a').click();
      await page.sees(text);
    }
  });

  test('the usage filters take parts of names and whole days, and the export follows them unsent', async (t) => {
    const { shop } = await startApi(t);
    const { page, agents } = await fixture.enter(t, 'filters', { connections: { shop }, agents: { support: { tools: ['*'] }, 'support-2': { tools: ['*'] } } });
    for (const [agent, name] of [[0, 'orders'], [0, 'stock'], [1, 'stock']]) await callAs(agents[agent], `connection_shop_${name}`, { id: '1' });
    await page.open('usage');
    const day = (await page.locator('tbody time').first().getAttribute('datetime')).slice(0, 10);
    await page.field('Tool').fill('orders');
    assert.equal((await exported(page)).length, 1);
    for (const [typed, expected] of [
      [{ Tool: 'Stock ' }, '2 calls'],
      [{ Tool: 'connection_*_orders' }, '1 call'],
      [{ Agent: 'supp' }, '3 calls'],
      [{ Agent: 'support' }, '2 calls'],
      [{ Agent: 'support-2', 'From day (UTC)': day, 'To day (UTC)': day }, '1 call'],
    ]) {
      await page.open('usage');
      for (const [label, value] of Object.entries(typed)) await page.field(label).fill(value);
      await Promise.all([page.waitForEvent('load'), page.press('Filter')]);
      await eventually(() => page.locator('.total').innerText(), expected);
    }
  });

  test("a site's closed rows and its hints say what its pages get", async (t) => {
    const tools = [tool('searchProducts', { hints: { consequential: true }, path: '/shop/*', enabled: false }), tool('getCart')];
    const { page } = await fixture.enter(t, 'hints', { sites: { shop: { tools } } });
    await page.open('sites/shop');
    assert.match(await page.locator('[data-row] summary').first().innerText(), /\/shop\/\* off/);
    const shown = () => page.locator('[data-row] [name="hints.read_only"] option:checked').allTextContents();
    assert.deepEqual(await shown(), ['Auto (off)', 'Auto (on)']);
    await page.locator('summary', { hasText: 'getCart' }).click();
    await page.field('Consequential').last().selectOption('On');
    assert.deepEqual(await shown(), ['Auto (off)', 'Auto']);
  });
});
