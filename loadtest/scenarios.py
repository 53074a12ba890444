"""What each server is asked, and what it must respond with.

nginx gets the bytes that toolgate gets, with two exceptions: a poll carries nginx's own ETag, and a list is a GET with
the same headers and body, because nginx serves no file to a POST. Before any load, one response of each kind is held
against the config that should have produced it. wrk then compares every response with that one, byte for byte.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from . import Failure, mcp, nginx, shop_api, shop_server, shop_site
from .client import HOST, Address, Response
from .gateway import Gateway, replica
from .ledger import CREDIT_CENTS, PRICE_CENTS, WORKSPACE, Ledger
from .load import Exchange, Side, Visit
from .processes import Bench, Server

# Every request takes a token, and none is refused.
RATE_LIMIT = {"per_second": 1_000_000, "burst": 2_000_000}
TERMS = {"auth": {"type": "bearer", "secret": shop_api.SECRET}, "cost_cents": float(PRICE_CENTS)}


@dataclass(frozen=True)
class Scenario:
    name: str
    toolgate: Side
    # toolgate is compared with whichever of these turns out cheapest.
    baselines: list[Side]
    # The most CPU per request, as a multiple of nginx's.
    target: float | None


@dataclass(frozen=True)
class Upstreams:
    """The shop's API in plain HTTP, on TLS, and on TLS with HTTP/2."""

    plain: Server
    tls: Server
    http2: Server
    certificate: Path

    @classmethod
    def start(cls, bench: Bench) -> Self:
        certificate = nginx.certificate(bench)
        tls, http2 = (nginx.upstream(bench, certificate, listen) for listen in ("", nginx.HTTP2))
        return cls(nginx.upstream(bench), tls, http2, certificate)

    def flags(self) -> list[str]:
        return [
            *nginx.flags_to_reach(self.tls, self.certificate),
            "--allow-egress",
            f"{HOST}/32:{self.http2.address.port}",
        ]


def prepare(bench: Bench, ledger: Ledger, upstreams: Upstreams) -> dict[str, Scenario]:
    gateway, upstream_port = ledger.gateway, upstreams.plain.address.port
    open_workspace(gateway, upstream_port, {"shop": shop_api.document(shop_api.NOUNS)})
    site = gateway.admin("PUT", f"{WORKSPACE}/sites/shop", {"tools": shop_site.TOOLS, "rate_limit": RATE_LIMIT})
    remote = {"url": f"http://{HOST}:{upstream_port}{shop_server.PATH}", **TERMS}
    health = gateway.admin("PUT", f"{WORKSPACE}/mcp-servers/{shop_server.SLUG}", remote)["health"]
    if (health["status"], health.get("protocol_version")) != ("ok", mcp.VERSION):
        raise Failure(f"expected a modern MCP server that is up, and toolgate found {health}")
    clerk, buyer = (
        mcp.Agent.of(gateway.admin("PUT", f"{WORKSPACE}/agents/{name}", agent_config([pick])))
        for name, pick in (("clerk", "data_shop_*"), ("buyer", f"{shop_server.SLUG}_*"))
    )
    whole_results = agent_config(["data_shop_*"]) | {"max_result_kb": 2_048}
    reader = mcp.Agent.of(gateway.admin("PUT", f"{WORKSPACE}/agents/reader", whole_results))
    check_guards(gateway, ledger, clerk, shop_api.CALL_TOOL)
    check_guards(gateway, ledger, buyer, shop_server.CALL_TOOL)

    tls = nginx.certificate(bench)
    ledger.replicas.append(bench.cleanup.enter_context(replica(bench, gateway, tls)))
    plain, secure = (
        Stage(bench, ledger, gateway, upstream_port),
        Stage(bench, ledger, ledger.replicas[0], upstream_port, tls),
    )
    scenarios = {
        "304": plain.fresh_poll(site["public_id"]),
        "200": plain.first_poll(site["public_id"]),
        "list": plain.listing(clerk),
        "call": plain.call(clerk),
        "remote": plain.remote_call(buyer),
        "large": plain.large_call(reader),
    }
    for key, scenario, target in (
        ("304", secure.fresh_poll(site["public_id"]), 1.0),
        ("call", secure.call(clerk), 1.5),
    ):
        scenarios[f"{key}-tls"] = replace(scenario, name=f"{scenario.name}, TLS", target=target)
        ours, *theirs = (replace(side, is_http2=True) for side in (scenario.toolgate, *scenario.baselines))
        scenarios[f"{key}-h2"] = Scenario(f"{scenario.name}, TLS and HTTP/2", ours, theirs, target)
    return scenarios | visits(plain, secure, site["public_id"]) | plain.vendor_calls(upstreams)


