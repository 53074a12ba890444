// What the dashboard's tests share. With SCREENSHOTS set to a folder, every page that is inspected is also saved there.

import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';

import axe from 'axe-core';

import { startMock } from '../e2e/support/mock.mjs';
import { useFixture, watch } from './support.mjs';

export const HOSTILE = '<img src=x onerror=alert(1)>"</pre></textarea>';

export const numbered = (count, prefix) => Array.from({ length: count }, (_, n) => `${prefix}${n}`);

export const operations = (names) => ({
  openapi: '3.1.0',
  paths: Object.fromEntries(names.map((name) => [`/${name}/{id}`, { get: { operationId: name, summary: `Read ${name} by their id` } }])),
});
export const SPEC = operations(['orders', 'people', 'refunds', 'stock']);

export async function callAs({ mcp_url, key }, name, args = {}, session = '') {
  const body = JSON.stringify({ jsonrpc: '2.0', id: 1, method: 'tools/call', params: { name, arguments: args } });
  const headers = { authorization: `Bearer ${key}`, 'toolgate-session-id': session };
  return (await (await fetch(mcp_url, { method: 'POST', headers, body })).json()).result;
}

export async function startApi(t, answer = () => ({ body: JSON.stringify({ note: HOSTILE }) })) {
  const api = await startMock(answer);
  t.after(api.stop);
  return { api, shop: { openapi: { inline: SPEC }, base_url: api.url } };
}

/** An MCP server whose `tools` and `result` a test can replace. */
export async function startServer(t, tools) {
  const server = await startMock(({ body }) => {
    const { id, method } = JSON.parse(body);
    const listed = server.tools.map((tool) => ({ inputSchema: { type: 'object' }, ...tool }));
    const result = method === 'tools/call' ? server.result : JSON.stringify({ supportedVersions: ['2026-07-28'], tools: listed });
    return { body: `{"jsonrpc": "2.0", "id": ${JSON.stringify(id)}, "result": ${result}}` };
  });
  t.after(server.stop);
  return Object.assign(server, { tools });
}

/** Adds shorthands to a tab, which must log no error of its own. */
function equip(page, fixture, errors, workspace) {
  const seen = watch(page);
  const isVisit = (request) => fixture.otherSites.some((site) => [request.url(), page.url()].some((url) => url.startsWith(`${site}/`)));
  page.on('request', (request) => request.url().startsWith(fixture.gateway.url) || isVisit(request) || errors.push(() => [request.url()]));
  errors.push(() => [...seen.errors, ...seen.messages.filter((message) => /Content Security Policy/.test(message))]);
  page.askedToLeave = 0;
  page.on('dialog', (dialog) => {
    page.askedToLeave++;
    return page.stays ? dialog.dismiss() : dialog.accept();
  });
  /** Returns once the form has its outcome, its next page or a question, so that no later step reads the page before. */
  page.press = async (name, within = page) => {
    await within.getByRole('button', { name, exact: true }).click();
    await page.locator('body:not(:has([aria-busy])), dialog[open]').first().waitFor();
    await page.waitForLoadState();
  };
  page.dialog = page.locator('dialog');
  page.confirm = async (name) => {
    await page.dialog.getByRole('button', { name, exact: true }).click();
    await page.locator('body:not(:has([aria-busy]))').waitFor();
    await page.waitForLoadState();
  };
  page.follow = (name) => page.getByRole('link', { name, exact: true }).first().click().then(() => page.waitForLoadState());
  page.sees = (text) => page.getByText(text).filter({ visible: true }).first().waitFor();
  page.field = (label) => page.getByLabel(label, { exact: true });
  page.mistakeAt = (name) => page.locator(`.field:has([name="${name}"][aria-invalid]) .mistake`).innerText();
  page.open = (path, slug = workspace) => page.goto(`${fixture.gateway.url}/dashboard/${path}${slug ? `${path.includes('?') ? '&' : '?'}workspace=${slug}` : ''}`);
  page.signIn = async (token) => {
    await page.getByLabel('Admin token or workspace key').fill(token);
    await page.press('Sign in');
    await page.getByRole('button', { name: 'Sign out' }).waitFor();
  };
  page.search = async (noun, text) => {
    await page.getByLabel(`Search ${noun}`, { exact: true }).fill(text);
    await Promise.all([page.waitForEvent('load'), page.keyboard.press('Enter')]);
  };
  page.newTab = async () => equip(await page.context().newPage(), fixture, errors, workspace);
  return page;
}

