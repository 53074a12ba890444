// Turns the admin API's responses into what a person reads.

import { ApiError } from './api.js';
import { copyable, make, note, pluralize } from './dom.js';
import { withoutResource } from './mistakes.js';

const MAX_NAMED = 20;

/** @type {(names: string[]) => string} */
const listed = (names) => names.slice(0, MAX_NAMED).join(', ') + (names.length > MAX_NAMED ? ` and ${names.length - MAX_NAMED} more` : '');

/** @type {(path: string) => string} */
const agentAt = (path) => path.replace(/^workspaces\.([^.]+)\.agents\.(.+)$/, '$2 (in $1)');

/**
 * Parses JSON so that `JSON.stringify` writes each number back with its own digits, where the browser can.
 * @type {(text: string) => any}
 */
function parseExactly(text) {
  const { rawJSON } = /** @type {any} */ (JSON);
  /** @type {(key: string, value: unknown, context?: {source: string}) => unknown} */
  const keepDigits = (key, value, context) => (typeof value === 'number' && rawJSON ? rawJSON(context?.source) : value);
  return JSON.parse(text, keepDigits);
}

/** @type {(label: string, value: unknown) => HTMLElement} */
const jsonBox = (label, value) => copyable(label, JSON.stringify(value, null, 2));

/**
 * Sentences about the tools that a write removes, from its response or that of its dry run.
 * @type {(response: any) => string[]}
 */
export function toolLossesIn(response) {
  const sentences = [];
  for (const { tools } of response.changes ?? []) {
    const removed = (tools?.removed ?? []).filter((/** @type {string} */ name) => !tools.renamed?.[name]);
    if (removed.length) sentences.push(`This removes ${pluralize(removed.length, 'tool')}: ${listed(removed)}.`);
    for (const { agent, tools: lost } of tools?.lost_by ?? []) sentences.push(`The agent ${agentAt(agent)} loses ${listed(lost)}.`);
  }
  return sentences;
}

/** @type {(response: any) => string[]} */
export function lossesIn(response) {
  const voidsGrant = response.changes?.some((/** @type {any} */ change) => change.voids_grant);
  return [...toolLossesIn(response), ...(voidsGrant ? ["This voids its OAuth grant, or its users' accounts. Its calls fail until someone connects it again."] : [])];
}

/**
 * What depends on a resource, from a dry run of its deletion.
 * @type {(response: any) => string[]}
 */
export function dependentsIn({ tools, agents, data }) {
  const users = tools?.lost_by.map((/** @type {any} */ { agent }) => agentAt(agent));
  const counts = Object.entries(data ?? {}).filter(([, count]) => count > 0);
  return [
    ...(users ? [users.length ? `These agents use its tools: ${listed(users)}.` : 'No agent uses its tools.'] : []),
    ...(agents ? [agents.length ? `These agents lose it: ${listed(agents)}.` : 'No agent has it.'] : []),
    ...(counts.length ? [`It holds ${counts.map(([name, count]) => `${name.replace('_', ' ')}: ${count.toLocaleString('en')}`).join(', ')}.`] : []),
  ];
}

/** @type {(response: any) => string[]} */
export const warningsIn = (response) => (response.warnings ?? []).map(withoutResource);

/**
 * What a write has done besides what was asked.
 * @type {(response: any) => string}
 */
export function effectsIn(response) {
  if ('unchanged' in response) return `Added ${pluralize(response.added, 'lead')}, and updated ${response.updated}.`;
  const tools = response.changes?.find((/** @type {any} */ change) => change.tools)?.tools;
  const { added = [], changed = [], removed = [], renamed = {} } = tools ?? {};
  const renames = Object.keys(renamed).length;
  const counts = { added: added.length - renames, changed: changed.length, renamed: renames, removed: removed.length - renames };
  const parts = Object.entries(counts).filter(([, count]) => count > 0);
  return parts.length ? `Tools: ${parts.map(([what, count]) => `${count.toLocaleString('en')} ${what}`).join(', ')}.` : '';
}

