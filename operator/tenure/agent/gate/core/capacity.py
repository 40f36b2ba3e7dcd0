"""The limits that all gates of one agent share."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from tenure.agent.gate.core.interfaces import EARLY_BYTES

MAX_HELD_BYTES = 32 * 1024 * 1024  # of unfinished heads and pipelined requests, in all


@dataclass(slots=True)
class Capacity:
    max_connections: int
    max_links: int
    max_held_bytes: int = MAX_HELD_BYTES
    held_bytes: int = 0
    connections: int = 0
    links: int = 0  # towards leaders
    holders: dict[Hashable, int] = field(default_factory=dict)  # each connection's part of `held_bytes`

    def hold(self, connection: Hashable, size: int) -> bool:
        """Notes how much its parser holds. False if there is no room for that. A small request always has room."""
        growth = size - self.holders.pop(connection, 0)
        self.held_bytes += growth
        if size:
            self.holders[connection] = size
        return growth <= 0 or size <= EARLY_BYTES or self.held_bytes <= self.max_held_bytes
