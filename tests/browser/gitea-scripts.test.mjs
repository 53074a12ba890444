// Counts a real Gitea's open issues by label, with plain calls and with one script. `docs/guides/scripts.md` has the script and the figures.

import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { describe, test } from 'node:test';

import { callAs, useDashboard } from './dashboard-support.mjs';
import { startGitea } from './gitea-support.mjs';

const ISSUES = Number(process.env.GITEA_ISSUES ?? 200);
const LABELS = ['bug', 'billing', 'docs', 'feature', 'question'];
const LIST = 'connection_git_issue_list_issues';
const GUIDE = readFileSync(new URL('../../docs/guides/scripts.md', import.meta.url), 'utf8');
const tokensIn = ({ content }) => Math.ceil(content.reduce((sum, { text }) => sum + Buffer.byteLength(text), 0) / 4);

describe('a script at a real Gitea', () => {
  const fixture = useDashboard();

  test('counts the open issues by label in under 2,000 tokens', { timeout: 600_000 }, async (t) => {
    const gitea = await startGitea(t, []);
    await gitea.post('user/repos', { name: 'orders' });
    const ids = [];
    for (const name of LABELS) ids.push((await gitea.post('repos/owner/orders/labels', { name, color: '#ee0701' })).id);
    const expected = {};
    for (let number = 0; number < ISSUES; number++) {
      const [label, closed] = [(number * number) % 7 % LABELS.length, number % 10 === 9];
      await gitea.post('repos/owner/orders/issues', { title: `Order ${number} is late`, body: 'The parcel has not left the warehouse.', labels: [ids[label]], closed });
      if (!closed) expected[LABELS[label]] = (expected[LABELS[label]] ?? 0) + 1;
    }
    const git = { openapi: { url: `${gitea.url}/swagger.v1.json` }, auth: { type: 'bearer', secret: gitea.token } };
    const agents = { coder: { tools: [LIST], writes: 'deny', code_execution: { enabled: true, scripts: true } } };
    const { keys: [agent] } = await fixture.gateway.admin('PUT', 'workspaces/acme', { connections: { git }, agents });

    const result = await callAs(agent, 'agnt_typescript_run', { code: /```ts\n(.*?)```/s.exec(GUIDE)[1] });
    assert.deepEqual(JSON.parse(result.content[0].text).result, expected);
    const declarations = await callAs(agent, 'agnt_typescript_declarations', { tools: [LIST] });
    assert.ok(tokensIn(result) + tokensIn(declarations) < 2_000);

    const plain = { calls: 0, tokens: 0 };
    for (let issues = [null]; issues.length > 0; ) {
      const page = await callAs(agent, LIST, { owner: 'owner', repo: 'orders', state: 'open', limit: 50, page: ++plain.calls });
      plain.tokens += tokensIn(page);
      issues = JSON.parse(page.content[0].text);
      assert.ok(Array.isArray(issues));
    }
    t.diagnostic(`${ISSUES} issues: ${plain.calls} plain calls give ${plain.tokens} tokens, the script ${tokensIn(result)}, and the declarations ${tokensIn(declarations)}`);
  });
});
