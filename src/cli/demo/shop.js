// The demo shop's page. It registers no tool: the snippet does, and their `execute_js` calls `window.shop`.

/**
 * @typedef {{id: string, name: string, price_cents: number}} Product
 * @typedef {Product & {quantity: number}} Line
 * @typedef {{type?: string, default?: unknown, examples?: unknown[], properties?: Record<string, Schema>}} Schema
 * @typedef {{name: string, description: string, inputSchema?: Schema, annotations?: Record<string, boolean>}} Tool
 * @typedef {object} ToolAccess
 * @property {() => Promise<Tool[]>} getTools
 * @property {(tool: Tool, args: object) => Promise<string | null>} executeTool
 * @typedef {EventTarget & ToolAccess} ModelContext
 */

const MAX_QUANTITY = 99;
const HINTS = { readOnlyHint: 'read-only', consequentialHint: 'consequential', untrustedContentHint: 'untrusted' };

const byId = (/** @type {string} */ id) => /** @type {HTMLElement} */ (document.getElementById(id));
const money = (/** @type {number} */ cents) => `$${(cents / 100).toFixed(2)}`;
const messageOf = (/** @type {unknown} */ error) => (error instanceof Error ? error.message : String(error));

/**
 * Strings become text nodes, so nothing that a visitor or an agent writes is ever parsed as HTML.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {(Node | string)[]} children
 */
function element(tag, properties, ...children) {
  const node = document.createElement(tag);
  Object.assign(node, properties);
  node.append(...children);
  return node;
}

let noticeTimer = 0;

/** @param {string} text */
function notify(text) {
  byId('notice').textContent = text;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => byId('notice').replaceChildren(), 5000);
}

/** @param {unknown} error */
function report(error) {
  notify(messageOf(error));
}

// The shop

/** @type {Map<string, Line>} */
const lines = new Map(JSON.parse(sessionStorage.getItem('cart') ?? '[]'));

/** @param {string} path */
async function api(path) {
  const response = await fetch(`/api/${path}`);
  const body = await response.json();
  if (!response.ok) throw new Error(body.error.message);
  return body;
}

/** @type {(query: string) => Promise<{products: Product[]}>} */
const findProducts = (query) => api(`products?${new URLSearchParams({ query })}`);

function cartChanged() {
  sessionStorage.setItem('cart', JSON.stringify([...lines]));
  byId('receipt').hidden = true;
  showCart();
  return shop.cart();
}

const shop = {
  /** @param {string} url */
  async open(url) {
    if (url !== location.pathname + location.search) history.pushState(null, '', url);
    await showPage();
  },

  async search(query = '') {
    await shop.open(query ? `/?${new URLSearchParams({ query })}` : '/');
    return findProducts(query);
  },

  /** @type {(id: string) => Promise<Product>} */
  product: (id) => api(`products/${encodeURIComponent(id)}`),

  cart() {
    const items = [...lines.values()];
    return { items, total_cents: items.reduce((sum, line) => sum + line.price_cents * line.quantity, 0) };
  },

  /** @param {string} id */
  async add(id, quantity = 1) {
    // Browsers do not check a tool's arguments against its schema.
    if (!id) throw new Error('give a productId from searchProducts');
    if (!Number.isInteger(quantity) || quantity < 1) throw new Error('quantity must be a whole number from 1');
    const product = await shop.product(id);
    const total = quantity + (lines.get(product.id)?.quantity ?? 0);
    if (total > MAX_QUANTITY) throw new Error(`the cart holds at most ${MAX_QUANTITY} of a product`);
    lines.set(product.id, { ...product, quantity: total });
    notify(`Added to the cart: ${product.name}`);
    return cartChanged();
  },

  /** @param {string} id */
  remove(id) {
    if (!lines.delete(id)) throw new Error('that product is not in the cart');
    return cartChanged();
  },

  /** @param {string} email */
  checkout(email) {
    if (!lines.size) throw new Error('the cart is empty: add a product first');
    if (!/^[^\s@]+@[^\s@]+$/.test(email)) throw new Error('give an email address for the receipt');
    const order = { id: crypto.randomUUID().slice(0, 8), status: 'placed', email, ...shop.cart() };
    lines.clear();
    cartChanged();
    byId('receipt').textContent = `Thank you. Order ${order.id} is placed for ${email}: ${money(order.total_cents)}.`;
    byId('receipt').hidden = false;
    return order;
  },
};

// Its pages

/** @param {Product} product */
function art(product) {
  const [svg, use] = ['svg', 'use'].map((tag) => document.createElementNS('http://www.w3.org/2000/svg', tag));
  use.setAttribute('href', `#art-${product.id}`);
  svg.append(use);
  return element('div', { className: 'art', ariaHidden: 'true' }, svg);
}

/** @type {(product: Product, label: string, className?: string) => HTMLElement} */
function offer(product, label, className = '') {
  const onclick = () => shop.add(product.id).catch(report);
  const button = element('button', { className, onclick, ariaLabel: `${label}: ${product.name}` }, label);
  return element('div', { className: 'row spread' }, element('strong', {}, money(product.price_cents)), button);
}

/** @type {(products: Product[], query: string) => void} */
function showCatalog(products, query) {
  const cards = products.map((product) => {
    const link = element('a', { className: 'stack tight', href: `/products/${product.id}` }, art(product), product.name);
    return element('li', { className: 'box stack tight' }, link, offer(product, 'Add'));
  });
  byId('products').replaceChildren(...cards);
  byId('no-products').textContent = `No product matches “${query}”.`;
  byId('no-products').hidden = products.length > 0;
  /** @type {HTMLFormElement} */ (byId('search')).query.value = query;
}

