"""Measures the 99th percentile at a fixed rate: half of what nginx's CPU per request would let one core serve."""

from collections.abc import Sequence
from functools import partial
from statistics import median

from . import pace
from .figures import Figure, Section
from .ledger import Ledger
from .load import Side
from .processes import Bench
from .rounds import Plan, Result, measure_turn, metered

# A debug build would fall ever further behind a real rate.
QUICK_RATE = 200


def measure(bench: Bench, ledger: Ledger, results: Sequence[Result], plan: Plan) -> Section:
    def p99(side: Side, rate: float) -> float:
        generate = partial(
            pace.run, bench, side.server.address, pace.request_file(bench, [side.exchange]), plan.load, rate
        )
        return metered(side.server, ledger if side.is_billed else None, generate).run.p99_ms

    figures = []
    for result in results:
        sides, rates = [result.toolgate.side, result.nginx().side], []
        tails: dict[str, list[float]] = {side.name: [] for side in sides}
        for turn, side in enumerate(plan.orders("latency", sides)):
            # A shared machine's speed drifts, so each round finds the capacity anew.
            if turn % 2 == 0:
                capacity = 1e6 / measure_turn(bench, ledger, sides[1], plan.warm_up()).cpu_us
                rates.append(QUICK_RATE if plan.is_quick else capacity / 2)
            tails[side.name].append(p99(side, rates[-1]))
        ours, theirs = tails.values()
        name = f"{result.scenario.name}, {round(median(rates), -2):,.0f} a second"
        figures.append(Figure.ratio(name, ours, theirs, "ms", 2))
    ledger.audit()
    return Section("p99 beside nginx's, at half its capacity", figures)
