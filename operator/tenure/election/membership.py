"""One agent's part in one group: it follows the roster, runs the elections and says whether it can lead."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing

from tenure.common import clock
from tenure.common.logs import LogOnce
from tenure.common.observers import Observers
from tenure.election import candidacy
from tenure.election.candidacy import NO_PART
from tenure.election.driver import Election
from tenure.election.keys import Keys
from tenure.election.records import CHECKS_LONGER_LEASES, Holder, Presence, Roster, encode
from tenure.election.values import follow
from tenure.store.base import Committed, Store, StoreError
from tenure.version import VERSION

log = logging.getLogger(__name__)

PRESENCE_RETRY = 0.25
HEALTH = "health"  # the source of the objections that end no tenure during a pause


class Membership:
    """Owns the elections, and holds every reason that a part of the agent gives why this member must not lead."""

    def __init__(self, store: Store, keys: Keys, me: Holder) -> None:
        self.store = store
        self.keys = keys
        self.me = me
        self.roster: Roster | None = None
        self.elections: dict[str, Election] = {}
        self.roster_version = ""
        self._joined: set[str] = set()
        self._ever_declared: set[str] = set()
        self._objections: dict[tuple[str, str | None], str] = {}  # by source and election; None is every election
        self._kept_out: dict[str, str] = {}
        self._closed_ports: dict[str, str] = {}
        self._able_since_ms = 0
        self._observers = Observers()
        self._published: Presence | None = None
        self._presence_due = asyncio.Event()
        self._group: asyncio.TaskGroup | None = None
        self._tasks: dict[str, asyncio.Task[None]] = {}

    @property
    def ineligible(self) -> str | None:
        """Why this member cannot lead any election, if that is so."""
        return candidacy.objection(self.roster, self.me.uid, self._objections_to(None)) or None

    def election(self, name: str) -> Election:
        """Made on demand. It only observes unless the roster declares it or it is joined. Raises BadName."""
        if name not in self.elections:
            election = self.elections[name] = Election(self.store, self.keys, name, self.me)
            self._configure(election)
            if self._group:
                self._tasks[name] = self._group.create_task(election.run())
        return self.elections[name]

    def join(self, name: str) -> Election:
        """Take part in an election that the roster need not declare."""
        election = self.election(name)
        self._joined.add(name)
        self._presence_due.set()
        self._configure(election)
        return election

    async def leave(self, name: str) -> None:
        """Undoes `join`, and returns once any tenure that ends by it is released or lost."""
        self._joined.discard(name)
        self._presence_due.set()
        if (election := self.elections.get(name)) and not self._takes_part(name):
            self._configure(election)
            await election.step_down(NO_PART)

    def forget(self, name: str) -> None:
        """Undoes `election`, unless it is joined or was ever declared: a new one would lack its steps and condition."""
        if name not in self._joined | self._ever_declared:
            self.elections.pop(name, None)
            if task := self._tasks.pop(name, None):
                task.cancel()

    def set_ineligible(self, source: str, reason: str | None, *, election: str | None = None) -> None:
        """Keeps this member from leading `election`, or any, until `source` says None. A leader hands over."""
        if self._objections.get((source, election)) == reason:
            return
        if reason is None:
            del self._objections[source, election]
        else:
            self._objections[source, election] = reason
        if election is None:
            self._changed()
        elif election in self.elections:
            self._configure(self.elections[election])

    def report_kept_out(self, election: str, reason: str) -> None:
        """Tells status what keeps this member out of one election, until an empty reason. It only informs."""
        self._kept_out = {name: why for name, why in (self._kept_out | {election: reason}).items() if why}
        self._presence_due.set()

    def report_closed_ports(self, ports: dict[str, str]) -> None:
        """Tells status on which of the group's ports the app does not listen. The member may still lead."""
        self._closed_ports = dict(ports)
        self._presence_due.set()

    async def withdraw(self, cause: str) -> None:
        """Never lead again. Returns once every tenure is released or lost."""
        self.set_ineligible("withdrawn", cause)
        await asyncio.gather(*(election.step_down(cause) for election in list(self.elections.values())))

    def subscribe(self, callback: Callable[[], object]) -> Callable[[], None]:
        """Calls back when the roster or `ineligible` changes. Returns the function that unsubscribes."""
        return self._observers.subscribe(callback)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as self._group:
                self._tasks = {name: self._group.create_task(each.run()) for name, each in self.elections.items()}
                self._group.create_task(self._follow_presence())
                self._group.create_task(self._publish_presence())
                async with aclosing(follow(self.store, self.keys.roster, Roster)) as states:
                    async for state in states:
                        self.roster, self.roster_version = state or (None, "")
                        for declared in self.roster.elections if self.roster else ():
                            self._ever_declared.add(declared.name)
                            self.election(declared.name)
                        self._changed()
        finally:
            self._group = None

    def _takes_part(self, name: str) -> bool:
        declared = self.roster.elections if self.roster else ()
        return name in self._joined or any(election.name == name for election in declared)

    @property
    def _registered(self) -> bool:
        return self.roster is not None and not self.roster.closed and self.roster.member(self.me.uid) is not None

    def _objections_to(self, election: str | None) -> list[str]:
        return [reason for (_, scope), reason in self._objections.items() if scope == election]

    def _configure(self, election: Election) -> None:
        name, takes_part = election.name, self._takes_part(election.name)
        objections = [*self._objections_to(None), *self._objections_to(name), "" if takes_part else NO_PART]
        unhealthy = self._objections.get((HEALTH, None), "")
        standing = candidacy.assess(self.roster, self.me.uid, name, objections, unhealthy)
        election.configure(self.roster, self.roster_version, standing, enrolled=self._registered and takes_part)

    def _changed(self) -> None:
        # Subscribers first: one may object to an election that the new roster would otherwise open at once.
        self._observers.notify()
        for election in list(self.elections.values()):
            self._configure(election)
        self._able_since_ms = 0 if self.ineligible else self._able_since_ms or clock.unix_ms()
        self._presence_due.set()

    async def _follow_presence(self) -> None:
        async with aclosing(follow(self.store, self.keys.member(self.me.name), Presence)) as states:
            async for state in states:
                # Another pod's presence is left alone: two pods of one name must not overwrite each other in a loop.
                if state is None or (state[0].roll_call and state[0].uid == self.me.uid):
                    self._published = None
                    self._presence_due.set()

    async def _publish_presence(self) -> None:
        key, log_once = self.keys.member(self.me.name), LogOnce(log)
        while True:
            await self._presence_due.wait()
            self._presence_due.clear()
            rebalances = self.roster is not None and self.roster.rebalances
            presence = Presence(
                uid=self.me.uid,
                version=VERSION,
                protocol=CHECKS_LONGER_LEASES,
                ineligible=self.ineligible or "",
                kept_out=self._kept_out,
                closed_ports=self._closed_ports,
                paused=self.roster is not None and self.roster.paused,
                able_since_ms=self._able_since_ms if rebalances else 0,
                joined=tuple(sorted(map(candidacy.election_digest, self._joined))) if rebalances else (),
            )
            if not self._registered or presence == self._published:
                continue
            self._published = presence
            try:
                # The check keeps a late write from bringing back a key of a group that is gone.
                outcome = await self.store.txn({self.keys.roster: self.roster_version}, {key: encode(presence)})
            except StoreError as error:
                log_once.warning("cannot say whether this member can lead", error)
                outcome = None
            if not isinstance(outcome, Committed):
                self._published = None
                await asyncio.sleep(PRESENCE_RETRY)
                self._presence_due.set()
