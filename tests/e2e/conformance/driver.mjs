// The command that a client scenario runs. It adds the scenario's server to a gateway, connects its account as an admin
// would, and uses all that it offers through an official client. So the client that the scenario sees is the gateway.

import { randomBytes } from 'node:crypto';

import { failureOf } from '../support/agent.mjs';
import { adminOf } from '../support/gateway.mjs';
import { confirm } from '../support/person.mjs';
import { generations } from '../support/sessions.mjs';

/** A scenario may ask for a second sign-in, for more scopes or at another issuer. */
const SIGN_INS = 2;
/** @type {Record<string, unknown>} */
const EXAMPLES = { string: 'text', number: 2, integer: 2, boolean: true, object: {}, array: [], null: null };

const { TOOLGATE_URL = '', TOOLGATE_ADMIN_TOKEN = '', MCP_CONFORMANCE_SCENARIO: scenario = '' } = process.env;
const context = JSON.parse(process.env.MCP_CONFORMANCE_CONTEXT ?? '{}');
const [generation] = generations.filter(({ version }) => version === process.env.MCP_CONFORMANCE_PROTOCOL_VERSION);
const admin = adminOf(TOOLGATE_URL, TOOLGATE_ADMIN_TOKEN);
const workspace = `workspaces/w${randomBytes(6).toString('hex')}`;
const server = `${workspace}/mcp-servers/far`;

/** The suite's issuers show no page, and send the browser straight back. */
async function signIn() {
  const { start, comeBack } = await confirm((await admin('POST', `${server}/connect`)).connect_url);
  const callback = (await fetch(start, { redirect: 'manual' })).headers.get('location');
  const response = await comeBack(callback ?? '');
  if (!response.ok) throw new Error(`the callback: ${response.status} ${await response.text()}`);
}

/** @param {import('../support/agent.mjs').Tool} tool */
function exampleCall({ name, inputSchema: { properties, required = [] } }) {
  const entries = required.map((/** @type {string} */ key) => [key, EXAMPLES[properties[key].type] ?? {}]);
  return { name, arguments: Object.fromEntries(entries) };
}

/**
 * @param {import('../support/clients.mjs').Endpoint} endpoint
 * @returns {Promise<{code: string}[]>} the failures
 */
async function useEverything(endpoint) {
  const { client, call, close } = await generation.connect(endpoint, {
    capabilities: { elicitation: { form: { applyDefaults: true } }, sampling: {}, roots: {} },
    elicit: () => ({ action: 'accept', content: {} }),
  });
  try {
    const { tools } = await client.listTools();
    const results = [];
    for (const { name, arguments: args } of context.toolCalls ?? tools.map(exampleCall)) {
      results.push(await call(name, args));
    }
    const offered = client.getServerCapabilities();
    for (const { name } of offered?.prompts ? (await client.listPrompts()).prompts : [])
      await client.getPrompt({ name });
    for (const { uri } of offered?.resources ? (await client.listResources()).resources : [])
      await client.readResource({ uri });
    return results.flatMap((result) => failureOf(result) ?? []);
  } finally {
    await close();
  }
}

const needsAccount = scenario.startsWith('auth/');
const auth = needsAccount ? { type: 'oauth2', client_id: context.client_id, secret: context.client_secret } : undefined;
await admin('PUT', workspace, {});
try {
  await admin('PUT', server, { url: process.argv[2], prefix: '', auth });
  const { mcp_url: url, key } = await admin('PUT', `${workspace}/agents/a`, {
    tools: ['*'],
    exclude_tools: ['agnt_*', 'escalate_to_human', 'data_*'],
    prompts: ['*'],
    resources: ['far'],
    sampling: true,
  });
  for (let attempt = 1; ; attempt++) {
    if (needsAccount) await signIn();
    const failures = await useEverything({ url, key });
    const { health } = await admin('GET', server);
    if (health.status === 'ok' && failures.length === 0) break;
    if (!needsAccount || attempt === SIGN_INS) throw new Error(JSON.stringify({ health, failures }));
  }
} finally {
  // A scenario ends only when the gateway has closed its streams.
  await admin('DELETE', server);
}
