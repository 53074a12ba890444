"""The remote MCP server that an agent uses: the shop's order call as a tool, in the modern protocol."""

from . import mcp, shop_api
from .client import compact

SLUG = "orders"
PATH = "/mcp"
OWN_TOOL = "Create-Order"
CALL_TOOL = "orders_create_order"

TOOL = {
    "name": OWN_TOOL,
    "description": "Create a customer's order",
    "inputSchema": shop_api.record(["store_id", "body"], store_id=shop_api.ID, **shop_api.OPTIONS, body=shop_api.DRAFT),
}
SERVER = {"name": "shop-orders", "version": "1.0.0"}
# Every result of a modern server has these. The gateway must take the server's name out.
COMMON = {
    "resultType": "complete",
    "_meta": {"io.modelcontextprotocol/serverInfo": SERVER},
}
CACHING = {"ttlMs": 3_600_000, "cacheScope": "private"}
RESULTS: dict[str, shop_api.Json] = {
    # For peers that speak only the legacy protocol to their backends.
    "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": SERVER},
    "ping": {},
    "server/discover": {"supportedVersions": [mcp.VERSION], "capabilities": {"tools": {}}, **CACHING},
    "tools/list": {"tools": [TOOL], **CACHING},
    "tools/call": {"content": shop_api.content(shop_api.RESPONSE), "isError": False},
}

NO_METHOD = '{"jsonrpc":"2.0","id":$rpc_id,"error":{"code":-32601,"message":"no such method"}}'


def response(method: str, request_id: str) -> str:
    """`request_id` goes in as it is, so it can be a variable of nginx's."""
    return f'{{"jsonrpc":"2.0","id":{request_id},"result":{compact({**RESULTS[method], **COMMON}).decode()}}}'
