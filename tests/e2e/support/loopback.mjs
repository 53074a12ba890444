// A preload (`node --import`) for programs that listen on every interface. It binds them to loopback, and prints each port.

import { Server } from 'node:net';

// Giving `listen` a host would make it look the host up first, and these programs read their port as soon as it returns.
const prototype = /** @type {any} */ (Server.prototype);
const bind = prototype._listen2;
if (!bind) throw new Error('this version of Node cannot be kept on loopback');

/** @type {(address: string | null, port: number, family: number, ...rest: unknown[]) => void} */
prototype._listen2 = function (_address, port, _family, ...rest) {
  bind.call(this, '127.0.0.1', port, 4, ...rest);
  console.log(`http://127.0.0.1:${this.address().port}`);
};
