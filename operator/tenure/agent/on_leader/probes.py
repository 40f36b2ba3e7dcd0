"""Runs a container's probes and lifecycle hooks as the kubelet would."""

import asyncio
from collections.abc import AsyncGenerator

from tenure.agent.commands import ContainerRunner
from tenure.agent.health import requests
from tenure.agent.health.listening import is_closed
from tenure.common import clock
from tenure.election.leader_command import Handler, Probe

UNREADY_PERIOD = 1.0  # the longest wait between readiness probes until one has passed


class Prober:
    """For one run of the command, which began when this was made."""

    def __init__(self, runner: ContainerRunner, address: str, variables: dict[str, str]) -> None:
        self._runner, self._address, self._variables = runner, address, variables
        self._started_at = clock.now()

    async def act(self, name: str, handler: Handler, timeout: float) -> str:
        """What went wrong, or an empty string."""
        if handler.command:
            result = await self._runner.run(handler.command, self._variables, timeout=timeout, lane=name)
            last_line = result.tail.strip().rpartition("\n")[2][-200:]
            return f"{result.error}: {last_line}" if result.error and last_line else result.error
        try:
            async with asyncio.timeout(timeout):
                if (request := handler.request) is None:
                    await asyncio.sleep(handler.sleep_ms / 1000)
                    return ""
                host, port = request.host or self._address, int(request.port)
                if requests.sends_request(request):
                    failure = await requests.ask(request, host, port, b"")
                    return failure.reason if failure else ""
                if request.host:  # outside the pod, perhaps, where the kernel's list of sockets does not reach
                    (await asyncio.open_connection(host, port))[1].close()
                    return ""
                return f"port {port} is closed" if await is_closed(host, port) else ""
        except TimeoutError:
            return f"timed out after {timeout:g}s"
        except OSError as error:
            return str(error)

    async def verdicts(self, name: str, probe: Probe, *, eager: bool = False) -> AsyncGenerator[str, None]:
        """Yields an empty string while enough probes in a row have passed, and the cause while enough have failed.

        `eager` probes more often until the first pass.
        """
        await asyncio.sleep(self._started_at + probe.initial_delay_ms / 1000 - clock.now())
        # The kubelet's first probe may come a whole period later than this one, so a failure of this one is free.
        passes, failures = 0, -1
        while True:
            began = clock.now()
            cause = await self.act(name, probe.handler, probe.timeout_ms / 1000)
            passes, failures = (0, failures + 1) if cause else (passes + 1, 0)
            eager = eager and not passes
            if passes >= probe.success_threshold or failures >= probe.failure_threshold:
                yield cause
            period = probe.period_ms / 1000
            await asyncio.sleep(began + (min(period, UNREADY_PERIOD) if eager else period) - clock.now())
