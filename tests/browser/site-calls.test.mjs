// Tools that call the gateway, what the snippet reports, the check before a tool runs, and cancellation.

import assert from 'node:assert/strict';
import { describe, test } from 'node:test';

import { startMock } from '../e2e/support/mock.mjs';
import { eventually, formTool, hasTools, tool, useFixture } from './support.mjs';

const ITEM = { get: { operationId: 'get' }, post: { operationId: 'post' } };
const SPEC = { openapi: '3.1.0', paths: { '/items/{id}': ITEM } };
const FIND = { name: 'find', calls: { agent: 'front', tool: 'connection_shop_get' } };
const ORDER = { name: 'order', calls: { agent: 'front', tool: 'connection_shop_post', allow_writes: true } };
const FORM = `<form id="join"><input name="email"><button>Go</button></form>
  <script>window.submits = 0; join.onsubmit = (event) => { event.preventDefault(); event.agentInvoked && event.respondWith(Promise.resolve(++submits)) }</script>`;

const posts = (site, end) => site.requests.filter(({ url }) => url.pathname.endsWith(end));

/** Makes the page's config more than a minute old. */
const age = (page) =>
  page.evaluate(() => {
    const { now } = Date;
    Date.now = () => now() + 61_000;
  });

/** Starts a call from within the page, which `window.cancel()` cancels. */
const startCall = (page, name, args) =>
  page.evaluate(async ([name, args]) => {
    const controller = new AbortController();
    window.cancel = () => controller.abort();
    const tool = (await document.modelContext.getTools()).find((tool) => tool.name === name);
    document.modelContext.executeTool(tool, args, { signal: controller.signal }).catch(() => {});
  }, [name, args]);

