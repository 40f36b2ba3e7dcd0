"""A pod's orderly exit from its group.

It begins with a signal from inside the pod, or when the roster shows the pod as terminating. Anyone may wait for it.
"""

import asyncio
from collections.abc import Awaitable, Callable

from tenure.common.waiting import wait_for_event
from tenure.election.membership import Membership

CAUSE = "the pod is terminating"
# The kubelet also runs an app's preStop hook when it only restarts the container, and then nobody is leaving.
BEGINS_WITHIN = 5.0


class Leaving:
    """Withdraws the member from all its elections, once, and lets others wait until that is done."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._begun = asyncio.Event()
        self._released = asyncio.Event()
        self._last_steps: list[Callable[[], Awaitable[object]]] = []
        membership.subscribe(self._read_roster)

    @property
    def begun(self) -> bool:
        return self._begun.is_set()

    def add_last_step(self, step: Callable[[], Awaitable[object]]) -> Callable[[], None]:
        """Has the exit await `step()`, which bounds its own time, after the releases. Returns what removes it."""
        self._last_steps.append(step)
        return lambda: self._last_steps.remove(step)

    def begin(self) -> None:
        self._begun.set()

    async def run(self) -> None:
        await self._begun.wait()
        await self._membership.withdraw(CAUSE)
        await asyncio.gather(*(step() for step in self._last_steps))
        self._released.set()

    async def released(self) -> bool:
        """Waits until this member has given up its tenures for good. False if it turns out not to be leaving."""
        if not self._begun.is_set():
            await wait_for_event(self._begun, BEGINS_WITHIN)
        return self._begun.is_set() and await self._released.wait()

    def _read_roster(self) -> None:
        roster = self._membership.roster
        if roster and (member := roster.member(self._membership.me.uid)) and member.terminating:
            self.begin()
