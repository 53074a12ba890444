"""What each server is asked, and what it must answer.

nginx gets the bytes that toolgate gets, with two exceptions: a poll carries nginx's own ETag, and a list is a GET with
the same headers and body, because nginx serves no file to a POST. Before any load, one answer of each kind is held
against the config that should have produced it. wrk then compares every answer with that one, byte for byte.
"""

from dataclasses import dataclass, replace
from typing import Any

from . import Failure, mcp, nginx, shop_api, shop_server, shop_site
from .client import HOST, Answer
from .gateway import Gateway
from .ledger import CREDIT_CENTS, PRICE_CENTS, WORKSPACE, Ledger
from .processes import Bench
from .wrk import Side

# Every request takes a token, and none is refused.
RATE_LIMIT = {"per_second": 1_000_000, "burst": 2_000_000}


@dataclass(frozen=True)
class Scenario:
    name: str
    toolgate: Side
    # toolgate is compared with whichever of these turns out cheapest.
    baselines: list[Side]
    # The most CPU per request, as a multiple of nginx's.
    target: float


def prepare(bench: Bench, gateway: Gateway, ledger: Ledger, upstream_port: int) -> tuple[Scenario, ...]:
    upstream = f"http://{HOST}:{upstream_port}"
    terms = {"auth": {"type": "bearer", "secret": shop_api.SECRET}, "cost_cents": float(PRICE_CENTS)}
    data_api = {"openapi": {"inline": shop_api.DOCUMENT}, "base_url": f"{upstream}/v1", **terms}
    gateway.admin("PUT", "data-apis/shop", data_api)
    gateway.admin("PUT", WORKSPACE, {"data_apis": ["shop"]})
    gateway.admin("POST", f"{WORKSPACE}/credits", {"amount_cents": int(CREDIT_CENTS), "idempotency_key": "loadtest"})
    site = gateway.admin("PUT", f"{WORKSPACE}/sites/shop", {"tools": shop_site.TOOLS, "rate_limit": RATE_LIMIT})
    remote = {"url": f"{upstream}{shop_server.PATH}", **terms}
    health = gateway.admin("PUT", f"{WORKSPACE}/mcp-servers/{shop_server.SLUG}", remote)["health"]
    if (health["status"], health.get("protocol_version")) != ("ok", mcp.VERSION):
        raise Failure(f"expected a modern MCP server that is up, and toolgate found {health}")
    clerk, buyer = deploy(gateway, "clerk", "data_shop_*"), deploy(gateway, "buyer", f"{shop_server.SLUG}_*")

    check_guards(gateway, ledger, clerk, shop_api.CALL_TOOL)
    check_guards(gateway, ledger, buyer, shop_server.CALL_TOOL)
    return (
        poll(bench, gateway, site["public_id"]),
        listing(bench, gateway, clerk),
        call(bench, gateway, ledger, clerk, upstream_port),
        remote_call(bench, gateway, ledger, buyer, upstream_port),
    )


def deploy(gateway: Gateway, name: str, pick: str) -> mcp.Agent:
    # Without the built-in tools, the list has the same size in every version.
    picks = {"tools": [pick], "exclude_tools": ["agnt_*", "escalate_to_human"], "rate_limit": RATE_LIMIT}
    return mcp.Agent.of(gateway.admin("PUT", f"{WORKSPACE}/agents/{name}", picks))


def check_guards(gateway: Gateway, ledger: Ledger, agent: mcp.Agent, tool: str) -> None:
    """The figures count only if keys and arguments really are checked."""
    replace(agent, key=agent.key[::-1]).list_tools().send(gateway.server.port, expected=401)
    answer = agent.call(tool, shop_api.INVALID_ARGUMENTS).send(gateway.server.port)
    ledger.refused += 1
    expect(b"INVALID_ARGUMENTS" in answer.body and b"quantity" in answer.body, "a refusal of bad arguments", answer)


def poll(bench: Bench, gateway: Gateway, public_id: str) -> Scenario:
    request = shop_site.poll(public_id)
    config = request.send(gateway.server.port)
    expect({tool["name"] for tool in config.json()["tools"]} == shop_site.TOOLS_OF_PAGE, "the page's tools", config)
    static = nginx.static(bench, request.target, config.body)
    ours, theirs = (
        Side(name, server, request.with_header("If-None-Match", request.send(server.port).headers["ETag"]), 304, b"")
        for name, server in (("toolgate", gateway.server), ("nginx, static file", static))
    )
    return Scenario("Config poll, 304", ours, [theirs], target=1.25)


def listing(bench: Bench, gateway: Gateway, agent: mcp.Agent) -> Scenario:
    request = agent.list_tools()
    answer = request.send(gateway.server.port)
    names = [tool["name"] for tool in result_of(answer).get("tools", [])]
    expect(sorted(names) == sorted(shop_api.TOOLS), "the agent's tools", answer)
    as_get = replace(request, method="GET")
    baselines = [
        Side(f"nginx, {settings}", nginx.static(bench, agent.path, answer.body, settings), as_get, 200, answer.body)
        for settings in nginx.FILE_SETTINGS
    ]
    name = f"`tools/list`, {len(names)} tools, {len(answer.body) / 1e3:.1f} KB"
    return Scenario(name, Side("toolgate", gateway.server, request, 200, answer.body), baselines, target=1.5)


def call(bench: Bench, gateway: Gateway, ledger: Ledger, agent: mcp.Agent, upstream_port: int) -> Scenario:
    ours = priced_call(gateway, ledger, agent, shop_api.CALL_TOOL)
    proxy = nginx.proxy(bench, agent.path, upstream_port, shop_api.CALL_PATH, {})
    theirs = Side("nginx, proxy_pass", proxy, ours.request, 200, shop_api.ANSWER)
    return Scenario(f"Priced `tools/call`, {len(shop_api.ANSWER) / 1e3:.1f} KB", ours, [theirs], target=2.5)


def remote_call(bench: Bench, gateway: Gateway, ledger: Ledger, agent: mcp.Agent, upstream_port: int) -> Scenario:
    ours = priced_call(gateway, ledger, agent, shop_server.CALL_TOOL)
    proxy = nginx.proxy(bench, agent.path, upstream_port, shop_server.PATH, {"Mcp-Name": shop_server.OWN_TOOL})
    answer = shop_server.answer("tools/call", str(mcp.REQUEST_ID)).encode()
    theirs = Side("nginx, proxy_pass", proxy, ours.request, 200, answer)
    return Scenario(f"Priced remote `tools/call`, {len(shop_api.ANSWER) / 1e3:.1f} KB", ours, [theirs], target=2.5)


def priced_call(gateway: Gateway, ledger: Ledger, agent: mcp.Agent, tool: str) -> Side:
    request = agent.call(tool, shop_api.ARGUMENTS)
    answer = request.send(gateway.server.port)
    result = result_of(answer)
    expect(result.get("content") == shop_api.CONTENT and not result.get("isError"), "the upstream's answer", answer)
    ledger.succeeded += 1
    return Side("toolgate", gateway.server, request, 200, answer.body, is_billed=True)


def result_of(answer: Answer) -> Any:
    message = answer.json()
    expect(message.get("id") == mcp.REQUEST_ID and "result" in message, "a result with the request's id", answer)
    return message["result"]


def expect(holds: bool, what: str, answer: Answer) -> None:
    if not holds:
        raise Failure(f"expected {what}, and toolgate answered {answer.body[:500]!r}")
