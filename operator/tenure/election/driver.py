"""Runs one election's state machine against a store, the clock and the event loop."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from contextlib import aclosing
from typing import Any

from tenure.common import clock
from tenure.common.observers import Observers
from tenure.common.waiting import wait_for_event
from tenure.election import candidacy
from tenure.election.candidacy import NO_PART, Candidacy
from tenure.election.core import TRANSFERRED, Lease, Read, Seen, Terms, Write
from tenure.election.keys import Keys
from tenure.election.phase import ElectionSnapshot, Phase, Step, StepAction
from tenure.election.presences import PresenceLookup
from tenure.election.records import Holder, Record, Roster, Transfer
from tenure.election.requests import RecordRequests, TenureCondition
from tenure.election.steps import Handover, StepActions, TenureSteps
from tenure.election.values import follow
from tenure.store.base import Store, StoreError

log = logging.getLogger(__name__)

RELEASE_WAIT = 0.2  # the least that `step_down` waits for a release to commit


class Election:
    """One member's part in one election. A `Membership` makes it, runs it and tells it of the roster.

    The rest of the agent reacts to its phase (`subscribe`), does work at its steps (`add_step`) and may put a condition
    on its tenures (`require`). Every answer about leading compares the clock with the deadline.
    """

    def __init__(self, store: Store, keys: Keys, name: str, me: Holder) -> None:
        self.name = name
        self.candidacy = Candidacy(reason=NO_PART)
        self.snapshot = ElectionSnapshot()  # the only attribute that another thread may read
        self._store = store
        self._keys = keys
        self._requests = RecordRequests(store, keys, name)
        self._lease = Lease(me)
        self._roster: Roster | None = None
        self._roster_version = ""
        self._enrolled = False
        self._last_holder = ""
        self._actions = StepActions(name)
        self._observers = Observers()
        self._announced: object = None
        self._tenure: TenureSteps | None = None
        self._transfers: asyncio.Task[None] | None = None  # follows requests to end that tenure
        self._paused_transfers: asyncio.Task[None] | None = None  # follows requests that lift a reservation
        self._vet_transfer: Callable[[int, str], Awaitable[bool]] | None = None
        self._running = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._last_deadline = 0.0  # of the newest tenure; a release is of no use much later
        self._settled = asyncio.Event()  # set while no release is owed

    @property
    def phase(self) -> Phase:
        return self.snapshot.phase_at(clock.now())

    def held_token(self) -> int | None:
        """The token, while this member holds the lease. That alone allows no work."""
        return self.snapshot.held_token(clock.now())

    def serving_token(self) -> int | None:
        """The token, while this member may start new work."""
        return self.snapshot.serving_token(clock.now())

    def acting_token(self) -> int | None:
        """The token, while this member may go on with work that it has started."""
        return self.snapshot.acting_token(clock.now())

    @property
    def deadline(self) -> float:
        return self._lease.deadline

    @property
    def record(self) -> Record | None:
        """The newest record seen, however old."""
        return self._lease.seen.record if self._lease.seen else None

    @property
    def may_act_until(self) -> float:
        """When the present tenure and everything promised to the app will have run out, if nothing is renewed."""
        return max(self._lease.deadline, self._lease.promised_until())

    @property
    def pinned(self) -> bool:
        """Whether a pause keeps the lead with this member, so that a release would only bring it back."""
        return self._lease.pinned

    def leader(self) -> Record | None:
        """Who holds the lease, as far as this member knows."""
        return self._lease.leader(clock.now())

    def ended(self, token: int) -> bool:
        """Whether this process will never again act under `token`. Only the election's own thread may ask."""
        return self._lease.ended(clock.now(), token)

    def promise(self, asked_at: float, seconds: float, grantee: Hashable = None) -> float:
        """Grants up to `seconds` from now, and says for how long that is from `asked_at`. 0 is a refusal."""
        until = self._lease.promise(clock.now(), seconds, grantee)
        return 0.0 if until is None else until - asked_at

    def extend(self, asked_at: float, seconds: float, grantee: Hashable) -> float:
        """As `promise`, for a grantee whose promise still runs. It holds up a handover, so the caller limits it."""
        until = self._lease.extend(clock.now(), seconds, grantee)
        return 0.0 if until is None else until - asked_at

    def reserve(self, token: int, grantee: Hashable) -> float | None:
        """Until when a process that the agent runs under `token` may live. No release comes before `hand_back`."""
        return self._lease.reserve(clock.now(), grantee) if self.held_token() == token else None

    def hand_back(self, grantee: Hashable) -> None:
        """The grantee has stopped, so a release need not wait for its promise."""
        self._lease.hand_back(grantee)
        if self._tenure:
            self._tenure.handed_back.set()
        self._pump()

    def subscribe(self, callback: Callable[[], object]) -> Callable[[], None]:
        """Calls back when the phase, the leader or the record's state changes. Returns what unsubscribes."""
        return self._observers.subscribe(callback)

    def add_step(self, step: Step, action: StepAction) -> Callable[[], None]:
        """Has every tenure await `action(token)` at `step`. Returns the function that removes it.

        The lease is renewed meanwhile, so the action must bound its own time. It is cancelled if the lease is lost.
        """
        return self._actions.add(step, action)

    def delay_handover(self, action: StepAction) -> Callable[[], None]:
        """Has a planned handover await `action(token)` once, before it begins. Returns the function that removes it.

        The member goes on serving meanwhile. The action is cancelled if the member can no longer do that.
        """
        self._actions.long_work.add(action)
        return lambda: self._actions.long_work.discard(action)

    def vet_transfers(self, vet: Callable[[int, str], Awaitable[bool]]) -> Callable[[], None]:
        """Has a transfer begin only if `vet(token, wanted UID)` agrees. Returns the function that removes it."""
        self._vet_transfer = vet
        return lambda: setattr(self, "_vet_transfer", None)

    @property
    def handover(self) -> Handover | None:
        """The handover that is under way."""
        return self._tenure.handover if self._tenure else None

    def give_way(self, token: int, cause: str, successor: str = "") -> None:
        """Ends the tenure of `token` without waiting for long work, unless its handover has begun."""
        if self._tenure and self._tenure.token == token and not self._tenure.handover:
            self._tenure.hand_over(cause)
            self.name_successor(token, successor)
            self._pump()

    def name_successor(self, token: int, uid: str, cause: str = "") -> None:
        """Has the handover of `token` release to that member, which may be this one, and give another `cause`."""
        if self._tenure and self._tenure.token == token and (handover := self._tenure.handover):
            handover.successor, handover.cause = uid, cause or handover.cause

    def require(self, condition: TenureCondition) -> Callable[[], None]:
        """Puts `condition` on each write that starts or renews a tenure. Returns the function that lifts it."""
        self._requests.condition = condition
        return lambda: setattr(self._requests, "condition", None)

    def configure(self, roster: Roster | None, version: str, standing: Candidacy, *, enrolled: bool) -> None:
        """A leader whose `standing` no longer lets it lead hands over. A lost roster's terms stay in force."""
        if roster:
            self._roster, self._roster_version = roster, version
        self.candidacy, self._enrolled = standing, enrolled
        self._set_terms()
        self._pump()

    async def step_down(self, cause: str, to_uid: str = "") -> None:
        """Returns once the tenure is released or lost. The member stays a candidate, behind the others."""
        if tenure := self._tenure:
            tenure.hand_over(cause, to_uid, planned=cause in candidacy.PLANNED)
            self._pump()
            await tenure.over.wait()
        if self._lease.releasing:
            self._settled.clear()
            await wait_for_event(self._settled, max(self._last_deadline - clock.now(), RELEASE_WAIT))

    async def run(self) -> None:
        self._running = True
        try:
            async with aclosing(follow(self._store, self._keys.record(self.name), Record)) as states:
                async for state in states:
                    self._lease.observe(clock.now(), Seen(*state) if state else None)
                    self._pump()
        finally:
            self._running = False
            self._end_tenure()
            if self._timer:
                self._timer.cancel()
            for task in self._tasks:
                task.cancel()

    def _set_terms(self) -> None:
        if roster := self._roster:
            self._lease.terms = Terms(
                enrolled=self._enrolled,
                candidate=self.candidacy.may_lead,
                lease_ms=roster.lease_ms,
                largest_lease_ms=roster.largest_lease_ms,
                token_floor=roster.token_floor,
                delay=candidacy.campaign_delay(roster, self.name, self._lease.me.uid, self._last_holder),
                terminating=frozenset(member.uid for member in roster.members if member.terminating),
                paused=candidacy.reserves_lead(roster, self.name),
                leaving=self.candidacy.leaving,
            )

    def _pump(self) -> None:
        """Acts on the state machine's present state. Called after every input and by the timer."""
        if not self._running:
            return
        lease = self._lease
        if (record := self.record) and record.holder and record.holder.uid != self._last_holder:
            self._last_holder = record.holder.uid
            self._set_terms()
        self._track_tenure(lease.held_token(clock.now()))
        self._track_pause()
        if self._tenure and not self.candidacy.may_stay:
            self._tenure.hand_over(self.candidacy.reason, planned=self.candidacy.planned)
        now = clock.now()
        request = lease.poll(now, clock.unix_ms())
        # A renewal with a shorter lease lowers the deadline. The gate's thread must see that before it is sent.
        self._publish(now)
        if request:
            self._spawn(
                self._read(request) if isinstance(request, Read) else self._write(request, self._roster_version)
            )
        if self._timer:
            self._timer.cancel()
        wait = lease.wake_at(now) - now
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(max(wait, 0.001), self._pump) if wait < math.inf else None
        if not lease.releasing:
            self._settled.set()
        self._announce(now)

    def _publish(self, now: float) -> None:
        self.snapshot = self._lease.snapshot(now)
        self._last_deadline = self.snapshot.deadline or self._last_deadline
        self._track_tenure(self.snapshot.token)  # the deadline may have only just passed

    def _announce(self, now: float) -> None:
        snapshot, leader = self.snapshot, self._lease.leader(now)
        record = snapshot.record
        state = snapshot.token, snapshot.phase, leader and leader.token, record and (record.token, record.state)
        if state != self._announced:
            self._announced = state
            self._observers.notify()

    def _track_tenure(self, token: int | None) -> None:
        if self._tenure and self._tenure.token != token:
            log.info("%s: the tenure with token %d has ended", self.name, self._tenure.token)
            self._end_tenure()
        if token is not None and self._tenure is None:
            log.info("%s: leading with token %d", self.name, token)
            self._tenure = TenureSteps(token, self._lease, self._actions, self._pump, self._find_successor)
            self._transfers = self._spawn(self._follow_transfers(self._tenure))
            if self.candidacy.may_stay:
                self._tenure.promote()

    def _track_pause(self) -> None:
        if self._lease.terms.paused and self._paused_transfers is None:
            self._paused_transfers = self._spawn(self._follow_paused_transfers())
        elif self._paused_transfers and not self._lease.terms.paused:
            self._paused_transfers.cancel()
            self._paused_transfers = self._lease.transfer = None

    async def _follow_paused_transfers(self) -> None:
        async with aclosing(follow(self._store, self._keys.transfer(self.name), Transfer)) as requests:
            async for request in requests:
                self._lease.transfer = request[0] if request else None
                self._pump()

    def _end_tenure(self) -> None:
        if self._tenure and self._transfers:
            self._tenure.end()
            self._transfers.cancel()
        self._tenure = self._transfers = None

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _read(self, read: Read) -> None:
        try:
            seen = await self._requests.read(read)
        except StoreError:
            self._lease.on_read_failed(clock.now())
        else:
            self._lease.on_read(clock.now(), seen)
        self._pump()

    async def _write(self, write: Write, roster_version: str) -> None:
        outcome, version = await self._requests.write(write, roster_version)
        self._lease.on_write(clock.now(), write, outcome, version)
        self._pump()

    async def _follow_transfers(self, tenure: TenureSteps) -> None:
        async with aclosing(follow(self._store, self._keys.transfer(self.name), Transfer)) as requests:
            async for request in requests:
                if not request or request[0].token != tenure.token or request[0].to == self._lease.me.uid:
                    continue
                if self._vet_transfer is None or await self._vet_transfer(tenure.token, request[0].to):
                    tenure.hand_over(TRANSFERRED, request[0].to, planned=True)
                    self._pump()

    def _find_successor(self, wanted: str) -> Callable[[], Awaitable[str]]:
        # Who takes part in a run-time election is not known, and a condition may impose an order of its own.
        declared = self._roster and any(election.name == self.name for election in self._roster.elections)
        lookup = PresenceLookup(self._store, self._keys) if declared and not self._requests.condition else None

        async def successor() -> str:
            if lookup is None:
                return wanted
            presences = await lookup.result()
            return candidacy.successor(self._roster or Roster(), self.name, self._lease.me.uid, presences, wanted)

        return successor
