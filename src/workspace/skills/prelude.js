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

/** @typedef {(name: string, args: string, wantsBlocks: boolean) => void} SendCall */
/** @typedef {{name: string, args: string, wantsBlocks: boolean, settle: (reply: any) => void}} Call */

/**
 * Sends calls in the order in which they were made, with no more than `limit` of them open.
 * @param {SendCall} sendCall
 * @param {number} limit
 */
function callQueue(sendCall, limit) {
  /** @type {Map<number, Call>} Those that have not ended, by number. */
  const calls = new Map();
  let [made, sent, ended] = [0, 0, 0];
  const sendWaiting = () => {
    while (sent < made && sent - ended < limit) {
      const { name, args, wantsBlocks } = /** @type {Call} */ (calls.get(sent++));
      sendCall(name, args, wantsBlocks);
    }
  };
  return {
    /** @type {(name: string, args: string, wantsBlocks: boolean) => Promise<any>} */
    add: (name, args, wantsBlocks) =>
      new Promise((settle) => {
        calls.set(made++, { name, args, wantsBlocks, settle });
        sendWaiting();
      }),
    /** @param {string} line a call's number, a space, and `{"value": ...}` or `{"error": ...}` */
    deliver(line) {
      const space = line.indexOf(' ');
      const number = Number(line.slice(0, space));
      calls.get(number)?.settle(parse(line.slice(space)));
      calls.delete(number);
      ended++;
      sendWaiting();
    },
  };
}

/**
 * `run` runs a skill, or only checks it if there is no input.
 * @param {(line: string) => void} log
 * @param {SendCall} sendCall
 * @param {() => number} now
 * @param {number[]} seed
 * @param {number} maxParallelCalls
 * @returns {{run: (skill: unknown, input?: string) => Promise<string>, deliver: (line: string) => void}}
 */
export default function prepare(log, sendCall, now, seed, maxParallelCalls) {
  replaceClocks(now);
  replaceRandom(seed);

  /** @type {(prefix: string) => (...values: unknown[]) => void} */
  const printer =
    (prefix) =>
    (...values) =>
      log((prefix + values.map(show).join(' ')).toWellFormed());
  const [plain, warn, error] = ['', 'warn: ', 'error: '].map(printer);
  Object.assign(globalThis, { console: { log: plain, info: plain, debug: plain, warn, error } });

  const queue = callQueue(sendCall, maxParallelCalls);
  /** @type {(wantsBlocks: boolean) => (name: string, args?: unknown) => Promise<unknown>} */
  const caller =
    (wantsBlocks) =>
    async (name, args = {}) => {
      // Made before the wait, so that its stack has the line of the call.
      const failure = new Error();
      const reply = await queue.add(String(name), toJson(args), wantsBlocks);
      if (!reply.error) return reply.value;
      const { message, ...details } = reply.error;
      throw Object.assign(failure, details, { message: `${name}: ${details.code}: ${message}` });
    };
  const tools = { call: caller(false), callAll: caller(true) };

  /** @type {(skill: unknown, input?: string) => Promise<string>} */
  const run = async (skill, input) => {
    if (typeof skill !== 'function') throw new TypeError('the default export must be a function of `input`');
    if (input === undefined) return 'null';
    Object.assign(globalThis, { tools });
    return toJson(await skill(parse(input), tools));
  };
  return { run, deliver: queue.deliver };
}
