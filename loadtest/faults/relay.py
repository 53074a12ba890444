"""Stands between the replicas and PostgreSQL, to cut a connection in the middle of a commit."""

import asyncio
import re
from contextlib import closing, suppress
from dataclasses import dataclass

from ..client import HOST

# The message of a simple query, after its length.
COMMIT = b"COMMIT\0"
# The recorded result of a plain call.
USAGE_ROW = re.compile(rb"order \d+\.")


@dataclass
class Relay:
    port: int
    # Whether commits are cut, up to the next one of usage rows, and if so whether PostgreSQL gets them first.
    delivers_cut_commit: bool | None = None

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError):
            responses, asks = await asyncio.open_connection(HOST, self.port)
            back = asyncio.create_task(pour(responses, writer))
            has_usage = False
            with closing(asks):
                try:
                    while data := await reader.read(1 << 16):
                        has_usage = has_usage or bool(USAGE_ROW.search(data))
                        if data.endswith(COMMIT) and self.delivers_cut_commit is not None:
                            asks.write(data if self.delivers_cut_commit else b"")
                            if has_usage:
                                self.delivers_cut_commit = None
                            return
                        has_usage = has_usage and not data.endswith(COMMIT)
                        asks.write(data)
                        await asks.drain()
                finally:
                    back.cancel()


async def pour(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
