"""Runs toolgate with one worker and its embedded PostgreSQL, and speaks to its admin API."""

import base64
import json
import os
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from . import Failure
from .client import HOST, Address, Request, compact
from .postgres import Postgres
from .processes import Bench, Process, Server, family_steps_aside, running, wait_for

# These only say where PostgreSQL comes from. Any other setting would change what is measured, or whose data is used.
INHERITED = ("TOOLGATE_CACHE_DIR", "TOOLGATE_POSTGRES_BIN")
FIRST_START_SECONDS = 900


@dataclass(frozen=True)
class Gateway:
    server: Server
    postgres: Postgres
    command: list[str]
    env: dict[str, str]

    def admin(self, method: str, path: str, body: object = None) -> Any:
        request = Request(method, f"/admin/v1/{path}", self.headers(), b"" if body is None else compact(body))
        return request.send(self.server.address).json()

    def metrics(self) -> str:
        return Request("GET", "/metrics", self.headers()).send(self.server.address).body.decode()

    def metric(self, name: str) -> float:
        return float(self.metrics().partition(f"\ntoolgate_{name} ")[2].split()[0])

    def check_no_secrets(self, secrets: list[str], texts: dict[str, str]) -> None:
        """Fails if a secret or a panic shows in its metrics, in a failure's row, in the audit log or in `texts`."""
        texts = texts | {"the metrics": self.metrics()}
        for rows in ("usage_logs row WHERE status <> 'success'", "audit_log row"):
            texts[rows] = str(self.postgres.row(f"SELECT string_agg(row::text, '') FROM {rows}"))
        own = [self.postgres.password, self.env["TOOLGATE_ADMIN_TOKEN"], self.env["TOOLGATE_SECRET_KEY"]]
        if found := [name for name, text in texts.items() for word in [*secrets, *own, "panicked"] if word in text]:
            raise Failure(f"a secret or a panic shows in {', '.join(found)}")

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.env['TOOLGATE_ADMIN_TOKEN']}", "Content-Type": "application/json"}


def start(
    bench: Bench,
    binary: Path,
    upstream_port: int,
    *,
    moves_postgres: bool = True,
    spool: Path | None = None,
    flags: Sequence[str] = (),
) -> Gateway:
    """With `moves_postgres`, its PostgreSQL runs on the load's core. `spool` is a folder for its usage spool."""
    folder = Path(mkdtemp(prefix="toolgate-", dir=bench.folder))
    data, log = folder / "data", folder / "toolgate.log"
    if spool:
        data.mkdir()
        (data / "spool").symlink_to(spool)
    env = {
        name: value
        for name, value in os.environ.items()
        if name in INHERITED or not name.startswith(("TOOLGATE_", "DATABASE_URL", "RUST_LOG"))
    }
    env |= {"TOOLGATE_ADMIN_TOKEN": secrets.token_urlsafe(32), "TOOLGATE_LOG_FORMAT": "json"}
    env |= {"TOOLGATE_SECRET_KEY": base64.b64encode(secrets.token_bytes(32)).decode(), "TOOLGATE_DATA_DIR": str(data)}
    command = [str(binary), "serve", "--listen", f"{HOST}:0", "--workers", "1"]
    command += ["--allow-egress", f"{HOST}/32:{upstream_port}", *flags]

    # The first start may download PostgreSQL, and the memory for that is no part of serving.
    print("starting toolgate; on a new machine it downloads PostgreSQL first", file=sys.stderr)
    with running(command, bench.server_core, log, env) as first:
        wait_for("toolgate's first start", FIRST_START_SECONDS, lambda: listening_port(first))
    process = bench.cleanup.enter_context(running(command, bench.server_core, log, env))
    port = wait_for("toolgate to listen", 120, lambda: listening_port(process))

    postgres = Postgres.of(data)
    if moves_postgres:
        family_steps_aside(postgres.pid, bench.load_core)
    return Gateway(Server(process, Address(port)), postgres, command, env)


@contextmanager
def replica(bench: Bench, first: Gateway, tls: Path | None = None, port: int = 0) -> Iterator[Gateway]:
    """Another toolgate on the same database. `tls` holds a certificate and its key."""
    folder = Path(mkdtemp(prefix="replica-", dir=bench.folder))
    # Replicas must have one file store.
    (folder / "data").mkdir()
    (folder / "data" / "files").symlink_to(Path(first.env["TOOLGATE_DATA_DIR"], "files"))
    env = first.env | {"DATABASE_URL": first.postgres.url(), "TOOLGATE_DATA_DIR": str(folder / "data")}
    env |= {"TOOLGATE_TLS_CERT": str(tls), "TOOLGATE_TLS_KEY": str(tls)} if tls else {}
    command = [f"{HOST}:{port}" if word == f"{HOST}:0" else word for word in first.command]
    with running(command, bench.server_core, folder / "toolgate.log", env) as process:
        port = wait_for("a replica to listen", 600, lambda: listening_port(process))
        yield replace(first, server=Server(process, Address(port, bool(tls))), env=env)


def listening_port(process: Process) -> int | None:
    process.check_alive()
    for line in process.log.read_text(errors="replace").splitlines(keepends=True):
        if '"message":"listening"' in line and line.endswith("\n"):
            return int(json.loads(line)["address"].rpartition(":")[2])
    return None
