"""Runs the lanes' fair queues on the event loop."""

import asyncio
from collections.abc import Callable, Iterator
from math import inf
from typing import Protocol

from tenure.common import clock
from tenure.raft.core.fairness import FairQueue
from tenure.raft.server.refusals import OVERLOADED, Refusal
from tenure.raft.server.tenants import LANES, Lane, Tenant

SHORTEST_SLEEP = 0.002  # so that a group which is held to its rate is served in batches


class Work(Protocol):
    """A request, or the news that a watch is owed."""

    @property
    def tenant(self) -> Tenant: ...

    @property
    def lane(self) -> Lane: ...

    def start(self, now: float) -> float:
        """Does the work or sets it going, and returns its cost."""

    def refuse(self, refusal: Refusal | None) -> None:
        """The work will not be started. None says that this node no longer leads."""


class Scheduler:
    """Starts each piece of work when its tenant's turn comes. One turn of the loop serves one batch of each lane."""

    def __init__(self, guarded: Callable[[Callable[[], None]], None]) -> None:
        """`guarded` runs a callback, and stops the node if it raises."""
        self._guarded = guarded
        self._queues: dict[Lane, FairQueue[Work]] = {lane: FairQueue(lane.window, lane.batch) for lane in LANES}
        self._timer: asyncio.Handle | None = None
        self._timer_at = inf

    def submit(self, work: Work, cost: float, now: float, *, refusable: bool = True) -> bool:
        """`cost` is an estimate. False if the work was refused at once."""
        queue, flow = self._queues[work.lane], work.tenant.flows[work.lane]
        if queue.may_start(flow, cost, now):
            queue.charge(flow, work.start(now), now)
        elif refusable and not queue.has_room(flow, cost):
            work.refuse(self._refusal(work, now))
            return False
        else:
            if not flow.waiting:
                self._wake_at(now, now)
            queue.add(flow, work, cost, now, expires=refusable)
        return True

    def charge(self, work: Work, cost: float, now: float) -> None:
        """Adds a cost that was not known when the work started."""
        self._queues[work.lane].charge(work.tenant.flows[work.lane], cost, now)

    def occupy(self, work: Work, cost: int) -> None:
        """The work waits for the other nodes, and takes up its lane's window until `release`."""
        self._queues[work.lane].occupy(work.tenant.flows[work.lane], cost)

    def release(self, work: Work, cost: int) -> None:
        self.occupy(work, -cost)
        if self._queues[work.lane].flows:
            self._wake_at(-inf, 0.0)

    def clear(self) -> Iterator[Work]:
        for queue in self._queues.values():
            yield from queue.clear()

    def _refusal(self, work: Work, now: float) -> Refusal:
        tenant, flow = work.tenant, work.tenant.flows[work.lane]
        is_greedy = tenant.group and (flow.backlog > flow.max_backlog / 2 or flow.bucket.is_low(now))
        return tenant.too_fast(work.lane) if is_greedy else OVERLOADED

    def _serve(self) -> None:
        self._timer, self._timer_at, now = None, inf, clock.now()
        for lane, queue in self._queues.items():
            for work, in_time in queue.take(now):
                if in_time:
                    queue.charge(work.tenant.flows[lane], work.start(now), now)
                else:
                    work.refuse(self._refusal(work, now))
        self._wake_at(min(queue.next_take(now) for queue in self._queues.values()), now)

    def _wake_at(self, due: float, now: float) -> None:
        due = -inf if due <= now else max(due, now + SHORTEST_SLEEP)
        if due < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer_at = due
            self._timer = asyncio.get_running_loop().call_later(max(due - now, 0), self._guarded, self._serve)
