import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';

import { startFixture } from './conformance/fixture.mjs';
import { startProxy } from './conformance/proxy.mjs';
import { expectedFailures, expectedFailuresFile, requiredBy, runSuite } from './conformance/suite.mjs';
import { RESULTS, RICH_SCHEMA } from './conformance/tools.mjs';
import { deployRemoteAgent, failureOf } from './support/agent.mjs';
import { startGateway } from './support/gateway.mjs';

const [LEGACY, MODERN] = ['2025-11-25', '2026-07-28'];
const UNSCORED = {
  [LEGACY]: ['json-schema-2020-12'],
  [MODERN]: ['json-schema-2020-12', 'http-header-validation', 'http-custom-header-server-validation'],
};
const ABSENT = ['completions', 'elicitation', 'logging', 'prompts', 'resources', 'sampling', 'sessions'];

let proxy, fixture, gateway, repaired, verbatim;
before(async () => {
  [proxy, fixture] = await Promise.all([startProxy(), startFixture()]);
  gateway = await startGateway({ flags: ['--allow-egress', '127.0.0.0/8', '--allow-origin', proxy.url] });
  const settings = { url: fixture.url, prefix: '' };
  // One scenario calls whichever tool is listed first.
  const config = { exclude_tools: ['agnt_*', 'escalate_to_human'] };
  repaired = await deployRemoteAgent(gateway, settings, config);
  verbatim = await deployRemoteAgent(gateway, { ...settings, repair_schemas: false }, config);
});
after(() => Promise.all([proxy?.stop(), fixture?.stop(), gateway?.stop()]));

/** Sends one request. The last of the answer's messages is spread into what it gives. */
async function send(revision, method, params, capabilities = {}, extraHeaders = {}) {
  const headers = {
    accept: 'application/json, text/event-stream',
    authorization: `Bearer ${repaired.key}`,
    'content-type': 'application/json',
    'mcp-protocol-version': revision,
    ...extraHeaders,
  };
  const _meta = { ...params._meta };
  if (revision === MODERN) {
    Object.assign(headers, { 'mcp-method': method }, params.name && { 'mcp-name': params.name });
    _meta['io.modelcontextprotocol/protocolVersion'] = revision;
    _meta['io.modelcontextprotocol/clientCapabilities'] = capabilities;
  }
  const body = JSON.stringify({ jsonrpc: '2.0', id: 1, method, params: { ...params, _meta } });
  const response = await fetch(repaired.url, { method: 'POST', headers, body });
  const text = await response.text();
  const isStream = response.headers.get('content-type').startsWith('text/event-stream');
  const messages = (isStream ? text.match(/(?<=^data:).+/gm) : [text]).map((json) => JSON.parse(json));
  return { ...messages.pop(), notifications: messages, headers: response.headers };
}

const faultsOf = (checks) =>
  checks
    .filter(({ status }) => status === 'FAILURE' || status === 'WARNING')
    .map(({ id, errorMessage }) => `${id}: ${errorMessage}`);
/** Every scenario gets a check of its messages against the schema, which says nothing of the scenario's subject. */
const provesSomething = (checks) => checks.some(({ id, status }) => status === 'SUCCESS' && !id.startsWith('wire-'));

