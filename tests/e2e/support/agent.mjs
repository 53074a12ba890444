// A workspace with one connection, and an agent that has all of its tools.

export const PREFIX = 'connection_x_';

/**
 * @typedef {{name: string, inputSchema: any}} Tool
 * @typedef {{content: any[], isError?: boolean}} Result
 * @typedef {object} Agent
 * @property {string} id
 * @property {string} url
 * @property {string} key
 * @property {string} workspace its path in the admin API
 * @property {string} connection its path in the admin API
 * @property {() => Promise<Tool[]>} tools those of the connection
 * @property {(name: string, args?: unknown) => Promise<Result>} call
 */

let workspaces = 0;

/**
 * @param {import('./gateway.mjs').Gateway} gateway
 * @param {{base_url: string} & Record<string, unknown>} settings `base_url` is required, since specs name real hosts
 * @returns {Promise<Agent>}
 */
export async function deployAgent(gateway, settings) {
  const workspace = `workspaces/w${++workspaces}`;
  const connection = `${workspace}/connections/x`;
  await gateway.admin('PUT', workspace, {});
  await gateway.admin('PUT', connection, settings);
  const { id, mcp_url: url, key } = await gateway.admin('PUT', `${workspace}/agents/a`, { tools: [`${PREFIX}*`] });

  /** @type {(method: string, params: object) => Promise<any>} */
  const ask = async (method, params) => {
    const headers = { authorization: `Bearer ${key}`, 'content-type': 'application/json' };
    const body = JSON.stringify({ jsonrpc: '2.0', id: 1, method, params });
    const response = await fetch(url, { method: 'POST', headers, body });
    const text = await response.text();
    const result = response.ok && JSON.parse(text).result;
    if (!result) throw new Error(`${method}: ${response.status} ${text}`);
    return result;
  };
  /** @param {Tool} tool */
  const isOurs = (tool) => tool.name.startsWith(PREFIX);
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
 * @param {Result} result
 * @returns {{code: string, message: string, status?: number, body?: string} | undefined}
 */
export const failureOf = (result) => (result.isError ? JSON.parse(result.content[0].text).error : undefined);
