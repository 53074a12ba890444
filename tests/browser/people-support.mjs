// A company's login, which is oidc-provider, and an MCP client that signs people in to an agent.

import assert from 'node:assert/strict';
import { createHash, randomBytes } from 'node:crypto';
import { after, before } from 'node:test';

import { startMock } from '../e2e/support/mock.mjs';
import { startProvider } from '../e2e/support/provider.mjs';
import { callAs, useDashboard } from './dashboard-support.mjs';

export const LOGIN_CLIENT = { client_id: 'toolgate', secret: randomBytes(16).toString('hex') };

export const addressOf = (name) => `${name}@example.com`;

/** Whoever signs in as `name` has that address at example.com. Only `lead` is in a group. */
export function startLogin(redirectUri) {
  const claimsOf = (sub) => ({ sub, email: addressOf(sub), email_verified: true, groups: sub === 'lead' ? ['support-leads'] : [] });
  return startProvider({
    clients: [{ client_id: LOGIN_CLIENT.client_id, client_secret: LOGIN_CLIENT.secret, redirect_uris: [redirectUri] }],
    claims: { email: ['email', 'email_verified'], groups: ['groups'] },
    findAccount: (_, accountId) => ({ accountId, claims: () => claimsOf(accountId) }),
  });
}

/** Fills in oidc-provider's own pages. */
export async function logIn(page, name) {
  await page.locator('[name=login]').fill(name);
  await page.locator('[name=password]').fill('any');
  await page.getByRole('button', { name: 'Sign-in' }).click();
  await page.getByRole('button', { name: 'Continue' }).click();
}

export async function fetchJson(url, options) {
  const response = await fetch(url, options);
  const text = await response.text();
  assert.ok(response.ok, `${url}: ${response.status} ${text}`);
  return JSON.parse(text);
}

export const postJson = (url, body, headers) =>
  fetchJson(url, { method: 'POST', headers: { 'content-type': 'application/json', ...headers }, body: JSON.stringify(body) });

/** Calls a tool that has no account yet, and returns the link that it gives. */
export async function connectUrlOf(client, tool, args) {
  const { content, isError } = await callAs(client, tool, args);
  assert.equal(isError, true, content[0].text);
  const { error } = JSON.parse(content[0].text);
  assert.equal(error.code, 'NOT_CONNECTED', content[0].text);
  return error.connect_url;
}

async function issuerOf(mcpUrl) {
  const refusal = await fetch(mcpUrl, { method: 'POST' });
  const [, metadataUrl] = /resource_metadata="([^"]+)"/.exec(refusal.headers.get('www-authenticate'));
  const { origin, pathname } = new URL((await fetchJson(metadataUrl)).authorization_servers[0]);
  return fetchJson(`${origin}/.well-known/oauth-authorization-server${pathname}`);
}

/** A dashboard whose operator has set a login. */
export function usePeople() {
  const fixture = useDashboard();
  let callback;
  before(async () => {
    fixture.login = await startLogin(`${fixture.gateway.url}/oauth/login/callback`);
    callback = await startMock(() => ({ type: 'text/plain', body: 'Back at the client' }));
    fixture.otherSites.push(fixture.login.url, callback.url);
    await fixture.gateway.admin('PUT', 'login', { issuer: fixture.login.url, ...LOGIN_CLIENT });
  });
  after(() => Promise.all([fixture.login?.stop(), callback?.stop()]));

  /** A new browser, in which `name` has signed in to the dashboard. */
  fixture.enterAs = async (t, workspace, name) => {
    const page = await fixture.newPerson(t, workspace);
    await page.open('');
    await page.follow("Sign in with your company's login");
    await logIn(page, name);
    await page.getByRole('button', { name: 'Sign out' }).waitFor();
    return page;
  };

  /** Signs a client in from the agent's bare URL. `beforeConsent` is what the person does until they allow it. */
  fixture.signInClient = async (page, mcp_url, beforeConsent = () => {}) => {
    const issuer = await issuerOf(mcp_url);
    const redirect_uri = `${callback.url}/back`;
    const registration = { client_name: 'Chat client', redirect_uris: [redirect_uri], token_endpoint_auth_method: 'none' };
    const { client_id } = await postJson(issuer.registration_endpoint, registration);
    const code_verifier = randomBytes(32).toString('base64url');
    const challenge = { code_challenge: createHash('sha256').update(code_verifier).digest('base64url'), code_challenge_method: 'S256' };
    const shared = { client_id, redirect_uri, resource: mcp_url };
    await page.goto(`${issuer.authorization_endpoint}?${new URLSearchParams({ ...shared, ...challenge, response_type: 'code' })}`);
    await beforeConsent();
    await page.getByRole('button', { name: 'Allow' }).click();
    await page.sees('Back at the client');
    const code = new URL(page.url()).searchParams.get('code');
    const body = new URLSearchParams({ ...shared, grant_type: 'authorization_code', code, code_verifier });
    return { mcp_url, key: (await fetchJson(issuer.token_endpoint, { method: 'POST', body })).access_token };
  };
  return fixture;
}
