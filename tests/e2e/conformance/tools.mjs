// The tools that the conformance scenarios call by name.

import { createHmac, randomBytes } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';

/**
 * @typedef {(method: string, params: object) => void} Notify
 * @typedef {{inputSchema?: object, run: (params: any, notify: Notify) => object | Promise<object>}} Tool
 * @typedef {{method: string, params: object}} Question
 */

export class RpcError extends Error {
  /**
   * @param {number} status
   * @param {{code: number, message: string, data?: object}} error
   */
  constructor(status, error) {
    super(error.message);
    this.status = status;
    this.error = error;
  }
}

/** @param {string} words */
export const text = (words) => ({ type: 'text', text: words });
/** @param {string} words */
export const say = (words) => ({ content: [text(words)] });
/** @type {(name: string, mimeType: string, text: string) => object} */
const resource = (name, mimeType, text) => ({ type: 'resource', resource: { uri: `test://${name}`, mimeType, text } });
export const IMAGE = {
  type: 'image',
  mimeType: 'image/png',
  data: 'iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg==',
};
const AUDIO = {
  type: 'audio',
  mimeType: 'audio/wav',
  data: 'UklGRiYAAABXQVZFZm10IBAAAAABAAEAQB8AAEAfAAABAAgAZGF0YQIAAACAgA==',
};

/** The tools that always give the same result. */
export const RESULTS = {
  test_simple_text: say('Plain words.'),
  test_image_content: { content: [IMAGE] },
  test_audio_content: { content: [AUDIO] },
  test_embedded_resource: { content: [resource('note', 'text/plain', 'A note.')] },
  test_multiple_content_types: { content: [text('Three kinds.'), IMAGE, resource('row', 'application/json', '[1]')] },
  test_error_handling: { ...say('Out of paper.'), isError: true },
};

/** It has each keyword that the scenario looks for, and that schema repair would rewrite. */
export const RICH_SCHEMA = {
  $schema: 'https://json-schema.org/draft/2020-12/schema',
  type: 'object',
  $defs: { address: { $anchor: 'addressDef', type: 'object', properties: { town: { type: 'string' } } } },
  properties: {
    delivery: { enum: ['post', 'pickup'] },
    address: { $ref: '#/$defs/address' },
    shop: { type: 'string' },
  },
  allOf: [{ anyOf: [{ required: ['address'] }, { required: ['shop'] }] }],
  if: { properties: { delivery: { const: 'post' } } },
  then: { required: ['address'] },
  else: { required: ['shop'] },
  additionalProperties: false,
};

/** @type {(message: string, properties: object, required?: string[]) => Question} */
const elicitation = (message, properties, required) => ({
  method: 'elicitation/create',
  params: { message, requestedSchema: { type: 'object', properties, required } },
});
/** @type {(field: string, type?: string) => Question} */
export const form = (field, type = 'string') => elicitation(`Fill in: ${field}`, { [field]: { type } }, [field]);
/** @type {(prompt: string) => Question} */
const sampling = (prompt) => ({
  method: 'sampling/createMessage',
  params: { messages: [{ role: 'user', content: text(prompt) }], maxTokens: 20 },
});
const SAMPLE = sampling('Name a city.');
const ROOTS = { method: 'roots/list', params: {} };

const STRING = { type: 'string' };
const DEFAULTS = {
  name: { type: 'string', default: 'John Doe' },
  age: { type: 'integer', default: 30 },
  score: { type: 'number', default: 95.5 },
  status: { type: 'string', enum: ['active', 'inactive', 'pending'], default: 'active' },
  verified: { type: 'boolean', default: true },
};
const UNTITLED = { type: 'string', enum: ['option1', 'option2'] };
const TITLED = [1, 2].map((number) => ({ const: `value${number}`, title: `Value ${number}` }));
const ENUMS = {
  untitledSingle: UNTITLED,
  titledSingle: { type: 'string', oneOf: TITLED },
  legacyEnum: { type: 'string', enum: ['opt1', 'opt2'], enumNames: ['One', 'Two'] },
  untitledMulti: { type: 'array', items: UNTITLED },
  titledMulti: { type: 'array', items: { anyOf: TITLED } },
};

/** @param {Question} question */
const capabilityFor = ({ method }) => method.split('/')[0];
/** @type {(params: any, question: Question) => boolean} */
const canAnswer = (params, question) =>
  capabilityFor(question) in params._meta['io.modelcontextprotocol/clientCapabilities'];

const KEY = randomBytes(16);
/** @param {number} round */
const seal = (round) => `${round}.${createHmac('sha256', KEY).update(`${round}`).digest('hex')}`;

