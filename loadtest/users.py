"""Measures a priced call by many users, each with their own token, beside that with a static key."""

import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from socket import socket
from typing import TypeVar

from . import Failure, gateway, mcp, scenarios, shop_api
from .client import HOST, Address, Request, compact
from .figures import Figure, Section
from .ledger import CREDIT_CENTS, WORKSPACE, Ledger
from .load import Exchange
from .processes import Bench, wait_for
from .replicas import gets
from .rounds import Plan, measure_by_turns, measure_turn

T = TypeVar("T")
USERS = 100_000
QUICK_USERS = 300
# So many of them also have an account of their own. Storing one takes several transactions.
ACCOUNTS = 4_000
CPU_TARGET = 1.3
# Minting and a first call both wait for PostgreSQL, where one workspace gets three connections.
CLIENTS = 4
CHUNK_LEN = 100
TOKEN_SECONDS = 86_400
OWN_TOOL = "connection_own_create_order"
REVOCATIONS = 20


def measure(bench: Bench, binary: Path, upstream_port: int, plan: Plan) -> Section:
    count = QUICK_USERS if plan.is_quick else USERS
    ledger = Ledger(gateway.start(bench, binary, upstream_port), may_defer=True)
    server = ledger.gateway.server
    scenarios.open_workspace(ledger.gateway, upstream_port, {"shop": shop_api.document(shop_api.NOUNS)})
    source = {"openapi": {"inline": shop_api.document(shop_api.NOUNS)}, "base_url": f"http://{HOST}:{upstream_port}/v1"}
    terms = scenarios.TERMS | {"auth": {"type": "bearer", "per_user": True}}
    ledger.gateway.admin("PUT", f"{WORKSPACE}/connections/own", source | terms)
    # Every user's call is held against the budget, and none is refused.
    config = scenarios.agent_config(["data_shop_*", "connection_own_*"]) | {
        "user_budget": {"cents_per_day": int(CREDIT_CENTS)}
    }
    agent = mcp.Agent.of(ledger.gateway.admin("PUT", f"{WORKSPACE}/agents/clerk", config))
    stage = scenarios.Stage(bench, ledger, ledger.gateway, upstream_port)
    with_key = stage.priced_call(agent, shop_api.CALL_TOOL, shop_api.RESPONSE)

    # This fills the buffers that any load needs, so that they are not put down to the users.
    measure_turn(bench, ledger, with_key, plan.load)
    before = server.resident_bytes()
    print(f"minting {count:,} tokens", file=sys.stderr)
    names = [f"user-{number}" for number in range(count)]
    tokens = for_each(server.address, names, partial(mint, agent))
    print(f"{count:,} first calls", file=sys.stderr)
    for_each(server.address, tokens, partial(first_call, with_key.exchange))
    ledger.succeeded += count
    ledger.wait_until_stored()
    after = server.resident_bytes()

    owners = tokens[:ACCOUNTS]
    own_call = replace(with_key.exchange, request=agent.call(OWN_TOOL, shop_api.ARGUMENTS), bearers=owners)
    for_each(server.address, names[:ACCOUNTS], partial(connect, ledger.gateway))
    for_each(server.address, owners, partial(first_call, own_call))
    ledger.succeeded += len(owners)

    with_tokens = replace(with_key, exchange=replace(with_key.exchange, bearers=tokens))
    sides = (with_tokens, replace(with_key, exchange=own_call), with_key)
    ours, with_accounts, theirs = measure_by_turns(bench, ledger, "users' calls", sides, plan)
    ledger.audit()
    check_rows(ledger, count, count + len(owners) + sum(turn.run.responses for turn in ours + with_accounts))
    with gateway.replica(bench, ledger.gateway) as other:
        users = list(zip(names, tokens, strict=True))[:REVOCATIONS]
        lags = [revocation_ms(ledger.gateway, other.server.address, replace(agent, key=t), name) for name, t in users]

    cpu = [turn.cpu_us for turn in ours], [turn.cpu_us for turn in theirs]
    own_cpu = [turn.cpu_us for turn in with_accounts]
    postgres = [turn.postgres_us_per_row or 0 for turn in ours], [turn.postgres_us_per_row or 0 for turn in theirs]
    figures = [
        Figure.ratio("CPU of a user's call, over that with a static key", *cpu, "µs", CPU_TARGET),
        Figure.ratio(f"The same for {len(owners):,} users' own accounts", own_cpu, cpu[1], "µs"),
        Figure.ratio("PostgreSQL's CPU for a user's call, over that with a static key", *postgres, "µs"),
        Figure("Resident memory before the users", before / 1e6, "MB"),
        Figure("Resident memory after their first calls", after / 1e6, "MB"),
        Figure("Resident memory for each user", (after - before) / count / 1e3, "KB"),
        Figure("Peak resident memory", server.resident_bytes(peak=True) / 1e6, "MB", note="with the measured calls"),
        Figure("A revoked token works on the other replica, at most", max(lags), "ms", 1_000, rounds=lags),
    ]
    return Section(f"{count:,} users", figures, f"All {ledger.succeeded:,} calls have their usage row.")


