// A gateway whose login is oidc-provider, and people who sign in to it in Chromium.

import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import { after, before } from 'node:test';

import { chromium } from 'playwright-core';

import { startGateway } from '../e2e/support/gateway.mjs';
import { startMock } from '../e2e/support/mock.mjs';
import { startProvider } from '../e2e/support/provider.mjs';
import { launchOptions, watch } from './support.mjs';

const LOOPBACK = ['127.0.0.1', 'localhost'];
const CLIENT = { client_id: 'toolgate', client_secret: randomUUID() };
const SPEC = { openapi: '3.1.0', paths: { '/me': { get: { operationId: 'me' } } } };

/** The agent's one tool. */
export const TOOL = 'connection_shop_me';

/** Whatever is typed as the login is a verified address. */
const startLogin = (redirectUri) =>
  startProvider({
    clients: [{ ...CLIENT, redirect_uris: [redirectUri] }],
    claims: { openid: ['sub'], email: ['email', 'email_verified'] },
    findAccount: (_, accountId) => ({ accountId, claims: () => ({ sub: accountId, email: accountId, email_verified: true }) }),
  });

/** Starts a gateway, its login and a browser for the tests of one file. */
export function useSignIn() {
  const fixture = {};
  let login, landing;
  before(async () => {
    fixture.gateway = await startGateway();
    fixture.browser = await chromium.launch(launchOptions({ webMcp: false }));
    const redirectUri = `${fixture.gateway.url}/oauth/login/callback`;
    login = await startLogin(redirectUri);
    landing = await startMock(() => ({ type: 'text/plain', body: 'Back at the client.' }));
    await fixture.gateway.admin('PUT', 'login', { issuer: login.url, client_id: CLIENT.client_id, secret: CLIENT.client_secret });
    assert.equal((await fixture.gateway.admin('GET', 'login')).redirect_uri, redirectUri);
  });
  after(() => Promise.all([fixture.browser?.close(), fixture.gateway?.stop(), login?.stop(), landing?.stop()]));

  /** A workspace of its own, with an agent to sign in to. `authorizations` are those that reached its API. */
  fixture.deploy = async (t, auth) => {
    const api = await startMock(() => ({ body: '{}' }));
    t.after(api.stop);
    const workspace = `workspaces/w${randomUUID().slice(0, 8)}`;
    await fixture.gateway.admin('PUT', workspace, {
      members: { '*@example.com': 'user' },
      connections: { shop: { openapi: { inline: SPEC }, base_url: api.url, auth } },
      agents: { assistant: { tools: [TOOL], sign_in: true } },
    });
    const { mcp_url: url } = await fixture.gateway.admin('GET', `${workspace}/agents/assistant`);
    const usage = async () => (await fixture.gateway.admin('GET', `${workspace}/usage`)).items;
    const authorizations = () => api.received.map(({ headers }) => headers.authorization);
    return { url, usage, authorizations };
  };

  /** One person with a browser of their own, which may reach only loopback. It is a `SignIn` of e2e/support/sign-in.mjs. */
  fixture.person = async (t, { url }, address) => {
    const context = await fixture.browser.newContext();
    await context.route(({ hostname }) => !LOOPBACK.includes(hostname), (route) => route.abort());
    const page = await context.newPage();
    const { messages } = watch(page);
    t.after(async () => {
      await context.close();
      assert.deepEqual(messages.filter((message) => /Content Security Policy/.test(message)), []);
    });
    const press = (name) => page.getByRole('button', { name, exact: true }).click();
    /** A page that is not the expected one fails with its own text. */
    const reaches = async (heading) => {
      await page.waitForURL(({ origin }) => origin === fixture.gateway.url);
      assert.equal(await page.locator('h1').innerText(), heading, await page.locator('body').innerText());
    };
    const fact = (label) => page.locator(`dt:text-is("${label}") + dd`).innerText();

    return {
      url,
      redirectUri: `${landing.url}/callback`,
      signal: t.signal,
      async allow(link) {
        await page.goto(link);
        assert.equal(new URL(page.url()).origin, login.url, await page.locator('body').innerText());
        await page.locator('[name=login]').fill(address);
        await page.locator('[name=password]').fill('any');
        await press('Sign-in');
        await press('Continue');
        await reaches('Let this client act as you?');
        assert.deepEqual([await fact('Agent'), await fact('You')], ['assistant', address]);
        await press('Allow');
        await page.waitForURL(({ origin }) => origin !== fixture.gateway.url);
        return new URL(page.url());
      },
      async pasteKey(link, key) {
        await page.goto(link);
        await reaches('Connect your account');
        assert.deepEqual([await fact('Source'), await fact('User')], ['shop', address]);
        await page.getByLabel('Your key for it').fill(key);
        await Promise.all([page.waitForEvent('load'), press('Connect')]);
        await reaches('Connected: shop');
      },
    };
  };
  return fixture;
}
