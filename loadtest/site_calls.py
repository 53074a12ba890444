"""Measures a site's call beside its agent's own, and the gateway while many loopback addresses flood that site."""

import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from ipaddress import IPv4Address
from itertools import count
from pathlib import Path
from threading import Event
from uuid import uuid4

from . import Failure, gateway, mcp, pace, scenarios, shop_api, shop_site
from .client import HOST, Address, Request, compact
from .figures import Figure, Section
from .ledger import WORKSPACE, Ledger
from .load import Exchange, Load, Side
from .neighbours.tenant import CALL_TOOL, Tenant
from .processes import Bench
from .rounds import Plan, measure_by_turns

CPU_TARGET = 1.1
MB = 1 << 20
ORIGIN = "https://shop.example"
FLOOD_BUDGET = 200
FIRST_VISITOR = IPv4Address("127.1.0.0")
# More than toolgate remembers.
VISITORS = 150_000


def open_site(own: gateway.Gateway, slug: str, agent: shop_api.Json, site: shop_api.Json) -> tuple[mcp.Agent, str]:
    created = own.admin("PUT", f"{WORKSPACE}/agents/{slug}", scenarios.agent_config(["data_shop_*"]) | agent)
    tool = {"name": "order", "calls": {"agent": slug, "tool": shop_api.CALL_TOOL, "allow_writes": True}}
    config = {"origins": [ORIGIN], "tools": [tool], "rate_limit": scenarios.RATE_LIMIT} | site
    return mcp.Agent.of(created), own.admin("PUT", f"{WORKSPACE}/sites/{slug}", config)["public_id"]


def call_of(public_id: str) -> Request:
    headers = {"Origin": ORIGIN, "Content-Type": "text/plain;charset=UTF-8"}
    return Request("POST", f"/api/sites/{public_id}/tools/order/call", headers, compact(shop_api.ARGUMENTS))


def measure(bench: Bench, binary: Path, upstream_port: int, plan: Plan) -> Section:
    ledger = Ledger(gateway.start(bench, binary, upstream_port))
    own = ledger.gateway
    scenarios.open_workspace(own, upstream_port, {"shop": shop_api.document(shop_api.NOUNS)})
    budget: shop_api.Json = {"budget": {"calls_per_day": 4_000_000_000}}
    agent, public_id = open_site(own, "front", budget, {"visitor_rate_limit": scenarios.RATE_LIMIT})
    stage = scenarios.Stage(bench, ledger, own, upstream_port)
    of_agent = stage.priced_call(agent, shop_api.CALL_TOOL, shop_api.RESPONSE)
    response = call_of(public_id).send(own.server.address)
    ledger.succeeded += 1
    scenarios.expect(response.json()["content"] == shop_api.content(shop_api.RESPONSE), "the upstream's body", response)
    of_site = replace(of_agent, exchange=Exchange(call_of(public_id), 200, response.body))

    measured = measure_by_turns(bench, ledger, "sites", [of_site, of_agent], plan.finer())
    site_us, agent_us = ([turn.cpu_us for turn in turns] for turns in measured)
    ledger.audit()
    figures = [Figure.ratio("CPU of a site's call, over its agent's own", site_us, agent_us, "µs", CPU_TARGET)]
    figures += measure_flood(bench, own, upstream_port, plan)
    return Section("Sites", figures, f"The flood got exactly the budget's {FLOOD_BUDGET} calls.")


class Flood:
    """Each call comes from a new address, with a new idempotency key as the snippet gives it."""

    def __init__(self, address: Address, request: Request) -> None:
        self.address, self.request = address, request
        self.visitors = count()
        self.statuses: Counter[int] = Counter()

    def call(self) -> None:
        source = (str(FIRST_VISITOR + next(self.visitors)), 0)
        with socket.create_connection((HOST, self.address.port), source_address=source) as connection:
            keyed = self.request.with_header("Idempotency-Key", str(uuid4()))
            self.statuses[keyed.send(connection, expected=None).status] += 1

    def call_until(self, stop: Event) -> None:
        while not stop.is_set():
            self.call()


def measure_flood(bench: Bench, own: gateway.Gateway, upstream_port: int, plan: Plan) -> list[Figure]:
    address = own.server.address
    _, public_id = open_site(own, "flooded", {"budget": {"calls_per_day": FLOOD_BUDGET}}, {})
    flood = Flood(address, call_of(public_id))
    quiet = Tenant.create(own, "quiet", upstream_port)
    poll = scenarios.fresh(Side("toolgate", own.server, Exchange(shop_site.poll(public_id), 200, None))).exchange
    call = scenarios.checked_call(address, quiet.agent, CALL_TOOL, shop_api.RESPONSE)

    def p99_ms(exchange: Exchange) -> float:
        requests = pace.request_file(bench, [exchange])
        return pace.run(bench, address, requests, Load(plan.load.seconds, 32), 50 if plan.is_quick else 1_000).p99_ms

    figures = []
    before = own.server.resident_bytes()
    for name, exchange in (("the site's polls", poll), ("another workspace's calls", call)):
        alone, beside = [], []
        for _ in range(plan.rounds):
            alone.append(p99_ms(exchange))
            stop = Event()
            with ThreadPoolExecutor(1) as pool:
                flooding = pool.submit(flood.call_until, stop)
                try:
                    beside.append(p99_ms(exchange))
                finally:
                    stop.set()
                flooding.result()
        figures.append(Figure.ratio(f"p99 of {name} beside a flood", beside, alone, "ms", 3))
    while flood.statuses.total() < (2 * FLOOD_BUDGET if plan.is_quick else VISITORS):
        flood.call()
    if flood.statuses[200] != FLOOD_BUDGET or flood.statuses.keys() != {200, 429}:
        raise Failure(f"a flood with a budget of {FLOOD_BUDGET} calls got {dict(flood.statuses)}")
    growth = (own.server.resident_bytes() - before) / MB
    return [*figures, Figure("Memory for the flood", growth, "MB", 64, f"{flood.statuses.total():,} addresses")]
