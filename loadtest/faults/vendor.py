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


@dataclass
class Vendor:
    arrived: Counter[int] = field(default_factory=Counter)
    # "hang" or "reset", for one call in four.
    fault: str = ""

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, asyncio.IncompleteReadError):
            while found := re.match(rb"POST /orders/(\d+) ", await reader.readuntil(b"\r\n\r\n")):
                number = int(found[1])
                self.arrived[number] += 1
                if self.fault and number % 4 == 0:
                    if self.fault == "hang":
                        await reader.read()
                    writer.get_extra_info("socket").setsockopt(
                        socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                    )
                    return
                body = b"order %d." % number
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))
