"""A modern server on the official Python SDK. It takes a port, prints the one it got, and then prints its events."""

import asyncio
import os
import socket
import sys
import threading
from typing import Annotated

import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp_types import CallToolResult, TextContent, ToolAnnotations
from pydantic import BaseModel, Field

server = MCPServer("python-fixture", version="1.0.0", log_level="WARNING")


class Sum(BaseModel):
    sum: int


def note(event: str) -> None:
    print(event, flush=True)


@server.tool("Echo-Text", description="Says the text back.", structured_output=False)
async def echo_text(text: str) -> str:
    note("called Echo-Text")
    return text


@server.tool("getLogo", description="Draws the logo.", annotations=ToolAnnotations(read_only_hint=True))
async def get_logo() -> Image:
    note("called getLogo")
    return Image(data=b"\x89PNG\r\n\x1a\n\x00\xff\xfe", format="png")


@server.tool("math.add", description="Adds two numbers.")
async def add(a: int, b: int) -> Sum:
    note("called math.add")
    return Sum(sum=a + b)


# The SDK refuses a modern call whose Mcp-Param-Region header does not match the argument.
@server.tool(description="Picks a depot.", structured_output=False)
async def route(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
    note("called route")
    return f"via {region}"


@server.tool(description="Always fails.")
async def jam() -> CallToolResult:
    note("called jam")
    return CallToolResult(content=[TextContent(text="out of paper")], is_error=True)


@server.tool(description="Reports three steps.", structured_output=False)
async def count(context: Context) -> str:
    note("called count")
    for step in (1, 2, 3):
        await context.report_progress(step, 3, f"step {step}")
    return "counted"


@server.tool(description="Takes two minutes.", structured_output=False)
async def stall() -> str:
    note("called stall")
    try:
        await asyncio.sleep(120)
    except asyncio.CancelledError:
        note("cancelled stall")
        raise
    return "done"


@server.tool(description="Names the owner of the token.", structured_output=False)
async def whoami() -> str:
    note("called whoami")
    return "nobody"


def end_with_parent() -> None:
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=end_with_parent, daemon=True).start()
    app = server.streamable_http_app()
    listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
    note(f"port {listener.getsockname()[1]}")
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run(sockets=[listener])
