"""Starts and stops the members' agents, each as a task on the group's loop."""

import asyncio
import dataclasses
import socket
import sys
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

from tenure.agent.settings import GatePort, Settings
from tenure.client.errors import Error
from tenure.common import clock, web_client
from tenure.local import ports
from tenure.local.app import LocalApp
from tenure.local.manifest import Manifest
from tenure.local.ports import HOST

START_TIMEOUT = 15.0
POLL = 0.01

RunAgent = Callable[[Settings], Coroutine[Any, Any, None]]


class LocalAgents:
    """Reserves the agents' ports when it is made, and `stack` frees them. With a `first_port` of 0 any will do."""

    def __init__(self, members: Sequence[str], first_port: int, stack: AsyncExitStack, run: RunAgent) -> None:
        self._run = run
        self._stack = stack
        self.api_ports = {member: self._reserve(first_port and first_port + n) for n, member in enumerate(members)}
        self.gates: dict[str, dict[str, GatePort]] = {}  # by member and name
        self.running: dict[str, asyncio.Task[None]] = {}
        self._settings: dict[str, Settings] = {}

    def configure(self, manifest: Manifest, app: LocalApp, uid: str, store: str, credentials: Path | None) -> None:
        spec, probe = manifest.spec, manifest.probe
        gated = spec.ports if spec.gate == "Proxy" else []
        for member, app_ports in app.ports.items():
            self.gates[member] = {port.label: ports.gate(port, self._reserve(0), app_ports) for port in gated}
            settings = Settings(
                namespace="local",
                group=manifest.name,
                group_uid=uid,
                member=member,
                address=app.addresses[member],
                store=store,
                credentials=credentials,
                api_port=self.api_ports[member],
                status_port=0,
                forward_port=0,
                gates=tuple(self.gates[member].values()),
                named_ports=ports.named(app_ports),
                probes={spec.probed_container: ports.check_by_name(probe)} if probe else {},
                job_secrets=app.job_secrets,
                app_port=next((app_ports[port.target] for port in spec.ports if port.protocol == "TCP"), None),
            )
            if pod := app.pod:
                settings = dataclasses.replace(
                    settings,
                    runners=pod.plan.containers,
                    runner_sockets=pod.sockets(member),
                    leader_commands=pod.leader_commands(member, app_ports),
                    has_hooks=spec.hooks is not None,
                    hooks_container=pod.plan.hooks_container or "",
                )
            self._settings[member] = settings

    async def start(self, member: str) -> None:
        port, agent = self.api_ports[member], asyncio.create_task(self._run(self._settings[member]))
        self.running[member] = agent
        give_up_at = clock.now() + START_TIMEOUT
        while not agent.done() and clock.now() < give_up_at:
            await asyncio.sleep(POLL)
            with suppress(web_client.RequestFailed):
                if (await web_client.request("GET", HOST, port, "/v1/members", timeout=1)).status == 200:
                    return
        raise Error(f"the agent of {member} did not start: {agent.exception() if agent.done() else 'timed out'}")

    async def crash(self, member: str) -> None:
        if agent := self.running.pop(member, None):
            await cancel(agent)

    def _reserve(self, port: int) -> int:
        holder = self._stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind((HOST, port))
        except OSError as error:
            raise Error(f"port {port} cannot be used: {error.strerror}") from None
        bound: int = holder.getsockname()[1]
        if sys.platform != "linux":  # only Linux lets the agent listen on a port that this socket keeps bound
            holder.close()
        return bound


async def cancel(task: "asyncio.Task[None]") -> None:
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
