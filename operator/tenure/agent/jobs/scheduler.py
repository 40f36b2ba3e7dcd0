"""Decides when each of the roster's jobs runs, while this member leads.

A job's checkpoint in the store says through which scheduled time it is done, and how often the next time has been
started. A successor therefore fires whatever its predecessor left unrecorded, and never what it recorded.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack, aclosing
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tenure.agent.jobs import progress
from tenure.agent.jobs.checkpoint import STORE_RETRY, CheckpointStore
from tenure.agent.jobs.grace import GracePeriod
from tenure.agent.jobs.http_run import HttpRunner
from tenure.agent.jobs.one_run import RunAttempt, key_of
from tenure.agent.jobs.runner import RunEnd, Runner
from tenure.agent.jobs.wall_clock import SteadyWallClock
from tenure.agent.settings import Settings
from tenure.common import clock
from tenure.common.backoff import backoff
from tenure.common.schedule import BadSchedule, Schedule
from tenure.common.waiting import wait_for_event
from tenure.election.driver import Election
from tenure.election.fencing import StaleToken
from tenure.election.membership import Membership
from tenure.election.records import BadValue, Checkpoint, Job, Presence, Trigger, decode
from tenure.election.values import follow
from tenure.store.base import StoreError

if TYPE_CHECKING:
    from tenure.agent.commands import ContainerRunner

log = logging.getLogger(__name__)

FIRST_REDIAL, LONGEST_REDIAL = 0.25, 10.0  # the pause after a request that could not be sent
FIRST_RESTART, LONGEST_RESTART = 1.0, 30.0  # the pause after a start that was not answered
LONGEST_RECOVERY = 30.0  # how long the next start waits for the member that made that start to be healthy again
RECOVERY_POLL = 0.25
LONGEST_SLEEP = 5.0  # the clock may be set meanwhile
CLOCK_SKEW_MS = 60_000  # a checkpoint that is further ahead than this is reported


def runner_for(
    job: Job, membership: Membership, settings: Settings, containers: "Mapping[str, ContainerRunner]"
) -> Runner:
    if not job.command:
        return HttpRunner(settings.address, settings.named_ports, settings.proxied_ports, settings.job_secrets)
    from tenure.agent.jobs.exec_run import ExecRunner

    return ExecRunner(membership, containers)


class JobScheduler:
    """Runs one job for as long as the roster has it. It is a single task, so the job's runs cannot overlap."""

    def __init__(
        self,
        membership: Membership,
        name: str,
        runner_for: Callable[[Job], Runner],
        wall_clock: SteadyWallClock,
        grace: GracePeriod,
    ) -> None:
        self._membership = membership
        self._name = name
        self._runner_for = runner_for
        self._wall_clock = wall_clock
        self._changed = asyncio.Event()
        self._grace = grace
        self._trigger: tuple[Trigger, str] | None = None  # a request that waits in the store, and its version
        self._handing_over: tuple[Election, int] | None = None  # the tenure whose handover has waited for this job

    async def run(self) -> None:
        with ExitStack() as subscriptions:
            subscriptions.callback(self._membership.subscribe(self._changed.set))
            while job := self._job():
                await self._follow(job, self._membership.election(job.led_by))

    def _job(self) -> Job | None:
        roster = self._membership.roster
        return next((job for job in roster.jobs if job.name == self._name), None) if roster else None

    async def _follow(self, job: Job, election: Election) -> None:
        """Schedules the job in each of this member's tenures, until the job is changed."""
        with ExitStack() as subscriptions:
            subscriptions.callback(election.subscribe(self._changed.set))
            while self._job() == job:
                if (token := self._token(election)) is None:
                    await self._pause(math.inf)
                    continue
                triggers = asyncio.create_task(self._follow_triggers())
                try:
                    await self._schedule(job, election, token)
                except StaleToken:
                    await self._pause(STORE_RETRY)
                except (BadSchedule, BadValue) as error:
                    log.error("the job %s is disabled: %s", job.name, error)
                    while self._job() == job and election.serving_token() == token:
                        await self._pause(math.inf)
                finally:
                    triggers.cancel()
                    self._trigger = None

    def _token(self, election: Election) -> int | None:
        """The token, while a run may start. A handover waits for one run of each job at most."""
        token = election.serving_token()
        return None if self._grace.begun or self._handing_over == (election, token) else token

    async def _follow_triggers(self) -> None:
        key = self._membership.keys.trigger(self._name)
        async with aclosing(follow(self._membership.store, key, Trigger)) as states:
            async for self._trigger in states:
                self._changed.set()

    async def _schedule(self, job: Job, election: Election, token: int) -> None:
        """Fires the job's runs in order, until the member stops serving or the job is changed."""
        schedule, me = Schedule(job.schedule, job.time_zone), self._membership.me.name
        store = CheckpointStore(self._membership, election, token, job.name)
        checkpoint = await self._load(job, store)
        unsent, last_try_at = 0, clock.now()  # a predecessor's last start is taken to have ended just now
        while self._job() == job and self._token(election) == token:
            now_ms = self._wall_clock.unix_ms()
            if (request := self._trigger) and not checkpoint.triggered:
                self._trigger, unsent = None, 0
                checkpoint = await store.take_trigger(checkpoint, *request)
                continue
            if job.latest_only and not job.suspend:
                checkpoint = progress.latest_only(checkpoint, schedule, now_ms)  # stored with the run's start
            if (upcoming := progress.next_run(checkpoint, job, schedule, now_ms)) is None:
                await self._pause(math.inf)
                continue
            run, start_ms = upcoming
            spacing = (
                backoff(unsent, FIRST_REDIAL, LONGEST_REDIAL)
                if unsent
                else backoff(checkpoint.unanswered, FIRST_RESTART, LONGEST_RESTART)
            )
            # A run that the app has answered did start in time, so its retries have no deadline.
            deadline_ms = None if run.trigger or checkpoint.retries else job.starting_deadline_ms
            if progress.tries(checkpoint, run).starts >= progress.MAX_STARTS:
                checkpoint = progress.given_up(checkpoint, run, now_ms)
                log.warning("the run %s: %s", key_of(job, run), progress.GAVE_UP.summary)
                await store.save(checkpoint)
            elif (wait := max((start_ms - now_ms) / 1000, last_try_at + spacing - clock.now())) > 0:
                await self._pause(min(wait, LONGEST_SLEEP))
            elif deadline_ms is not None and run.scheduled_ms < now_ms - deadline_ms:
                checkpoint = await _skip_missed(job, checkpoint, schedule, now_ms - deadline_ms)
                await store.save(checkpoint)
            elif clock.now() < last_try_at + LONGEST_RECOVERY and await self._is_recovering(checkpoint.started_by):
                await self._pause(RECOVERY_POLL)
            elif self._job() == job and self._token(election) == token:  # the look at the other member took time
                run = replace(run, member=me, token=token, started_ms=now_ms)
                attempt = RunAttempt(self._membership, job, run, store, self._grace, self._wall_clock.unix_ms)
                try:
                    checkpoint = await attempt.make(self._runner_for(job), checkpoint)
                finally:
                    if attempt.delayed_handover:
                        self._handing_over = election, token
                unsent, last_try_at = unsent + 1 if attempt.end is RunEnd.NOT_SENT else 0, clock.now()

    async def _load(self, job: Job, store: CheckpointStore) -> Checkpoint:
        stored = await store.load()
        now_ms = self._wall_clock.unix_ms()
        if (checkpoint := progress.for_schedule(stored, job, now_ms)) != stored:
            await store.save(checkpoint)
        if checkpoint.done_through_ms > now_ms + CLOCK_SKEW_MS:
            log.warning(
                "the job %s is done through %s, which is in the future: a member's clock is or was wrong",
                job.name,
                clock.timestamp(checkpoint.done_through_ms),
            )
        return checkpoint

    async def _is_recovering(self, name: str) -> bool:
        """Whether the member that made the last unanswered start cannot lead yet.

        That start may be what killed or blocked its app. Another, here, would then leave the group with no leader.
        """
        membership = self._membership
        members = membership.roster.members if membership.roster else ()
        if name == membership.me.name or not any(each.name == name and not each.terminating for each in members):
            return False
        try:
            entry = await membership.store.get(membership.keys.member(name))
            return bool(entry and decode(entry.value, Presence).ineligible)
        except (StoreError, BadValue):
            return True

    async def _pause(self, seconds: float) -> None:
        """Ends early if the roster or the election has changed since the last pause."""
        await wait_for_event(self._changed, seconds)
        self._changed.clear()


async def _skip_missed(job: Job, checkpoint: Checkpoint, schedule: Schedule, before_ms: int) -> Checkpoint:
    while (skipped := progress.missed(checkpoint, schedule, before_ms)) != checkpoint:
        checkpoint = skipped
        await asyncio.sleep(0)
    last = clock.timestamp(checkpoint.last_missed_ms)
    log.warning("the job %s missed its starting deadline, last for %s", job.name, last)
    return checkpoint
