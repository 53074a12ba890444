"""The command line, and the order of a run."""

import argparse
import asyncio
import sys
from collections import Counter
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from .. import Failure, gateway, install, mcp, nginx
from ..__main__ import file, positive, run_to_the_end
from ..client import HOST
from ..ledger import WORKSPACE, Ledger
from ..processes import Bench, choose_cores
from ..scenarios import RATE_LIMIT, open_workspace
from . import audit, order_audit, planted, vendor
from .callers import Callers
from .crowd import Crowd
from .desk import Desk
from .injector import Injector, Replica, until
from .relay import Relay

CALLERS_OF_REPLICA = 11


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="loadtest/faults/run", description="Check toolgate's billing under faults.")
    add = parser.add_argument
    add("--bin", type=file, metavar="PATH", help="the toolgate to check (default: build the release binary)")
    add("--faults", type=positive, metavar="N", default=50, help="the fewest faults (default: 50)")
    add("--calls", type=positive, metavar="N", default=1_000_000, help="the fewest calls (default: 1000000)")
    add("--seed", type=int, metavar="N", default=1, help="chooses the faults' order and lengths (default: 1)")
    add("--minutes", type=positive, metavar="N", default=30, help="fails if it takes longer (default: 30)")
    return parser.parse_args()


async def set_up(bench: Bench, cleanup: AsyncExitStack, binary: Path, chance: Random) -> Injector:
    shop = vendor.Vendor()
    shop_port = (await asyncio.start_server(shop.serve, HOST, 0)).sockets[0].getsockname()[1]
    certificate = nginx.certificate(bench)
    # As stock nginx does, it ends each connection with a GOAWAY after a thousand requests.
    location = (
        f"keepalive_requests 1000; location / {{ proxy_pass http://{HOST}:{shop_port}; proxy_next_upstream off; }}"
    )
    http2_proxy = nginx.start(bench, bench.load_core, location, tls=certificate)
    flags = nginx.flags_to_reach(http2_proxy, certificate)
    postgres_host = gateway.start(bench, binary, shop_port, moves_postgres=False, flags=flags)
    urls = {"shop": f"http://{HOST}:{shop_port}", "secure": http2_proxy.address.url()}
    open_workspace(postgres_host, shop_port, dict.fromkeys(urls, vendor.DOCUMENT))
    for slug, url in urls.items():
        terms = {"base_url": url, "timeout_seconds": 1, "auth": {"secret": vendor.SECRET}}
        postgres_host.admin("PATCH", f"data-apis/{slug}", terms)
    config = {"tools": vendor.TOOLS, "record_payloads": True, "rate_limit": RATE_LIMIT}
    callers = Callers(mcp.Agent.of(postgres_host.admin("PUT", f"{WORKSPACE}/agents/buyer", config)))

    relay = Relay(postgres_host.postgres.port)
    relay_port = (await asyncio.start_server(relay.serve, HOST, 0)).sockets[0].getsockname()[1]
    replicas = []
    for name in ("first", "second", "third"):
        env = {
            "DATABASE_URL": replace(postgres_host.postgres, port=relay_port).url(),
            "TOOLGATE_DATA_DIR": str(bench.folder / name),
        }
        replicas.append(Replica(bench, replace(postgres_host, env=postgres_host.env | env)))
    cleanup.push_async_callback(lambda: asyncio.gather(*(asyncio.to_thread(one.life.close) for one in replicas)))
    await asyncio.gather(*(replica.start() for replica in replicas))
    return Injector(chance, postgres_host, replicas, relay, shop, http2_proxy, callers)


async def inject_faults(injector: Injector, arguments: argparse.Namespace) -> Counter[str]:
    """Every kind comes once before any comes again."""
    done, kinds, told = Counter[str](), injector.kinds(), injector.callers.outcomes
    while done.total() < arguments.faults or len(told) < arguments.calls:
        for name in injector.chance.sample(list(kinds), len(kinds)):
            await injector.until_outcome(audit.Outcome.SUCCESS)
            await injector.pause()
            print(f"after {len(told):,} calls: {name}", file=sys.stderr)
            await kinds[name]()
            done[name] += 1
    await injector.until_outcome(audit.Outcome.SUCCESS)
    return done


