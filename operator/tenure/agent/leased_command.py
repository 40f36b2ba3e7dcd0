"""A command that must be dead before its tenure ends."""

import asyncio
import math

from tenure.agent.commands import REPORT_WAIT, ContainerRunner
from tenure.common import clock
from tenure.common.runner_protocol import stop_times
from tenure.common.waiting import wait_for_event
from tenure.election.driver import Election

LOOKS_PER_LEASE = 20  # how often the lease's deadline is looked at, within the time that a renewal grants


class LeasedCommand:
    """Starts the command, and passes each renewal of the lease on to the runner, which kills it when they stop.

    The lease is not released until the runner has reported the command dead, or its last deadline has passed.
    `kind` and `fields` are as for `ContainerRunner.start`. The runner also kills it at `limit`.
    """

    def __init__(
        self,
        runner: ContainerRunner,
        election: Election,
        token: int,
        kind: str,
        limit: float = math.inf,
        **fields: object,
    ) -> None:
        self._election, self._token, self._limit = election, token, limit
        self._give_up_at = limit + REPORT_WAIT  # on a runner that does not report
        self._deadline = election.reserve(token, self) or clock.now()
        self._granted = self._deadline - clock.now()
        stop_at, kill_at = self._stop_times()
        self.command = runner.start(kind, stop_at, kill_at, **fields)
        self._renewals = asyncio.create_task(self._pass_renewals())

    def stop(self, grace: float, signal: str = "SIGTERM") -> None:
        """A lease that is still held is renewed through the grace. One that is lost leaves only what remains of it."""
        self._give_up_at = min(self._give_up_at, clock.now() + grace + REPORT_WAIT)
        self.command.stop(grace, signal)

    async def over(self) -> None:
        """Returns once it has ended, or its last deadline has passed."""
        await asyncio.shield(self._renewals)

    def _stop_times(self) -> tuple[float, float]:
        stop_at, kill_at = stop_times(self._deadline, self._granted)
        return min(stop_at, self._limit), min(kill_at, self._limit)

    async def _pass_renewals(self) -> None:
        while not await wait_for_event(self.command.ended, max(self._granted / LOOKS_PER_LEASE, 0.01)):
            deadline = self._election.reserve(self._token, self) if clock.now() < self._give_up_at else None
            if deadline is not None and deadline != self._deadline:
                self._deadline, self._granted = deadline, deadline - clock.now()
                self.command.extend(*self._stop_times())
            elif clock.now() >= self._deadline:
                return
        # A runner that went away has reported nothing, and its container may take a moment to die.
        if self.command.reported:
            self._election.hand_back(self)
