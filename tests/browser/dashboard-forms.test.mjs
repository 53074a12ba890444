// Forms keep what is typed, catch mistakes, and reach everything in the config.

import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { describe, test } from 'node:test';

import { binary } from '../e2e/support/gateway.mjs';
import { SPEC, callAs, inspect, numbered, operations, startApi, startServer, useDashboard } from './dashboard-support.mjs';
import { formTool, tool } from './support.mjs';

const SKILL = { description: 'Echoes', source: 'export default async (input: any) => input' };
const PNG = 'iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg==';

async function rowOf(page, name) {
  const row = page.locator(`[data-row="${name}"]`);
  await row.evaluate((details) => (details.open = true));
  return row;
}

describe("the dashboard's forms", () => {
  const fixture = useDashboard();

  test('edits to rows survive a preview, a link and Back, each in its own row', async (t) => {
    const { page, admin } = await fixture.enter(t, 'back', { sites: { shop: { tools: [tool('first'), tool('second'), tool('third', { enabled: false })] } } });
    await page.open('sites/shop');
    await page.press('Remove', await rowOf(page, 'first'));
    await (await rowOf(page, 'third')).getByLabel('Description').fill('Edited');
    await page.press('Add a tool');
    for (const [name, value] of Object.entries(tool('fourth'))) await page.locator('[data-row]').last().locator(`[name=${name}]`).fill(value);
    await page.getByLabel('What does this path get?').fill('/a');
    await page.press('Show');
    await page.waitForURL(/path=%2Fa/);

    page.stays = true;
    await page.getByRole('link', { name: 'Agents' }).click({ noWaitAfter: true });
    await page.getByLabel('Seconds between').fill('9');
    assert.equal(page.askedToLeave, 1);
    page.stays = false;
    await page.follow('Agents');
    await page.sees('No agents yet');
    await page.goBack();
    await page.sees('This form has edits that you have not saved.');
    await page.press('Save');
    const { tools, poll_interval } = await admin('GET', 'sites/shop');
    const expected = [['second', 'About second', true], ['third', 'Edited', false], ['fourth', 'About fourth', true]];
    assert.deepEqual(tools.map(({ name, description, enabled }) => [name, description, enabled]), expected);
    assert.deepEqual(tools.map(({ execute_js }) => execute_js), expected.map(([name]) => `return '${name}'`));
    assert.equal(poll_interval, 9);
    await page.reload();
    assert.equal(await page.locator('.unsaved').count(), 0);
  });

  test("a conflict shows a colleague's changes, and the next save keeps both people's", async (t) => {
    const { page, admin } = await fixture.enter(t, 'conflict', { sites: { shop: { tools: [tool('first'), tool('second')] } } });
    const colleague = await fixture.newPerson(t, 'conflict');
    await colleague.open('sites/shop');
    await colleague.signIn(fixture.gateway.token);
    await page.open('sites/shop');
    await (await rowOf(page, 'second')).getByLabel('Description').fill('Mine');
    await colleague.getByLabel('Seconds between').fill('7');
    await colleague.press('Remove', await rowOf(colleague, 'first'));
    await (await rowOf(colleague, 'second')).getByLabel('On pages').fill('/theirs');
    await colleague.press('Save');

    await page.press('Save');
    assert.deepEqual(await page.locator('.changes li').allInnerTexts(), [
      'first was removed',
      'second, On pages: from empty to “/theirs”',
      "Seconds between a page's checks for edits: from “300” to “7”",
    ]);
    await inspect(page, 'conflict');
    assert.equal((await admin('GET', 'sites/shop')).tools[0].description, 'About second');
    await page.press('Save');
    const { tools, poll_interval } = await admin('GET', 'sites/shop');
    assert.deepEqual([poll_interval, ...tools.map(({ name, description, path }) => [name, description, path])], [7, ['second', 'Mine', '/theirs']]);
  });

  test("a stale form does not overwrite a colleague's secret unseen, and no secret is kept in the browser", async (t) => {
    const { api, shop } = await startApi(t);
    const config = { connections: { shop: { ...shop, auth: { type: 'bearer', secret: 'first' } } }, agents: { bot: { tools: ['*'] } } };
    const { page, admin, agents } = await fixture.enter(t, 'secrets', config);
    const sent = () => callAs(agents[0], 'connection_shop_orders', { id: '1' }).then(() => api.received.at(-1).headers.authorization);
    await page.open('connections/shop');
    await page.field('Secret').fill('my-secret');
    await page.getByLabel('Price of a call').fill('0.0');
    await admin('PATCH', 'connections/shop', { auth: { secret: 'theirs' } });
    await page.press('Save');
    await page.sees('A secret was changed');
    assert.equal(await sent(), 'Bearer theirs');
    assert.doesNotMatch(await page.evaluate(() => JSON.stringify(sessionStorage)), /my-secret/);
    await page.press('Save');
    assert.equal(await sent(), 'Bearer my-secret');
  });

  test('what is removed from a form is removed', async (t) => {
    const { api } = await startApi(t, () => ({ body: JSON.stringify(SPEC) }));
    const auth = { type: 'oauth2', client_id: 'c', secret: 's', flow: 'client_credentials', token_url: api.url, params: { audience: 'x' } };
    const { page, admin } = await fixture.enter(t, 'removing', {
      skills: { echo: { ...SKILL, input_schema: { properties: { a: {}, b: {} } } } },
      lead_lists: { people: { key_field: 'email', arguments: { a: 1, b: 2 }, fields: { email: 'e', name: 'n' } } },
      connections: { shop: { openapi: { url: api.url }, base_url: api.url, auth } },
    });
    await page.open('workspace/skills/echo');
    await page.getByLabel('Input schema').fill('{"properties": {"a": {"default": null}}}');
    await page.press('Save');
    assert.deepEqual((await admin('GET', 'skills/echo')).input_schema, { properties: { a: { default: null } } });
    await page.open('workspace/lead-lists/people');
    await page.getByLabel('Its arguments').fill('{"a": 1}');
    await page.getByLabel('Path of each field').fill('{"email": "e"}');
    await page.press('Save');
    const list = await admin('GET', 'lead-lists/people');
    assert.deepEqual([list.arguments, list.fields], [{ a: 1 }, { email: 'e' }]);

    await page.open('connections/shop');
    await page.getByLabel('Signs in with').selectOption('none');
    await page.getByLabel('URL of its OpenAPI').fill('');
    await page.press('Save');
    assert.equal(await page.mistakeAt('openapi.url'), 'Fill this in.');
    await page.getByLabel('comes from').selectOption('file');
    const text = JSON.stringify(operations(['orders', 'people', 'refunds', 'stock', 'more']));
    await page.getByLabel('File of its').setInputFiles({ name: 'a.json', mimeType: 'text/plain', buffer: Buffer.from(text) });
    await page.press('Save');
    const saved = await admin('GET', 'connections/shop');
    assert.deepEqual([saved.auth, saved.openapi], [{ type: 'none' }, { text }]);
  });

  test('a save while the server is down says so, and works once it is back', async (t) => {
    const { page, admin } = await fixture.enter(t, 'down', { agents: { bot: {} } });
    await page.open('agents/bot/settings');
    await page.getByLabel(/^Budget for a month/).fill('700');
    await fixture.gateway.pause();
    try {
      await page.press('Save');
      await page.locator('#flash', { hasText: 'toolgate cannot be reached. What you typed is kept.' }).waitFor();
    } finally {
      await fixture.gateway.resume();
    }
    await page.press('Save');
    assert.equal(await page.locator('#messages .note').innerText(), 'Saved.');
    assert.deepEqual((await admin('GET', 'agents/bot')).budget, { cents_per_month: 700 });
  });

  test('mistakes are caught beside their field, and the message is in view', async (t) => {
    const { page, admin } = await fixture.enter(t, 'mistakes', { sites: { shop: { tools: [tool('first'), tool('second')], form_tools: [formTool('join')] } } });
    const { version } = await admin('GET', 'sites/shop');
    await page.open('sites/shop');
    await page.press('Save');
    for (const [name, typed, expected] of [
      ['execute_js', '\nreturn /(a/.test(args.x)', /^line 2: /],
      ['execute_js', 'async (args) => { return 1 }', /never calls it/],
      ['input_schema', '{"query": "string"}', /arguments go under/],
      ['input_schema', '{"properties": {"q": {"type": "text"}}}', /"text" is not a type/],
      ['input_schema', '{\n"type": "object",\n"type": "object"}', /^Line 3: the key "type" is repeated/],
      ['path', '/cart, /checkout', /list of paths/],
      ['selector', 'form#', /not a CSS selector/],
    ]) {
      const control = (await rowOf(page, name === 'selector' ? 'join' : 'second')).locator(`[name=${name}]`);
      const before = await control.inputValue();
      await control.fill(typed);
      await page.press('Save');
      assert.match(await page.mistakeAt(name), expected);
      assert.equal(await control.getAttribute('aria-invalid'), 'true');
      assert.deepEqual(await page.locator('#flash .note').allInnerTexts(), ['Nothing was done. Correct the marked fields.']);
      const isOnTop = (element) => {
        const { x, y, width, height } = element.getBoundingClientRect();
        return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
      };
      for (const selector of ['#flash .note', '.mistake']) assert.equal(await page.locator(selector).evaluate(isOnTop), true, selector);
      if (typed.startsWith('\n')) assert.equal(await page.locator('.code:has([aria-invalid]) .line-numbers').getAttribute('data-numbers'), '1\n2');
      await control.fill(before);
    }
    assert.equal((await admin('GET', 'sites/shop')).version, version);

    await page.open('sites');
    for (const [typed, expected] of [['My Shop', /“My Shop” is not/], ['', /Fill this in/], ['shop', /name is taken/]]) {
      await page.field('Name').fill(typed);
      await page.press('Add site');
      assert.match(await page.mistakeAt('slug'), expected);
    }
    await page.open('workspace/webhooks');
    await page.field('Name').fill('ops');
    await page.press('Save');
    assert.equal(await page.mistakeAt('url'), 'Fill this in.');
    await page.field('URL').fill('http://127.0.0.1:9');
    await page.press('Save');
    assert.match(await page.mistakeAt('events'), /Choose at least one/);
  });

  test('a selector is refused if and only if the browser refuses it', async (t) => {
    const { page, admin } = await fixture.enter(t, 'selectors');
    const selectors = [
      ...['form', '#a', '*', 'a>b', 'a + b ~ c', ' a , b ', '.a.b#c', '[a]', '[ a ~= "b]" i ]', "a[b='c\\'']", '#\\31 a', '.sm\\:flex', '#--a', '#é', 'form:has(> a[b=")"])'],
      ...['form#', '.', '#1a', '.-', 'a >', '> a', 'a,,b', 'a,', 'a > > b', '[a=1]', '[a=/b]', '[=a]', '[a~]', 'a:', 'a)', 'a{}', '<form>', '//form', 'a*', '[a]b'],
    ];
    for (const selector of selectors) {
      const isValid = await page.evaluate((selector) => document.querySelector(selector), selector).then(() => true, () => false);
      const isSaved = await admin('PUT', 'sites/shop?dry_run', { form_tools: [formTool('join', { selector })] }).then(() => true, () => false);
      assert.equal(isSaved, isValid, selector);
    }
  });

  test('trying a tool gives a field for each part of a nested body', async (t) => {
    const { api } = await startApi(t);
    const line = { type: 'object', required: ['sku'], properties: { sku: { type: 'string' }, count: { type: 'integer' } } };
    const properties = {
      'owner.name': { type: ['string', 'null'] },
      note: { anyOf: [{ type: 'string' }, { type: 'null' }] },
      id: { type: 'integer' },
      kind: { enum: ['1', 'b'] },
      address: { $ref: '#/components/schemas/Address' },
      billing: { $ref: '#/components/schemas/Address' },
      lines: { type: 'array', items: line },
      tags: { type: 'array', items: { type: 'string' } },
    };
    const requestBody = { required: true, content: { 'application/json': { schema: { type: 'object', required: ['id'], properties } } } };
    const components = { schemas: { Address: { type: 'object', required: ['city'], properties: { city: { type: 'string' }, isHome: { type: 'boolean' } } } } };
    const shop = { openapi: { inline: { openapi: '3.1.0', components, paths: { '/orders': { post: { operationId: 'order', requestBody } } } } }, base_url: api.url };
    const { page } = await fixture.enter(t, 'nested', { connections: { shop }, agents: { bot: { tools: ['*'] } } });
    await page.open('agents/bot/try');
    await page.press('Call it');
    assert.equal(await page.mistakeAt('arguments.body.id'), 'Fill this in.');
    for (const [label, value] of [['owner.name', 'bob'], ['note', '12'], ['id', '9007199254740993']]) await page.field(label).fill(value);
    await page.field('kind').selectOption({ label: '1' });
    await page.field('city').first().fill('Oslo');
    await page.field('isHome').first().selectOption('false');
    for (const name of ['lines', 'tags']) await page.press(`Add to ${name}`);
    await page.field('sku').fill('007');
    await page.field('Item').last().fill('a, b');
    await page.press('Call it');
    await page.sees('The call succeeded.');
    await inspect(page, 'try-nested');
    const expected = '{"owner.name":"bob","note":"12","id":9007199254740993,"kind":"1","address":{"city":"Oslo","isHome":false},"lines":[{"sku":"007"}],"tags":["a, b"]}';
    assert.equal(api.received[0].body.toString(), expected);
    await page.field('id').fill('seven');
    await page.press('Call it');
    assert.match(await page.mistakeAt('arguments.body.id'), /^expected .*integer.*, got "seven"$/);
    assert.equal(await page.getByText('The call succeeded.').count(), 0);
  });

  test('in a long form to try a tool, an optional group is folded, and is sent once it is filled in', async (t) => {
    const { api } = await startApi(t);
    const group = (names) => ({ type: 'object', properties: Object.fromEntries(names.map((name) => [name, { type: 'string' }])) });
    const schema = { type: 'object', required: ['main'], properties: { main: group(numbered(25, 'part')), rest: group(['city']) } };
    const post = { operationId: 'order', requestBody: { required: true, content: { 'application/json': { schema } } } };
    const shop = { openapi: { inline: { openapi: '3.1.0', paths: { '/orders': { post } } } }, base_url: api.url };
    const { page } = await fixture.enter(t, 'folded', { connections: { shop }, agents: { bot: { tools: ['*'] } } });
    await page.open('agents/bot/try');
    await page.field('part24').fill('last');
    assert.equal(await page.field('city').isVisible(), false);
    await page.locator('summary', { hasText: 'rest' }).click();
    await page.field('city').fill('Oslo');
    await page.press('Call it');
    assert.equal(api.received[0].body.toString(), '{"main":{"part24":"last"},"rest":{"city":"Oslo"}}');
  });

  test('every kind of result is shown', async (t) => {
    const server = await startServer(t, [{ name: 'show' }]);
    const { page } = await fixture.enter(t, 'results', { mcp_servers: { far: { url: server.url } }, agents: { bot: { tools: ['*'] } } });
    await page.open('agents/bot/try');
    server.result = '{"content": [], "structuredContent": {"id": 9007199254740993}}';
    await page.press('Call it');
    await page.sees('"id": 9007199254740993');
    const content = [
      { type: 'image', mimeType: 'image/png', data: PNG },
      { type: 'audio', mimeType: 'audio/wav', data: 'AAAA' },
      { type: 'resource', resource: { uri: 'note://1', text: 'Inside the note' } },
      { type: 'resource', resource: { uri: 'note://2', mimeType: 'application/pdf', blob: 'AAAAAAAA' } },
      { type: 'resource_link', name: 'Elsewhere', uri: 'note://3' },
    ];
    server.result = JSON.stringify({ content });
    await page.press('Call it');
    for (const text of ['audio/wav, 3 bytes', 'Inside the note', 'note://2, application/pdf, 6 bytes', 'note://3']) await page.sees(text);
    assert.equal(await page.locator('canvas').evaluate((canvas) => canvas.getContext('2d').getImageData(0, 0, 1, 1).data[0]), 255);
    await inspect(page, 'try-results');
  });

  test('an operator renames a guarded tool, fixes an argument and trims its result, with a preview', async (t) => {
    const { api, shop } = await startApi(t, () => ({ body: '{"id": 1, "card": "4242"}' }));
    const agents = { bot: { tools: ['connection_shop_orders'] }, careful: { tools: ['*'], always_ask: ['*_orders'] }, other: { tools: ['*_latest'] } };
    const entered = await fixture.enter(t, 'overrides', { connections: { shop: { ...shop, overrides: { stock: { name: 'kept' } } } }, agents });
    const { page, admin } = entered;
    await page.open('connections/shop');
    await page.follow('Customize connection_shop_orders');
    await page.field('New name').fill('latest');
    await page.press('Fix an argument');
    await page.field('Argument').fill('nothing');
    await page.field('Its fixed value').fill('"7"');
    await page.getByLabel('Fields to keep').fill('id');
    await page.getByLabel('A result to try').fill('{"id": 5, "card": "1111"}');
    await page.press('Preview');
    assert.match(await page.locator('.form-row .mistake').innerText(), /no such argument/);
    await page.field('Argument').fill('id');
    await page.press('Preview');
    await page.sees('{"id":5}');
    await page.sees('"name": "connection_shop_latest"');
    await inspect(page, 'override-preview');
    assert.deepEqual((await admin('GET', 'connections/shop')).overrides, { stock: { name: 'kept' } });

    await page.press('Save');
    await page.sees('Tools: 1 renamed.');
    assert.equal((await callAs(entered.agents[0], 'connection_shop_latest')).content[0].text, '{"id":1}');
    assert.equal(api.received[0].url, '/orders/7');
    assert.deepEqual((await admin('GET', 'agents/careful')).always_ask, ['*_orders', 'connection_shop_latest']);
    assert.deepEqual((await admin('GET', 'agents/other')).exclude_tools, ['connection_shop_latest']);
    await page.press('Remove the override');
    await page.confirm('Remove the override');
    assert.deepEqual((await admin('GET', 'connections/shop')).overrides, { stock: { name: 'kept' } });
    assert.deepEqual((await admin('GET', 'agents/bot')).tools, ['connection_shop_orders']);
  });

  test('every key of the config has a field, and saving an untouched form changes nothing', async (t) => {
    const { api, shop } = await startApi(t);
    const server = await startServer(t, [{ name: 'show' }]);
    const rate_limit = { per_second: 0.5, burst: 3 };
    const auth = { type: 'oauth2', client_id: 'c', secret: 's', flow: 'client_credentials', token_url: api.url, scopes: ['a,b', 'c'], params: { 'a.b': '' }, client_auth: 'body' };
    const source = { auth, rate_limit, cost_cents: 0.0001, timeout_seconds: 9, max_concurrency: 2, headers: { 'X-A': 'a', 'X-B': { secret: 'b' } } };
    const override = { name: 'n', description: 'd', arguments: { id: 'true' }, annotations: { read_only: false }, cost_cents: 0, timeout_seconds: 3, select: ['a b'] };
    const bot = { tools: ['connection_shop_orders', 'gone'], exclude_tools: ['connection_shop_people'], files: { read: [] }, rate_limit, approval_wait_seconds: 0 };
    const users = { sign_in: true, allow_self_approval: true, user_budget: { cents_per_day: 2 }, connect_return_url: 'https://a.example/back' };
    const rule = { name: 'few', tools: ['connection_shop_orders'], when: { id: { neq: 'a' } }, then: 'allow', up_to: { count: true, per_day: 5 } };
    const guards = { writes: 'deny', rules: [rule], budget: { calls_per_day: 9 }, redact: { fields: ['a'] } };
    const calls = { name: 'c', calls: { agent: 'bot', tool: 'connection_shop_orders' } };
    const visitors = { origins: ['https://a.example'], visitor_rate_limit: rate_limit, analytics: false };
    const config = {
      low_credits_cents: 5,
      members: { '*@example.com': 'user', 'group:support.leads': 'approver' },
      login: { issuer: api.url, client_id: 'c', secret: 's', scopes: ['email'], groups_claim: 'realm.groups' },
      connections: { shop: { ...shop, ...source, allowed_hosts: ['a.example'], overrides: { stock: override } } },
      mcp_servers: { far: { url: server.url, auth: { type: 'bearer', secret: 's', per_user: true }, prefix: '', pinning: false, repair_schemas: false, refresh_seconds: 999, rate_limit } },
      agents: { bot: { ...bot, ...users, ...guards, prompts: ['far_*'], resources: ['far'], sampling: true, logs: true, code_execution: { skills: ['echo', 'later'] }, workspace_db: { timeout_seconds: 4, allow_apply_migration: false } } },
      sites: { shop: { ...visitors, rate_limit, tools: [calls, tool('a', { hints: { read_only: false }, exposed_to: ['https://a.example'] })], form_tools: [formTool('b')] } },
      skills: { echo: { ...SKILL, timeout_seconds: 5 } },
      webhooks: { ops: { url: api.url, events: ['credits.low'], format: 'slack' } },
      lead_lists: { people: { key_field: 'email', skip_keyless: true } },
    };
    const { page, admin } = await fixture.enter(t, 'whole', config, { asOperator: true });
    const schema = JSON.parse(execFileSync(binary, ['schema']));
    // A workspace's login and its members each have a page.
    delete schema.$defs.Workspace.properties.login;
    // So do an agent's rules.
    schema.$defs.Rules = { properties: { rules: schema.$defs.Agent.properties.rules } };
    delete schema.$defs.Agent.properties.rules;
    schema.$defs.Members = { properties: { members: {} } };
    const keysOf = (part) => {
      const own = Object.entries(part.properties ?? {}).flatMap(([key, member]) => [key, ...keysOf(member)]);
      const nested = [schema.$defs[part.$ref?.split('/').at(-1)], part.items, ...(part.anyOf ?? []), ...(part.oneOf ?? [])];
      return [...own, ...nested.filter(Boolean).flatMap(keysOf)];
    };
    // The command that reads a file resolves the first two. The others have pages of their own, or are uploaded as text.
    const elsewhere = ['env', 'file', 'inline', 'overrides', 'data_apis', ...Object.keys(config).slice(1)];
    const pages = {
      Source: 'connections/shop', McpServer: 'servers/far', Override: 'connections/shop/override?key=stock', Agent: 'agents/bot/settings', Site: 'sites/shop',
      Skill: 'workspace/skills/echo', Webhook: 'workspace/webhooks/ops', LeadList: 'workspace/lead-lists/people', Workspace: 'workspace/settings',
      Login: 'people/login', Members: 'people/members', Rules: 'agents/bot/rules',
    };
    const audited = async () => (await admin('GET', 'audit')).items.map(({ target, detail }) => [target, detail]);
    const before = await audited();
    for (const [type, path] of Object.entries(pages)) {
      await page.open(path);
      const names = await page.locator('form [name], [data-rows]').evaluateAll((all) => all.flatMap((one) => (one.dataset.rows ?? one.name).split('.')));
      assert.deepEqual(keysOf(schema.$defs[type]).filter((key) => !names.includes(key) && !elsewhere.includes(key)), [], type);
      await page.press('Save', page.locator('main form', { has: page.getByRole('button', { name: 'Save', exact: true }) }).last());
      await page.sees('Saved.');
    }
    assert.deepEqual(await audited(), before);
  });
});
