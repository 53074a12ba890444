"""FastMCP as a gateway: PORT URL SECRET DOCUMENT. With a document of `null`, the URL is an MCP server's."""

# Its packages are in an environment of their own.
# mypy: disable-error-code="import-not-found"

import json
import sys
from contextlib import AsyncExitStack

import httpx2
import uvloop
from fastmcp import Client, FastMCP
from fastmcp.server import create_proxy


async def serve(port: str, url: str, secret: str, document: str) -> None:
    async with AsyncExitStack() as stack:
        if spec := json.loads(document):
            client = httpx2.AsyncClient(base_url=url, headers={"Authorization": f"Bearer {secret}"})
            server = FastMCP.from_openapi(spec, client, validate_output=False, forward_client_headers=False)
        else:
            # A client that is already connected is used for every request.
            server = create_proxy(await stack.enter_async_context(Client(url, auth=secret)))
        await server.run_http_async(
            show_banner=False,
            host="127.0.0.1",
            port=int(port),
            json_response=True,
            stateless_http=True,
            uvicorn_config={"http": "httptools", "access_log": False},
        )


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
