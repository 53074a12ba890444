"""Measures a quiet workspace by turns alone and beside each kind of noise that another workspace or a stranger makes.

The quiet workspace makes calls at a fixed rate, and the run fails if one is refused. While the noise goes on, it then
files a held call, inserts a row and revokes a key, and the operator reads the metrics.
"""

import sys
from functools import partial
from pathlib import Path
from time import monotonic

from .. import gateway, pace, shop_api
from ..client import Request
from ..figures import Figure, Section
from ..load import Load
from ..processes import Bench
from ..rounds import Plan
from ..scenarios import checked_call, expect
from .noise import KINDS, Noise
from .tenant import CALL_TOOL, Tenant

MB = 1 << 20
MAX_BUFFERED_MB = 512
FLAGS = ("--max-buffered-mb", str(MAX_BUFFERED_MB), "--spool-limit-mb", "16")
CALLS_PER_SECOND = 1_000
CONNECTIONS = 32


def measure(bench: Bench, binary: Path, upstream_port: int, plan: Plan) -> Section:
    own = gateway.start(bench, binary, upstream_port, flags=FLAGS)
    quiet, noisy = (Tenant.create(own, slug, upstream_port) for slug in ("quiet", "noisy"))
    figures = [dense_body_memory(bench, noisy, is_quick=plan.is_quick)]
    noise = Noise.prepare(noisy, is_quick=plan.is_quick)
    call = checked_call(own.server.address, quiet.agent, CALL_TOOL, shop_api.RESPONSE)
    load, rate = Load(plan.load.seconds, CONNECTIONS), 50 if plan.is_quick else CALLS_PER_SECOND
    make_calls = partial(pace.run, bench, own.server.address, pace.request_file(bench, [call]), load, rate)

    revocations = []
    for kind in KINDS:
        print(f"neighbours: {kind.name}", file=sys.stderr)
        alone, beside = [], []
        for _ in range(plan.rounds):
            alone.append(make_calls().p99_ms)
            with kind.make(noise):
                beside.append(make_calls().p99_ms)
                own.metrics()
                if kind.has_database:
                    use_database(quiet)
                    revocations.append(revocation_ms(quiet))
        figures.append(Figure.ratio(f"p99 beside {kind.name}", beside, alone, "ms", 3))
    figures.append(Figure("Slowest revocation", max(revocations), "ms", 1_000, f"{len(revocations)} revocations"))
    peak = own.server.resident_bytes(peak=True) / MB
    figures.append(Figure("Peak resident memory", peak, "MB", note=f"--max-buffered-mb {MAX_BUFFERED_MB}"))
    figures.append(export_time(noisy, noise.usage_rows))
    return Section("A quiet workspace beside a noisy one", figures, "The quiet workspace had no refusal.")


def use_database(quiet: Tenant) -> None:
    address = quiet.gateway.server.address
    inserted = quiet.agent.call("agnt_db_insert", {"table": "notes", "rows": [{"n": 1}]}).send(address)
    expect(b'"isError":false' in inserted.body, "an insert", inserted)
    held = quiet.agent.call("agnt_credits_balance", {}).send(address)
    expect(b"approval_id" in held.body, "a held call", held)


def revocation_ms(quiet: Tenant) -> float:
    created = quiet.admin("POST", "keys", {"scope": "agent", "agent": "bot"}).json()
    started = monotonic()
    quiet.admin("DELETE", f"keys/{created['id']}")
    revoked = quiet.agent.list_tools().with_header("Authorization", f"Bearer {created['key']}")
    revoked.send(quiet.gateway.server.address, expected=401)
    return 1e3 * (monotonic() - started)


def dense_body_memory(bench: Bench, noisy: Tenant, *, is_quick: bool) -> Figure:
    """Sends ever less dense bodies of 16 MB: some are refused unparsed, some once parsed, and the last is applied.

    Each goes to a new replica, which has no freed memory to reuse.
    """
    size, growths = 16 * MB, []
    for padding in (0,) if is_quick else (0, 16, 18, 20, 32, 160):
        item = b'{"a":"%s"},' % (b"x" * padding)
        schema = b'{"enum":[%s1]}' % (item * (size // len(item)))
        body = b'{"description":"d","source":"export default () => 1","input_schema":%s}' % schema
        request = Request("PUT", f"/admin/v1/workspaces/{noisy.slug}/skills/dense?dry_run", noisy.headers(), body)
        with gateway.replica(bench, noisy.gateway) as replica:
            replica.server.reset_peak()
            before = replica.server.resident_bytes()
            request.send(replica.server.address, expected=200 if padding == 160 else 413)
            growths.append(replica.server.resident_bytes(peak=True) - before)
    return Figure("Memory for a 16 MB body of tiny objects", max(growths) / size, "x", 20, f"{max(growths) // MB} MB")


def export_time(noisy: Tenant, rows: int) -> Figure:
    def seconds_per_row(query: str) -> float:
        started = monotonic()
        lines = noisy.admin("GET", f"usage.csv?{query}").body.count(b"\n")
        return (monotonic() - started) / lines

    quarter, whole = (seconds_per_row(f"until=2020-01-01T00:{minutes:02}:00Z") for minutes in (10, 40))
    return Figure(
        "Time for each row of an export, beside one a quarter as long", whole / quarter, "x", 1.5, f"{rows:,} rows"
    )
