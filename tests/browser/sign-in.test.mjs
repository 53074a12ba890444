// Real clients get only an agent's URL, and a person signs them in at a real OpenID Connect provider.

import assert from 'node:assert/strict';
import { mkdtemp, rm } from 'node:fs/promises';
import { createServer } from 'node:http';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { test } from 'node:test';
import { fileURLToPath } from 'node:url';

import { runAuthorizationSuite } from '../e2e/conformance/suite.mjs';
import { listen } from '../e2e/support/mock.mjs';
import { clients, connectLegacy, connectModern, connectThrough } from '../e2e/support/sign-in.mjs';
import { TOOL, useSignIn } from './sign-in-support.mjs';
import { eventually } from './support.mjs';

const BUYER = 'buyer@example.com';
const PER_USER = { type: 'bearer', per_user: true };
const URL_ELICITATION = { elicitation: { url: {} } };
const CALL = { name: TOOL, arguments: {} };
const MCP_REMOTE = fileURLToPath(new URL('node_modules/mcp-remote/dist/proxy.js', import.meta.url));

const fixture = useSignIn();

/** The API got one request, with `authorization` and never the person's token, and its usage row names the buyer. */
async function assertCalledOnce(agent, result, authorization) {
  assert.ok(!result.isError, result.content[0].text);
  assert.deepEqual(agent.authorizations(), [authorization]);
  const successes = async () => (await agent.usage()).filter((row) => row.status === 'success');
  await eventually(async () => (await successes()).map((row) => [row.user, row.user_is_member]), [[BUYER, true]]);
}

/** For a program that must be told its port. */
async function freePort() {
  const { url, stop } = await listen(createServer());
  await stop();
  return new URL(url).port;
}

for (const { name, version, signInAndCall } of clients) {
  test(`a client signs in from the URL alone, and the usage row names the person: ${name}`, async (t) => {
    const agent = await fixture.deploy(t);
    const outcome = await signInAndCall(await fixture.person(t, agent, BUYER), TOOL);
    assert.equal(outcome.version, version);
    await assertCalledOnce(agent, outcome.result);
  });
}

test('mcp-remote signs in from the URL alone, and the usage row names the person', async (t) => {
  const agent = await fixture.deploy(t);
  const folder = await mkdtemp(join(tmpdir(), 'toolgate-mcp-remote-'));
  const client = await connectThrough(await fixture.person(t, agent, BUYER), {
    command: process.execPath,
    args: [MCP_REMOTE, agent.url, await freePort()],
    // It opens its link with `true`, and so leaves that to the test.
    env: { MCP_REMOTE_CONFIG_DIR: folder, BROWSER: 'true' },
  });
  t.after(() => client.close().then(() => rm(folder, { recursive: true })));
  await assertCalledOnce(agent, await client.callTool(CALL));
});

test("the conformance suite's authorization scenarios pass against an agent's issuer", async (t) => {
  const agent = await fixture.deploy(t);
  const { origin, pathname } = new URL(agent.url);
  const resource = await (await fetch(`${origin}/.well-known/oauth-protected-resource${pathname}`)).json();
  const [issuer] = resource.authorization_servers;
  const port = await freePort();
  const registration = await fetch(`${issuer}/register`, {
    method: 'POST',
    headers: { 'content-type': 'application/json' },
    body: JSON.stringify({ redirect_uris: [`http://127.0.0.1:${port}/callback`], token_endpoint_auth_method: 'none' }),
  });
  assert.equal(registration.status, 201);

  const flags = ['--client-id', (await registration.json()).client_id, '--port', port, '--resource', agent.url];
  const scenarios = await runAuthorizationSuite(issuer, flags, await fixture.person(t, agent, BUYER));
  assert.deepEqual([...scenarios.keys()].sort(), ['authorization-code-grant', 'authorization-server-metadata-endpoint']);
  assert.deepEqual([...scenarios.values()].flat().filter((check) => check.status !== 'SUCCESS'), []);
});

test('a modern client is asked for input once, and its call succeeds when the key is pasted', async (t) => {
  const agent = await fixture.deploy(t, PER_USER);
  const person = await fixture.person(t, agent, BUYER);
  const client = await connectModern(person, URL_ELICITATION);
  const asked = [];
  const opened = Promise.withResolvers();
  // Accepting means only that the link is being opened, so the client calls again before there is a key.
  client.setRequestHandler('elicitation/create', ({ params }) => {
    asked.push(params.mode);
    opened.resolve(params.url);
    return { action: 'accept' };
  });

  const calling = client.callTool(CALL).finally(() => opened.reject(new Error('the call ended with no elicitation')));
  const [result] = await Promise.all([calling, opened.promise.then((link) => person.pasteKey(link, 'key-of-the-buyer'))]);
  await assertCalledOnce(agent, result, 'Bearer key-of-the-buyer');
  assert.deepEqual(asked, ['url']);
});

test('a legacy client gets the link in error -32042, and its next call succeeds when the key is pasted', async (t) => {
  const agent = await fixture.deploy(t, PER_USER);
  const person = await fixture.person(t, agent, BUYER);
  const client = await connectLegacy(person, URL_ELICITATION);

  const refusal = await client.callTool(CALL).catch((error) => error);
  assert.equal(refusal.code, -32042, JSON.stringify(refusal));
  assert.deepEqual(refusal.elicitations.map(({ mode, elicitationId }) => [mode, typeof elicitationId]), [['url', 'string']]);
  await person.pasteKey(refusal.elicitations[0].url, 'key-of-the-buyer');
  await assertCalledOnce(agent, await client.callTool(CALL), 'Bearer key-of-the-buyer');
});
