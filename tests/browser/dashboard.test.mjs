// The dashboard as a person uses it. With SCREENSHOTS set to a folder, every page is also saved there.

import assert from 'node:assert/strict';
import { readFile } from 'node:fs/promises';
import { describe, test } from 'node:test';
import { setTimeout } from 'node:timers/promises';

import axe from 'axe-core';

import { CLIENT, startIssuer } from '../e2e/support/issuer.mjs';
import { startMock } from '../e2e/support/mock.mjs';
import { eventually, tool, useRig, watch } from './support.mjs';

const HOSTILE = '<img src=x onerror=alert(1)>"</pre></textarea>';
const operations = (names) => ({
  openapi: '3.1.0',
  paths: Object.fromEntries(names.map((name) => [`/${name}/{id}`, { get: { operationId: name, summary: `Read ${name} by their id` } }])),
});
const SPEC = operations(['orders', 'people', 'refunds', 'stock']);

async function callAs({ mcp_url, key }, name, args = {}, session = '') {
  const body = JSON.stringify({ jsonrpc: '2.0', id: 1, method: 'tools/call', params: { name, arguments: args } });
  const headers = { authorization: `Bearer ${key}`, 'toolgate-session-id': session };
  return (await (await fetch(mcp_url, { method: 'POST', headers, body })).json()).result;
}

/** A page that may reach only loopback, and must log no error of its own. */
async function newPage(t, rig) {
  const context = await rig.browser.newContext({ viewport: { width: 1360, height: 900 } });
  await context.route((url) => url.hostname !== '127.0.0.1', (route) => route.abort());
  const page = await context.newPage();
  const seen = watch(page);
  page.on('request', (request) => request.url().startsWith(rig.gateway.url) || seen.errors.push(request.url()));
  t.after(async () => {
    await context.close();
    assert.deepEqual([...seen.errors, ...seen.messages.filter((message) => /Content Security Policy/.test(message))], []);
  });
  /** Returns once the form has its answer, its next page or a question, so that no later step reads the page before. */
  page.press = async (name) => {
    await page.getByRole('button', { name, exact: true }).click();
    await page.locator('body:not(:has([aria-busy])), dialog[open]').first().waitFor();
    await page.waitForLoadState();
  };
  page.follow = (name) => page.getByRole('link', { name, exact: true }).first().click().then(() => page.waitForLoadState());
  page.sees = (text) => page.getByText(text).first().waitFor();
  page.open = (path) => page.goto(`${rig.gateway.url}/dashboard/${path}`);
  return page;
}

/** axe-core finds nothing serious and nothing overflows, light and dark, wide and narrow. */
async function inspect(page, name) {
  await page.evaluate(axe.source);
  for (const [colorScheme, width] of [['light', 1360], ['dark', 1360], ['dark', 390], ['light', 390]]) {
    await page.emulateMedia({ colorScheme });
    await page.setViewportSize({ width, height: 900 });
    if (process.env.SCREENSHOTS) await page.screenshot({ path: `${process.env.SCREENSHOTS}/${colorScheme}-${width}-${name}.png`, fullPage: true });
    const { violations } = await page.evaluate(() => globalThis.axe.run({ resultTypes: ['violations'] }));
    const serious = violations.filter(({ impact }) => impact === 'serious' || impact === 'critical');
    const overflow = await page.evaluate(() => document.documentElement.scrollWidth - innerWidth);
    assert.deepEqual([overflow, ...serious.map(({ id, nodes }) => `${id}: ${nodes[0].html}`)], [0], `${name}, ${colorScheme}, ${width}`);
  }
}

