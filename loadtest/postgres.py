"""Reads toolgate's embedded PostgreSQL directly, so that the gateway is not its own witness."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from . import Failure
from .client import HOST
from .processes import family_cpu_seconds


@dataclass(frozen=True)
class Postgres:
    pid: int
    port: int
    password: str

    @classmethod
    def of(cls, data_dir: Path) -> Self:
        pid, _, _, port, *_ = (data_dir / "postgres" / "postmaster.pid").read_text().splitlines()
        return cls(int(pid), int(port), (data_dir / "postgres-password").read_text().strip())

    def url(self) -> str:
        return f"postgres://toolgate:{self.password}@{HOST}:{self.port}/postgres"

    def cpu_seconds(self) -> float:
        return family_cpu_seconds(self.pid)

    def row(self, query: str) -> list[str]:
        env = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
        env["PGPASSWORD"] = self.password
        url = f"postgres://toolgate@{HOST}:{self.port}/postgres?connect_timeout=30"
        command = ["psql", "--no-psqlrc", "--no-password", "--no-align", "--tuples-only", "--command", query, url]
        psql = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        if psql.returncode != 0:
            raise Failure(f"psql failed: {psql.stderr.strip()}")
        return psql.stdout.strip().split("|")
