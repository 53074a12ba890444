"""The replicas, and each fault. A fault ends by putting right what it broke, and fails if it found nothing to break."""

import asyncio
import os
import resource
import signal
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random

from .. import Failure
from ..client import Address
from ..gateway import Gateway, listening_port
from ..postgres import Postgres
from ..processes import Bench, Server, children, frozen, running
from .audit import Outcome
from .callers import Callers
from .outages import Outages
from .relay import Relay
from .vendor import Vendor

# A spool record starts with its length and its checksum.
RECORD_HEAD_BYTES = 6


async def until(what: str, holds: Callable[[], object], seconds: float = 120) -> None:
    try:
        async with asyncio.timeout(seconds):
            while not holds():
                await asyncio.sleep(0.02)
    except TimeoutError:
        raise Failure(f"waited {seconds} s for {what}") from None


@dataclass
class Replica:
    bench: Bench
    gateway: Gateway
    life: ExitStack = field(default_factory=ExitStack)
    logs: list[Path] = field(default_factory=list)

    def folder(self) -> Path:
        return Path(self.gateway.env["TOOLGATE_DATA_DIR"])

    def port(self) -> int:
        return self.gateway.server.address.port

    async def start(self) -> None:
        self.life.close()
        self.logs.append(self.folder().with_suffix(f".{len(self.logs)}.log"))
        # Then a limit on the size of files is an error, as a full disk is, and not a signal.
        command = ["env", "--ignore-signal=XFSZ", *self.gateway.command]
        process = self.life.enter_context(running(command, self.bench.server_core, self.logs[-1], self.gateway.env))
        await until("a replica to listen", lambda: listening_port(process))
        self.gateway = replace(self.gateway, server=Server(process, Address(listening_port(process) or 0)))

    def kill(self) -> None:
        self.gateway.server.process.check_alive()
        self.gateway.server.process.child.kill()
        self.gateway.server.process.child.wait()

    def newest_segment(self) -> Path:
        return max((self.folder() / "spool").glob("*.spool"))


@dataclass
class Injector:
    chance: Random
    # The toolgate whose embedded PostgreSQL the replicas use. It restarts that server. No client calls it, but it
    # holds leases and runs approved calls.
    postgres_host: Gateway
    replicas: list[Replica]
    relay: Relay
    vendor: Vendor
    # In front of the vendor, for half of the calls.
    http2_proxy: Server
    callers: Callers
    outages: Outages = field(default_factory=Outages)

    def kinds(self) -> dict[str, Callable[[], Awaitable[None]]]:
        return {
            "kill -9": lambda: self.kill(is_torn=False),
            "kill -9 that tears a record": lambda: self.kill(is_torn=True),
            "full disk": self.fill_disk,
            "PostgreSQL stops": lambda: self.end_postgres(signal.SIGINT),
            "PostgreSQL crashes": lambda: self.end_postgres(signal.SIGQUIT),
            "PostgreSQL freezes": self.freeze_postgres,
            "cut before a commit arrives": lambda: self.cut_commit(is_delivered=False),
            "cut after a commit arrives": lambda: self.cut_commit(is_delivered=True),
            "upstream hangs": lambda: self.break_vendor("hang"),
            "upstream resets": lambda: self.break_vendor("reset"),
            "HTTP/2 upstream goes silent": self.freeze_http2_proxy,
        }

    async def pause(self) -> None:
        await asyncio.sleep(self.chance.uniform(0.3, 2))

    async def until_outcome(self, outcome: Outcome) -> None:
        told, first = self.callers.outcomes, len(self.callers.outcomes)
        await until(
            f"a call to be told {outcome.value}", lambda: any(told[at] is outcome for at in range(first, len(told)))
        )

    async def kill(self, is_torn: bool) -> None:
        replica = self.chance.choice(self.replicas)
        replica.kill()
        if is_torn:
            # The start of a record that was being written, and so was never acknowledged.
            with replica.newest_segment().open("r+b") as segment:
                start = segment.read(200).partition(b"\n")[2][: self.chance.randrange(1, 70)]
                segment.seek(end_of_records(replica.newest_segment()))
                segment.write(start or b"\x90")
        await replica.start()

    async def fill_disk(self) -> None:
        """A write is cut short, and after that nothing can be written, not even the log."""
        replica = self.chance.choice(self.replicas)
        pid, room = replica.gateway.server.process.child.pid, self.chance.choice([0, 20_000])
        limit = room and end_of_records(replica.newest_segment()) + room
        before = resource.prlimit(pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        await self.until_outcome(Outcome.REFUSED)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        await self.pause()
        resource.prlimit(pid, resource.RLIMIT_FSIZE, before)
        await asyncio.sleep(1.2)

    def postgres(self) -> Postgres:
        return Postgres.of(Path(self.postgres_host.env["TOOLGATE_DATA_DIR"]))

    def is_postgres_up(self) -> bool:
        with suppress(Failure):
            return self.postgres_host.postgres.row("SELECT 1") == ["1"]
        return False

    async def end_postgres(self, how: signal.Signals) -> None:
        with self.outages.during():
            with frozen([self.postgres_host.server.process.child.pid]):
                os.kill(self.postgres().pid, how)
                await until("PostgreSQL to end", lambda: not self.is_postgres_up())
                await self.until_outcome(Outcome.SUCCESS)
                await self.pause()
            await until("PostgreSQL to start", self.is_postgres_up)

    async def freeze_postgres(self) -> None:
        with self.outages.during(), frozen([self.postgres().pid, *children(self.postgres().pid)]):
            await self.until_outcome(Outcome.SUCCESS)
            await self.pause()

    async def cut_commit(self, is_delivered: bool) -> None:
        self.relay.delivers_cut_commit = is_delivered
        await until("a commit", lambda: self.relay.delivers_cut_commit is None)

    async def freeze_http2_proxy(self) -> None:
        with frozen([self.http2_proxy.process.child.pid]):
            await self.until_outcome(Outcome.FAILURE)
            await self.pause()

    async def break_vendor(self, how: str) -> None:
        self.vendor.fault = how
        await self.until_outcome(Outcome.FAILURE)
        self.vendor.fault = ""


def end_of_records(segment: Path) -> int:
    """Where the zeros start that a spool segment ends with."""
    content = segment.read_bytes()
    end = content.find(b"\n") + 1
    while length := int.from_bytes(content[end : end + 2], "little"):
        end += RECORD_HEAD_BYTES + length
    return end
