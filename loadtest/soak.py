"""Mixed traffic beside edits, for a long time: memory and descriptors must stay flat, and no secret may show."""

import secrets
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from statistics import median

from . import Failure, mcp, shop_api, shop_site, wrk
from .figures import Figure, Section
from .gateway import Gateway
from .ledger import Ledger
from .load import Load
from .processes import Bench
from .rounds import Plan
from .scenarios import Scenario

MINUTES = 30
TRAFFIC = ("304", "200", "list", "call", "remote", "call-tls")
WORKSPACE = "workspaces/busy"
SECRET = f"sk_soak_{secrets.token_hex(12)}"
SWITCHES = {
    "workspace_db": {"enabled": True},
    "code_execution": {"enabled": True, "skills": ["twice"]},
    "record_payloads": True,
}
CALLS = {
    "agnt_db_execute_sql": {"sql": "SELECT now()"},
    "agnt_files_upload": {"name": "note", "text": "x" * 100_000, "overwrite": True},
    "agnt_typescript_run_skill": {"skill": "twice", "input": {"n": 2}},
    "agnt_usage_recent": {},
}


def measure(bench: Bench, ledger: Ledger, scenarios: dict[str, Scenario], upstream_url: str, plan: Plan) -> Section:
    gateway, sides = ledger.gateway, [scenarios[key].toolgate for key in TRAFFIC]
    load, seconds = (Load(0.5, 2, pause_ms=10), 3) if plan.is_quick else (Load(10, 8, pause_ms=10), MINUTES * 60)
    targets = [(side.server.address, side.exchange) for side in sides]
    gateway.admin(
        "PUT", WORKSPACE, {"skills": {"twice": {"description": "x", "source": "export default i => i.n * 2"}}}
    )
    keys, errors, samples = [SECRET, shop_api.SECRET], set[str](), list[tuple[float, int]]()
    end, numbers, responses = time.monotonic() + seconds, count(), 0
    with ThreadPoolExecutor(1) as background:
        while time.monotonic() < end or len(samples) < 4:
            traffic = background.submit(wrk.run, bench, targets, load)
            while not traffic.done():
                key, error = edit(gateway, upstream_url, next(numbers))
                keys.append(key)
                errors.add(error)
                time.sleep(0.3)
            responses += sum(run.responses for run in traffic.result())
            ledger.succeeded += sum(
                run.responses for run, side in zip(traffic.result(), sides, strict=True) if side.is_billed
            )
            samples.append((gateway.server.resident_bytes() / 1e6, gateway.server.open_files()))
            print("soak: {:.1f} MB, {} descriptors".format(*samples[-1]), file=sys.stderr)
    ledger.audit()
    gateway.check_no_secrets(keys, {"the log": gateway.server.process.log.read_text(), "an error": str(errors)})

    # The first quarter is the warm-up.
    quarter, figures = len(samples) // 4, []
    for name, unit, most, values in zip(
        ("Resident memory", "Descriptors"), ("MB", "files"), (5, 5), zip(*samples, strict=True), strict=True
    ):
        early, late = median(values[quarter : 2 * quarter]), median(values[-quarter:])
        figures.append(
            Figure(
                f"{name}: growth from the second quarter to the last",
                late - early,
                unit,
                most,
                f"{late:.0f} beside {early:.0f}",
            )
        )
    return Section(
        "Soak", figures, f"{responses:,} responses beside {next(numbers):,} rounds of edits. No secret showed.", samples
    )


def edit(gateway: Gateway, upstream_url: str, number: int) -> tuple[str, str]:
    """Makes a source, an agent and a site, uses them, and deletes them. Gives the agent's key, and an error."""
    slug = f"n{number}"
    spec = {"openapi": "3.1.0", "paths": {f"/echo/{number}": {"get": {"operationId": "echo"}}}}
    made = {
        "connections": {
            "openapi": {"inline": spec},
            "base_url": upstream_url,
            "auth": {"type": "bearer", "secret": SECRET},
        },
        "sites": {"tools": shop_site.TOOLS},
        "agents": {"tools": ["*"], "files": {"write": ["note"]}, **SWITCHES},
    }
    _, site, created = (gateway.admin("PUT", f"{WORKSPACE}/{section}/{slug}", body) for section, body in made.items())
    agent, address = mcp.Agent.of(created), gateway.server.address
    shop_site.poll(site["public_id"]).send(address)
    for tool, arguments in CALLS.items():
        if b'"isError":false' not in (body := agent.call(tool, arguments).send(address).body):
            raise Failure(f"{tool} failed: {body[:500]!r}")
    # This upstream responds with the header that holds its secret.
    if "Bearer" not in (error := agent.call(f"connection_{slug}_echo", {}).send(address).body.decode()):
        raise Failure(f"expected the upstream's echo, and got {error[:500]}")
    for section in reversed(made):
        gateway.admin("DELETE", f"{WORKSPACE}/{section}/{slug}")
    return agent.key, error
