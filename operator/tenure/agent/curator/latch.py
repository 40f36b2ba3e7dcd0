"""Shares an election with plain Curator LeaderLatch processes.

A member that can lead queues in the latch, and may write itself into the election's record only while its node
is first. Curator processes know nothing of leases, so the node must outlive the lease:

  - Each write that starts or extends a tenure also checks the node, and goes through the node's own session.
  - The session lasts four leases and is known to be less than half spent, so it cannot time out within the tenure.
  - The node is deleted only after the tenure has been released or has run out.
"""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import aclosing, suppress

from tenure.common import clock
from tenure.common.logs import LogOnce
from tenure.election.core import Purpose, Write
from tenure.election.membership import Membership
from tenure.election.phase import Phase
from tenure.election.records import BadValue, Record, State, decode
from tenure.store.base import Conflict, Outcome, StoreError
from tenure.store.latches import Latches, LatchParticipant

log = logging.getLogger(__name__)

LEASES_PER_SESSION = 4
RETRY = 0.25
SOURCE = "latch"
WAITING = "it is not first in the Curator latch"


async def run(membership: Membership) -> None:
    """Until cancelled. Start it before the membership, so that no election with a latch is ever open without it."""
    if (latches := membership.store.latches) is None:
        return
    running: dict[str, CuratorLatch] = {}

    async def run_one(name: str) -> None:
        await running[name].run()
        del running[name]

    def on_change() -> None:
        for declared in membership.roster.elections if membership.roster else ():
            if declared.curator_latch and declared.name not in running:
                running[declared.name] = CuratorLatch(membership, latches, declared.name)
                tasks.create_task(run_one(declared.name))
        for latch in running.values():
            latch.changed.set()

    async with asyncio.TaskGroup() as tasks:
        unsubscribe = membership.subscribe(on_change)
        try:
            on_change()
            await asyncio.Event().wait()
        finally:
            unsubscribe()


class CuratorLatch:
    """Keeps this member's node in one latch, and is the election's `TenureCondition` while it does."""

    def __init__(self, membership: Membership, latches: Latches, name: str) -> None:
        self.changed = asyncio.Event()
        self._membership = membership
        self._latches = latches
        self._name = name
        self._participant: LatchParticipant | None = None
        self._session_ms = 0
        self._first_node = ""  # this member's node, while it heads the queue and a tenure may rest on it
        self._handed_over = False  # a tenure under that node is ending on purpose, so the node goes to the back
        self._last_path = ""
        self._passed_over = 0  # the token of the last release that was meant for another member
        self._log_once = LogOnce(log)
        self._election = membership.election(name)
        self._undo = [self._election.require(self), self._election.subscribe(self._on_phase)]
        self._set_ineligible(WAITING)

    async def commit(self, write: Write, checks: Mapping[str, str | None], puts: Mapping[str, bytes]) -> Outcome:
        outlasts_lease = self._session_ms >= LEASES_PER_SESSION * write.record.lease_ms
        if not (self._participant and self._first_node and outlasts_lease):
            return Conflict()
        if self._handed_over and write.purpose is Purpose.ACQUIRE:
            return Conflict()
        return await self._participant.txn_under(self._first_node, checks, puts, write.timeout)

    async def run(self) -> None:
        """Until the election has no latch any more."""
        while path := self._path:
            session_ms = self._needed_session_ms
            participant = self._participant = self._latches.participant(path, self._name, session_ms)
            watching = asyncio.create_task(self._watch(participant))
            try:
                while self._path == path and self._needed_session_ms <= session_ms:
                    await self._advance_and_wait(participant)
                await self._end_tenure("its Curator latch or its lease has changed")
            finally:
                watching.cancel()
                self._participant, self._first_node = None, ""
                # If cancelled in mid-tenure, as in a crash, the node is left to time out.
                await participant.close(end_session=clock.now() >= self._election.may_act_until)
        self._report("")
        for undo in self._undo:
            undo()
        self._set_ineligible(None)

    @property
    def _path(self) -> str:
        roster = self._membership.roster
        if roster is None:  # lost with the store's data; the operator will write it again
            return self._last_path
        self._last_path = next((each.curator_latch for each in roster.elections if each.name == self._name), "")
        return self._last_path

    @property
    def _needed_session_ms(self) -> int:
        return LEASES_PER_SESSION * self._membership.roster.lease_ms if self._membership.roster else 0

    def _on_phase(self) -> None:
        if self._first_node and self._election.phase in (Phase.DRAINING, Phase.DEMOTING):
            self._handed_over = True
            self.changed.set()

    async def _watch(self, participant: LatchParticipant) -> None:
        async with aclosing(participant.changes()) as changes:
            async for _ in changes:
                self.changed.set()

    async def _advance_and_wait(self, participant: LatchParticipant) -> None:
        self.changed.clear()
        try:
            await self._advance(participant)
        except StoreError as error:
            # A leader goes on leading, since its writes check the node.
            self._report(f"it cannot use the Curator latch: {error}")
            await asyncio.sleep(RETRY)
        else:
            await self.changed.wait()

    async def _advance(self, participant: LatchParticipant) -> None:
        """Enters or leaves the latch's queue as needed, and lets the member campaign once its node is first."""
        position = await participant.position()
        self._session_ms = position.session_ms
        too_short = ""
        if self._session_ms < self._needed_session_ms:
            too_short = (
                f"ZooKeeper grants sessions of {self._session_ms / 1000:g}s, and a Curator latch needs"
                f" {self._needed_session_ms / 1000:g}s: shorten leaseDuration or raise maxSessionTimeout"
            )
        excused = self._election.candidacy.excused and self._election.held_token() is not None
        unfit = too_short or (None if excused else self._membership.ineligible)
        node = "" if unfit or self._handed_over else position.node
        if node and position.first and not self._first_node and await self._meant_for_another(participant):
            node = ""

        if self._first_node and self._first_node != node:
            await self._end_tenure(unfit or "it lost its place in the Curator latch")
        for spare in position.nodes:
            if spare != node:
                await participant.leave(spare)
        if node and position.first:
            self._first_node = node
            self._set_ineligible(None)
        elif not node:
            self._handed_over = False
            self._set_ineligible(unfit or WAITING)
            if not unfit:
                await participant.enter(self._membership.me.name)
                self.changed.set()
        self._report(too_short)

    async def _meant_for_another(self, participant: LatchParticipant) -> bool:
        """A transfer to one member reaches it only if those before it go to the end of the queue, once each."""
        entry = await participant.get(self._membership.keys.record(self._name))
        with suppress(BadValue):
            record = decode(entry.value, Record) if entry else None
            if record and record.state is State.RELEASED and record.token > self._passed_over:
                self._passed_over = record.token
                return record.successor not in ("", self._membership.me.uid)
        return False

    async def _end_tenure(self, cause: str) -> None:
        """Returns once no tenure needs the node."""
        self._set_ineligible(cause)
        await self._election.step_down(cause)
        self._first_node = ""
        while (left := self._election.may_act_until - clock.now()) > 0:
            await asyncio.sleep(min(left, RETRY))

    def _set_ineligible(self, reason: str | None) -> None:
        self._membership.set_ineligible(SOURCE, reason, election=self._name)

    def _report(self, reason: str) -> None:
        """Tells the log and the status what keeps this member out of the latch."""
        subject = f"{self._name}: this member cannot lead"
        reason = "" if self._first_node else reason
        if reason:
            self._log_once.warning(subject, reason)
        else:
            self._log_once.recovered(subject)
        self._membership.report_kept_out(self._name, reason)
