"""Sends an order's requests, and admin requests, to any replica. Each has a connection of its own."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from random import Random
from time import monotonic
from typing import Any

from .. import Failure, mcp
from ..client import HOST, Request, compact
from ..gateway import Gateway
from ..ledger import WORKSPACE
from ..scenarios import RATE_LIMIT
from .orders import BROKEN, GAVE_UP, NOT_RECORDED, OK, REFUSED, Book, Order, Reply
from .outages import Outages
from .vendor import TOOLS, Vendor

# Well past any fault, and any wait of toolgate's.
DEADLINE_SECONDS = 120


@dataclass(frozen=True)
class Call:
    agent: mcp.Agent
    tool: str
    arguments: object


@dataclass
class Desk:
    chance: Random
    ports: list[Callable[[], int]]
    postgres_host: Gateway
    vendor: Vendor
    outages: Outages
    book: Book = field(default_factory=Book)
    keys: list[str] = field(default_factory=list)
    is_over: bool = False

    def any_replica(self) -> int:
        return self.chance.randrange(len(self.ports))

    def toss(self) -> bool:
        return self.chance.random() < 0.5

    def call_of(self, agent: mcp.Agent, order: Order) -> Call:
        return Call(agent, self.chance.choice(TOOLS), {"id": order.name})

    async def pause(self) -> None:
        await asyncio.sleep(self.chance.uniform(0.05, 0.4))

    async def keep_ordering(self, place: Callable[[], Awaitable[None]]) -> None:
        while not self.is_over:
            await self.pause()
            await place()

    async def exchange(self, replica: int, request: Request) -> tuple[int, str, bytes]:
        """Gives the status, the request's id and the body."""
        reader, writer = await asyncio.open_connection(HOST, self.ports[replica]())
        with closing(writer):
            writer.write(request.encode())
            async with asyncio.timeout(DEADLINE_SECONDS):
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                headers = dict(re.findall(r"\r\n([\w-]+): ([^\r]*)", head))
                if "content-length" in headers:
                    body = await reader.readexactly(int(headers["content-length"]))
                else:
                    body = await read_chunks(reader)
        return int(head.split()[1]), headers.get("x-request-id", ""), body

    async def send(
        self, order: Order, call: Call, replica: int | None = None, give_up: Awaitable[None] | None = None
    ) -> Reply:
        """Notes the reply in `order`. It hangs up if `give_up` ends first."""
        replica = self.any_replica() if replica is None else replica
        request = call.agent.call(call.tool, call.arguments)
        if order.is_keyed and call.tool != "agnt_call_result":
            request = request.with_header("Idempotency-Key", order.name)
        response = asyncio.create_task(self.exchange(replica, request))
        racing: list[asyncio.Future[Any]] = [response, *([asyncio.ensure_future(give_up)] if give_up else [])]
        try:
            await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
            reply = reply_of(replica, call, *response.result()) if response.done() else Reply(GAVE_UP, replica, "")
        except ConnectionRefusedError:
            reply = Reply(REFUSED, replica, call.tool)
        except (ConnectionError, asyncio.IncompleteReadError):
            reply = Reply(BROKEN, replica, call.tool)
        finally:
            for task in racing:
                task.cancel()
        order.replies.append(reply)
        return reply

    async def finish(self, order: Order, attempt: Callable[[], Awaitable[Reply]]) -> Reply:
        """Repeats `attempt` until the order has an outcome."""
        deadline = monotonic() + DEADLINE_SECONDS
        while not (reply := await attempt()).is_final():
            if monotonic() > deadline:
                raise Failure(f"{order.name} has no outcome after {DEADLINE_SECONDS} s: {reply} {reply.text}")
            await self.pause()
        return reply

    async def try_admin(self, method: str, path: str, body: object = None, replica: int | None = None) -> Any:
        """None if a fault came between. It may then have taken effect or not."""
        content = b"" if body is None else compact(body)
        request = Request(method, f"/admin/v1/{path}", self.postgres_host.headers(), content)
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            status, _, content = await self.exchange(self.any_replica() if replica is None else replica, request)
            # A decision that is sent again is a conflict.
            if status == 200 or (status == 409 and "/approvals/" in path):
                return json.loads(content)
            if status != 503:
                raise Failure(f"{method} {path} got {status}: {content[:500]!r}")
        await self.pause()
        return None

    async def admin(self, method: str, path: str, body: object = None, replica: int | None = None) -> Any:
        """For a request that can be repeated."""
        async with asyncio.timeout(DEADLINE_SECONDS):
            while (response := await self.try_admin(method, path, body, replica)) is None:
                pass
        return response

    async def new_agent(self, slug: str, workspace: str = WORKSPACE, **settings: object) -> tuple[mcp.Agent, str]:
        """Gives the agent and its id, once every replica serves it."""
        config = {"tools": TOOLS, "record_payloads": True, "rate_limit": RATE_LIMIT, **settings}
        made = await self.admin("PUT", f"{workspace}/agents/{slug}", config)
        if "key" not in made:
            made |= {"key": (await self.admin("POST", f"{workspace}/keys", {"scope": "agent", "agent": slug}))["key"]}
        agent = mcp.Agent.of(made)
        self.keys.append(agent.key)
        async with asyncio.timeout(DEADLINE_SECONDS):
            for replica in range(len(self.ports)):
                while not await self.serves(replica, agent):
                    await asyncio.sleep(0.05)
        return agent, made["id"]

    async def serves(self, replica: int, agent: mcp.Agent) -> bool:
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            return (await self.exchange(replica, agent.list_tools()))[0] == 200
        return False


async def read_chunks(reader: asyncio.StreamReader) -> bytes:
    body = b""
    while size := int(await reader.readuntil(b"\r\n"), 16):
        body += (await reader.readexactly(size + 2))[:-2]
    return body


def reply_of(replica: int, call: Call, status: int, request_id: str, body: bytes) -> Reply:
    if status == 503 and (b"spool cannot be written; nothing was run" in body or b"withheld and not charged" in body):
        return Reply(NOT_RECORDED, replica, call.tool)
    if status == 503 and b"nothing was run" in body:
        return Reply(REFUSED, replica, call.tool)
    # A slow response is a stream of events, and its last is the result.
    message = body if body.startswith(b"{") else body.rpartition(b"\ndata: ")[2].removeprefix(b"data: ")
    if status != 200 or "result" not in (response := json.loads(message)):
        raise Failure(f"{call.tool} with {call.arguments} got {status}: {body[:500]!r}")
    result = response["result"]
    text = result["content"][0]["text"]
    error = json.loads(text)["error"] if result["isError"] else {"code": OK}
    is_replay = result.get("_meta", {}).get("toolgate/replay", False)
    return Reply(error["code"], replica, call.tool, request_id, text, is_replay, error.get("call_id") or "")
