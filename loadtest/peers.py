"""Measures two other MCP gateways beside toolgate, on the same upstream. They are installed under `target/peers`.

Each has its cheapest settings: no key, billing, log or telemetry, one connection pool, and plain JSON responses.
"""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from . import Failure, install, mcp, report, shop_api, shop_server
from .client import HOST, Address
from .figures import Figure, Section
from .ledger import Ledger
from .load import Exchange, Side
from .processes import Bench, Server, free_port, running, wait_for
from .rounds import Plan, Series, measure_turn
from .scenarios import Scenario, checked_call, expect, result_of

FOLDER = install.ROOT / "target" / "peers"
MCP_PROXY, FASTMCP = "0.6.0", "4.2.11"


def programs() -> tuple[Path, Path]:
    """Both commands do nothing once their version is there."""
    python = FOLDER / "fastmcp" / "bin" / "python"
    features = ["--no-default-features", "--features", "protocol-2026-07-28"]
    commands: list[list[str | Path]] = [
        ["cargo", "install", "--locked", "--root", FOLDER, f"mcp-proxy@{MCP_PROXY}", *features],
        [sys.executable, "-m", "venv", FOLDER / "fastmcp"],
        [python, "-m", "pip", "install", "--quiet", f"fastmcp=={FASTMCP}", "uvloop", "httptools"],
    ]
    for command in commands:
        if subprocess.run(command, stdout=sys.stderr, check=False).returncode != 0:
            raise Failure(f"cannot install the peers: {command[0]} failed")
    return FOLDER / "bin" / "mcp-proxy", python


def start(bench: Bench, command: list[str], port: int, env: dict[str, str]) -> Server:
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")} | env
    process = bench.cleanup.enter_context(running(command, bench.server_core, bench.folder / f"peer-{port}.log", env))

    def is_listening() -> bool:
        process.check_alive()
        with suppress(OSError), Address(port).connect():
            return True
        return False

    wait_for(f"{command[0]} to listen", 60, is_listening)
    return Server(process, Address(port))


def mcp_proxy(bench: Bench, program: Path, upstream: str) -> Server:
    port, config = free_port(), bench.folder / "mcp-proxy.toml"
    config.write_text(f"""
        proxy = {{ name = "peer", separator = "_", listen = {{ host = "{HOST}", port = {port} }} }}
        observability = {{ log_level = "error" }}
        [[backends]]
        name = "{shop_server.SLUG}"
        transport = "http"
        url = "{upstream}{shop_server.PATH}"
        bearer_token = "{shop_api.SECRET}"
    """)
    return start(bench, [str(program), "--config", str(config)], port, {"RUST_LOG": "error"})


def fastmcp(bench: Bench, python: Path, url: str, document: shop_api.Json | None = None) -> Server:
    port, script = free_port(), str(Path(__file__).with_name("peer_fastmcp.py"))
    env = {"FASTMCP_TELEMETRY_MODE": "off", "FASTMCP_CHECK_FOR_UPDATES": "off", "FASTMCP_LOG_LEVEL": "ERROR"}
    return start(bench, [str(python), "-P", script, str(port), url, shop_api.SECRET, json.dumps(document)], port, env)


def measure(bench: Bench, ledger: Ledger, scenarios: dict[str, Scenario], upstream: str, plan: Plan) -> Section:
    program, python = programs()
    api = fastmcp(bench, python, f"{upstream}/v1", shop_api.document(shop_api.NOUNS))
    relay, proxy = fastmcp(bench, python, upstream + shop_server.PATH), mcp_proxy(bench, program, upstream)
    agent, own_tool = mcp.Agent("/mcp", "none"), shop_server.OWN_TOOL
    listing, order = agent.list_tools(), agent.call("create_order", flat_arguments())
    listed, ordered = listing.send(api.address), order.send(api.address)
    expect(len(result_of(listed)["tools"]) == 5 * len(shop_api.NOUNS), "every tool", listed)
    expect(json.loads(result_of(ordered)["content"][0]["text"]) == json.loads(shop_api.RESPONSE), "the order", ordered)
    relayed = checked_call(relay.address, agent, own_tool, shop_api.RESPONSE)
    proxied = checked_call(proxy.address, mcp.Agent("/", "none"), f"{shop_server.SLUG}_{own_tool}", shop_api.RESPONSE)
    rivals = {
        "list": [Side(f"FastMCP {FASTMCP}", api, Exchange(listing, 200, listed.body))],
        "call": [Side(f"FastMCP {FASTMCP}", api, Exchange(order, 200, ordered.body))],
        "remote": [Side(f"FastMCP {FASTMCP}", relay, relayed), Side(f"mcp-proxy {MCP_PROXY}", proxy, proxied)],
    }
    groups = {
        scenarios[key].name: [Series(side, []) for side in (scenarios[key].toolgate, *sides)]
        for key, sides in rivals.items()
    }
    measured = [(name, series) for name, group in groups.items() for series in group]
    for _, series in measured:
        measure_turn(bench, ledger, series.side, plan.warm_up())
    for _, series in plan.orders("peers", measured):
        series.turns.append(measure_turn(bench, ledger, series.side, plan.load))
    figures = [
        Figure.ratio(f"{peer.side.name}: {name}", peer.costs(), ours.costs(), "µs")
        for name, (ours, *peers) in groups.items()
        for peer in peers
    ]
    return Section("Other gateways' CPU per request beside toolgate's", figures, *report.particulars(measured))


def flat_arguments() -> shop_api.Json:
    """FastMCP puts the members of a request's body beside its parameters."""
    return {name: value for name, value in shop_api.ARGUMENTS.items() if name != "body"} | shop_api.ORDER
