"""What this replica follows in the store for one group UID."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from functools import partial

from tenure.common import clock
from tenure.common.names import DEFAULT_ELECTION
from tenure.common.waiting import wait_for_event
from tenure.controller.groups.routing.evidence import Routed, Tracker
from tenure.controller.groups.status.poller import PollResult, StorePoller
from tenure.controller.runtime.kinds import Obj
from tenure.election.keys import Keys
from tenure.election.promotion.records import MemberReport, PromotionState
from tenure.election.records import Roster
from tenure.election.values import follow
from tenure.store.base import Store, StoreError

log = logging.getLogger(__name__)

POLL_PERIOD = 2.0
POLL_RETRY = 0.5
OUTAGE_AFTER = 2.5  # longer than an ensemble needs to elect a leader of its own
CAUSE_LIFETIME = 15.0
RESTART_DELAY = 1.0
MAX_REPORTS = 100  # that are watched, which is as many members as status lists


class StoreWatcher:
    """Watches a group's roster, declared elections and promotion, and polls the rest.

    `changed` is called with an election whose route has moved, or with None when anything else has changed.
    """

    def __init__(
        self,
        store: Store | None,
        keys: Keys,
        routed: Callable[[str], Routed],
        changed: Callable[[str | None], None],
    ) -> None:
        self.born = clock.now()
        self.store = store
        self.keys = keys
        self.trackers: dict[str, Tracker] = {}
        self.roster: Roster | None = None
        self.roster_known = False
        self.poll: PollResult | None = None
        self.outage: str | None = None  # why the store does not serve
        self.roster_version: str | None = None
        self.promotion: PromotionState | None = None
        self.reports: dict[str, MemberReport | None] = {}  # by name, for each member whose watch has answered
        self._served_at = clock.now()
        self._asked_at = -math.inf  # when the poll in `poll` began
        self._reported_at = -math.inf  # when `_reported` was first seen
        self._reported: list[Obj] = []
        self._routed = routed
        self._changed = changed
        self._latches: Mapping[str, str] = {}
        self._tasks: dict[tuple[str, ...], asyncio.Task[None]] = {}
        self._poll_due = asyncio.Event()
        if store:
            self._start(("roster",), partial(self._follow_roster, store))
            self._start(("poll",), partial(self._keep_polling, store))

    @property
    def overdue(self) -> bool:
        """Whether a poll should have come back by now. A short lease can end before that counts as an outage."""
        return clock.now() > self._served_at + POLL_PERIOD + POLL_RETRY

    @property
    def behind(self) -> bool:
        """Whether status may come from a later poll, by the other replica, than this one's last."""
        return self._asked_at < self._reported_at

    def note_reported(self, reported: list[Obj]) -> None:
        """Takes note of the entries in status that come from polls."""
        if reported != self._reported:
            self._reported, self._reported_at = reported, clock.now()

    def track(self, latches: Mapping[str, str], *, has_hooks: bool = False) -> None:
        """Follows exactly these elections. Each has its Curator latch, or an empty string."""
        for name, latch in self._latches.items():
            if latches.get(name) != latch:
                self._tasks.pop(("election", name)).cancel()
                del self.trackers[name]
        for name, latch in latches.items():
            if name not in self.trackers:
                routed, changed = partial(self._routed, name), partial(self._route_moved, name)
                tracker = self.trackers[name] = Tracker(
                    self.store, self.keys, name, routed, changed, lambda: self.roster
                )
                self._start(("election", name), partial(self._track, tracker, latch))
        self._latches = latches
        if main := self.trackers.get(DEFAULT_ELECTION):
            main.served_token = (main.served_token or 0) if has_hooks else None
        self._watch_promotion(has_hooks)
        for tracker in self.trackers.values():
            tracker.wake()

    def _watch_promotion(self, has_hooks: bool) -> None:
        """Watches the state and each member's report. Polls would delay a new leader's and its followers' labels."""
        wanted: dict[tuple[str, ...], Callable[[], Awaitable[None]]] = {}
        names = sorted(member.name for member in self.roster.members)[:MAX_REPORTS] if self.roster else []
        if has_hooks and self.store:
            wanted = {("promotion", name): partial(self._follow_report, self.store, name) for name in names}
            wanted["promotion",] = partial(self._follow_promotion, self.store)
        for task in [task for task in self._tasks if task[0] == "promotion" and task not in wanted]:
            self._tasks.pop(task).cancel()
        for task in wanted.keys() - self._tasks.keys():
            self._start(task, wanted[task])
        self.reports = {name: report for name, report in self.reports.items() if ("promotion", name) in wanted}
        if not has_hooks:
            self.promotion = None

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def _start(self, name: tuple[str, ...], work: Callable[[], Awaitable[None]]) -> None:
        async def keep_running() -> None:
            while True:
                try:
                    await work()
                except Exception:
                    log.exception("%s: following its %s failed", self.keys.prefix, " ".join(name))
                await asyncio.sleep(RESTART_DELAY)

        self._tasks[name] = asyncio.create_task(keep_running())

    def _route_moved(self, election: str) -> None:
        self._changed(election)
        self._poll_due.set()

    async def _track(self, tracker: Tracker, latch: str) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(tracker.run())
            if latch and self.store and self.store.latches:
                async with aclosing(self.store.latches.watch_foreign_leader(latch)) as leaders:
                    async for tracker.curator_leader in leaders:
                        tracker.wake()
                        self._changed(None)

    async def _follow_roster(self, store: Store) -> None:
        async with aclosing(follow(store, self.keys.roster, Roster)) as states:
            async for state in states:
                self.roster, self.roster_version = state or (None, None)
                self.roster_known = True
                self._changed(None)
                self._poll_due.set()

    async def _follow_promotion(self, store: Store) -> None:
        async with aclosing(follow(store, self.keys.promotion_state, PromotionState)) as states:
            async for state in states:
                self.promotion = state[0] if state else None
                self._note_served(self.promotion)
                self._changed(None)

    def _note_served(self, state: PromotionState | None) -> None:
        main = self.trackers.get(DEFAULT_ELECTION)
        if state and main and main.served_token is not None and state.served_token > main.served_token:
            main.served_token = state.served_token
            main.wake()

    async def _follow_report(self, store: Store, name: str) -> None:
        async with aclosing(follow(store, self.keys.report(name), MemberReport)) as states:
            async for state in states:
                self.reports[name] = state[0] if state else None
                self._changed(None)

    async def _keep_polling(self, store: Store) -> None:
        poller, excused_until = StorePoller(store, self.keys), clock.now() + OUTAGE_AFTER
        while True:
            self._poll_due.clear()
            before, wait, asked_at = (self.poll, self.outage, self.behind), POLL_PERIOD, clock.now()
            try:
                self.poll, self.outage = await poller.poll(self.roster, self.roster_version, list(self.trackers)), None
                self._asked_at, self._served_at = asked_at, clock.now()
                excused_until = self._served_at + wait + OUTAGE_AFTER
                self._note_served(poller.promotion.state)
                for name, (record, version) in poller.records.items():
                    if (tracker := self.trackers.get(name)) and record.holder and record.token > tracker.route.token:
                        tracker.observe(record, version)  # in case its watch is silent
            except StoreError as error:
                wait = POLL_RETRY
                if clock.now() > excused_until:
                    # The cause is kept for a while. Each retry at another server would otherwise rewrite status.
                    self.outage, excused_until = str(error) or "it does not answer", clock.now() + CAUSE_LIFETIME
            if before != (self.poll, self.outage, self.behind):
                self._changed(None)
            await asyncio.sleep(POLL_RETRY)
            await wait_for_event(self._poll_due, wait - POLL_RETRY)
