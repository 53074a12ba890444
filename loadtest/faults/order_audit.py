"""The checker of the orders. It too knows only the promises."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from typing import Self

from ..ledger import PRICE_CENTS
from ..postgres import Postgres
from .orders import GAVE_UP, OK, REFUSED, Book, Kind, Order, Reply
from .racers import REFUSALS

# Every row that `audit` does not read.
ROWS = """SELECT json_agg(json_build_array(write, metadata ->> 'request_id', metadata ->> 'tool_name', status,
        metadata ->> 'error_code' = 'APPROVAL_REQUIRED', metadata ? 'replay', cost_cents::text))
    FROM usage_logs, coalesce((metadata ->> 'arguments')::json ->> 'id', '') write WHERE write !~ '^[0-9]+$'"""
# Only one agent has a budget of calls.
COUNTED_CALLS = "SELECT coalesce(sum(calls), 0) FROM agent_spending"


class Promise(Enum):
    KEYED_ONCE = "a keyed write arrives at most once"
    STORED_ONCE = "the repeat of a stored loss does not act"
    APPROVED_ONCE = "an approved write arrives at most once, and only after its approval"
    SKILL_ONCE = "a skill repeats no write"
    NAMES_WRITES = "a skill that cannot go on names its writes"
    SENT_ONCE = "a request is sent at most once"
    BILLED_ONCE = "a write is billed once, and a replay is free"
    RECORDED = "a response has one row"
    OWN_RESULT = "a result is that of its order"
    BALANCE = "a balance is spent exactly"
    BUDGET = "a budget is spent exactly"
    CALLS = "a budget of calls is spent exactly"


Violation = tuple[Promise, str]
LIMITS = {Kind.BALANCE: Promise.BALANCE, Kind.BUDGET: Promise.BUDGET, Kind.CALLS: Promise.CALLS}


@dataclass(frozen=True)
class Row:
    # Empty for a skill's own row, and for that of `agnt_call_result`.
    write: str
    request_id: str
    tool: str
    status: str
    is_held: bool
    is_replay: bool
    cost: Decimal


@dataclass(frozen=True)
class Evidence:
    book: Book
    rows: list[Row]
    counted_calls: int
    arrived: Counter[str]
    # A budget starts afresh on each day in UTC.
    days: int

    @classmethod
    def read(cls, postgres: Postgres, book: Book, arrived: Counter[str], first_day: date) -> Self:
        rows = [
            Row(write, request_id, tool, status, bool(is_held), is_replay, Decimal(cost))
            for write, request_id, tool, status, is_held, is_replay, cost in json.loads(postgres.row(ROWS)[0])
        ]
        named = Counter({write: count for write, count in arrived.items() if not write.isdigit()})
        days = (datetime.now(UTC).date() - first_day).days + 1
        return cls(book, rows, int(postgres.row(COUNTED_CALLS)[0]), named, days)


def violations(evidence: Evidence) -> Iterator[Violation]:
    book, arrived = evidence.book, evidence.arrived
    paid = Counter(row.write for row in evidence.rows if row.cost)
    for order in book.orders:
        for promise in {*check_arrivals(order, evidence), *check_bills(order, arrived, paid)}:
            writes = ", ".join(f"{write} arrived {arrived[write]}, paid {paid[write]}" for write in order.writes())
            yield promise, f"{writes}; keyed: {order.is_keyed}; told {', '.join(map(str, order.replies))}"
    known = {write for order in book.orders for write in order.writes()}
    yield from ((Promise.SENT_ONCE, f"nobody ordered {write!r}") for write in (arrived.keys() | paid.keys()) - known)
    yield from check_rows(evidence)
    for kind, promise in LIMITS.items():
        yield from ((promise, text) for text in check_limit(kind, evidence, paid))


def may_act(order: Order) -> int:
    """How many runs an order's requests may have started. With no key, each that was not protected may start one."""
    if order.is_keyed:
        return 1
    not_run = (REFUSED, "UNAVAILABLE", "OUTCOME_UNKNOWN")
    return sum(not (reply.is_protected or reply.is_replay or reply.code in not_run) for reply in order.replies)


def check_arrivals(order: Order, evidence: Evidence) -> Iterator[Promise]:
    first, *later = (evidence.arrived[write] for write in order.writes())
    if order.kind in (Kind.APPROVED, Kind.SKILL):
        write = order.writes()[order.kind is Kind.SKILL]
        if evidence.arrived[write] > (evidence.book.approved.get(write) == 0):
            yield Promise.APPROVED_ONCE
    if order.kind is Kind.SKILL:
        if first > may_act(order) or not first >= later[0] >= later[1]:
            yield Promise.SKILL_ONCE
        # Of several runs, one may have failed before its first write.
        stops = ["APPROVAL_REQUIRED", *(["SKILL_ERROR"] if first == may_act(order) else [])]
        stopped = [reply for reply in order.replies if reply.code in stops and not reply.call_id]
        if any(order.writes()[0] not in reply.text for reply in stopped):
            yield Promise.NAMES_WRITES
    elif order.kind is not Kind.APPROVED and first > may_act(order):
        yield {Kind.KEYED: Promise.KEYED_ONCE, Kind.CAREFUL: Promise.STORED_ONCE}.get(order.kind, Promise.SENT_ONCE)


