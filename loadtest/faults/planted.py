"""Tests the checker of the orders: each fault is planted in a copy of a clean run's evidence, and must be found."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from .order_audit import LIMITS, Evidence, Promise, may_act, violations
from .orders import OK, Kind, Order


def success_of(evidence: Evidence, kind: Kind, holds: Callable[[Order], object] = bool) -> Order:
    return next(order for order in evidence.book.of(kind) if order.has(OK) and holds(order))


def arrives_again(evidence: Evidence, kind: Kind) -> Evidence:
    order = success_of(evidence, kind, lambda order: kind is Kind.APPROVED or may_act(order) == 1)
    return replace(evidence, arrived=evidence.arrived + Counter(order.writes()[:1]))


def billed_again(evidence: Evidence) -> Evidence:
    name = success_of(evidence, Kind.KEYED).name
    row = next(row for row in evidence.rows if row.write == name and row.cost)
    return replace(evidence, rows=[*evidence.rows, replace(row, request_id="planted")])


def served_once_more(evidence: Evidence, kind: Kind) -> Evidence:
    """Nothing is wrong but that the limit is passed by one call. That takes several if a new day has renewed it."""
    model, limit = success_of(evidence, kind), evidence.book.limits[kind]
    row = next(row for row in evidence.rows if row.write == model.name and row.cost)
    if kind is Kind.CALLS:
        total = evidence.counted_calls
    else:
        total = sum(bool(row.cost) for row in evidence.rows if row.write.startswith(f"{kind.value}-"))
    names = [f"planted-{at}" for at in range(total, limit * (1 if kind is Kind.BALANCE else evidence.days) + 1)]
    orders = [
        Order(kind, name, False, [replace(model.replies[0], request_id=name, text=f"order {name}.")], limit)
        for name in names
    ]
    return replace(
        evidence,
        book=replace(evidence.book, orders=evidence.book.orders + orders),
        rows=evidence.rows + [replace(row, write=name, request_id=name) for name in names],
        counted_calls=evidence.counted_calls + len(names) * (kind is Kind.CALLS),
        arrived=evidence.arrived + Counter(names),
    )


def faults(evidence: Evidence) -> dict[Promise, Evidence]:
    """By the one promise that each breaks."""
    return {
        Promise.KEYED_ONCE: arrives_again(evidence, Kind.KEYED),
        Promise.STORED_ONCE: arrives_again(evidence, Kind.CAREFUL),
        Promise.APPROVED_ONCE: arrives_again(evidence, Kind.APPROVED),
        Promise.SKILL_ONCE: arrives_again(evidence, Kind.SKILL),
        Promise.BILLED_ONCE: billed_again(evidence),
        **{promise: served_once_more(evidence, kind) for kind, promise in LIMITS.items()},
    }


def missed(planted: dict[Promise, Evidence]) -> Iterator[str]:
    for promise, evidence in planted.items():
        if {broken for broken, _ in violations(evidence)} != {promise}:
            yield promise.value