def visits(plain: "Stage", secure: "Stage", public_id: str) -> dict[str, Scenario]:
    """Polls that each open a connection."""

    def scenario(name: str, sides: list[Side], visit: Visit, target: float | None) -> Scenario:
        ours, *theirs = (replace(side, visit=visit) for side in sides)
        return Scenario(f"304, {name}", ours, theirs, target)

    def closed_by_server(side: Side) -> Side:
        request = side.exchange.request.with_header("Connection", "close")
        return replace(side, exchange=replace(side.exchange, request=request))

    bare, on_tls, full = plain.visited(public_id), secure.visited(public_id), Visit(secure.tls)
    browser = replace(full, is_http2=True)
    return {
        "new": scenario("new connection", bare, Visit(), 1.0),
        "new-close": scenario("new connection, Connection: close", list(map(closed_by_server, bare)), Visit(), 1.0),
        "new-tls": scenario("full TLS handshake", on_tls, full, 0.55),
        "new-h2": scenario("full TLS handshake, HTTP/2", on_tls, browser, 0.7),
        "new-resumed": scenario("resumed handshake, HTTP/2", on_tls, replace(browser, resumes=True), None),
        "new-mlkem": scenario("ML-KEM offered, HTTP/2", on_tls, replace(browser, is_post_quantum=True), None),
    }


def open_workspace(gateway: Gateway, upstream_port: int, documents: dict[str, shop_api.Json]) -> None:
    for slug, document in documents.items():
        source = {"openapi": {"inline": document}, "base_url": f"http://{HOST}:{upstream_port}/v1", **TERMS}
        gateway.admin("PUT", f"data-apis/{slug}", source)
    gateway.admin("PUT", WORKSPACE, {"data_apis": list(documents)})
    gateway.admin("POST", f"{WORKSPACE}/credits", {"amount_cents": int(CREDIT_CENTS), "idempotency_key": "loadtest"})


def agent_config(tools: list[str]) -> shop_api.Json:
    # Without the built-in tools, the list has the same size in every version.
    return {"tools": tools, "exclude_tools": ["agnt_*", "escalate_to_human"], "rate_limit": RATE_LIMIT}


def check_guards(gateway: Gateway, ledger: Ledger, agent: mcp.Agent, tool: str) -> None:
    """The figures count only if keys and arguments really are checked."""
    replace(agent, key=agent.key[::-1]).list_tools().send(gateway.server.address, expected=401)
    response = agent.call(tool, shop_api.INVALID_ARGUMENTS).send(gateway.server.address)
    ledger.refused += 1
    expect(
        b"INVALID_ARGUMENTS" in response.body and b"quantity" in response.body, "a refusal of bad arguments", response
    )


