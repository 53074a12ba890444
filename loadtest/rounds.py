"""Runs the servers by turns, and measures each turn.

After a warm-up, every round gives each server one turn at each scenario. Every other round goes in reverse order, so
that a drift in the machine's speed favours neither. CPU per request is the whole process's CPU clock, user and system
time of all threads, divided by the answers. After calls, the clock is read only once their rows are in PostgreSQL.
PostgreSQL's CPU covers the same span, so it leaves out checkpoints and vacuums that come later.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from . import wrk
from .ledger import Ledger
from .processes import Bench
from .scenarios import Scenario
from .wrk import Load, Run, Side


@dataclass(frozen=True)
class Plan:
    rounds: int
    seconds: float
    warm_up_seconds: float
    connections: int


@dataclass(frozen=True)
class Turn:
    run: Run
    cpu_us: float
    postgres_us_per_row: float | None
    peak_resident_bytes: int


@dataclass(frozen=True)
class Series:
    side: Side
    turns: list[Turn]

    def cpu_us(self) -> float:
        return median(turn.cpu_us for turn in self.turns)

    def peak_resident_bytes(self) -> int:
        return max(turn.peak_resident_bytes for turn in self.turns)


@dataclass(frozen=True)
class Result:
    scenario: Scenario
    toolgate: Series
    baselines: list[Series]

    def nginx(self) -> Series:
        return min(self.baselines, key=Series.cpu_us)

    def ratio(self) -> float:
        return self.toolgate.cpu_us() / self.nginx().cpu_us()

    def ratios_by_round(self) -> list[float]:
        pairs = zip(self.toolgate.turns, self.nginx().turns, strict=True)
        return [ours.cpu_us / theirs.cpu_us for ours, theirs in pairs]


def compare(bench: Bench, ledger: Ledger, scenarios: Sequence[Scenario], plan: Plan) -> list[Result]:
    results = [
        Result(scenario, Series(scenario.toolgate, []), [Series(side, []) for side in scenario.baselines])
        for scenario in scenarios
    ]
    order = [series for result in results for series in (result.toolgate, *result.baselines)]
    print("warming up", file=sys.stderr)
    for series in order:
        take_turn(bench, ledger, series.side, Load(plan.warm_up_seconds, plan.connections))
    for number in range(1, plan.rounds + 1):
        print(f"round {number} of {plan.rounds}", file=sys.stderr)
        for series in order:
            series.turns.append(take_turn(bench, ledger, series.side, Load(plan.seconds, plan.connections)))
        ledger.audit()
        order.reverse()
    return results


def take_turn(bench: Bench, ledger: Ledger, side: Side, load: Load) -> Turn:
    postgres = ledger.gateway.postgres
    postgres_before, before = postgres.cpu_seconds(), side.server.cpu_seconds()
    (run,) = wrk.run(bench, [side], load)
    if side.is_billed:
        ledger.succeeded += run.answers
        ledger.wait_until_stored()
    cpu_us = (side.server.cpu_seconds() - before) * 1e6 / run.answers
    postgres_us = (postgres.cpu_seconds() - postgres_before) * 1e6 / run.answers if side.is_billed else None
    return Turn(run, cpu_us, postgres_us, side.server.peak_resident_bytes())
