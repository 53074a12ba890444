"""One run of wrk, which fails unless every request gets exactly the expected status and body.

When time is up, check.lua stops sending and waits for the answers still due. So the count of answers is the count of
requests that the server handled, with no allowance. Each connection sends its next request after the last answer, and
wrk's percentiles make up for the requests that a slow answer held back.
"""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from . import Failure
from .client import HOST, Request
from .processes import Bench, Process, Server, running

SCRIPT = Path(__file__).with_name("check.lua")
PATIENCE_SECONDS = 15


@dataclass(frozen=True)
class Side:
    """A server, what it is asked, and what it must answer."""

    name: str
    server: Server
    request: Request
    status: int
    body: bytes
    is_billed: bool = False


@dataclass(frozen=True)
class Load:
    seconds: float
    connections: int
    pause_ms: int = 0


@dataclass(frozen=True)
class Run:
    answers: int
    seconds: float
    p50_ms: float
    p99_ms: float
    max_ms: float


def run(bench: Bench, sides: Sequence[Side], load: Load) -> list[Run]:
    """Puts the load on all of `sides` at once."""
    with ExitStack() as stack:
        processes = [stack.enter_context(started(bench, side, load)) for side in sides]
        return [finish(process, side, load) for process, side in zip(processes, sides, strict=True)]


@contextmanager
def started(bench: Bench, side: Side, load: Load) -> Iterator[Process]:
    with TemporaryDirectory(prefix="wrk-", dir=bench.folder) as folder:
        request, body, log = (Path(folder, name) for name in ("request", "body", "wrk.log"))
        request.write_bytes(side.request.encode())
        body.write_bytes(side.body)
        command = ["wrk", "--threads", 1, "--connections", load.connections, "--script", SCRIPT]
        command += ["--duration", math.ceil(load.seconds) + PATIENCE_SECONDS, "--timeout", PATIENCE_SECONDS]
        command += [f"http://{HOST}:{side.server.port}", "--"]
        command += [request, body, side.status, load.seconds, load.connections, load.pause_ms]
        with running(list(map(str, command)), bench.load_core, log) as process:
            yield process


def finish(process: Process, side: Side, load: Load) -> Run:
    status = process.child.wait()
    side.server.process.check_alive()
    output = process.log.read_text(errors="replace")
    line, _, first_wrong = output.partition("\nRESULT ")[2].partition("\n")
    if status != 0 or not line:
        raise Failure(f"wrk failed:\n{output}")
    result = json.loads(line)
    where = f"{side.name}, {side.request.method} {side.request.target}"
    if result["wrong"]:
        raise Failure(f"{where}: {result['wrong']} answers were wrong; the first had {first_wrong.strip()}")
    if result["broken"]:
        raise Failure(f"{where}: {result['broken']} requests timed out or lost their connection")
    if result["resting"] != load.connections or not result["right"]:
        raise Failure(f"{where}: requests went unanswered")
    return Run(result["right"], result["seconds"], result["p50"] / 1e3, result["p99"] / 1e3, result["max"] / 1e3)
