// Drives every operation of Swagger's Petstore 3.0 through each official client, against a local mock.

import assert from 'node:assert/strict';
import { readFile } from 'node:fs/promises';

import { deployAgent, failureOf, PREFIX } from '../support/agent.mjs';
import { clients } from '../support/clients.mjs';
import { startGateway } from '../support/gateway.mjs';
import { startMock } from '../support/mock.mjs';

const pet = { id: 7, name: 'Rex', photoUrls: ['rex.png'], tags: [{ name: 'good' }] };
const order = { petId: 7, quantity: 2 };
const user = { username: 'ada' };

/** @type {[tool: string, args: Record<string, unknown>, request: string, body?: string][]} */
const CASES = [
  ['add_pet', { body: pet }, 'POST /pet', JSON.stringify(pet)],
  ['update_pet', { body: pet }, 'PUT /pet', JSON.stringify(pet)],
  ['find_pets_by_status', { status: 'sold' }, 'GET /pet/findByStatus?status=sold'],
  ['find_pets_by_tags', { tags: ['a', 'b'] }, 'GET /pet/findByTags?tags=a&tags=b'],
  ['get_pet_by_id', { petId: '7' }, 'GET /pet/7'],
  ['update_pet_with_form', { petId: 7, name: 'Max' }, 'POST /pet/7?name=Max'],
  ['delete_pet', { petId: '7' }, 'DELETE /pet/7'],
  ['upload_file', { petId: '7', body: btoa('pixels') }, 'POST /pet/7/uploadImage', 'pixels'],
  ['get_inventory', {}, 'GET /store/inventory'],
  ['place_order', { body: order }, 'POST /store/order', JSON.stringify(order)],
  ['get_order_by_id', { orderId: '3' }, 'GET /store/order/3'],
  ['delete_order', { orderId: '3' }, 'DELETE /store/order/3'],
  ['create_user', { body: user }, 'POST /user', JSON.stringify(user)],
  ['create_users_with_list_input', { body: [user] }, 'POST /user/createWithList', JSON.stringify([user])],
  ['login_user', { username: 'ada', password: 'a&b' }, 'GET /user/login?username=ada&password=a%26b'],
  ['logout_user', {}, 'GET /user/logout'],
  ['get_user_by_name', { username: 'a/b' }, 'GET /user/a%2Fb'],
  ['update_user', { username: 'ada', body: user }, 'PUT /user/ada', JSON.stringify(user)],
  ['delete_user', { username: 'ada' }, 'DELETE /user/ada'],
];

if (process.argv.length !== 3) {
  console.error('usage: petstore.mjs PETSTORE_3_0_SPEC');
  process.exit(2);
}
const text = await readFile(process.argv[2], 'utf8');

await using running = new AsyncDisposableStack();
/** @param {import('../support/mock.mjs').Received} request */
const echo = ({ method, url, headers, body }) => ({
  status: headers.api_key === 'made-up-secret' ? 200 : 401,
  body: JSON.stringify([`${method} ${url}`, body.toString()]),
});
const store = running.adopt(await startMock(echo), (mock) => mock.stop());
const gateway = running.adopt(await startGateway(), (gateway) => gateway.stop());

for (const client of clients) {
  const auth = { type: 'api_key', secret: 'made-up-secret' };
  const agent = await deployAgent(gateway, { openapi: { text }, base_url: store.url, auth });
  const calls = CASES.map(([tool, args]) => ({ name: PREFIX + tool, arguments: args }));
  const mistakes = [
    { name: `${PREFIX}add_pet`, arguments: { body: { name: 'Rex' } } },
    { name: `${PREFIX}feed_pet`, arguments: {} },
  ];
  const { version, tools, outcomes } = await client.drive(agent, [...mistakes, ...calls]);
  const [invalid, unknown, ...results] = outcomes;

  assert.equal(version, client.version);
  const listed = tools.map(({ name }) => name).filter((name) => name.startsWith(PREFIX));
  assert.deepEqual(listed.sort(), calls.map(({ name }) => name).sort());
  assert.deepEqual(
    results.map((result) => JSON.parse(result.content[0].text)),
    CASES.map(([, , request, body = '']) => [request, body]),
  );
  assert.match(failureOf(invalid)?.message ?? '', /photoUrls/);
  assert.deepEqual(unknown, { rpcError: -32602 });
  assert.equal((await client.drive({ url: agent.url, key: 'wrong' }, [])).refused, 401);
  const { items } = await gateway.admin('GET', `${agent.workspace}/usage`);
  assert.equal(items.length, outcomes.length);
  console.log(`${client.name} (${version}): ${listed.length} tools listed and called, ${items.length} usage rows`);
}
