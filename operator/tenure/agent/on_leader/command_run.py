"""One run of a `runOnLeader` container's command, from its start in a tenure until it is dead."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from tenure.agent.commands import ContainerRunner
from tenure.agent.leased_command import LeasedCommand
from tenure.agent.on_leader.probes import Prober
from tenure.common import clock
from tenure.common.waiting import wait_for_event
from tenure.election.driver import Election
from tenure.election.leader_command import LONGEST_START, LeaderCommand, Probe

log = logging.getLogger(__name__)


class _Failed(Exception):
    """The command cannot go on. The message follows the container's name."""


class CommandRun:
    """Starts the command. If it exits or fails a probe, the member hands over.

    `come_up` returns once the command can be given traffic.
    """

    def __init__(
        self,
        spec: LeaderCommand,
        runner: ContainerRunner,
        election: Election,
        token: int,
        address: str,
        come_up: Callable[["CommandRun"], Awaitable[None]],
    ) -> None:
        self.token = token
        self.up = asyncio.Event()
        self.ready = not (spec.startup or spec.readiness)  # as the kubelet would judge it
        self._spec, self._election = spec, election
        log.info("%s: starting the command of the container %s", spec.election, spec.container)
        variables = {"TENURE_TOKEN": str(token)}
        self._leased = LeasedCommand(runner, election, token, "lead", variables=variables)
        self._prober = Prober(runner, address, variables)
        self._watching = asyncio.create_task(self._watch(come_up))

    @property
    def serving(self) -> bool:
        return self.up.is_set() and not self._leased.command.ended.is_set()

    async def stop(self) -> None:
        """In a handover: `preStop`, the stop signal, and SIGKILL when the grace is over."""
        spec, command = self._spec, self._leased.command
        grace_ends_at = clock.now() + spec.grace_ms / 1000
        self._watching.cancel()
        try:
            if spec.pre_stop and not command.ended.is_set():
                command.expect_exit()  # the hook may be what stops it
                hook = asyncio.create_task(self._prober.act("preStop", spec.pre_stop, spec.grace_ms / 1000))
                ended = asyncio.create_task(command.ended.wait())
                try:
                    await asyncio.wait([hook, ended], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    ended.cancel()
                    if not hook.cancel() and hook.result():
                        log.warning("the preStop hook of the container %s failed: %s", spec.container, hook.result())
        finally:
            self._leased.stop(max(grace_ends_at - clock.now(), 0), spec.stop_signal)
        await self._leased.over()
        log.info("%s: the command of the container %s %s", spec.election, spec.container, self._outcome())

    def abandon(self) -> None:
        """The lease is lost."""
        self._watching.cancel()
        self._leased.stop(self._spec.grace_ms / 1000, self._spec.stop_signal)

    def _outcome(self) -> str:
        return self._leased.command.result.error or "exited with status 0"

    async def _watch(self, come_up: Callable[["CommandRun"], Awaitable[None]]) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._await_end())
                await self._start_up(group, come_up)
        except* _Failed as failures:
            cause = f"the container {self._spec.container} {failures.exceptions[0]}"
        except* Exception as errors:  # with no probes running, the command must not keep the lease
            log.exception("cannot watch over the container %s", self._spec.container)
            cause = f"the container {self._spec.container} cannot be probed: {errors.exceptions[0]}"
        log.warning("%s: %s", self._spec.election, cause)
        self._leased.command.restart_container(cause)
        await self._election.step_down(cause)

    async def _await_end(self) -> None:
        command = self._leased.command
        await command.ended.wait()
        raise _Failed(f"has ended: its command {self._outcome()}" if command.reported else "has stopped")

    async def _start_up(self, group: asyncio.TaskGroup, come_up: Callable[["CommandRun"], Awaitable[None]]) -> None:
        spec = self._spec
        if spec.post_start and (cause := await self._prober.act("postStart", spec.post_start, LONGEST_START)):
            raise _Failed(f"failed its postStart hook: {cause}")

        async def await_up() -> None:
            await come_up(self)
            self.up.set()

        group.create_task(await_up())
        if spec.startup:
            async with aclosing(self._prober.verdicts("startupProbe", spec.startup)) as verdicts:
                if cause := await anext(verdicts):
                    raise _Failed(f"failed its start-up probe: {cause}")
        if spec.liveness:
            group.create_task(self._follow_liveness(spec.liveness))
        if spec.readiness:
            group.create_task(self._follow_readiness(spec.readiness))
        else:
            self.ready = True
        if not await wait_for_event(self.up, LONGEST_START):
            raise _Failed(f"did not open its port, or become healthy, within {LONGEST_START:g}s")

    async def _follow_liveness(self, probe: Probe) -> None:
        async for cause in self._prober.verdicts("livenessProbe", probe):
            if cause:
                raise _Failed(f"failed its liveness probe: {cause}")

    async def _follow_readiness(self, probe: Probe) -> None:
        async for cause in self._prober.verdicts("readinessProbe", probe, eager=True):
            if cause and self.ready:
                log.warning("the container %s failed its readiness probe: %s", self._spec.container, cause)
            self.ready = not cause
