// Two members use one agent against a real Gitea, each with their own account there.

import assert from 'node:assert/strict';
import { describe, test } from 'node:test';

import { callAs, inspect } from './dashboard-support.mjs';
import { startGitea } from './gitea-support.mjs';
import { addressOf, connectUrlOf, fetchJson, logIn, postJson, usePeople } from './people-support.mjs';
import { eventually } from './support.mjs';

const OPEN_ISSUE = 'connection_git_issue_create_issue';
const issueTitled = (title) => ({ owner: 'owner', repo: 'orders', body: { title } });

describe('people at a real Gitea', () => {
  const fixture = usePeople();

  test("each acts with their own account, and cannot reach the other's", async (t) => {
    const gitea = await startGitea(t, ['buyer', 'seller']);
    fixture.otherSites.push(gitea.url);
    await gitea.post('user/repos', { name: 'orders' });
    const application = { name: 'toolgate', confidential_client: true, redirect_uris: [`${fixture.gateway.url}/oauth/callback`] };
    const { client_id, client_secret } = await gitea.post('user/applications/oauth2', application);
    const endpoints = { authorization_url: `${gitea.url}/login/oauth/authorize`, token_url: `${gitea.url}/login/oauth/access_token` };
    const git = { openapi: { url: `${gitea.url}/swagger.v1.json` }, auth: { type: 'oauth2', per_user: true, client_id, secret: client_secret, ...endpoints } };
    const { keys: [agent] } = await fixture.gateway.admin('PUT', 'workspaces/acme', {
      members: { '*@example.com': 'user' },
      connections: { git },
      agents: { assistant: { tools: ['connection_git_*'], sign_in: true } },
    });
    const admin = (method, path) => fixture.gateway.admin(method, `workspaces/acme/${path}`);
    const accounts = async () => (await admin('GET', 'accounts')).items.map(({ user }) => user).sort();

    const [buyer, seller] = [{ name: 'buyer' }, { name: 'seller' }];
    const linkFor = (client) => connectUrlOf(client, OPEN_ISSUE, issueTitled('Never opened'));
    const authorOfNewIssue = async (client, title) => {
      const { content, isError } = await callAs(client, OPEN_ISSUE, issueTitled(title));
      assert.ok(!isError, content[0].text);
      return JSON.parse(content[0].text).user.login;
    };
    const continueToGitea = async ({ page, name, link }) => {
      await page.goto(link);
      assert.deepEqual((await page.locator('dd').allInnerTexts()).slice(0, 3), ['acme', 'git', addressOf(name)]);
      await page.getByRole('button', { name: 'Continue' }).click();
    };
    const authorizeAtGitea = async ({ page, name }) => {
      await page.locator('[name=user_name]').fill(name);
      await page.locator('[name=password]').fill(gitea.password);
      await page.getByRole('button', { name: 'Sign In' }).click();
      await page.getByRole('button', { name: 'Authorize Application' }).click();
    };

    await t.test('each signs in, and gets a link of their own', async () => {
      for (const person of [buyer, seller]) {
        person.page = await fixture.newPerson(t, 'acme');
        person.client = await fixture.signInClient(person.page, agent.mcp_url, () => logIn(person.page, person.name));
        person.link = await linkFor(person.client);
      }
      assert.notEqual(buyer.link, seller.link);
      await buyer.page.goto(buyer.link);
      await inspect(buyer.page, 'connect-oauth');
    });

    await t.test("one's account does not serve the other", async () => {
      await continueToGitea(buyer);
      await authorizeAtGitea(buyer);
      await buyer.page.sees('Connected: git');
      await inspect(buyer.page, 'connected');
      assert.equal(await authorOfNewIssue(buyer.client, 'From buying'), 'buyer');
      await linkFor(seller.client);
    });

    await t.test("a forwarded link is refused, in a browser that has the other's sessions and in a new one", async (step) => {
      assert.equal((await buyer.page.goto(seller.link)).status(), 403);
      await buyer.page.sees('This link is not yours');
      await inspect(buyer.page, 'not-your-link');
      const page = await fixture.newPerson(step, 'acme');
      await page.goto(seller.link);
      await logIn(page, 'buyer');
      await page.sees('This link is not yours');
      assert.deepEqual(await accounts(), [addressOf('buyer')]);
    });

    await t.test("Gitea's own address, forwarded from past the link, is refused too", async () => {
      const [request] = await Promise.all([seller.page.waitForRequest(`${endpoints.authorization_url}?**`), continueToGitea(seller)]);
      // Gitea remembers the buyer and their consent, and sends a code back at once.
      await buyer.page.goto(request.url());
      await buyer.page.sees('That did not work');
      await inspect(buyer.page, 'connect-failed');
      assert.deepEqual(await accounts(), [addressOf('buyer')]);
    });

    await t.test('the second connects, and each stays themselves', async () => {
      await authorizeAtGitea(seller);
      await seller.page.sees('Connected: git');
      const authors = [authorOfNewIssue(seller.client, 'From selling'), authorOfNewIssue(buyer.client, 'From buying again')];
      assert.deepEqual(await Promise.all(authors), ['seller', 'buyer']);
    });

    await t.test("neither the agent's key nor a token that it mints for a member's address has their account", async () => {
      const tokens = `${fixture.gateway.url}/runtime/agents/${/[0-9a-f-]{36}/.exec(agent.mcp_url)}/tokens`;
      const { token } = await postJson(tokens, { user: addressOf('buyer') }, { authorization: `Bearer ${agent.key}` });
      const link = await linkFor({ mcp_url: agent.mcp_url, key: token });
      assert.equal((await buyer.page.goto(link)).status(), 409);
      await linkFor(agent);
    });

    await t.test('a page that was left open for one does nothing once the other has signed in there', async () => {
      const { page } = buyer;
      await page.goto(buyer.link);
      const other = await page.newTab();
      await other.goto(seller.link);
      await other.getByRole('button', { name: 'Sign in as someone else' }).click();
      await logIn(other, 'seller');
      await other.sees(addressOf('seller'));
      await page.getByRole('button', { name: 'Continue' }).click();
      await page.sees('This link is not yours');
    });

    await t.test('Gitea and the usage log name who opened each issue', async () => {
      const issues = await fetchJson(`${gitea.url}/api/v1/repos/owner/orders/issues`);
      const expected = { 'From buying': 'buyer', 'From buying again': 'buyer', 'From selling': 'seller' };
      assert.deepEqual(Object.fromEntries(issues.map(({ title, user }) => [title, user.login])), expected);
      const callers = async (filter = '') => (await admin('GET', `usage?status=success${filter}`)).items.map(({ user }) => user).sort();
      await eventually(callers, ['buyer', 'buyer', 'seller'].map(addressOf));
      assert.deepEqual(await callers(`&user=${addressOf('seller')}`), [addressOf('seller')]);
    });
  });
});
