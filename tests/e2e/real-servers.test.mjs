// Published MCP servers behind toolgate. Those with a `command` run in the default sandbox.

import assert from 'node:assert/strict';
import { mkdir, mkdtemp, readdir, readFile, rm, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { after, before, describe, test } from 'node:test';

import manifest from './package.json' with { type: 'json' };
import { startEverything } from './servers/everything.mjs';
import { deployRemoteAgent } from './support/agent.mjs';
import { clients, legacyPython } from './support/clients.mjs';
import { startGateway } from './support/gateway.mjs';
import { until } from './support/poll.mjs';
import { local, run } from './support/program.mjs';
import { registries } from './support/registries.mjs';
import { generations } from './support/sessions.mjs';

const NPM_VERSION = manifest.devDependencies['@modelcontextprotocol/server-everything'];
const PYPI_VERSION = '2026.10.19';
const APP_VERSION = '2.0.3';
const EVERYTHING = { prompts: ['far_*'], resources: ['far'], sampling: true };

let gateway, downloads, folder;
before(async () => {
  downloads = await registries();
  gateway = await startGateway({ flags: ['--allow-egress', '127.0.0.0/8', ...downloads.flags] });
  folder = await mkdtemp(join(tmpdir(), 'toolgate-real-servers-'));
});
after(async () => {
  await gateway?.stop();
  if (folder) await rm(folder, { recursive: true });
});

const npx = (name, version, ...args) => ({
  command: 'npx',
  args: ['-y', `@modelcontextprotocol/${name}@${version}`, ...args],
  env: downloads.npx,
});
const uvx = (name, ...args) => ({
  command: local('.venv/bin/uvx'),
  args: [`${name}@${PYPI_VERSION}`, ...args],
  env: downloads.uvx,
});

/** A first start downloads the server, which can take longer than the write waits. */
async function deploy(settings, config) {
  const agent = await deployRemoteAgent(gateway, settings, config);
  const health = async () => (await gateway.admin('GET', agent.connection)).health;
  await until('the first health check', async () => (await health()).status !== 'unknown', 120);
  assert.equal((await health()).status, 'ok', JSON.stringify(await health()));
  return agent;
}
/** Ends the server's process. */
const remove = (agent) => agent && gateway.admin('DELETE', agent.workspace);

function textOf(result) {
  assert.ok(result.content && !result.isError, JSON.stringify(result));
  return result.content.map(({ text }) => text).join('\n');
}

for (const transport of ['stdio', 'sse', 'streamableHttp']) {
  describe(`server-everything over ${transport}`, () => {
    let server, agent;
    before(async () => {
      if (transport !== 'stdio') server = await startEverything(transport);
      agent = await deploy(server ? { url: server.url } : npx('server-everything', NPM_VERSION), EVERYTHING);
    });
    after(async () => {
      await remove(agent);
      await server?.stop();
    });

    for (const { name, drive } of clients) {
      test(`tools and progress: ${name}`, async () => {
        const { tools, outcomes, progress } = await drive(agent, [
          { name: 'far_echo', arguments: { message: 'Café\n🚲' } },
          { name: 'far_get_structured_content', arguments: { location: 'Chicago' } },
          { name: 'far_get_tiny_image', arguments: {} },
          { name: 'far_trigger_long_running_operation', arguments: { duration: 0.3, steps: 3 }, progress: true },
        ]);
        const [echo, weather, image, operation] = outcomes;
        assert.deepEqual(tools.find(({ name }) => name === 'far_get_sum').inputSchema.required, ['a', 'b']);
        assert.equal(textOf(echo), 'Echo: Café\n🚲');
        assert.deepEqual(weather.structuredContent, JSON.parse(textOf(weather)));
        assert.partialDeepStrictEqual(image.content, [{ type: 'image', mimeType: 'image/png' }]);
        assert.match(textOf(operation), /completed/);
        assert.deepEqual(
          progress.map((step) => `${step.progress} of ${step.total}`),
          ['1 of 3', '2 of 3', '3 of 3'],
        );
      });
    }

    for (const { name, version, connect } of generations) {
      describe(name, () => {
        const marked = (path) => `toolgate://far/demo://resource/${path}`;
        async function open(t, options) {
          const session = await connect(agent, options);
          t.after(session.close);
          return session;
        }
        /** A session that gives `answer` to every question, and keeps the questions in `asked`. */
        async function answering(t, capabilities, answer) {
          const asked = [];
          const handler = (params) => (asked.push(params), answer);
          const session = await open(t, { capabilities, [capabilities.sampling ? 'sample' : 'elicit']: handler });
          return { ...session, asked };
        }

        test('prompts', async (t) => {
          const { client } = await open(t);
          assert.deepEqual((await client.listPrompts()).prompts.map(({ name }) => name).sort(), [
            'far_args-prompt',
            'far_completable-prompt',
            'far_resource-prompt',
            'far_simple-prompt',
          ]);
          const get = async (name, args) => (await client.getPrompt({ name, arguments: args })).messages;
          assert.match((await get('far_args-prompt', { city: 'Zürich' }))[0].content.text, /Zürich/);
          const embedding = await get('far_resource-prompt', { resourceType: 'Text', resourceId: '4' });
          assert.equal(embedding.at(-1).content.resource.uri, marked('dynamic/text/4'));
          await assert.rejects(get('far_args-prompt', {}), { code: -32602 });
        });

        test('completion', async (t) => {
          const { client } = await open(t);
          const values = async (ref, name, value, context) =>
            (await client.complete({ ref, argument: { name, value }, context })).completion.values;
          const prompt = { type: 'ref/prompt', name: 'far_completable-prompt' };
          assert.deepEqual(await values(prompt, 'department', 'Eng'), ['Engineering']);
          assert.deepEqual(await values(prompt, 'name', 'A', { arguments: { department: 'Engineering' } }), ['Alice']);
          const template = { type: 'ref/resource', uri: marked('dynamic/text/{resourceId}') };
          assert.deepEqual(await values(template, 'resourceId', '7'), ['7']);
        });

        test('resources', async (t) => {
          const { client } = await open(t);
          const uri = marked('static/document/features.md');
          assert.partialDeepStrictEqual((await client.listResources()).resources, [{ uri }]);
          const text = await readFile(
            local('node_modules/@modelcontextprotocol/server-everything/dist/docs/features.md'),
            'utf8',
          );
          assert.deepEqual((await client.readResource({ uri })).contents, [{ uri, mimeType: 'text/markdown', text }]);
        });

        test('templates', async (t) => {
          const { client } = await open(t);
          const { resourceTemplates } = await client.listResourceTemplates();
          const uris = resourceTemplates.map(({ uriTemplate }) => uriTemplate.replace('{resourceId}', '9')).sort();
          assert.deepEqual(uris, [marked('dynamic/blob/9'), marked('dynamic/text/9')]);
          const [blob, text] = await Promise.all(
            uris.map(async (uri) => (await client.readResource({ uri })).contents[0]),
          );
          assert.deepEqual([blob.uri, text.uri], uris);
          assert.match(atob(blob.blob), /^Resource 9:/);
          assert.match(text.text, /^Resource 9:/);
        });

        test('links in results lead back through toolgate', async (t) => {
          const { client, call } = await open(t);
          const links = (await call('far_get_resource_links', { count: 2 })).content.slice(1);
          const reference = await call('far_get_resource_reference', { resourceType: 'Text', resourceId: 3 });
          const uris = [...links, reference.content[1].resource].map(({ uri }) => uri);
          assert.deepEqual(
            uris,
            ['blob/1', 'text/2', 'text/3'].map((path) => marked(`dynamic/${path}`)),
          );
          for (const uri of uris) assert.equal((await client.readResource({ uri })).contents[0].uri, uri);
        });

        test('subscriptions', async (t) => {
          const { call, subscribe } = await open(t);
          const uri = marked(`dynamic/text/${version.replaceAll('-', '')}`);
          const updates = await subscribe(uri);
          assert.match(textOf(await call('far_toggle_subscriber_updates')), /^Started/);
          try {
            await until('an update', () => updates.length > 0, 12);
          } finally {
            await call('far_toggle_subscriber_updates');
          }
          assert.deepEqual([...new Set(updates)], [uri]);
        });

        test('form elicitation', async (t) => {
          const answer = { action: 'accept', content: { name: 'Ada Lovelace' } };
          const { call, asked } = await answering(t, { elicitation: { form: {} } }, answer);
          assert.match(textOf(await call('far_trigger_elicitation_request')), /Name: Ada Lovelace/);
          assert.deepEqual(
            asked.map(({ requestedSchema }) => requestedSchema.required),
            [['name']],
          );
        });

        test('URL elicitation', async (t) => {
          const { call, asked } = await answering(t, { elicitation: { url: {} } }, { action: 'accept' });
          const url = `${gateway.url}/never-opened`;
          assert.match(textOf(await call('far_trigger_url_elicitation', { url })), /User completed/);
          assert.deepEqual(
            asked.map((question) => [question.mode, question.url]),
            [['url', url]],
          );
        });

        test('URL elicitation that the server asks for with an error', async (t) => {
          const { call, asked } = await answering(t, { elicitation: { url: {} } }, { action: 'accept' });
          const url = `${gateway.url}/never-opened/${version}`;
          const trigger = () => call('far_trigger_url_elicitation', { url, errorPath: true });
          // A modern client is asked in a result, and calls again by itself.
          if (version !== '2026-07-28') {
            await assert.rejects(trigger(), (error) => {
              asked.push(...error.data.elicitations);
              return error.code === -32042;
            });
          }
          assert.match(textOf(await trigger()), /User completed/);
          assert.equal(asked.length, 2);
          assert.match(asked[0].message, /prerequisite/);
          assert.equal(asked[1].url, url);
        });

        test('sampling', async (t) => {
          const answer = { role: 'assistant', model: 'none', content: { type: 'text', text: 'Lisbon' } };
          const { call, asked } = await answering(t, { sampling: {} }, answer);
          assert.match(textOf(await call('far_trigger_sampling_request', { prompt: 'Name a city.' })), /Lisbon/);
          assert.equal(asked.length, 1);
          assert.match(asked[0].messages[0].content.text, /Name a city\./);
        });
      });
    }
  });
}

/** Runs `check` for each official client, with a function that makes calls as `[name, arguments]` and gives their results. */
function withEachClient(title, settings, check) {
  describe(title, () => {
    let agent;
    before(async () => (agent = await deploy(await settings())));
    after(() => remove(agent));
    for (const [index, { name, drive }] of [...clients, legacyPython].entries()) {
      const make = async (...calls) =>
        (
          await drive(
            agent,
            calls.map(([name, args]) => ({ name: `far_${name}`, arguments: args })),
          )
        ).outcomes;
      test(name, () => check(make, `client-${index}`));
    }
  });
}

withEachClient(
  'server-filesystem writes only where its sandbox lets it',
  async () => {
    const [notes, drafts] = [join(folder, 'notes'), join(folder, 'drafts')];
    await Promise.all([mkdir(notes), mkdir(drafts)]);
    await writeFile(join(notes, 'note.txt'), 'Café');
    return { ...npx('server-filesystem', NPM_VERSION, notes, drafts), sandbox: { read: [notes], write: [drafts] } };
  },
  async (make, name) => {
    const [read, written, refused] = await make(
      ['read_text_file', { path: join(folder, 'notes/note.txt') }],
      ['write_file', { path: join(folder, 'drafts', name), content: 'Nord' }],
      ['write_file', { path: join(folder, 'notes', name), content: 'Nord' }],
    );
    assert.equal(textOf(read), 'Café');
    assert.match(textOf(written), /wrote/);
    assert.equal(await readFile(join(folder, 'drafts', name), 'utf8'), 'Nord');
    assert.match(refused.content[0].text, /EROFS|EACCES/);
    assert.deepEqual(await readdir(join(folder, 'notes')), ['note.txt']);
  },
);

withEachClient(
  'server-memory keeps a graph in its home',
  () => npx('server-memory', NPM_VERSION),
  async (make, name) => {
    const entities = [{ name, entityType: 'client', observations: ['speaks MCP'] }];
    const [, opened] = await make(['create_entities', { entities }], ['open_nodes', { names: [name] }]);
    assert.deepEqual(JSON.parse(textOf(opened)).entities, entities);
  },
);

withEachClient(
  'mcp-server-time converts a time',
  () => uvx('mcp-server-time'),
  async (make) => {
    const [result] = await make([
      'convert_time',
      { source_timezone: 'UTC', time: '12:00', target_timezone: 'Asia/Tokyo' },
    ]);
    assert.match(JSON.parse(textOf(result)).target.datetime, /T21:00:00\+09:00$/);
  },
);

async function git(...args) {
  const { code, stdout, stderr } = await run('git', args, { cwd: join(folder, 'repository') });
  assert.equal(code, 0, stderr);
  return stdout.trim();
}

withEachClient(
  'mcp-server-git commits to a repository',
  async () => {
    const repository = join(folder, 'repository');
    await mkdir(repository);
    await git('init');
    await git('-c', 'user.name=Ada', '-c', 'user.email=ada@example.com', 'commit', '--allow-empty', '-m', 'Start');
    return { ...uvx('mcp-server-git', '--repository', repository), sandbox: { write: [repository] } };
  },
  async (make, name) => {
    const repo_path = join(folder, 'repository');
    await writeFile(join(repo_path, name), 'Café');
    const [, , log] = await make(
      ['git_add', { repo_path, files: [name] }],
      ['git_commit', { repo_path, message: `Add ${name}` }],
      ['git_log', { repo_path, max_count: 1 }],
    );
    assert.match(textOf(log), new RegExp(`Add ${name}`));
    assert.equal(await git('show', `HEAD:${name}`), 'Café');
  },
);

describe('an MCP App', () => {
  const mimeType = 'text/html;profile=mcp-app';
  const capabilities = { extensions: { 'io.modelcontextprotocol/ui': { mimeTypes: [mimeType] } } };
  let agent;
  before(
    async () => (agent = await deploy(npx('server-basic-vanillajs', APP_VERSION, '--stdio'), { resources: ['far'] })),
  );
  after(() => remove(agent));

  for (const { name, connect } of generations) {
    test(`its tool names a page, which calls the tool by the server's own name: ${name}`, async (t) => {
      const { client, call, close } = await connect(agent, { capabilities });
      t.after(close);
      const { tools } = await client.listTools();
      const uri = tools.find(({ name }) => name === 'far_get_time')._meta.ui.resourceUri;
      assert.equal(uri, 'ui://toolgate/far/get-time/mcp-app.html');
      const [page] = (await client.readResource({ uri })).contents;
      assert.deepEqual([page.uri, page.mimeType], [uri, mimeType]);
      assert.match(page.text, /^<!DOCTYPE html>[^]*"get-time"[^]*<\/html>\s*$/i);
      const result = await call('get-time');
      assert.deepEqual(result.structuredContent, { time: textOf(result) });
    });
  }
});