/** @type {(base64: string, type?: string) => Blob} */
const blobOf = (base64, type) => new Blob([Uint8Array.from(atob(base64), (character) => character.charCodeAt(0))], { type });

/**
 * The link's type is always plain bytes, so that no browser opens what an upstream sent as a page of ours.
 * @type {(base64: string, what: string) => HTMLElement}
 */
function download(base64, what) {
  const blob = blobOf(base64, 'application/octet-stream');
  const link = make('a', { className: 'button', href: URL.createObjectURL(blob), download: 'result' }, 'Download');
  return make('p', { className: 'actions' }, link, `${what}, ${pluralize(blob.size, 'byte')}`);
}

/**
 * An image is drawn, because the page's policy lets it load none but its own.
 * @type {(block: any) => Promise<Node[]>}
 */
async function imageOf({ data, mimeType }) {
  const bitmap = await createImageBitmap(blobOf(data, mimeType)).catch(() => undefined);
  if (!bitmap) return [download(data, mimeType)];
  const canvas = make('canvas', { width: bitmap.width, height: bitmap.height, role: 'img', ariaLabel: 'The image in the result' });
  canvas.getContext('2d')?.drawImage(bitmap, 0, 0);
  return [canvas, download(data, mimeType)];
}

/** @type {(block: any) => Promise<Node[]>} */
async function blockOf(block) {
  const { type, text, resource } = block;
  if (type === 'text') return [copyable('Result', text)];
  if (type === 'image') return imageOf(block);
  if (type === 'audio') return [download(block.data, block.mimeType)];
  if (type === 'resource_link') return [copyable(`Link: ${block.name ?? ''}`, block.uri)];
  if (typeof resource?.text === 'string') return [copyable(`Resource: ${resource.uri}`, resource.text)];
  if (typeof resource?.blob === 'string') return [download(resource.blob, `${resource.uri}, ${resource.mimeType ?? 'no type'}`)];
  return [jsonBox('Result', block)];
}

/** @type {(result: any) => any} Undefined if the failure is a remote server's own. */
function errorIn(result) {
  try {
    return JSON.parse(result.content[0].text).error;
  } catch {
    return undefined;
  }
}

/**
 * The message has a sentence for each argument, which starts with its path.
 * @type {(message: string) => import('./api.js').Problem[]}
 */
