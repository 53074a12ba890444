"""The command line, and the order of a run."""

import argparse
import json
import os
import resource
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import SplitResult, urlsplit

from . import (
    Failure,
    baseline,
    compiling,
    gateway,
    install,
    instructions,
    latency,
    neighbours,
    own,
    pace,
    peers,
    replicas,
    report,
    rounds,
    rules,
    scale,
    scenarios,
    site_calls,
    soak,
    stdio,
    sync,
    users,
    vendors,
    visits,
    waiting,
)
from .figures import Section
from .ledger import Ledger
from .load import Load
from .processes import Bench, choose_cores

SMALL_REQUESTS = ("304", "200", "list", "call", "remote", "vendor-tls", "vendor-h2")
VISITS = ("new", "new-close", "new-tls", "new-h2", "new-resumed", "new-mlkem")
REQUESTS = (*SMALL_REQUESTS, *VISITS, "large", "304-tls", "304-h2", "call-tls", "call-h2")
DEFAULT_PARTS = (*REQUESTS, "latency", "sync", "waiting", "replicas", "vendors", "stdio", "rules")
PARTS = (*DEFAULT_PARTS, "sites", "neighbours", "instructions", "peers", "fleet", "users", "soak")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"no such file: {text}")
    return Path(text).resolve()


def url(text: str) -> SplitResult:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise argparse.ArgumentTypeError("expected an http or https URL")
    return parts


def part(text: str) -> str:
    if text not in PARTS:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(PARTS)}")
    return text


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="loadtest/run", description="Measure toolgate beside nginx, on loopback.")
    add = parser.add_argument
    add("parts", type=part, nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all but the last six)")
    add("--all", action="store_true", help="every part")
    add("--bin", type=file, metavar="PATH", help="the toolgate to measure (default: build the release binary)")
    add("--baseline", type=file, metavar="PATH", help="also compare a fleet with this toolgate's")
    add("--distinct-sites", action="store_true", help="in that fleet, give each site tools of its own")
    add(
        "--out",
        type=Path,
        metavar="DIR",
        default=install.ROOT / "target" / "loadtest",
        help="for the table, JSON and plot",
    )
    add("--rounds", type=positive, metavar="N", default=7, help="turns that each server gets (default: 7)")
    add("--seconds", type=positive, metavar="N", default=2, help="the length of a turn (default: 2)")
    add("--connections", type=positive, metavar="N", default=64, help="open connections (default: 64)")
    add("--spec", type=file, metavar="PATH", help="also measure latency while this OpenAPI document compiles")
    add("--quick", action="store_true", help="one short round and a small fleet, to check that the load test works")
    add("--enforce", action="store_true", help="fail if a target is missed")
    add("--record", action="store_true", help="save the counts and the hot functions that `instructions` finds")
    add = parser.add_argument_group("a gateway of your own, in place of all the parts").add_argument
    add("--site", type=url, metavar="URL", help="a site's config URL")
    add("--agent", type=url, metavar="URL", help="an agent's MCP URL; its key is read from TOOLGATE_AGENT_KEY")
    add("--call", metavar="TOOL", help="also call this tool of the agent: each call is real, and is billed")
    add("--arguments", type=json.loads, metavar="JSON", default={}, help="the call's arguments")
    arguments = parser.parse_args()
    if arguments.call and not arguments.agent:
        parser.error("--call needs --agent")
    return arguments


