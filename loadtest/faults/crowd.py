"""All the callers that repeat, wait or race, and how many there are of each."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

from . import approvals, repeaters
from .desk import Desk
from .racers import REFUSALS, Race

RACERS_OF_REPLICA = 2


@dataclass
class Crowd:
    desk: Desk
    # Each places one order, and follows it to its outcome.
    clients: list[Callable[[], Awaitable[None]]]
    races: list[Race]

    @classmethod
    async def gather(cls, desk: Desk) -> Self:
        (repeater, _), askers, races = await asyncio.gather(
            desk.new_agent("repeater"),
            approvals.deploy(desk),
            asyncio.gather(*(Race.open(desk, kind) for kind in REFUSALS)),
        )
        clients: list[Callable[[], Awaitable[None]]] = [
            *[partial(repeaters.order_with_key, desk, repeater)] * 6,
            *[partial(repeaters.order_hastily, desk, repeater)] * 3,
            *(repeaters.CarefulClient(desk, f"careful-{number}").order for number in range(4)),
            *[partial(approvals.order_with_approval, desk, askers)] * 6,
            *[partial(approvals.run_skill, desk, askers)] * 4,
        ]
        return cls(desk, clients, races)

    async def run(self) -> None:
        """Until the desk closes, and every order has its outcome."""
        approver = approvals.Approver(self.desk)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(approver.keep_deciding())
            for race in self.races:
                tasks.create_task(self.run_race(race))
            async with asyncio.TaskGroup() as clients:
                for client in self.clients:
                    clients.create_task(self.desk.keep_ordering(client))
            approver.is_over = True

    async def run_race(self, race: Race) -> None:
        async with asyncio.TaskGroup() as racers:
            racers.create_task(race.keep_raising())
            for replica in list(range(len(self.desk.ports))) * RACERS_OF_REPLICA:
                racers.create_task(race.keep_calling(replica))
        await race.spend_the_rest()
