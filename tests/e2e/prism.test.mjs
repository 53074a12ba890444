import assert from 'node:assert/strict';
import { mkdtemp, rm, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { test } from 'node:test';

import { generateArguments } from './support/arguments.mjs';
import { local, run } from './support/program.mjs';
import { readSpec } from './support/spec.mjs';

const LIBRARY = local('specs/library.yaml');
const callEveryTool = (...args) => run(process.execPath, [local('scripts/call-every-tool.mjs'), ...args]);

test('Prism accepts every call', async () => {
  const { code, stdout, stderr } = await callEveryTool(LIBRARY);
  assert.equal(stdout, '');
  assert.equal(stderr, 'required arguments: 12 of 12 accepted\noptional arguments: 12 of 12 accepted\n');
  assert.equal(code, 0);
});

test('calls made from a spec that disagrees with the API are reported', async (t) => {
  const { spec } = await readSpec(LIBRARY);
  const { paths, components } = spec;
  const bodyOf = (operation) => Object.values(operation.requestBody.content)[0].schema;
  paths['/books'].get.parameters.find(({ name }) => name === 'pipes').style = 'spaceDelimited';
  paths['/loans'].get.parameters[0].style = 'form';
  paths['/shelves/{genre}/{floor}/{room}'].get.parameters[2].schema.enum = ['north'];
  components.schemas.Work.properties.title.type = 'integer';
  components.schemas.Shelf.required = [];
  bodyOf(paths['/loans'].post).required = ['reader'];
  bodyOf(paths['/scans'].post).required = ['page'];
  bodyOf(paths['/books/{id}/note'].put).pattern = '^[0-9]+$';
  const folder = await mkdtemp(join(tmpdir(), 'toolgate-spec-'));
  t.after(() => rm(folder, { recursive: true }));
  await writeFile(join(folder, 'wrong.json'), JSON.stringify(spec));

  const { code, stdout } = await callEveryTool(join(folder, 'wrong.json'), '--against', LIBRARY, '--json');
  const rejections = stdout
    .trim()
    .split('\n')
    .map((line) => JSON.parse(line));
  assert.deepEqual(rejections.map(({ by, tool, pass }) => `${by} ${tool} ${pass}`).sort(), [
    'Prism add_book optional',
    'Prism add_book required',
    'Prism add_scan required',
    'Prism find_shelves optional',
    'Prism find_shelves required',
    'Prism lend_book required',
    'Prism list_loans optional',
    'Prism list_loans required',
    'Prism search_books optional',
    'Prism set_note optional',
    'Prism set_note required',
    'Prism set_shelves required',
  ]);
  for (const { reasons } of rejections) assert.match(reasons[0], /^Request /);
  assert.equal(code, 1);
});

test('arguments follow from the seed and the pass', () => {
  const schema = { type: 'object', required: ['a'], properties: { a: { pattern: '^[a-z]{12}$' }, b: { const: 1 } } };
  const generate = (seed, optional) => generateArguments(schema, { seed, optional });
  assert.deepEqual(generate('1', false), generate('1', false));
  assert.notDeepEqual(generate('1', false), generate('2', false));
  assert.deepEqual(Object.keys(generate('1', false)), ['a']);
  assert.deepEqual(Object.keys(generate('1', true)), ['a', 'b']);
});
