// The parts of a form that react to typing: rows, fields that depend on a choice, line numbers, searches and the picker.

import { callApi } from './api.js';
import { bodyOf } from './body.js';
import { all, closest, one, pluralize } from './dom.js';
import { applyTick, drawPicker } from './picker.js';

/** @typedef {import('./dom.js').Control} Control */

const ESTIMATE_DELAY_MS = 150;

/**
 * @param {HTMLElement} list
 * @param {string} [identity] that of a row which is put back
 */
export function addRow(list, identity = `new ${Date.now()}${Math.random()}`) {
  const [template] = /** @type {HTMLTemplateElement[]} */ (all(':scope > template', list));
  const row = /** @type {HTMLElement} */ (template.content.firstElementChild?.cloneNode(true));
  row.dataset.row = identity;
  template.before(row);
  return row;
}

/** @param {HTMLElement} box */
function numberLines(box) {
  const [textarea] = /** @type {HTMLTextAreaElement[]} */ (all('textarea', box));
  const count = textarea.value.split('\n').length;
  // One more row leaves room for a horizontal scroll bar.
  textarea.rows = Math.max(count + 1, 3);
  all('.line-numbers', box)[0].dataset.numbers = Array.from({ length: count }, (_, index) => index + 1).join('\n');
}

/**
 * `data-when` names a field, and then the values for which its part of the form is shown.
 * @param {HTMLElement} part
 */
function showIfChosen(part) {
  const [name, ...values] = String(part.dataset.when).split(' ');
  const choice = /** @type {Control} */ (part.closest('form')?.elements.namedItem(name));
  part.hidden = !values.includes(choice.value);
}

/** @param {HTMLElement} part */
function search(part) {
  const wanted = /** @type {HTMLInputElement | null} */ (one('[data-search]', part))?.value.trim().toLowerCase() ?? '';
  const items = all('[data-item]', part);
  for (const item of items) {
    const words = one('[data-words]', item)?.textContent?.toLowerCase() ?? '';
    item.hidden = !wanted.split(/\s+/).every((word) => words.includes(word));
  }
  countItems(part);
}

/** @param {HTMLElement} part */
function countItems(part) {
  const total = all('[data-item]', part).length;
  const shown = all('[data-item]:not([hidden])', part).length;
  one('[data-count]', part)?.replaceChildren(`${shown < total ? `${shown} of ` : ''}${pluralize(total, 'tool')}`);
}

/** @type {WeakMap<HTMLElement, ReturnType<typeof setTimeout>>} */
const estimateTimers = new WeakMap();

/**
 * Asks the server what the agent would list, because patterns, tool search and built-in tools all count.
 * @param {HTMLElement} picker
 */
function estimate(picker) {
  const [output] = all('output', picker);
  const timer = setTimeout(async () => {
    let text = '';
    try {
      const body = await bodyOf(/** @type {HTMLFormElement} */ (picker.closest('form')));
      const { selected, listed, tokens } = JSON.parse(await callApi(`POST ${picker.dataset.estimate}`, body));
      const picked = `${selected.toLocaleString('en')} of ${all('[data-item]', picker).length.toLocaleString('en')} picked`;
      text = `${picked} · with built-in tools it lists ${listed.toLocaleString('en')}, about ${pluralize(tokens, 'token')}`;
    } catch {
      // Saving will say what is wrong. Until then no figure is better than an old one.
    }
    if (estimateTimers.get(picker) === timer) output.textContent = text;
  }, ESTIMATE_DELAY_MS);
  clearTimeout(estimateTimers.get(picker));
  estimateTimers.set(picker, timer);
}

/**
 * What a row's summary and its "Auto" choices say is true of the saved row only.
 * @param {HTMLElement} row
 */
function markEdited(row) {
  for (const part of all('[data-until-edit]', row)) part.textContent = part.dataset.untilEdit ?? '';
  for (const option of all('option[value=auto]', row)) option.textContent = 'Auto';
  for (const mirror of all('[data-mirror]', row)) {
    mirror.textContent = /** @type {Control | null} */ (one(`[name=${mirror.dataset.mirror}]`, row))?.value || 'New';
  }
}

/** @param {ParentNode} root */
export function updateWidgets(root) {
  all('.code', root).forEach(numberLines);
  all('[data-when]', root).forEach(showIfChosen);
  all('[data-searchable]', root).forEach(countItems);
  all('.picker', root).forEach(drawPicker);
  all('[data-estimate]', root).forEach(estimate);
}

/** @param {HTMLElement} control */
export function reactToInput(control) {
  const searchable = closest(control, '[data-searchable]');
  if (searchable && control.matches('[data-search]')) return search(searchable);
  const form = closest(control, 'form');
  const row = closest(control, '[data-row]');
  const box = closest(control, '.code');
  if (row) markEdited(row);
  if (box) numberLines(box);
  if (!form) return;
  if (control.matches('.picker li :not([name])')) applyTick(/** @type {HTMLInputElement} */ (control));
  if (control.matches('.picker :not([hidden])')) all('.picker', form).forEach(drawPicker);
  all('[data-when]', form).forEach(showIfChosen);
  all('[data-estimate]', form).forEach(estimate);
}

/**
 * The neighbour is what moves, so the pressed button keeps the focus.
 * @param {HTMLElement | null} row
 * @param {boolean} isUp
 */
function moveRow(row, isUp) {
  const neighbour = isUp ? row?.previousElementSibling : row?.nextElementSibling;
  if (neighbour?.matches('[data-row]')) row?.insertAdjacentElement(isUp ? 'afterend' : 'beforebegin', neighbour);
}

/** @param {HTMLButtonElement} pressed */
export async function reactToButton(pressed) {
  const form = closest(pressed, 'form');
  const list = closest(pressed, '[data-rows]');
  if ('remove' in pressed.dataset) closest(pressed, '[data-row]')?.remove();
  if (pressed.dataset.move) moveRow(closest(pressed, '[data-row]'), pressed.dataset.move === 'up');
  if ('add' in pressed.dataset && list) one('[name]:not([type=hidden])', addRow(list))?.focus();
  if (form && list) updateWidgets(form);
  if ('copy' in pressed.dataset && pressed.nextElementSibling) {
    // Over plain HTTP there is no clipboard, and the selection has to do.
    getSelection()?.selectAllChildren(pressed.nextElementSibling);
    await navigator.clipboard?.writeText(pressed.nextElementSibling.textContent ?? '');
    pressed.textContent = navigator.clipboard ? 'Copied' : 'Selected';
  }
}