/** @param {Product} product */
function showProduct(product) {
  byId('product').replaceChildren(element('h1', {}, product.name), art(product), offer(product, 'Add to cart', 'primary'));
}

function showCart() {
  const { items, total_cents } = shop.cart();
  const rows = items.map((line) =>
    element(
      'li',
      { className: 'box row' },
      art(line),
      element('a', { href: `/products/${line.id}` }, `${line.quantity} × ${line.name}`),
      element('strong', {}, money(line.price_cents * line.quantity)),
      element('button', { onclick: () => shop.remove(line.id), ariaLabel: `Remove ${line.name}` }, 'Remove'),
    ),
  );
  byId('lines').replaceChildren(...rows);
  byId('count').textContent = String(items.reduce((sum, line) => sum + line.quantity, 0));
  byId('total').textContent = money(total_cents);
  byId('no-lines').hidden = items.length > 0;
  byId('checkout').hidden = items.length === 0;
}

async function showPage() {
  const { pathname, search } = location;
  const isLate = () => pathname !== location.pathname || search !== location.search;
  const productId = /^\/products\/([^/]+)\/?$/.exec(pathname)?.[1];
  let page = /^\/cart\/?$/.test(pathname) ? 'cart' : 'missing';
  if (pathname === '/') {
    const query = new URLSearchParams(search).get('query') ?? '';
    const { products } = await findProducts(query);
    if (isLate()) return;
    showCatalog(products, query);
    page = 'catalog';
  } else if (productId) {
    const product = await shop.product(productId).catch(report);
    if (isLate()) return;
    if (product) {
      showProduct(product);
      page = 'product';
    }
  }
  for (const section of document.querySelectorAll('section')) section.hidden = section.id !== page;
  byId('path').textContent = pathname;
}

/** @type {(id: string, handle: (form: HTMLFormElement) => unknown) => void} */
function onSubmit(id, handle) {
  const form = /** @type {HTMLFormElement} */ (byId(id));
  form.addEventListener('submit', async (event) => {
    event.preventDefault();
    try {
      await handle(form);
    } catch (error) {
      report(error);
    }
  });
}

// The panel, which lists and calls tools as an agent in the page would

/** @param {Tool} tool */
function sampleArguments(tool) {
  const samples = Object.entries(tool.inputSchema?.properties ?? {}).map(([name, schema]) => {
    const fallback = name === 'email' ? 'ada@example.com' : '';
    return [name, schema.examples?.[0] ?? schema.default ?? fallback];
  });
  return JSON.stringify(Object.fromEntries(samples));
}

/** @type {(context: ModelContext, tool: Tool, input: string) => Promise<void>} */
async function callTool(context, tool, input) {
  let result;
  try {
    const text = await context.executeTool(tool, JSON.parse(input));
    // A tool that returns a string gives text that is not JSON.
    try {
      result = JSON.parse(text ?? 'null');
    } catch {
      result = text;
    }
  } catch (error) {
    result = { error: messageOf(error) };
  }
  byId('called').replaceChildren(element('code', {}, tool.name), ' returned');
  byId('result').textContent = JSON.stringify(result, null, 2);
  byId('result').classList.toggle('failed', Boolean(result?.error));
  byId('outcome').hidden = false;
}

/** @type {(context: ModelContext, tool: Tool) => HTMLElement} */
function toolCard(context, tool) {
  const hints = Object.entries(HINTS).filter(([hint]) => tool.annotations?.[hint]);
  const tags = hints.map(([hint, label]) => element('span', { className: `tag ${hint}` }, label));
  const ariaLabel = `Arguments of ${tool.name}, as JSON`;
  const input = element('textarea', { value: sampleArguments(tool), rows: 2, spellcheck: false, ariaLabel });
  const button = element('button', { className: 'primary' }, 'Call');
  button.onclick = async () => {
    button.disabled = true;
    await callTool(context, tool, input.value);
    button.disabled = false;
  };
  const about = element('p', { className: 'quiet' }, tool.description);
  const summary = element('summary', {}, element('code', {}, tool.name), ...tags);
  return element('details', { name: 'tool' }, summary, element('div', { className: 'stack tight' }, about, input, button));
}

/** @param {ModelContext} context */
function watchTools(context) {
  /**
   * Cards outlive changes to other tools, so that what a person has typed stays.
   * @type {Map<string, HTMLElement>}
   */
  let cards = new Map();
  const refresh = async () => {
    const tools = await context.getTools();
    cards = new Map(
      tools.map((tool) => {
        const key = JSON.stringify([tool.name, tool.description, tool.inputSchema, tool.annotations]);
        return [key, cards.get(key) ?? toolCard(context, tool)];
      }),
    );
    byId('tools').replaceChildren(...cards.values());
    byId('advice').textContent = tools.length ? 'Open a tool to call it.' : 'No tool is registered yet.';
  };
  context.addEventListener('toolchange', () => refresh().catch(report));
  refresh().catch(report);
}

Object.assign(window, { shop });

document.addEventListener('click', (event) => {
  const link = event.target instanceof Element && event.target.closest('a');
  if (!link || link.hash || event.metaKey || event.ctrlKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  shop.open(link.pathname).then(() => scrollTo(0, 0), report);
});
addEventListener('popstate', () => showPage().catch(report));
onSubmit('search', (form) => shop.search(form.query.value));
onSubmit('checkout', (form) => shop.checkout(form.email.value));
// An ordinary AJAX form, which knows nothing of agents.
onSubmit('newsletter', (form) => {
  notify(`Subscribed ${form.email.value}`);
  form.reset();
});
showCart();
showPage().catch(report);

const { modelContext } = /** @type {{modelContext?: ModelContext}} */ (document);
if (modelContext?.getTools) watchTools(modelContext);
else byId('unsupported').hidden = false;
