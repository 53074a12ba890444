// The suite sends no key, so this adds one. It works on bytes: an HTTP proxy would tidy the headers under test.

import { once, setMaxListeners } from 'node:events';
import { connect, createServer } from 'node:net';
import { pipeline } from 'node:stream/promises';

/** The suite does not pipeline, so each request starts a chunk. */
const REQUEST_LINE = /^[A-Z]+ (\S+) HTTP\/1\.1\r\n/;

/**
 * @typedef {object} Proxy
 * @property {string} url
 * @property {(agent: {url: string, key: string}) => string} expose gives a keyless URL for an agent of the one gateway
 * @property {() => Promise<void>} stop
 */

/** @returns {Promise<Proxy>} */
export async function startProxy() {
  /** @type {Map<string, string>} */
  const keys = new Map();
  const stopping = new AbortController();
  setMaxListeners(0, stopping.signal);
  let gatewayPort = 0;

  /** @param {AsyncIterable<Buffer>} chunks */
  async function* withKeys(chunks) {
    for await (const chunk of chunks) {
      const keyed = chunk
        .toString('latin1')
        .replace(REQUEST_LINE, (line, path) => `${line}Authorization: Bearer ${keys.get(path)}\r\n`);
      yield Buffer.from(keyed, 'latin1');
    }
  }
  const server = createServer({ noDelay: true }, (client) => {
    const gateway = connect({ host: '127.0.0.1', port: gatewayPort, noDelay: true });
    // Either side may hang up at any time, and the pipeline then closes the other.
    pipeline(client, withKeys, gateway, client, { signal: stopping.signal }).catch(() => {});
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  const url = `http://127.0.0.1:${/** @type {import('node:net').AddressInfo} */ (server.address()).port}`;

  return {
    url,
    expose(agent) {
      const { port, pathname } = new URL(agent.url);
      gatewayPort = Number(port);
      keys.set(pathname, agent.key);
      return url + pathname;
    },
    async stop() {
      const closed = once(server.close(), 'close');
      stopping.abort();
      await closed;
    },
  };
}
