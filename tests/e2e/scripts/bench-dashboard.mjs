// Times the overview and an agent's page with 100,000 usage rows and with 10 million, by turns. It needs psql.
// The rows are made in SQL: spread evenly over 30 days, 5 agents and 20 tools, and summed by the hour as the gateway does.

import { readFile } from 'node:fs/promises';

import { startGateway } from '../support/gateway.mjs';
import { run } from '../support/program.mjs';
import { byTurns } from '../support/turns.mjs';

const paths = Array.from({ length: 20 }, (_, n) => [`/${n}`, { get: { operationId: `op${n}` } }]);
const WORKSPACE = {
  connections: {
    x: { openapi: { inline: { openapi: '3.1.0', paths: Object.fromEntries(paths) } }, base_url: 'http://127.0.0.1:9' },
  },
  agents: Object.fromEntries([0, 1, 2, 3, 4].map((n) => [`a${n}`, { tools: ['*'] }])),
};

const fill = (/** @type {number} */ rows) => `
  SELECT ensure_usage_partition(current_date - back) FROM generate_series(-1, 31) back;
  INSERT INTO usage_logs SELECT gen_random_uuid(), workspace, now() - interval '30 days' * (1 - n / ${rows}.0), 1, 1, 'x', 'success',
      jsonb_build_object('tool_name', 'connection_x_op' || n / 5 % 20, 'deployed_agent_id', agents[n % 5 + 1])
    FROM (SELECT workspace_id, array_agg(id) FROM resources WHERE kind = 'agent' GROUP BY 1) w(workspace, agents), generate_series(1, ${rows}) n;
  INSERT INTO usage_hourly SELECT workspace_id, date_trunc('hour', created_at), (metadata ->> 'deployed_agent_id')::uuid,
      metadata ->> 'tool_name', count(*), 0, count(*), count(*), count(*) || array_fill(0::bigint, ARRAY[26]), max(created_at)
    FROM usage_logs GROUP BY 1, 2, 3, 4;
  VACUUM ANALYZE;
  CHECKPOINT;`;

/**
 * @param {import('../support/gateway.mjs').Gateway} gateway
 * @param {number} rows
 */
async function prepare({ admin, folder, token, url }, rows) {
  await admin('PUT', 'workspaces/w', WORKSPACE);
  const port = (await readFile(`${folder}/postgres/postmaster.pid`, 'utf8')).split('\n')[3];
  const env = { PGPASSWORD: (await readFile(`${folder}/postgres-password`, 'utf8')).trim() };
  const server = `postgres://toolgate@127.0.0.1:${port}/postgres`;
  const { code, stderr } = await run('psql', ['--no-psqlrc', '--set=ON_ERROR_STOP=1', server], {
    input: fill(rows),
    env,
  });
  const { calls } = (await admin('GET', 'workspaces/w/usage/totals')).items[0] ?? {};
  if (code !== 0 || calls !== rows) throw new Error(`${calls} rows were made: ${stderr}`);

  const form = { method: 'POST', headers: { origin: url }, body: `token=${token}` };
  const signedIn = await fetch(`${url}/dashboard/sign-in`, { ...form, redirect: 'manual' });
  const headers = { cookie: signedIn.headers.getSetCookie()[0].split(';')[0] };
  return async (/** @type {string} */ page) => {
    const html = await (await fetch(`${url}/dashboard/${page}`, { headers })).text();
    if (!html.includes('connection_x_op')) throw new Error(`${page} shows no tool`);
  };
}

const gateways = [await startGateway(), await startGateway()];
try {
  const openers = [await prepare(gateways[0], 100_000), await prepare(gateways[1], 10_000_000)];
  for (const page of ['', '?range=30d', 'agents/a0', 'agents/a0?range=30d']) {
    const [few, many] = await byTurns(21, ...openers.map((open) => () => open(page)));
    console.log(`/dashboard/${page}: ${many.toFixed(0)} ms beside ${few.toFixed(0)} ms, ${(many / few).toFixed(2)}x`);
    if (many > 2 * few) process.exitCode = 1;
  }
} finally {
  await Promise.all(gateways.map((gateway) => gateway.stop()));
}
