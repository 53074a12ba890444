import assert from 'node:assert/strict';
import { once } from 'node:events';
import { get } from 'node:http';
import { buffer } from 'node:stream/consumers';
import { describe, test } from 'node:test';
import { gunzipSync } from 'node:zlib';

import { eventually, formTool, hasTools, tool, toolNames, useFixture } from './support.mjs';

describe('tools', () => {
  const fixture = useFixture();

  test('the snippet is served precompressed, in at most 5000 bytes, with an ETag', async (t) => {
    const ask = async (headers) => (await once(get(`${fixture.gateway.url}/snippet.js`, { headers }), 'response'))[0];
    const response = await ask({ 'accept-encoding': 'gzip' });
    const gzipped = await buffer(response);
    t.diagnostic(`${gzipped.length} bytes gzipped`);
    assert.ok(gzipped.length <= 5000, `${gzipped.length} bytes`);
    assert.deepEqual(gunzipSync(gzipped), await buffer(await ask({})));
    const again = await ask({ 'accept-encoding': 'gzip', 'if-none-match': response.headers.etag });
    assert.equal(again.resume().statusCode, 304);
  });

  test('the tag that the admin API gives registers titles, schemas and hints, in silence', async (t) => {
    const input_schema = { type: 'object', properties: { id: { type: 'string' } }, required: ['id'] };
    const config = { tools: [tool('getReviews', { input_schema }), tool('placeOrder'), tool('off', { enabled: false })] };
    const site = await fixture.site(t, config);
    const { page, messages } = await site.open({ tag: (await site.save(config)).snippet });
    await hasTools(page, ['getReviews', 'placeOrder']);
    const [reviews, order] = await page.evaluate(async () =>
      (await document.modelContext.getTools()).map(({ title, description, inputSchema, annotations }) => {
        const hints = Object.keys(annotations).filter((hint) => annotations[hint]);
        return { title, description, inputSchema, hints: hints.sort() };
      }),
    );
    const hints = ['readOnlyHint', 'untrustedContentHint'];
    assert.deepEqual(reviews, { title: 'Get reviews', description: 'About getReviews', inputSchema: input_schema, hints });
    assert.deepEqual([order.title, order.hints], ['Place order', ['consequentialHint']]);
    assert.deepEqual(messages, []);
  });

  test('a call gives what the code returns, or the message of what it throws', async (t) => {
    const cases = {
      sum: ['await null\nreturn {sum: args.a + window.offset} // last line', { sum: 42 }],
      zero: ['return 0', 0],
      nothing: ['window.offset', null],
      error: ['throw new Error("out of stock")', { error: 'out of stock' }],
      text: ['await Promise.reject("no")', { error: 'no' }],
      empty: ['throw null', { error: 'null' }],
    };
    const tools = Object.entries(cases).map(([name, [execute_js]]) => tool(name, { execute_js }));
    const { page, call } = await fixture.visit(t, { tools }, { body: '<script>offset = 40</script>' });
    await hasTools(page, Object.keys(cases));
    for (const [name, [, result]] of Object.entries(cases)) assert.deepEqual(await call(name, { a: 2 }), result, name);
  });

  test('a module is asked for under the version that the gateway caches for good', async (t) => {
    const tools = [tool('greet', { execute_js: 'return "café ☕ 😀"' })];
    const { site, page, call } = await fixture.visit(t, { tools });
    await hasTools(page, ['greet']);
    assert.equal(await call('greet'), 'café ☕ 😀');
    const modules = site.requests.filter((request) => request.url.pathname.includes('/tools/'));
    assert.equal(modules.length, 1);
    assert.match(modules[0].answerHeaders['cache-control'], /immutable/);
  });

  test('exposedTo shows a tool to a frame of that origin', async (t) => {
    const site = await fixture.site(t, {});
    const frameUrl = `${site.proxy}/frame`;
    site.intercept = ({ url }) => url.pathname === '/frame' && { status: 200, headers: { 'content-type': 'text/html' } };
    await site.save({ tools: [tool('shared', { exposed_to: [site.proxy] }), tool('private')] });
    const { page } = await site.open({ body: `<iframe allow="tools" src="${frameUrl}"></iframe>` });
    await hasTools(page, ['shared', 'private']);
    const list = async (origin) => (await document.modelContext.getTools({ fromOrigins: [origin] })).map((tool) => tool.name);
    await eventually(() => page.frame({ url: frameUrl }).evaluate(list, site.origin), ['shared']);
  });

  test('a tool that the browser refuses stops no other, and data-debug says why', async (t) => {
    const body = `<script>document.modelContext.registerTool({name: 'taken', description: 'Own', execute: () => 'own'})</script>`;
    const { site, page, call, logs } = await fixture.visit(t, { tools: [tool('taken'), tool('fine')] }, { body, debug: true });
    await logs(/^\[toolgate\] taken is not registered: \w+/);
    await logs(/^\[toolgate\] fine is registered/);
    await hasTools(page, ['taken', 'fine']);
    assert.equal(await call('fine'), 'fine');
    await site.save({});
    await hasTools(page, ['taken']);
    assert.equal(await call('taken'), 'own');
  });

  test('code that failed to load is loaded again by the next call', async (t) => {
    const site = await fixture.site(t, { tools: [tool('flaky')] });
    site.intercept = ({ url }) => url.pathname.includes('/tools/') && { status: 503 };
    const { page, call, logs } = await site.open({ debug: true });
    await logs(/flaky cannot load its code/);
    await hasTools(page, ['flaky']);
    assert.match((await call('flaky')).error, /Failed to fetch/);
    site.intercept = () => undefined;
    assert.equal(await call('flaky'), 'flaky');
  });

  const policies = {
    'a host list': (site) => `${site.proxy}/snippet.js ${site.proxy}/api/sites/${site.id}/`,
    'a nonce': () => `'nonce-abc'`,
    'strict-dynamic': () => `'nonce-abc' 'strict-dynamic'`,
  };
  for (const [kind, sources] of Object.entries(policies)) {
    test(`tools work under Trusted Types and a strict policy with ${kind}`, async (t) => {
      const tools = [tool('plain'), tool('markup', { execute_js: 'document.body.innerHTML = "<b>"' })];
      const site = await fixture.site(t, { tools, form_tools: [formTool('join')] });
      const policy =
        `default-src 'none'; img-src data:; script-src ${sources(site)}; connect-src ${site.proxy}/api/sites/${site.id}/; ` +
        `require-trusted-types-for 'script'; trusted-types 'none'`;
      const headers = { 'content-security-policy': policy, 'cross-origin-embedder-policy': 'require-corp' };
      const { page, call, messages } = await site.open({ headers, body: '<form id="join"></form>', tag: site.tag('nonce="abc"') });
      await hasTools(page, ['plain', 'markup', 'join']);
      assert.equal(await call('plain'), 'plain');
      assert.deepEqual(messages, []);
      assert.match((await call('markup')).error, /TrustedHTML/, 'the policy is in force');
    });
  }

  test('quotes, </script> and line separators stay text', async (t) => {
    const text = `"'\`\${x}\\ </script><img src=x onerror="window.ran=1"> \u2028\u2029\n end`;
    const selector = `form[data-x="\\"'</script>\u2028\u2029"]`;
    const input_schema = { type: 'object', properties: { [text]: { type: 'string', description: text } } };
    const config = {
      tools: [tool('echo', { description: text, input_schema, execute_js: `return {text: ${JSON.stringify(text)}}` })],
      form_tools: [formTool('odd', { description: text, selector })],
    };
    const body = `<form data-x="&quot;'&lt;/script>\u2028\u2029"></form>`;
    const { site, page, call } = await fixture.visit(t, config, { body, debug: true });
    await hasTools(page, ['echo', 'odd']);
    const tools = await page.webmcp.tools();
    assert.deepEqual(tools.map((tool) => tool.description), [text, text]);
    assert.deepEqual(tools.find((tool) => tool.name === 'echo').inputSchema, input_schema);
    assert.deepEqual(await call('echo'), { text });
    assert.deepEqual(await page.evaluate(() => [window.ran, document.images.length]), [undefined, 0]);

    await assert.rejects(site.save({ tools: [tool('x', { name: text })] }), /is not a tool name/);
    await site.nextPoll();
    assert.deepEqual(await toolNames(page), ['echo', 'odd']);
  });

  test('a second tag does nothing', async (t) => {
    const site = await fixture.site(t, { poll_interval: 300, tools: [tool('one')] });
    const { page, messages, call, logs } = await site.open({ tag: site.tag('data-debug').repeat(2) });
    await logs(/is on this page already/);
    await hasTools(page, ['one']);
    assert.equal(await call('one'), 'one');
    assert.equal(site.polls().length, 1);
    assert.deepEqual(messages.filter((message) => /not registered/.test(message)), []);
  });

  test('behind a path prefix, everything is fetched under that prefix', async (t) => {
    const site = await fixture.site(t, { tools: [tool('one')] });
    const { page, call } = await site.open({ tag: site.tag('', `${site.proxy}/cdn`) });
    await hasTools(page, ['one']);
    assert.equal(await call('one'), 'one');
    const prefixes = () => [...new Set(performance.getEntriesByType('resource').map(({ name }) => name.split('/')[3]))];
    assert.deepEqual(await page.evaluate(prefixes), ['cdn']);
  });

  test('the page keeps its own globals and built-ins', async (t) => {
    const body = `<form id="join"></form><script>
      const state = () => [Object.keys(window).join(), fetch, history.pushState, history.replaceState,
        Event.prototype.preventDefault, SubmitEvent.prototype.respondWith, HTMLFormElement.prototype.reset];
      const before = state();
      document.changed = () => state().filter((value, index) => value !== before[index]).map(String);
    </script>`;
    const { page } = await fixture.visit(t, { tools: [tool('one')], form_tools: [formTool('join')] }, { body });
    await hasTools(page, ['one', 'join']);
    assert.deepEqual(await page.evaluate(() => document.changed()), []);
  });
});
