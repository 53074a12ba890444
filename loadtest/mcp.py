"""Requests to an agent's endpoint, as a client of the modern protocol sends them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from .client import Request, compact

VERSION = "2026-07-28"
REQUEST_ID = 17
META = {
    "io.modelcontextprotocol/protocolVersion": VERSION,
    "io.modelcontextprotocol/clientInfo": {"name": "toolgate-loadtest", "version": "1.0.0"},
    "io.modelcontextprotocol/clientCapabilities": {},
}


@dataclass(frozen=True)
class Agent:
    path: str
    key: str

    @classmethod
    def of(cls, created: Mapping[str, str]) -> Self:
        return cls(urlsplit(created["mcp_url"]).path, created["key"])

    def list_tools(self) -> Request:
        return self.request("tools/list", {})

    def call(self, tool: str, arguments: object) -> Request:
        return self.request("tools/call", {"name": tool, "arguments": arguments}).with_header("Mcp-Name", tool)

    def request(self, method: str, params: Mapping[str, object]) -> Request:
        headers = {
            "Authorization": f"Bearer {self.key}",
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
            "User-Agent": "toolgate-loadtest/1.0.0",
            "MCP-Protocol-Version": VERSION,
            "Mcp-Method": method,
        }
        message = {"jsonrpc": "2.0", "id": REQUEST_ID, "method": method, "params": {**params, "_meta": META}}
        return Request("POST", self.path, headers, compact(message))
