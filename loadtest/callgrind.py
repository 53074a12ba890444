"""Runs a replica under callgrind, which records every function that it runs and counts its instructions."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp

from . import Failure, gateway
from .gateway import Gateway
from .processes import Bench, Server


@dataclass(frozen=True)
class Profile:
    instructions: int
    symbols: set[str]

    @classmethod
    def parse(cls, dump: str) -> "Profile":
        totals = re.findall(r"^totals: (\d+)", dump, re.MULTILINE)
        # A recursive call has its depth after an apostrophe.
        symbols = re.findall(r"^c?fn=\(\d+\) ([^'\n]+)", dump, re.MULTILINE)
        return cls(sum(map(int, totals)), set(symbols))


@dataclass(frozen=True)
class Profiler:
    server: Server
    dumps: Path

    def reset(self) -> None:
        self.command("zero")

    def take_worker_profile(self) -> Profile:
        """What has run since the reset. A dump has a file for each thread, and the busiest thread is the worker."""
        self.command("dump")
        profiles = []
        for file in self.dumps.glob("dump.*"):
            profiles.append(Profile.parse(file.read_text(encoding="utf-8")))
            file.unlink()
        if not any(profile.instructions for profile in profiles):
            raise Failure("callgrind wrote no counts")
        return max(profiles, key=lambda profile: profile.instructions)

    def command(self, command: str) -> None:
        vgdb = ["vgdb", f"--vgdb-prefix={self.dumps}/vgdb", f"--pid={self.server.process.child.pid}", command]
        done = subprocess.run(vgdb, capture_output=True, text=True, timeout=120, check=False)
        if done.returncode != 0:
            raise Failure(f"vgdb {command} failed: {done.stderr}")


@contextmanager
def replica(bench: Bench, first: Gateway) -> Iterator[Profiler]:
    dumps = Path(mkdtemp(prefix="callgrind-", dir=bench.folder))
    callgrind = ["valgrind", "--quiet", "--tool=callgrind", "--separate-threads=yes", "--demangle=no"]
    callgrind += [f"--callgrind-out-file={dumps}/dump", f"--vgdb-prefix={dumps}/vgdb"]
    with gateway.replica(bench, replace(first, command=[*callgrind, *first.command])) as started:
        yield Profiler(started.server, dumps)
