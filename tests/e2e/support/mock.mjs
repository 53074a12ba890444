// An HTTP server on a free loopback port that records what it is sent.

import { once } from 'node:events';
import { createServer } from 'node:http';
import { buffer } from 'node:stream/consumers';

/**
 * @typedef {{method: string, url: string, headers: import('node:http').IncomingHttpHeaders, body: Buffer}} Received
 * @typedef {{status?: number, type?: string, body?: string | Buffer}} Answer
 * @typedef {{url: string, received: Received[], stop: () => Promise<void>}} Mock
 */

/**
 * @param {import('node:http').Server} server
 * @param {number} [wanted] the port of a server that is started again
 * @returns {Promise<{url: string, stop: () => Promise<void>}>}
 */
export async function listen(server, wanted = 0) {
  await once(server.listen(wanted, '127.0.0.1'), 'listening');
  const { port } = /** @type {import('node:net').AddressInfo} */ (server.address());
  const stop = async () => {
    const closed = once(server.close(), 'close');
    server.closeAllConnections();
    await closed;
  };
  return { url: `http://127.0.0.1:${port}`, stop };
}

/**
 * @param {(request: Received) => Answer | Promise<Answer>} answer
 * @returns {Promise<Mock>}
 */
export async function startMock(answer) {
  /** @type {Received[]} */
  const received = [];
  const server = createServer({ maxHeaderSize: 1 << 20 }, async (incoming, response) => {
    try {
      const { method = '', url = '', headers } = incoming;
      const request = { method, url, headers, body: await buffer(incoming) };
      received.push(request);
      const { status = 200, type = 'application/json', body } = await answer(request);
      response.writeHead(status, { 'content-type': type }).end(body);
    } catch (error) {
      response.writeHead(502, { 'content-type': 'text/plain' }).end(String(error));
    }
  });
  return { ...(await listen(server)), received };
}
