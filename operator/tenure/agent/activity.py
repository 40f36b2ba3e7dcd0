"""What the gate has seen of the app. The health check reads it, so that real traffic can stand in for probes."""

import asyncio
import math
from collections.abc import Callable


class AppActivity:
    """Written by the traffic thread and read by the main thread. Each update is one store, so it needs no lock."""

    def __init__(self) -> None:
        self.sent_at: dict[int, float] = {}  # by the app's port
        # Whether a port is rightly closed, since its server runs only on the leader. For the main thread alone.
        self.is_dormant: Callable[[int], bool] = lambda _port: False
        self._subscribers: list[tuple[asyncio.AbstractEventLoop, Callable[[int], object]]] = []
        self._refusals_on_their_way: set[int] = set()

    def last_sent_at(self, port: int) -> float:
        """When the app last sent bytes through the gate from this port, by `clock.now`. Minus infinity if never."""
        return self.sent_at.get(port, -math.inf)

    def subscribe_refused(self, callback: Callable[[int], object]) -> None:
        """Calls back on the caller's event loop, with the port, when the gate cannot reach the app."""
        self._subscribers.append((asyncio.get_running_loop(), callback))

    def report_refused(self, port: int) -> None:
        """A burst of refusals makes one call, so that traffic cannot flood the loop that renews the lease."""
        if port not in self._refusals_on_their_way:
            self._refusals_on_their_way.add(port)
            for loop, callback in self._subscribers:
                loop.call_soon_threadsafe(self._deliver, callback, port)

    def _deliver(self, callback: Callable[[int], object], port: int) -> None:
        self._refusals_on_their_way.discard(port)
        callback(port)
