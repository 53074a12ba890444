"""Writes the linker script that puts the functions which requests run next to each other.

Left where they are, they lie on some 400 pages of a large binary, which with the kernel's is more than the CPU's TLB
holds. Each function is named without its hash, so the script outlasts a change of code, of a dependency or of Rust.
"""

import re
import subprocess
from pathlib import Path

from . import install
from .callgrind import Profiler
from .ledger import Ledger
from .load import Side
from .scenarios import Scenario

SCRIPT = install.ROOT / "hot-functions.ld"
REQUESTS = ("304", "list", "call", "remote", "vendor-tls", "vendor-h2")
PASSES = 2
REQUESTS_PER_PASS = 100
MAX_COPY_BYTES = 2 << 10
MAX_SHARED_BYTES = 32 << 10
HEAD = """\
/* The functions that requests run, which are linked next to each other.
   `loadtest/run --record instructions` writes this file. */
SECTIONS { .text.hot : {
"""
TAIL = "} } INSERT BEFORE .text;\n"


def record(profiler: Profiler, ledger: Ledger, prepared: dict[str, Scenario], binary: Path) -> None:
    sizes = sizes_by_pattern(binary)
    remaining = set(sizes)
    groups: list[set[str]] = []
    shared: set[str] = set()
    for key in REQUESTS:
        patterns = remaining & {pattern_of(symbol) for symbol in symbols_run(profiler, ledger, prepared[key].toolgate)}
        remaining -= patterns
        # A generic function's pattern also matches its copies for other types, which would spread out a group.
        with_copies = {pattern for pattern in patterns if sum(sizes[pattern]) > max(sizes[pattern]) + MAX_COPY_BYTES}
        groups.append(patterns - with_copies)
        shared |= {pattern for pattern in with_copies if sum(sizes[pattern]) <= MAX_SHARED_BYTES}
    SCRIPT.write_text(HEAD + "".join(map(input_section_rule, [*groups, shared])) + TAIL, encoding="utf-8")


def symbols_run(profiler: Profiler, ledger: Ledger, side: Side) -> set[str]:
    """The first pass fills caches and pools. Each request has a new connection."""
    for _ in range(PASSES):
        profiler.reset()
        for _ in range(REQUESTS_PER_PASS):
            side.exchange.request.send(profiler.server.address, side.exchange.status)
    if side.is_billed:
        ledger.succeeded += PASSES * REQUESTS_PER_PASS
    return profiler.take_worker_profile().symbols


def input_section_rule(patterns: set[str]) -> str:
    """The linker goes through all functions once for each of these, so there are few."""
    return "*(\n" + "".join(f".text.{pattern}\n" for pattern in sorted(patterns)) + ")\n"


def pattern_of(symbol: str) -> str:
    """Rust's older mangling ends in the function's hash, its newer one has a hash for each crate, and
    AWS-LC's names have its version."""
    if symbol.startswith("_R"):
        return re.sub(r"Cs[0-9A-Za-z]+_", "Cs*_", symbol)
    if symbol.startswith("aws_lc_"):
        return re.sub(r"^aws_lc_\d+_\d+_\d+_", "aws_lc_*_", symbol)
    return re.sub(r"17h[0-9a-f]{16}E.*", "17h*", symbol)


def sizes_by_pattern(binary: Path) -> dict[str, list[int]]:
    listing = subprocess.check_output(["nm", "--defined-only", "--print-size", binary], text=True)
    sizes: dict[str, list[int]] = {}
    for size, symbol in re.findall(r"^\w+ (\w+) [tT] (\S+)$", listing, re.MULTILINE):
        sizes.setdefault(pattern_of(symbol), []).append(int(size, 16))
    return sizes
