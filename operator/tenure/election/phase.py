"""The phases of a tenure, the steps between them, and the snapshot that tells the rest of the agent about both.

    FOLLOWING --wins--> PROMOTING --> SERVING --handover--> DRAINING --> DEMOTING --release--> FOLLOWING

A tenure that loses its lease goes straight to FOLLOWING, from any phase, and its remaining steps are cancelled.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from tenure.election.records import Record


class Phase(StrEnum):
    """What a member may do in one election. It holds and renews the lease in every phase but FOLLOWING."""

    FOLLOWING = "following"
    PROMOTING = "promoting"  # the app is being prepared, and gets no work yet
    SERVING = "serving"
    DRAINING = "draining"  # work under way may finish, and no new work starts
    DEMOTING = "demoting"  # all work has stopped, and the lease is about to be released


class Step(Enum):
    """A point in a tenure at which the election waits for other parts of the agent. See `Election.add_step`."""

    PROMOTE = auto()  # before serving; if an action fails, the member hands over
    START = auto()  # once promoted, and still before serving: a command that runs only on the leader comes up
    DRAIN = auto()  # open connections and running jobs finish
    GRACE = auto()  # the app stops its own work
    SHUT = auto()  # the gate confirms that it passes nothing more; if it does not, the lease is left to lapse
    DEMOTE = auto()
    CATCH_UP = auto()  # the successor gets what it still lacks


# A planned handover: these steps in this order, each in its phase, and then the release.
HANDOVER = (
    (Step.DRAIN, Phase.DRAINING),
    (Step.GRACE, Phase.DRAINING),
    (Step.SHUT, Phase.DEMOTING),
    (Step.DEMOTE, Phase.DEMOTING),
    (Step.CATCH_UP, Phase.DEMOTING),
)

StepAction = Callable[[int], Awaitable[object]]  # is given the tenure's token


@dataclass(frozen=True, slots=True)
class ElectionSnapshot:
    """One member's view of one election. It is replaced whole and never changed, so any thread may read it.

    Nothing replaces it while the election's thread is stalled, so every question takes the time, `clock.now()`.
    """

    token: int | None = None  # of this member's own tenure
    deadline: float = 0.0
    phase: Phase = Phase.FOLLOWING
    record: Record | None = None  # the newest seen, however old

    def phase_at(self, now: float) -> Phase:
        return self.phase if now < self.deadline else Phase.FOLLOWING

    def held_token(self, now: float) -> int | None:
        """The token, while this member holds the lease. That alone allows no work."""
        return self.token if now < self.deadline else None

    def serving_token(self, now: float) -> int | None:
        """The token, while this member may start new work."""
        return self.token if now < self.deadline and self.phase is Phase.SERVING else None

    def acting_token(self, now: float) -> int | None:
        """The token, while this member may go on with work that it has started."""
        return self.token if now < self.deadline and self.phase in (Phase.SERVING, Phase.DRAINING) else None
