"""Takes one tenure through its steps: the promotion at its start, and the handover at its end."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from tenure.common import clock
from tenure.common.waiting import wait_for_event
from tenure.election.core import Lease
from tenure.election.phase import HANDOVER, Phase, Step, StepAction

log = logging.getLogger(__name__)

SHUT_TIMEOUT = 1.0  # how long the lease is still renewed for a gate that has not confirmed that it is shut


@dataclass(slots=True)
class Handover:
    """Why a tenure is ending, and who should have the next."""

    cause: str
    wanted: str  # the UID that was asked for, if any
    planned: bool  # the member could have gone on serving
    successor: str = ""  # a UID that the release names whatever the ranks say


class StepActions:
    """The actions that other parts of the agent have attached to the steps of one election."""

    def __init__(self, election: str) -> None:
        self.election = election
        self._actions: dict[Step, list[StepAction]] = {step: [] for step in Step}
        self.long_work: set[StepAction] = set()  # see `Election.delay_handover`

    def add(self, step: Step, action: StepAction) -> Callable[[], None]:
        self._actions[step].append(action)
        return lambda: self._actions[step].remove(action)

    def has(self, step: Step) -> bool:
        return bool(self._actions[step])

    async def run(self, step: Step, token: int) -> bool:
        """Runs the step's actions side by side, each to its end, and says whether all succeeded."""
        results = await asyncio.gather(*(action(token) for action in self._actions[step]), return_exceptions=True)
        failures = [result for result in results if isinstance(result, BaseException)]
        for failure in failures:
            log.error("%s: the step %s failed", self.election, step.name.lower(), exc_info=failure)
        return not failures


class TenureSteps:
    """Lives as long as one token is held, and moves `lease` from phase to phase.

    `changed` has the election publish a move. `find_successor` is called with the wanted UID as a handover begins,
    and returns a function that gives the UID to name once the steps are done.
    """

    def __init__(
        self,
        token: int,
        lease: Lease,
        actions: StepActions,
        changed: Callable[[], None],
        find_successor: Callable[[str], Callable[[], Awaitable[str]]],
    ) -> None:
        self.token = token
        self.over = asyncio.Event()
        self.handed_back = asyncio.Event()  # the election sets it when the app gives a promise back
        self.handover: Handover | None = None  # once it has begun
        self._lease = lease
        self._actions = actions
        self._changed = changed
        self._find_successor = find_successor
        self._task: asyncio.Task[None] | None = None  # the promotion, and later the handover
        self._waiting = False  # a planned handover waits for long work
        self._wanted = ""  # the UID of the successor that was last asked for

    def promote(self) -> None:
        if self._actions.has(Step.PROMOTE) or self._actions.has(Step.START):
            self._task = asyncio.create_task(self._promote())
        else:
            self._lease.enter(self.token, Phase.SERVING)

    def hand_over(self, cause: str, to_uid: str = "", *, planned: bool = False) -> None:
        """Begins the handover, unless it has begun. If it is `planned`, the member serves until its long work ends."""
        phase = self._lease.phase(clock.now())
        if phase not in (Phase.PROMOTING, Phase.SERVING):
            return
        self._wanted = to_uid or self._wanted
        if planned and phase is Phase.SERVING and (self._waiting or self._actions.long_work):
            if not self._waiting:
                log.info("%s: will hand over once the work under way has ended: %s", self._actions.election, cause)
                self._task = asyncio.create_task(self._finish_long_work(cause))
            self._waiting = True
            return
        self._begin_handover(Handover(cause, self._wanted, planned), phase)

    def _begin_handover(self, handover: Handover, phase: Phase) -> None:
        log.info("%s: handing over because %s", self._actions.election, handover.cause)
        self._cancel()
        self.handover = handover
        # A member that never served has nothing to drain, and must not be seen in a phase that allows work.
        steps = [each for each in HANDOVER if phase is Phase.SERVING or each[1] is Phase.DEMOTING]
        self._lease.enter(self.token, steps[0][1])
        self._lease.intend_release(handover.cause)
        self._task = asyncio.create_task(self._hand_over(steps, handover, self._find_successor(handover.wanted)))

    def end(self) -> None:
        self._cancel()
        self.over.set()

    def _cancel(self) -> None:
        if self._task:
            self._task.cancel()

    async def _promote(self) -> None:
        if await self._actions.run(Step.PROMOTE, self.token) and await self._actions.run(Step.START, self.token):
            self._lease.enter(self.token, Phase.SERVING)
        else:
            self.hand_over("its promotion failed")
        self._changed()

    async def _finish_long_work(self, cause: str) -> None:
        while work := list(self._actions.long_work):
            self._actions.long_work.clear()
            await asyncio.gather(*(action(self.token) for action in work), return_exceptions=True)
        if self._lease.phase(clock.now()) is Phase.SERVING:
            self._begin_handover(Handover(cause, self._wanted, planned=True), Phase.SERVING)
        self._changed()

    async def _hand_over(
        self, steps: list[tuple[Step, Phase]], handover: Handover, successor: Callable[[], Awaitable[str]]
    ) -> None:
        for step, phase in steps:
            self._lease.enter(self.token, phase)
            self._changed()
            if self.over.is_set():
                return
            if not await self._take(step):
                log.error("%s: the gate has not confirmed that it is shut, so the lease lapses", self._actions.election)
                self._lease.let_lapse(self.token)
                return
        self._lease.intend_release(handover.cause, handover.successor or await successor())
        self._lease.stop(self.token)
        self._changed()

    async def _take(self, step: Step) -> bool:
        """Whether the handover may go on. Only a gate that may still be open can stop it."""
        if step is Step.SHUT:
            try:
                async with asyncio.timeout(SHUT_TIMEOUT):
                    return await self._actions.run(step, self.token)
            except TimeoutError:
                return False
        await self._actions.run(step, self.token)
        while step is Step.GRACE and (left := self._lease.promised_until() - clock.now()) > 0:
            self.handed_back.clear()
            await wait_for_event(self.handed_back, max(left, 0.001))
        return True
