// The quick ways to a first tool: `toolgate add` at a real Gitea, and a preset in the dashboard.

import assert from 'node:assert/strict';
import { describe, test } from 'node:test';

import { clients } from '../e2e/support/clients.mjs';
import { binary } from '../e2e/support/gateway.mjs';
import { startMock } from '../e2e/support/mock.mjs';
import { run } from '../e2e/support/program.mjs';
import { useDashboard } from './dashboard-support.mjs';
import { startGitea } from './gitea-support.mjs';

describe('a first tool', () => {
  const fixture = useDashboard();

  test("a Gitea's address and a token typed at the prompt give an official client its tools", async (t) => {
    const gitea = await startGitea(t, []);
    const env = { TOOLGATE_SERVER: fixture.gateway.url, TOOLGATE_ADMIN_TOKEN: fixture.gateway.token, TYPED: gitea.token };
    const onTerminal = `
import os, pty, sys, termios, time
pid, terminal = pty.fork()
if pid == 0:
    os.execv(sys.argv[1], sys.argv[1:])
shown = b""
while b"not shown" not in shown:
    shown += os.read(terminal, 4096)
while termios.tcgetattr(terminal)[3] & termios.ECHO:
    time.sleep(0.01)
os.write(terminal, os.environ["TYPED"].encode() + b"\\n")
try:
    while True:
        shown += os.read(terminal, 4096)
except OSError:
    sys.stdout.buffer.write(shown)
`;
    const { stdout } = await run('/usr/bin/python3', ['-c', onTerminal, binary, 'add', gitea.url], { env });
    assert.match(stdout, /A call of connection_gitea_user_get_current has worked/);
    assert.ok(!stdout.includes(gitea.token));

    const [, url, key] = /url: (\S+)\s+key: (\S+)/.exec(stdout);
    const [{ drive }] = clients;
    const { outcomes } = await drive({ url, key }, [{ name: 'connection_gitea_user_get_current', arguments: {} }]);
    assert.equal(JSON.parse(outcomes[0].content[0].text).login, 'owner');
  });

  test("a preset fills in a connection's form, and picks a new agent's tools", async (t) => {
    const paths = { '/me': { get: { operationId: 'get-self' } }, '/pages': { post: { operationId: 'post-page' } } };
    const vendor = await startMock(() => ({ body: JSON.stringify({ openapi: '3.1.0', servers: [{ url: '/' }], paths }) }));
    t.after(() => vendor.stop());
    const { page, admin } = await fixture.enter(t, 'presets');
    await page.getByRole('link', { name: 'Notion' }).click();
    const specUrl = page.getByLabel('URL of its OpenAPI document');
    assert.match(await specUrl.inputValue(), /notion-openapi\.json$/);
    await specUrl.fill(`${vendor.url}/spec.json`);
    await page.locator('[name=slug]').fill('wiki');
    await page.locator('[name="auth.secret"]').fill('a-token');
    await page.getByRole('button', { name: 'Save' }).click();

    await page.getByRole('button', { name: 'Create agent' }).waitFor();
    await page.locator('[name=slug]').fill('reader');
    await page.getByRole('button', { name: 'Create agent' }).click();
    await page.getByText(/tga_/).first().waitFor();
    const { tools } = await admin('GET', 'agents/reader');
    assert.ok(tools.includes('connection_wiki_get_self') && !tools.includes('connection_wiki_post_page'), String(tools));
    assert.deepEqual((await admin('GET', 'connections/wiki')).headers, { 'Notion-Version': '2025-09-03' });
  });
});
