"""Runs the promotion core against an election, a store, the clock and the event loop."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import aclosing, suppress
from typing import Any

from tenure.common import clock
from tenure.common.logs import LogOnce
from tenure.common.names import DEFAULT_ELECTION
from tenure.common.waiting import wait_for_event
from tenure.election.core import TRANSFERRED
from tenure.election.fencing import StaleToken, fenced_txn
from tenure.election.membership import Membership
from tenure.election.phase import Phase, Step
from tenure.election.promotion.app import HookCall
from tenure.election.promotion.core import Promoter, ReportWrite, StateWrite
from tenure.election.promotion.holding import CALLED_OFF, Holding, Stage, Succession
from tenure.election.promotion.knowledge import Knowledge, Stored
from tenure.election.promotion.records import EMPTY, MemberReport, Position, PromotionState
from tenure.election.records import BadValue, Hook, Hooks, V, decode, encode
from tenure.election.values import follow
from tenure.store.base import Committed, Outcome, StoreError

log = logging.getLogger(__name__)

SOURCE = "promotion"
STARTING = "its hooks have not run yet"
LEAVE_WAIT = 3.0  # how long a pod's exit waits for its agent to say that it has stopped following

# Runs a hook, within its timeout. Gives the arguments of `Promoter.on_hook`: the error, and any position.
RunHook = Callable[[Hook, HookCall], Awaitable[tuple[str | None, Position]]]


class Promotion:
    """From the moment this is made, a tenure of the election "main" serves only once the core allows it.

    `is_leaving` says whether the pod has begun to terminate. `record_health` is given each verdict of `position`.
    """

    def __init__(
        self,
        membership: Membership,
        hooks: Hooks,
        run_hook: RunHook,
        is_leaving: Callable[[], bool],
        record_health: Callable[[str], None],
    ) -> None:
        self._membership = membership
        self._store, self._keys = membership.store, membership.keys
        self._election = election = membership.election(DEFAULT_ELECTION)
        self._known = Knowledge(membership.me, hooks)
        self._core = Promoter(self._known)
        self._run_hook = run_hook
        self._is_leaving = is_leaving
        self._record_health = record_health
        self._was_on_roster = False
        self._changed = asyncio.Event()
        self._waiters: dict[asyncio.Event, Callable[[], object]] = {}
        self._tasks = asyncio.TaskGroup()
        self._hook: asyncio.Task[None] | None = None
        self._watches: dict[str, asyncio.Task[None]] = {}  # of reports, by name
        self._log_once = LogOnce(log)
        self._detached = False
        self._undo = [
            membership.subscribe(self._changed.set),
            election.subscribe(self._changed.set),
            election.add_step(Step.PROMOTE, self._promote),
            election.add_step(Step.DEMOTE, self._demote),
            election.add_step(Step.CATCH_UP, self._catch_up),
            election.vet_transfers(self._vet_transfer),
        ]
        membership.set_ineligible(SOURCE, None if election.held_token() else STARTING, election=DEFAULT_ELECTION)

    def configure(self, hooks: Hooks) -> None:
        self._known.hooks = hooks
        self._changed.set()

    def on_app(self, running: bool, *, restarted: bool) -> None:
        self._core.on_app(running, restarted=restarted)
        if not running:
            self._judge_health()
        self._stop_unwanted_hook()
        self._changed.set()

    def doubt_app(self) -> None:
        """The app may have restarted, and nothing can tell."""
        self._core.app.doubt()
        self._changed.set()

    async def leave(self) -> None:
        """Returns once the group knows that this member's app follows nobody, or after LEAVE_WAIT."""
        with suppress(TimeoutError):
            async with asyncio.timeout(LEAVE_WAIT):
                await self._until(lambda: self._core.has_left)

    def detach(self) -> None:
        """The group has no hooks any more, so the election goes on without them."""
        self._detached = True
        for undo in self._undo:
            undo()
        for waiter in self._waiters:
            waiter.set()
        self._membership.set_ineligible(SOURCE, None, election=DEFAULT_ELECTION)

    async def run(self) -> None:
        async with self._tasks:
            self._tasks.create_task(self._watch_state())
            while True:
                self._changed.clear()
                self._turn(now := clock.now())
                await wait_for_event(self._changed, max(self._core.wake_at(now) - clock.now(), 0.001))

    def _turn(self, now: float) -> None:
        core = self._core
        self._learn()
        for request in core.poll(now):
            if isinstance(request, HookCall):
                self._hook = self._tasks.create_task(self._call(request))
                self._hook.add_done_callback(self._hook_ended)
            else:
                write = self._write_state(request) if isinstance(request, StateWrite) else self._write_report(request)
                self._spawn(write)
        self._stop_unwanted_hook()
        self._watch_reports(core.watched)
        if core.holding and (release := core.holding.release):
            self._election.give_way(core.holding.token, release.cause, release.successor)
        self._membership.set_ineligible(SOURCE, core.objection(now) or None, election=DEFAULT_ELECTION)
        if self._known.can_lead != self._election.candidacy.may_lead:
            self._changed.set()
        for waiter, condition in self._waiters.items():
            if condition():
                waiter.set()

    def _learn(self) -> None:
        known, election, membership = self._known, self._election, self._membership
        if membership.roster:
            known.roster, known.roster_version = membership.roster, membership.roster_version
        is_on_roster = known.roster.member(known.me.uid) is not None
        self._was_on_roster |= is_on_roster
        known.leaving = self._is_leaving() or (self._was_on_roster and not is_on_roster)
        known.record, known.held_token = election.record, election.held_token()
        known.newest_token = max(known.newest_token, known.record.token if known.record else 0)
        known.past_promoting = election.phase not in (Phase.FOLLOWING, Phase.PROMOTING)
        known.can_lead, known.pinned = election.candidacy.may_lead, election.pinned

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.create_task(work).add_done_callback(lambda _: self._changed.set())

    async def _until(self, condition: Callable[[], object]) -> None:
        """The condition is looked at after each turn."""
        waiter = asyncio.Event()
        self._waiters[waiter] = condition
        self._changed.set()
        try:
            if not self._detached:
                await waiter.wait()
        finally:
            del self._waiters[waiter]

    # The election's steps

    def _holding(self, token: int) -> Holding | None:
        holding = self._core.holding
        return holding if holding and holding.token == token and not self._detached else None

    async def _promote(self, token: int) -> None:
        await self._until(lambda: (it := self._holding(token)) and it.stage is Stage.SERVING and not it.release)

    async def _vet_transfer(self, token: int, wanted: str) -> bool:
        if not (holding := self._holding(token)) or holding.stage is not Stage.SERVING:
            return True
        return not await self._is_called_off(holding.vet_transfer(clock.now(), wanted))

    async def _demote(self, token: int) -> None:
        if not (holding := self._holding(token)) or not (handover := self._election.handover):
            return
        if handover.planned and holding.stage is Stage.SERVING:
            holding.hand_over(handover.wanted, optional=handover.cause == TRANSFERRED)
            await self._until(lambda: self._core.app.demote_tried or holding.release)
        else:
            holding.end(handover.cause)  # the gate is shut, so the next leader need not wait for a sick app's `demote`
            self._changed.set()

    async def _catch_up(self, token: int) -> None:
        if not (holding := self._holding(token)) or holding.stage is not Stage.HANDING_OVER or not holding.succession:
            return
        if await self._is_called_off(holding.succession):
            # The gate never opens again for a token, so this member takes a new one.
            self._election.name_successor(token, self._known.me.uid, CALLED_OFF)
        elif holding.succession.successor:
            self._election.name_successor(token, holding.succession.successor)

    async def _is_called_off(self, succession: Succession) -> bool:
        await self._until(lambda: succession.is_over)
        if succession.called_off:
            log.warning("the transfer was called off: %s", succession.called_off)
        return bool(succession.called_off)

    # Hooks

    async def _call(self, call: HookCall) -> None:
        hook = getattr(self._known.hooks, call.name)
        error, position = await self._run_hook(hook, call) if hook else (None, EMPTY)
        self._hook = None
        self._core.on_hook(clock.now(), error, position)
        self._judge_health()

    def _hook_ended(self, task: asyncio.Task[None]) -> None:
        # A task that is cancelled before its first step runs none of its own code.
        if self._hook is task:
            self._hook = None
            self._core.on_hook(clock.now(), None)
        self._changed.set()

    def _stop_unwanted_hook(self) -> None:
        if self._hook and self._core.unwanted and not self._hook.cancelling():
            self._hook.cancel()

    def _judge_health(self) -> None:
        if self._known.hooks.position and (verdict := self._core.ill_health(clock.now())) is not None:
            self._record_health(verdict)

    # The store

    async def _watch_state(self) -> None:
        async with aclosing(follow(self._store, self._keys.promotion_state, PromotionState)) as states:
            async for state in states:
                self._known.state = Stored(*state) if state else Stored()
                self._changed.set()

    def _watch_reports(self, names: set[str]) -> None:
        for name in self._watches.keys() - names:
            self._watches.pop(name).cancel()
            self._known.reports.pop(name, None)
        for name in sorted(names - self._watches.keys()):
            self._watches[name] = self._tasks.create_task(self._watch_report(name))

    async def _watch_report(self, name: str) -> None:
        async with aclosing(follow(self._store, self._keys.report(name), MemberReport)) as states:
            async for state in states:
                self._known.reports[name] = Stored(*state) if state else Stored()
                self._changed.set()

    async def _write_state(self, write: StateWrite) -> None:
        keys, key = self._keys, self._keys.promotion_state
        checks = {key: write.version} | {keys.report(name): version for name, version in write.reports.items()}
        checks |= {keys.roster: write.roster_version} if write.roster_version else {}
        puts = {key: encode(write.state)}
        version = await self._commit(
            key, fenced_txn(self._store, keys, DEFAULT_ELECTION, write.state.token, checks, puts)
        )
        if version is None and (stored := await self._read(key, PromotionState)):
            self._known.learn_state(stored, unless_newer_than=write.version)
        self._core.on_state_written(clock.now(), write, version)

    async def _write_report(self, write: ReportWrite) -> None:
        keys, key = self._keys, self._keys.report(self._known.me.name)
        checks: Mapping[str, str | None] = {key: write.version, keys.roster: write.roster_version}
        checks = {**checks, keys.promotion_state: write.state_version} if write.state_version else checks
        version = await self._commit(key, self._store.txn(checks, {key: encode(write.report)}))
        if version is None and (stored := await self._read(key, MemberReport)):
            self._known.learn_own_report(stored, unless_newer_than=write.version)
        self._core.on_report_written(clock.now(), write, version)

    async def _commit(self, key: str, transaction: Awaitable[Outcome]) -> str | None:
        try:
            outcome = await transaction
        except StaleToken:
            return None
        except (StoreError, BadValue) as error:
            self._log_once.warning("cannot record the promotion", error)
            return None
        return outcome.versions[key] if isinstance(outcome, Committed) else None

    async def _read(self, key: str, kind: type[V]) -> Stored[V] | None:
        """After a write that failed, in case the key's watch is silent."""
        try:
            entry = await self._store.get(key)
            return Stored(decode(entry.value, kind), entry.version) if entry else Stored()
        except (StoreError, BadValue):
            return None
