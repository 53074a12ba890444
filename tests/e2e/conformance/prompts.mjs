// The prompts that the conformance scenarios get by name.

import { asking, form, IMAGE, text } from './tools.mjs';

/** @typedef {{arguments?: {name: string, required: boolean}[], get: (params: any) => object}} Prompt */

/** @param {object[]} blocks */
const messages = (...blocks) => ({ messages: blocks.map((content) => ({ role: 'user', content })) });
/** @param {string[]} names */
const required = (...names) => names.map((name) => ({ name, required: true }));

/** @type {Record<string, Prompt>} */
export const PROMPTS = {
  test_simple_prompt: { get: () => messages(text('Say hello.')) },
  test_prompt_with_arguments: {
    arguments: required('arg1', 'arg2'),
    get: ({ arguments: { arg1, arg2 } }) => messages(text(`Compare ${arg1} with ${arg2}.`)),
  },
  test_prompt_with_embedded_resource: {
    arguments: required('resourceUri'),
    get: ({ arguments: { resourceUri: uri } }) =>
      messages({ type: 'resource', resource: { uri, mimeType: 'text/plain', text: 'A note.' } }, text('Shorten it.')),
  },
  test_prompt_with_image: { get: () => messages(IMAGE, text('Describe it.')) },
  test_input_required_result_prompt: {
    get: asking([{ user_context: form('context') }], { finish: (answers) => messages(text(answers)) }).run,
  },
};

/** @param {string} start of an argument's value */
export const complete = (start) => ({ values: ['test', 'tested', 'text'].filter((word) => word.startsWith(start)) });