/** Starts a gateway and a browser for the tests of one file. */
export function useDashboard(command = 'serve') {
  const fixture = useFixture({ webMcp: false, command, flags: ['--allow-egress', '127.0.0.1'] });
  /** The origins, other than the gateway's, that a tab may be sent to. */
  fixture.otherSites = [];

  /** One person's browser, which may reach only loopback. */
  fixture.newPerson = async (t, workspace) => {
    const context = await fixture.browser.newContext({ viewport: { width: 1280, height: 900 } });
    await context.route((url) => url.hostname !== '127.0.0.1', (route) => route.abort());
    const errors = [];
    t.after(async () => {
      await context.close();
      assert.deepEqual(errors.flatMap((read) => read()), []);
    });
    return equip(await context.newPage(), fixture, errors, workspace);
  };

  /** Makes a workspace, and signs in with a key of its own, or as the operator. */
  fixture.enter = async (t, slug, config = {}, { asOperator = false } = {}) => {
    const { keys } = await fixture.gateway.admin('PUT', `workspaces/${slug}`, config);
    const admin = (method, path, body) => fixture.gateway.admin(method, `workspaces/${slug}/${path}`, body);
    const key = asOperator ? { key: fixture.gateway.token } : await admin('POST', 'keys', { scope: 'workspace' });
    const page = await fixture.newPerson(t, slug);
    await page.open('');
    await page.signIn(key.key);
    return { page, admin, key, agents: keys };
  };

  /** Runs SQL in toolgate's own database, to make things older than a test can wait for. */
  fixture.sql = (sql) => {
    const read = (name) => readFileSync(`${fixture.gateway.folder}/${name}`, 'utf8').trim();
    const port = read('postgres/postmaster.pid').split('\n')[3];
    const env = { ...process.env, PGPASSWORD: read('postgres-password') };
    execFileSync('psql', ['-X', '-h', '127.0.0.1', '-p', port, '-U', 'toolgate', '-d', 'postgres', '-c', sql], { env });
  };
  return fixture;
}

/** What sticks out of the page, or out of a table. */
const overflowsOf = (page) =>
  page.evaluate(() => {
    const boxes = [document.documentElement, ...document.querySelectorAll('.table')];
    return boxes.filter((box) => box.scrollWidth > box.clientWidth).map((box) => `${box.className} ${box.scrollWidth} > ${box.clientWidth}`);
  });

/** axe-core finds nothing and nothing overflows, light and dark, wide and narrow. */
export async function inspect(page, name) {
  await page.evaluate(axe.source);
  for (const [colorScheme, width] of [['dark', 390], ['light', 390], ['dark', 1280], ['light', 1280]]) {
    await page.emulateMedia({ colorScheme });
    await page.setViewportSize({ width, height: 900 });
    if (process.env.SCREENSHOTS) await page.screenshot({ path: `${process.env.SCREENSHOTS}/${colorScheme}-${width}-${name}.png`, fullPage: true });
    const { violations } = await page.evaluate(() => globalThis.axe.run({ resultTypes: ['violations'] }));
    const found = [...(await overflowsOf(page)), ...violations.map(({ id, nodes }) => `${id}: ${nodes[0].html}`)];
    assert.deepEqual(found, [], `${name}, ${colorScheme}, ${width}: ${found}`);
  }
}
