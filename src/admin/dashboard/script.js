// Sends the dashboard's forms to the admin API, and keeps its live parts current. A failed form is never reloaded, so it
// keeps what was typed. Everything that comes back is put in the page as text.

/** @typedef {HTMLInputElement | HTMLTextAreaElement | HTMLSelectElement} Control */

const REFRESH_MS = 3000;
const dialog = document.querySelector('dialog');

/** @type {<T extends HTMLElement = HTMLElement>(selector: string, root?: ParentNode) => T[]} */
const all = (selector, root = document) => [.../** @type {NodeListOf<any>} */ (root.querySelectorAll(selector))];

/** @type {(tag: string, properties: object, ...children: (Node | string)[]) => HTMLElement} */
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** JSON as a person typed it. It is sent unparsed, so that its numbers keep their digits. */
class Typed {
  /** @param {string} text */
  constructor(text) {
    JSON.parse(text);
    this.text = text;
  }
}

/** @type {(value: any) => string} */
function write(value) {
  if (value instanceof Typed) return value.text;
  if (Array.isArray(value)) return `[${value.map(write)}]`;
  if (value === null || typeof value !== 'object') return JSON.stringify(value);
  return `{${Object.entries(value).map(([key, member]) => `${JSON.stringify(key)}:${write(member)}`)}}`;
}

/**
 * A control's place in its form's JSON.
 * @param {Control} control
 */
function pathOf(control) {
  const [row, rows] = [control.closest('[data-row]'), /** @type {HTMLElement} */ (control.closest('[data-rows]'))];
  const own = control.name.split('.').map(decodeURIComponent);
  return row ? [String(rows.dataset.rows), all('[data-row]', rows).indexOf(/** @type {any} */ (row)), ...own] : own;
}

/**
 * What is empty or hidden is null, which puts a setting back to its default.
 * @param {Control} control
 * @param {any} earlier what other controls of the same name have given
 */
async function valueOf(control, earlier) {
  const { checked, files, type, value, dataset } = /** @type {HTMLInputElement} */ (control);
  if (dataset.type === 'member' || dataset.type === 'absentee') {
    const members = earlier ?? [];
    if (type === 'checkbox' && !control.disabled && checked === (dataset.type === 'member')) members.push(value);
    return members;
  }
  if (type === 'checkbox') return checked;
  if (!value.trim() || control.closest('[data-when][hidden]')) return null;
  if (files) return files[0].text();
  if (dataset.type === 'json') return new Typed(value);
  if (dataset.type === 'list') return value.split(/[\s,]+/).filter(Boolean);
  return control instanceof HTMLTextAreaElement ? value : value.trim();
}

/** @type {(form: HTMLFormElement) => Control[]} */
const controlsOf = (form) => all('[name]', form);

/** @param {HTMLFormElement} form */
async function bodyOf(form) {
  const body = Object.create(null);
  for (const rows of all('[data-rows]', form)) body[String(rows.dataset.rows)] = [];
  for (const control of controlsOf(form)) {
    if (!control.value.trim() && control.closest('[data-sparse]')) continue;
    const path = pathOf(control);
    const last = path.pop() ?? '';
    const parent = path.reduce((object, key) => (object[key] ??= Object.create(null)), body);
    try {
      parent[last] = await valueOf(control, parent[last]);
    } catch (error) {
      mark(control, `This is not JSON. ${/** @type {Error} */ (error).message}`);
      throw new Error('Nothing was saved. Correct the marked field.', { cause: error });
    }
  }
  return body;
}

/** @type {(control: Control, message: string) => void} */
function mark(control, message) {
  control.setAttribute('aria-invalid', 'true');
  control.closest('details')?.setAttribute('open', '');
  (control.closest('.field') ?? control.parentElement)?.append(make('span', { className: 'mistake' }, message));
  if (!document.activeElement?.ariaInvalid) control.focus();
}

/**
 * Marks each problem at the field that it is about. Gives the words for those that have none.
 * @param {HTMLFormElement} form
 * @param {{message: string, problems?: {path: string, message: string}[]}} error
 */
