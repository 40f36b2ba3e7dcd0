"""Bounds the time that a node spends reading one group's connections.

A request costs time before the node knows whether to refuse it. So a connection that brings too much is not read for a
while. Its sender then waits for TCP, which costs the node nothing.
"""

import asyncio
from collections import deque

from tenure.raft.core.fairness import TokenBucket
from tenure.raft.protocol.link import RaftConnection

# Counted for each turn of the loop, not each second, so that turns stay short on a node that is short of CPU.
FRAMES_A_TURN = 32
RESUMED_A_TURN = 2
BYTES_PER_FRAME = 16 * 1024  # a larger frame counts as several
REFUSALS_A_SECOND, REFUSAL_BURST = 1000, 256
BYTES_PER_REFUSAL = 32 * 1024


class Intake:
    """The connections of one group that wait to be read again, in turn."""

    def __init__(self) -> None:
        self._frames = 0.0
        self._refusals = TokenBucket(REFUSALS_A_SECOND, REFUSAL_BURST)
        self._held: deque[RaftConnection] = deque()

    def count(self, link: RaftConnection, now: float, *, served: bool) -> None:
        """Accounts for a frame. Refusals slow only the connections that earn them, so the group's others go on."""
        self._frames += max(1, link.frame_bytes / BYTES_PER_FRAME)
        if not served:
            self._refusals.charge(max(1, link.frame_bytes / BYTES_PER_REFUSAL), now)
            if (wait := self._refusals.wait(now)) > 0:
                link.hold()
                asyncio.get_running_loop().call_later(wait, self._enqueue, link)
                return
        if self._frames >= FRAMES_A_TURN:
            link.hold()
            self._enqueue(link)

    def _enqueue(self, link: RaftConnection) -> None:
        if not self._held:
            asyncio.get_running_loop().call_soon(self._next_turn)
        self._held.append(link)

    def _next_turn(self) -> None:
        self._frames = 0
        links = [self._held.popleft() for _ in range(min(RESUMED_A_TURN, len(self._held)))]
        if self._held:
            asyncio.get_running_loop().call_soon(self._next_turn)
        for link in links:
            link.release()
