// Runs in QuickJS before a skill: gives it a console, and the function with which it calls the agent's tools.

const { parse, stringify } = JSON;

/**
 * Writes a BigInt as a string of its digits, which is also how a skill receives large integers.
 * @param {unknown} value
 * @returns {string}
 */
const toJson = (value) => stringify(value, (_, inner) => (typeof inner === 'bigint' ? String(inner) : inner)) ?? 'null';

/**
 * @param {unknown} value
 * @returns {string}
 */
function show(value) {
  if (typeof value !== 'object' || value instanceof Error) return String(value);
  try {
    return toJson(value instanceof Map || value instanceof Set ? [...value] : value);
  } catch {
    return '[an object that refers to itself]';
  }
}

/**
 * @param {(line: string) => void} log
 * @param {(name: string, args: string, wantsBlocks: boolean) => string} callTool returns `{"value": ...}` or `{"error": ...}`
 * @returns {(skill: unknown, input?: string) => Promise<string>} runs a skill, or only checks it if there is no input
 */
export default function prepare(log, callTool) {
  /** @type {(prefix: string) => (...values: unknown[]) => void} */
  const printer =
    (prefix) =>
    (...values) =>
      log((prefix + values.map(show).join(' ')).toWellFormed());
  const [plain, warn, error] = ['', 'warn: ', 'error: '].map(printer);
  Object.assign(globalThis, { console: { log: plain, info: plain, debug: plain, warn, error } });

  /** @type {(wantsBlocks: boolean) => (name: string, args?: unknown) => Promise<unknown>} */
  const caller =
    (wantsBlocks) =>
    async (name, args = {}) => {
      const reply = parse(callTool(String(name), toJson(args), wantsBlocks));
      if (!reply.error) return reply.value;
      const { message, ...details } = reply.error;
      throw Object.assign(new Error(`${name}: ${details.code}: ${message}`), details);
    };
  const tools = { call: caller(false), callAll: caller(true) };

  return async (skill, input) => {
    if (typeof skill !== 'function') throw new TypeError('the default export must be a function of `input`');
    return input === undefined ? 'null' : toJson(await skill(parse(input), tools));
  };
}
