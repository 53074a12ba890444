"""The checker of the plain calls. It knows the promises, and nothing of how the gateway keeps them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from decimal import Decimal
from enum import Enum

from ..ledger import PRICE_CENTS
from ..postgres import Postgres

ROWS = """SELECT string_agg(concat_ws(' ', (metadata ->> 'arguments')::json ->> 'id', status, cost_cents), '|')
    FROM usage_logs WHERE (metadata ->> 'arguments')::json ->> 'id' ~ '^[0-9]+$'"""
SUMS = """SELECT (SELECT sum(cost_cents) FROM usage_logs), (SELECT sum(spent_cents) FROM balances),
    (SELECT sum(cost_cents) FROM usage_hourly), (SELECT sum(spent_cents) FROM agent_spending)"""
PAID, FREE = ("success", PRICE_CENTS), ("error", Decimal(0))


class Outcome(Enum):
    SUCCESS = "a success"
    FAILURE = "a failure"
    REFUSED = "that nothing was run"
    UNSENT = "that nothing was run, and that its row could not be written"
    WITHHELD = "that its result is withheld and free"
    NOTHING = "nothing"


# For what a caller was told: the rows that its call may have, and how often the upstream may have seen it.
ALLOWED: dict[Outcome, list[tuple[list[tuple[str, Decimal]], int]]] = {
    Outcome.SUCCESS: [([PAID], 1)],
    Outcome.FAILURE: [([FREE], 0), ([FREE], 1)],
    Outcome.REFUSED: [([], 0)],
    Outcome.UNSENT: [([FREE], 0), ([], 0)],
    Outcome.WITHHELD: [([FREE], 0), ([FREE], 1), ([], 0), ([], 1)],
    Outcome.NOTHING: [([PAID], 1), ([FREE], 0), ([FREE], 1), ([], 0), ([], 1)],
}


def violations(postgres: Postgres, told: Mapping[int, Outcome], writes: Counter[str]) -> Iterator[str]:
    arrived = Counter({int(write): count for write, count in writes.items() if write.isdigit()})
    rows = defaultdict(list)
    for call, status, cost in map(str.split, postgres.row(ROWS)):
        rows[int(call)].append((status, Decimal(cost)))
    for number, outcome in told.items():
        if (own := rows.get(number, []), arrived[number]) not in ALLOWED[outcome]:
            yield f"call {number} was told {outcome.value}, reached the upstream {arrived[number]} times, and has {own}"
    yield from (f"nobody made call {number}" for number in (rows.keys() | arrived.keys()) - told.keys())
    if len(set(sums := postgres.row(SUMS))) != 1:
        yield f"the rows, the balance, the hourly sums and the agent's spending differ: {sums}"


def detects_corruption(postgres: Postgres, told: Mapping[int, Outcome], arrived: Counter[str]) -> bool:
    """Doubles one paid row and drops another, which leaves every sum right. It must be the last check."""
    doubled, *_, dropped = (number for number, outcome in told.items() if outcome is Outcome.SUCCESS)
    of_call = """usage_logs WHERE metadata ->> 'arguments' = '{{"id":"{}"}}'""".format
    postgres.row(f"""DELETE FROM {of_call(dropped)}; INSERT INTO usage_logs SELECT gen_random_uuid(), workspace_id,
        created_at, latency_ms, cost_cents, provider_id, status, metadata FROM {of_call(doubled)}""")
    return [int(violation.split()[1]) for violation in violations(postgres, told, arrived)] == [doubled, dropped]
