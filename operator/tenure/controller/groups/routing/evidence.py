"""Follows one election's record, and turns it into a route that only rises.

A new tenure is routed at once, or with hooks as soon as it serves. An end needs evidence: a release, a record that the
store confirms has stood still for a whole lease, or the word of the holder's agent. Silence alone may be this replica's
own fault.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing, closing, suppress
from dataclasses import dataclass

from tenure.common import clock
from tenure.common.waiting import wait_for_event
from tenure.controller.groups.routing import testimony
from tenure.controller.groups.routing.core import PodId, Route
from tenure.controller.groups.routing.suspicion import Suspicion
from tenure.election.core import EXPIRED
from tenure.election.keys import Keys
from tenure.election.records import BadValue, Record, Roster, State, decode
from tenure.election.values import follow
from tenure.store.base import Committed, Conflict, Store, StoreError

log = logging.getLogger(__name__)

# How long an ended tenure keeps its route, so that a successor can replace it in one write. A slice that was emptied
# first would refuse connections until kube-proxy's next sync, a second later.
GRACE = 1.5
ASK_TIMEOUT = 1.0
ASK_PERIOD = 1.0
# After the store has lost a record, nobody is elected for the group's largest lease. The old holder may stop long
# before that, so after this many seconds its agent is asked.
ASK_AFTER_LOSS = 4.0
UNRENEWED = "its agent could not renew the lease"


@dataclass(frozen=True, slots=True)
class Routed:
    """What the group's status says of the election."""

    route: Route
    address: str  # of the route's pod
    largest_lease_ms: int


