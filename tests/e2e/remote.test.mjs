import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';

import { servers } from './servers/index.mjs';
import { startTypeScriptServer } from './servers/typescript.mjs';
import { deployRemoteAgent, failureOf } from './support/agent.mjs';
import { clients } from './support/clients.mjs';
import { startGateway } from './support/gateway.mjs';
import { until } from './support/poll.mjs';

const NAMES = {
  'Echo-Text': 'far_echo_text',
  getLogo: 'far_get_logo',
  'math.add': 'far_math_add',
  route: 'far_route',
  jam: 'far_jam',
  count: 'far_count',
  stall: 'far_stall',
  whoami: 'far_whoami',
};
const TEXT = 'Café "Nord"\n\ndata: 🚲';
const CALLS = [
  { name: 'Echo-Text', arguments: { text: TEXT } },
  { name: 'getLogo', arguments: {} },
  { name: 'math.add', arguments: { a: 40, b: 2 } },
  { name: 'route', arguments: { region: 'Zürich' } },
  { name: 'jam', arguments: {} },
  { name: 'count', arguments: {}, progress: true },
  { name: 'count', arguments: {} },
];
const INVALID = { name: 'far_math_add', arguments: { a: 40, b: 'two' } };
const STEPS = [1, 2, 3].map((progress) => ({ progress, total: 3, message: `step ${progress}` }));
const said = (text) => [{ type: 'text', text }];

/** A result without the two things that depend on who answers: its protocol generation's `resultType`, and the server's name. */
function substance(result) {
  const rest = { ...result, _meta: { ...result._meta } };
  delete rest.resultType;
  delete rest._meta['io.modelcontextprotocol/serverInfo'];
  return rest;
}

let gateway;
before(async () => (gateway = await startGateway()));
after(() => gateway?.stop());

const fund = (agent) =>
  gateway.admin('POST', `${agent.workspace}/credits`, { amount_cents: 100, idempotency_key: 'first' });
const balance = async (agent) => (await gateway.admin('GET', `${agent.workspace}/credits`)).balance_cents;
const health = async (agent) => (await gateway.admin('GET', agent.connection)).health;
async function usage(agent) {
  const { items } = await gateway.admin('GET', `${agent.workspace}/usage`);
  return items.map((row) => [row.provider_id, row.metadata.tool_name, row.status, row.cost_cents]).sort();
}

