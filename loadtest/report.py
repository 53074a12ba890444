"""The figures as Markdown: medians of the rounds, with the least and the most in brackets."""

import os
import platform
import re
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median

from . import compiling, waiting
from .ledger import PRICE_CENTS, Ledger
from .rounds import Plan, Result, Series

MEMORY_TARGET_MB = 60


def comparison(results: Sequence[Result]) -> str:
    head = ["Request", "Server", "Requests/s", "p50 ms", "p99 ms", "CPU µs/request", "Core busy"]
    head += ["PostgreSQL µs/row", "Peak MB", "CPU ratio", "Target"]
    rows, slower = [], []
    for result in results:
        target, best = result.scenario.target, result.nginx()
        ratio = f"**{result.ratio():.2f}x**{extremes(result.ratios_by_round(), '.2f')}"
        verdict = f"{target}x, {'met' if result.ratio() <= target else '**missed**'}"
        rows += [[result.scenario.name, *cells(result.toolgate), ratio, verdict], ["", *cells(best), "", ""]]
        slower += [f"{other.side.name} ({other.cpu_us():.1f} µs)" for other in result.baselines if other is not best]
    return f"{table(head, rows)}\n\nMeasured too, and no cheaper: {', and '.join(slower)}."


def cells(series: Series) -> list[str]:
    turns = series.turns
    per_row = [turn.postgres_us_per_row for turn in turns if turn.postgres_us_per_row is not None]
    return [
        series.side.name,
        spread([turn.run.answers / turn.run.seconds for turn in turns], ",.0f"),
        spread([turn.run.p50_ms for turn in turns], ".2f"),
        spread([turn.run.p99_ms for turn in turns], ".2f"),
        spread([turn.cpu_us for turn in turns], ".1f"),
        # Well under 100%, the load's core set the pace, and requests per second understate the server.
        f"{median(turn.cpu_us * turn.run.answers / turn.run.seconds / 1e6 for turn in turns):.0%}",
        spread(per_row, ".1f") if per_row else "",
        f"{series.peak_resident_bytes() / 1e6:.1f}",
    ]


def peak_mb(results: Sequence[Result]) -> float:
    return max(result.toolgate.peak_resident_bytes() for result in results) / 1e6


def memory(results: Sequence[Result]) -> str:
    verdict = "met" if peak_mb(results) < MEMORY_TARGET_MB else "**missed**"
    return f"toolgate's peak resident memory: **{peak_mb(results):.1f} MB**. Target: {MEMORY_TARGET_MB} MB, {verdict}."


def missed_targets(results: Sequence[Result]) -> list[str]:
    missed = [result.scenario.name for result in results if result.ratio() > result.scenario.target]
    return missed if peak_mb(results) < MEMORY_TARGET_MB else [*missed, "memory"]


def while_compiling(outcome: compiling.Outcome) -> str:
    rows = [
        [
            name,
            "compiling" if is_compiling else "nothing",
            spread([run.answers / run.seconds for run in runs], ",.0f"),
            spread([run.p50_ms for run in runs], ".2f"),
            spread([run.p99_ms for run in runs], ".2f"),
            f"{max(run.max_ms for run in runs):.2f}",
        ]
        for (name, is_compiling), runs in sorted(outcome.runs.items())
    ]
    return (
        f"{table(['Request', 'Meanwhile', 'Requests/s', 'p50 ms', 'p99 ms', 'Max ms'], rows)}\n\n"
        f"Each kind of request had {compiling.CONNECTIONS} connections that paused {compiling.PAUSE_MS} ms after an "
        f"answer. {outcome.spec.name} ({len(outcome.spec.text.encode()) / 1e6:.1f} MB, {outcome.tools} tools) took "
        f"{spread(outcome.compile_seconds, '.2f')} s to apply; edits applied: {len(outcome.compile_seconds)}. "
        f"Resident memory peaked at {outcome.peak_resident_bytes / 1e6:.1f} MB."
    )


def while_waiting(outcome: waiting.Outcome) -> str:
    alone, beside = outcome.alone, outcome.beside
    ratios = [theirs.cpu_us / ours.cpu_us for ours, theirs in zip(alone.turns, beside.turns, strict=True)]
    return (
        f"Beside {waiting.CALLS:,} calls that waited for approval, a priced call cost **{spread(ratios, '.2f')}** "
        f"times its CPU alone: {beside.cpu_us():.1f} µs against {alone.cpu_us():.1f} µs. While they waited, toolgate "
        f"had {outcome.database_connections} database connections open and none in use. Resident memory peaked at "
        f"{beside.peak_resident_bytes() / 1e6:.1f} MB."
    )


def conditions(binary: Path, ledger: Ledger, plan: Plan) -> str:
    model = re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    versions = [
        first_line(str(binary), "--version"),
        first_line("nginx", "-v").removeprefix("nginx version: "),
        first_line("wrk", "--version").partition(" [")[0],
        f"PostgreSQL {ledger.gateway.postgres.row('SHOW server_version')[0]}",
    ]
    lines = [
        f"Rounds: {plan.rounds} of {plan.seconds} s, {plan.connections} connections. Figures: median (range).",
        f"Every answer was right. All {ledger.succeeded + ledger.refused:,} calls have their usage row, and the "
        f"{ledger.succeeded:,} successes cost exactly {ledger.succeeded * PRICE_CENTS:,} cents.",
        f"Machine: {model[1] if model else platform.machine()}, {os.cpu_count()} CPUs, Linux {platform.release()}.",
        f"Versions: {', '.join(versions)}.",
    ]
    return "\n".join(f"- {line}" for line in lines)


def first_line(*command: str) -> str:
    # wrk ends with an error status after printing its version, and nginx prints its own to stderr.
    ended = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    return ended.stdout.partition("\n")[0]


def spread(values: Sequence[float], style: str) -> str:
    return f"{median(values):{style}}{extremes(values, style)}"


def extremes(values: Sequence[float], style: str) -> str:
    return f" ({min(values):{style}} to {max(values):{style}})" if len(values) > 1 else ""


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Padded to be read in a terminal too. The first two columns hold words, and the rest figures."""
    lines = [head, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * (width - 1) + ("-" if at < 2 else ":") for at, width in enumerate(widths)])

    def padded(line: Sequence[str]) -> Iterable[str]:
        return (cell.ljust(widths[at]) if at < 2 else cell.rjust(widths[at]) for at, cell in enumerate(line))

    return "\n".join(f"| {' | '.join(padded(line))} |" for line in lines)
