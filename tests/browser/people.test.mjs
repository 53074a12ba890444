// People sign in to the dashboard at the company's login, and see and do what their role allows.

import assert from 'node:assert/strict';
import { describe, test } from 'node:test';

import { callAs, inspect, startApi } from './dashboard-support.mjs';
import { LOGIN_CLIENT, addressOf, connectUrlOf, logIn, startLogin, usePeople } from './people-support.mjs';
import { eventually } from './support.mjs';

const MEMBERS = { '*@example.com': 'user', 'auditor@example.com': 'viewer', 'group:support-leads': 'approver', 'ops@example.com': 'admin' };
const ASSISTANT = { tools: ['connection_*'], always_ask: ['*_refunds'], approval_wait_seconds: 0, sign_in: true };

const rowOf = (page, text) => page.getByRole('row').filter({ hasText: text });
const sectionsOf = (page) => page.getByRole('navigation', { name: 'Sections' }).getByRole('link').allInnerTexts();
const actionsOf = (page) => page.locator('main form[data-request] button').filter({ visible: true }).allInnerTexts();
const pingStatus = async ({ mcp_url, key }) =>
  (await fetch(mcp_url, { method: 'POST', headers: { authorization: `Bearer ${key}` }, body: '{"jsonrpc": "2.0", "id": 1, "method": "ping"}' })).status;

/** The status of a request that the page makes by itself, as a hidden button would. */
const statusOf = (page, method, path, body) =>
  page.evaluate(([url, request]) => fetch(url, request).then(({ status }) => status), [`/dashboard/api/${path}`, { method, body: JSON.stringify(body) }]);

