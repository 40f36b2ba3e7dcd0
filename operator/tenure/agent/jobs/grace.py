"""How long a terminating pod can still wait for a run."""

import math

from tenure.common import clock
from tenure.election.candidacy import TERMINATING
from tenure.election.membership import Membership

APP_SHUTDOWN = 5.0  # left of the grace period after the handover, for the app to stop in


class GracePeriod:
    """`seconds` is the pod's own grace period, or 0 if its app does not wait for the handover.

    `command_grace` is what a `runOnLeader` command may take to stop.
    """

    def __init__(self, membership: Membership, seconds: float, command_grace: float = 0.0) -> None:
        self._shutdown = max(APP_SHUTDOWN, command_grace)
        self._membership = membership
        self._seconds = seconds
        self._began_at: float | None = None

    def observe(self) -> None:
        """Call it whenever the membership changes."""
        if self._began_at is None and self._membership.ineligible == TERMINATING:
            self._began_at = clock.now()

    @property
    def begun(self) -> bool:
        return self._began_at is not None

    def left(self) -> float:
        """The seconds until the handover must begin. Infinite while the pod is not terminating."""
        if self._began_at is None:
            return math.inf
        roster, seconds = self._membership.roster, self._seconds
        member = roster.member(self._membership.me.uid) if roster else None
        if seconds and member and member.grace_period_ms is not None:
            seconds = member.grace_period_ms / 1000  # a deletion may give more or less than the pod's spec
        drain = roster.drain_timeout_ms / 1000 if roster else 0.0
        return self._began_at + seconds - drain - self._shutdown - clock.now()
