"""What a member knows of its own app, from the hooks that it has run and the restarts that it has heard of."""

import math
from dataclasses import dataclass
from enum import StrEnum

from tenure.common.backoff import backoff
from tenure.election.promotion.records import EMPTY, HookError, Position
from tenure.election.records import Holder

FIRST_RETRY = 0.05
ERROR_LINGERS = 60.0  # how long status still shows the error of a hook that is no longer being tried


class HookName(StrEnum):
    """In the order in which their errors matter."""

    PROMOTE = "promote"
    FOLLOW = "follow"
    DEMOTE = "demote"
    POSITION = "position"


# The first and the longest wait after a failure. While `promote` waits, the member cannot lead.
RETRIES = {
    HookName.PROMOTE: (1.0, 30.0),
    HookName.FOLLOW: (FIRST_RETRY, 5.0),
    HookName.DEMOTE: (FIRST_RETRY, 5.0),
    HookName.POSITION: (FIRST_RETRY, 1.0),
}


@dataclass(frozen=True, slots=True, eq=False)
class HookCall:
    """One run of a hook."""

    name: HookName
    token: int
    leader: Holder | None = None
    # For `position`: what was true before it began, and so of the answer.
    ended_through: int = 0
    intact_since: int = 0
    question: object = None  # see `Holding.question`


@dataclass(frozen=True, slots=True)
class Reading:
    """An answer of the `position` hook."""

    position: Position
    call: HookCall


@dataclass(slots=True)
class Failures:
    """One hook's failures in a row."""

    since: float
    count: int = 0
    message: str = ""
    retry_at: float = -math.inf


class App:
    """An agent that has just started knows nothing, so it takes its app for a primary and a follower alike."""

    def __init__(self) -> None:
        self.running = True
        self.exited = False  # it was seen to stop, and has not started since
        self.may_be_primary = self.may_follow = True
        self.demote_tried = False  # since it may have become a primary
        self.followed = 0  # the token for which `follow` has succeeded
        self.intact_since = 0
        self.reading: Reading | None = None  # the last, however old
        self.current = False  # no restart and no other hook has come since `reading`
        self.read_at = -math.inf
        self.echoed_token = 0  # the first token that `position` gave as its epoch before `promote` had run
        self.failures: dict[HookName, Failures] = {}
        self._leader_token = 0

    @property
    def stopped(self) -> bool:
        """Whether it can acknowledge nothing until a hook tells it to."""
        return self.exited or not (self.may_follow or self.may_be_primary)

    def retry_at(self, name: HookName) -> float:
        return self.failures[name].retry_at if name in self.failures else -math.inf

    def error(self, now: float) -> HookError | None:
        """Of the hooks that are being retried, the one that matters most. Else one that failed a short while ago."""
        shown = [name for name in HookName if now < self.retry_at(name) + ERROR_LINGERS or self._is_needed(name)]
        name = min(shown, key=lambda name: not self._is_needed(name), default=None)
        return HookError(hook=name.value, message=self.failures[name].message) if name else None

    def doubt(self) -> None:
        """The app may have restarted. It then follows nobody, and may have lost data."""
        self.followed = self.intact_since = 0
        self.retry_now()

    def forget(self) -> None:
        """The app has restarted."""
        self.doubt()
        self.current = False

    def retry_now(self) -> None:
        """The app has come up, so the hooks that failed without it need not wait."""
        for name in (HookName.FOLLOW, HookName.DEMOTE, HookName.POSITION):
            if name in self.failures:
                self.failures[name].retry_at -= RETRIES[name][1]

    def learn_leader(self, token: int) -> None:
        """A `follow` that failed for an earlier leader neither delays the next, nor stays in status."""
        if token != self._leader_token:
            self._leader_token = token
            self.failures.pop(HookName.FOLLOW, None)

    def has_lost_data(self, position: Position) -> bool:
        """Whether a new answer shows a restart that nobody reported."""
        return self.current and self.reading is not None and position[:2] < self.reading.position[:2]

    def began(self, call: HookCall) -> None:
        if call.name is HookName.POSITION:
            return
        self.current, self.followed = False, 0
        if call.name is HookName.PROMOTE:
            self.may_be_primary, self.demote_tried = True, False
        elif call.name is HookName.FOLLOW:
            self.may_follow, self.intact_since = True, 0

    def succeeded(self, now: float, call: HookCall, position: Position = EMPTY) -> None:
        had_failed = call.name in self.failures
        if had_failed and call.name is not HookName.PROMOTE:  # which has succeeded only once its epoch is checked
            del self.failures[call.name]
        match call.name:
            case HookName.POSITION:
                self.reading, self.current, self.read_at = Reading(position, call), True, now
                if had_failed:
                    self.retry_now()
            case HookName.PROMOTE:
                self.intact_since = self.intact_since or call.token
            case HookName.FOLLOW:
                self.followed, self.may_be_primary = call.token, False
            case HookName.DEMOTE:
                self.may_be_primary, self.may_follow, self.demote_tried = False, False, True

    def failed(self, now: float, name: HookName, message: str) -> None:
        failures = self.failures.setdefault(name, Failures(since=now))
        failures.count, failures.message = failures.count + 1, message
        failures.retry_at = now + backoff(failures.count, *RETRIES[name])
        self.demote_tried |= name is HookName.DEMOTE

    def _is_needed(self, name: HookName) -> bool:
        needed = {HookName.PROMOTE: False, HookName.DEMOTE: self.may_be_primary}.get(name, True)
        return needed and name in self.failures
