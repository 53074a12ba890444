// The dashboard's main paths, and the layout of every page.

import assert from 'node:assert/strict';
import { readFile } from 'node:fs/promises';
import { describe, test } from 'node:test';
import { setTimeout } from 'node:timers/promises';

import { HOSTILE, SPEC, callAs, inspect, numbered, operations, startApi, startServer, useDashboard } from './dashboard-support.mjs';
import { eventually, tool } from './support.mjs';

describe('the dashboard', () => {
  const fixture = useDashboard();

  test('a newcomer connects an API, gives an agent three tools, tries one and sees its cost', async (t) => {
    const [{ api }, { page, admin }] = [await startApi(t), await fixture.enter(t, 'newcomer')];
    await admin('POST', 'credits', { amount_cents: 100, idempotency_key: 'first' });
    // On a slow line, where a page is there before its script, and a form waits for its answer.
    await page.route(/main\.js|\/dashboard\/api\//, (route) => setTimeout(300).then(() => route.continue()));
    await page.follow('Connect an API');
    await page.field('Name').fill('shop');
    await page.getByLabel('comes from').selectOption('file');
    await page.getByLabel('File of its').setInputFiles({ name: 'a.json', mimeType: 'text/plain', buffer: Buffer.from(JSON.stringify(SPEC)) });
    await page.field('Base URL').fill(api.url);
    await page.getByLabel('Price of a call').fill('two');
    await page.getByLabel('Signs in with').selectOption('bearer');
    await page.field('Secret').fill('shop-secret');
    await page.press('Save');
    assert.match(await page.mistakeAt('cost_cents'), /amount of cents/);
    assert.equal(await page.field('Base URL').inputValue(), api.url);
    await page.getByLabel('Price of a call').fill('2');
    await page.press('Preview tools');
    await page.sees('+ connection_shop_refunds');
    await page.press('Save');
    await page.sees('4 tools');

    await page.follow('Overview');
    await page.follow('Create an agent');
    await page.field('Name').fill('helper');
    for (const name of ['orders', 'people', 'stock']) {
      await page.getByLabel('Search tools').fill(`read ${name}`);
      await page.locator('.picker li:visible .pick').check();
    }
    await page.sees('3 of 4 picked');
    await page.press('Create agent');
    await page.locator('dialog pre', { hasText: /^tga_/ }).waitFor();
    await page.confirm('Done');
    await page.field('id').fill('7');
    await page.press('Call it');
    await page.sees('The call succeeded.');
    assert.deepEqual(api.received.map(({ url, headers }) => [url, headers.authorization]), [['/orders/7', 'Bearer shop-secret']]);

    await page.follow('Activity');
    assert.match(await page.getByRole('row', { name: /shop_orders/ }).innerText(), /\s1\s+0%[^]*2¢\s+just now/);
    await page.open('connections/shop');
    await page.getByLabel('Price of a call').fill('3');
    await page.press('Save');
    await page.sees('Saved.');
    await page.press('Delete');
    await page.sees('These agents use its tools: helper');
    await page.confirm('Cancel');
    assert.equal((await admin('GET', 'connections/shop')).cost_cents, 3);
    assert.equal(page.askedToLeave, 0);
  });

  test('a deleted agent is restored with its key', async (t) => {
    const { page, admin, agents } = await fixture.enter(t, 'undo', { agents: { bot: {} } });
    await admin('DELETE', 'agents/bot');
    await page.open('workspace/deleted');
    await inspect(page, 'deleted');
    await page.press('Restore');
    await page.sees('Nothing to restore');
    assert.equal((await callAs(agents[0], 'agnt_credits_balance')).isError, false);
  });

  test('on a narrow screen, a cell is labelled with its heading, or with nothing', async (t) => {
    const { page } = await fixture.enter(t, 'narrow');
    await page.setViewportSize({ width: 390, height: 900 });
    await page.open('workspace/keys');
    const labels = await page.locator('tbody td').evaluateAll((cells) => cells.map((cell) => getComputedStyle(cell, '::before').content));
    assert.deepEqual([labels[0], labels.at(-1)], ['"Starts with"', '""']);
  });

  test('a held call appears by itself with its arguments, and runs when approved', async (t) => {
    const { api, shop } = await startApi(t);
    const bot = { tools: ['*'], always_ask: ['*_refunds'], approval_wait_seconds: 45 };
    const { page, agents } = await fixture.enter(t, 'careful', { connections: { shop }, agents: { bot } });
    await callAs(agents[0], 'escalate_to_human', { question: HOSTILE });
    await page.open('inbox');
    await page.getByLabel('Your answer').fill('Half');
    const call = callAs(agents[0], 'connection_shop_refunds', { id: `${HOSTILE}\u202e` });
    assert.equal(await page.locator('.case pre').innerText(), JSON.stringify({ id: `${HOSTILE}@` }, null, 2).replace('@', '\\u{202e}'));
    assert.equal(api.received.length, 0);
    await page.press('Approve');
    assert.equal((await call).isError, false);
    assert.equal(await page.getByLabel('Your answer').inputValue(), 'Half');
    await inspect(page, 'inbox-decided');
    await page.follow('Open');
    await page.sees('See all that waits');
    await inspect(page, 'inbox-case');
  });

  test('a site edit is served', async (t) => {
    const { page, admin } = await fixture.enter(t, 'shopfront', { sites: { shop: { tools: [tool('searchProducts', { execute_js: `\n// ${HOSTILE}` })] } } });
    await page.open('sites/shop');
    await page.press('Add a tool');
    const row = page.locator('[data-row]').last();
    const typed = { name: 'addToCart', description: 'Adds', path: '/products/*', execute_js: 'return (', input_schema: '{"type": "object", "maxProperties": 9007199254740993}' };
    for (const [name, value] of Object.entries(typed)) await row.locator(`[name=${name}]`).fill(value);
    await row.getByLabel('Consequential').selectOption('On');
    await page.press('Save');
    await inspect(page, 'site-mistake');
    await row.locator('[name=execute_js][aria-invalid]').fill('return 1');
    await page.press('Save');
    await page.sees('Saved.');
    await page.getByLabel('What does this path get?').fill('https://shop.example/products/mug?a=b');
    await page.press('Show');
    await eventually(() => page.locator('#served code').allInnerTexts(), ['searchProducts', 'addToCart']);
    const site = await admin('GET', 'sites/shop');
    const served = await (await fetch(`${fixture.gateway.url}/api/sites/${site.public_id}/config?path=/products/mug`)).text();
    assert.match(served, /9007199254740993.*"consequentialHint":true/);
    assert.equal(site.tools[0].execute_js, `\n// ${HOSTILE}`);
  });

  test('the picker searches 2,000 tools, and keeps patterns', async (t) => {
    const big = { openapi: { inline: operations(numbered(2000, 'op')) }, base_url: 'http://127.0.0.1:9' };
    const { page, admin } = await fixture.enter(t, 'large', { connections: { big }, agents: { bot: { tools: ['*_op1*'], always_ask: ['agnt_*'] } } });
    await page.open('agents/bot/settings');
    await page.sees('1,111 of 2,000 picked');
    await page.getByLabel('Search tools').fill('op1999');
    await page.locator('.picker li:visible .pick').uncheck();
    await page.getByLabel('Search tools').fill('op777');
    for (const box of ['.pick', '.ask input']) await page.locator(`.picker li:visible ${box}`).check();
    await page.getByLabel(/^Budget for a day/).fill('50');
    await page.press('Save');
    await page.sees('Saved.');
    const { tools, exclude_tools, always_ask, budget } = await admin('GET', 'agents/bot');
    const [picked, dropped] = ['connection_big_op777', 'connection_big_op1999'];
    assert.deepEqual([tools, exclude_tools, always_ask, budget], [[picked, '*_op1*'], [dropped], [picked, 'agnt_*'], { cents_per_day: 50 }]);
  });

  const LISTS = ['', 'inbox', 'inbox/approvals', 'agents', 'connections', 'apis', 'sites', 'usage', 'usage/ledger', 'usage/audit', 'workspace', 'new/agent'].concat(
    ['skills', 'lead-lists', 'webhooks', 'keys', 'deleted', 'settings'].map((tab) => `workspace/${tab}`),
  );
  async function inspectAll(page, state, paths) {
    const workspace = new URL(page.url()).searchParams.get('workspace');
    for (const path of paths) {
      assert.equal((await page.open(path)).status(), path === 'nowhere' ? 404 : 200, path);
      await inspect(page, `${state}-${path.split('?')[0].replaceAll('/', '-') || 'overview'}`);
      const targets = await page.evaluate(() => [
        ...[...document.querySelectorAll('main a, nav a')].map((link) => link.href),
        ...[...document.querySelectorAll('form:not([method])')].map((form) => `${location.origin}/?${new URLSearchParams(new FormData(form))}`),
      ]);
      const lost = targets.filter((url) => !url.includes('/dashboard/api/') && new URL(url).searchParams.get('workspace') !== workspace);
      assert.deepEqual(lost, [], `${path} keeps the workspace in every link`);
    }
  }

  test('every empty page is accessible', async (t) => {
    const stranger = await fixture.newPerson(t);
    await stranger.open('agents');
    await inspect(stranger, 'empty-sign-in');
    await inspectAll((await fixture.enter(t, 'empty')).page, 'empty', [...LISTS, 'new/connection', 'new/server', 'new/import', 'nowhere']);
  });

  test('every full page is accessible, long names break no layout, and what agents wrote stays text', async (t) => {
    const { api, shop } = await startApi(t);
    const long = 'long'.repeat(15);
    const server = await startServer(t, [{ name: 'list_issues', description: 'Lists issues' }, { name: long, description: 'Some words. '.repeat(40) + 'x'.repeat(300) }]);
    await fixture.gateway.admin('PUT', 'data-apis/weather', { ...shop, cost_cents: 0.5 });
    const support = { tools: ['connection_*', 'tracker_*'], always_ask: ['*_refunds'], approval_wait_seconds: 0, record_payloads: true };
    const { page, admin, agents } = await fixture.enter(t, 'full', {
      data_apis: ['weather'],
      connections: { shop: { ...shop, cost_cents: 2, headers: { 'X-Team': 'a' }, overrides: { stock: { arguments: { id: '7' } } } }, [long]: { ...shop, auth: { type: 'bearer' } } },
      mcp_servers: { tracker: { url: server.url } },
      agents: { support: { ...support, budget: { cents_per_day: 500, cents_per_month: 9000 } }, [`z${long}`]: {} },
      sites: { shop: { tools: [tool('searchProducts'), tool(long + long)], form_tools: [{ name: 'subscribe', description: 'Joins the newsletter', selector: 'form' }] } },
      lead_lists: { founders: { key_field: 'email' } },
    });
    await admin('POST', 'credits', { amount_cents: 5000, idempotency_key: 'invoice-1' });
    for (const name of ['orders', 'orders', 'people', 'refunds']) await callAs(agents[0], `connection_shop_${name}`, { id: '7' }, HOSTILE);
    await callAs(agents[0], `=${HOSTILE}`);
    await callAs(agents[0], 'agnt_request_config_change', { request: HOSTILE });
    const patch = { tools: ['data_weather_stock'], always_ask: null };
    await callAs(await admin('POST', 'keys', { scope: 'builder' }), 'propose_agent_patch', { agent: 'support', patch, rationale: 'It needs the stock.' });
    server.tools[0].description = HOSTILE;
    await admin('POST', 'mcp-servers/tracker/refresh');

    const file = (name, text) => ({ name, mimeType: 'text/csv', buffer: Buffer.from(text) });
    for (const [path, typed, button] of [
      ['workspace', { '[type=file]': file(`<b> ${long.repeat(4)}.csv`, 'a,b') }, 'Upload'],
      ['workspace/lead-lists/founders', { '[type=file]': file('a.csv', 'Email;Name\nann@x.example;Ann') }, 'Import'],
      ['workspace/skills', { '[name=slug]': 'echo', '[name=description]': 'Gives its input back' }, 'Save'],
      ['workspace/webhooks', { '[name=slug]': 'ops', '[name=url]': api.url }, 'Save'],
    ]) {
      await page.open(path);
      for (const [selector, value] of Object.entries(typed)) await page[value.buffer ? 'setInputFiles' : 'fill'](selector, value);
      if (path.endsWith('webhooks')) await page.getByLabel('agent.message').check();
      await page.press(button);
      if (path.endsWith('webhooks')) await page.confirm('Done');
      await page.locator('#flash .good').waitFor();
    }
    await callAs(agents[0], 'agnt_webhooks_send', { endpoint: 'ops', text: HOSTILE });
    const sources = ['connections/shop', `connections/${long}`, 'connections/shop/override?key=stock', 'servers/tracker', 'servers/tracker/changes', 'apis/weather'];
    const members = ['sites/shop', 'workspace/skills/echo', 'workspace/webhooks/ops', 'workspace/lead-lists/founders'];
    await inspectAll(page, 'full', [...LISTS, ...sources, ...members, ...['', '/settings', '/try', '/connect'].map((tab) => `agents/support${tab}`)]);

    await page.open('usage?status=error');
    const [download] = await Promise.all([page.waitForEvent('download'), page.getByRole('button', { name: 'Export CSV' }).click()]);
    assert.match(await readFile(await download.path(), 'utf8'), /"'=<img[^\n]*UNKNOWN_TOOL[^\n]*\n[^\n]*APPROVAL_REQUIRED[^\n]*,"support"(,""){4}\n$/);

    await page.open('agents/support');
    await page.evaluate(() => (document.documentElement.style.fontSize = '200%'));
    const overlaps = await page.evaluate(() => {
      const boxes = [...document.querySelectorAll('.chart :is(span, strong, small)')].map((label) => label.getBoundingClientRect());
      const meet = (a, b) => a.left < b.right - 1 && b.left < a.right - 1 && a.top < b.bottom - 1 && b.top < a.bottom - 1;
      return boxes.filter((a) => boxes.some((b) => a !== b && meet(a, b))).length;
    });
    assert.equal(overlaps, 0, "with large text, a chart's labels do not overlap");
  });
});

describe("the demo's dashboard", () => {
  const fixture = useDashboard('demo');
  const links = () => fixture.gateway.stdout().match(/http\S+sign-in\S+/g) ?? [];

  test('its link signs in once, to charts that are not empty', async (t) => {
    await eventually(() => links().length, 1);
    const [page, second] = [await fixture.newPerson(t, 'demo'), await fixture.newPerson(t)];
    await page.goto(links()[0]);
    await page.locator('.chart.cost_cents rect:not(.none)').first().waitFor();
    await inspect(page, 'demo-overview');
    for (const path of ['agents/shopper', 'new/api', 'new/workspace', 'workspaces', 'apis/catalog', 'usage/ledger', 'workspace/settings']) {
      await page.open(path);
      await inspect(page, `demo-${path.replace('/', '-')}`);
    }
    await second.goto(links()[0]);
    await second.sees('That link has been used.');
  });

  test('a restart keeps the edits to its site', async () => {
    await fixture.gateway.admin('PATCH', 'workspaces/demo/sites/shop', { poll_interval: 77 });
    await fixture.gateway.pause();
    await fixture.gateway.resume();
    await eventually(() => links().length, 2);
    assert.equal((await fixture.gateway.admin('GET', 'workspaces/demo/sites/shop')).poll_interval, 77);
  });
});