def for_each(address: Address, items: Sequence[str], send: Callable[[socket, str], T]) -> list[T]:
    """In chunks, so that a failure or a signal waits only for those that have begun."""

    def send_chunk(start: int) -> list[T]:
        with address.connect() as connection:
            return [send(connection, item) for item in items[start : start + CHUNK_LEN]]

    with ThreadPoolExecutor(CLIENTS) as pool:
        return [result for chunk in pool.map(send_chunk, range(0, len(items), CHUNK_LEN)) for result in chunk]


def mint(agent: mcp.Agent, connection: socket, user: str) -> str:
    headers = {"Authorization": f"Bearer {agent.key}", "Content-Type": "application/json"}
    body = compact({"user": user, "ttl_seconds": TOKEN_SECONDS})
    request = Request("POST", f"{agent.path.removesuffix('/mcp')}/tokens", headers, body)
    return str(request.send(connection).json()["token"])


def connect(admin: gateway.Gateway, connection: socket, user: str) -> None:
    path = f"/admin/v1/{WORKSPACE}/connections/own/accounts/{user}"
    Request("PUT", path, admin.headers(), compact({"secret": shop_api.SECRET})).send(connection)


def revocation_ms(first: gateway.Gateway, other: Address, agent: mcp.Agent, user: str) -> float:
    request = agent.list_tools()
    request.send(other)
    (grant,) = first.admin("GET", f"{WORKSPACE}/grants?user={user}")["items"]
    started = time.monotonic()
    first.admin("DELETE", f"{WORKSPACE}/grants/{grant['id']}")
    wait_for("a revocation to reach the other replica", 30, lambda: gets(request, other, 401))
    return (time.monotonic() - started) * 1e3


def first_call(exchange: Exchange, connection: socket, token: str) -> None:
    response = exchange.request.with_header("Authorization", f"Bearer {token}").send(connection)
    scenarios.expect(response.body == exchange.body, "the response that the static key got", response)


def check_rows(ledger: Ledger, users: int, calls: int) -> None:
    """The figures count only if the calls really were logged as the users', and held against their budgets."""
    query = """SELECT count(DISTINCT metadata ->> 'user_id'), count(metadata ->> 'user_id'),
        sum(cost_cents) FILTER (WHERE metadata ? 'user_id') = (SELECT sum(spent_cents) FROM caller_spending)
        FROM usage_logs"""
    found_users, found_calls, is_counted = ledger.gateway.postgres.row(query)
    if (int(found_users), int(found_calls)) != (users, calls):
        raise Failure(f"the usage log has {found_calls} calls by {found_users} users, not {calls} by {users}")
    if is_counted != "t":
        raise Failure("the users' spending does not match their usage rows")
