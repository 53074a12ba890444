"""Keeps the official Python client connected for callers.mjs: each line in is a call, and each line out its text."""

import asyncio
import json
import sys
from typing import Any

from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from mcp.shared._httpx_utils import create_mcp_http_client
from mcp.types import TextContent


async def text_of(client: Client, call: dict[str, Any]) -> str:
    try:
        result = await client.call_tool(call["name"], call["arguments"], read_timeout_seconds=call.get("seconds"))
    except MCPError as error:
        return str(error)
    return "".join(part.text for part in result.content if isinstance(part, TextContent))


async def serve(url: str, key: str) -> None:
    # It has the timeouts of a transport that is given no HTTP client.
    http = create_mcp_http_client(headers={"Authorization": f"Bearer {key}"})
    async with http, Client(streamable_http_client(url, http_client=http)) as client:
        await client.list_tools()
        print(json.dumps("connected"), flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            print(json.dumps(await text_of(client, json.loads(line))), flush=True)


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
