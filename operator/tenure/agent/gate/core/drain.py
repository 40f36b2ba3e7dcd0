"""The drain of a planned handover: the app's connections finish what they have begun, and leave it."""

from collections.abc import Callable

from tenure.agent.gate.core.connection import Connection

QUICK_TICK, SLOW_TICK = 0.002, 0.02
FEW_CONNECTIONS = 100


class Drain:
    """`local` is the gate's own set of the connections that have the app as their back. It shrinks as they end."""

    def __init__(
        self, local: dict[Connection, None], until: float, cut: Callable[[Connection], None], done: Callable[[], object]
    ) -> None:
        self.done = done
        self._local = local
        self._until = until
        self._cut = cut

    @property
    def tick(self) -> float:
        """How soon to look again. Every new connection waits for the drain, so that is soon if looking is cheap."""
        return QUICK_TICK if len(self._local) <= FEW_CONNECTIONS else SLOW_TICK

    def begin(self, now: float) -> None:
        for connection in list(self._local):
            connection.begin_drain(now)

    def proceed(self, now: float) -> None:
        for connection in list(self._local):
            connection.follow_parser(now)
            if connection.can_leave_app:
                connection.leave_app(cleanly=True)
            elif connection.is_idle(now):
                # Its client may take its time over the last bytes: they were read under the lease.
                del self._local[connection]
                connection.close_idle()
            elif now >= self._until:
                self._cut(connection)
        if all(connection.endless for connection in self._local):
            for connection in list(self._local):
                self._cut(connection)