function markProblems(form, { message, problems = [{ path: '', message }] }) {
  const shown = controlsOf(form).filter((control) => control.type !== 'hidden' && !control.closest('[hidden]'));
  const unplaced = problems.filter(({ path, message }) => {
    const missing = /^`(\w+)` (is required|must)/.exec(message)?.[1];
    const isOfName = /is not a slug|name is taken|rename one/.test(message);
    const place = isOfName ? '.slug' : `.${path.replace(/\[(\d+)]/g, '.$1')}${missing ? `.${missing}` : ''}`;
    const fits = (/** @type {string} */ name) => place.endsWith(`.${name}`) || place.replace(/\.\d+$/, '').endsWith(`.${name}`);
    const control =
      shown.find((one) => fits(pathOf(one).join('.'))) ??
      shown.filter((one) => fits(one.name.split('.')[0])).sort((a, b) => Number(!a.value) - Number(!b.value))[0];
    if (control) mark(control, message);
    return !control;
  });
  return unplaced.map(({ message }) => message).join('\n') || 'Nothing was saved. Correct the marked fields.';
}

/** @type {(label: string, text: string) => HTMLElement} */
function copyable(label, text) {
  const button = make('button', { type: 'button' }, 'Copy');
  button.dataset.copy = '';
  return make('div', { className: 'copyable' }, make('span', {}, label), button, make('pre', { tabIndex: 0 }, text));
}

/**
 * Says whether the person chose `action`.
 * @param {string} title
 * @param {Node[]} content
 * @param {string} [action]
 * @returns {Promise<boolean>}
 */
function ask(title, content, action = '') {
  if (!dialog) return Promise.resolve(false);
  const [close, act] = all('.actions button', dialog);
  all('h2', dialog)[0].textContent = title;
  all('.content', dialog)[0].replaceChildren(...content);
  [close.textContent, act.textContent, act.hidden] = [action ? 'Cancel' : 'Done', action, !action];
  dialog.returnValue = '';
  dialog.showModal();
  return new Promise((done) => dialog.addEventListener('close', () => done(dialog.returnValue === 'yes'), { once: true }));
}

/** @type {(text: string, tone: string) => HTMLElement} */
const note = (text, tone) => make('p', { className: `note ${tone}` }, text);

/**
 * What to show in the form, for an answer that changed nothing on this page.
 * @param {any} answer
 * @returns {Node[] | undefined}
 */
function inPlace(answer) {
  if (answer.connect_url) {
    const link = { className: 'button primary', href: answer.connect_url, target: '_blank', rel: 'noreferrer' };
    return [make('a', link, 'Sign in at the vendor')];
  }
  if (answer.content) {
    const texts = answer.content.map((/** @type {any} */ block) => block.text ?? `[${block.type}]`);
    return [note(answer.isError ? 'The call failed.' : 'The call succeeded.', answer.isError ? 'bad' : 'good'), copyable('Result', texts.join('\n'))];
  }
  if (answer.dry_run) {
    const { added = [], changed = [], removed = [] } = answer.changes[0]?.tools ?? {};
    const lines = Object.entries({ '+': added, '~': changed, '-': removed }).flatMap(([sign, names]) => names.map((/** @type {string} */ name) => `${sign} ${name}`));
    const summary = `Saving would add ${added.length} tools, change ${changed.length} and remove ${removed.length}.`;
    const warnings = answer.warnings.map((/** @type {string} */ warning) => note(warning, 'warn'));
    return [note(summary, 'good'), ...warnings, make('pre', { tabIndex: 0, hidden: !lines.length }, lines.join('\n'))];
  }
}

/** @type {(form: HTMLFormElement, button: HTMLElement | null) => Promise<Node[]>} */
async function send(form, button) {
  const label = button?.textContent ?? '';
  if (form.dataset.confirm && !(await ask(`${label}?`, [make('p', {}, form.dataset.confirm)], label))) return [];
  const file = /** @type {HTMLInputElement[]} */ (all('[data-type=body]', form))[0]?.files?.[0];
  const { slug = '', ...body } = await bodyOf(form);
  const fill = (/** @type {string} */ text) => text.replace('{slug}', encodeURIComponent(slug ?? '')).replace('{file}', encodeURIComponent(file?.name ?? ''));
  const [method, path] = String(button?.dataset.request ?? form.dataset.request).split(' ');
  const response = await fetch(`/dashboard/api/${fill(path)}`, { method, body: file ?? write(body) });
  const answer = await response.json();
  if (!response.ok) throw new Error(markProblems(form, answer.error));
  const shown = inPlace(answer);
  if (shown) return shown;

  const secrets = Object.entries({ 'MCP URL': answer.key && answer.mcp_url, Key: answer.key, 'Signing secret': answer.secret });
  if (answer.key || answer.secret) {
    await ask('Copy this now: it is shown only once', secrets.filter(([, text]) => text).map(([name, text]) => copyable(name, text)));
  }
  const done = 'added' in answer ? `Added ${answer.added} leads, and updated ${answer.updated}.` : 'Done.';
  sessionStorage.flash = JSON.stringify([done, ...(answer.warnings ?? [])]);
  if (form.dataset.then) location.assign(fill(form.dataset.then));
  else location.reload();
  return new Promise(() => {});
}

