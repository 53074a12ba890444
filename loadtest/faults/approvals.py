"""Calls and skills that need approval, and an approver who is late."""

import asyncio
from dataclasses import dataclass, field

from .. import mcp
from ..ledger import WORKSPACE
from .desk import Call, Desk
from .orders import LOST, STEPS, Kind, Order, Reply
from .vendor import TOOLS

FREE_TO_CALL, NEEDS_APPROVAL = TOOLS
CHECKOUT = """export default async function ({ id }, tools) {
  const receipts = [];
  for (const [step, tool] of STEPS) receipts.push(await tools.call(tool, { id: `${id}-${step}` }));
  return receipts;
}""".replace("STEPS", str([list(step) for step in zip(STEPS, [*TOOLS, FREE_TO_CALL], strict=True)]))


async def deploy(desk: Desk) -> list[mcp.Agent]:
    """The calls of one agent do not wait. Those of the other wait about as long as the approver takes."""
    await desk.admin("PUT", f"{WORKSPACE}/skills/checkout", {"description": "Buys.", "source": CHECKOUT})
    skills = {"enabled": True, "skills": ["checkout"]}
    made = [
        await desk.new_agent(
            f"asker-{wait}", always_ask=[NEEDS_APPROVAL], approval_wait_seconds=wait, code_execution=skills
        )
        for wait in (0, 1)
    ]
    return [agent for agent, _ in made]


async def order_with_approval(desk: Desk, agents: list[mcp.Agent]) -> None:
    order = desk.book.open(Kind.APPROVED, is_keyed=desk.toss())
    call = Call(desk.chance.choice(agents), NEEDS_APPROVAL, {"id": order.name})
    if desk.toss():
        await asyncio.gather(*(desk.send(order, call, give_up=desk.pause()) for _ in range(2)))
    await desk.finish(order, Collector(desk, order, call).attempt)


async def run_skill(desk: Desk, agents: list[mcp.Agent]) -> None:
    order = desk.book.open(Kind.SKILL, is_keyed=desk.toss())
    arguments = {"skill": "checkout", "input": {"id": order.name}}
    call = Call(desk.chance.choice(agents), "agnt_typescript_run_skill", arguments)
    if order.is_keyed and desk.toss():
        await desk.send(order, call, give_up=desk.vendor.until_arrived(order.writes()[0]))
    await desk.finish(order, Collector(desk, order, call).attempt)


@dataclass
class Collector:
    """Sends a call, and then asks any replica for its result: by repeating it, or with `agnt_call_result`."""

    desk: Desk
    order: Order
    call: Call
    # Of the stored call. Empty again once a reply has been lost, which may have collected the result.
    call_id: str = ""

    async def attempt(self) -> Reply:
        by_id = Call(self.call.agent, "agnt_call_result", {"call_id": self.call_id})
        reply = await self.desk.send(self.order, by_id if self.call_id and self.desk.toss() else self.call)
        reply.is_protected = bool(self.call_id)
        self.call_id = "" if reply.code in LOST else reply.call_id or self.call_id
        return reply


@dataclass
class Approver:
    """Approves each write once. A repeat after its result was collected asks anew, and that is denied."""

    desk: Desk
    seen: set[str] = field(default_factory=set)
    is_over: bool = False

    async def keep_deciding(self) -> None:
        async with asyncio.TaskGroup() as decisions:
            while not self.is_over:
                await self.desk.pause()
                for case in (await self.desk.admin("GET", f"{WORKSPACE}/approvals?status=pending"))["items"]:
                    if case["id"] not in self.seen:
                        self.seen.add(case["id"])
                        decisions.create_task(self.decide(case["id"], case["arguments"]["id"]))

    async def decide(self, approval: str, write: str) -> None:
        await asyncio.sleep(self.desk.chance.uniform(0, 1.2))
        verdict = "deny" if write in self.desk.book.approved else "approve"
        self.desk.book.approved.setdefault(write, self.desk.vendor.arrived[write])
        await self.desk.admin("POST", f"{WORKSPACE}/approvals/{approval}/{verdict}", {})
