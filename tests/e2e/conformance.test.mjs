import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';

import { startFixture } from './conformance/fixture.mjs';
import { complete, PROMPTS } from './conformance/prompts.mjs';
import { startProxy } from './conformance/proxy.mjs';
import { CONTENTS, RESOURCES, TEMPLATES } from './conformance/resources.mjs';
import { faultsOf, provesSomething, requiredBy, runSuite } from './conformance/suite.mjs';
import { startTasksFixture, TASKS } from './conformance/tasks.mjs';
import { RESULTS, RICH_SCHEMA } from './conformance/tools.mjs';
import { deployRemoteAgent, failureOf } from './support/agent.mjs';
import { startGateway } from './support/gateway.mjs';
import { until } from './support/poll.mjs';
import { generations } from './support/sessions.mjs';

const [LEGACY, MODERN] = ['2025-11-25', '2026-07-28'];
const UNSCORED = {
  [LEGACY]: ['json-schema-2020-12'],
  [MODERN]: ['json-schema-2020-12', 'http-header-validation', 'http-custom-header-server-validation'],
};
const TASK_SCENARIOS = [
  'tasks-lifecycle',
  'tasks-capability-negotiation',
  'tasks-wire-fields',
  'tasks-request-state-removal',
  'tasks-mrtr-input',
  'tasks-request-headers',
  'tasks-dispatch-and-envelope',
  'tasks-required-task-error',
  'tasks-mrtr-composition',
];

let proxy, fixture, gateway, repaired, verbatim, toolsOnly;
before(async () => {
  [proxy, fixture] = await Promise.all([startProxy(), startFixture()]);
  gateway = await startGateway({ flags: ['--allow-egress', '127.0.0.0/8', '--allow-origin', proxy.url] });
  // With pinning, a list that the fixture changes would wait for an admin, and no client would be told.
  const settings = { url: fixture.url, prefix: '', pinning: false };
  // One scenario calls whichever tool is listed first.
  const config = { exclude_tools: ['agnt_*', 'escalate_to_human'] };
  repaired = await deployRemoteAgent(gateway, settings, {
    ...config,
    prompts: ['*'],
    resources: ['far'],
    sampling: true,
    logs: true,
  });
  toolsOnly = await deployRemoteAgent(gateway, settings, config);
  verbatim = await deployRemoteAgent(gateway, { ...settings, repair_schemas: false }, config);
});
after(() => Promise.all([proxy?.stop(), fixture?.stop(), gateway?.stop()]));

/** Sends one request. The last of the answer's messages is spread into what it gives. */
async function send(revision, method, params, { agent = repaired, capabilities = {}, headers: extraHeaders } = {}) {
  const headers = {
    accept: 'application/json, text/event-stream',
    authorization: `Bearer ${agent.key}`,
    'content-type': 'application/json',
    'mcp-protocol-version': revision,
    ...extraHeaders,
  };
  const _meta = { ...params._meta };
  if (revision === MODERN) {
    const name = params.name ?? params.uri;
    Object.assign(headers, { 'mcp-method': method }, name && { 'mcp-name': name });
    _meta['io.modelcontextprotocol/protocolVersion'] = revision;
    _meta['io.modelcontextprotocol/clientCapabilities'] = capabilities;
  }
  const body = JSON.stringify({ jsonrpc: '2.0', id: 1, method, params: { ...params, _meta } });
  const response = await fetch(agent.url, { method: 'POST', headers, body });
  const text = await response.text();
  const isStream = response.headers.get('content-type').startsWith('text/event-stream');
  const messages = (isStream ? text.match(/(?<=^data:).+/gm) : [text]).map((json) => JSON.parse(json));
  return { ...messages.pop(), notifications: messages, headers: response.headers };
}

