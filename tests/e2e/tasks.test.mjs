// A remote server's tasks pass through, between the generations and to clients that have none.

import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';

import { TasksClientExtension } from '@modelcontextprotocol/client/ext/tasks';

import { startTasksFixture } from './conformance/tasks.mjs';
import { startEverything } from './servers/everything.mjs';
import { deployRemoteAgent } from './support/agent.mjs';
import { startGateway } from './support/gateway.mjs';
import { until } from './support/poll.mjs';
import { generations } from './support/sessions.mjs';

const [legacy, modern] = generations;
const capabilities = { elicitation: { form: {} } };

let gateway;
before(async () => (gateway = await startGateway()));
after(() => gateway?.stop());

async function open(t, generation, agent, options) {
  const session = await generation.connect(agent, { capabilities, ...options });
  t.after(session.close);
  await session.client.listTools();
  return session;
}

/** It asks for the task outright, since a modern server does not say which of its tools make one. */
async function callWithLegacyTask(t, agent, call, elicit) {
  const { client } = await open(t, legacy, agent, { elicit });
  const messages = await Array.fromAsync(client.experimental.tasks.callToolStream(call, undefined, { task: {} }));
  assert.deepEqual([messages[0].type, messages.at(-1).type], ['taskCreated', 'result'], messages.at(-1).error);
  assert.equal((await client.experimental.tasks.getTask(messages[0].task.taskId)).status, 'completed');
  return messages.at(-1).result;
}

async function startModernTask(t, agent, call) {
  const tasks = new TasksClientExtension();
  await open(t, modern, agent, { extensions: [tasks] });
  const outcome = await tasks.callTool(call);
  assert.equal(outcome.kind, 'task', JSON.stringify(outcome));
  return { tasks, id: outcome.task.taskId };
}

async function callWithModernTask(t, agent, call, elicit) {
  const { tasks, id } = await startModernTask(t, agent, call);
  async function onUpdate({ inputRequests = {} }) {
    for (const [key, { params }] of Object.entries(inputRequests)) await tasks.update(id, { [key]: elicit(params) });
  }
  const ended = await tasks.waitFor(id, { onUpdate, pollIntervalMs: 200 });
  assert.equal(ended.status, 'completed', JSON.stringify(ended));
  return ended.result;
}

const callWithoutTask = (generation) => async (t, agent, call, elicit) =>
  (await open(t, generation, agent, { elicit })).client.callTool(call);

const CALLERS = {
  'a legacy client with tasks': callWithLegacyTask,
  'a modern client with tasks': callWithModernTask,
  'a legacy client without tasks': callWithoutTask(legacy),
  'a modern client without tasks': callWithoutTask(modern),
};

/** Gives the text of the result, and the fields that each question asked for. */
async function callAnswering(t, caller, agent, call, content) {
  const asked = [];
  const elicit = ({ requestedSchema }) => (asked.push(requestedSchema.required), { action: 'accept', content });
  const result = await CALLERS[caller](t, agent, call, elicit);
  assert.ok(!result.isError, JSON.stringify(result));
  return { text: result.content[0].text, asked };
}

describe("server-everything's tool that runs only as a task", { concurrency: true }, () => {
  const name = 'far_simulate_research_query';
  let server;
  before(async () => (server = await startEverything('streamableHttp')));
  after(() => server?.stop());

  test('is listed as one that a client may make a task of', async () => {
    const tools = await (await deployRemoteAgent(gateway, { url: server.url })).tools();
    assert.partialDeepStrictEqual(tools, [{ name, execution: { taskSupport: 'optional' } }]);
  });

  for (const caller of Object.keys(CALLERS)) {
    for (const ambiguous of [false, true]) {
      test(`${ambiguous ? 'asks' : 'answers'} ${caller}`, async (t) => {
        const agent = await deployRemoteAgent(gateway, { url: server.url });
        const call = { name, arguments: { topic: 'python', ambiguous } };
        const { text, asked } = await callAnswering(t, caller, agent, call, { interpretation: 'snake' });
        assert.equal(text.split('\n')[0], `# Research Report: python${ambiguous ? ' (snake)' : ''}`);
        assert.deepEqual(asked, ambiguous ? [['interpretation']] : []);
      });
    }
  }
});

describe("a modern server's tool that runs only as a task", { concurrency: true }, () => {
  const call = { name: 'far_confirm_delete', arguments: { filename: 'note.txt' } };
  async function deploy(t) {
    const server = await startTasksFixture();
    t.after(server.stop);
    return { agent: await deployRemoteAgent(gateway, { url: server.url }), tasks: () => Object.values(server.tasks) };
  }

  for (const caller of Object.keys(CALLERS).slice(0, -1)) {
    test(`runs once for ${caller}, and asks it`, async (t) => {
      const { agent, tasks } = await deploy(t);
      const { text, asked } = await callAnswering(t, caller, agent, call, { confirm: true });
      assert.deepEqual(JSON.parse(text), { confirmation: { action: 'accept', content: { confirm: true } } });
      assert.deepEqual(asked, [['confirm']]);
      assert.deepEqual(
        tasks().map(({ params }) => params.arguments),
        [call.arguments],
      );
    });
  }

  test("a modern client without tasks gets the server's refusal", async (t) => {
    const { agent, tasks } = await deploy(t);
    await assert.rejects(callWithoutTask(modern)(t, agent, call), { code: -32021 });
    assert.deepEqual(tasks(), []);
  });

  test("cancelling toolgate's task cancels the server's", async (t) => {
    const { agent, tasks: serversTasks } = await deploy(t);
    const { tasks, id } = await startModernTask(t, agent, call);
    await tasks.cancel(id);
    await until("the server's task to be cancelled", () => serversTasks()[0].state.status === 'cancelled', 10);
  });
});
