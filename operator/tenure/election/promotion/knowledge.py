"""What one member knows of its group. Any of it may be stale, so each write names the versions that it rests on."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from tenure.common.names import DEFAULT_ELECTION
from tenure.election import candidacy
from tenure.election.promotion.records import MemberReport, PromotionState
from tenure.election.records import Holder, Hooks, Record, Roster, State

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Stored(Generic[T]):
    """A key as it was read or written. A missing key has neither a value nor a version."""

    value: T | None = None
    version: str | None = None


@dataclass(slots=True)
class Knowledge:
    """The caller keeps these fields up to date, and polls the core after each change."""

    me: Holder
    hooks: Hooks
    roster: Roster = field(default_factory=Roster)
    roster_version: str = ""
    record: Record | None = None  # the newest of the election "main"
    newest_token: int = 0  # of any record that has been seen; 0 until one has
    held_token: int | None = None
    past_promoting: bool = False  # the gate of `held_token` may have opened
    can_lead: bool = False
    pinned: bool = False  # a pause would bring a released lease back to this member
    leaving: bool = False  # the pod is terminating, or is no longer on the roster
    state: Stored[PromotionState] | None = None  # None until it has been read
    reports: dict[str, Stored[MemberReport]] = field(default_factory=dict)  # by name, of those that have been read

    def learn_state(self, stored: Stored[PromotionState], *, unless_newer_than: str | None) -> None:
        """Takes the result of a request that began at that version. The watch may have brought a later one since."""
        if self.state and self.state.version == unless_newer_than:
            self.state = stored

    def learn_own_report(self, stored: Stored[MemberReport], *, unless_newer_than: str | None) -> None:
        if self.reports[self.me.name].version == unless_newer_than:
            self.reports[self.me.name] = stored

    @property
    def ended_through(self) -> int:
        """Every tenure up to this token is over. A record with no holder stands for one that may still be running."""
        if self.record is None or self.record.holder is None:
            return 0
        return self.record.token if self.record.state is State.RELEASED else self.record.token - 1

    @property
    def order(self) -> list[str]:
        """The UIDs of the members that the roster lets lead, best first."""
        return [member.uid for member in candidacy.ranked(self.roster, DEFAULT_ELECTION)]

    @property
    def others(self) -> dict[str, MemberReport]:
        return {name: each.value for name, each in self.reports.items() if each.value and name != self.me.name}
