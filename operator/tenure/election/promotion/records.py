"""What a group with hooks keeps in its store, beside the election "main". `docs/promotion.md` has the rules."""

from enum import StrEnum
from typing import NamedTuple

from tenure.election.records import Holder, Part, Value


class Position(NamedTuple):
    """How much of the data a member has. Of two positions, the larger holds every acknowledged write of the other."""

    epoch: int  # the token of the last promotion in the data, or 0 for data from before the hooks
    offset: int
    or_more: bool = False  # the member has lost nothing, but cannot say how much more than this it has

    def __str__(self) -> str:
        return "empty" if self == EMPTY else f"{self.epoch} {self.offset}{'+' if self.or_more else ''}"


EMPTY = Position(-1, 0)  # the member may have lost what it acknowledged


class Activity(StrEnum):
    """What a member is doing with its app."""

    WAITING = "waiting"  # it follows nobody
    JOINING = "joining"  # `follow` runs or is retried, or the leader's data has yet to arrive
    FOLLOWING = "following"
    PROMOTING = "promoting"  # it holds the lease, and asks for positions or runs `promote`
    SERVING = "serving"
    DEMOTING = "demoting"
    STOPPED = "stopped"  # it is leaving the group, and its app can acknowledge nothing more


class HookError(Part, frozen=True, kw_only=True):
    hook: str
    message: str  # the cause, and the last lines of the hook's output


class MemberReport(Value, frozen=True, kw_only=True):
    """What an agent says about its app's data. Like a presence, it stays in the store if the agent dies."""

    uid: str
    activity: Activity = Activity.WAITING
    can_lead: bool = False
    position: Position | None = None  # None while the hook gives no answer
    ended_through: int = 0  # every tenure up to this token had ended before `position` was read
    intact_since: int = 0  # the app was promoted under this token, and has neither restarted nor followed since
    leader: str = ""  # the name of the member that it joins or follows
    leader_token: int = 0
    error: HookError | None = None  # stays until that hook succeeds, or is no longer needed

    def follows(self, token: int) -> bool:
        """Whether the member replicates from the leader of `token`, and has all that was written before that tenure."""
        return self.activity is Activity.FOLLOWING and self.leader_token == token


class Blocked(Part, frozen=True, kw_only=True):
    """Why the holder of the lease may not promote its app, and has nobody to release to."""

    reason: str  # a sentence for people
    missing: tuple[str, ...] = ()  # the members whose answers could end the wait
    best: str = ""  # the most advanced member that can lead, which would lose the least
    loses_nothing: bool = False  # `best` has every acknowledged write, and only a pause keeps it from leading


class PromotionState(Value, frozen=True, kw_only=True):
    """Written by the holder of the lease, on condition of its tenure. The operator only sets `accepted_loss`."""

    token: int  # of the holder that wrote this
    served_token: int = 0  # of the last tenure that served; `token` itself once its holder has been promoted
    served_by: Holder | None = None
    # The names of the members that may hold acknowledged writes, and how many of them hold each such write.
    # Both are empty in a group without `copies`.
    keepers: tuple[str, ...] = ()
    copies: int = 0
    target: Position | None = None  # the leader waits to hear which followers have come this far
    accepted_loss: str = ""  # the UID of a member that a person allows to lead whatever it lacks
    # The rest is for people.
    blocked: Blocked | None = None
    warning: str = ""  # how the promotion of `served_token` may have lost writes
    called_off: str = ""  # why the last transfer was called off
    called_off_count: int = 0  # rises with each one

    def serves(self, token: int) -> bool:
        """Whether the holder of `token` has been promoted. Only the election's record says whether it still leads."""
        return self.served_token == token