def sections(bench: Bench, arguments: argparse.Namespace, plan: rounds.Plan) -> Iterator[Section]:
    if arguments.site or arguments.agent:
        polls = own.polls(arguments.site) if arguments.site else ()
        posts = own.posts(arguments.agent, arguments.call, arguments.arguments) if arguments.agent else ()
        yield own.measure(bench, dict([*polls, *posts]), plan)
        return
    parts = PARTS if arguments.all else arguments.parts or (() if arguments.baseline else DEFAULT_PARTS)
    spec = compiling.Spec.read(arguments.spec) if arguments.spec else None
    binary = arguments.bin or install.release_binary("toolgate")
    pace.program()
    visits.program()
    if "peers" in parts:
        peers.programs()
    os.sched_setaffinity(0, {bench.load_core})
    upstreams = scenarios.Upstreams.start(bench)
    upstream = upstreams.plain.address
    ledger = Ledger(gateway.start(bench, binary, upstream.port, flags=upstreams.flags()))
    prepared = scenarios.prepare(bench, ledger, upstreams)

    # The small ones go first, so the peak of memory is theirs. In short turns, the others would measure handshakes.
    asked = [key for key in REQUESTS if key in parts] or (SMALL_REQUESTS if "latency" in parts else ())
    small = rounds.compare(bench, ledger, [prepared[key] for key in asked if key in SMALL_REQUESTS], plan.finer())
    memory = report.memory(ledger.gateway.server.resident_bytes(peak=True))
    others = rounds.compare(bench, ledger, [prepared[key] for key in asked if key not in SMALL_REQUESTS], plan)
    yield from [report.comparison(small + others)] if asked else []
    yield from [memory] if small else []
    if "latency" in parts:
        yield latency.measure(bench, ledger, small, plan)
    if "sync" in parts:
        yield sync.measure(bench, binary, upstream.port, plan)
    if "waiting" in parts:
        yield report.while_waiting(waiting.measure(bench, ledger, prepared["call"], plan))
    if "replicas" in parts:
        yield replicas.measure(bench, ledger, prepared["call"], plan)
    if "vendors" in parts:
        yield vendors.measure(bench, binary, plan)
    if "stdio" in parts:
        yield stdio.measure(bench, binary, upstream.port, plan)
    if "rules" in parts:
        yield rules.measure(bench, binary, upstream.port, plan)
    if "sites" in parts:
        yield site_calls.measure(bench, binary, upstream.port, plan)
    if "neighbours" in parts:
        yield neighbours.measure(bench, binary, upstream.port, plan)
    if "instructions" in parts:
        yield instructions.measure(bench, ledger, prepared, record=arguments.record)
    if "soak" in parts:
        yield soak.measure(bench, ledger, prepared, upstream.url(), plan)
    if "peers" in parts:
        yield peers.measure(bench, ledger, prepared, upstream.url(), plan)
    if "fleet" in parts:
        yield scale.measure(bench, binary, upstream.port, plan)
    if "users" in parts:
        yield users.measure(bench, binary, upstream.port, plan)
    if arguments.baseline:
        binaries = (binary, arguments.baseline)
        yield baseline.measure(bench, binaries, upstream.port, plan, distinct_sites=arguments.distinct_sites)
    if spec:
        both = [prepared["304"], prepared["call"]]
        outcome = compiling.measure(bench, ledger.gateway, ledger, spec, upstream.port, both, plan)
        yield Section("While a spec compiles", [], report.while_compiling(outcome))
    ledger.audit()
    yield Section("Conditions", [], report.conditions(binary, ledger, plan))


def run(arguments: argparse.Namespace) -> None:
    load = Load(arguments.seconds, arguments.connections, requests=arguments.seconds * 30_000)
    plan = rounds.Plan(arguments.rounds, load, is_quick=False)
    if arguments.quick:
        plan = rounds.Plan(1, Load(0.4, connections=8, requests=400), is_quick=True)
    install.programs()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 1 << 16), most_files))

    found = []
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(TemporaryDirectory(prefix="toolgate-loadtest-")))
        for section in sections(Bench(folder, cleanup, *choose_cores()), arguments, plan):
            print(report.markdown(section), flush=True)
            found.append(section)
    report.save(arguments.out, found)
    print(f"the table, JSON and plot are in {arguments.out}", file=sys.stderr)
    missed = [figure.name for section in found for figure in section.figures if figure.is_missed()]
    if arguments.enforce and missed:
        raise Failure("missed the target for " + "; ".join(missed))


def run_to_the_end(work: Callable[[], None]) -> None:
    # An exception unwinds the stack, and that is what stops the servers and removes their files.
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        work()
    except Failure as failure:
        sys.exit(f"loadtest: {failure}")


if __name__ == "__main__":
    run_to_the_end(lambda: run(read_arguments()))
