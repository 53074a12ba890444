"""Runs the servers by turns, and measures each turn.

After a warm-up, every round gives each server one turn at each scenario. Every other round goes in reverse order, so
that a drift in the machine's speed favours neither. CPU per request is the whole process's CPU clock, user and system
time of all threads, divided by the responses. After calls, the clock is read only once their rows are in PostgreSQL.
PostgreSQL's CPU covers the same span, so it leaves out checkpoints and vacuums that come later.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import truediv
from statistics import median
from typing import TypeVar

from . import h2load, visits, wrk
from .figures import Figure
from .ledger import Ledger
from .load import Load, Run, Side
from .processes import Bench, Server
from .scenarios import Scenario

T = TypeVar("T")


@dataclass(frozen=True)
class Plan:
    rounds: int
    load: Load
    is_quick: bool

    def warm_up(self) -> Load:
        return replace(self.load, seconds=self.load.seconds / 2, requests=self.load.requests // 2)

    def finer(self) -> "Plan":
        """A shared machine's speed changes within seconds, and short turns let two servers meet the same one."""
        return (
            self if self.is_quick else Plan(self.rounds * 5, replace(self.load, seconds=self.load.seconds / 5), False)
        )

    def orders(self, what: str, turns: Sequence[T]) -> Iterator[T]:
        for number in range(self.rounds if turns else 0):
            print(f"{what}: round {number + 1} of {self.rounds}", file=sys.stderr)
            yield from reversed(turns) if number % 2 else turns


@dataclass(frozen=True)
class Turn:
    run: Run
    cpu_us: float
    postgres_us_per_row: float | None
    resident_bytes: int


@dataclass(frozen=True)
class Series:
    side: Side
    turns: list[Turn]

    def costs(self) -> list[float]:
        return [turn.cpu_us for turn in self.turns]

    def cpu_us(self) -> float:
        return median(self.costs())


@dataclass(frozen=True)
class Result:
    scenario: Scenario
    toolgate: Series
    baselines: list[Series]

    def nginx(self) -> Series:
        """The set-up beside which toolgate does worst."""
        return max(self.baselines, key=lambda theirs: median(map(truediv, self.toolgate.costs(), theirs.costs())))

    def figure(self) -> Figure:
        scenario = self.scenario
        return Figure.ratio(scenario.name, self.toolgate.costs(), self.nginx().costs(), "µs", scenario.target)


def compare(bench: Bench, ledger: Ledger, scenarios: Sequence[Scenario], plan: Plan) -> list[Result]:
    results = [
        Result(scenario, Series(scenario.toolgate, []), [Series(side, []) for side in scenario.baselines])
        for scenario in scenarios
    ]
    order = [series for result in results for series in (result.toolgate, *result.baselines)]
    for series in order:
        measure_turn(bench, ledger, series.side, plan.warm_up())
    for series in plan.orders("CPU", order):
        series.turns.append(measure_turn(bench, ledger, series.side, plan.load))
    ledger.audit()
    return results


def measure_turn(bench: Bench, ledger: Ledger, side: Side, load: Load) -> Turn:
    def generate() -> Run:
        target = (side.server.address, side.exchange)
        if side.visit:
            return visits.run(bench, target, side.visit, load)
        return h2load.run(bench, target, load) if side.is_http2 else wrk.run(bench, [target], load)[0]

    return metered(side.server, ledger if side.is_billed else None, generate)


def metered(server: Server, ledger: Ledger | None, generate: Callable[[], Run]) -> Turn:
    """With a `ledger`, the requests are priced calls."""
    postgres_before, before = ledger.gateway.postgres.cpu_seconds() if ledger else 0, server.cpu_seconds()
    run, postgres_us = generate(), None
    if ledger:
        ledger.succeeded += run.responses
        ledger.wait_until_stored()
        postgres_us = (ledger.gateway.postgres.cpu_seconds() - postgres_before) * 1e6 / run.responses
    return Turn(run, (server.cpu_seconds() - before) * 1e6 / run.responses, postgres_us, server.resident_bytes())


def measure_by_turns(bench: Bench, ledger: Ledger, name: str, sides: Sequence[Side], plan: Plan) -> list[list[Turn]]:
    """Each side's turns."""
    turns: list[list[Turn]] = [[] for _ in sides]
    for side, own in plan.orders(name, list(zip(sides, turns, strict=True))):
        own.append(measure_turn(bench, ledger, side, plan.load))
    return turns
