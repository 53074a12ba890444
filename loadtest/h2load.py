"""One run of h2load, for HTTP/2. It cannot compare bodies, so their statuses and their total length are checked."""

import re

from . import Failure
from .load import Load, Run, Target
from .processes import Bench, output_of


def run(bench: Bench, target: Target, load: Load) -> Run:
    (address, exchange), body, log = target, bench.folder / "h2load-body", bench.folder / "h2load-requests"
    request = exchange.request
    body.write_bytes(request.body)
    log.unlink(missing_ok=True)
    command: list[object] = ["h2load", "--requests", load.requests, "--clients", load.connections, "--log-file", log]
    command += ["--connection-inactivity-timeout", "15s", *(["--data", body] if request.body else [])]
    command += [f"--header={name}: {value}" for name, value in request.headers.items() if name != "Connection"]
    output = output_of(bench, [*command, address.url() + request.target])

    rows = [line.split("\t") for line in log.read_text().splitlines()]
    right = [(int(start), int(micros)) for start, status, micros in rows if int(status) == exchange.status]
    data = re.search(r"\((\d+)\) data", output)
    is_whole = data and int(data[1]) == load.requests * len(exchange.body or b"")
    if "Application protocol: h2" not in output or len(right) != load.requests or not is_whole:
        raise Failure(f"{request.method} {request.target} got wrong responses in HTTP/2:\n{output}")
    seconds = (max(start + micros for start, micros in right) - min(right)[0]) / 1e6
    millis = sorted(micros / 1e3 for _, micros in right)
    return Run(len(right), seconds, millis[len(millis) // 2], millis[len(millis) * 99 // 100], millis[-1])