function argumentProblems(message) {
  return message.split(/; (?=`)/).map((sentence) => {
    const [, path = '', rest = sentence] = /^`([^`]+)`:? (.*)$/s.exec(sentence) ?? [];
    return { path: `arguments.${path}`, message: rest.startsWith('is ') ? `This ${rest}` : rest };
  });
}

/** @type {(error: any) => HTMLElement} */
function failureNote(error) {
  if (error?.code !== 'APPROVAL_REQUIRED') return note(`The call failed. ${error?.message ?? ''}`.trim(), 'bad');
  const inbox = new URLSearchParams({ workspace: new URLSearchParams(location.search).get('workspace') ?? '', open: error.approval_id });
  const held = note('The call waits for approval. Once it is approved, call it again. ', 'warn');
  held.append(make('a', { href: `/dashboard/inbox?${inbox}` }, 'Open it in the Inbox'));
  return held;
}

/** @type {(result: any) => Promise<Node[]>} */
async function toolResult(result) {
  const { content = [], structuredContent, isError, inputRequests } = result;
  const blocks = content.map((/** @type {any} */ block) => blockOf(block).catch(() => [jsonBox('Result', block)]));
  const parts = (await Promise.all(blocks)).flat();
  if (structuredContent !== undefined) parts.push(jsonBox('Structured result', structuredContent));
  if (inputRequests) return [note('The server asks for more input, which only an MCP client can give.', 'warn'), jsonBox('It asks', inputRequests)];
  const error = isError && errorIn(result);
  if (error?.code === 'INVALID_ARGUMENTS') throw new ApiError(error.message, 400, argumentProblems(error.message));
  if (isError) return [failureNote(error), ...parts];
  return [note(parts.length ? 'The call succeeded.' : 'The call succeeded, with an empty result.', 'good'), ...parts];
}

/** @type {(report: any) => Node[]} */
function toolPreview(report) {
  const { added = [], changed = [], removed = [] } = report.changes[0]?.tools ?? {};
  const lines = Object.entries({ '+': added, '~': changed, '-': removed }).flatMap(([sign, names]) => names.map((/** @type {string} */ name) => `${sign} ${name}`));
  return [
    note(`Saving would add ${pluralize(added.length, 'tool')}, change ${changed.length} and remove ${removed.length}.`, 'good'),
    ...[...lossesIn(report), ...warningsIn(report)].map((text) => note(text, 'warn')),
    make('pre', { tabIndex: 0, hidden: !lines.length }, lines.join('\n')),
  ];
}

/** @type {Record<string, [string, 'good' | 'warn' | 'bad']>} */
const VERDICTS = { allow: ['is allowed', 'good'], ask: ['waits for a person', 'warn'], deny: ['is denied', 'bad'] };

/** @type {(decision: any, sent: unknown) => Node[]} */
function ruleDecision({ verdict, decided_by, reason, past_limit, amount, remaining }, sent) {
  const [outcome, tone] = VERDICTS[verdict];
  const cause = past_limit ? `it does not fit the limit of ${decided_by}` : decided_by ? `decided by ${decided_by}` : 'no rule matches';
  const sentences = [`This call ${outcome}: ${cause}.`, amount !== null && `It counts ${amount}, and ${remaining} is left.`, reason && `Reason: ${reason}`];
  return [note(sentences.filter(Boolean).join(' '), tone), jsonBox('The rules see', sent)];
}

/** @type {(url: string) => HTMLElement} */
function connectLink(url) {
  const link = make('a', { className: 'button primary', href: url, target: '_blank', rel: 'noreferrer' }, 'Sign in at the vendor');
  // It works once.
  link.addEventListener('click', () => setTimeout(() => link.remove()));
  return link;
}

/** @type {(server: any) => HTMLElement[]} */
function importedServer({ name, slug, status, error, tools, warnings }) {
  if (status === 'skipped') return [note(`${name} was skipped: ${error}`, 'bad')];
  const outcome = status === 'ok' ? note(`${name} was added as ${slug}, with ${pluralize(tools, 'tool')}.`, 'good') : note(`${name} was added as ${slug}, but does not work yet: ${error}`, 'warn');
  return [outcome, ...warnings.map((/** @type {string} */ text) => note(`${name}: ${text}`, 'warn'))];
}

/** @type {(imported: any) => Node[]} */
const importResult = ({ servers, client_config }) => [
  ...servers.flatMap(importedServer),
  ...(client_config ? [jsonBox('In your client, replace the added servers with this. A key in it is shown only once', client_config)] : []),
];

/**
 * What to show in the form, for a response that has changed nothing on this page.
 * @type {(request: string, text: string) => Promise<Node[] | undefined>}
 */
export async function resultInPlace(request, text) {
  if (/^POST .*\/call$/.test(request)) return toolResult(parseExactly(text));
  const response = JSON.parse(text);
  if (response.verdict) return ruleDecision(response, parseExactly(text).arguments);
  if (response.connect_url) return [connectLink(response.connect_url)];
  if ('client_config' in response) return importResult(response);
  if (response.dry_run) return toolPreview(response);
  if (!response.definition) return undefined;
  return [
    note(`This is a preview, and nothing is saved. The tool takes about ${pluralize(response.tokens, 'token')}.`, 'good'),
    ...(response.result === null ? [] : [copyable('The model would get', response.result)]),
    jsonBox('The model would see', parseExactly(text).definition),
  ];
}
