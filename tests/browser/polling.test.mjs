import assert from 'node:assert/strict';
import { describe, test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';

import { eventually, formTool, hasTools, tool, toolNames, useFixture } from './support.mjs';
import { openTabs } from './tabs.mjs';

/** Records registrations, changes to forms, and the waits that the snippet chooses, which a busy machine cannot blur. */
const SPY = `<form id="join"></form><script>
  const spied = (window.spied = {registered: [], mutations: 0, waits: []});
  const context = document.modelContext, register = context.registerTool, delay = setTimeout;
  context.registerTool = (tool, options) => (spied.registered.push(tool.name), register.call(context, tool, options));
  new MutationObserver((records) => (spied.mutations += records.length)).observe(document.forms[0], {attributes: true});
  window.setTimeout = (run, wait) => (spied.waits.push(wait), delay(run, wait));
</script>`;
const spied = (page) => page.evaluate(() => window.spied);
const isConfig = ({ url }) => url.pathname.endsWith('/config');
const gaps = (polls) => polls.slice(1).map((poll, index) => poll.at - polls[index].at);

describe('polling', () => {
  const fixture = useFixture();

  // These mostly wait, so they share the time.
  describe('with the gateway up', { concurrency: 3 }, () => {
    test('a poll is one conditional GET with no cookie, and a 304 touches nothing', async (t) => {
      const site = await fixture.site(t, { tools: [tool('one')], form_tools: [formTool('join')] });
      const { page } = await site.open({ body: SPY });
      await page.context().addCookies([{ name: 'id', value: '1', url: site.proxy, sameSite: 'None', secure: true }]);
      await hasTools(page, ['one', 'join']);
      const { mutations } = await spied(page);
      await eventually(() => site.polls().filter((poll) => poll.status).length >= 5);

      const [first, ...later] = site.polls().filter((poll) => poll.status);
      assert.equal(first.status, 200);
      for (const { status, headers } of later) {
        assert.deepEqual([status, headers['if-none-match']], [304, first.answerHeaders.etag]);
        assert.deepEqual([headers.origin, headers.cookie, headers.referer], [site.origin, undefined, undefined]);
      }
      assert.deepEqual([...new Set(site.requests.map((request) => request.method))], ['GET']);
      assert.ok(Math.min(...gaps(site.polls())) >= 890, `${gaps(site.polls())}`);
      const now = await spied(page);
      assert.deepEqual([now.registered, now.mutations], [['one'], mutations]);
      // The jitter.
      await eventually(async () => {
        const waits = (await spied(page)).waits.filter((wait) => wait > 800 && wait <= 1100);
        return Math.max(...waits) - Math.min(...waits) > 50;
      });
    });

    test('an edit reaches an open page and touches only what changed', async (t) => {
      const form_tools = [formTool('join')];
      const tools = [tool('same'), tool('edited'), tool('dropped')];
      const { site, page, call } = await fixture.visit(t, { tools, form_tools }, { body: SPY });
      await hasTools(page, ['same', 'edited', 'dropped', 'join']);
      assert.equal(await call('edited'), 'edited');
      const { mutations } = await spied(page);
      await site.save({ tools: [tool('added'), tool('edited', { execute_js: 'return "new"' }), tool('same')], form_tools });
      await hasTools(page, ['same', 'edited', 'added', 'join']);
      await eventually(() => call('edited'), 'new');
      const now = await spied(page);
      assert.deepEqual([now.registered.slice(3), now.mutations], [['added', 'edited'], mutations]);
    });

    test('a new pollInterval is taken up', async (t) => {
      const { site, page } = await fixture.visit(t, {}, { body: SPY });
      await site.save({ poll_interval: 1000 });
      await eventually(async () => (await spied(page)).waits.some((wait) => wait > 890_000 && wait <= 1_100_000));
    });

    test("the gateway's 429 keeps the tools, and Retry-After holds back navigation too", async (t) => {
      const tools = [tool('one')];
      const { site, page, call, logs, push } = await fixture.visit(t, { tools }, { debug: true });
      await hasTools(page, ['one']);
      assert.equal(await call('one'), 'one');
      await site.save({ tools, rate_limit: { per_second: 0.15, burst: 1 } });
      await logs(/HTTP 429/);
      await push('/next');
      assert.equal(await call('one'), 'one');
      await site.save({ tools: [tool('two')] });
      await hasTools(page, ['two']);

      const [refused, next] = site.polls().slice(site.polls().findIndex((poll) => poll.status === 429));
      assert.ok(next.at - refused.at >= refused.answerHeaders['retry-after'] * 1000 - 10, `${next.at - refused.at} ms`);
    });

    test('Retry-After may be a date', async (t) => {
      const site = await fixture.site(t, {});
      const headers = { 'retry-after': new Date(Date.now() + 3_600_000).toUTCString() };
      site.intercept = (request) => isConfig(request) && { status: 503, headers };
      const { page } = await site.open({ body: SPY });
      await eventually(async () => (await spied(page)).waits.some((wait) => wait > 3_500_000 && wait < 4_330_000));
    });

    test('5xx and answers that are no config keep the tools, and the wait doubles until one succeeds', async (t) => {
      const { site, page } = await fixture.visit(t, { tools: [tool('one')] }, { body: SPY });
      await hasTools(page, ['one']);
      const faults = [{ status: 500 }, { status: 200, body: '{"login":"required"}' }];
      const failed = [];
      site.intercept = (request) => isConfig(request) && failed.push(request) && faults.shift();
      await eventually(() => failed.length >= 4);
      const [afterOne, afterTwo] = gaps(failed);
      assert.ok(afterOne >= 1790 && afterTwo >= 3590, `${gaps(failed)}`);
      const { registered, waits } = await spied(page);
      assert.ok(waits.findLast((wait) => wait > 500 && wait < 10_000) <= 1100, `${waits}`);
      assert.deepEqual([registered, await toolNames(page)], [['one'], ['one']]);
    });

    test('a first request that fails is tried again long before the interval', async (t) => {
      const site = await fixture.site(t, { poll_interval: 3600, tools: [tool('one')] });
      site.intercept = (request) => isConfig(request) && site.polls().length === 1 && { status: 502 };
      const { page } = await site.open();
      await hasTools(page, ['one']);
      assert.equal(site.polls()[0].status, 502);
    });

    test('a 404 removes tools and form tools', async (t) => {
      const config = { tools: [tool('one')], form_tools: [formTool('join')] };
      const { site, page, logs } = await fixture.visit(t, config, { body: SPY, debug: true });
      await hasTools(page, ['one', 'join']);
      await site.remove();
      await hasTools(page, []);
      await logs(/no such site/);
      assert.deepEqual(await page.$eval('form', (form) => form.getAttributeNames()), ['id']);
    });
  });

  test('a hidden tab pauses, still follows navigation, and catches up when it is shown', async (t) => {
    const site = await fixture.site(t, { tools: [tool('one', { path: '/' })] });
    await site.host();
    const openTab = await openTabs(t);
    const tab = await openTab(site.origin);
    await eventually(() => toolNames(tab), ['one']);
    await (await openTab('about:blank')).show();
    await eventually(() => tab.evaluate(() => document.hidden));
    await tab.evaluate(() => history.pushState(null, '', '/next'));
    await eventually(() => toolNames(tab), []);

    const count = site.polls().length;
    await site.save({ tools: [tool('two')] });
    // Only time can show that nothing happens: this is three intervals.
    await sleep(3000);
    assert.equal(site.polls().length, count);
    await tab.show();
    await eventually(() => toolNames(tab), ['two']);
  });

  test('tools work while the gateway is down, and edits arrive once it is back', async (t) => {
    const { site, page, call } = await fixture.visit(t, { tools: [tool('one')] });
    await hasTools(page, ['one']);
    await eventually(() => page.evaluate(() => performance.getEntries().some(({ name }) => name.includes('/tools/'))));
    const failure = page.waitForEvent('requestfailed');
    await fixture.gateway.pause();
    try {
      await failure;
      assert.equal(await call('one'), 'one');
    } finally {
      await fixture.gateway.resume();
    }
    await eventually(async () => Boolean(await site.save({ tools: [tool('one'), tool('two')] })));
    await hasTools(page, ['one', 'two']);
  });
});
