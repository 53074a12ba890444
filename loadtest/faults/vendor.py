"""The upstream. It counts each call's arrivals, and on request hangs or resets."""

import asyncio
import re
import socket
import struct
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, field

SECRET = "sk_faults_9d1c7b3e5a2f4e6c8b0a"
DOCUMENT: dict[str, object] = {"openapi": "3.1.0", "paths": {"/orders/{id}": {"post": {"operationId": "order"}}}}
# The first reaches it directly, and the second through nginx, over TLS and HTTP/2.
TOOLS = ("data_shop_order", "data_secure_order")
# The writes that take long enough for a client to give up.
SLOW, SLOW_SECONDS = ("keyed", "hasty", "careful", "approved", "skill"), 0.3


@dataclass
class Vendor:
    arrived: Counter[str] = field(default_factory=Counter)
    # "hang" or "reset", for one call in four.
    fault: str = ""

    async def until_arrived(self, write: str) -> None:
        while not self.arrived[write]:
            await asyncio.sleep(0.02)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # The toolgate that hosts PostgreSQL outlives this server, so its idle connections end by a cancellation.
        with closing(writer), suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while found := re.match(rb"POST /orders/(\D*(\d+)\S*) ", await reader.readuntil(b"\r\n\r\n")):
                write, number = found[1].decode(), int(found[2])
                self.arrived[write] += 1
                if self.fault and number % 4 == 0:
                    if self.fault == "hang":
                        await reader.read()
                    writer.get_extra_info("socket").setsockopt(
                        socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                    )
                    return
                if write.startswith(SLOW):
                    await asyncio.sleep(SLOW_SECONDS)
                body = b"order %s." % found[1]
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))
