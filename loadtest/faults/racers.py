"""Callers on every replica that race for a small limit, which is raised a little whenever they have reached it."""

import asyncio
from dataclasses import dataclass
from typing import Self

from .. import mcp
from ..ledger import CREDIT_CENTS, PRICE_CENTS
from .desk import DEADLINE_SECONDS, Desk
from .orders import OK, Kind, Reply

# What a racer is told at its limit.
REFUSALS = {Kind.BALANCE: "INSUFFICIENT_CREDITS", Kind.BUDGET: "BUDGET_EXCEEDED", Kind.CALLS: "BUDGET_EXCEEDED"}


def workspace_of(kind: Kind) -> str:
    return f"workspaces/race-{kind.value}"


def budget_of(kind: Kind, calls: int) -> dict[str, float]:
    return {"calls_per_day": calls} if kind is Kind.CALLS else {"cents_per_day": float(calls * PRICE_CENTS)}


@dataclass
class Race:
    desk: Desk
    kind: Kind
    agent: mcp.Agent
    is_at_limit: bool = True

    @classmethod
    async def open(cls, desk: Desk, kind: Kind) -> Self:
        workspace = workspace_of(kind)
        await desk.admin("PUT", workspace, {"data_apis": ["shop", "secure"]})
        if kind is Kind.BALANCE:
            return cls(desk, kind, (await desk.new_agent("racer", workspace))[0])
        await desk.admin("POST", f"{workspace}/credits", {"amount_cents": int(CREDIT_CENTS), "idempotency_key": "all"})
        return cls(desk, kind, (await desk.new_agent("racer", workspace, budget=budget_of(kind, 0)))[0])

    async def call(self, replica: int) -> Reply:
        order = self.desk.book.open(self.kind)
        reply = await self.desk.send(order, self.desk.call_of(self.agent, order), replica)
        order.limit = self.desk.book.limits[self.kind]
        return reply

    async def keep_calling(self, replica: int) -> None:
        while not self.desk.is_over:
            if (reply := await self.call(replica)).code != OK:
                self.is_at_limit |= reply.code == REFUSALS[self.kind]
                await asyncio.sleep(self.desk.chance.uniform(0.2, 0.8))

    async def keep_raising(self) -> None:
        while not self.desk.is_over:
            if self.is_at_limit:
                await self.raise_limit([None])
                await asyncio.sleep(1)
                self.is_at_limit = False
            await self.desk.pause()

    async def raise_limit(self, replicas: list[int | None]) -> None:
        """It counts once, and each of `replicas` knows of it when it responds."""
        limits, more, workspace = self.desk.book.limits, self.desk.chance.randint(5, 25), workspace_of(self.kind)
        limits[self.kind] += more
        for replica in replicas:
            if self.kind is Kind.BALANCE:
                top_up = {"amount_cents": float(more * PRICE_CENTS), "idempotency_key": str(limits[self.kind])}
                await self.desk.admin("POST", f"{workspace}/credits", top_up, replica)
            else:
                patch = {"budget": budget_of(self.kind, limits[self.kind])}
                await self.desk.admin("PATCH", f"{workspace}/agents/racer", patch, replica)

    async def spend_the_rest(self) -> None:
        """After the faults. Nothing may be left then, whatever the killed replicas had leased."""

        async def spend(replica: int) -> None:
            while (reply := await self.call(replica)).code != REFUSALS[self.kind] or "vanished" in reply.text:
                if reply.code != OK:
                    await self.desk.pause()

        replicas = range(len(self.desk.ports))
        async with asyncio.timeout(DEADLINE_SECONDS):
            await self.raise_limit(list(replicas))
            await asyncio.gather(*map(spend, replicas))
            # A call that failed may have held the last unit while the others were refused.
            await spend(self.desk.any_replica())