/**
 * A tool that asks each round's questions until they are answered, and then repeats the last answers.
 * @param {Record<string, Question>[]} rounds
 * @param {object} [options]
 * @param {boolean} [options.sealed] whether it keeps its round in a signed `requestState`
 * @param {(answers: string) => object} [options.finish] makes the result
 * @returns {{run: (params: any) => object}}
 */
export const asking = (rounds, { sealed = false, finish = say } = {}) => ({
  run(params) {
    const { inputResponses, requestState = seal(0) } = params;
    let round = rounds.findIndex((_, index) => seal(index) === requestState);
    if (round < 0) throw new RpcError(400, { code: -32602, message: 'requestState is not ours' });
    if (Object.keys(rounds[round]).every((key) => inputResponses?.[key] instanceof Object)) round++;
    if (round === rounds.length) return finish(`${sealed ? 'state-ok ' : ''}${JSON.stringify(inputResponses)}`);

    const missing = Object.values(rounds[round]).filter((question) => !canAnswer(params, question));
    if (missing.length > 0) {
      const requiredCapabilities = Object.fromEntries(missing.map((question) => [capabilityFor(question), {}]));
      throw new RpcError(400, { code: -32021, message: 'a capability is missing', data: { requiredCapabilities } });
    }
    return { resultType: 'input_required', inputRequests: rounds[round], ...(sealed && { requestState: seal(round) }) };
  },
});
const confirming = asking([{ confirm: form('ok', 'boolean') }], { sealed: true });

/** @type {Record<string, Tool>} */
export const TOOLS = {
  ...Object.fromEntries(Object.entries(RESULTS).map(([name, result]) => [name, { run: () => result }])),
  json_schema_2020_12_tool: { inputSchema: RICH_SCHEMA, run: () => say('Sent.') },
  test_header: {
    inputSchema: { type: 'object', properties: { region: { type: 'string', 'x-mcp-header': 'Region' } } },
    run: (params) => say(`via ${params.arguments?.region}`),
  },
  test_tool_with_progress: {
    async run({ _meta: { progressToken } }, notify) {
      for (const progress of [0, 50, 100]) {
        if (progressToken !== undefined) notify('notifications/progress', { progressToken, progress, total: 100 });
        await sleep(50);
      }
      return say('Finished.');
    },
  },
  // It logs unasked, so that it is the gateway that must hold the message back.
  test_logging_tool: {
    run(_, notify) {
      notify('notifications/message', { level: 'info', data: 'Working.' });
      return say('Logged.');
    },
  },
  test_tool_with_logging: {
    async run({ _meta }, notify) {
      for (const data of ['Started.', 'Working.', 'Done.']) {
        if (_meta['io.modelcontextprotocol/logLevel']) notify('notifications/message', { level: 'info', data });
        await sleep(50);
      }
      return say('Logged.');
    },
  },
  test_sampling: {
    inputSchema: { type: 'object', properties: { prompt: STRING }, required: ['prompt'] },
    run: (params) => asking([{ reply: sampling(params.arguments.prompt) }]).run(params),
  },
  test_elicitation: {
    inputSchema: { type: 'object', properties: { message: STRING }, required: ['message'] },
    run: (params) =>
      asking([{ user: elicitation(params.arguments.message, { username: STRING, email: STRING }) }]).run(params),
  },
  test_elicitation_sep1034_defaults: asking([{ profile: elicitation('Check these.', DEFAULTS) }]),
  test_elicitation_sep1330_enums: asking([{ choices: elicitation('Choose.', ENUMS) }]),
  test_missing_capability: asking([{ city: SAMPLE }]),
  test_streaming_elicitation: asking([{ user_name: form('name') }]),
  test_input_required_result_elicitation: asking([{ user_name: form('name') }]),
  test_input_required_result_sampling: asking([{ capital_question: SAMPLE }]),
  test_input_required_result_list_roots: asking([{ client_roots: ROOTS }]),
  test_input_required_result_request_state: confirming,
  test_input_required_result_tampered_state: confirming,
  test_input_required_result_multiple_inputs: asking(
    [{ user_name: form('name'), greeting: SAMPLE, client_roots: ROOTS }],
    { sealed: true },
  ),
  test_input_required_result_multi_round: asking([{ step1: form('name') }, { step2: form('color') }], { sealed: true }),
  test_input_required_result_capabilities: {
    run(params) {
      const questions = Object.entries({ user_name: form('name'), city: SAMPLE, client_roots: ROOTS });
      const possible = questions.filter(([, question]) => canAnswer(params, question));
      return asking([Object.fromEntries(possible)]).run(params);
    },
  },
};