class Tracker:
    """Follows one election. `route` is the newest that it has evidence for, and `changed` is called when that moves."""

    def __init__(
        self,
        store: Store | None,
        keys: Keys,
        election: str,
        routed: Callable[[], Routed],
        changed: Callable[[], None],
        roster: Callable[[], Roster | None] = lambda: None,
    ) -> None:
        self.route = Route()
        self.route_since = clock.now()
        self.record: Record | None = None
        self.cause = ""  # why the route's token ended, or the one before it
        self.in_doubt = False  # a leader is routed, its renewals are not seen, and nothing says that it has ended
        self.curator_leader: str | None = None
        self.suspicion = Suspicion(keys, election, roster, changed)
        self.served_token: int | None = None  # of the last tenure whose app was promoted; None without hooks
        self._unserved = Route()  # the newest tenure that was seen before it served
        self._unserved_since = 0.0  # when the first such tenure after the route's was seen
        self._store = store
        self._key = keys.record(election)
        self._election = election
        self._routed = routed
        self._changed = changed
        self._version: str | None = None
        self._judged_token = 0
        self._heard_at = clock.now()
        self._news = asyncio.Event()

    @property
    def just_renewed(self) -> bool:
        """Whether the lease was renewed so lately that most of it must still run out before any failover."""
        if self.record is None or self.record.state is not State.HELD:
            return False
        return clock.now() < self._heard_at + self.record.lease_ms / 1000 / 3

    @property
    def promoting(self) -> Route | None:
        """The holder, while its app is not promoted yet."""
        held = self.record is not None and self.record.state is State.HELD
        return self._unserved if held and self._unserved.mark > self.route.mark else None

    def wake(self) -> None:
        self._route_holder()
        self._news.set()

    def observe(self, record: Record | None, version: str | None) -> None:
        if version == self._version:
            return
        self.record, self._version = record, version
        # After a rollback of the store, renewals of an older token say nothing for the one that is routed.
        if record is None or record.token >= self._judged_token:
            self._heard_at = clock.now()
        self.suspicion.observe(record)
        self.wake()

    def _route_holder(self) -> None:
        record = self.record
        if record is None or record.holder is None or record.token <= self.route.token:
            return
        route, held = Route(record.token, PodId(record.holder.name, record.holder.uid)), record.state is State.HELD
        # A tenure that status already shows may be from before the hooks.
        if self.served_token in (None, record.token) or record.token <= self._routed().route.token:
            if held:
                age = clock.unix_ms() - record.at_ms
                log.info("%s: %s claimed token %d, %d ms ago", self._key, record.holder.name, record.token, age)
                self._advance(route, record.cause)
        elif route.mark > self._unserved.mark:
            if self._unserved.mark <= self.route.mark:
                self._unserved_since = clock.now()
            self._unserved = route
            self._changed()

    async def run(self) -> None:
        with closing(self.suspicion):
            async with asyncio.TaskGroup() as tasks:
                if self._store:
                    tasks.create_task(self._follow(self._store))
                while True:
                    self._news.clear()
                    waits = self._end_predecessor(), await self._judge()
                    await wait_for_event(self._news, min((each for each in waits if each is not None), default=None))

    async def _follow(self, store: Store) -> None:
        async with aclosing(follow(store, self._key, Record)) as states:
            async for state in states:
                self.observe(*(state or (None, None)))

    def _end_predecessor(self) -> float | None:
        """Takes the route off the last leader if the next is slow to be promoted. Returns when to look again."""
        if self._unserved.mark <= self.route.mark or self.record is None:
            return None
        if (left := self._unserved_since + GRACE - clock.now()) > 0:
            return left
        if (last := max(self._routed().route, self.route, key=lambda each: each.mark)).token < self._unserved.token:
            self._advance(Route(last.token), self.record.cause)
        return None

    async def _judge(self) -> float | None:
        """Looks for evidence that the newest known tenure has ended. Returns when to look again."""
        routed = self._routed()
        route = max(routed.route, self.route, self._unserved, key=lambda each: each.mark)
        if route.token != self._judged_token:
            self._judged_token, self._heard_at = route.token, clock.now()
        record, version, heard_at = self.record, self._version, self._heard_at
        released = record is not None and record.state is not State.HELD and record.token >= route.token
        lease_ms = record.lease_ms if record and record.token >= route.token else routed.largest_lease_ms
        left = heard_at + (0 if released else lease_ms / 1000) + (0 if self.curator_leader else GRACE) - clock.now()
        if route.pod is None or left > 0:
            self._doubt(False)
            if route.pod and record and not record.holder and not released:
                return min(left, await self._ask_early(routed, heard_at))
            return left if route.pod else None
        if record and released:
            self._advance(Route(record.token), record.cause)
        elif await self._stands_still(version):
            self._advance(Route(route.token), EXPIRED)
        elif self._heard_at != heard_at:
            return 0.0
        elif route == routed.route and await agent_says_ended(routed.address, route.pod, self._election, route.token):
            self._advance(Route(route.token), UNRENEWED)
        else:
            self._doubt(self._heard_at == heard_at)
            return ASK_PERIOD
        return 0.0

    async def _ask_early(self, routed: Routed, heard_at: float) -> float:
        if (wait := heard_at + ASK_AFTER_LOSS - clock.now()) > 0:
            return wait
        route = routed.route
        if route.pod and await agent_says_ended(routed.address, route.pod, self._election, route.token):
            self._advance(Route(route.token), UNRENEWED)
        return ASK_PERIOD

    async def _stands_still(self, version: str | None) -> bool:
        """A watch or a read may be stale. Only a transaction shows that nobody has renewed."""
        if self._store is None:
            return False
        with suppress(StoreError, BadValue):
            outcome = await self._store.txn({self._key: version}, timeout=ASK_TIMEOUT)
            if isinstance(outcome, Conflict) and (entry := await self._store.get(self._key, timeout=ASK_TIMEOUT)):
                self.observe(decode(entry.value, Record), entry.version)
            return isinstance(outcome, Committed)
        return False

    def _advance(self, route: Route, cause: str) -> None:
        if route.mark > self.route.mark:
            self.route, self.cause, self.route_since, self.in_doubt = route, cause, clock.now(), False
            self._changed()

    def _doubt(self, in_doubt: bool) -> None:
        if in_doubt != self.in_doubt:
            self.in_doubt = in_doubt
            self._changed()


async def agent_says_ended(address: str, pod: PodId, election: str, token: int) -> bool:
    answer = await testimony.ask(address, pod, election, token, ASK_TIMEOUT)
    return answer is not None and answer.ended
