// A modern server with the tasks extension, and the tools that the `tasks-*` scenarios call by name.

import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';

import { CACHING, named, serve } from './fixture.mjs';
import { form, RpcError, say } from './tools.mjs';

/**
 * @typedef {Record<string, import('./tools.mjs').Question>} Questions
 * @typedef {{signal: AbortSignal, ask: (questions: Questions) => Promise<object>}} Context
 * @typedef {object} Tool
 * @property {'optional' | 'required'} [taskSupport]
 * @property {Record<string, object>} [properties] of its arguments
 * @property {Questions} [asksFirst] what must be answered before it makes a task
 * @property {(params: any, context: Context) => object | Promise<object>} run
 */

export const TASKS = 'io.modelcontextprotocol/tasks';
const STRING = { type: 'string' };

/** @type {Record<string, Tool>} */
const TOOLS = {
  greet: { properties: { name: STRING }, run: (params) => say(`Hello, ${params.arguments.name}!`) },
  slow_compute: {
    taskSupport: 'optional',
    properties: { seconds: { type: 'number' }, label: STRING },
    run: ({ arguments: { seconds, label } }, { signal }) =>
      sleep(seconds * 1000, say(`Computed ${label}.`), { signal }),
  },
  failing_job: {
    taskSupport: 'required',
    run: (_, { signal }) => sleep(1000, { ...say('Out of paper.'), isError: true }, { signal }),
  },
  protocol_error_job: {
    taskSupport: 'optional',
    run() {
      throw new RpcError(200, { code: -32603, message: 'the job has crashed' });
    },
  },
  confirm_delete: {
    taskSupport: 'required',
    properties: { filename: STRING },
    run: async (_, { ask }) => say(JSON.stringify(await ask({ confirmation: form('confirm', 'boolean') }))),
  },
  multi_input: {
    taskSupport: 'required',
    run: async (_, { ask }) =>
      say(JSON.stringify(await ask({ who: form('name'), confirmation: form('confirm', 'boolean') }))),
  },
  test_tool_with_task: {
    taskSupport: 'required',
    asksFirst: { user_name: form('name') },
    run: ({ inputResponses }) => sleep(200, say(`Hello, ${inputResponses.user_name.content.name}!`)),
  },
};

class Task {
  id = randomUUID();
  #createdAt = new Date().toISOString();
  #updatedAt = this.#createdAt;
  #cancelling = new AbortController();
  /** @type {{status: string, result?: object, error?: object} | undefined} */
  #ending;
  /** @type {Map<string, {question: object, resolve: (answer: object) => void}>} */
  #open = new Map();

  /** @param {any} params of the call */
  constructor(params) {
    this.params = params;
  }

  /** @param {Tool} tool */
  async run(tool) {
    try {
      const result = await tool.run(this.params, { signal: this.#cancelling.signal, ask: (all) => this.#ask(all) });
      this.#end({ status: 'completed', result: { resultType: 'complete', ...result } });
    } catch (error) {
      if (error instanceof RpcError) this.#end({ status: 'failed', error: error.error });
      else if (!this.#cancelling.signal.aborted) throw error;
    }
  }

  /** @param {Questions} questions */
  async #ask(questions) {
    const answers = Object.entries(questions).map(async ([key, question]) => [
      key,
      await new Promise((resolve) => this.#open.set(key, { question, resolve })),
    ]);
    return Object.fromEntries(await Promise.all(answers));
  }

  /** @param {{status: string, result?: object, error?: object}} ending */
  #end(ending) {
    if (this.#ending) return;
    this.#ending = ending;
    this.#updatedAt = new Date().toISOString();
  }

  /** @param {Record<string, object>} answers */
  answer(answers) {
    for (const [key, answer] of Object.entries(answers)) {
      this.#open.get(key)?.resolve(answer);
      this.#open.delete(key);
    }
  }

  cancel() {
    this.#end({ status: 'cancelled' });
    this.#cancelling.abort();
  }

  get state() {
    const inputRequests = Object.fromEntries([...this.#open].map(([key, { question }]) => [key, question]));
    const progress = this.#open.size > 0 ? { status: 'input_required', inputRequests } : { status: 'working' };
    return {
      taskId: this.id,
      createdAt: this.#createdAt,
      lastUpdatedAt: this.#updatedAt,
      ttlMs: 600_000,
      pollIntervalMs: 100,
      ...(this.#ending ?? progress),
    };
  }
}

/** @param {any} params */
const takesTasks = (params) => TASKS in (params._meta['io.modelcontextprotocol/clientCapabilities'].extensions ?? {});

function tasksRequired() {
  const data = { requiredCapabilities: { extensions: { [TASKS]: {} } } };
  return new RpcError(400, { code: -32021, message: 'this needs the tasks extension', data });
}

/** `tasks` has each task that it has made, by its id. */
export async function startTasksFixture() {
  /** @type {Record<string, Task>} */
  const tasks = {};
  /** @param {any} params */
  const taskOf = (params) => {
    if (!takesTasks(params)) throw tasksRequired();
    return named(tasks, params.taskId);
  };

  /** @param {any} params */
  function call(params) {
    const tool = named(TOOLS, params.name);
    if (tool.taskSupport === 'required' && !takesTasks(params)) throw tasksRequired();
    if (Object.keys(tool.asksFirst ?? {}).some((key) => !params.inputResponses?.[key])) {
      return { resultType: 'input_required', inputRequests: tool.asksFirst };
    }
    if (!tool.taskSupport || !takesTasks(params)) {
      const ask = () => Promise.reject(tasksRequired());
      return tool.run(params, { signal: new AbortController().signal, ask });
    }
    const task = new Task(params);
    tasks[task.id] = task;
    const created = { resultType: 'task', ...task.state };
    task.run(tool);
    return created;
  }

  const server = await serve({
    'server/discover': () => ({
      supportedVersions: ['2026-07-28'],
      capabilities: { tools: {}, extensions: { [TASKS]: {} } },
      ...CACHING,
    }),
    'tools/list': () => ({
      tools: Object.entries(TOOLS).map(([name, { properties }]) => ({
        name,
        description: `The conformance suite's ${name}.`,
        inputSchema: { type: 'object', properties },
      })),
      ...CACHING,
    }),
    'tools/call': call,
    'tasks/get': (params) => taskOf(params).state,
    'tasks/update'(params) {
      taskOf(params).answer(params.inputResponses);
      return {};
    },
    'tasks/cancel'(params) {
      taskOf(params).cancel();
      return {};
    },
  });
  return {
    url: server.url,
    tasks,
    stop() {
      for (const task of Object.values(tasks)) task.cancel();
      return server.stop();
    },
  };
}
