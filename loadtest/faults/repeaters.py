"""Clients that give up on a slow write and send it again, with an `Idempotency-Key` and without."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from .. import Failure, mcp
from .desk import Desk
from .orders import GAVE_UP, LOST, REFUSED, Kind, Order, Reply
from .outages import LEARN_SECONDS
from .vendor import SLOW_SECONDS

# How often a careful client looks for its loss. A killed replica never stores it.
LOOKS = 6


async def impatience(desk: Desk, order: Order) -> None:
    """Ends while the upstream is acting, or else at any moment of the call."""
    if desk.toss():
        await desk.vendor.until_arrived(order.name)
    await asyncio.sleep(desk.chance.uniform(0, SLOW_SECONDS))


async def order_with_key(desk: Desk, agent: mcp.Agent) -> None:
    """It may also send the call twice at once, and it sends it again after it has its outcome."""
    order = desk.book.open(Kind.KEYED, is_keyed=True)
    call = desk.call_of(agent, order)
    for _ in range(desk.chance.randint(1, 2)):
        at_once = desk.chance.randint(1, 2)
        await asyncio.gather(*(desk.send(order, call, give_up=impatience(desk, order)) for _ in range(at_once)))
    await desk.finish(order, lambda: desk.send(order, call))
    await desk.send(order, call)


async def order_hastily(desk: Desk, agent: mcp.Agent) -> None:
    """With no key, it repeats at once on any replica. Its loss may not be stored yet, so it may order twice."""
    order = desk.book.open(Kind.HASTY)
    call = desk.call_of(agent, order)
    if not (await desk.send(order, call, give_up=impatience(desk, order))).is_final():
        await desk.finish(order, lambda: desk.send(order, call))


@dataclass
class CarefulClient:
    """With no key, it repeats only once it has seen its loss in `stored_calls`. From then on it is protected.

    Of a row's call, only the agent can be read. So it has an agent of its own, with one order at a time, and takes a
    new agent after an order that may have left a row behind.
    """

    desk: Desk
    name: str
    agent: tuple[mcp.Agent, str] | None = None
    agents_made: int = 0

    async def order(self) -> None:
        desk = self.desk
        if not self.agent:
            self.agents_made += 1
            self.agent = await desk.new_agent(f"{self.name}-{self.agents_made}")
        agent, agent_id = self.agent
        order = desk.book.open(Kind.CAREFUL)
        call = desk.call_of(agent, order)
        first = await desk.send(order, call, give_up=desk.vendor.until_arrived(order.name))
        if first.request_id or first.code == REFUSED:
            return
        if first.code != GAVE_UP or not await self.sees_loss(agent_id):
            self.agent = None
            return
        stored_at = monotonic()
        await asyncio.sleep(LEARN_SECONDS)

        async def repeat() -> Reply:
            is_still_stored = not any(reply.code in LOST for reply in order.replies[1:])
            reply = await desk.send(order, call, first.replica if desk.outages.hid(stored_at) else None)
            reply.is_protected = is_still_stored
            return reply

        last = await desk.finish(order, repeat)
        if not (last.is_replay and last.is_protected):
            self.agent = None

    async def sees_loss(self, agent_id: str) -> bool:
        query = f"SELECT count(*) FROM stored_calls WHERE agent_id = '{agent_id}'"
        for _ in range(LOOKS):
            await asyncio.sleep(0.4)
            with suppress(Failure):
                if await asyncio.to_thread(self.desk.postgres_host.postgres.row, query) == ["1"]:
                    return True
        return False
