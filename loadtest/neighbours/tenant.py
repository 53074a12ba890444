"""A workspace with its own key, agent, connection, database and list of leads."""

from dataclasses import dataclass
from typing import Self

from .. import mcp, shop_api
from ..client import HOST, Request, Response, compact
from ..gateway import Gateway
from ..scenarios import RATE_LIMIT, expect

CALL_TOOL = shop_api.CALL_TOOL.replace("data_", "connection_", 1)
LARGE_TOOL = shop_api.LARGE_TOOL.replace("data_", "connection_", 1)


@dataclass(frozen=True)
class Tenant:
    gateway: Gateway
    slug: str
    id: str
    key: str
    agent: mcp.Agent

    @classmethod
    def create(cls, gateway: Gateway, slug: str, upstream_port: int) -> Self:
        source = {
            "openapi": {"inline": shop_api.document(shop_api.NOUNS)},
            "base_url": f"http://{HOST}:{upstream_port}/v1",
            "auth": {"type": "bearer", "secret": shop_api.SECRET},
        }
        bot = {
            "tools": ["connection_shop_*"],
            "always_ask": ["agnt_credits_balance"],
            "approval_wait_seconds": 0,
            "workspace_db": {"enabled": True},
            "max_result_kb": 2_048,
            "rate_limit": RATE_LIMIT,
        }
        workspace = {
            "features": ["prospector"],
            "connections": {"shop": source},
            "lead_lists": {"people": {"key_field": "id"}},
            "agents": {"bot": bot},
        }
        created = gateway.admin("PUT", f"workspaces/{slug}", workspace)
        key = gateway.admin("POST", f"workspaces/{slug}/keys", {"scope": "workspace"})["key"]
        agent = mcp.Agent.of(created["keys"][0])
        migration = {"name": "notes", "sql": "CREATE TABLE notes (n int)"}
        response = agent.call("agnt_db_apply_migration", migration).send(gateway.server.address)
        expect(b'"isError":false' in response.body, "a new table", response)
        return cls(gateway, slug, created["id"], key, agent)

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"}

    def request(self, method: str, path: str, body: object = None) -> Request:
        target = f"/admin/v1/workspaces/{self.slug}/{path}"
        return Request(method, target, self.headers(), b"" if body is None else compact(body))

    def admin(self, method: str, path: str, body: object = None) -> Response:
        return self.request(method, path, body).send(self.gateway.server.address)
