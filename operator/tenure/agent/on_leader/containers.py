"""Ties each `runOnLeader` container to its election, and speaks for it to the health check and the kubelet."""

import asyncio
import math
from collections.abc import Mapping
from ipaddress import ip_address

from tenure.agent.activity import AppActivity
from tenure.agent.commands import ContainerRunner
from tenure.agent.health import requests
from tenure.agent.health.closed_ports import CLOSED_FOR
from tenure.agent.health.listening import is_closed, listening_sockets
from tenure.agent.on_leader.command_run import CommandRun
from tenure.agent.settings import Settings
from tenure.common import clock, web
from tenure.common.names import DEFAULT_ELECTION
from tenure.common.proxy_protocol import proxy_header
from tenure.election.candidacy import TERMINATING
from tenure.election.leader_command import READY_PATH, LeaderCommand
from tenure.election.membership import Membership
from tenure.election.phase import Step

PORT_POLL, HEALTH_POLL = 0.02, 0.25


class LeaderContainer:
    """Starts the command in each tenure, before the gate opens, and stops it after the drain."""

    def __init__(
        self, spec: LeaderCommand, runner: ContainerRunner, membership: Membership, settings: Settings
    ) -> None:
        self._spec, self._runner, self._membership, self._settings = spec, runner, membership, settings
        self._election = membership.election(spec.election)
        self._foreign_ports = {*spec.foreign_ports, settings.status_port}
        self._run: CommandRun | None = None
        self._has_run = self._stopping = False
        self._address = ip_address(settings.address)
        self._election.add_step(Step.START, self._start)
        self._election.add_step(Step.GRACE, self._stop)
        self._election.add_step(Step.DEMOTE, self._stop)  # a member that never served skips the steps before it
        self._election.subscribe(self._on_election)
        membership.subscribe(self._on_membership)
        runner.subscribe(self._on_runner)
        self._on_runner()

    @property
    def ready(self) -> bool:
        """What the kubelet is told. Any thread may ask."""
        # Where readiness is the group's health check, a "no" while the command starts would end the tenure.
        return (run := self._run) is None or run.ready or (self._readiness_is_health and not run.up.is_set())

    def is_dormant(self, port: int) -> bool:
        """Whether the port may be the command's, which is not serving now."""
        if port in self._foreign_ports or (self._run and self._run.serving and not self._stopping):
            return False
        # Ports need not be declared. One that is open before the command has ever run is another container's.
        untouched = self._runner.app_start and not self._has_run
        if untouched and any(each.serves(self._address) for each in listening_sockets(port)):
            self._foreign_ports.add(port)
        return port not in self._foreign_ports

    @property
    def _readiness_is_health(self) -> bool:
        roster = self._membership.roster
        return roster is not None and roster.probed_container == self._spec.container

    async def _start(self, token: int) -> None:
        self._has_run, self._stopping = True, False
        self._run = CommandRun(self._spec, self._runner, self._election, token, self._settings.address, self._come_up)
        await self._run.up.wait()

    async def _stop(self, _token: int) -> None:
        if (run := self._run) and not self._stopping:
            self._stopping = True
            await run.stop()

    def _on_election(self) -> None:
        if self._run and self._run.token != self._election.held_token():
            self._run.abandon()
            self._run = None

    def _on_runner(self) -> None:
        container = self._spec.container
        reason = None if self._runner.app_start else f"its container {container!r} is not running"
        # Status shows only a reason that holds for all elections. A side election's container should not end `main`.
        scope = None if self._spec.election == DEFAULT_ELECTION else self._spec.election
        self._membership.set_ineligible(f"container {container}", reason, election=scope)
        self._on_membership()

    def _on_membership(self) -> None:
        if self._membership.ineligible == TERMINATING:
            self._runner.report_terminating()

    async def _come_up(self, run: CommandRun) -> None:
        """Waits for the first port and the group's health check. The other ports get a moment more."""
        ports = [port for port in self._spec.ports if port not in self._foreign_ports]
        give_up_at = math.inf
        for port in ports:
            while await is_closed(self._settings.address, port) and clock.now() < give_up_at:
                await asyncio.sleep(PORT_POLL)
            give_up_at = min(give_up_at, clock.now() + CLOSED_FOR)
        while not await self._is_healthy(run):
            await asyncio.sleep(HEALTH_POLL)

    async def _is_healthy(self, run: CommandRun) -> bool:
        """The health check is blind to a dormant port, and would end the tenure of a command that is warming up."""
        if self._readiness_is_health:
            return run.ready
        roster, settings = self._membership.roster, self._settings
        if (check := roster.health if roster else None) is None:
            return True
        host = check.host or settings.address
        port = check.port if isinstance(check.port, int) else settings.named_ports.get(check.port)
        if port is None or port in self._foreign_ports:
            return True
        if not requests.sends_request(check):
            return not await is_closed(host, port)
        try:
            async with asyncio.timeout(check.timeout_ms / 1000):
                preamble = proxy_header(None, None) if port in settings.proxied_ports else b""
                return await requests.ask(check, host, port, preamble) is None
        except TimeoutError:
            return False


def attach(
    membership: Membership,
    settings: Settings,
    runners: Mapping[str, ContainerRunner],
    activity: AppActivity,
    handle_status: web.Handler,
) -> web.Handler:
    """Call it before the membership runs. Returns the status port's handler, with the kubelet's question added."""
    containers = {
        READY_PATH + spec.container: LeaderContainer(spec, runners[spec.container], membership, settings)
        for spec in settings.leader_commands
    }
    activity.is_dormant = lambda port: any(each.is_dormant(port) for each in containers.values())

    async def handle(request: web.Request) -> web.Response:
        if (container := containers.get(request.path)) is None:
            return await handle_status(request)
        if not container.ready:
            raise web.HttpError(503, "the container's own readiness or start-up probe has not passed")
        return web.Response(body=b"ok\n")

    return handle
