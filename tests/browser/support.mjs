// Chromium, and for each test a site of its own: a config in the gateway, a page, and a proxy that records.

import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { existsSync } from 'node:fs';
import { createServer, request as httpRequest } from 'node:http';
import { delimiter, join } from 'node:path';
import { text } from 'node:stream/consumers';
import { after, before } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';

import { chromium } from 'playwright-core';

import { startGateway } from '../e2e/support/gateway.mjs';

const DEADLINE = 30_000;

function findChromium() {
  const folders = process.env.PATH.split(delimiter);
  const candidates = ['chromium', 'chromium-browser'].flatMap((name) => folders.map((folder) => join(folder, name)));
  return process.env.CHROMIUM ?? candidates.find(existsSync) ?? assert.fail('put chromium on PATH, or set CHROMIUM');
}

export function launchOptions({ webMcp = true } = {}) {
  const feature = webMcp ? '--enable-features=WebMCP' : '--disable-blink-features=WebMCP';
  return {
    executablePath: findChromium(),
    args: [feature, '--disable-gpu', '--disable-quic'],
    ignoreDefaultArgs: ['--disable-back-forward-cache'],
  };
}

/** Reads until the value equals `expected`. */
export async function eventually(read, expected = true) {
  const deadline = Date.now() + DEADLINE;
  for (;;) {
    try {
      return assert.deepEqual(await read(), expected);
    } catch (error) {
      if (Date.now() > deadline) throw error;
    }
    await sleep(25);
  }
}

export const toolNames = (page) =>
  page.evaluate(async () => (await document.modelContext.getTools()).map((tool) => tool.name).sort());

/** Waits until an agent outside the page sees just these tools. */
export const hasTools = (page, names) =>
  eventually(async () => (await page.webmcp.tools()).map((tool) => tool.name).sort(), names.toSorted());

export const tool = (name, rest) => ({ name, description: `About ${name}`, execute_js: `return '${name}'`, ...rest });
export const formTool = (name, rest) => ({ name, description: `About ${name}`, selector: `#${name}`, autosubmit: true, ...rest });

/** Records a page's console and its uncaught errors. */
export function watch(page) {
  const seen = { messages: [], errors: [] };
  page.setDefaultTimeout(DEADLINE);
  page.on('console', (message) => seen.messages.push(message.text()));
  page.on('pageerror', (error) => seen.errors.push(error.message));
  return seen;
}

/** Starts a gateway and a browser for the tests of one file. */
export function useFixture({ webMcp = true, command = 'serve', flags = [] } = {}) {
  const fixture = {};
  before(async () => {
    fixture.gateway = await startGateway({ command, flags });
    fixture.browser = await chromium.launch(launchOptions({ webMcp }));
    if (command === 'serve') await fixture.gateway.admin('PUT', 'workspaces/tests', {});
  });
  after(() => Promise.all([fixture.browser?.close(), fixture.gateway?.stop()]));

  fixture.site = (t, config) => createSite(t, fixture, config);
  fixture.visit = async (t, config, options) => (await fixture.site(t, config)).open(options);
  return fixture;
}

async function serve(t, handle) {
  const server = createServer(handle).listen(0, '127.0.0.1');
  await once(server, 'listening');
  t.after(() => server.close().closeAllConnections());
  return server.address().port;
}

async function createSite(t, { gateway, browser }, config) {
  const resource = `workspaces/tests/sites/s${randomUUID()}`;
  const site = {
    /** What reached the proxy. Watching from Playwright would hide 304s, and routing there turns the cache off. */
    requests: [],
    polls: () => site.requests.filter((request) => request.url.pathname.endsWith('/config')),
    /** May wait, and may give `{status, headers, body}` to answer in the gateway's place. */
    intercept: () => undefined,
    save: (next) => gateway.admin('PUT', resource, { poll_interval: 1, ...next }),
    usage: () => gateway.admin('GET', `${resource}/usage`),
    remove: () => gateway.admin('DELETE', resource),
    /** The snippet polls in turn, so it has dealt with one more answer once it has sent two more requests. */
    async nextPoll() {
      const count = site.polls().length;
      await eventually(() => site.polls().length >= count + 2);
    },
  };
  site.id = (await site.save(config)).public_id;

  const proxyPort = await serve(t, async (incoming, outgoing) => {
    const { method, headers } = incoming;
    const url = new URL(incoming.url.replace(/^\/cdn\//, '/'), gateway.url);
    const record = { method, headers, url, path: url.searchParams.get('path'), at: Date.now() };
    if (method === 'POST') record.body = await text(incoming);
    site.requests.push(record);
    const own = await site.intercept(record);
    if (own) {
      record.status = own.status;
      const cors = { 'access-control-allow-origin': '*', 'access-control-expose-headers': 'Retry-After' };
      return outgoing.writeHead(own.status, { ...cors, 'cache-control': 'no-store', ...own.headers }).end(own.body);
    }
    const relay = (answer) => {
      Object.assign(record, { status: answer.statusCode, answerHeaders: answer.headers });
      answer.pipe(outgoing.writeHead(answer.statusCode, answer.headers));
    };
    outgoing.on('close', () => (record.isCutOff = !outgoing.writableFinished));
    httpRequest(url, { method, headers }, relay)
      .on('error', () => outgoing.destroy())
      .end(record.body);
  });
  site.proxy = `http://127.0.0.1:${proxyPort}`;
  site.tag = (attributes = '', from = site.proxy) =>
    `<script async src="${from}/snippet.js" data-site="${site.id}" ${attributes}></script>`;

  /** Serves one page at every path of another origin. */
  site.host = async ({ body = '', debug = false, tag, headers, files = {} } = {}) => {
    const html = `<!doctype html><meta charset="utf-8"><link rel="icon" href="data:,"><body>${body}`;
    const port = await serve(t, (incoming, outgoing) => {
      const file = files[incoming.url];
      outgoing.writeHead(200, { 'content-type': file ? 'text/javascript' : 'text/html', ...headers });
      outgoing.end(file ?? html + (tag ?? site.tag(debug ? 'data-debug' : '')));
    });
    site.origin = `http://localhost:${port}`;
  };

  site.open = async ({ path = '/', ...options } = {}) => {
    await site.host(options);
    const page = await browser.newPage();
    const { messages, errors } = watch(page);
    t.after(async () => {
      await page.close();
      assert.deepEqual(errors, [], 'nothing is thrown into the page');
    });
    await page.goto(site.origin + path);
    const call = (name, args) => page.webmcp.callTool(name, args);
    const logs = (pattern) => eventually(() => messages.some((message) => pattern.test(message)) || messages);
    const push = (to) => page.evaluate((to) => history.pushState(null, '', to), to);
    return { site, page, messages, call, logs, push };
  };
  return site;
}
