// Runs in QuickJS before a skill: gives it a console, a clock and random numbers that can be replayed, and the function with which it calls the agent's tools.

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

/** @param {() => number} now */
function replaceClocks(now) {
  const RealDate = Date;
  const replayed = new Proxy(RealDate, {
    construct: (_, parts, subclass) => Reflect.construct(RealDate, parts.length > 0 ? parts : [now()], subclass),
    apply: () => new RealDate(now()).toString(),
  });
  RealDate.now = now;
  RealDate.prototype.constructor = replayed;
  const timeOrigin = now();
  Object.assign(globalThis, { Date: replayed, performance: { timeOrigin, now: () => now() - timeOrigin } });
}

/**
 * The generator is SFC32.
 * @param {number[]} seed
 */
function replaceRandom([a, b, c, counter]) {
  const next = () => {
    const output = (a + b + counter++) | 0;
    a = b ^ (b >>> 9);
    b = (c + (c << 3)) | 0;
    c = (((c << 21) | (c >>> 11)) + output) | 0;
    return output >>> 0;
  };
  for (let round = 0; round < 12; round++) next();
  Math.random = () => ((next() >>> 11) * 2 ** 32 + next()) / 2 ** 53;
}

/**
 * @param {(line: string) => void} log
 * @param {(name: string, args: string, wantsBlocks: boolean) => string} callTool returns `{"value": ...}` or `{"error": ...}`
 * @param {() => number} now
 * @param {number[]} seed
 * @returns {(skill: unknown, input?: string) => Promise<string>} runs a skill, or only checks it if there is no input
 */
export default function prepare(log, callTool, now, seed) {
  replaceClocks(now);
  replaceRandom(seed);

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