describe('the dashboard', () => {
  const rig = useRig({ webMcp: false, flags: ['--allow-egress', '127.0.0.1'] });

  /** Signs in to a new workspace with its own key. */
  async function enter(t, slug, config = {}) {
    const { keys } = await rig.gateway.admin('PUT', `workspaces/${slug}`, config);
    const admin = (method, path, body) => rig.gateway.admin(method, `workspaces/${slug}/${path}`, body);
    const page = await newPage(t, rig);
    await page.open('');
    await page.getByLabel('Admin token or workspace key').fill((await admin('POST', 'keys', { scope: 'workspace' })).key);
    await page.press('Sign in');
    await page.sees('Overview');
    return { page, admin, agents: keys };
  }

  async function startApi(t) {
    const api = await startMock(() => ({ body: JSON.stringify({ note: HOSTILE }) }));
    t.after(api.stop);
    return { api, shop: { openapi: { inline: SPEC }, base_url: api.url } };
  }

  test('a newcomer connects an API, gives an agent three tools, tries one and sees its cost', async (t) => {
    const [{ api }, { page, admin }] = [await startApi(t), await enter(t, 'newcomer')];
    await admin('POST', 'credits', { amount_cents: 100, idempotency_key: 'first' });
    // On a slow line, where a page is there before its script, and a form waits for its answer.
    await page.route(/script\.js|\/dashboard\/api\//, (route) => setTimeout(300).then(() => route.continue()));
    await page.follow('Connect an API');
    await page.locator('[name=slug]').fill('shop');
    await page.getByLabel('Or upload').setInputFiles({ name: 'a.json', mimeType: 'text/plain', buffer: Buffer.from(JSON.stringify(SPEC)) });
    await page.getByLabel('Base URL').fill(api.url);
    await page.getByLabel('Price of a call').fill('two');
    await page.getByLabel('Signs in with').selectOption('bearer');
    await page.getByLabel('Secret').fill('shop-secret');
    await page.press('Save');
    await page.locator('[name=cost_cents][aria-invalid] ~ .mistake', { hasText: 'amount of cents' }).waitFor();
    assert.equal(await page.getByLabel('Base URL').inputValue(), api.url);
    await page.getByLabel('Price of a call').fill('2');
    await page.press('Preview tools');
    await page.sees('+ connection_shop_refunds');
    await page.press('Save');
    await page.sees('4 tools');

    await page.follow('Overview');
    await page.follow('Create an agent');
    await page.locator('[name=slug]').fill('helper');
    for (const name of ['orders', 'people', 'stock']) {
      await page.getByLabel('Search tools').fill(`read ${name}`);
      await page.locator('.picker li:visible [name=tools]').check();
    }
    await page.sees(/3 of 4 picked · about \d+ tokens/);
    await page.press('Create agent');
    await page.locator('dialog pre', { hasText: /^tga_/ }).waitFor();
    await page.press('Done');
    await page.getByLabel('id', { exact: true }).fill('7');
    await page.press('Call it');
    await page.sees('The call succeeded.');
    assert.deepEqual(api.received.map(({ url, headers }) => [url, headers.authorization]), [['/orders/7', 'Bearer shop-secret']]);

    await page.follow('Activity');
    assert.match(await page.getByRole('row', { name: /shop_orders/ }).innerText(), /\s1\s+0%[^]*2¢\s+just now/);
    await page.press('Remove unused tools');
    await page.sees('Done.');
    assert.deepEqual((await admin('GET', 'agents/helper')).tools, ['connection_shop_orders']);
    await page.open('connections/shop');
    await page.getByLabel('Price of a call').fill('3');
    await page.press('Save');
    await page.sees('Done.');
    await page.press('Delete');
    await page.sees('These agents will lose tools: helper.');
    await page.press('Cancel');
    assert.equal((await admin('GET', 'connections/shop')).cost_cents, 3);
  });

  test('a deleted agent is restored with its key', async (t) => {
    const { page, admin, agents } = await enter(t, 'undo', { agents: { bot: {} } });
    await admin('DELETE', 'agents/bot');
    await page.open('workspace/deleted');
    await inspect(page, 'deleted');
    await page.press('Restore');
    await page.sees('Nothing to restore');
    assert.equal((await callAs(agents[0], 'agnt_credits_balance')).isError, false);
  });

  test('a held call appears by itself with its arguments, and runs when approved', async (t) => {
    const { api, shop } = await startApi(t);
    const bot = { tools: ['*'], always_ask: ['*_refunds'], approval_wait_seconds: 45 };
    const { page, agents } = await enter(t, 'careful', { connections: { shop }, agents: { bot } });
    await callAs(agents[0], 'escalate_to_human', { question: HOSTILE });
    await page.open('inbox');
    await page.getByLabel('Your answer').fill('Half');
    const call = callAs(agents[0], 'connection_shop_refunds', { id: `${HOSTILE}\u202e` });
    assert.equal(await page.locator('.case pre').innerText(), JSON.stringify({ id: `${HOSTILE}@` }, null, 2).replace('@', '\\u{202e}'));
    assert.equal(await page.getByLabel('Your answer').inputValue(), 'Half');
    assert.equal(api.received.length, 0);
    await page.press('Approve');
    assert.equal((await call).isError, false);
  });

  test('a person connects by OAuth', async (t) => {
    const [issuer, { page }] = [await startIssuer(`${rig.gateway.url}/oauth/callback`), await enter(t, 'oauth')];
    const spec = await startMock(() => ({ body: JSON.stringify({ ...SPEC, servers: [{ url: issuer.api.url }] }) }));
    t.after(() => Promise.all([issuer.stop(), spec.stop()]));
    await page.open('new/connection');
    await page.getByLabel('Signs in with').selectOption('oauth2');
    const typed = { slug: 'books', 'openapi.url': spec.url, 'auth.client_id': CLIENT.id, 'auth.secret': CLIENT.secret, 'auth.scopes': 'openid books' };
    const urls = { base_url: issuer.api.url, 'auth.authorization_url': `${issuer.url}/auth`, 'auth.token_url': `${issuer.url}/token` };
    for (const [name, value] of Object.entries({ ...typed, ...urls })) await page.locator(`[name="${name}"]`).fill(value);
    await page.press('Save');
    await page.press('Connect');
    const [vendor] = await Promise.all([page.context().waitForEvent('page'), page.follow('Sign in at the vendor')]);
    await vendor.locator('[name=login]').fill('ada');
    await vendor.locator('[name=password]').fill('any');
    await vendor.getByRole('button', { name: 'Sign-in' }).click();
    await vendor.getByRole('button', { name: 'Continue' }).click();
    await vendor.getByText('Connected: books').waitFor();
    await page.bringToFront();
    await page.getByRole('button', { name: 'Disconnect' }).waitFor();
  });

  test("a site edit is served, and never overwrites someone else's", async (t) => {
    const { page, admin } = await enter(t, 'shopfront', { sites: { shop: { tools: [tool('searchProducts', { execute_js: `\n// ${HOSTILE}` })] } } });
    await page.open('sites/shop');
    assert.equal(await page.locator('[name="hints.read_only"] option:checked').textContent(), 'Auto (on)');
    await page.press('Add a tool');
    const row = page.locator('[data-row]').last();
    const typed = { name: 'addToCart', description: 'Adds', path: '/products/*', execute_js: 'return (', input_schema: '{"type": "object", "maxProperties": 9007199254740993}' };
    for (const [name, value] of Object.entries(typed)) await row.locator(`[name=${name}]`).fill(value);
    await row.getByLabel('Consequential').selectOption('On');
    await page.press('Save');
    await row.locator('[name=execute_js][aria-invalid]').fill('return 1');
    await page.press('Save');
    await page.sees('Done.');
    await page.getByLabel('What does this path get?').fill('/products/mug');
    await page.press('Show');
    await eventually(() => page.locator('#served code').allInnerTexts(), ['searchProducts', 'addToCart']);
    const site = await admin('GET', 'sites/shop');
    const served = await (await fetch(`${rig.gateway.url}/api/sites/${site.public_id}/config?path=/products/mug`)).text();
    assert.match(served, /9007199254740993.*"consequentialHint":true/);
    assert.equal(site.tools[0].execute_js, `\n// ${HOSTILE}`);

    await admin('PATCH', 'sites/shop', { poll_interval: 7 });
    await page.press('Save');
    await page.sees('someone else has changed this');
    assert.equal((await admin('GET', 'sites/shop')).poll_interval, 7);
  });

  test('the picker searches 2,000 tools, and keeps patterns', async (t) => {
    const big = { openapi: { inline: operations(Array.from({ length: 2000 }, (_, n) => `op${n}`)) }, base_url: 'http://127.0.0.1:9' };
    const { page, admin } = await enter(t, 'large', { connections: { big }, agents: { bot: { tools: ['*_op1*'], always_ask: ['agnt_*'] } } });
    await page.open('agents/bot/settings');
    await page.sees('1111 of 2000 picked');
    await page.getByLabel('Search tools').fill('op1999');
    await page.locator('.picker li:visible [data-tokens]').uncheck();
    await page.getByLabel('Search tools').fill('op777');
    for (const name of ['tools', 'always_ask']) await page.locator(`.picker li:visible [name=${name}]`).check();
    await page.getByLabel('Budget for a day').fill('50');
    await page.press('Save');
    await page.sees('Done.');
    const { tools, exclude_tools, always_ask, budget } = await admin('GET', 'agents/bot');
    const [picked, dropped] = ['connection_big_op777', 'connection_big_op1999'];
    assert.deepEqual([tools, exclude_tools, always_ask, budget], [[picked, '*_op1*'], [dropped], [picked, 'agnt_*'], { cents_per_day: 50 }]);
  });

  const LISTS = ['', 'inbox', 'agents', 'connections', 'apis', 'sites', 'usage', 'usage/ledger', 'usage/audit', 'workspace', 'new/agent'].concat(
    ['skills', 'lead-lists', 'webhooks', 'keys', 'deleted', 'settings'].map((tab) => `workspace/${tab}`),
  );
  async function inspectAll(page, state, paths) {
    for (const path of paths) {
      assert.equal((await page.open(path)).status(), path === 'nowhere' ? 404 : 200, path);
      await inspect(page, `${state}-${path.replaceAll('/', '-') || 'overview'}`);
    }
  }

  test('every empty page is accessible', async (t) => {
    const stranger = await newPage(t, rig);
    await stranger.open('agents');
    await inspect(stranger, 'empty-sign-in');
    await inspectAll((await enter(t, 'empty')).page, 'empty', [...LISTS, 'new/connection', 'new/server', 'nowhere']);
  });

  test('every full page is accessible, and what agents wrote stays text', async (t) => {
    const { api, shop } = await startApi(t);
    let description = 'Lists issues';
    const server = await startMock(({ body }) => {
      const result = { supportedVersions: ['2026-07-28'], tools: [{ name: 'list_issues', description, inputSchema: { type: 'object' } }] };
      return { body: JSON.stringify({ jsonrpc: '2.0', id: JSON.parse(body).id, result }) };
    });
    t.after(server.stop);
    await rig.gateway.admin('PUT', 'data-apis/weather', { ...shop, cost_cents: 0.5 });
    const { page, admin, agents } = await enter(t, 'full', {
      data_apis: ['weather'],
      connections: { shop: { ...shop, cost_cents: 2 } },
      mcp_servers: { tracker: { url: server.url } },
      agents: { support: { tools: ['connection_*', 'tracker_*'], always_ask: ['*_refunds'], approval_wait_seconds: 0, budget: { cents_per_day: 500 } } },
      sites: { shop: { tools: [tool('searchProducts')], form_tools: [{ name: 'subscribe', description: 'Joins the newsletter', selector: 'form' }] } },
      lead_lists: { founders: { key_field: 'email' } },
    });
    await admin('POST', 'credits', { amount_cents: 5000, idempotency_key: 'invoice-1' });
    for (const name of ['orders', 'orders', 'people', 'refunds']) await callAs(agents[0], `connection_shop_${name}`, { id: '7' }, HOSTILE);
    await callAs(agents[0], `=${HOSTILE}`);
    await callAs(agents[0], 'agnt_request_config_change', { request: HOSTILE });
    const patch = { tools: ['data_weather_stock'], always_ask: null };
    await callAs(await admin('POST', 'keys', { scope: 'builder' }), 'propose_agent_patch', { agent: 'support', patch, rationale: 'It needs the stock.' });
    description = HOSTILE;
    await admin('POST', 'mcp-servers/tracker/refresh');

    const file = (name, text) => ({ name, mimeType: 'text/csv', buffer: Buffer.from(text) });
    for (const [path, typed, button] of [
      ['workspace', { '[type=file]': file('<b> notes.csv', 'a,b') }, 'Upload'],
      ['workspace/lead-lists/founders', { '[type=file]': file('a.csv', 'Email;Name\nann@x.example;Ann') }, 'Import'],
      ['workspace/skills', { '[name=slug]': 'echo', '[name=description]': 'Gives its input back' }, 'Save'],
      ['workspace/webhooks', { '[name=slug]': 'ops', '[name=url]': api.url }, 'Save'],
    ]) {
      await page.open(path);
      for (const [selector, value] of Object.entries(typed)) await page[value.buffer ? 'setInputFiles' : 'fill'](selector, value);
      if (path.endsWith('webhooks')) await page.getByLabel('agent.message').check();
      await page.press(button);
      if (path.endsWith('webhooks')) await page.press('Done');
      await page.locator('#flash .good').waitFor();
    }
    await callAs(agents[0], 'agnt_webhooks_send', { endpoint: 'ops', text: HOSTILE });
    const members = ['connections/shop', 'servers/tracker', 'apis/weather', 'sites/shop', 'workspace/skills/echo', 'workspace/webhooks/ops', 'workspace/lead-lists/founders'];
    await inspectAll(page, 'full', [...LISTS, ...members, ...['', '/settings', '/try', '/connect'].map((tab) => `agents/support${tab}`)]);

    await page.open('usage?status=error');
    const [download] = await Promise.all([page.waitForEvent('download'), page.follow('Export CSV')]);
    assert.match(await readFile(await download.path(), 'utf8'), /"'=<img[^\n]*UNKNOWN_TOOL[^\n]*\n[^\n]*APPROVAL_REQUIRED[^\n]*\n$/);
    await page.open('servers/tracker');
    await page.press('Accept');
    await page.getByRole('cell', { name: HOSTILE }).waitFor();
  });
});

describe("the demo's dashboard", () => {
  const rig = useRig({ webMcp: false, command: 'demo' });

  test('its link signs in once, to charts that are not empty', async (t) => {
    const link = () => /http\S+sign-in\S+/.exec(rig.gateway.stdout())?.[0];
    await eventually(() => Boolean(link()));
    const [page, second] = [await newPage(t, rig), await newPage(t, rig)];
    await page.goto(link());
    await page.locator('.chart.cost_cents rect:not(.none)').first().waitFor();
    await inspect(page, 'demo-overview');
    for (const path of ['new/api', 'new/workspace', 'apis/catalog', 'usage/ledger', 'workspace/settings']) {
      await page.open(path);
      await inspect(page, `demo-${path.replace('/', '-')}`);
    }
    await second.goto(link());
    await second.sees('That link has been used.');
  });
});
