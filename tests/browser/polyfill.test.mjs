import assert from 'node:assert/strict';
import { readFile } from 'node:fs/promises';
import { describe, test } from 'node:test';

import { eventually, formTool, tool, toolNames, useFixture } from './support.mjs';

const polyfill = await readFile(new URL('node_modules/@w3c/webmcp-polyfill/dist/polyfill.js', import.meta.url), 'utf8');
const CONFIG = { tools: [tool('always', { execute_js: 'return args' }), tool('home', { path: '/' })] };

describe('without native WebMCP', () => {
  const fixture = useFixture({ webMcp: false });

  test('nothing is asked for, changed or logged', async (t) => {
    const config = { ...CONFIG, form_tools: [formTool('join')] };
    const { site, page, messages, push } = await fixture.visit(t, config, { body: '<form id="join"></form>' });
    assert.equal(await page.evaluate(() => 'modelContext' in document), false);
    await push('/next');
    await page.waitForLoadState('networkidle');
    assert.deepEqual(site.requests.map((request) => request.url.pathname), ['/snippet.js']);
    assert.deepEqual(await page.$eval('form', (form) => form.getAttributeNames()), ['id']);
    assert.deepEqual(messages, []);
  });

  test('data-debug says so', async (t) => {
    const { logs } = await fixture.visit(t, CONFIG, { debug: true });
    await logs(/this browser has no WebMCP/);
  });

  for (const loading of ['', 'defer']) {
    test(`a ${loading ? 'deferred ' : ''}polyfill is used`, async (t) => {
      const site = await fixture.site(t, CONFIG);
      const body = `<script ${loading} src="/polyfill.js"></script>`;
      // Without `async`, the snippet is sure to run before a deferred script.
      const tag = site.tag().replace('async', '');
      const { page, push } = await site.open({ body, tag, files: { '/polyfill.js': polyfill } });
      await eventually(() => toolNames(page), ['always', 'home']);
      const call = async () => document.modelContext.executeTool((await document.modelContext.getTools())[0], { a: 1 });
      assert.deepEqual(JSON.parse(await page.evaluate(call)), { a: 1 });
      await push('/next');
      await eventually(() => toolNames(page), ['always']);
    });
  }

  test('a polyfill of an earlier draft, on navigator and with unregisterTool, is used', async (t) => {
    const body = `<script>
      const names = (window.names = new Set());
      navigator.modelContext = {registerTool(tool) { names.add(tool.name); }, unregisterTool(name) { names.delete(name); }};
    </script>`;
    const { page, push } = await fixture.visit(t, CONFIG, { body });
    const names = () => page.evaluate(() => [...window.names]);
    await eventually(names, ['always', 'home']);
    await push('/next');
    await eventually(names, ['always']);
  });

  test('waitForToolsUntil is given a promise that settles once the tools are there', async (t) => {
    const body = `<script src="/polyfill.js"></script><script>
      document.modelContext.waitForToolsUntil = async (ready) => {
        await ready;
        window.whenReady = (await document.modelContext.getTools()).length;
      };
    </script>`;
    const { page } = await fixture.visit(t, CONFIG, { body, files: { '/polyfill.js': polyfill } });
    await eventually(() => page.evaluate(() => window.whenReady), 2);
  });
});
