"""Notices that a leader may have died, long before its lease runs out, and finds a standby to route to meanwhile.

A wrong suspicion fails nothing, because the standby's gate forwards to the leader. It costs two writes to each slice.
The exception is a standby that is cut off together with this replica: see `find_stranded`.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping

from tenure.controller.groups.routing import testimony
from tenure.controller.groups.routing.core import PodId, Sighting
from tenure.election import candidacy
from tenure.election.keys import Keys
from tenure.election.records import Record, Roster, State

log = logging.getLogger(__name__)

# As shares of the lease, which is renewed at every quarter.
OVERDUE_AFTER, ASK_AGAIN_AFTER, ANSWER_WITHIN = 0.3, 0.2, 0.06
LEAST_ANSWER_TIME = 0.1
ATTEMPTS = 3  # in one silence; the lease has about run out by then
STANDBYS_ASKED = 3


class Suspicion:
    """Follows one election's renewals. `changed` is called when `sighting` gets a standby or loses it."""

    def __init__(
        self, keys: Keys, election: str, roster: Callable[[], Roster | None], changed: Callable[[], None]
    ) -> None:
        self.sighting = Sighting()
        self._key = keys.record(election)
        self._election = election
        self._roster = roster
        self._changed = changed
        self._alarm: asyncio.TimerHandle | asyncio.Task[None] | None = None

    def observe(self, record: Record | None) -> None:
        if record is None or (record.token, record.renewals or 0) < (self.sighting.token, self.sighting.renewals):
            return
        self.close()
        suspected, self.sighting = self.sighting.standby, Sighting(record.token, record.renewals or 0)
        # Without a count of renewals, no mark could bring the route back from a standby.
        if record.state is State.HELD and record.renewals is not None:
            overdue_after = OVERDUE_AFTER * record.lease_ms / 1000
            self._alarm = asyncio.get_running_loop().call_later(overdue_after, self._overdue, record)
        if suspected:
            self._changed()

    def close(self) -> None:
        if self._alarm:
            self._alarm.cancel()

    def _overdue(self, record: Record) -> None:
        self._alarm = asyncio.create_task(self._investigate(record))

    async def _investigate(self, record: Record) -> None:
        if not (holder := record.holder):
            return
        for _ in range(ATTEMPTS):
            silent = not await self._ask(holder.address, PodId(holder.name, holder.uid), record)
            if silent and (standby := await self._find_standby(record, holder.uid)):
                log.info("%s: %s is overdue and silent, so %s stands by", self._key, holder.name, standby.name)
                self.sighting = Sighting(record.token, self.sighting.renewals, standby)
                self._changed()
                return
            await asyncio.sleep(ASK_AGAIN_AFTER * record.lease_ms / 1000)

    async def _find_standby(self, record: Record, leader_uid: str) -> PodId | None:
        """The likely successor. It must answer, as it may be on the dead node, and it must miss the renewal too, as
        this replica may be the one that is cut off."""
        likely = candidacy.ranked(self._roster() or Roster(), self._election, without=leader_uid)[:STANDBYS_ASKED]
        addresses = {PodId(member.name, member.uid): member.address for member in likely}
        asking = {pod: asyncio.create_task(self._ask(address, pod, record)) for pod, address in addresses.items()}
        try:
            for pod, task in asking.items():
                if (answer := await task) and answer.renewals is not None:
                    if answer.renewals > self.sighting.renewals:
                        return None
                    if answer.may_lead:
                        return pod
        finally:
            for task in asking.values():
                task.cancel()
        return None

    async def _ask(self, address: str, pod: PodId, record: Record) -> testimony.Testimony | None:
        timeout = max(ANSWER_WITHIN * record.lease_ms / 1000, LEAST_ANSWER_TIME)
        return await testimony.ask(address, pod, self._election, record.token, timeout)


async def find_stranded(standbys: Mapping[PodId, str], election: str, token: int, timeout: float) -> frozenset[PodId]:
    """Those whose newest record still has the token, long after its lease should have run out.

    Such a standby has not won and knows no winner. It may be cut off from a leader that lives, and a replica that is
    cut off with it will never see the renewal that ends the detour.
    """
    asking = (testimony.ask(address, pod, election, token, timeout) for pod, address in standbys.items())
    answers = zip(standbys, await asyncio.gather(*asking), strict=True)
    return frozenset(pod for pod, answer in answers if answer and answer.renewals is not None)
