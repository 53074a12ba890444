"""Counts the instructions that a request takes, which shows changes far smaller than the noise in any timing.

A replica runs under callgrind and is sent one request at a time. Only its worker thread is counted, because the work of
the other threads depends on how much time passes. The kernel's work is not counted.
"""

import json
import re
import subprocess
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

from . import Failure, gateway
from .figures import Figure, Section
from .gateway import Gateway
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
    dumps = Path(mkdtemp(prefix="callgrind-", dir=bench.folder))
    callgrind = ["valgrind", "--quiet", "--tool=callgrind", "--separate-threads=yes"]
    callgrind += [f"--callgrind-out-file={dumps}/dump", f"--vgdb-prefix={dumps}/vgdb"]
    counted = replace(ledger.gateway, command=[*callgrind, *ledger.gateway.command])
    with gateway.replica(bench, counted) as replica:
        counts = {key: least_per_request(replica, dumps, ledger, prepared[key].toolgate) for key in REQUESTS}
    if record:
        RECORDED.write_text(json.dumps(counts, indent=2) + "\n", encoding="utf-8")

    recorded = json.loads(RECORDED.read_text(encoding="utf-8"))
    figures = []
    for key, count in counts.items():
        note = f"{count:,} beside {recorded[key]:,}"
        figures.append(Figure(prepared[key].name, 100 * count / recorded[key], "%", MAX_PERCENT, note))
    return Section("The worker's instructions for each request, beside the recorded count", figures)


def least_per_request(replica: Gateway, dumps: Path, ledger: Ledger, side: Side) -> int:
    """The first round fills caches and pools, and a timer can fire in any, so the lowest count is the request's own."""
    exchange = side.exchange
    totals = []
    with replica.server.address.connect() as connection:
        for _ in range(ROUNDS):
            command_callgrind(replica, dumps, "zero")
            for _ in range(REQUESTS_PER_ROUND):
                response = exchange.request.send(connection, exchange.status)
                if response.body != exchange.body:
                    raise Failure(f"{exchange.request.target} got a wrong response: {response.body[:500]!r}")
            command_callgrind(replica, dumps, "dump")
            totals.append(take_busiest_thread(dumps))
    if side.is_billed:
        ledger.succeeded += ROUNDS * REQUESTS_PER_ROUND
    return round(min(totals) / REQUESTS_PER_ROUND)


def command_callgrind(replica: Gateway, dumps: Path, command: str) -> None:
    vgdb = ["vgdb", f"--vgdb-prefix={dumps}/vgdb", f"--pid={replica.server.process.child.pid}", command]
    done = subprocess.run(vgdb, capture_output=True, text=True, timeout=120, check=False)
    if done.returncode != 0:
        raise Failure(f"vgdb {command} failed: {done.stderr}")


def take_busiest_thread(dumps: Path) -> int:
    """Reads and deletes the last dump, which has a file for each thread. The busiest thread is the worker."""
    totals = []
    for file in dumps.glob("dump.*"):
        totals += re.findall(rb"^totals: (\d+)", file.read_bytes(), re.MULTILINE)
        file.unlink()
    if not totals:
        raise Failure("callgrind wrote no counts")
    return max(map(int, totals))
