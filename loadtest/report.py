"""The figures as Markdown: medians of the rounds, with the least and the most in brackets."""

import json
import os
import platform
import re
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median

from . import compiling, plot, waiting
from .figures import Figure, Section
from .ledger import PRICE_CENTS, Ledger
from .rounds import Plan, Result, Series

MEMORY_TARGET_MB = 60


def markdown(section: Section) -> str:
    rows = [
        [
            figure.name,
            figure.note,
            f"**{figure.amount()}**{extremes(figure.rounds, '.2f' if figure.unit == 'x' else ',.0f')}",
            "" if figure.at_most is None else f"{figure.at_most:g}, {'**missed**' if figure.is_missed() else 'met'}",
        ]
        for figure in section.figures
    ]
    parts = [f"## {section.title}", table(["What", "From", "Figure", "Target"], rows) if rows else "", section.text]
    return "\n\n".join(filter(None, parts)) + "\n"


def save(folder: Path, sections: Sequence[Section]) -> None:
    """The plot is of the first section."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.md").write_text("\n".join(map(markdown, sections)), encoding="utf-8")
    (folder / "results.json").write_text(json.dumps(list(map(asdict, sections)), indent=1) + "\n", encoding="utf-8")
    (folder / "results.svg").write_text(plot.chart(sections[0]), encoding="utf-8")


def comparison(results: Sequence[Result]) -> Section:
    measured = [(result.scenario.name, series) for result in results for series in (result.toolgate, *result.baselines)]
    return Section("CPU per request beside nginx's", [result.figure() for result in results], *particulars(measured))


def particulars(measured: Sequence[tuple[str, Series]]) -> tuple[str, object]:
    head = ["Request", "Server", "Requests/s", "p50 ms", "p99 ms", "CPU µs", "Core busy", "PostgreSQL µs/row", "MB"]
    details = [
        {"request": name, "server": series.side.name, "turns": list(map(asdict, series.turns))}
        for name, series in measured
    ]
    return table(head, ([name, *cells(series)] for name, series in measured)), details


def cells(series: Series) -> list[str]:
    turns = series.turns
    per_row = [turn.postgres_us_per_row for turn in turns if turn.postgres_us_per_row is not None]
    return [
        series.side.name,
        f"{median(turn.run.rate() for turn in turns):,.0f}",
        f"{median(turn.run.p50_ms for turn in turns):.2f}",
        f"{median(turn.run.p99_ms for turn in turns):.2f}",
        spread(series.costs(), ".1f"),
        # Well under 100%, the load's core set the pace, and requests per second understate the server.
        f"{median(turn.cpu_us * turn.run.rate() / 1e6 for turn in turns):.0%}",
        f"{median(per_row):.1f}" if per_row else "",
        f"{max(turn.resident_bytes for turn in turns) / 1e6:.0f}",
    ]


def memory(peak_bytes: int) -> Section:
    note = "polls, lists and 1 KB calls"
    return Section("Memory", [Figure("Peak resident memory", peak_bytes / 1e6, "MB", MEMORY_TARGET_MB, note)])


def while_compiling(outcome: compiling.Outcome) -> str:
    rows = [
        [
            name,
            "compiling" if is_compiling else "nothing",
            spread([run.rate() for run in runs], ",.0f"),
            spread([run.p50_ms for run in runs], ".2f"),
            spread([run.p99_ms for run in runs], ".2f"),
            f"{max(run.max_ms for run in runs):.2f}",
        ]
        for (name, is_compiling), runs in sorted(outcome.runs.items())
    ]
    return (
        f"{table(['Request', 'Meanwhile', 'Requests/s', 'p50 ms', 'p99 ms', 'Max ms'], rows)}\n\n"
        f"Each kind of request had {compiling.CONNECTIONS} connections that paused {compiling.PAUSE_MS} ms after an "
        f"response. {outcome.spec.name} ({len(outcome.spec.text.encode()) / 1e6:.1f} MB, {outcome.tools} tools) took "
        f"{spread(outcome.compile_seconds, '.2f')} s to apply; edits applied: {len(outcome.compile_seconds)}. "
        f"Resident memory peaked at {outcome.peak_resident_bytes / 1e6:.1f} MB."
    )


def while_waiting(outcome: waiting.Outcome) -> Section:
    name = f"A priced call beside {outcome.calls:,} that wait, over one alone"
    text = (
        f"While they waited, toolgate had {outcome.database_connections} database connections open and none in use, "
        f"and {max(turn.resident_bytes for turn in outcome.beside.turns) / 1e6:.0f} MB of memory."
    )
    return Section("Approvals", [Figure.ratio(name, outcome.beside.costs(), outcome.alone.costs(), "µs")], text)


def conditions(binary: Path, ledger: Ledger, plan: Plan) -> str:
    model = re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    versions = [
        first_line(str(binary), "--version"),
        first_line("nginx", "-v").removeprefix("nginx version: "),
        first_line("wrk", "--version").partition(" [")[0],
        f"PostgreSQL {ledger.gateway.postgres.row('SHOW server_version')[0]}",
    ]
    lines = [
        f"Rounds: {plan.rounds} of {plan.load.seconds} s, {plan.load.connections} connections. Median (range).",
        f"Every response was right. All {ledger.succeeded + ledger.refused:,} calls have their usage row, and the "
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