def check_bills(order: Order, arrived: Counter[str], paid: Counter[str]) -> Iterator[Promise]:
    successes = [reply for reply in order.replies if reply.code == OK]
    # Each success that is no replay was a run of its own.
    due = max(sum(not reply.is_replay for reply in successes), bool(successes))
    for write in order.writes():
        if not due <= paid[write] <= arrived[write]:
            yield Promise.BILLED_ONCE
        if any(f"order {write}." not in reply.text for reply in successes):
            yield Promise.OWN_RESULT


def check_rows(evidence: Evidence) -> Iterator[Violation]:
    for row in evidence.rows:
        is_priced = bool(row.write) and row.status == "success" and not row.is_replay
        if row.cost != (PRICE_CENTS if is_priced else 0):
            yield Promise.BILLED_ONCE, str(row)
    rows = Counter((row.request_id, row.tool, row.status == "success", row.is_held) for row in evidence.rows)
    for order in evidence.book.orders:
        for reply in order.replies:
            is_held = reply.code == "APPROVAL_REQUIRED" and not reply.is_replay
            count = rows[reply.request_id, reply.tool, reply.code == OK, is_held]
            # A held call runs later under the same request id, and is held again if an outage has cost it its approval.
            is_recorded = count >= 1 if is_held else count == 1
            if reply.request_id and not is_recorded:
                yield Promise.RECORDED, f"{order.name} was told {reply}, which has {count} rows"


def check_limit(kind: Kind, evidence: Evidence, paid: Counter[str]) -> Iterator[str]:
    """A limit was never passed on the way, and in the end nothing of it is left."""
    orders, limit = evidence.book.of(kind), evidence.book.limits[kind]
    days = 1 if kind is Kind.BALANCE else evidence.days
    if kind is Kind.CALLS:
        # A failure that was sent counts too. A call whose replica was killed, or whose row was not written, may not.
        used = [order for order in orders if evidence.arrived[order.name] and order.replies[0].request_id]
        total = evidence.counted_calls
    else:
        used = [order for order in orders if order.has(OK)]
        total = sum(paid[order.name] for order in orders)
    for count, allowed in enumerate(sorted(order.limit for order in used), start=1):
        if count > allowed * days:
            yield f"{count} calls had been served when the limit was {allowed}"
            break
    if not max(limit, len(used)) <= total <= limit * days:
        yield f"{total} calls count against a limit of {limit}, and {len(used)} were served"


def achievements(book: Book) -> dict[str, int]:
    """What each kind of caller is there for, and how many orders did it. With none, the run has shown nothing."""

    def count(kind: Kind, holds: Callable[[Order, Reply], object]) -> int:
        return sum(any(holds(order, reply) for reply in order.replies) for order in book.of(kind))

    def collected(_: Order, reply: Reply) -> bool:
        return reply.code == OK and reply.is_replay

    def recovered(order: Order, reply: Reply) -> bool:
        return collected(order, reply) and order.has(GAVE_UP)

    def by_id(reply: Reply) -> bool:
        return reply.tool == "agnt_call_result"

    counts = {
        "keyed orders gave up and got their result": count(Kind.KEYED, recovered),
        "orders with no key repeated at once and got their result": count(Kind.HASTY, recovered),
        "orders with no key repeated a stored loss": count(
            Kind.CAREFUL, lambda o, r: collected(o, r) and r.is_protected
        ),
        "approved calls were collected by a repeat": count(
            Kind.APPROVED, lambda o, r: collected(o, r) and not by_id(r)
        ),
        "approved calls were collected by their id": count(Kind.APPROVED, lambda o, r: collected(o, r) and by_id(r)),
        "skills with a key went on after approval": count(Kind.SKILL, lambda o, r: collected(o, r) and o.is_keyed),
        "skills with no key went on after approval": count(Kind.SKILL, lambda o, r: collected(o, r) and not o.is_keyed),
    }
    for kind, refusal in REFUSALS.items():
        served, refused = ({order.limit for order in book.of(kind) if order.has(code)} for code in (OK, refusal))
        counts[f"times the racers for '{kind.value}' were served up to their limit"] = len(served & refused)
    return counts
