"""Two replicas: how soon one learns of the other's edits, a balance that both spend, and a rolling restart."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from decimal import Decimal
from functools import partial
from itertools import cycle
from statistics import median

from . import Failure, mcp, nginx, shop_api, wrk
from .client import Address, Request
from .figures import Figure, Section
from .gateway import Gateway, replica
from .ledger import PRICE_CENTS, WORKSPACE, Ledger
from .load import Load
from .processes import Bench, wait_for
from .rounds import Plan
from .scenarios import Scenario, agent_config

CALLERS_OF_REPLICA = 4


def measure(bench: Bench, ledger: Ledger, call: Scenario, plan: Plan) -> Section:
    print("two replicas", file=sys.stderr)
    first = ledger.gateway
    with replica(bench, first) as second:
        lags = [revocation_ms(first, second.server.address) for _ in range(plan.rounds * 5)]
        affordable = 200 if plan.is_quick else 15_000
        # Each round's balance differs, so that it ends at another point of a lease.
        rates = [spend_balance(first, second, affordable + 211 * number) for number in range(plan.rounds)]
    restarts, responses = rolling_restart(bench, ledger, call, Load(3 if plan.is_quick else 30, plan.load.connections))
    figures = [
        Figure("A revoked key works on the other replica, at most", max(lags), "ms", 1_000, rounds=lags),
        Figure("Calls that spend one balance exactly", median(rates), "a second", rounds=rates),
    ]
    return Section("Replicas", figures, f"None of {responses:,} calls through nginx failed during {restarts} restarts.")


def gets(request: Request, address: Address, status: int) -> bool:
    with suppress(Failure):
        return request.send(address, status).status == status
    return False


def revocation_ms(first: Gateway, other: Address) -> float:
    made = first.admin("POST", f"{WORKSPACE}/keys", {"scope": "agent", "agent": "clerk"})
    request = mcp.Agent.of(made).list_tools()
    wait_for("a new key to reach the other replica", 30, lambda: gets(request, other, 200))
    started = time.monotonic()
    first.admin("DELETE", f"{WORKSPACE}/keys/{made['id']}")
    wait_for("a revocation to reach the other replica", 30, lambda: gets(request, other, 401))
    return (time.monotonic() - started) * 1e3


def spend_balance(first: Gateway, second: Gateway, affordable: int) -> float:
    """Both spend one balance until both refuse. It fails unless exactly that is spent. Gives their joint rate."""
    workspace = f"workspaces/racer-{affordable}"
    first.admin("PUT", workspace, {"data_apis": ["shop"]})
    agent = mcp.Agent.of(first.admin("PUT", f"{workspace}/agents/a", agent_config(["*"])))
    for gateway in (first, second):
        wait_for("the agent", 30, partial(gets, agent.list_tools(), gateway.server.address, 200))
        # It counts once, and each replica knows of it when it responds.
        gateway.admin(
            "POST", f"{workspace}/credits", {"amount_cents": float(affordable * PRICE_CENTS), "idempotency_key": "a"}
        )
    request = agent.call(shop_api.CALL_TOOL, shop_api.ARGUMENTS)

    def spend(gateway: Gateway) -> int:
        paid = 0
        with gateway.server.address.connect() as connection:
            while b'"isError":false' in (body := request.send(connection).body):
                paid += 1
        if b"INSUFFICIENT_CREDITS" not in body:
            raise Failure(f"expected the credits to end, and got {body[:500]!r}")
        return paid

    started = time.monotonic()
    with ThreadPoolExecutor(2 * CALLERS_OF_REPLICA) as callers:
        paid = sum(callers.map(spend, [first, second] * CALLERS_OF_REPLICA))
    rate = paid / (time.monotonic() - started)
    if paid != affordable:
        raise Failure(f"two replicas served {paid:,} calls from a balance of {affordable:,}")
    Ledger(first, replicas=[second]).wait_until_stored()
    workspace_id = first.admin("GET", workspace)["id"]
    [left] = first.postgres.row(
        f"SELECT credited_cents - spent_cents FROM balances WHERE workspace_id = '{workspace_id}'"
    )
    if Decimal(left):
        raise Failure(f"a balance that has been spent is {left} cents")
    return rate


def rolling_restart(bench: Bench, ledger: Ledger, call: Scenario, load: Load) -> tuple[int, int]:
    """Gives the numbers of restarts and of responses. It fails if a single response is wrong."""
    with ExitStack() as one, ExitStack() as other:
        lives = {life.enter_context(replica(bench, ledger.gateway)).server.address.port: life for life in (one, other)}
        target, restarts = (nginx.balancer(bench, list(lives)).address, call.toolgate.exchange), 0
        with wrk.started(bench, target, load) as callers:
            for port, life in cycle(lives.items()):
                time.sleep(0.3)
                if callers.child.poll() is not None:
                    break
                life.close()
                life.enter_context(replica(bench, ledger.gateway, port=port))
                restarts += 1
            responses = wrk.finish(callers, target, load).responses
    ledger.succeeded += responses
    ledger.audit()
    return restarts, responses