for (const { name, version, start } of servers) {
  describe(name, () => {
    let server;
    before(async () => (server = await start()));
    after(() => server?.stop());

    const saw = (event) => until(`"${event}"`, () => server.events.includes(event));
    /** The events so far. They come through a pipe, so one more call marks their end. */
    async function drain(agent) {
      await agent.call('far_whoami');
      await saw('called whoami');
      return server.events.splice(0).slice(0, -1);
    }

    test(`is spoken to in ${version}`, async () => {
      const agent = await deployRemoteAgent(gateway, { url: server.url });
      assert.partialDeepStrictEqual(await health(agent), { status: 'ok', protocol_version: version, tools: 8 });
    });

    for (const client of clients) {
      describe(`client: ${client.name}`, () => {
        let agent, direct, relayed, events, rows, left;

        before(async () => {
          const settings = { url: server.url, cost_cents: 2, overrides: { getLogo: { cost_cents: 5 } } };
          agent = await deployRemoteAgent(gateway, settings, { max_result_kb: 16_384 });
          await fund(agent);
          const calls = CALLS.map((call) => ({ ...call, name: NAMES[call.name] }));
          relayed = await client.drive(agent, [...calls, INVALID]);
          [rows, left] = [await usage(agent), await balance(agent)];
          events = await drain(agent);
          direct = await client.drive({ url: server.url, key: 'none' }, CALLS);
          await drain(agent);
        });

        test(`keeps its own revision, ${client.version}`, () => assert.equal(relayed.version, client.version));

        test('lists every tool under its mapped name', () => {
          const outline = ({ name, description, annotations, inputSchema, outputSchema }) => [
            NAMES[name] ?? name,
            { description, annotations, properties: inputSchema.properties, required: inputSchema.required },
            outputSchema?.properties,
          ];
          const listed = relayed.tools.filter(({ name }) => name.startsWith('far_'));
          assert.deepEqual(listed.map(({ name }) => name).sort(), Object.values(NAMES).sort());
          assert.deepEqual(listed.map(outline).sort(), direct.tools.map(outline).sort());
        });

        test('gets the results that the server gives directly', () => {
          assert.deepEqual(relayed.outcomes.slice(0, -1).map(substance), direct.outcomes.map(substance));
          const [text, image, structured, routed, failed] = relayed.outcomes;
          assert.deepEqual(text.content, said(TEXT));
          assert.deepEqual(image.content, [{ type: 'image', mimeType: 'image/png', data: 'iVBORw0KGgoA//4=' }]);
          assert.deepEqual(structured.structuredContent, { sum: 42 });
          assert.deepEqual(routed.content, said('via Zürich'));
          assert.deepEqual([failed.isError, failed.content], [true, said('out of paper')]);
          assert.doesNotMatch(JSON.stringify(relayed.outcomes), /-fixture/, "the server's name came through");
        });

        test('gets the progress that it asked for', () => assert.deepEqual(relayed.progress, STEPS));

        test("reaches the server once for each valid call, under the server's own names", () => {
          assert.deepEqual(
            events,
            CALLS.map(({ name }) => `called ${name}`),
          );
          assert.equal(failureOf(relayed.outcomes.at(-1)).code, 'INVALID_ARGUMENTS');
        });

        test('leaves a usage row for each call, and pays for the successes', () => {
          assert.deepEqual(rows, [
            ['far', 'far_count', 'success', 2],
            ['far', 'far_count', 'success', 2],
            ['far', 'far_echo_text', 'success', 2],
            ['far', 'far_get_logo', 'success', 5],
            ['far', 'far_jam', 'error', 0],
            ['far', 'far_math_add', 'error', 0],
            ['far', 'far_math_add', 'success', 2],
            ['far', 'far_route', 'success', 2],
          ]);
          assert.equal(left, 85);
        });
      });
    }

    test('a call that times out is cancelled at the server, and costs nothing', async () => {
      const settings = { url: server.url, overrides: { stall: { timeout_seconds: 2, cost_cents: 2 } } };
      const agent = await deployRemoteAgent(gateway, settings);
      await fund(agent);
      assert.equal(failureOf(await agent.call('far_stall')).code, 'TIMEOUT');
      await saw('cancelled stall');
      assert.deepEqual(await usage(agent), [['far', 'far_stall', 'error', 0]]);
      assert.deepEqual(await drain(agent), ['called stall', 'cancelled stall']);
    });

    test('a restart between two calls goes unnoticed', async () => {
      const agent = await deployRemoteAgent(gateway, { url: server.url });
      await drain(agent);
      await server.stop();
      await server.resume();
      assert.deepEqual((await agent.call('far_echo_text', { text: 'again' })).content, said('again'));
      assert.deepEqual(await drain(agent), ['called Echo-Text']);
    });

    test('while it is down its tools stay listed and fail, and then they recover by themselves', async () => {
      const agent = await deployRemoteAgent(gateway, { url: server.url });
      const tools = await agent.tools();
      await drain(agent);
      await server.stop();
      try {
        assert.equal(failureOf(await agent.call('far_get_logo')).code, 'UPSTREAM_UNAVAILABLE');
        assert.equal((await gateway.admin('POST', `${agent.connection}/refresh`)).health.status, 'down');
        assert.deepEqual(await agent.tools(), tools);
      } finally {
        await server.resume();
      }
      await until('a call to succeed', async () => !(await agent.call('far_get_logo')).isError);
      assert.deepEqual(await drain(agent), ['called getLogo']);
    });

    test('tool search finds a tool for a real client, and calls it under its real name', async () => {
      const agent = await deployRemoteAgent(gateway, { url: server.url, cost_cents: 2 }, { tool_search: true });
      await fund(agent);
      const call = (name, args) => ({ name: 'agnt_tools_call', arguments: { name, arguments: args } });
      const { tools, outcomes, progress } = await clients
        .find((client) => client.version !== version)
        .drive(agent, [
          { name: 'agnt_tools_search', arguments: { query: 'add up two numbers', limit: 2 } },
          call('far_math_add', { a: 40, b: 2 }),
          call(INVALID.name, INVALID.arguments),
          { ...call('far_count', {}), progress: true },
        ]);
      assert.deepEqual(
        tools
          .map(({ name }) => name)
          .filter((name) => /^(far|agnt_tools)_/.test(name))
          .sort(),
        ['agnt_tools_call', 'agnt_tools_search'],
      );
      const [found, sum, invalid] = outcomes;
      const [best] = JSON.parse(found.content[0].text).tools;
      assert.deepEqual([best.name, best.inputSchema.required], ['far_math_add', ['a', 'b']]);
      assert.deepEqual(sum.structuredContent, { sum: 42 });
      assert.equal(failureOf(invalid).code, 'INVALID_ARGUMENTS');
      assert.deepEqual(progress, STEPS);
      assert.deepEqual(
        (await usage(agent)).filter(([, tool]) => tool !== 'agnt_tools_search'),
        [
          ['far', 'far_count', 'success', 2],
          ['far', 'far_math_add', 'error', 0],
          ['far', 'far_math_add', 'success', 2],
        ],
      );
      assert.equal(await balance(agent), 96);
    });
  });
}

test('calls share a session within a workspace, and never between workspaces', async (t) => {
  const used = [];
  const server = await startTypeScriptServer(async ({ headers }) => used.push(headers['mcp-session-id']) > 0);
  t.after(server.stop);
  const sessions = [];
  for (const workspace of [0, 1]) {
    const agent = await deployRemoteAgent(gateway, { url: server.url });
    await agent.call('far_whoami');
    used.length = 0;
    const results = await Promise.all([1, 2, 3, 4].map((n) => agent.call('far_math_add', { a: n, b: workspace })));
    assert.deepEqual(
      results.map((result) => result.structuredContent.sum - workspace),
      [1, 2, 3, 4],
    );
    sessions.push(...new Set(used));
  }
  assert.equal(sessions.length, 2);
  assert.notEqual(sessions[0], sessions[1]);
});
