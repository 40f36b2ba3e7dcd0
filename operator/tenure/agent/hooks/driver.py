"""Connects promotion to the rest of the agent: the app's container, the health check and the pod's exit."""

import asyncio
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

from tenure.agent.commands import ContainerRunner
from tenure.agent.health import Checker
from tenure.agent.hooks import listeners
from tenure.agent.hooks.calls import HookCaller, HookFailed
from tenure.agent.leaving import Leaving
from tenure.agent.settings import Settings
from tenure.common.logs import LogOnce
from tenure.common.names import DEFAULT_ELECTION
from tenure.election.membership import Membership
from tenure.election.promotion.app import HookCall, HookName
from tenure.election.promotion.driver import Promotion
from tenure.election.promotion.records import EMPTY, Position
from tenure.election.records import Hook, Hooks

log = logging.getLogger(__name__)


class HookDriver:
    """Lives as long as the group has hooks."""

    def __init__(
        self,
        membership: Membership,
        settings: Settings,
        checker: Checker,
        leaving: Leaving,
        runners: Mapping[str, ContainerRunner],
        hooks: Hooks,
    ) -> None:
        container = settings.hooks_container or hooks.container
        self._settings = settings
        self._runner = runners.get(container)
        self._caller = HookCaller(settings, container, self._runner)
        self._checker = checker
        self._log_once = LogOnce(log)
        self._promotion = Promotion(membership, hooks, self._call, lambda: leaving.begun, checker.record_position)
        self._tasks: list[asyncio.Task[None]] = []
        self._app_start: str | None = None  # the last that the runner has named
        self._listeners = listeners.Listeners(settings.address)
        self._changing_role = False  # a hook other than `position` runs
        self._was_healthy = checker.healthy
        self._undo = [leaving.add_last_step(self._promotion.leave)]
        if self._runner:
            self._undo.append(self._runner.subscribe(self._read_runner))
            self._read_runner()
        else:
            self._undo.append(membership.subscribe(self._read_health))
        self.configure(hooks)

    def configure(self, hooks: Hooks) -> None:
        self._checker.has_position_hook = hooks.position is not None
        self._promotion.configure(hooks)
        if not self._runner:
            served = [gate.target_port for gate in self._settings.gates if gate.election == DEFAULT_ELECTION]
            posted = [self._caller.port_of(hook) for hook in (hooks.promote, hooks.follow) if hook]
            self._listeners.ports = {port for port in (*served[:1], *posted) if port}

    def start(self, tasks: asyncio.TaskGroup) -> None:
        self._tasks.append(tasks.create_task(self._promotion.run()))
        if not self._runner:
            self._tasks.append(tasks.create_task(self._watch_listeners()))

    def stop(self) -> None:
        self._checker.has_position_hook = False
        for undo in self._undo:
            undo()
        for task in self._tasks:
            task.cancel()
        self._promotion.detach()

    # Restarts of the app

    def _read_runner(self) -> None:
        start = self._runner.app_start if self._runner else None
        # A runner whose link has broken comes back with the same start, but its app was taken for stopped meanwhile.
        self._promotion.on_app(start is not None, restarted=self._app_start is not None)
        self._app_start = start or self._app_start

    def _read_health(self) -> None:
        """With no runner to report a restart, any illness may have been one."""
        if self._checker.healthy != self._was_healthy:
            self._was_healthy = self._checker.healthy
            self._promotion.doubt_app()

    async def _watch_listeners(self) -> None:
        while True:
            await asyncio.sleep(listeners.PERIOD)
            if not self._changing_role:
                self._has_restarted()

    def _has_restarted(self) -> bool:
        if replaced := self._listeners.were_replaced():
            self._promotion.on_app(True, restarted=True)
        return replaced

    # Calls

    async def _call(self, hook: Hook, call: HookCall) -> tuple[str | None, Position]:
        if self._has_restarted():
            return None, EMPTY  # the call was meant for the app as it was before
        subject = f"the {call.name} hook failed"
        try:
            with nullcontext() if call.name is HookName.POSITION else self._change_of_role(call):
                position = await self._caller.call(hook, call)
        except HookFailed as error:
            self._log_once.warning(subject, error)
            return str(error), EMPTY
        self._log_once.recovered(subject)
        return "", position

    @contextmanager
    def _change_of_role(self, call: HookCall) -> Iterator[None]:
        leader = f" for {call.leader.name}" if call.leader and call.name is HookName.FOLLOW else ""
        log.info("running the %s hook%s, with token %d", call.name, leader, call.token)
        self._changing_role = True
        try:
            with self._checker.paused():
                yield
        finally:
            self._changing_role = False
            self._listeners.start_over()
