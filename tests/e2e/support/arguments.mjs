// Makes a tool's arguments from its input schema alone, as a model has to.

import { createHash } from 'node:crypto';

import { Ajv2020 } from 'ajv/dist/2020.js';
import RandExp from 'randexp';

const ATTEMPTS = 40;
/** Deeper than this only what is required is given, which keeps a request small. */
const OPTIONAL_DEPTH = 5;
/** Plain text has characters that need escaping in a path, a query and a form. */
const WORDS = ['alpha', 'two words', 'a&b=c', 'x+y', 'what?', 'café'];
/** @type {Record<string, string>} */
const FORMATS = {
  byte: 'aGVsbG8=',
  date: '2024-02-29',
  'date-time': '2024-02-29T12:30:00Z',
  dateTime: '2024-02-29T12:30:00Z',
  duration: 'P1D',
  email: 'ada@mock.invalid',
  hostname: 'mock.invalid',
  ipv4: '127.0.0.1',
  ipv6: '::1',
  time: '12:30:00Z',
  uri: 'https://mock.invalid/a',
  'uri-reference': '/a',
  url: 'https://mock.invalid/a',
  uuid: '3f2b8c1e-5d4a-4b6c-9e7f-0a1b2c3d4e5f',
};

/**
 * Arguments that pass `schema`, or `undefined` if none were found. The same seed gives the same arguments.
 * @param {any} schema
 * @param {{seed: string, optional: boolean}} options `optional` fills in what is not required as well
 * @returns {Record<string, unknown> | undefined}
 */
export function generateArguments(schema, { seed, optional }) {
  const ajv = new Ajv2020({ strict: false, validateFormats: false, validateSchema: false, unicodeRegExp: false });
  const isValid = ajv.compile(schema);
  for (let attempt = 0; attempt < ATTEMPTS; attempt++) {
    // Optional fields can exclude each other, so later attempts give fewer of them.
    const value = new Generator(`${seed} ${attempt}`, optional ? 1 - attempt / ATTEMPTS : 0).value(schema, 0);
    if (isValid(value)) return /** @type {Record<string, unknown>} */ (value);
  }
  return undefined;
}

/**
 * One schema that asks for what both ask for. It may ask for too little, which validation then catches.
 * @param {any} a
 * @param {any} b
 */
function merge(a, b) {
  const merged = { ...a, ...b, required: [...(a.required ?? []), ...(b.required ?? [])] };
  if (a.properties && b.properties) {
    merged.properties = { ...a.properties };
    for (const [name, schema] of Object.entries(b.properties)) {
      merged.properties[name] = merge(a.properties[name] ?? {}, schema);
    }
  }
  if (a.enum && b.enum) merged.enum = a.enum.filter((/** @type {unknown} */ value) => b.enum.includes(value));
  return merged;
}

class Generator {
  /**
   * @param {string} seed
   * @param {number} share of the optional properties to give
   */
  constructor(seed, share) {
    this.state = Buffer.from(seed);
    this.share = share;
  }

  /** @type {(low: number, high: number) => number} */
  between = (low, high) => {
    this.state = createHash('sha256').update(this.state).digest();
    return low + (this.state.readUInt32BE() % (high - low + 1));
  };

  /** @type {<T>(choices: T[]) => T} */
  pick = (choices) => choices[this.between(0, choices.length - 1)];

  /** @type {(schema: any, depth: number) => unknown} */
  value = (schema, depth) => {
    for (const keyword of ['allOf', 'oneOf', 'anyOf']) {
      const { [keyword]: branches, ...rest } = schema;
      if (branches)
        return this.value((keyword === 'allOf' ? branches : [this.pick(branches)]).reduce(merge, rest), depth);
    }
    if ('const' in schema) return schema.const;
    if (schema.enum) return this.pick(schema.enum);
    switch (this.pick([schema.type ?? (schema.properties ? 'object' : schema.items ? 'array' : 'string')].flat())) {
      case 'null':
        return null;
      case 'boolean':
        return this.pick([true, false]);
      case 'integer':
        return this.number(schema, 1);
      case 'number':
        return this.number(schema, 0.25);
      case 'array':
        return this.array(schema, depth);
      case 'object':
        return this.object(schema, depth);
      default:
        return this.string(schema);
    }
  };

  /** @type {(schema: any, unit: number) => number} */
  number = (schema, unit) => {
    const step = schema.multipleOf ?? unit;
    const low = Math.ceil((schema.minimum ?? (schema.exclusiveMinimum ?? -Infinity) + step) / step);
    const high = Math.floor((schema.maximum ?? (schema.exclusiveMaximum ?? Infinity) - step) / step);
    return Math.min(high, Math.max(low, this.between(1, 99))) * step;
  };

  /** @type {(schema: any) => string} */
  string = (schema) => {
    if (schema.contentEncoding === 'base64')
      return Buffer.from([0, 255, this.between(0, 255), 13, 10]).toString('base64');
    if (Object.hasOwn(FORMATS, schema.format)) return FORMATS[schema.format];
    if (schema.pattern) return Object.assign(new RandExp(schema.pattern), { max: 6, randInt: this.between }).gen();
    return this.pick(WORDS)
      .padEnd(schema.minLength ?? 0, 'x')
      .slice(0, schema.maxLength);
  };

  /** @type {(schema: any, depth: number) => unknown[]} */
  array = (schema, depth) => {
    const least = schema.minItems ?? 0;
    // Where a cycle is cut, the schema no longer says what an item holds, so the recursion ends there.
    const { type, properties, additionalProperties } = schema.items ?? {};
    if (least === 0 && type === 'object' && !properties && !additionalProperties) return [];
    const length = Math.min(schema.maxItems ?? Infinity, Math.max(least, this.share > 0 && depth < 3 ? 2 : 1));
    const itemAt = (/** @type {number} */ index) => schema.prefixItems?.[index] ?? schema.items ?? {};
    const items = Array.from({ length }, (_, index) => this.value(itemAt(index), depth + 1));
    return schema.uniqueItems ? [...new Map(items.map((item) => [JSON.stringify(item), item])).values()] : items;
  };

  /** @type {(schema: any, depth: number) => object} */
  object = (schema, depth) => {
    const { properties = {}, required = [], minProperties = 0, maxProperties = Infinity } = schema;
    const others = typeof schema.additionalProperties === 'object' ? schema.additionalProperties : undefined;
    const names = new Set(required);
    for (const name of [...Object.keys(properties), ...(others ? ['extra'] : [])]) {
      const isWanted = depth < OPTIONAL_DEPTH && this.between(0, 99) < this.share * 100;
      if (names.size < minProperties || (isWanted && names.size < maxProperties)) names.add(name);
    }
    return Object.fromEntries(
      [...names].map((name) => [name, this.value(properties[name] ?? others ?? {}, depth + 1)]),
    );
  };
}