for (const revision of [LEGACY, MODERN]) {
  describe(revision, () => {
    test('the required scenarios pass, but for the expected failures', async (t) => {
      const flags = ['--requirements', revision, '--expected-failures', expectedFailuresFile(revision)];
      const { code, output, scenarios } = await runSuite(proxy.expose(repaired), flags);
      const required = await requiredBy(revision);
      const excused = new Set((await expectedFailures(revision)).map(({ scenario }) => scenario));
      const passing = required.filter((name) => !excused.has(name));
      assert.deepEqual(
        passing.flatMap((name) => faultsOf(scenarios.get(name)).map((fault) => `${name}: ${fault}`)),
        [],
      );
      assert.deepEqual(
        passing.filter((name) => !provesSomething(scenarios.get(name))),
        [],
      );
      assert.equal(code, 0, output);
      t.diagnostic(`${revision}: ${passing.length} of ${required.length} required scenarios pass`);
    });

    for (const name of UNSCORED[revision]) {
      test(`${name} passes, with no check skipped`, async (t) => {
        const url = proxy.expose(name === 'json-schema-2020-12' ? verbatim : repaired);
        const { code, output, scenarios } = await runSuite(url, ['--scenario', name, '--spec-version', revision]);
        const checks = scenarios.get(name);
        assert.deepEqual(
          checks.filter(({ status }) => status !== 'SUCCESS'),
          [],
        );
        assert.ok(provesSomething(checks) && code === 0, output);
        t.diagnostic(`${revision}: ${name}: ${checks.length} checks pass`);
      });
    }

    test('each expected failure names a capability that is not advertised', async () => {
      const hello = { protocolVersion: revision, capabilities: {}, clientInfo: { name: 'e2e', version: '1' } };
      const { result, headers } = await (revision === MODERN
        ? send(revision, 'server/discover', {})
        : send(revision, 'initialize', hello));
      assert.deepEqual([Object.keys(result.capabilities), headers.get('mcp-session-id')], [['tools'], null]);
      assert.deepEqual(
        (await expectedFailures(revision)).filter(({ capability }) => !ABSENT.includes(capability)),
        [],
      );
    });

    // The suite takes any text or any error for these, even the gateway's own.
    test("each kind of result is the fixture's, unchanged", async () => {
      for (const [name, expected] of Object.entries(RESULTS)) {
        const { result } = await send(revision, 'tools/call', { name });
        assert.deepEqual(result, { ...expected, resultType: 'complete' }, name);
      }
    });

    test('a tool that logs gives its result and no log message', async () => {
      const params = { name: 'test_logging_tool', _meta: { progressToken: 1 } };
      const { result, notifications } = await send(revision, 'tools/call', params);
      assert.deepEqual([result.content[0].text, notifications], ['Logged.', []]);
    });

    test('three streams at once each get their own progress', async () => {
      const stream = async (progressToken) => {
        const params = { name: 'test_tool_with_progress', _meta: { progressToken } };
        const { result, notifications } = await send(revision, 'tools/call', params);
        assert.deepEqual(
          notifications.map(({ params }) => params),
          [0, 50, 100].map((progress) => ({ progressToken, progress, total: 100 })),
        );
        assert.equal(result.content[0].text, 'Finished.');
      };
      await Promise.all([0, 7, 'seven'].map(stream));
    });
  });
}

describe('what the suite leaves open', () => {
  const call = (name, params, capabilities = { elicitation: {} }) =>
    send(MODERN, 'tools/call', { name, ...params }, capabilities);

  test('with repair off, a schema is listed whole', async () => {
    const tool = (await verbatim.tools()).find(({ name }) => name === 'json_schema_2020_12_tool');
    assert.deepEqual(tool.inputSchema, RICH_SCHEMA);
  });

  test('an accepted Mcp-Param header leads to a real call', async () => {
    const params = { name: 'test_header', arguments: { region: 'Zürich' } };
    const header = { 'mcp-param-region': `=?base64?${Buffer.from('Zürich').toString('base64')}?=` };
    const { result } = await send(MODERN, 'tools/call', params, {}, header);
    assert.equal(result.content[0].text, 'via Zürich');
  });

  test('the server sees exactly the capabilities of the caller', async () => {
    const { result } = await call('test_input_required_result_capabilities', {}, { sampling: {}, roots: {} });
    assert.deepEqual(Object.keys(result.inputRequests), ['city', 'client_roots']);
  });

  test('a tool on a stream asks through its result', async () => {
    const { result, notifications } = await call('test_streaming_elicitation', { _meta: { progressToken: 1 } });
    assert.deepEqual([result.inputRequests.user_name.method, notifications], ['elicitation/create', []]);
  });

  test('answers and state reach the server, and it is the server that refuses altered state', async () => {
    const name = 'test_input_required_result_tampered_state';
    const { requestState } = (await call(name, {})).result;
    const inputResponses = { confirm: { action: 'accept', content: { ok: true } }, extra: { action: 'decline' } };
    const { result } = await call(name, { inputResponses, requestState });
    assert.equal(result.content[0].text, `state-ok ${JSON.stringify(inputResponses)}`);
    const { error } = await call(name, { inputResponses, requestState: `${requestState}0` });
    assert.deepEqual(error, { code: -32602, message: 'requestState is not ours' });
  });

  test('a legacy caller of a tool that needs input gets an error that it can read', async () => {
    assert.equal(failureOf(await repaired.call('test_input_required_result_sampling')).code, 'UPSTREAM_ERROR');
  });
});
