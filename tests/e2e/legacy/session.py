"""Keeps the last official Python client of the legacy protocol connected, as support/session.py does the current."""

import asyncio
import json
import sys
from datetime import timedelta
from typing import Any

from mcp import ClientSession, McpError
from mcp.client.streamable_http import streamable_http_client
from mcp.shared._httpx_utils import create_mcp_http_client
from mcp.types import TextContent


async def text_of(session: ClientSession, call: dict[str, Any]) -> str:
    timeout = timedelta(seconds=call["seconds"]) if "seconds" in call else None
    try:
        result = await session.call_tool(call["name"], call["arguments"], read_timeout_seconds=timeout)
    except McpError as error:
        return str(error)
    return "".join(part.text for part in result.content if isinstance(part, TextContent))


async def serve(url: str, key: str) -> None:
    http = create_mcp_http_client(headers={"Authorization": f"Bearer {key}"})
    async with (
        http,
        streamable_http_client(url, http_client=http) as (reader, writer, _),
        ClientSession(reader, writer) as session,
    ):
        await session.initialize()
        await session.list_tools()
        print(json.dumps("connected"), flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            print(json.dumps(await text_of(session, json.loads(line))), flush=True)


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
