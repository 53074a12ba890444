"""Measures priced calls by turns alone and while a thousand other calls wait for approval.

Each waiting call has a connection and an approval of its own. At the end of a round one is approved, and must then
run. The callers of the rest hang up.
"""

import sys
from contextlib import ExitStack
from dataclasses import dataclass
from http.client import HTTPResponse

from . import Failure, mcp, shop_api
from .ledger import WORKSPACE, Ledger
from .processes import Bench, wait_for
from .rounds import Plan, Series, measure_turn
from .scenarios import RATE_LIMIT, Scenario

BUSY = """SELECT count(*), count(*) FILTER (WHERE state <> 'idle') FROM pg_stat_activity
    WHERE application_name = 'toolgate'"""


@dataclass(frozen=True)
class Outcome:
    calls: int
    alone: Series
    beside: Series
    # The most that toolgate had open while the calls waited. None was in use.
    database_connections: int


def measure(bench: Bench, ledger: Ledger, scenario: Scenario, plan: Plan) -> Outcome:
    gateway, side, load = ledger.gateway, scenario.toolgate, plan.load
    # An agent's approvals are committed one by one, which takes a debug build on a slow disk too long for a thousand.
    calls = 100 if plan.is_quick else 1_000
    config = {"tools": ["data_shop_*"], "always_ask": ["*"], "approval_wait_seconds": 45, "rate_limit": RATE_LIMIT}
    agent = mcp.Agent.of(gateway.admin("PUT", f"{WORKSPACE}/agents/asker", config))

    def settled() -> int | None:
        (pending,) = gateway.postgres.row("SELECT count(*) FROM cases WHERE status = 'pending'")
        connections, in_use = map(int, gateway.postgres.row(BUSY))
        return (
            connections if (int(pending), gateway.metric("tool_calls_in_flight"), in_use) == (calls, calls, 0) else None
        )

    alone, beside, connections = Series(side, []), Series(side, []), 0
    for number in range(1, plan.rounds + 1):
        print(f"round {number} of {plan.rounds}, with and without waiting calls", file=sys.stderr)
        alone.turns.append(measure_turn(bench, ledger, side, load))
        with ExitStack() as open_calls:
            callers = {}
            for note in map(str, range(calls)):
                caller = gateway.server.address.connect()
                callers[note] = open_calls.enter_context(caller)
                arguments = {**shop_api.ARGUMENTS, "body": {**shop_api.ORDER, "note": note}}
                caller.sendall(agent.call(shop_api.CALL_TOOL, arguments).encode())
            connections = max(connections, wait_for("the calls to wait with no database connection", 30, settled))
            beside.turns.append(measure_turn(bench, ledger, side, load))
            if gateway.metric("tool_calls_in_flight") != calls:
                raise Failure("some calls stopped waiting before the turn was over; use fewer --seconds")

            (approval,) = gateway.admin("GET", f"{WORKSPACE}/approvals?status=pending&limit=1")["items"]
            gateway.admin("POST", f"{WORKSPACE}/approvals/{approval['id']}/approve")
            with HTTPResponse(callers[approval["arguments"]["body"]["note"]]) as response:
                response.begin()
                if (body := response.read()) != side.exchange.body:
                    raise Failure(f"the approved call got {body[:500]!r}")
        ledger.succeeded += 1
        ledger.refused += calls - 1
        wait_for("the waiting calls to end", 30, lambda: gateway.metric("tool_calls_in_flight") == 0)
        ledger.audit()
    return Outcome(calls, alone, beside, connections)