describe('people in the dashboard', () => {
  const fixture = usePeople();

  /** `shop` has one account for all, and at `books` each user pastes a key. */
  async function startCompany(t, slug) {
    const { api, shop } = await startApi(t);
    const connections = { shop, books: { ...shop, auth: { type: 'bearer', per_user: true } } };
    const { keys } = await fixture.gateway.admin('PUT', `workspaces/${slug}`, { members: MEMBERS, connections, agents: { assistant: ASSISTANT, internal: {} } });
    const admin = (method, path, body) => fixture.gateway.admin(method, `workspaces/${slug}/${path}`, body);
    return { api, admin, agent: keys[0], path: `workspaces/${slug}` };
  }

  /** A member who has signed in to the dashboard and a client, connected an account and called with it. */
  async function startWorking(t, slug, agent, name, look = () => {}) {
    const page = await fixture.enterAs(t, slug, name);
    const client = await fixture.signInClient(page, agent.mcp_url, () => look(page, 'consent'));
    await page.goto(await connectUrlOf(client, 'connection_books_orders', { id: '1' }));
    await look(page, 'connect-key');
    await page.getByLabel('Your key for it').fill(`key-of-${name}`);
    await page.press('Connect');
    await page.sees('Connected: books');
    assert.ok(!(await callAs(client, 'connection_books_orders', { id: '1' })).isError);
    return { page, client };
  }

  test('a user sees only their own URLs, accounts, clients and calls, and disconnects each', async (t) => {
    const { api, admin, agent, path } = await startCompany(t, 'own');
    const { page, client } = await startWorking(t, 'own', agent, 'buyer', inspect);
    const seller = await startWorking(t, 'own', agent, 'seller');
    assert.deepEqual(api.received.map(({ headers }) => headers.authorization), ['Bearer key-of-buyer', 'Bearer key-of-seller']);
    await eventually(async () => (await admin('GET', 'usage')).items.length, 4);

    const { id } = await admin('GET', `users/${addressOf('seller')}`);
    for (const place of ['agents/internal', 'usage', `people/users/${id}`, '']) {
      await page.open(place);
      assert.equal(await page.locator('h1').innerText(), 'My access');
      assert.doesNotMatch(await page.content(), /seller|internal|key-of-/);
    }
    assert.deepEqual(await sectionsOf(page), ['My access']);
    assert.ok((await page.content()).includes(agent.mcp_url));
    assert.equal(await rowOf(page, 'connection_books_orders').count(), 2);
    await inspect(page, 'my-access');

    const [grant] = (await admin('GET', `grants?user=${addressOf('seller')}`)).items;
    for (const place of ['agents', 'keys', 'users', 'audit', 'inbox', `users/${id}`]) assert.equal(await statusOf(page, 'GET', `${path}/${place}`), 403, place);
    for (const place of [`grants/${grant.id}`, `connections/books/accounts/${id}`, `users/${id}`]) {
      assert.ok([403, 404].includes(await statusOf(page, 'DELETE', `${path}/${place}`)), place);
    }
    for (const list of ['usage', 'usage.csv', 'accounts', 'grants']) {
      const text = await page.evaluate((url) => fetch(url).then((response) => response.text()), `/dashboard/api/${path}/${list}?user=${addressOf('seller')}`);
      assert.doesNotMatch(text, /seller/, list);
    }

    await page.press('Disconnect', rowOf(page, 'books'));
    await page.confirm('Disconnect');
    await page.sees('No accounts');
    await connectUrlOf(client, 'connection_books_orders', { id: '1' });
    await page.press('Disconnect', rowOf(page, 'Chat client'));
    await page.confirm('Disconnect');
    await page.sees('No clients');
    await eventually(() => pingStatus(client), 401);
    assert.ok(!(await callAs(seller.client, 'connection_books_orders', { id: '1' })).isError);
  });

  test("an approver decides others' calls, not their own, and edits nothing", async (t) => {
    const { admin, agent, path } = await startCompany(t, 'deciding');
    const page = await fixture.enterAs(t, 'deciding', 'lead');
    await callAs(await fixture.signInClient(page, agent.mcp_url), 'connection_shop_refunds', { id: 'own' });
    await callAs(agent, 'connection_shop_refunds', { id: 'other' });
    await page.open('inbox');
    const [own, other] = [page.locator('.case').first(), page.locator('.case').last()];
    await own.getByText(`for ${addressOf('lead')}`).waitFor();
    await page.press('Approve', own);
    await page.sees('someone else has to approve it');
    await page.press('Approve', other);
    await other.getByText(`by ${addressOf('lead')}`).waitFor();
    await eventually(async () => (await admin('GET', 'approvals')).items.map(({ status }) => status), ['used', 'pending']);
    await admin('PATCH', 'agents/assistant', { allow_self_approval: true });
    await page.press('Approve', own);
    await own.getByText('approved').waitFor();

    await page.open('agents/assistant/settings');
    assert.deepEqual(await actionsOf(page), []);
    assert.equal(await statusOf(page, 'PATCH', `${path}/agents/assistant`, { always_ask: [] }), 403);
    assert.equal(await statusOf(page, 'PATCH', path, { members: { [addressOf('lead')]: 'admin' } }), 403);
    assert.equal(await statusOf(page, 'POST', `${path}/keys`, { scope: 'workspace' }), 403);
  });

  test('a viewer opens every page, and changes and decides nothing', async (t) => {
    const { admin, agent, path } = await startCompany(t, 'viewing');
    await callAs(agent, 'connection_shop_refunds', { id: '1' });
    const page = await fixture.enterAs(t, 'viewing', 'auditor');
    const sections = await page.locator('.side nav a, main nav a').evaluateAll((links) => links.map(({ href }) => href));
    const inner = ['agents/assistant', 'agents/assistant/settings', 'agents/assistant/connect', 'agents/assistant/try', 'connections/books', 'people/members', 'people/login', 'workspace/keys', 'workspace/settings', 'usage/ledger'];
    for (const url of [...sections, ...inner.map((place) => `${fixture.gateway.url}/dashboard/${place}?workspace=viewing`)]) {
      assert.equal((await page.goto(url)).status(), 200, url);
      assert.deepEqual(await actionsOf(page), [], url);
    }
    const [{ id }] = (await admin('GET', 'inbox')).items;
    assert.equal(await statusOf(page, 'POST', `${path}/approvals/${id}/approve`, {}), 403);
    assert.equal(await statusOf(page, 'DELETE', `${path}/agents/assistant`), 403);
  });

  test('an admin removes a user, and changes who is a member', async (t) => {
    const { admin, agent } = await startCompany(t, 'managing');
    await fixture.gateway.admin('PUT', 'workspaces/remaining', { members: MEMBERS });
    const buyer = await startWorking(t, 'managing', agent, 'buyer');
    const seller = await fixture.enterAs(t, 'managing', 'seller');
    const page = await fixture.enterAs(t, 'managing', 'ops');
    await page.follow('People');
    assert.match(await rowOf(page, addressOf('ops')).innerText(), /admin/);
    await inspect(page, 'people-users');
    await page.follow(addressOf('buyer'));
    await inspect(page, 'people-user');
    await page.press('Remove user');
    await page.confirm('Remove user');
    await page.sees(`Removed ${addressOf('buyer')}.`);
    assert.equal(await rowOf(page, addressOf('buyer')).count(), 0);
    assert.deepEqual((await admin('GET', 'accounts')).items, []);
    await eventually(() => pingStatus(buyer.client), 401);
    assert.equal((await buyer.page.open('')).status(), 403);

    await page.follow('Members');
    await inspect(page, 'people-members');
    await page.press('Remove', page.locator('.form-row', { has: page.locator('[value="*@example.com"]') }));
    await page.press('Add a member');
    await page.field('Who').last().fill('group:finance');
    await page.field('Role').last().selectOption('viewer');
    await page.press('Save');
    await page.sees('Saved.');
    const expected = { ...MEMBERS, 'group:finance': 'viewer' };
    delete expected['*@example.com'];
    assert.deepEqual((await fixture.gateway.admin('GET', 'workspaces/managing')).members, expected);
    assert.equal((await seller.open('')).status(), 403);
    assert.equal((await seller.open('', 'remaining')).status(), 200);
    assert.equal(await statusOf(page, 'GET', 'login'), 403);
  });

  test('a workspace sets a login of its own, and an outsider is told why they cannot enter', async (t) => {
    const { page, admin } = await fixture.enter(t, 'separate', { members: { 'ops@example.com': 'admin' } });
    const { id } = await fixture.gateway.admin('GET', 'workspaces/separate');
    const redirectUri = `${fixture.gateway.url}/oauth/login/${id}/callback`;
    const login = await startLogin(redirectUri);
    t.after(login.stop);
    fixture.otherSites.push(login.url);
    await page.open('people/login');
    await page.field('Issuer').fill(login.url);
    await page.field('Client id').fill(LOGIN_CLIENT.client_id);
    await page.field('Client secret').fill(LOGIN_CLIENT.secret);
    await page.press('Save');
    await page.sees('Register this redirect URI');
    assert.equal((await admin('GET', 'login')).redirect_uri, redirectUri);
    assert.ok(!(await page.content()).includes(LOGIN_CLIENT.secret));
    await inspect(page, 'people-login');
    await page.field('Claim with the groups').fill('teams');
    await page.press('Save');

    const member = await fixture.enterAs(t, 'separate', 'ops');
    assert.equal(login.issued.length, 1);
    const outsider = await fixture.newPerson(t, 'separate');
    await outsider.open('');
    await inspect(outsider, 'sign-in-with-login');
    await outsider.follow("Sign in with your company's login");
    await logIn(outsider, 'buyer');
    await outsider.sees(`${addressOf('buyer')} is not a member`);

    await page.press('Delete this login');
    await page.confirm('Delete this login');
    await member.reload();
    await member.sees('Your sign-in has ended.');
  });

  test('a key has a name, an expiry, a user and a time of last use', async (t) => {
    const { shop } = await startApi(t);
    const { page, admin, agents } = await fixture.enter(t, 'keys', { connections: { shop }, agents: { assistant: ASSISTANT } });
    await page.open('agents/assistant/connect');
    await page.getByLabel('Its name').fill('Laptop');
    await page.getByLabel('Expires on').fill('2020-01-31');
    await page.getByLabel('Calls as the user').fill('contractor');
    await page.press('Add a key');
    assert.match(await page.mistakeAt('expires_at'), /has passed/);
    await page.getByLabel('Expires on').fill('2099-01-31');
    await page.press('Add a key');
    const key = await page.dialog.locator('pre', { hasText: /^tga_/ }).innerText();
    await page.confirm('Done');
    await rowOf(page, 'Laptop').waitFor();
    await inspect(page, 'key-added');
    const stored = async () => (await admin('GET', 'keys')).items.find(({ name }) => name === 'Laptop');
    const { user, expires_at, last_used_at } = await stored();
    assert.deepEqual([user, new Date(expires_at), last_used_at], ['contractor', new Date('2099-01-31'), null]);

    await callAs({ ...agents[0], key }, 'connection_shop_orders', { id: '1' });
    await eventually(async () => (await stored()).last_used_at !== null);
    await page.open('workspace/keys');
    assert.match(await rowOf(page, 'Laptop').innerText(), /as contractor/);
    assert.equal(await rowOf(page, 'Laptop').locator('time').count(), 3);

    const holder = await fixture.newPerson(t, 'keys');
    await holder.open('');
    await holder.signIn(key);
    assert.deepEqual(await sectionsOf(holder), ['My access']);
  });

  test('the picker ticks for a pattern only the source that it names', async (t) => {
    const { shop } = await startApi(t);
    const config = { connections: { crm: shop, crm_eu: shop }, agents: { sales: { tools: ['connection_crm_*'] } } };
    const { page, admin } = await fixture.enter(t, 'twins', config);
    const toolsOf = (source) => ['orders', 'people', 'refunds', 'stock'].map((name) => `connection_${source}_${name}`);
    const ticked = () => page.locator('.pick:checked').evaluateAll((boxes) => boxes.map((box) => box.ariaLabel).sort());
    const served = async () => (await admin('GET', 'agents/sales/tools')).items.map(({ name }) => name).filter((name) => name.startsWith('connection_')).sort();
    await page.open('agents/sales/settings');
    assert.deepEqual([await ticked(), await served()], [toolsOf('crm'), toolsOf('crm')]);

    await page.locator('[name=tools][type=text]').fill('connection_crm_eu_*');
    assert.deepEqual(await ticked(), toolsOf('crm_eu'));
    await page.field('connection_crm_stock').check();
    await page.press('Save');
    const expected = [...toolsOf('crm_eu'), 'connection_crm_stock'];
    assert.deepEqual([await ticked(), await served()], [expected, expected]);
  });
});
