// Reads an OpenAPI document without the gateway's help.

import { readFile } from 'node:fs/promises';

import { parse } from 'yaml';

const METHODS = ['get', 'put', 'post', 'delete', 'options', 'head', 'patch', 'trace'];

/**
 * @param {string} path
 * @returns {Promise<{text: string, spec: any}>}
 */
export async function readSpec(path) {
  const text = await readFile(path, 'utf8');
  const isJson = path.toLowerCase().endsWith('.json');
  return { text, spec: isJson ? JSON.parse(text.trimStart()) : parse(text, { maxAliasCount: 10_000, merge: true }) };
}

/**
 * @param {any} spec
 * @returns {any[]}
 */
export function operationsOf(spec) {
  const items = Object.entries(spec.paths ?? {}).filter(([path]) => path.startsWith('/'));
  return items.flatMap(([, item]) => METHODS.flatMap((method) => item[method] ?? []));
}

/**
 * A connection's settings that satisfy the spec's security schemes with a made-up secret. A connection has one
 * `auth`, so keys that go in other headers are fixed headers.
 * @param {any} spec
 */
export function credentialsFor(spec) {
  const secret = 'made-up-secret';
  /** @type {any[]} */
  const schemes = Object.values(spec.components?.securitySchemes ?? spec.securityDefinitions ?? {});
  const has = (/** @type {string[]} */ ...kinds) =>
    schemes.some((s) => kinds.includes((s.scheme ?? s.type).toLowerCase()));
  const keys = schemes.filter((scheme) => scheme.type === 'apiKey');
  const inHeaders = keys.filter((key) => key.in === 'header' && key.name.toLowerCase() !== 'authorization');
  const headers = Object.fromEntries(inHeaders.map((key) => [key.name, { secret }]));
  if (has('bearer', 'oauth2', 'openidconnect')) return { auth: { type: 'bearer', secret }, headers };
  if (has('basic')) return { auth: { type: 'basic', username: 'user', secret }, headers };
  if (keys.length === 0) return {};
  delete headers[keys[0].name];
  return { auth: { type: 'api_key', in: keys[0].in, name: keys[0].name, secret }, headers };
}

/**
 * The spec for a validating mock, with its requests as they are. Each operation answers an empty 200, so that any
 * other status is a rejection and carries the mock's reasons. Callbacks go, since the mock would call them, and so
 * do the schemas that no request uses, which take it minutes to load.
 * @param {any} spec
 */
export function requestsOnly(spec) {
  const copy = JSON.parse(JSON.stringify(spec));
  for (const operation of operationsOf(copy)) {
    operation.responses = { 200: { description: 'Accepted' } };
    delete operation.callbacks;
  }
  for (const section of ['responses', 'webhooks', 'x-webhooks']) delete copy[section];
  for (const section of ['responses', 'callbacks']) delete copy.components?.[section];

  const schemas = copy.definitions ?? copy.components?.schemas ?? {};
  const unused = new Set(Object.keys(schemas));
  /** @param {any} node */
  const visit = (node) => {
    if (node === null || typeof node !== 'object' || node === schemas) return;
    if (typeof node.$ref === 'string') {
      if (!node.$ref.startsWith('#')) throw new Error(`the mock would fetch ${node.$ref}: bundle the spec first`);
      const pointer = /^#\/(?:definitions|components\/schemas)\/([^/]+)/.exec(decodeURIComponent(node.$ref));
      const name = pointer?.[1].replaceAll('~1', '/').replaceAll('~0', '~');
      if (name && unused.delete(name)) visit(schemas[name]);
    }
    Object.values(node).forEach(visit);
  };
  visit(copy);
  for (const name of unused) delete schemas[name];
  return copy;
}
