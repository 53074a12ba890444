// Remote MCP servers built on the official SDKs, with the same tools and behind one interface.

import { startPythonServer } from './python.mjs';
import { startTypeScriptServer } from './typescript.mjs';

/**
 * @typedef {object} Server
 * @property {string} url
 * @property {string[]} events what its tools saw: `called NAME`, and `cancelled NAME`
 * @property {() => Promise<void>} stop ends it without a goodbye, and with it all that it knows
 * @property {() => Promise<void>} resume starts it again on the same port
 */

/** @type {{name: string, version: string, start: () => Promise<Server>}[]} */
export const servers = [
  { name: 'TypeScript server', version: '2025-11-25', start: startTypeScriptServer },
  { name: 'Python server', version: '2026-07-28', start: startPythonServer },
];