@dataclass(frozen=True)
class Stage:
    """A toolgate, and what it takes to set up an nginx like it."""

    bench: Bench
    ledger: Ledger
    gateway: Gateway
    upstream_port: int
    tls: Path | None = None

    def config(self, public_id: str) -> Exchange:
        request = shop_site.poll(public_id)
        config = request.send(self.gateway.server.address)
        expect({tool["name"] for tool in config.json()["tools"]} == shop_site.TOOLS_OF_PAGE, "the page's tools", config)
        return Exchange(request, 200, config.body)

    def files(self, exchange: Exchange, choices: tuple[str, ...] = nginx.FILE_SETTINGS) -> list[Side]:
        target, body = exchange.request.target, exchange.body or b""
        servers = {settings: nginx.static(self.bench, target, body, settings, self.tls) for settings in choices}
        return [Side(f"nginx, {settings}", server, exchange) for settings, server in servers.items()]

    def fresh_poll(self, public_id: str) -> Scenario:
        config = self.config(public_id)
        (static,) = self.files(config, nginx.FILE_SETTINGS[:1])
        return Scenario("Config poll, 304", fresh(Side("toolgate", self.gateway.server, config)), [fresh(static)], 0.95)

    def visited(self, public_id: str) -> list[Side]:
        """toolgate, and then an nginx for each way to accept connections."""
        config = self.config(public_id)
        sides = [Side("toolgate", self.gateway.server, config)]
        for name, accept in nginx.ACCEPT_SETTINGS.items():
            file = (config.request.target, config.body or b"", nginx.FILE_SETTINGS[0])
            sides.append(Side(f"nginx, {name}", nginx.static(self.bench, *file, self.tls, accept), config))
        return list(map(fresh, sides))

    def first_poll(self, public_id: str) -> Scenario:
        config = self.config(public_id)
        return Scenario("Config poll, 200", Side("toolgate", self.gateway.server, config), self.files(config), 1.0)

    def listing(self, agent: mcp.Agent) -> Scenario:
        request = agent.list_tools()
        response = request.send(self.gateway.server.address)
        names = [tool["name"] for tool in result_of(response).get("tools", [])]
        expect(sorted(names) == sorted(shop_api.tools("shop", shop_api.NOUNS)), "the agent's tools", response)
        ours = Side("toolgate", self.gateway.server, Exchange(request, 200, response.body))
        theirs = self.files(Exchange(replace(request, method="GET"), 200, response.body))
        return Scenario(f"tools/list, {len(names)} tools, {len(response.body) / 1e3:.0f} KB", ours, theirs, 1.0)

    def call(self, agent: mcp.Agent) -> Scenario:
        ours = self.priced_call(agent, shop_api.CALL_TOOL, shop_api.RESPONSE)
        proxy = nginx.proxy(self.bench, agent.path, self.upstream_port, shop_api.CALL_PATH, {}, tls=self.tls)
        theirs = Side("nginx, proxy_pass", proxy, replace(ours.exchange, body=shop_api.RESPONSE))
        return Scenario("Priced call, 1 KB", ours, [theirs], 1.25)

    def vendor_calls(self, upstreams: Upstreams) -> dict[str, Scenario]:
        """nginx speaks only HTTP/1.1 to an upstream, so both are compared with that."""
        scenarios = {}
        for slug, name, vendor, target in (
            ("tls", "TLS", upstreams.tls, 1.05),
            ("h2", "TLS and HTTP/2", upstreams.http2, 1.15),
        ):
            document = shop_api.document(shop_api.NOUNS)
            source = {"openapi": {"inline": document}, "base_url": f"{vendor.address.url()}/v1", **TERMS}
            self.gateway.admin("PUT", f"{WORKSPACE}/connections/{slug}", source)
            created = self.gateway.admin("PUT", f"{WORKSPACE}/agents/{slug}", agent_config([f"connection_{slug}_*"]))
            agent, port = mcp.Agent.of(created), upstreams.tls.address.port
            ours = self.priced_call(agent, f"connection_{slug}_create_order", shop_api.RESPONSE)
            proxy = nginx.proxy(
                self.bench, agent.path, port, shop_api.CALL_PATH, {}, upstream_tls=upstreams.certificate
            )
            theirs = Side("nginx, proxy_pass to TLS", proxy, replace(ours.exchange, body=shop_api.RESPONSE))
            scenarios[f"vendor-{slug}"] = Scenario(f"Call to a vendor on {name}", ours, [theirs], target)
        return scenarios

    def remote_call(self, agent: mcp.Agent) -> Scenario:
        ours = self.priced_call(agent, shop_server.CALL_TOOL, shop_api.RESPONSE)
        headers = {"Mcp-Name": shop_server.OWN_TOOL}
        proxy = nginx.proxy(self.bench, agent.path, self.upstream_port, shop_server.PATH, headers)
        response = shop_server.response("tools/call", str(mcp.REQUEST_ID)).encode()
        theirs = Side("nginx, proxy_pass", proxy, replace(ours.exchange, body=response))
        return Scenario("Priced call to an MCP server, 1 KB", ours, [theirs], 1.75)

    def large_call(self, agent: mcp.Agent) -> Scenario:
        ours = self.priced_call(agent, shop_api.LARGE_TOOL, shop_api.LARGE_RESPONSE)
        theirs = [
            Side(
                f"nginx, proxy_pass, {name}",
                nginx.proxy(self.bench, agent.path, self.upstream_port, shop_api.LARGE_PATH, {}, settings),
                replace(ours.exchange, body=shop_api.LARGE_RESPONSE),
            )
            for name, settings in nginx.PROXY_SETTINGS.items()
        ]
        return Scenario("Priced call, 1 MB", ours, theirs, 1.5)

    def priced_call(self, agent: mcp.Agent, tool: str, upstream_body: bytes) -> Side:
        exchange = checked_call(self.gateway.server.address, agent, tool, upstream_body)
        self.ledger.succeeded += 1
        return Side("toolgate", self.gateway.server, exchange, is_billed=True)


def fresh(side: Side) -> Side:
    """The same poll, from a client that has the response already."""
    etag = side.exchange.request.send(side.server.address).headers["ETag"]
    return replace(side, exchange=Exchange(side.exchange.request.with_header("If-None-Match", etag), 304, b""))


def checked_call(address: Address, agent: mcp.Agent, tool: str, upstream_body: bytes) -> Exchange:
    request = agent.call(tool, shop_api.ARGUMENTS)
    response = request.send(address)
    result = result_of(response)
    is_right = result.get("content") == shop_api.content(upstream_body) and not result.get("isError")
    expect(is_right, "the upstream's response", response)
    return Exchange(request, 200, response.body)


def result_of(response: Response) -> Any:
    message = response.json()
    expect(message.get("id") == mcp.REQUEST_ID and "result" in message, "a result with the request's id", response)
    return message["result"]


def expect(holds: bool, what: str, response: Response) -> None:
    if not holds:
        raise Failure(f"expected {what}, and got {response.body[:500]!r}")