describe('tools and the gateway', () => {
  const fixture = useFixture({ flags: ['--allow-egress', '127.0.0.1/32'] });

  async function visitShop(t, tools, answer = () => ({ body: '{"price":3}' })) {
    const api = await startMock(answer);
    t.after(api.stop);
    await fixture.gateway.admin('PUT', 'workspaces/tests/connections/shop', { openapi: { inline: SPEC }, base_url: api.url });
    await fixture.gateway.admin('PUT', 'workspaces/tests/agents/front', { tools: ['*'], budget: { calls_per_day: 100 } });
    const visit = await fixture.visit(t, {});
    await visit.site.save({ origins: [visit.site.origin], tools });
    await hasTools(visit.page, tools.map(({ name }) => name));
    return { ...visit, api };
  }

  test('a call is one request with no preflight and no cookie, also from code', async (t) => {
    const double = tool('double', { execute_js: "return 2 * (await toolgate.call('find', args)).price" });
    const { site, page, call } = await visitShop(t, [FIND, double]);
    await page.context().addCookies([{ name: 'session', value: '1', url: site.proxy }]);
    assert.deepEqual(await call('find', { id: 'mug' }), { price: 3 });
    assert.equal(await call('double', { id: 'mug' }), 6);
    assert.match((await call('find', {})).error, /id/);
    const sent = posts(site, '/call').map(({ method, headers }) => [method, headers['content-type'], headers.cookie]);
    assert.deepEqual(sent, Array(3).fill(['POST', 'text/plain;charset=UTF-8', undefined]));
  });

  test('a cancelled call ends its request, and its repeat gets the result of the one write', async (t) => {
    const { promise: released, resolve: release } = Promise.withResolvers();
    let orders = 0;
    const answer = async () => ({ body: JSON.stringify({ order: ++orders, released: await released }) });
    const { site, page, call } = await visitShop(t, [ORDER], answer);
    await startCall(page, 'order', { id: 'mug' });
    await eventually(() => orders, 1);
    await page.evaluate(() => window.cancel());
    await eventually(() => posts(site, '/call')[0].isCutOff);
    release();
    assert.deepEqual([await call('order', { id: 'mug' }), await call('order', { id: 'mug' })], [{ order: 1 }, { order: 2 }]);
  });

  test("a lost call's key outlasts a refusal and one unknown outcome, and large integers keep their digits", async (t) => {
    const { site, call } = await visitShop(t, [ORDER], () => ({ body: '{"id":9007199254740993}' }));
    const refusal = (status, code) => ({ status, body: JSON.stringify({ error: { code, message: code } }) });
    const answers = [refusal(502, 'OUTCOME_UNKNOWN'), refusal(429, 'RATE_LIMITED'), refusal(502, 'OUTCOME_UNKNOWN')];
    site.intercept = ({ url }) => url.pathname.endsWith('/call') && answers.shift();
    while (answers.length) await call('order', { id: 'mug' });
    assert.deepEqual(await call('order', { id: 'mug' }), { id: '9007199254740993' });
    const keys = posts(site, '/call').map(({ url }) => url.search);
    assert.deepEqual(keys.map((key) => key === keys[0]), [true, true, true, false]);
  });

  test('a form that is clicked again during the check is submitted once', async (t) => {
    const config = { poll_interval: 300, form_tools: [formTool('join', { autosubmit: false })] };
    const { site, page, call } = await fixture.visit(t, config, { body: FORM });
    await hasTools(page, ['join']);
    await age(page);
    const { promise: released, resolve: release } = Promise.withResolvers();
    site.intercept = () => released;
    const called = call('join', { email: 'a' });
    await eventually(() => page.inputValue('input'), 'a');
    await page.dblclick('button');
    release();
    assert.deepEqual([await called, await page.evaluate(() => window.submits)], [1, 1]);
  });

  test('code gets the signal, and may still declare that name', async (t) => {
    const waits = tool('waits', { execute_js: 'window.state = 1; await new Promise((done) => (signal.onabort = done)); window.state = 2' });
    const { page, call } = await fixture.visit(t, { tools: [waits, tool('own', { execute_js: 'const signal = 5; return signal' })] });
    await hasTools(page, ['waits', 'own']);
    await startCall(page, 'waits', {});
    await eventually(() => page.evaluate(() => window.state), 1);
    await page.evaluate(() => window.cancel());
    await eventually(() => page.evaluate(() => window.state), 2);
    assert.equal(await call('own'), 5);
  });

  test('a stale config is checked before a tool or a form runs', async (t) => {
    const config = { poll_interval: 300, tools: [tool('count', { execute_js: 'return window.runs = (window.runs ?? 0) + 1' })], form_tools: [formTool('join')] };
    const { site, page, call } = await fixture.visit(t, config, { body: FORM });
    await hasTools(page, ['count', 'join']);
    assert.deepEqual([await call('count'), await call('join', { email: 'a' }), site.polls().length], [1, 1, 1]);
    await age(page);
    assert.deepEqual([await call('count'), await call('count'), site.polls().length], [2, 3, 2]);
    await age(page);
    assert.deepEqual([await call('join', { email: 'a' }), site.polls().length], [2, 3]);

    site.intercept = ({ method }) => method === 'GET' && { status: 502 };
    await age(page);
    assert.equal(await call('count'), 4, 'it works while the gateway is down');
    site.intercept = () => undefined;

    await site.save({ ...config, form_tools: [] });
    await call('join', { email: 'a' }).catch(() => {});
    await hasTools(page, ['count']);
    await site.save({ poll_interval: 300 });
    await age(page);
    await call('count').catch(() => {});
    await hasTools(page, []);
    assert.deepEqual(await page.evaluate(() => [window.runs, window.submits]), [4, 2]);
  });

  test('use is reported in one batch, with no argument or result', async (t) => {
    const tools = [tool('fine'), tool('broken', { execute_js: 'return args.secret.x.y' }), tool('taken')];
    const body = `${FORM}<script>document.modelContext.registerTool({name: 'taken', description: 'Own', execute: () => 1})</script>`;
    const { site, page, call } = await fixture.visit(t, { tools, form_tools: [formTool('join'), formTool('absent')] }, { body });
    await hasTools(page, ['fine', 'broken', 'taken', 'join']);
    await Promise.all([call('fine'), call('fine'), call('broken', { secret: 'hunter' }), call('join', { email: 'hunter' })]);
    const summary = async () => {
      const { days, errors, unregistered } = await site.usage();
      return [days.map((day) => `${day.tool} ${day.calls} ${day.failures}`), [...errors, ...unregistered].map((error) => `${error.tool} ${error.kind}`).sort()];
    };
    await eventually(summary, [['broken 1 1', 'fine 2 0', 'join 1 0'], ['absent NO_FORM', 'broken TypeError', 'taken REFUSED']]);
    const reports = posts(site, '/reports');
    assert.ok(reports.length <= 2);
    assert.deepEqual(new Set(reports.flatMap(({ body }) => JSON.parse(body).flatMap(Object.keys))), new Set(['tool', 'ms', 'error']));
    assert.doesNotMatch(JSON.stringify(reports), /hunter/);
  });

  test('a page that is left reports at once, unless analytics is off', async (t) => {
    const visits = await Promise.all([false, true].map((analytics) => fixture.visit(t, { analytics, tools: [tool('fine')] })));
    for (const { page, call } of visits) {
      await hasTools(page, ['fine']);
      await call('fine');
      await page.goto('about:blank');
    }
    await eventually(() => visits.map(({ site }) => posts(site, '/reports').length), [0, 1]);
  });
});
