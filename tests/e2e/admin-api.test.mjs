// Schemathesis tries every operation of the admin API's own document, with valid and invalid requests.

import assert from 'node:assert/strict';
import { writeFile } from 'node:fs/promises';
import { test } from 'node:test';

import { startGateway } from './support/gateway.mjs';
import { startMock } from './support/mock.mjs';
import { local, run } from './support/program.mjs';

const CHECKS = 'not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance';
const EXAMPLES = process.env.EXAMPLES ?? '5';
// Every name is that of a resource which is there, so that a request gets past the lookup.
const CONFIG = `[parameters]\n"path.ws" = "it"\n"path.name" = "it"\n`;

test('no request gets a 5xx, or an answer that the document does not describe', async (t) => {
  const mock = await startMock(() => ({ status: 404 }));
  const gateway = await startGateway({ flags: ['--allow-egress', new URL(mock.url).host, '--egress-proxy', mock.url] });
  t.after(() => gateway.stop().finally(mock.stop));
  const it = { openapi: { inline: { openapi: '3.1.0', paths: { '/a': { get: {} } } } }, base_url: mock.url };
  const children = {
    connections: { it },
    mcp_servers: { it: { url: mock.url, prefix: 'remote' } },
    skills: { it: { description: 'One', source: 'export default () => 1' } },
    agents: { it: { tools: ['*'] } },
    sites: { it: {} },
    webhooks: { it: { url: mock.url } },
    lead_lists: { it: { key_field: 'id' } },
  };
  await writeFile(`${gateway.folder}/schemathesis.toml`, CONFIG);

  // Deleting comes last, and a workspace's deletion last of all.
  const last = ['--include-operation-id', 'delete_workspace'];
  const deletes = ['--include-method', 'DELETE', '--exclude-operation-id', 'delete_workspace'];
  for (const part of [['--exclude-method', 'DELETE'], deletes, last]) {
    await gateway.admin('POST', 'apply', { data_apis: { it }, workspaces: { it: children } });
    const options = ['--checks', CHECKS, '--max-examples', EXAMPLES, '--seed', '1', '--generation-database', 'none'];
    options.push('--phases', process.env.PHASES ?? 'fuzzing', '--suppress-health-check', 'all', ...part);
    const { code, stdout } = await run(
      local('.venv/bin/schemathesis'),
      ['run', `${gateway.url}/openapi.json`, '--header', `Authorization: Bearer ${gateway.token}`, ...options],
      { cwd: gateway.folder, env: { SCHEMATHESIS_HOOKS: local('support/schemathesis_hooks.py'), MOCK_URL: mock.url } },
    );
    assert.equal(code, 0, stdout);
    t.diagnostic(stdout.match(/\d+ generated.*/)[0]);
  }
  assert.doesNotMatch(gateway.log(), /panicked|a request failed/);
});
