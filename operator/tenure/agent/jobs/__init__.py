"""Scheduled jobs, which fire at the leader's app.

scheduler.py   decides when one job runs         one_run.py     sees one try through
checkpoint.py  reads and writes checkpoints      runner.py      what a kind of run must offer
progress.py    says what to write                http_run.py    the kind that is a POST
wall_clock.py  gives the time of day             exec_run.py    the kind that is a command
grace.py       how long a leaving pod can wait
"""

import asyncio
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING

from tenure.agent.jobs.checkpoint import delete_checkpoints
from tenure.agent.jobs.grace import GracePeriod
from tenure.agent.jobs.wall_clock import SteadyWallClock
from tenure.agent.settings import Settings
from tenure.common.names import DEFAULT_ELECTION
from tenure.election.fencing import StaleToken
from tenure.election.membership import Membership
from tenure.election.records import BadValue
from tenure.store.base import StoreError

if TYPE_CHECKING:
    from tenure.agent.commands import ContainerRunner


async def run(membership: Membership, settings: Settings, containers: "Mapping[str, ContainerRunner]") -> None:
    """Keeps one scheduler for each job, until cancelled."""
    command_grace = max((each.grace_ms for each in settings.leader_commands), default=0) / 1000
    wall_clock, grace = SteadyWallClock(), GracePeriod(membership, settings.grace_period, command_grace)
    changed = asyncio.Event()
    main = membership.election(DEFAULT_ELECTION)
    schedulers: dict[str, asyncio.Task[None]] = {}
    tidied: tuple[int, set[str]] | None = None  # the token and the jobs for which old checkpoints were deleted
    with ExitStack() as subscriptions:
        subscriptions.callback(membership.subscribe(grace.observe))
        subscriptions.callback(membership.subscribe(changed.set))
        subscriptions.callback(main.subscribe(changed.set))
        async with asyncio.TaskGroup() as group:
            group.create_task(wall_clock.run())
            while True:
                changed.clear()
                names = {job.name for job in membership.roster.jobs} if membership.roster else set()
                schedulers = {name: task for name, task in schedulers.items() if not task.done()}
                for name in names - schedulers.keys():
                    # Imported here so that the agents of a group without jobs load no cron parser or time zones.
                    from tenure.agent.jobs.scheduler import JobScheduler, runner_for

                    runners = partial(runner_for, membership=membership, settings=settings, containers=containers)
                    scheduler = JobScheduler(membership, name, runners, wall_clock, grace)
                    schedulers[name] = group.create_task(scheduler.run())
                    schedulers[name].add_done_callback(lambda _: changed.set())
                if (token := main.serving_token()) is not None and tidied != (token, names) and membership.roster:
                    with suppress(StoreError, StaleToken, BadValue):  # tried again at the next change
                        if await delete_checkpoints(membership, token, keep=names):
                            tidied = token, names
                await changed.wait()
