// Keeps the page current without a reload.
//
// A part with `data-live` is replaced when the server renders it differently. In a list with `data-cards` nothing ever
// moves: new cards are added at the end, none is removed, and a card's live parts keep their size.

import { callApi, fetchPage } from './api.js';
import { all, closest, make, one } from './dom.js';
import { adoptForm, editsOf, formsIn, hasFields, identityOf } from './edits.js';
import { updateWidgets } from './widgets.js';

/** @typedef {import('./edits.js').Edits} Edits */

/** @type {WeakMap<Element, string>} Each live part as the server rendered it. */
const rendered = new WeakMap();
/** Counts the updates that have started, so that a slow one cannot undo a later one. */
let latestUpdate = 0;

/** @type {(part: Element) => string} Leaves out relative times, which change by themselves. */
const markupOf = (part) => new XMLSerializer().serializeToString(part).replace(/(<time [^>]*>)[^<]*/g, '$1');

/**
 * On a narrow screen a row's cells are stacked, each beside its heading.
 * @param {HTMLElement} table
 */
function labelCells(table) {
  const headings = all('thead tr > *', table).map((heading) => heading.textContent ?? '');
  for (const cell of /** @type {HTMLTableCellElement[]} */ (all('td', table))) cell.dataset.heading = headings[cell.cellIndex];
}

/**
 * @param {HTMLElement} root what has just been put in the page
 * @param {Map<string, Edits | undefined>} [carried] by the identity of their forms
 */
export function adopt(root, carried) {
  for (const part of [root, ...all('[data-live]', root)]) {
    if (part.matches('[data-live]')) rendered.set(part, markupOf(part));
  }
  all('table', root).forEach(labelCells);
  updateWidgets(root);
  for (const form of formsIn(root)) adoptForm(form, carried?.get(identityOf(form)));
}

/** @type {(details: HTMLElement) => string} */
const nameOf = (details) => details.id || details.dataset.row || '';

/**
 * Shows `fresh` in place of the page's content. Unsaved edits are carried over.
 * @param {Document} fresh
 */
export function replaceContent(fresh) {
  latestUpdate++;
  const [main] = all('main');
  const carried = new Map(formsIn(main).filter(hasFields).map((form) => [identityOf(form), editsOf(form)]));
  const open = new Set(all('details[open]', main).map(nameOf).filter(Boolean));
  const focused = /** @type {HTMLFormElement | null} */ (one('form[aria-busy]'));
  const position = scrollY;
  main.replaceChildren(...all('main > *', fresh));
  for (const details of all('details', main).filter((details) => open.has(nameOf(details)))) details.setAttribute('open', '');
  adopt(main, carried);
  scrollTo(0, position);
  const successor = focused && formsIn(main).find((form) => identityOf(form) === identityOf(focused));
  if (successor) one('button:not([type=button])', successor)?.focus({ preventScroll: true });
}

/** @type {(part: HTMLElement, fresh: HTMLElement) => void} */
function replacePart(part, fresh) {
  if (closest(part, '[data-cards]')) fresh.style.height = `${part.getBoundingClientRect().height}px`;
  const markup = markupOf(fresh).replace(/ style="[^"]*"/, '');
  part.replaceWith(fresh);
  adopt(fresh);
  rendered.set(fresh, markup);
}

/** @type {(list: HTMLElement, fresh: HTMLElement) => void} */
function updateCards(list, fresh) {
  const cards = all(':scope > *', list);
  const freshCards = all(':scope > *', fresh);
  const freshIds = new Set(freshCards.map(({ id }) => id));
  // A card after the last one that is still listed may only have moved to the next page.
  const end = 'hasMore' in fresh.dataset ? cards.findLastIndex(({ id }) => freshIds.has(id)) + 1 : cards.length;
  for (const card of cards.slice(0, end).filter(({ id }) => !freshIds.has(id))) {
    const decision = one('.decision:has(button, .button)', card);
    const gone = /** @type {HTMLElement | undefined} */ (decision?.cloneNode());
    gone?.append(make('p', { className: 'muted' }, 'This no longer waits.'));
    if (decision && gone) replacePart(decision, gone);
  }
  const ids = new Set(cards.map(({ id }) => id));
  for (const card of freshCards.filter(({ id }) => !ids.has(id))) {
    list.append(card);
    adopt(card);
  }
}

/**
 * @param {{afterAction?: boolean}} [options] a part with `data-live="after-action"` follows only the person's own actions
 */
export async function updateLiveParts({ afterAction = false } = {}) {
  const update = ++latestUpdate;
  const fresh = await fetchPage(one('[data-poll]')?.dataset.poll ?? location.href);
  if (update !== latestUpdate) return;
  for (const part of all('[data-live]')) {
    const freshPart = fresh.getElementById(part.id);
    const isBusy = closest(part, '[aria-busy]') || one('[aria-busy]', part);
    const isDue = afterAction || (part.dataset.live !== 'after-action' && !isBusy);
    if (isDue && freshPart && markupOf(freshPart) !== rendered.get(part)) replacePart(part, freshPart);
  }
  for (const list of all('[data-cards]')) {
    const freshList = fresh.getElementById(list.id);
    if (freshList) updateCards(list, freshList);
  }
}

export async function updateBadge() {
  const badge = one('#waiting');
  if (!badge) return;
  const { waiting } = JSON.parse(await callApi(`GET ${badge.dataset.source}`));
  badge.textContent = waiting;
  badge.hidden = waiting === 0;
}

/**
 * Sends a form that only reads, and replaces one part of the page with what comes back.
 * @type {(form: HTMLFormElement, id: string) => Promise<void>}
 */
export async function showInPlace(form, id) {
  const url = `?${new URLSearchParams(/** @type {any} */ (new FormData(form)))}`;
  const fresh = (await fetchPage(url)).getElementById(id);
  if (fresh) document.getElementById(id)?.replaceWith(fresh);
  history.replaceState(null, '', url);
}
