"""Stands between the replicas and PostgreSQL, to cut a connection in the middle of a commit."""

import asyncio
from contextlib import closing, suppress
from dataclasses import dataclass

from ..client import HOST

# The message of a simple query, after its length.
COMMIT = b"COMMIT\0"


@dataclass
class Relay:
    port: int
    # Whether the next commit is cut, and if so whether PostgreSQL gets it first.
    delivers_cut_commit: bool | None = None

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError):
            responses, asks = await asyncio.open_connection(HOST, self.port)
            back = asyncio.create_task(pour(responses, writer))
            with closing(asks):
                try:
                    while data := await reader.read(1 << 16):
                        if data.endswith(COMMIT) and self.delivers_cut_commit is not None:
                            asks.write(data if self.delivers_cut_commit else b"")
                            self.delivers_cut_commit = None
                            return
                        asks.write(data)
                        await asks.drain()
                finally:
                    back.cancel()


async def pour(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
