import assert from 'node:assert/strict';
import { readFile } from 'node:fs/promises';
import { after, before, describe, test } from 'node:test';

import { deployAgent, failureOf, PREFIX } from './support/agent.mjs';
import { clients } from './support/clients.mjs';
import { startGateway } from './support/gateway.mjs';
import { startMock } from './support/mock.mjs';
import { local } from './support/program.mjs';

// The spacing and the integer beyond 2^53 would not survive being parsed and written again.
const RECORD = '{"id": 9007199254740995,  "title": "Café \\"Nord\\""}';
const COVER = Buffer.from([0x89, 0x50, 0x4e, 0x47, 0x0d, 0x0a, 0x1a, 0x0a, 0x00, 0xff, 0xfe]);
const BOOK = { title: 'Café', pages: 320, published: null };
const CALLS = [
  ['get_book', { id: '9007199254740995' }],
  ['add_book', { body: BOOK }],
  ['get_cover', { id: 7 }],
  ['get_book', { id: '404' }],
  ['add_book', { body: { title: 'Café', pages: 'many' } }],
  ['burn_book', {}],
].map(([name, args]) => ({ name: PREFIX + name, arguments: args }));

function answer({ url }) {
  if (url.endsWith('/cover')) return { type: 'image/png', body: COVER };
  return url.endsWith('/404') ? { status: 404, body: '{"missing":true}' } : { body: RECORD };
}

let gateway, library;
before(async () => {
  library = await startMock(answer);
  gateway = await startGateway();
});
after(() => Promise.all([library?.stop(), gateway?.stop()]));

for (const client of clients) {
  describe(client.name, () => {
    let agent, report, received;
    let record, added, cover, missing, invalid, unknown;

    before(async () => {
      agent = await deployAgent(gateway, {
        openapi: { text: await readFile(local('specs/library.yaml'), 'utf8') },
        base_url: library.url,
        auth: { type: 'bearer', secret: 'library-secret' },
        cost_cents: 2,
      });
      await gateway.admin('POST', `${agent.workspace}/credits`, { amount_cents: 100, idempotency_key: 'first' });
      report = await client.drive(agent, CALLS);
      [record, added, cover, missing, invalid, unknown] = report.outcomes;
      received = library.received.splice(0);
    });

    test(`negotiates ${client.version}`, () => assert.equal(report.version, client.version));

    test('lists every tool with its schema', async () => {
      const schemas = (tools) =>
        tools.filter(({ name }) => name.startsWith(PREFIX)).map((tool) => [tool.name, tool.inputSchema]);
      assert.equal(schemas(report.tools).length, 12);
      assert.deepEqual(schemas(report.tools), schemas(await agent.tools()));
    });

    test("sends only the valid calls on, with the connection's credential", () => {
      assert.deepEqual(
        received.map(({ method, url }) => `${method} ${url}`),
        ['GET /books/9007199254740995', 'POST /books', 'GET /books/7/cover', 'GET /books/404'],
      );
      assert.deepEqual(JSON.parse(received[1].body), BOOK);
      for (const { headers } of received) assert.equal(headers.authorization, 'Bearer library-secret');
    });

    test('gets a body as it came', () => {
      for (const result of [record, added]) {
        assert.equal(failureOf(result), undefined);
        assert.deepEqual(result.content, [{ type: 'text', text: RECORD }]);
      }
    });

    test('gets an image', () => {
      assert.deepEqual(cover.content, [{ type: 'image', mimeType: 'image/png', data: COVER.toString('base64') }]);
    });

    test("gets the upstream's error", () => {
      assert.partialDeepStrictEqual(failureOf(missing), {
        code: 'UPSTREAM_ERROR',
        status: 404,
        body: '{"missing":true}',
      });
    });

    test('is told which argument is wrong, what was expected and what came', () => {
      assert.equal(failureOf(invalid).code, 'INVALID_ARGUMENTS');
      assert.match(failureOf(invalid).message, /body\.pages.*integer.*many/);
    });

    test('gets -32602 for an unknown tool', () => assert.deepEqual(unknown, { rpcError: -32602 }));

    test('is refused with a wrong key', async () => {
      assert.equal((await client.drive({ url: agent.url, key: `${agent.key}x` }, CALLS)).refused, 401);
      assert.deepEqual(library.received, []);
    });

    test('leaves a usage row for each call, and pays for the successes', async () => {
      const { items } = await gateway.admin('GET', `${agent.workspace}/usage`);
      const rows = items.map((row) => [
        row.metadata.tool_name,
        row.status,
        row.cost_cents,
        row.metadata.deployed_agent_id,
      ]);
      const expected = CALLS.map(({ name }, index) => [name, ...(index < 3 ? ['success', 2] : ['error', 0]), agent.id]);
      assert.deepEqual(rows.sort(), expected.sort());
      assert.equal((await gateway.admin('GET', `${agent.workspace}/credits`)).balance_cents, 94);
    });
  });
}