document.addEventListener('submit', async (event) => {
  const form = /** @type {HTMLFormElement} */ (event.target);
  if (!form.dataset.request) return;
  event.preventDefault();
  if (form.ariaBusy) return;
  all('.mistake', form).forEach((old) => old.remove());
  all('[aria-invalid]', form).forEach((control) => control.removeAttribute('aria-invalid'));
  form.ariaBusy = 'true';
  const [outcome] = all('.outcome', form);
  outcome.replaceChildren(...(await send(form, event.submitter).catch((error) => [note(error.message, 'bad')])));
  form.ariaBusy = null;
  if (!all('[aria-invalid]', form).length) outcome.scrollIntoView({ block: 'nearest' });
});

document.addEventListener('click', async ({ target }) => {
  if (!(target instanceof HTMLButtonElement)) return;
  if ('remove' in target.dataset) target.closest('[data-row]')?.remove();
  if ('add' in target.dataset) {
    const template = /** @type {HTMLTemplateElement} */ (target.parentElement?.previousElementSibling);
    template.before(template.content.cloneNode(true));
    all('input', template.previousElementSibling ?? document)[0].focus();
  }
  if ('copy' in target.dataset && target.nextElementSibling) {
    // Over plain HTTP there is no clipboard, and the selection has to do.
    getSelection()?.selectAllChildren(target.nextElementSibling);
    await navigator.clipboard?.writeText(target.nextElementSibling.textContent ?? '');
    target.textContent = navigator.clipboard ? 'Copied' : 'Selected';
  }
});

/** `data-when` names a field, and then the values for which its part of the form is shown. */
function showChosen() {
  for (const part of all('[data-when]')) {
    const [name, ...values] = String(part.dataset.when).split(' ');
    part.hidden = !values.includes(/** @type {Control} */ (part.closest('form')?.elements.namedItem(name))?.value);
  }
}
document.addEventListener('change', showChosen);
showChosen();

for (const picker of all('.picker')) {
  const rows = all('li', picker).map((row) => ({ row, words: all('span', row)[0].textContent?.toLowerCase() ?? '' }));
  const tally = () => {
    const picked = all('[data-tokens]:checked', picker);
    const tokens = picked.reduce((sum, box) => sum + Number(box.dataset.tokens), 0);
    all('output', picker)[0].textContent = `${picked.length} of ${rows.length} picked · about ${tokens.toLocaleString('en')} tokens`;
  };
  picker.addEventListener('change', tally);
  tally();
  const [search] = /** @type {HTMLInputElement[]} */ (all('[type=search]', picker));
  search?.addEventListener('keydown', (event) => event.key === 'Enter' && event.preventDefault());
  const narrow = () => {
    const wanted = search.value.toLowerCase().split(/\s+/);
    for (const { row, words } of rows) row.hidden = !wanted.every((word) => words.includes(word));
  };
  search?.addEventListener('input', narrow);
  if (search?.value) narrow();
}

/** Adds and removes the children of each live part, by id. Those that stay are not touched, so typing goes on. */
async function refresh() {
  const response = await fetch(location.href);
  const fresh = new DOMParser().parseFromString(await response.text(), 'text/html');
  for (const part of response.ok ? all('[data-live]') : []) {
    const wanted = [...(fresh.getElementById(part.id) ?? part).children];
    [...part.children].filter((old) => !wanted.some(({ id }) => id === old.id)).forEach((old) => old.remove());
    // At the end, so that no button moves under a pointer.
    part.append(...wanted.filter(({ id }) => ![...part.children].some((old) => old.id === id)));
  }
}

if (all('main [data-live]').length) {
  const again = () => setTimeout(() => (document.hidden ? again() : refresh().then(again, again)), REFRESH_MS);
  again();
}

/** @type {string[]} */
const flashes = JSON.parse(sessionStorage.flash ?? '[]');
sessionStorage.removeItem('flash');
all('#flash')[0]?.append(...flashes.map((text, place) => note(text, place ? 'warn' : 'good')));
