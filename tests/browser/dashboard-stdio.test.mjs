// Servers that toolgate runs as commands, and the import of a client's config file.

import assert from 'node:assert/strict';
import { describe, test } from 'node:test';
import { fileURLToPath } from 'node:url';

import { HOSTILE, callAs, inspect, startServer, useDashboard } from './dashboard-support.mjs';

const PYTHON = '/usr/bin/python3';
const SCRIPT = fileURLToPath(new URL('../e2e/servers/stdio.py', import.meta.url));
const SECRET = 'the-secret-of-notes';
const NOTES = { command: PYTHON, args: [SCRIPT], env: { NAME: 'Ann', KEY: { secret: SECRET } }, sandbox: { read: [SCRIPT] } };
const CONFIG = { mcp_servers: { notes: NOTES }, agents: { bot: { tools: ['notes_*'] } } };

const environmentOf = async (agent) => JSON.parse((await callAs(agent, 'notes_environment')).content[0].text);
const processOf = ({ command, args, env, sandbox, idle_seconds }) => ({ command, args, env, sandbox, idle_seconds });

/** A result never shows a secret, so `KEY` is `secret` if both are masked. */
async function assertKeyIs(agent, secret) {
  const echoed = JSON.parse((await callAs(agent, 'notes_echo', { text: secret })).content[0].text);
  assert.deepEqual([(await environmentOf(agent)).KEY, echoed], ['[masked]', '[masked]']);
}

async function addRow(page, button, typed) {
  await page.press(button);
  const row = page.locator('[data-rows]', { has: page.getByRole('button', { name: button, exact: true }) }).locator('[data-row]').last();
  for (const [label, value] of Object.entries(typed)) await row.getByLabel(label, { exact: true }).fill(value);
}

async function save(page) {
  await page.press('Save');
  await page.sees('Saved.');
}

