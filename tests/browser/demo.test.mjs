import assert from 'node:assert/strict';
import { describe, test } from 'node:test';

import { chromium } from 'playwright-core';

import { eventually, hasTools, launchOptions, useFixture, watch } from './support.mjs';

const EVERYWHERE = ['addToCart', 'checkStock', 'searchProducts', 'viewCart'];

describe("the demo's shop", () => {
  const fixture = useFixture({ command: 'demo' });

  async function open(t, path = '/', browser = fixture.browser) {
    const printed = () => /Open (\S+) in a browser/.exec(fixture.gateway.stdout())?.[1];
    await eventually(() => Boolean(printed()));
    const page = await browser.newPage();
    const seen = watch(page);
    const origins = new Set();
    page.on('request', (request) => origins.add(new URL(request.url()).origin));
    t.after(async () => {
      await page.close();
      assert.deepEqual(seen.errors, []);
      assert.deepEqual(origins, new Set([printed(), fixture.gateway.url]));
    });
    await page.goto(printed() + path);
    return page;
  }

  async function callFromPanel(page, name, args) {
    const card = page.locator('#tools details', { has: page.getByText(name, { exact: true }) });
    await card.locator('summary').click();
    if (args !== undefined) await card.locator('textarea').fill(args);
    await card.getByRole('button', { name: 'Call' }).click();
    await eventually(() => page.textContent('#called'), `${name} returned`);
    return JSON.parse(await page.textContent('#result'));
  }

  const listsInPanel = (page, names) =>
    eventually(async () => (await page.locator('#tools summary code').allTextContents()).sort(), names.toSorted());

  test('an agent searches, fills the cart and checks out', async (t) => {
    const page = await open(t);
    const call = (name, args) => page.webmcp.callTool(name, args);
    await hasTools(page, [...EVERYWHERE, 'subscribeNewsletter']);
    const { products } = await call('searchProducts', { query: 'mug' });
    assert.deepEqual(products.map((product) => product.id), ['mug', 'travel-mug']);
    assert.equal(await page.locator('#products li').count(), 2);
    assert.deepEqual(await call('addToCart', { productId: 'sofa' }), { error: 'there is no such product' });
    assert.match((await call('addToCart', { productId: 'mug', quantity: -1 })).error, /quantity/);
    await call('addToCart', { productId: 'mug', quantity: 2 });
    await call('addToCart', { productId: 'kettle' });

    await page.getByRole('link', { name: 'Stoneware mug' }).click();
    await hasTools(page, [...EVERYWHERE, 'getProductDetails']);
    assert.equal((await call('getProductDetails')).price_cents, 1400);

    assert.equal((await call('viewCart')).total_cents, 8700);
    await hasTools(page, [...EVERYWHERE, 'removeFromCart', 'checkout']);
    await call('removeFromCart', { productId: 'kettle' });
    const order = await call('checkout', { email: 'ada@example.com' });
    assert.deepEqual([order.status, order.total_cents], ['placed', 2800]);
    assert.match(await page.innerText('#receipt'), /ada@example.com: \$28.00/);
    assert.match((await call('checkout', { email: 'ada@example.com' })).error, /empty/);
  });

  test('under a strict policy a tool calls the keyed API, and its use shows in the dashboard', async (t) => {
    const page = await open(t);
    assert.match((await page.reload()).headers()['content-security-policy'], /^default-src 'none'; script-src 'self' [^']+;/);
    await hasTools(page, [...EVERYWHERE, 'subscribeNewsletter']);
    assert.equal((await page.request.get(`${page.url()}api/stock/beans`)).status(), 401);
    assert.deepEqual(await page.webmcp.callTool('checkStock', { id: 'beans' }), { id: 'beans', in_stock: 120 });
    assert.deepEqual(await page.webmcp.callTool('checkStock', { id: 'sofa' }), { error: 'the tool has found no such thing' });

    const dashboard = await fixture.browser.newPage();
    t.after(() => dashboard.close());
    await dashboard.goto(/dashboard, once:\s+(\S+)/.exec(fixture.gateway.stdout())[1]);
    await dashboard.getByRole('link', { name: 'Sites', exact: true }).click();
    await dashboard.getByRole('link', { name: 'shop', exact: true }).click();
    const cells = dashboard.locator('#use tr', { hasText: 'checkStock' }).locator('td');
    await cells.first().waitFor();
    assert.match((await cells.allInnerTexts()).join('|'), /^checkStock\|2\|1\|\d+ ms\|UPSTREAM_ERROR/);
    assert.equal(await dashboard.locator('#use .chart').count(), 3);
  });

  test('the panel lists the tools of each page and calls them with its sample arguments', async (t) => {
    const page = await open(t);
    await listsInPanel(page, [...EVERYWHERE, 'subscribeNewsletter']);
    assert.equal((await callFromPanel(page, 'subscribeNewsletter')).submitted, true);
    assert.match((await callFromPanel(page, 'searchProducts', '{')).error, /JSON/);
    assert.equal((await callFromPanel(page, 'addToCart')).total_cents, 5900);
    await callFromPanel(page, 'viewCart');
    await listsInPanel(page, [...EVERYWHERE, 'removeFromCart', 'checkout']);
    assert.equal((await callFromPanel(page, 'checkout')).status, 'placed');
    assert.equal(await page.isVisible('#unsupported'), false);
  });

  test('what a visitor or an agent writes stays text', async (t) => {
    const text = '"><img/src=x>';
    const page = await open(t, `/?query=${encodeURIComponent(text)}`);
    await eventually(() => page.innerText('#no-products'), `No product matches “${text}”.`);
    await callFromPanel(page, 'addToCart');
    await callFromPanel(page, 'viewCart');
    await callFromPanel(page, 'checkout', JSON.stringify({ email: `${text}@example.com` }));
    assert.ok((await page.innerText('#receipt')).includes(text));
    assert.equal(await page.locator('img').count(), 0);
  });

  test('without WebMCP the panel says how to turn it on, and the shop works at the width of a phone', async (t) => {
    const browser = await chromium.launch(launchOptions({ webMcp: false }));
    try {
      const page = await open(t, '/', browser);
      await page.setViewportSize({ width: 360, height: 740 });
      assert.match(await page.locator('#unsupported:visible').innerText(), /--enable-features=WebMCP/);
      await page.getByRole('button', { name: 'Add: Hand grinder' }).click();
      assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth));
      await page.getByRole('link', { name: 'Cart 1' }).click();
      await page.getByLabel('Email for the receipt').fill('ada@example.com');
      await page.getByRole('button', { name: 'Place order' }).click();
      assert.match(await page.locator('#receipt:visible').innerText(), /\$42.00/);
    } finally {
      t.after(() => browser.close());
    }
  });
});
