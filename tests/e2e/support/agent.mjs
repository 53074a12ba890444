// A workspace with at most one connection or remote MCP server, and an agent that has all of its tools.

export const PREFIX = 'connection_x_';

/**
 * @typedef {{name: string, inputSchema: any}} Tool
 * @typedef {{content: any[], isError?: boolean}} Result
 * @typedef {object} Agent
 * @property {string} id
 * @property {string} url
 * @property {string} key
 * @property {string} workspace its path in the admin API
 * @property {string} connection the path of its connection or MCP server in the admin API
 * @property {() => Promise<Tool[]>} tools those of the connection
 * @property {(name: string, args?: unknown) => Promise<Result>} call
 */

let workspaces = 0;

/**
 * @param {import('./gateway.mjs').Gateway} gateway
 * @param {{base_url: string} & Record<string, unknown>} settings `base_url` is required, since specs name real hosts
 * @param {Record<string, unknown>} [config] of the agent
 * @returns {Promise<Agent>}
 */
export const deployAgent = (gateway, settings, config = {}) =>
  deploy(gateway, 'connections/x', settings, PREFIX, config);

/**
 * @param {import('./gateway.mjs').Gateway} gateway
 * @param {({url: string} | {command: string}) & {prefix?: ''} & Record<string, unknown>} settings of the MCP server, whose slug is `far`
 * @param {Record<string, unknown>} [config] of the agent
 * @returns {Promise<Agent>}
 */
export const deployRemoteAgent = (gateway, settings, config = {}) =>
  deploy(gateway, 'mcp-servers/far', settings, settings.prefix ?? 'far_', config);

/**
 * @param {import('./gateway.mjs').Gateway} gateway
 * @param {string} source its path below the workspace
 * @param {Record<string, unknown>} settings
 * @param {string} prefix of its tools
 * @param {Record<string, unknown>} config
 * @returns {Promise<Agent>}
 */
async function deploy(gateway, source, settings, prefix, config) {
  const workspace = `workspaces/w${++workspaces}`;
  const connection = `${workspace}/${source}`;
  await gateway.admin('PUT', workspace, {});
  await gateway.admin('PUT', connection, settings);
  const agent = { tools: [`${prefix}*`], ...config };
  const { id, mcp_url: url, key } = await gateway.admin('PUT', `${workspace}/agents/a`, agent);

  const ask = asking(url, key);
  /** @param {Tool} tool */
  const isOurs = (tool) => tool.name.startsWith(prefix);
  return {
    id,
    url,
    key,
    workspace,
    connection,
    tools: async () => (await ask('tools/list', {})).tools.filter(isOurs),
    call: (name, args = {}) => ask('tools/call', { name, arguments: args }),
  };
}

/**
 * An agent with only built-in tools, as a function that calls one and gives its parsed result, or throws.
 * @param {import('./gateway.mjs').Gateway} gateway
 * @param {Record<string, unknown>} config of the agent
 * @param {Record<string, unknown>} [settings] of its workspace
 * @returns {Promise<(name: string, args: unknown) => Promise<any>>}
 */
export async function deployBuiltIn(gateway, config, settings = {}) {
  const { keys } = await gateway.admin('PUT', `workspaces/w${++workspaces}`, { ...settings, agents: { a: config } });
  const ask = asking(keys[0].mcp_url, keys[0].key);
  return async (name, args) => {
    const { content, isError } = await ask('tools/call', { name, arguments: args });
    if (isError) throw new Error(`${name}: ${content[0].text}`);
    return JSON.parse(content[0].text);
  };
}

/** @type {(url: string, key: string) => (method: string, params: object) => Promise<any>} */
const asking = (url, key) => async (method, params) => {
  const headers = { authorization: `Bearer ${key}`, 'content-type': 'application/json' };
  const body = JSON.stringify({ jsonrpc: '2.0', id: 1, method, params });
  const response = await fetch(url, { method: 'POST', headers, body });
  const text = await response.text();
  const result = response.ok && JSON.parse(text).result;
  if (!result) throw new Error(`${method}: ${response.status} ${text}`);
  return result;
};

/**
 * @param {Result} result
 * @returns {{code: string, message: string, status?: number, body?: string} | undefined}
 */
export const failureOf = (result) => (result.isError ? JSON.parse(result.content[0].text).error : undefined);