describe("the dashboard's stdio servers", () => {
  const fixture = useDashboard();

  test('the operator creates one, saves it unchanged and edits it, and its secret stays', async (t) => {
    const { page, admin } = await fixture.enter(t, 'creating', {}, { asOperator: true });
    const args = [SCRIPT, 'one, with a comma'];
    await page.open('new/server');
    await page.field('Name').fill('notes');
    await page.field('The server is').selectOption('command');
    for (const label of ['Its URL', 'Signs in with']) assert.equal(await page.field(label).isVisible(), false, label);
    await page.press('Save');
    assert.equal(await page.mistakeAt('command'), 'Fill this in.');
    await page.field('Its command').fill(PYTHON);
    await page.field('Its arguments').fill(args.join('\n'));
    await page.field('Seconds that it runs on without a call').fill('60');
    await addRow(page, 'Add a variable', { Variable: 'NAME', 'Its value': 'Ann' });
    await addRow(page, 'Add a secret variable', { Variable: 'KEY', 'Its secret': SECRET });
    await page.field('Paths that it may read').fill('relative');
    await page.press('Save');
    assert.match(await page.mistakeAt('sandbox.read'), /starts with \//);
    await page.field('Paths that it may read').fill(SCRIPT);
    await page.field('It may reach the network').uncheck();
    await page.field('Most memory, in MB').fill('256');
    await page.field('Most processes and threads').fill('64');
    await page.press('Save');
    await page.sees('notes_echo');
    await inspect(page, 'stdio-server');
    assert.doesNotMatch(await page.content(), new RegExp(SECRET));
    const created = await admin('GET', 'mcp-servers/notes');
    const sandbox = { read: [SCRIPT], network: false, memory_mb: 256, processes: 64 };
    assert.deepEqual(processOf(created), { command: PYTHON, args, env: { NAME: 'Ann', KEY: {} }, sandbox, idle_seconds: 60 });

    await save(page);
    assert.equal((await admin('GET', 'mcp-servers/notes')).version, created.version);

    const agent = await admin('PUT', 'agents/bot', { tools: ['notes_*'] });
    await page.field('Its value').fill('Bob');
    await page.field('Its arguments').fill(SCRIPT);
    await save(page);
    assert.deepEqual([(await environmentOf(agent)).NAME, (await admin('GET', 'mcp-servers/notes')).args], ['Bob', [SCRIPT]]);
    await assertKeyIs(agent, SECRET);

    await page.field('Its secret').fill('another-secret');
    await save(page);
    await assertKeyIs(agent, 'another-secret');
    await page.press('Remove', page.locator('[data-row="KEY"]'));
    await save(page);
    assert.equal((await environmentOf(agent)).KEY, undefined);
  });

  test('its sandbox is switched off and on again', async (t) => {
    const { page, admin, agents } = await fixture.enter(t, 'confining', CONFIG, { asOperator: true });
    const canReadThisFile = async () => !(await callAs(agents[0], 'notes_read', { path: fileURLToPath(import.meta.url) })).isError;
    assert.equal(await canReadThisFile(), false);
    await page.open('servers/notes');
    await page.field('It runs').selectOption('off');
    await save(page);
    const unconfined = await admin('GET', 'mcp-servers/notes');
    assert.deepEqual([unconfined.sandbox, await canReadThisFile()], [false, true]);
    await save(page);
    assert.equal((await admin('GET', 'mcp-servers/notes')).version, unconfined.version);

    await page.field('It runs').selectOption('on');
    await page.field('Paths that it may read').fill(SCRIPT);
    await save(page);
    assert.deepEqual([(await admin('GET', 'mcp-servers/notes')).sandbox.read, await canReadThisFile()], [[SCRIPT], false]);
    await assertKeyIs(agents[0], SECRET);
  });

  test("a workspace's admin sets its price, and has no field for its process", async (t) => {
    const { page, admin, agents } = await fixture.enter(t, 'pricing', CONFIG);
    await admin('POST', 'credits', { amount_cents: 100, idempotency_key: 'first' });
    const before = processOf(await admin('GET', 'mcp-servers/notes'));
    await page.open('servers/notes');
    assert.equal(await page.locator('[name=command], [name=args], [name^=sandbox], [data-rows=env]').count(), 0);
    await page.getByLabel('Price of a call').fill('2');
    await save(page);
    await inspect(page, 'stdio-server-as-admin');
    const saved = await admin('GET', 'mcp-servers/notes');
    assert.deepEqual([saved.cost_cents, processOf(saved)], [2, before]);
    await assertKeyIs(agents[0], SECRET);
    await page.open('new/server');
    assert.deepEqual(await page.field('The server is').locator('option').allTextContents(), ['At a URL']);
  });

  test('one that does not start shows its error output as text, with no secret', async (t) => {
    const env = { ...NOTES.env, MODE: 'broken' };
    const noisy = { command: PYTHON, args: ['-c', 'import sys; sys.exit(sys.argv[1])', HOSTILE + 'x'.repeat(300)] };
    const { page } = await fixture.enter(t, 'failing', { mcp_servers: { notes: { ...NOTES, env }, noisy } }, { asOperator: true });
    await page.open('servers/notes');
    await page.sees('Check its command and its sandbox below.');
    assert.match(await page.locator('#stderr pre').innerText(), /cannot sign in with /);
    assert.doesNotMatch(await page.content(), new RegExp(SECRET));
    await page.open('servers/noisy');
    assert.equal((await page.locator('#stderr pre').innerText()).split('\n')[0], noisy.args[2]);
    await inspect(page, 'stdio-server-down');
  });

  test("an agent is given a server's prompts, resources, sampling and logs, and loses them again", async (t) => {
    const { page, admin } = await fixture.enter(t, 'giving', CONFIG);
    const fill = async (prompts, resources, isOn) => {
      await page.field('Prompts').fill(prompts);
      await page.field('Servers whose resources it may read').fill(resources);
      for (const label of ['Sampling', 'Server logs']) await page.field(label).setChecked(isOn);
      await save(page);
      const agent = await admin('GET', 'agents/bot');
      return [agent.prompts ?? [], agent.resources ?? [], agent.sampling ?? false, agent.logs ?? false];
    };
    await page.open('agents/bot/settings');
    assert.deepEqual(await fill('notes_greet, notes_h*', 'notes', true), [['notes_greet', 'notes_h*'], ['notes'], true, true]);
    assert.deepEqual(await fill('', '', false), [[], [], false, false]);
  });

  const fileWith = (url) => `{
    // As a person saves it.
    "mcpServers": {
      "Notes": {"command": "${PYTHON}", "args": [${JSON.stringify(SCRIPT)}], "env": {"KEY": "\${NOTES_KEY}"}},
      "far": {"url": "${url}", "headers": {"X-Key": "the-pasted-header"}},
      "empty": {}
    }
  }`;
  const outcomesOf = (page) => page.locator('.outcome .note').allInnerTexts();

  test('a pasted file is imported, and the entry that replaces its servers works', async (t) => {
    const server = await startServer(t, [{ name: 'show' }]);
    const { page } = await fixture.enter(t, 'importing', {}, { asOperator: true });
    await page.open('connections');
    await page.follow('Import mcp.json');
    await page.field("The file's text").fill('{"mcpServers": ');
    await page.press('Import');
    await page.sees('cannot import this file');
    await page.field("The file's text").fill(fileWith(server.url));
    await addRow(page, 'Add a variable', { Variable: 'NOTES_KEY', 'Its value': SECRET });
    await page.press('Import');
    const outcomes = (await outcomesOf(page)).join('\n');
    for (const expected of [/^Notes was added as notes, with \d+ tools\.$/m, /^far was added as far, with 1 tool\.$/m, /^empty was skipped: /m]) assert.match(outcomes, expected);
    await inspect(page, 'imported');
    const { url, headers } = JSON.parse(await page.locator('.outcome pre').innerText()).mcpServers.toolgate;
    await assertKeyIs({ mcp_url: url, key: headers.Authorization.replace('Bearer ', '') }, SECRET);
    assert.equal(server.received.at(-1).headers['x-key'], 'the-pasted-header');
    await page.follow('Connections');
    assert.equal(page.askedToLeave, 0);
  });

  test('the secrets of a pasted file are not kept in the browser', async (t) => {
    const server = await startServer(t, [{ name: 'show' }]);
    const { page } = await fixture.enter(t, 'forgetting');
    await page.open('new/import');
    await page.field("The file's text").fill(fileWith(server.url));
    await addRow(page, 'Add a variable', { Variable: 'NOTES_KEY', 'Its value': SECRET });
    await page.press('Import');
    await page.follow('Connections');
    assert.doesNotMatch(await page.evaluate(() => JSON.stringify(sessionStorage)), new RegExp(`${SECRET}|the-pasted-header`));
  });

  test("a workspace's admin imports a file's URLs, and not its commands", async (t) => {
    const server = await startServer(t, [{ name: 'show' }]);
    const { page, admin } = await fixture.enter(t, 'pasting');
    await page.open('new/import');
    assert.equal(await page.locator('[name=allow_write]').count(), 0);
    await page.field("The file's text").fill(fileWith(server.url));
    await addRow(page, 'Add a variable', { Variable: 'NOTES_KEY', 'Its value': SECRET });
    await page.press('Import');
    assert.match((await outcomesOf(page)).join('\n'), /^Notes was skipped: .*operator/m);
    assert.deepEqual((await admin('GET', 'mcp-servers')).items.map(({ slug }) => slug), ['far']);
  });
});
