"""Runs toolgate with one worker and its embedded PostgreSQL, and speaks to its admin API."""

import json
import os
import secrets
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .client import HOST, Request, compact
from .postgres import Postgres
from .processes import Bench, Process, Server, pin_family, running, wait_for

# These only say where PostgreSQL comes from. Any other setting would change what is measured, or whose data is used.
INHERITED = ("TOOLGATE_CACHE_DIR", "TOOLGATE_POSTGRES_BIN")
FIRST_START_SECONDS = 900


@dataclass(frozen=True)
class Gateway:
    server: Server
    postgres: Postgres
    token: str

    def admin(self, method: str, path: str, body: object = None) -> Any:
        request = Request(method, f"/admin/v1/{path}", self.headers(), b"" if body is None else compact(body))
        return request.send(self.server.port).json()

    def metric(self, name: str) -> float:
        text = Request("GET", "/metrics", self.headers()).send(self.server.port).body.decode()
        return float(text.partition(f"\ntoolgate_{name} ")[2].split()[0])

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}


def start(bench: Bench, binary: Path, upstream_port: int) -> Gateway:
    data, log, token = bench.folder / "data", bench.folder / "toolgate.log", secrets.token_urlsafe(32)
    env = {
        name: value
        for name, value in os.environ.items()
        if name in INHERITED or not name.startswith(("TOOLGATE_", "DATABASE_URL", "RUST_LOG"))
    }
    env |= {"TOOLGATE_ADMIN_TOKEN": token, "TOOLGATE_LOG_FORMAT": "json"}
    command = [str(binary), "serve", "--listen", f"{HOST}:0", "--workers", "1", "--data-dir", str(data)]
    command += ["--allow-egress", f"{HOST}/32:{upstream_port}"]

    # The first start may download PostgreSQL, and the memory for that is no part of serving.
    print("starting toolgate; on a new machine it downloads PostgreSQL first", file=sys.stderr)
    with running(command, bench.server_core, log, env) as first:
        wait_for("toolgate's first start", FIRST_START_SECONDS, lambda: listening_port(first))
    process = bench.cleanup.enter_context(running(command, bench.server_core, log, env))
    port = wait_for("toolgate to listen", 120, lambda: listening_port(process))

    postgres = Postgres.of(data)
    pin_family(postgres.pid, bench.load_core)
    return Gateway(Server(process, port), postgres, token)


def listening_port(process: Process) -> int | None:
    process.check_alive()
    for line in process.log.read_text(errors="replace").splitlines(keepends=True):
        if '"message":"listening"' in line and line.endswith("\n"):
            return int(json.loads(line)["address"].rpartition(":")[2])
    return None
