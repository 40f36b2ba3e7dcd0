"""Decides whose request is served next. Pure: the caller gives the time, and says what each request has cost.

A `Flow` is one client's requests of one kind, and a `FairQueue` serves all the flows of that kind. A request starts at
once unless its flow is ahead of its rate, or too many writes are on their way to disk. Flows that have to wait take
turns by deficit round robin, so each gets an equal share of the cost, however much it asks for.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf
from typing import Generic, TypeVar

T = TypeVar("T")

LONGEST_WAIT = 1.25  # a request that has not started by then is given up
QUANTUM = 16  # the cost that a flow may run up in one turn
SMALL_COST = 4
MAX_BACKLOG = 8192  # of all flows together. Beyond it, a flow may add to its own only while that is under SMALL_BACKLOG
SMALL_BACKLOG = 256


@dataclass(slots=True)
class TokenBucket:
    """Allows `rate` a second, and `burst` at once. A cost is charged after the work, so the bucket can be in debt."""

    rate: float = inf
    burst: float = 0.0
    _empty_at: float = -inf

    def charge(self, cost: float, now: float) -> None:
        self._empty_at = max(self._empty_at, now - self.burst / self.rate) + cost / self.rate

    def wait(self, now: float) -> float:
        """The time until the debt is paid. Zero or less if there is none."""
        return self._empty_at - now

    def is_low(self, now: float) -> bool:
        return self.wait(now) > -self.burst / self.rate / 2


@dataclass(slots=True, eq=False)
class Flow(Generic[T]):
    """One client's place in a `FairQueue`."""

    bucket: TokenBucket
    max_backlog: float
    waiting: deque[tuple[T, float, float]] = field(default_factory=deque)  # each with its cost and its deadline
    backlog: float = 0.0  # the cost of those
    in_flight: float = 0.0
    credit: float = 0.0


class FairQueue(Generic[T]):
    """`window` bounds the cost that is in flight, and `batch` the cost that one `take` gives out."""

    def __init__(self, window: float, batch: float) -> None:
        self._window, self._batch = window, batch
        self._in_flight = self._backlog = self._charged = 0.0
        self.flows: deque[Flow[T]] = deque()  # those that wait, in the order of their turns

    def may_start(self, flow: Flow[T], cost: float, now: float) -> bool:
        """Whether a request that has just come can skip the queue."""
        return not flow.waiting and flow.bucket.wait(now) <= 0 and self._fits(flow, cost)

    def has_room(self, flow: Flow[T], cost: float) -> bool:
        limit = flow.max_backlog if self._backlog < MAX_BACKLOG else SMALL_BACKLOG
        return not flow.waiting or flow.backlog + cost <= limit

    def add(self, flow: Flow[T], item: T, cost: float, now: float, *, expires: bool = True) -> None:
        if not flow.waiting:
            flow.credit = 0.0
            self.flows.append(flow)
        flow.waiting.append((item, cost, now + LONGEST_WAIT if expires else inf))
        flow.backlog += cost
        self._backlog += cost

    def charge(self, flow: Flow[T], cost: float, now: float) -> None:
        flow.bucket.charge(cost, now)
        flow.credit -= cost
        self._charged += cost

    def occupy(self, flow: Flow[T], cost: float) -> None:
        """Counts a request that waits for the other nodes against the window. A negative cost undoes that."""
        flow.in_flight += cost
        self._in_flight += cost

    def take(self, now: float) -> Iterator[tuple[T, bool]]:
        """The next batch, each item with whether it is still in time. Charge for one before taking the next."""
        self._charged, passed = 0.0, 0
        while passed < len(self.flows) and self._charged < self._batch:
            flow = self.flows[0]
            while flow.waiting and flow.waiting[0][2] <= now:
                yield self._pop(flow), False
            if self._is_ready(flow, now):
                passed, flow.credit = 0, min(flow.credit, 0) + QUANTUM
                while flow.credit > 0 and self._is_ready(flow, now):
                    yield self._pop(flow), True
            elif flow.waiting:
                passed += 1
            self.flows.popleft()
            if flow.waiting:
                self.flows.append(flow)

    def next_take(self, now: float) -> float:
        """When `take` next has something to give, unless the window opens sooner."""
        due = inf
        for flow in self.flows:
            _, cost, deadline = flow.waiting[0]
            due = min(due, deadline, now + flow.bucket.wait(now) if self._fits(flow, cost) else inf)
        return due

    def clear(self) -> Iterator[T]:
        """Takes everything that waits."""
        while self.flows:
            flow = self.flows.popleft()
            while flow.waiting:
                yield self._pop(flow)

    def _fits(self, flow: Flow[T], cost: float) -> bool:
        # One small request for each flow never waits for the window, so a modest client does not notice a greedy one.
        return self._in_flight < self._window or (not flow.in_flight and cost <= SMALL_COST)

    def _is_ready(self, flow: Flow[T], now: float) -> bool:
        return bool(flow.waiting) and flow.bucket.wait(now) <= 0 and self._fits(flow, flow.waiting[0][1])

    def _pop(self, flow: Flow[T]) -> T:
        item, cost, _ = flow.waiting.popleft()
        flow.backlog -= cost
        self._backlog -= cost
        return item
