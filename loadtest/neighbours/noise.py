"""Each kind of noise. It starts when its context is entered, and has ended when that is left.

Its threads run at the lowest priority, because they share a core with the load generator.
"""

import os
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import count
from threading import Event
from time import sleep
from typing import Self

from .. import mcp, shop_api
from ..client import HOST, Request, Response, compact
from ..ledger import Ledger
from ..processes import children, frozen, wait_for
from ..scenarios import RATE_LIMIT, expect
from .tenant import CALL_TOOL, LARGE_TOOL, Tenant

MB = 1 << 20
# For the first requests to reach their slow part.
HEAD_START_SECONDS = 0.3


@contextmanager
def repeating(threads: int, action: Callable[[], object]) -> Iterator[None]:
    is_over = Event()

    def repeat() -> None:
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        while not is_over.is_set():
            action()

    with ThreadPoolExecutor(threads) as pool:
        loops = [pool.submit(repeat) for _ in range(threads)]
        sleep(HEAD_START_SECONDS)
        try:
            yield
        finally:
            is_over.set()
    for loop in loops:
        loop.result()


@dataclass(frozen=True)
class Noise:
    tenant: Tenant
    # A debug build gets a fraction of each size.
    divisor: int
    usage_rows: int
    # One has a list of about 1 MB, and the other records its payloads.
    lister: mcp.Agent
    recorder: mcp.Agent

    @classmethod
    def prepare(cls, tenant: Tenant, *, is_quick: bool) -> Self:
        divisor = 20 if is_quick else 1
        paths = {f"/{number}": {"get": {"description": "x" * 80}} for number in range(5_000 // divisor)}
        wide = {"openapi": {"inline": {"openapi": "3.1.0", "paths": paths}}, "base_url": f"http://{HOST}:9"}
        tenant.admin("PUT", "connections/wide", wide)
        lister = tenant.admin("PUT", "agents/lister", {"tools": ["connection_wide_*"], "rate_limit": RATE_LIMIT})
        recorder = {"tools": ["connection_shop_*"], "record_payloads": True, "rate_limit": RATE_LIMIT}
        agents = (mcp.Agent.of(made.json()) for made in (lister, tenant.admin("PUT", "agents/recorder", recorder)))

        leads = "id,name\n" + "".join(f"{number},Lead {number}\n" for number in range(50_000 // divisor))
        replace(tenant.request("POST", "lead-lists/people/leads.csv"), body=leads.encode()).send(
            tenant.gateway.server.address
        )
        # Forty minutes of usage in 2020, with the hourly row through which a query finds it.
        rows = 400_000 // divisor
        tenant.gateway.postgres.row(f"""
            CREATE TABLE usage_of_2020 PARTITION OF usage_logs FOR VALUES FROM ('2020-01-01Z') TO ('2020-01-02Z');
            INSERT INTO usage_logs SELECT gen_random_uuid(), '{tenant.id}', '2020-01-01Z'::timestamptz
                + n * interval '40 minutes' / {rows}, 1, 0, 'shop', 'success', '{{"tool_name": "old"}}'
                FROM generate_series(0, {rows} - 1) n;
            INSERT INTO usage_hourly
                VALUES ('{tenant.id}', '2020-01-01Z', gen_random_uuid(), 'old', {rows}, 0, 0, 0, '{{}}', now())""")
        return cls(tenant, divisor, rows, *agents)

    def send(self, request: Request, expected: int | None = 200) -> Response:
        return request.send(self.tenant.gateway.server.address, expected)

    @contextmanager
    def stalled(self, requests: list[Request]) -> Iterator[None]:
        """Sends each on a connection of its own, and reads nothing."""
        with ExitStack() as connections:
            for request in requests:
                connection = connections.enter_context(socket.socket())
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4_096)
                connection.connect((HOST, self.tenant.gateway.server.address.port))
                connection.sendall(request.encode())
            sleep(HEAD_START_SECONDS)
            yield

    def announced_bodies(self) -> AbstractContextManager[None]:
        request = self.tenant.request("PUT", "connections/large")
        return self.stalled([request.with_header("Content-Length", str(size * MB)) for size in (256, 64) * 4])

    def slow_uploads(self) -> AbstractContextManager[None]:
        uploads = (self.tenant.request("PUT", f"files/{number}") for number in range(260 // self.divisor))
        return self.stalled([upload.with_header("Content-Length", str(MB)) for upload in uploads])

    def stalled_sign_ins(self) -> AbstractContextManager[None]:
        headers = {"Sec-Fetch-Site": "same-origin", "Content-Length": "100"}
        return self.stalled([Request("POST", "/dashboard/sign-in", headers)] * 300)

    def tiny_objects(self) -> AbstractContextManager[None]:
        request = self.tenant.request("PUT", "agents/tiny", [{"a": 1}] * (2 * MB // self.divisor))
        return repeating(2, lambda: self.send(request, expected=None))

    def unread_responses(self) -> AbstractContextManager[None]:
        lists = compact([{"jsonrpc": "2.0", "id": number, "method": "tools/list"} for number in range(32)])
        batch = Request("POST", self.lister.path, {"Authorization": f"Bearer {self.lister.key}"}, lists)
        large = self.tenant.agent.call(LARGE_TOOL, shop_api.ARGUMENTS)
        return self.stalled([batch] * 100 + [large] * (500 // self.divisor))

    def unknown_arguments(self) -> AbstractContextManager[None]:
        request = self.tenant.agent.call(CALL_TOOL, {f"a{number}": 1 for number in range(280_000 // self.divisor)})

        def call() -> None:
            response = self.send(request)
            expect(b"INVALID_ARGUMENTS" in response.body, "a refusal of the arguments", response)

        return repeating(2, call)

    def many_patterns(self) -> AbstractContextManager[None]:
        patterns, versions = [f"*_{number}_*" for number in range(19_999 // self.divisor)], count()
        return repeating(
            1, lambda: self.tenant.admin("PUT", "agents/picky", {"tools": [*patterns, f"v{next(versions)}*"]})
        )

    @contextmanager
    def memory_while_busy(self) -> Iterator[None]:
        """The workspace's four connections sleep, and more statements queue, so installing memory has to wait."""
        sleeper = self.tenant.agent.call("agnt_db_execute_sql", {"sql": "SELECT pg_sleep(1)"})

        def switch_memory() -> None:
            for is_enabled in (True, False):
                self.send(self.tenant.request("PUT", "agents/remembers", {"memory_enabled": is_enabled}), expected=None)

        with repeating(12, lambda: self.send(sleeper)), repeating(1, switch_memory):
            yield

    def lead_searches(self) -> AbstractContextManager[None]:
        search = self.tenant.agent.call("agnt_prospect_leads", {"list": "people", "search": "nobody"})
        return repeating(48, lambda: self.send(search))

    def slow_reads(self) -> AbstractContextManager[None]:
        return repeating(20, lambda: self.tenant.admin("GET", "lead-lists/people/leads?search=nobody"))

    @contextmanager
    def payloads_in_an_outage(self) -> Iterator[None]:
        gateway = self.tenant.gateway
        call = self.recorder.call(CALL_TOOL, {"unknown": "x" * 9_000})
        with frozen([gateway.postgres.pid, *children(gateway.postgres.pid)]):
            wait_for(
                "its share of the spool to fill",
                25,
                lambda: [self.send(call, None).status for _ in range(100)][-1] == 503,
            )
            with repeating(2, lambda: self.send(call, expected=503)):
                yield
        Ledger(gateway).wait_until_stored()

    def exports(self) -> AbstractContextManager[None]:
        return repeating(1, lambda: self.tenant.admin("GET", "usage.csv"))


@dataclass(frozen=True)
class Kind:
    name: str
    make: Callable[[Noise], AbstractContextManager[None]]
    has_database: bool = True


KINDS = (
    Kind("announced admin bodies", Noise.announced_bodies),
    Kind("260 slow uploads", Noise.slow_uploads),
    Kind("300 stalled sign-in forms", Noise.stalled_sign_ins),
    Kind("16 MB admin bodies of tiny objects", Noise.tiny_objects),
    Kind("unread batches of lists, and unread results", Noise.unread_responses),
    Kind("calls with 280,000 unknown arguments", Noise.unknown_arguments),
    Kind("saves of 20,000 patterns over 5,000 tools", Noise.many_patterns),
    Kind("switching memory on while its database is busy", Noise.memory_while_busy),
    Kind("48 slow searches of leads", Noise.lead_searches),
    Kind("20 slow admin reads", Noise.slow_reads),
    Kind("large payloads while PostgreSQL is down", Noise.payloads_in_an_outage, has_database=False),
    Kind("exports of a long usage log", Noise.exports),
)
