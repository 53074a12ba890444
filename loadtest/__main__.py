"""The command line, and the order of a run."""

import argparse
import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from . import Failure, compiling, gateway, install, nginx, report, rounds, scenarios, waiting
from .ledger import Ledger
from .processes import Bench, choose_cores


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"no such file: {text}")
    return Path(text).resolve()


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="loadtest/run", description="Measure toolgate beside nginx, on loopback.")
    add = parser.add_argument
    add("--bin", type=file, metavar="PATH", help="the toolgate to measure (default: build the release binary)")
    add("--rounds", type=positive, metavar="N", help="turns that each server gets (default: 5)")
    add("--seconds", type=positive, metavar="N", help="the length of a turn (default: 4)")
    add("--connections", type=positive, metavar="N", default=64, help="open connections (default: 64)")
    add("--spec", type=file, metavar="PATH", help="also measure latency while this OpenAPI document compiles")
    add("--quick", action="store_true", help="one round of one second, to check that the load test works")
    add("--enforce", action="store_true", help="fail if a target is missed")
    return parser.parse_args()


def run(arguments: argparse.Namespace) -> None:
    plan = rounds.Plan(
        rounds=arguments.rounds or (1 if arguments.quick else 5),
        seconds=arguments.seconds or (1 if arguments.quick else 4),
        warm_up_seconds=0.2 if arguments.quick else 1,
        connections=arguments.connections,
    )
    spec = compiling.Spec.read(arguments.spec) if arguments.spec else None
    server_core, load_core = choose_cores()
    install.programs()
    binary = arguments.bin or install.release_binary()

    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(TemporaryDirectory(prefix="toolgate-loadtest-")))
        bench = Bench(folder, cleanup, server_core, load_core)
        os.sched_setaffinity(0, {load_core})
        upstream = nginx.upstream(bench)
        toolgate = gateway.start(bench, binary, upstream.port)
        ledger = Ledger(toolgate)
        poll, listing, call, remote_call = scenarios.prepare(bench, toolgate, ledger, upstream.port)

        results = rounds.compare(bench, ledger, [poll, listing, call, remote_call], plan)
        print(report.comparison(results), report.memory(results), sep="\n\n", end="\n\n", flush=True)
        print(report.while_waiting(waiting.measure(bench, ledger, call, plan)), end="\n\n", flush=True)
        if spec:
            outcome = compiling.measure(bench, toolgate, ledger, spec, upstream.port, [poll, call], plan)
            print(report.while_compiling(outcome), end="\n\n")
        print(report.conditions(binary, ledger, plan))

    if arguments.enforce and (missed := report.missed_targets(results)):
        raise Failure("missed the target for " + "; ".join(missed))


def main() -> None:
    # An exception unwinds the stack, and that is what stops the servers and removes their files.
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        run(read_arguments())
    except Failure as failure:
        sys.exit(f"loadtest: {failure}")


if __name__ == "__main__":
    main()
