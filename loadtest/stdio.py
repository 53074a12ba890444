"""Measures a call to a stdio server beside the same call to a remote one, and the memory of clients that listen."""

import json
from contextlib import ExitStack
from pathlib import Path

from . import Failure, gateway, mcp, scenarios, shop_api, shop_server
from .client import HOST, compact
from .figures import Figure, Section
from .ledger import WORKSPACE, Ledger
from .processes import Bench
from .rounds import Plan, measure_by_turns

SCRIPT = str(Path(__file__).with_name("stdio_server.py"))
LISTENERS = 10_000
QUICK_LISTENERS = 300
LISTENER_TARGET_KB = 32


def measure(bench: Bench, binary: Path, upstream_port: int, plan: Plan) -> Section:
    ledger = Ledger(gateway.start(bench, binary, upstream_port))
    admin, server = ledger.gateway.admin, ledger.gateway.server
    scenarios.open_workspace(ledger.gateway, upstream_port, {})
    results = {method: compact(result | shop_server.COMMON).decode() for method, result in shop_server.RESULTS.items()}
    servers = {
        "local": {
            "command": "/usr/bin/python3",
            "args": [SCRIPT, str(bench.load_core), json.dumps(results)],
            "env": {"API_KEY": {"secret": shop_api.SECRET}},
            "sandbox": {"read": [SCRIPT]},
            "cost_cents": scenarios.TERMS["cost_cents"],
        },
        "remote": {"url": f"http://{HOST}:{upstream_port}{shop_server.PATH}", **scenarios.TERMS},
    }
    for slug, config in servers.items():
        admin("PUT", f"{WORKSPACE}/mcp-servers/{slug}", config)
    config = scenarios.agent_config([f"{slug}_*" for slug in servers]) | {"resources": list(servers)}
    agent = mcp.Agent.of(admin("PUT", f"{WORKSPACE}/agents/buyer", config))

    # These go first, because they would reuse the memory that calls leave free.
    count = QUICK_LISTENERS if plan.is_quick else LISTENERS
    listen = agent.request("subscriptions/listen", {"notifications": {"toolsListChanged": True}}).encode()
    before = server.resident_bytes()
    with ExitStack() as connections:
        for _ in range(count):
            connection = connections.enter_context(server.address.connect())
            connection.sendall(listen)
            received = b""
            while b"acknowledged" not in received:
                received += (chunk := connection.recv(4096))
                if not chunk or not received.startswith(b"HTTP/1.1 200"):
                    raise Failure(f"a listening client got {received[:500]!r}")
        listener_kb = (server.resident_bytes() - before) / count / 1e3

    stage = scenarios.Stage(bench, ledger, ledger.gateway, upstream_port)
    sides = [stage.priced_call(agent, f"{slug}_create_order", shop_api.RESPONSE) for slug in servers]
    local, remote = ([turn.cpu_us for turn in turns] for turns in measure_by_turns(bench, ledger, "stdio", sides, plan))
    ledger.audit()
    figures = [
        Figure.ratio("CPU of a call to a stdio server, over that to a remote one", local, remote, "µs", 1.0),
        Figure(f"Resident memory for each of {count:,} listening clients", listener_kb, "KB", LISTENER_TARGET_KB),
    ]
    return Section(
        "stdio servers and listening clients", figures, f"All {ledger.succeeded:,} calls have their usage row."
    )
