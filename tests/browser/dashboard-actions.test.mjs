// An action reaches the workspace and the thing that the person saw, and only while they are signed in.

import assert from 'node:assert/strict';
import { describe, test } from 'node:test';

import { CLIENT, startIssuer } from '../e2e/support/issuer.mjs';
import { SPEC, callAs, inspect, operations, startApi, startServer, useDashboard } from './dashboard-support.mjs';
import { eventually } from './support.mjs';

const CAREFUL = { tools: ['*'], always_ask: ['*_refunds'], approval_wait_seconds: 0 };
const SKILL = { description: 'Echoes', source: 'export default async (input: any) => input' };

describe("the dashboard's actions", () => {
  const fixture = useDashboard();
  const hold = (agent, id) => callAs(agent, 'connection_shop_refunds', { id });

  test('each tab keeps its own workspace', async (t) => {
    const { shop } = await startApi(t);
    const config = { connections: { shop }, agents: { support: CAREFUL } };
    const beta = await fixture.gateway.admin('PUT', 'workspaces/beta', config);
    const { page, admin, agents } = await fixture.enter(t, 'acme', config, { asOperator: true });
    await page.open('inbox');
    await (await page.newTab()).open('agents', 'beta');
    await page.bringToFront();
    await hold(beta.keys[0], 'of beta');
    await hold(agents[0], 'of acme');
    await page.sees('of acme');
    assert.equal(await page.locator('.case').count(), 1);

    await page.follow('Agents');
    await page.follow('support');
    await page.follow('Tools and settings');
    await page.getByLabel(/^Budget for a day/).fill('50');
    await page.press('Save');
    assert.equal(await page.getByLabel(/^Budget for a day/).inputValue(), '50');
    await page.follow('Sites');
    await page.field('Name').fill('front');
    await page.press('Add site');
    await page.sees('Paste this into your pages');
    assert.equal(new URL(page.url()).searchParams.get('workspace'), 'acme');
    assert.deepEqual((await admin('GET', 'agents/support')).budget, { cents_per_day: 50 });
    assert.equal((await fixture.gateway.admin('GET', 'workspaces/beta/agents/support')).budget, undefined);
    assert.deepEqual((await page.context().cookies()).map(({ name }) => name), ['toolgate_session']);
    assert.equal((await page.open('agents', 'nowhere')).status(), 404);

    const colleague = await fixture.newPerson(t);
    await colleague.goto(`${fixture.gateway.url}/dashboard?workspace=beta`);
    await colleague.signIn(fixture.gateway.token);
    assert.match(await colleague.title(), /^Overview · beta/);
  });

  test('the operator alone corrects a top-up, by an entry of its own', async (t) => {
    const { page, admin } = await fixture.enter(t, 'paying', {}, { asOperator: true });
    await page.open('usage/ledger');
    await page.getByLabel('Amount, in cents').fill('1000');
    await page.getByRole('button', { name: 'Add credits' }).dblclick();
    await page.sees('Added 1000 cents to paying.');
    await page.getByText('Correct', { exact: true }).click();
    await page.getByLabel('Cents to take back').fill('900');
    await page.field('Why').fill('A zero too many');
    await inspect(page, 'correction');
    await page.press('Take back');
    await page.sees('Take 900 cents back from paying?');
    await page.confirm('Take back');
    assert.deepEqual(await page.locator('.figure strong, td.n').allInnerTexts(), ['$1.00', '−$9.00', '+$10.00']);

    const member = await fixture.newPerson(t, 'paying');
    await member.open('usage/ledger');
    await member.signIn((await admin('POST', 'keys', { scope: 'workspace' })).key);
    await member.sees('A zero too many');
    assert.equal(await member.locator('main form[data-request]').count(), 0);
  });

  test('no card moves, and a decided one says who decided', async (t) => {
    const { shop } = await startApi(t);
    const { page, admin, agents, key } = await fixture.enter(t, 'cards', { connections: { shop }, agents: { bot: CAREFUL } });
    for (const id of ['a', 'b', 'c', 'd', 'e']) await hold(agents[0], id);
    const ids = (await admin('GET', 'inbox')).items.map(({ id }) => id);
    await page.open('inbox');
    const card = (index) => page.locator('.case').nth(index);
    const positions = () => page.evaluate(() => [...document.querySelectorAll('.case')].map((card) => card.offsetTop));
    await card(4).getByLabel('Reason').fill('Still typing');
    const before = await positions();

    await page.press('Approve', card(0));
    await card(0).getByText(`by the key ${key.key.slice(0, 10)}…`).waitFor();
    await card(1).getByRole('button', { name: 'Approve' }).dblclick({ delay: 60 });
    await card(1).getByText('approved').waitFor();
    await admin('POST', `approvals/${ids[2]}/deny`, { reason: 'A long reason. '.repeat(50) });
    await card(2).getByText('by the operator').waitFor();
    // The colleague is quicker than the next poll.
    await page.route('**/deny', (route) => admin('POST', `approvals/${ids[3]}/approve`).then(() => route.continue()));
    await page.press('Deny', card(3));
    await page.sees('already decided, by operator');
    await hold(agents[0], 'f');
    await card(5).waitFor();
    await page.sees('already decided, by operator');
    assert.match(await card(3).innerText(), /approved by the operator/);
    assert.deepEqual((await positions()).slice(0, 5), before);
    assert.equal(await card(4).getByLabel('Reason').inputValue(), 'Still typing');
    const statuses = async () => (await admin('GET', 'approvals')).items.map(({ status }) => status).reverse();
    await eventually(statuses, ['used', 'used', 'denied', 'used', 'pending', 'pending']);
    await page.open(`inbox?open=${ids[0]}`);
    await page.sees('The call: succeeded');
  });

  test('the tool that is called is the one whose form is shown', async (t) => {
    const { api, shop } = await startApi(t);
    const { page } = await fixture.enter(t, 'trying', { connections: { shop }, agents: { bot: { tools: ['*'] } } });
    await page.open('agents/bot/try?tool=connection_shop_refunds');
    await page.follow('connection_shop_orders');
    await page.field('id').fill('7');
    await page.press('Call it');
    assert.deepEqual(api.received.map(({ url }) => url), ['/orders/7']);
  });

  test('only tools that are old and still unused are removed, after a question', async (t) => {
    const { shop } = await startApi(t);
    const names = (...operations) => operations.map((name) => `connection_shop_${name}`);
    const { page, admin, agents } = await fixture.enter(t, 'tidy', { connections: { shop }, agents: { tidy: { tools: names('orders', 'people') } } });
    fixture.sql("UPDATE all_resources SET created_at = now() - interval '40 days' WHERE slug = 'tidy'");
    await admin('PATCH', 'agents/tidy', { tools: names('orders', 'people', 'stock') });
    await page.open('agents/tidy');
    await page.sees('2 tools not used');
    await callAs(agents[0], 'connection_shop_orders', { id: '1' });
    await page.press('Remove unused tools');
    await page.confirm('Remove unused tools');
    await page.sees('is no longer unused');
    await page.sees('1 tool not used');
    await page.press('Remove unused tools');
    assert.match(await page.dialog.innerText(), /Remove 1 tool from tidy\?[^]*connection_shop_people/);
    await page.confirm('Remove unused tools');
    assert.deepEqual((await admin('GET', 'agents/tidy')).tools, names('orders', 'stock'));
  });

  test('fetching again first names the tools that would go, and who loses them', async (t) => {
    let spec = SPEC;
    const { api } = await startApi(t, () => ({ body: JSON.stringify(spec) }));
    const server = await startServer(t, [{ name: 'one' }, { name: 'two' }]);
    const config = { connections: { shop: { openapi: { url: api.url }, base_url: api.url } }, mcp_servers: { far: { url: server.url } } };
    const { page, admin } = await fixture.enter(t, 'fetching', { ...config, agents: { bot: { tools: ['*'] } } });
    spec = operations(['orders', 'people', 'refunds']);
    server.tools = [{ name: 'one' }];
    for (const [path, name] of [['connections/shop', 'connection_shop_stock'], ['servers/far', 'far_two']]) {
      const isServed = async () => (await admin('GET', 'tools')).items.some((tool) => tool.name === name);
      await page.open(path);
      await page.press('Fetch again');
      await page.sees(`The agent bot (in fetching) loses ${name}.`);
      await page.confirm('Cancel');
      assert.equal(await isServed(), true);
      await page.press('Fetch again');
      await page.confirm('Fetch again');
      await page.sees('Tools: 1 removed.');
      assert.equal(await isServed(), false);
    }
  });

  test('a question names what goes and what depends on it, as things are at the click', async (t) => {
    const { shop } = await startApi(t);
    await fixture.gateway.admin('PUT', 'data-apis/maps', shop);
    await fixture.gateway.admin('PUT', 'workspaces/neighbour', { data_apis: ['maps'] });
    const config = { data_apis: ['maps'], skills: { echo: SKILL }, agents: { bot: { tools: ['data_*'] } } };
    const { page, admin, agents } = await fixture.enter(t, 'asking', config, { asOperator: true });
    await page.open('agents/bot/connect');
    await page.press('Revoke');
    assert.match(await page.dialog.innerText(), new RegExp(`Revoke the key ${agents[0].key.slice(0, 10)}…[^]*agent bot`));
    await inspect(page, 'question');
    await page.confirm('Cancel');

    await page.open('workspace/skills/echo');
    await admin('PATCH', 'agents/bot', { code_execution: { enabled: true, skills: ['echo'] } });
    await page.press('Delete');
    await page.sees('These agents lose it: bot.');
    await page.confirm('Delete');
    await admin('PUT', 'skills/echo', SKILL);
    assert.deepEqual((await admin('GET', 'agents/bot')).code_execution.skills, []);

    await page.open('apis');
    await page.press('Disable');
    await page.sees('these agents lose the tools of `maps`: bot');
    await page.confirm('Disable');
    await page.open('apis/maps');
    await page.press('Delete');
    await page.sees('still enabled in neighbour');
    assert.equal(await page.dialog.isVisible(), false);

    await page.open('agents/bot');
    await admin('DELETE', 'agents/bot?purge');
    await admin('PUT', 'agents/bot', {});
    await page.press('Delete');
    await page.locator('#flash .bad').waitFor();
    assert.equal((await admin('GET', 'agents/bot')).slug, 'bot');
  });

  test('OAuth: each state is told truly, and an edit that voids the grant asks first', async (t) => {
    const [issuer, { page, admin }] = [await startIssuer(`${fixture.gateway.url}/oauth/callback`), await fixture.enter(t, 'oauth')];
    const { api: spec } = await startApi(t, () => ({ body: JSON.stringify({ ...SPEC, servers: [{ url: issuer.api.url }] }) }));
    t.after(issuer.stop);
    await page.open('new/connection');
    await page.getByLabel('Signs in with').selectOption('oauth2');
    const typed = { slug: 'books', 'openapi.url': spec.url, 'auth.client_id': CLIENT.id, 'auth.secret': CLIENT.secret, 'auth.scopes': 'openid books' };
    const urls = { base_url: issuer.api.url, 'auth.authorization_url': `${issuer.url}/auth`, 'auth.token_url': `${issuer.url}/token` };
    for (const [name, value] of Object.entries({ ...typed, ...urls })) await page.locator(`[name="${name}"]`).fill(value);
    await page.press('Save');
    const openVendor = async () => {
      await page.press('Connect');
      const [tab] = await Promise.all([page.context().waitForEvent('page'), page.follow('Sign in at the vendor')]);
      await tab.getByRole('heading', { name: 'Connect a shared account' }).waitFor();
      assert.deepEqual((await tab.locator('dd').allInnerTexts()).slice(0, 2), ['oauth', 'books']);
      await tab.getByRole('button', { name: 'Continue' }).click();
      return tab;
    };
    await (await openVendor()).getByRole('link', { name: 'Cancel' }).click();
    await page.bringToFront();
    await page.sees(/the last sign-in failed.*access_denied/);
    assert.equal(await page.getByText('Sign in at the vendor', { exact: true }).count(), 0);

    const vendor = await openVendor();
    await vendor.locator('[name=login]').fill('buyer');
    await vendor.locator('[name=password]').fill('any');
    await vendor.getByRole('button', { name: 'Sign-in' }).click();
    await vendor.getByRole('button', { name: 'Continue' }).click();
    await vendor.getByText('Connected: books').waitFor();
    await page.bringToFront();
    await page.getByRole('button', { name: 'Disconnect' }).waitFor();

    await page.field('Scopes').fill('openid');
    await page.press('Save');
    await page.sees('This voids its OAuth grant');
    await page.confirm('Cancel');
    assert.equal((await admin('GET', 'connections/books')).oauth.connected, true);
    await page.press('Disconnect');
    await page.confirm('Disconnect');
    await page.sees('an admin disconnected it');
    assert.equal(await page.field('Scopes').inputValue(), 'openid');
  });

  test('a page whose sign-in has ended says so, and not that nothing waits', async (t) => {
    const { page, admin, key } = await fixture.enter(t, 'ending');
    await page.open('inbox');
    await page.sees('Nothing waits for you');
    await admin('DELETE', `keys/${key.id}`);
    await page.sees('Your sign-in has ended');
    assert.equal(await page.getByText('Nothing waits for you').isVisible(), false);
    await inspect(page, 'signed-out');
    await page.reload();
    await page.sees('Your sign-in has ended.');
  });

  test('a cookie is worthless after signing out', async (t) => {
    const { page } = await fixture.enter(t, 'leaving');
    const cookies = await page.context().cookies();
    await page.press('Sign out');
    await page.sees('Admin token or workspace key');
    await page.context().addCookies(cookies);
    await page.open('workspace/keys');
    await eventually(() => page.locator('h1').innerText(), 'Sign in');
  });
});
