"""How long a connection may wait for a back, and when it tries again."""

import math
from dataclasses import dataclass

from tenure.agent.gate.core.interfaces import Surroundings
from tenure.common.backoff import backoff

LONGEST_HOLD = 600.0  # however long a holder takes to start or stop serving
QUEUE_MOVES_WITHIN = 1.0  # the queue for a leader is moving if one of its connections got through this lately
FIRST_RETRY, LONGEST_RETRY = 0.02, 0.25


@dataclass(slots=True)
class WaitForBack:
    """How long a connection has been without a back that works."""

    since: float
    retry_at: float = 0.0
    failures: int = 0
    accepted_at: float = 0.0  # when a back last accepted it

    def back_off(self, now: float) -> None:
        self.failures += 1
        self.retry_at = now + backoff(self.failures, FIRST_RETRY, LONGEST_RETRY)


class Patience:
    """A connection waits long enough for a drain, and then for a successor that dies and has to be waited out.

    That time starts again while a holder renews its lease and does not serve, since its app may need minutes to start
    or to stop. It is doubled while the queue for a leader moves.
    """

    def __init__(self, surroundings: Surroundings) -> None:
        self.holder_busy_at = -math.inf  # when a holder was last known to be starting or stopping
        self.forwarded_at = -math.inf  # when a leader last accepted a connection from this gate
        self._surroundings = surroundings

    def cutoff(self, now: float) -> float:
        """A connection that has waited since this time, or longer, is given up."""
        roster = self._surroundings.roster()
        limit = roster.drain_timeout_ms / 1000 + min(1.5 * roster.lease_ms / 1000, 20.0) + 1.0
        if now < self.holder_busy_at + limit:
            return now - max(LONGEST_HOLD, limit)
        return now - (2 * limit if now < self.forwarded_at + QUEUE_MOVES_WITHIN else limit)
