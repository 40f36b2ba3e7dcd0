"""The gate's part in a tenure. This runs on the main thread, and only sends calls to the gate on the other one."""

import asyncio
from collections.abc import Callable

from tenure.agent.gate.core.capacity import Capacity
from tenure.agent.gate.core.gate import Gate
from tenure.agent.gate.core.guard import LeaseGuard
from tenure.agent.gate.core.interfaces import Surroundings
from tenure.common.waiting import wait_for_event
from tenure.election.driver import Election
from tenure.election.phase import Step

DRAIN_MARGIN = 2.0  # beyond `drainTimeout`, for a gate that is busy. One that has stalled will fail to shut.
EXPIRED = "its gate saw the lease run out"


class GateSteps:
    """Makes an election's gate, and has it follow the phases: it drains and shuts before each release.

    `call_on_gate` has the gate's thread run a function soon. Such calls run in the order in which they were made.
    """

    def __init__(
        self,
        election: Election,
        surroundings: Surroundings,
        capacity: Capacity,
        call_on_gate: Callable[[Callable[[], object]], object],
    ) -> None:
        self._election = election
        self._surroundings = surroundings
        self._call_on_gate = call_on_gate
        self._loop = asyncio.get_running_loop()
        self._stepping_down: asyncio.Task[None] | None = None  # the loop itself keeps only a weak reference
        guard = LeaseGuard(election, lambda token: self._loop.call_soon_threadsafe(self._end_tenure, token))
        self.gate = Gate(election.name, election, guard, surroundings, capacity)
        self._undo = [
            election.subscribe(lambda: call_on_gate(self.gate.refresh)),
            election.add_step(Step.DRAIN, self._drain),
            election.add_step(Step.SHUT, self._shut),
        ]

    def close(self) -> None:
        for undo in self._undo:
            undo()

    async def _drain(self, token: int) -> None:
        drained = asyncio.Event()
        self._call_on_gate(lambda: self.gate.drain(lambda: self._loop.call_soon_threadsafe(drained.set)))
        await wait_for_event(drained, self._surroundings.roster().drain_timeout_ms / 1000 + DRAIN_MARGIN)

    async def _shut(self, token: int) -> None:
        """The election limits this wait. If the gate does not confirm, the lease lapses and is not released."""
        confirmed = asyncio.Event()

        def shut() -> None:
            self.gate.shut(token)
            self._loop.call_soon_threadsafe(confirmed.set)

        self._call_on_gate(shut)
        await confirmed.wait()

    def _end_tenure(self, token: int) -> None:
        """The gate never opens again for this token, so a tenure that was renewed at the last moment is of no use."""
        if self._election.held_token() == token:
            self._stepping_down = self._loop.create_task(self._election.step_down(EXPIRED))
