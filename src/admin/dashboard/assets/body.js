// Reads a form as the JSON body of its request.

import { all, closest } from './dom.js';

/** @typedef {import('./dom.js').Control} Control */
/** @typedef {(string | number)[]} Path */

/** What a person has typed in one control cannot be sent. */
export class Mistake extends Error {
  /**
   * @param {Control} control
   * @param {string} message
   */
  constructor(control, message) {
    super(message);
    this.control = control;
  }
}

/** JSON as a person typed it. It is sent unparsed, so that its numbers keep their digits. */
class RawJson {
  /** @param {string} text */
  constructor(text) {
    this.text = text;
  }
}

/** @type {(value: any) => string} */
function write(value) {
  if (value instanceof RawJson) return value.text;
  // A row that was left empty leaves a hole.
  if (Array.isArray(value)) return `[${Object.values(value).map(write)}]`;
  if (value === null || typeof value !== 'object') return JSON.stringify(value);
  return `{${Object.entries(value).map(([key, member]) => `${JSON.stringify(key)}:${write(member)}`)}}`;
}

/** @type {(text: string, index: number) => number} */
const lineAt = (text, index) => text.slice(0, index).split('\n').length;

/**
 * `JSON.parse` lets the last of two equal keys win, without a word.
 * @param {string} text valid JSON
 * @returns {string | undefined} a message
 */
function findRepeatedKey(text) {
  /** @type {Set<string>[]} */
  const open = [];
  for (const match of text.matchAll(/("(?:[^"\\]|\\.)*")(\s*:)?|[{}]/g)) {
    if (match[0] === '{') open.push(new Set());
    if (match[0] === '}') open.pop();
    if (!match[2]) continue;
    const key = JSON.parse(match[1]);
    if (open.at(-1)?.has(key)) return `Line ${lineAt(text, match.index)}: the key ${match[1]} is repeated.`;
    open.at(-1)?.add(key);
  }
}

/** @type {(control: Control) => RawJson} */
function readJson(control) {
  try {
    JSON.parse(control.value);
  } catch (error) {
    throw new Mistake(control, `This is not JSON. ${/** @type {Error} */ (error).message}`);
  }
  const repeated = findRepeatedKey(control.value);
  if (repeated) throw new Mistake(control, repeated);
  return new RawJson(control.value);
}

/** @type {(control: Control) => RawJson | string} */
function readJsonOrText(control) {
  const text = control.value.trim();
  const isJson = /^([[{"]|(true|false|null|-?(0|[1-9]\d*)(\.\d+)?(e[+-]?\d+)?)$)/.test(text);
  return isJson ? readJson(control) : text;
}

/** @type {(control: HTMLInputElement, separator: RegExp) => string[]} */
function readList(control, separator) {
  if (control.dataset.stored && control.value === control.defaultValue) return JSON.parse(control.dataset.stored);
  return control.value.split(separator).filter(Boolean);
}

/** @type {(element: Element) => boolean} */
export const isShown = (element) => !element.closest('[data-when][hidden]');

/**
 * @param {HTMLInputElement} control
 * @returns {Promise<unknown>} undefined if it is empty
 */
async function valueOf(control) {
  const { type, value, dataset } = control;
  if (!isShown(control)) return undefined;
  if (dataset.type === 'member') return control.checked ? [value] : undefined;
  if (type === 'checkbox') return control.checked || (dataset.send === 'if-given' ? undefined : false);
  if (dataset.type === 'object') return Object.create(null);
  if (dataset.type === 'text-or-empty') return value.trim();
  if (!value.trim()) return undefined;
  if (control.files) return control.files[0].text();
  if (dataset.type === 'json') return readJson(control);
  if (dataset.type === 'json-or-text') return readJsonOrText(control);
  if (dataset.type === 'list') return readList(control, /[\s,]+/);
  if (dataset.type === 'lines') return readList(control, /\s*\n\s*|,\s+/);
  if (dataset.type === 'whole-lines') return readList(control, /\s*\n\s*/);
  return control instanceof HTMLTextAreaElement ? value : value.trim();
}

/** @type {(row: HTMLElement) => string | number} */
function keyOf(row) {
  const key = /** @type {HTMLInputElement | null} */ (row.querySelector(':scope > .fields > .field > [data-type=key]'));
  return key ? key.value.trim() : Array.prototype.indexOf.call(row.parentElement?.children, row);
}

/**
 * The place in its form's JSON of a control, or of a list of rows.
 * @param {HTMLElement} element
 * @returns {Path}
 */
export function pathOf(element) {
  const name = element.dataset.type === 'key' ? '' : (element.dataset.rows ?? element.getAttribute('name') ?? '');
  const own = name.split('.').filter(Boolean).map(decodeURIComponent);
  const row = closest(element, '[data-row]');
  return row?.parentElement ? [...pathOf(row.parentElement), keyOf(row), ...own] : own;
}

/**
 * Lists at one path are joined. Any other value that is already there stays.
 * @type {(root: any, path: Path, value: unknown) => void}
 */
function put(root, path, value) {
  let parent = root;
  for (const [index, key] of path.slice(0, -1).entries()) {
    parent[key] ??= typeof path[index + 1] === 'number' ? [] : Object.create(null);
    parent = parent[key];
  }
  const last = path[path.length - 1];
  if (Array.isArray(parent[last]) && Array.isArray(value)) parent[last].push(...value);
  else parent[last] ??= value;
}

/** @type {(form: HTMLFormElement) => Control[]} */
export const controlsOf = (form) => all('[name]:not(fieldset:disabled *)', form);

/** @param {HTMLFormElement} form */
function refuseRepeatedRows(form) {
  const seen = new Set();
  for (const control of controlsOf(form).filter((control) => control.dataset.type === 'key' && isShown(control))) {
    const path = JSON.stringify(pathOf(control));
    if (seen.has(path)) throw new Mistake(control, 'Another row has this name.');
    seen.add(path);
  }
}

/**
 * What is empty is left out. In a patch, a key that is left with nothing is null, which removes it.
 * @param {HTMLFormElement} form
 * @param {{isPreview?: boolean}} [options]
 * @returns {Promise<string>}
 */
export async function bodyOf(form, { isPreview = false } = {}) {
  refuseRepeatedRows(form);
  const isSent = (/** @type {Control} */ { dataset }) =>
    dataset.type !== 'key' && dataset.send !== 'never' && (dataset.send !== 'in-preview' || isPreview);
  const controls = controlsOf(form).filter(isSent);
  const body = Object.create(null);
  for (const control of controls) {
    const value = await valueOf(/** @type {HTMLInputElement} */ (control));
    if (value !== undefined) put(body, pathOf(control), value);
  }
  const depth = Number(/[?&]depth=(\d+)/.exec(form.dataset.request ?? '')?.[1] ?? 0);
  const removable = depth ? [...controls.filter(({ dataset }) => !dataset.send), ...all('[data-rows]', form)] : [];
  for (const element of removable) put(body, pathOf(element).slice(0, depth), null);
  return write(body);
}
