import assert from 'node:assert/strict';
import { describe, test } from 'node:test';

import { eventually, formTool, hasTools, tool, toolNames, useFixture } from './support.mjs';

// No poll falls due within a test, so only navigation can explain a change.
const CONFIG = {
  poll_interval: 3600,
  tools: [tool('always'), tool('product', { path: '/products/*' }), tool('cafe', { path: '/café & bar+' })],
  form_tools: [formTool('join', { path: '/' })],
};
const body = '<form id="join"></form>';

describe('navigation', () => {
  const fixture = useFixture();

  const pages = { 'with the Navigation API': body, 'on a page that replaces it': `${body}<script>var navigation = {}</script>` };
  for (const [kind, body] of Object.entries(pages)) {
    test(`tools follow pushState, back, forward and replaceState ${kind}`, async (t) => {
      const { page, push } = await fixture.visit(t, CONFIG, { body });
      await hasTools(page, ['always', 'join']);
      await push('/products/mug');
      await hasTools(page, ['always', 'product']);
      await page.goBack();
      await hasTools(page, ['always', 'join']);
      await page.goForward();
      await hasTools(page, ['always', 'product']);
      await page.evaluate(() => history.replaceState(null, '', '/café & bar+'));
      await hasTools(page, ['always', 'cafe']);
    });
  }

  test('a new query or fragment asks for nothing, and neither is sent', async (t) => {
    const { site, page, push } = await fixture.visit(t, CONFIG, { body, path: '/?token=1#a' });
    await hasTools(page, ['always', 'join']);
    await push('/?token=2');
    await push('/?token=2#b');
    await push('/products/mug?token=3');
    await hasTools(page, ['always', 'product']);
    assert.deepEqual(site.polls().map((poll) => poll.path), ['/', '/products/mug']);
  });

  test('a late answer for an earlier path is dropped', async (t) => {
    // This page's fetch ignores signals, so the answer does arrive, as one does that is too far along to abort.
    const deaf = `<script>
      const original = fetch;
      window.fetch = async (url, options) => {
        const response = await original(url, {...options, signal: null});
        const config = await response.json();
        response.json = async () => (setTimeout(() => (window.lastRead = url)), config);
        return response;
      };
    </script>`;
    const { site, page, push } = await fixture.visit(t, CONFIG, { body: body + deaf });
    await hasTools(page, ['always', 'join']);
    let release;
    site.intercept = ({ path }) => path === '/products/mug' && new Promise((resolve) => (release = resolve));
    await push('/products/mug');
    await eventually(() => Boolean(release));
    await push('/about');
    await hasTools(page, ['always']);
    release();
    await eventually(() => page.evaluate(() => window.lastRead.endsWith('mug')));
    assert.deepEqual(await toolNames(page), ['always']);
  });

  test('a page restored from the back/forward cache catches up', async (t) => {
    const marker = `<script>addEventListener('pageshow', (event) => (window.isRestored = event.persisted))</script>`;
    const { site, page, call } = await fixture.visit(t, CONFIG, { body: body + marker });
    await hasTools(page, ['always', 'join']);
    await call('always');
    await page.goto(`${site.origin}/products/mug`);
    await hasTools(page, ['always', 'product']);
    await site.save({ ...CONFIG, tools: [tool('always'), tool('added')] });
    await page.evaluate(() => history.back());
    await eventually(() => page.evaluate(() => window.isRestored));
    await eventually(() => toolNames(page), ['added', 'always', 'join']);
  });
});