for (const revision of [LEGACY, MODERN]) {
  describe(revision, () => {
    test('the required scenarios pass', async (t) => {
      const { code, output, scenarios } = await runSuite(proxy.expose(repaired), ['--requirements', revision]);
      const required = await requiredBy(revision, 'server');
      assert.deepEqual(
        required.flatMap((name) => faultsOf(scenarios.get(name)).map((fault) => `${name}: ${fault}`)),
        [],
      );
      assert.deepEqual(
        required.filter((name) => !provesSomething(scenarios.get(name))),
        [],
      );
      assert.equal(code, 0, output);
      t.diagnostic(`${revision}: ${required.length} required scenarios pass`);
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

    test('an agent advertises only what it has', async () => {
      const hello = { protocolVersion: revision, capabilities: {}, clientInfo: { name: 'e2e', version: '1' } };
      const [method, params] = revision === MODERN ? ['server/discover', {}] : ['initialize', hello];
      const advertised = async (agent) =>
        Object.keys((await send(revision, method, params, { agent })).result.capabilities).sort();
      assert.deepEqual(await advertised(toolsOnly), ['tools']);
      assert.deepEqual(await advertised(repaired), ['completions', 'logging', 'prompts', 'resources', 'tools']);
    });

    test("prompts, resources and completions are the fixture's, unchanged", async () => {
      const ask = async (method, params = {}) => (await send(revision, method, params)).result;
      const prompt = { name: 'test_prompt_with_embedded_resource', arguments: { resourceUri: 'test://note' } };
      assert.deepEqual((await ask('prompts/get', prompt)).messages, PROMPTS[prompt.name].get(prompt).messages);
      assert.deepEqual(new Set((await ask('resources/list')).resources), new Set(RESOURCES));
      assert.deepEqual((await ask('resources/templates/list')).resourceTemplates, TEMPLATES);
      for (const contents of CONTENTS) {
        assert.deepEqual((await ask('resources/read', { uri: contents.uri })).contents, [contents]);
      }
      const ref = { type: 'ref/prompt', name: 'test_prompt_with_arguments' };
      const { completion } = await ask('completion/complete', { ref, argument: { name: 'arg1', value: 'tes' } });
      assert.deepEqual(completion, complete('tes'));
    });

    test("a missing resource gets this revision's error", async () => {
      const { error } = await send(revision, 'resources/read', { uri: 'test://missing' });
      assert.equal(error.code, revision === MODERN ? -32602 : -32002);
    });

    // The suite takes any text or any error for these, even the gateway's own.
    test("each kind of result is the fixture's, unchanged", async () => {
      for (const [name, expected] of Object.entries(RESULTS)) {
        const { result } = await send(revision, 'tools/call', { name });
        assert.deepEqual(result, { ...expected, resultType: 'complete' }, name);
      }
    });

    test('without `logs`, a tool that logs gives its result and no log message', async () => {
      const _meta = { progressToken: 1, 'io.modelcontextprotocol/logLevel': 'debug' };
      const params = { name: 'test_logging_tool', _meta };
      const { result, notifications } = await send(revision, 'tools/call', params, { agent: toolsOnly });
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

describe('the tasks extension', { concurrency: 3 }, () => {
  let server, agent;
  before(async () => {
    server = await startTasksFixture();
    agent = await deployRemoteAgent(gateway, { url: server.url, prefix: '' });
  });
  after(() => server?.stop());

  const runScenario = (name) => runSuite(proxy.expose(agent), ['--scenario', name]);

  for (const name of TASK_SCENARIOS) {
    test(`${name} passes, with no check skipped`, async (t) => {
      const { code, output, scenarios } = await runScenario(name);
      const checks = scenarios.get(name);
      assert.deepEqual(
        checks.filter(({ status }) => status !== 'SUCCESS'),
        [],
      );
      assert.ok(provesSomething(checks) && code === 0, output);
      t.diagnostic(`${name}: ${checks.length} checks pass`);
    });
  }

  // This fails once the suite has checks for it. It then belongs in the list above.
  test('the suite itself skips tasks-status-notifications', async () => {
    const checks = (await runScenario('tasks-status-notifications')).scenarios.get('tasks-status-notifications');
    assert.deepEqual([faultsOf(checks), provesSomething(checks)], [[], false]);
    assert.partialDeepStrictEqual(checks, [{ status: 'SKIPPED' }]);
  });

  test('only the agent whose server has it advertises it', async () => {
    const extensions = async (agent) =>
      (await send(MODERN, 'server/discover', {}, { agent })).result.capabilities.extensions;
    assert.deepEqual([await extensions(agent), await extensions(toolsOnly)], [{ [TASKS]: {} }, undefined]);
  });
});

describe('what the suite leaves open', () => {
  const call = (name, params, capabilities = { elicitation: {} }) =>
    send(MODERN, 'tools/call', { name, ...params }, { capabilities });

  test('with repair off, a schema is listed whole', async () => {
    const tool = (await verbatim.tools()).find(({ name }) => name === 'json_schema_2020_12_tool');
    assert.deepEqual(tool.inputSchema, RICH_SCHEMA);
  });

  test('an accepted Mcp-Param header leads to a real call', async () => {
    const params = { name: 'test_header', arguments: { region: 'Zürich' } };
    const headers = { 'mcp-param-region': `=?base64?${Buffer.from('Zürich').toString('base64')}?=` };
    const { result } = await send(MODERN, 'tools/call', params, { headers });
    assert.equal(result.content[0].text, 'via Zürich');
  });

  test('the server sees exactly the capabilities of the caller', async () => {
    const { result } = await call('test_input_required_result_capabilities', {}, { sampling: {}, roots: {} });
    assert.deepEqual(Object.keys(result.inputRequests), ['city', 'client_roots']);
  });

  test('without `sampling`, the server does not see that the caller can sample', async () => {
    const params = { name: 'test_input_required_result_capabilities' };
    const capabilities = { sampling: {}, elicitation: {} };
    const { result } = await send(MODERN, 'tools/call', params, { agent: toolsOnly, capabilities });
    assert.deepEqual(Object.keys(result.inputRequests), ['user_name']);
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

  for (const { name, connect } of generations) {
    test(`a modern server's resource update reaches a subscriber: ${name}`, async (t) => {
      const session = await connect(repaired);
      t.after(session.close);
      const uri = 'test://watched-resource';
      const updates = await session.subscribe(uri);
      await until('an update', async () => {
        await session.call('test_trigger_resource_update', { uri });
        return updates.length > 0;
      });
      assert.equal(updates[0], uri);
    });
  }

  test('a legacy caller that cannot be asked gets an error that it can read', async () => {
    assert.equal(failureOf(await repaired.call('test_input_required_result_sampling')).code, 'UPSTREAM_ERROR');
  });
});
