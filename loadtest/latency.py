"""Measures the 99th percentile at a fixed rate: half of what nginx's CPU per request would let one core serve."""

from collections.abc import Sequence
from functools import partial

from . import pace
from .figures import Figure, Section
from .ledger import Ledger
from .processes import Bench
from .rounds import Plan, Result, metered

# A debug build would fall ever further behind a real rate.
QUICK_RATE = 200


def measure(bench: Bench, ledger: Ledger, results: Sequence[Result], plan: Plan) -> Section:
    figures = []
    for result in results:
        rate = QUICK_RATE if plan.is_quick else round(1e6 / result.nginx().cpu_us() / 2, -2)
        ours: list[float] = []
        theirs: list[float] = []
        for side, tails in plan.orders("latency", [(result.toolgate.side, ours), (result.nginx().side, theirs)]):
            generate = partial(pace.run, bench, side.server.address, pace.deck(bench, [side.exchange]), plan.load, rate)
            tails.append(metered(side.server, ledger if side.is_billed else None, generate).run.p99_ms)
        figures.append(Figure.ratio(f"{result.scenario.name}, {rate:,.0f} a second", ours, theirs, "ms", 2))
    ledger.audit()
    return Section("p99 beside nginx's, at half its capacity", figures)
