"""Measures how polls and calls fare while a large spec compiles on the same core.

A modest load of both runs at once, by turns alone and beside a loop that PUTs the spec as a connection. Each PUT
counts up a digit in an operation's id, so no cache can serve it. An agent selects all the tools, so all must be built.
The connection points at the local upstream, and its tools are never called.
"""

import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from threading import Event
from typing import Self

from . import Failure, mcp, shop_api, wrk
from .client import HOST, Request, compact
from .gateway import Gateway
from .ledger import WORKSPACE, Ledger
from .load import Load, Run
from .processes import Bench
from .rounds import Plan
from .scenarios import Scenario, result_of

CONNECTIONS = 4
PAUSE_MS = 10
OPERATION_ID = re.compile(r"""\boperationId["']?\s*:\s*["']?(?=\w)""")


@dataclass(frozen=True)
class Spec:
    name: str
    text: str

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(path.name, path.read_text(encoding="utf-8", errors="replace"))

    def __post_init__(self) -> None:
        if not OPERATION_ID.search(self.text):
            raise Failure(f"{self.name} has no operationId to change between compiles")


@dataclass(frozen=True)
class Outcome:
    spec: Spec
    tools: int
    compile_seconds: list[float]
    # By the scenario's name, and by whether the spec was compiling.
    runs: dict[tuple[str, bool], list[Run]]
    peak_resident_bytes: int


def measure(
    bench: Bench,
    gateway: Gateway,
    ledger: Ledger,
    spec: Spec,
    upstream_port: int,
    scenarios: Sequence[Scenario],
    plan: Plan,
) -> Outcome:
    print(f"compiling {spec.name}", file=sys.stderr)
    requests = edits(gateway, spec, upstream_port)
    compile_seconds = []

    def compile_once() -> None:
        request, started = next(requests), time.monotonic()
        if not request.send(gateway.server.address).json()["changes"]:
            raise Failure(f"toolgate saw no change in {spec.name}, so it compiled nothing")
        compile_seconds.append(time.monotonic() - started)

    compile_once()
    compile_seconds.clear()
    agent = mcp.Agent.of(gateway.admin("PUT", f"{WORKSPACE}/agents/reader", {"tools": ["connection_large_*"]}))
    listed = result_of(agent.list_tools().send(gateway.server.address))["tools"]
    tools = sum(tool["name"].startswith("connection_large_") for tool in listed)
    if not tools:
        raise Failure(f"{spec.name} gave no tools")

    sides, load = [scenario.toolgate for scenario in scenarios], Load(plan.load.seconds, CONNECTIONS, pause_ms=PAUSE_MS)
    runs: dict[tuple[str, bool], list[Run]] = {}
    for number in range(1, plan.rounds + 1):
        print(f"round {number} of {plan.rounds}, with and without compiling", file=sys.stderr)
        for is_compiling in (False, True):
            with repeating(compile_once) if is_compiling else nullcontext():
                finished = wrk.run(bench, [(side.server.address, side.exchange) for side in sides], load)
            for scenario, run in zip(scenarios, finished, strict=True):
                runs.setdefault((scenario.name, is_compiling), []).append(run)
                ledger.succeeded += run.responses if scenario.toolgate.is_billed else 0
        ledger.audit()
    return Outcome(spec, tools, compile_seconds, runs, gateway.server.resident_bytes(peak=True))


def edits(gateway: Gateway, spec: Spec, upstream_port: int) -> Iterator[Request]:
    """The body is encoded only once, because this program shares a core with wrk."""
    mark = "LOADTEST_EDIT"
    connection = {
        "openapi": {"text": OPERATION_ID.sub(rf"\g<0>{mark}", spec.text, count=1)},
        "base_url": f"http://{HOST}:{upstream_port}",
        "auth": {"type": "bearer", "secret": shop_api.SECRET},
    }
    head, _, tail = compact(connection).partition(mark.encode())
    target = f"/admin/v1/{WORKSPACE}/connections/large"
    for revision in count():
        yield Request("PUT", target, gateway.headers(), b"%sr%d%s" % (head, revision, tail))


@contextmanager
def repeating(work: Callable[[], None]) -> Iterator[None]:
    """Does `work` over and over in a thread. Leaving waits for the last of it, and raises what it raised."""
    stop = Event()

    def loop() -> None:
        while not stop.is_set():
            work()

    with ThreadPoolExecutor(1) as pool:
        looping = pool.submit(loop)
        try:
            yield
        finally:
            stop.set()
        looping.result()