async def run(bench: Bench, binary: Path, arguments: argparse.Namespace) -> None:
    # The replicas stop while the relay to their PostgreSQL still runs.
    async with AsyncExitStack() as cleanup:
        await check(await set_up(bench, cleanup, binary, Random(arguments.seed)), arguments)


async def check(injector: Injector, arguments: argparse.Namespace) -> None:
    callers, replicas, postgres = injector.callers, injector.replicas, injector.postgres_host.postgres
    first_day, ports = datetime.now(UTC).date(), [replica.port for replica in replicas]
    # With random numbers of its own, so that the seed alone decides the faults.
    desk = Desk(Random(arguments.seed), ports, injector.postgres_host, injector.vendor, injector.outages)
    crowd = await Crowd.gather(desk)
    async with asyncio.timeout(arguments.minutes * 60), asyncio.TaskGroup() as tasks:
        tasks.create_task(crowd.run())
        for replica in replicas * CALLERS_OF_REPLICA:
            tasks.create_task(callers.keep_calling(replica.port))
        done = await inject_faults(injector, arguments)
        callers.is_over = True
        # On a slow machine, a short run may need a little longer for that. The checker fails if it does not come.
        with suppress(Failure):
            await until("every kind of order", lambda: all(order_audit.achievements(desk.book).values()), 30)
        desk.is_over = True
    gateways = [replica.gateway for replica in replicas]
    await asyncio.to_thread(Ledger(injector.postgres_host, replicas=gateways).wait_until_stored)

    texts = {log.name: log.read_text(errors="replace") for replica in replicas for log in replica.logs}
    for own in gateways:
        own.check_no_secrets([vendor.SECRET, callers.agent.key, *desk.keys], texts)
    if found := list(islice(audit.violations(postgres, callers.outcomes, injector.vendor.arrived), 20)):
        raise Failure("promises were broken:\n" + "\n".join(found))
    evidence = order_audit.Evidence.read(postgres, desk.book, injector.vendor.arrived, first_day)
    summary = check_orders(evidence)
    if not audit.detects_corruption(postgres, callers.outcomes, injector.vendor.arrived):
        raise Failure("the checker missed a dropped row or a doubled one")

    outcomes = ", ".join(f"{count:,} {told.value}" for told, count in Counter(callers.outcomes.values()).most_common())
    print(
        f"{done.total()} faults of {len(done)} kinds. Of {len(callers.outcomes):,} calls, these were told: {outcomes}."
    )
    print("No completed call lacks its row, none is billed twice, and none reached the upstream twice.")
    print("The checker then found a dropped row and a doubled one.")
    print(summary)


def check_orders(evidence: order_audit.Evidence) -> str:
    if found := [f"{promise.value}: {text}" for promise, text in islice(order_audit.violations(evidence), 20)]:
        raise Failure("promises were broken:\n" + "\n".join(found))
    counts = order_audit.achievements(evidence.book)
    achieved = "".join(f"\n{count:7,} {what}" for what, count in counts.items())
    if not all(counts.values()):
        raise Failure(f"a kind of caller did nothing useful:{achieved}")
    faults = planted.faults(evidence)
    if missed := list(planted.missed(faults)):
        raise Failure(f"the checker missed a planted fault against: {'; '.join(missed)}")
    limits = ", ".join(f"{kind.value} {evidence.book.limits[kind]:,}" for kind in order_audit.LIMITS)
    return (
        f"Beside them, {len(evidence.book.orders):,} orders were placed:{achieved}\n"
        f"No protected write arrived twice, none is billed twice, and each limit was spent exactly ({limits}).\n"
        f"The checker then found each of {len(faults)} planted faults."
    )


def main() -> None:
    arguments = read_arguments()
    install.programs()
    binary = arguments.bin or install.release_binary("toolgate")
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(TemporaryDirectory(prefix="toolgate-faults-")))
        asyncio.run(run(Bench(folder, cleanup, *choose_cores()), binary, arguments))


if __name__ == "__main__":
    run_to_the_end(main)
