// The resources that the conformance scenarios read.

import { IMAGE, RpcError } from './tools.mjs';

export const CONTENTS = [
  { uri: 'test://static-text', mimeType: 'text/plain', text: 'Plain words.' },
  { uri: 'test://static-binary', mimeType: IMAGE.mimeType, blob: IMAGE.data },
  { uri: 'test://watched-resource', mimeType: 'text/plain', text: 'Watched words.' },
];
export const RESOURCES = CONTENTS.map(({ uri, mimeType }) => ({
  uri,
  mimeType,
  name: new URL(uri).host,
  description: `The conformance suite's ${uri}.`,
}));
export const TEMPLATES = [{ uriTemplate: 'test://template/{id}/data', name: 'row', mimeType: 'application/json' }];

/** @param {string} uri */
export function read(uri) {
  const id = /^test:\/\/template\/([^/]+)\/data$/.exec(uri)?.[1];
  if (id) return { uri, mimeType: 'application/json', text: JSON.stringify({ id }) };
  const contents = CONTENTS.find((contents) => contents.uri === uri);
  if (!contents) throw new RpcError(400, { code: -32602, message: 'no such resource', data: { uri } });
  return contents;
}
