import assert from 'node:assert/strict';
import { describe, test } from 'node:test';

import { eventually, formTool, hasTools, tool, toolNames, useFixture } from './support.mjs';

const form = (id, attributes = '') => `<form id="${id}" ${attributes}><input name="email"><button>Go</button></form>`;

const labels = (page, selector) =>
  page.$eval(selector, (form) =>
    Object.fromEntries([...form.attributes].filter(({ name }) => name.startsWith('tool')).map(({ name, value }) => [name, value])),
  );

describe('form tools', () => {
  const fixture = useFixture();

  test('attributes follow the config, and the form ends as it began', async (t) => {
    const body = form('join', 'tooldescription="Own"');
    const { site, page } = await fixture.visit(t, { form_tools: [formTool('join')] }, { body });
    await hasTools(page, ['join']);
    assert.deepEqual(await labels(page, 'form'), { toolname: 'join', tooldescription: 'About join', toolautosubmit: '' });
    await site.save({ form_tools: [formTool('join', { description: 'New', autosubmit: false })] });
    await eventually(() => labels(page, 'form'), { toolname: 'join', tooldescription: 'New' });
    await hasTools(page, ['join']);
    await site.save({});
    await hasTools(page, []);
    assert.deepEqual(await labels(page, 'form'), { tooldescription: 'Own' });
  });

  test("the page's own tools are left alone, and data-debug says why a form tool is missing", async (t) => {
    const body = `${form('named', 'toolname="own" tooldescription="Own"')}${form('taken')}${form('fine')}<p id="text"></p>
      <script>document.modelContext.registerTool({name: 'taken', description: 'Own', execute: () => 'own'})</script>`;
    const form_tools = [formTool('broken', { selector: 'form:no-such-state' }), ...['named', 'taken', 'text', 'fine'].map((name) => formTool(name))];
    const { site, page, call, logs } = await fixture.visit(t, { form_tools }, { body, debug: true });
    await logs(/broken is not registered: SyntaxError/);
    await logs(/named is not registered: its form has a toolname already/);
    await logs(/taken is not registered: the page has a tool of that name/);
    await logs(/text is not registered: no form matches #text/);
    await hasTools(page, ['own', 'taken', 'fine']);
    await site.save({});
    await hasTools(page, ['own', 'taken']);
    assert.deepEqual(await labels(page, '#named'), { toolname: 'own', tooldescription: 'Own' });
    assert.equal(await call('taken'), 'own');
  });

  test('a form that appears, is replaced, is stripped or stops matching is followed', async (t) => {
    const { page, logs } = await fixture.visit(t, { form_tools: [formTool('join')] }, { debug: true });
    await logs(/no form matches/);
    const render = () => page.evaluate((html) => (document.body.innerHTML = html), form('join'));
    for (const change of [render, render, () => page.$eval('form', (form) => form.removeAttribute('toolname'))]) {
      await change();
      await eventually(async () => (await labels(page, 'form')).toolname, 'join');
      await eventually(() => toolNames(page), ['join']);
    }
    await page.$eval('form', (form) => (form.id = 'other'));
    await eventually(() => labels(page, 'form'), {});
    await hasTools(page, []);
  });

  test('a form with password or card inputs is offered only if its tool allows that', async (t) => {
    const inputs = { login: 'type="password"', pay: 'autocomplete="billing cc-number"', verify: 'name="cvv"', allowed: 'type="password"', plain: 'name="account"' };
    const body = Object.entries(inputs).map(([id, input]) => `<form id="${id}"><input ${input} name="a"><button>Go</button></form>`);
    const form_tools = Object.keys(inputs).map((name) => formTool(name, name === 'allowed' ? { allow_sensitive: true } : {}));
    const { page, logs } = await fixture.visit(t, { form_tools }, { body: body.join('') });
    await hasTools(page, ['allowed', 'plain']);
    await logs(/login is not registered: its form has password or card inputs; see allow_sensitive/);

    // Neither showing a password nor adding one later gets round it.
    await page.$eval('#login input', (input) => (input.type = 'text'));
    await page.$eval('#plain', (form) => form.insertAdjacentHTML('beforeend', '<input type="password" name="b">'));
    await hasTools(page, ['allowed']);
  });

  test('a name can pass between a tool and a form tool', async (t) => {
    const { site, page, call } = await fixture.visit(t, { tools: [tool('join')] }, { body: form('join', 'onsubmit="return false"') });
    await hasTools(page, ['join']);
    await site.save({ form_tools: [formTool('join')] });
    await eventually(async () => (await call('join', {})).submitted);
    await site.save({ tools: [tool('join')] });
    await eventually(() => labels(page, 'form'), {});
    await eventually(() => call('join'), 'join');
  });

  const handlers = {
    'cancels the event': `form.addEventListener('submit', (e) => { e.preventDefault(); send(); })`,
    'returns false': `form.onsubmit = () => { send(); return false; }`,
    'stops the event and returns false': `form.onsubmit = (e) => { e.stopPropagation(); send(); return false; }`,
    'stops the event at once': `form.onsubmit = (e) => { e.preventDefault(); e.stopImmediatePropagation(); send(); }`,
    'listens on the window': `addEventListener('submit', (e) => { e.preventDefault(); send(); })`,
    'removes the form': `form.onsubmit = (e) => { e.preventDefault(); send(); form.remove(); }`,
    'resets the form': `form.onsubmit = (e) => { e.preventDefault(); send(); form.reset(); }`,
  };
  const script = (handler) => `<script>
    const form = document.forms[0];
    const send = () => (window.sent ??= []).push(form.email.value);
    ${handler}
  </script>`;
  const visit = async (t, handler, rest) => {
    const visited = await fixture.visit(t, { form_tools: [formTool('join', rest)] }, { body: form('join') + script(handler) });
    await hasTools(visited.page, ['join']);
    return visited;
  };

  for (const [deed, handler] of Object.entries(handlers)) {
    test(`the agent hears of success from an AJAX form that ${deed}`, async (t) => {
      const { page, call } = await visit(t, handler);
      assert.equal((await call('join', { email: 'a@example.com' })).submitted, true);
      assert.deepEqual(await page.evaluate(() => window.sent), ['a@example.com']);
    });
  }

  test('a postponed reset still happens, and the page hears of it once', async (t) => {
    const { page, call } = await visit(t, `${handlers['resets the form']}; let resets = 0; form.onreset = () => { window.resets = ++resets; }`);
    await call('join', { email: 'a@example.com' });
    await eventually(() => page.evaluate(() => [document.forms[0].email.value, window.resets]), ['', 1]);
  });

  test("the page's own answer wins", async (t) => {
    const { call } = await visit(t, `form.onsubmit = (e) => { e.preventDefault(); e.respondWith(Promise.resolve({id: 7})); }`);
    assert.deepEqual(await call('join', { email: 'a@example.com' }), { id: 7 });
  });

  test('without autosubmit, the call waits for the visitor', async (t) => {
    const { page, call } = await visit(t, handlers['cancels the event'], { autosubmit: false });
    const result = call('join', { email: 'a@example.com' });
    await eventually(() => page.inputValue('input'), 'a@example.com');
    assert.equal(await page.evaluate(() => window.sent), undefined);
    await page.click('button');
    assert.equal((await result).submitted, true);
  });

  test("a visitor's own submission is not touched", async (t) => {
    const { page } = await visit(t, `form.onsubmit = (e) => { e.preventDefault(); form.reset(); window.seen = [Object.keys(e), form.email.value]; }`);
    await page.fill('input', 'a@example.com');
    await page.click('button');
    await eventually(() => page.evaluate(() => window.seen), [['isTrusted'], '']);
  });

  test('a form with no script still navigates', async (t) => {
    const { page } = await visit(t, '');
    await page.evaluate(async () => {
      const [join] = await document.modelContext.getTools();
      setTimeout(() => document.modelContext.executeTool(join, { email: 'ada' }).catch(() => {}));
    });
    await page.waitForURL('**/?email=ada');
  });
});
