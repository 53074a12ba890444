"""Counts the instructions that a request takes, which shows changes far smaller than the noise in any timing.

A replica runs under callgrind and is sent one request at a time. Only its worker thread is counted, because the work of
the other threads depends on how much time passes. The kernel's work is not counted.
"""

import json
from pathlib import Path

from . import Failure, callgrind, hot_functions
from .callgrind import Profiler
from .figures import Figure, Section
from .ledger import Ledger
from .load import Side
from .processes import Bench
from .scenarios import Scenario

REQUESTS = ("304", "list", "call")
RECORDED = Path(__file__).with_name("instructions.json")
MAX_PERCENT = 102
ROUNDS = 3
REQUESTS_PER_ROUND = 500


def measure(bench: Bench, ledger: Ledger, prepared: dict[str, Scenario], *, record: bool) -> Section:
    with callgrind.replica(bench, ledger.gateway) as profiler:
        counts = {key: least_per_request(profiler, ledger, prepared[key].toolgate) for key in REQUESTS}
        if record:
            RECORDED.write_text(json.dumps(counts, indent=2) + "\n", encoding="utf-8")
            hot_functions.record(profiler, ledger, prepared, Path(ledger.gateway.command[0]))

    recorded = json.loads(RECORDED.read_text(encoding="utf-8"))
    figures = []
    for key, count in counts.items():
        note = f"{count:,} beside {recorded[key]:,}"
        figures.append(Figure(prepared[key].name, 100 * count / recorded[key], "%", MAX_PERCENT, note))
    return Section("The worker's instructions for each request, beside the recorded count", figures)


def least_per_request(profiler: Profiler, ledger: Ledger, side: Side) -> int:
    """The first round fills caches and pools, and a timer can fire in any, so the lowest count is the request's own."""
    exchange = side.exchange
    totals = []
    with profiler.server.address.connect() as connection:
        for _ in range(ROUNDS):
            profiler.reset()
            for _ in range(REQUESTS_PER_ROUND):
                response = exchange.request.send(connection, exchange.status)
                if response.body != exchange.body:
                    raise Failure(f"{exchange.request.target} got a wrong response: {response.body[:500]!r}")
            totals.append(profiler.take_worker_profile().instructions)
    if side.is_billed:
        ledger.succeeded += ROUNDS * REQUESTS_PER_ROUND
    return round(min(totals) / REQUESTS_PER_ROUND)
