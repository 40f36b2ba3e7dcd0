"""Runs a group's hooks. An agent loads the rest of this package only once its group has some."""

import asyncio
from collections.abc import Mapping
from typing import TYPE_CHECKING

from tenure.agent.health import Checker
from tenure.agent.leaving import Leaving
from tenure.agent.settings import Settings
from tenure.common.names import DEFAULT_ELECTION
from tenure.election.membership import Membership

if TYPE_CHECKING:
    from tenure.agent.commands import ContainerRunner
    from tenure.agent.hooks.driver import HookDriver

SOURCE = "hooks"
NOT_LISTED = "its pod has hooks, and the operator that wrote the roster knows none"


async def run(
    membership: Membership,
    settings: Settings,
    checker: Checker,
    leaving: Leaving,
    runners: Mapping[str, "ContainerRunner"],
) -> None:
    """Must begin before the membership runs, or a tenure could open without `promote`."""
    driver: HookDriver | None = None

    def read_roster() -> None:
        nonlocal driver
        hooks = membership.roster.hooks if membership.roster else None
        if hooks is None:
            return  # an operator of 0.1.0 drops the field, which does not mean that the user has
        if hooks and driver:
            driver.configure(hooks)
        elif hooks:
            from tenure.agent.hooks import driver as module

            driver = module.HookDriver(membership, settings, checker, leaving, runners, hooks)
            driver.start(tasks)
        elif driver:
            stopping, driver = driver, None
            stopping.stop()
        membership.set_ineligible(SOURCE, None, election=DEFAULT_ELECTION)

    if settings.has_hooks:
        membership.set_ineligible(SOURCE, NOT_LISTED, election=DEFAULT_ELECTION)
    async with asyncio.TaskGroup() as tasks:
        unsubscribe = membership.subscribe(read_roster)
        try:
            await asyncio.Event().wait()
        finally:
            unsubscribe()
