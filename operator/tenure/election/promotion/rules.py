"""Whether a position is far enough to lead from. Pure functions of the stored state and the members' answers.

Each acknowledged write is on `copies` of the keepers. So if fewer than `copies` keepers are unaccounted for, one that
has the write is at or below the holder's position, and the holder has the write too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tenure.election.promotion.records import EMPTY, Blocked, MemberReport, Position, PromotionState

MOST_NAMED = 5  # members in one sentence


def is_answer(report: MemberReport, state: PromotionState) -> bool:
    """Whether the position was read after the last write could be acknowledged."""
    return report.position is not None and report.ended_through >= (state.served_token or state.token - 1)


@dataclass(frozen=True)
class Count:
    """The answers that the holder of `state.token` has, its own included. `copies` is 0 in a group without it."""

    state: PromotionState
    copies: int
    answers: Mapping[str, MemberReport]  # by name
    asked: Sequence[str]  # the keepers; without `copies`, the members that are still waited for

    @cached_property
    def positions(self) -> dict[str, Position]:
        return {name: report.position for name, report in self.answers.items() if report.position is not None}

    @property
    def missing(self) -> list[str]:
        return [name for name in self.asked if name not in self.answers]

    @property
    def empty(self) -> list[str]:
        return [name for name in self.asked if self.positions.get(name) == EMPTY]

    def allows(self, name: str) -> bool:
        """Whether that member, which has answered, may be promoted."""
        return self.proves(name) or self._is_best_left(self.positions[name])

    def proves(self, name: str) -> bool:
        """Whether that member is known to have every acknowledged write."""
        position = self.positions[name]
        return position != EMPTY and (self._has_quorum(name) or self._covers_last_leader(position))

    def successor(self, order: Sequence[str]) -> str:
        """The UID of the highest member that can lead and would be allowed to. `order` has UIDs, best first."""
        return next((self.answers[name].uid for name in self._able(order) if self.allows(name)), "")

    def blocked(self, order: Sequence[str]) -> Blocked:
        """Says why no member that can lead is allowed to."""
        best = next(iter(self._able(order)), "")
        ahead = [name for name, position in self.positions.items() if position > self.positions.get(best, EMPTY)]
        causes = [
            f"{_listed(names)} {has if len(names) == 1 else have} {what}"
            for names, has, have, what in (
                (self.missing, "has", "have", "given no position"),
                (ahead, "is", "are", "further ahead and cannot lead"),
                (self.empty, "is", "are", "empty"),
                (self._unsure(best), "has", "have", "no exact position"),
            )
            if names
        ]
        reason = f"no member that can lead is known to have every acknowledged write: {'; '.join(causes)}"
        return Blocked(reason=reason, missing=tuple(self.missing), best=best)

    def warning(self, name: str, wanted_copies: int) -> str:
        """How a promotion that `allows` lets pass may lose writes. Empty if it loses none, as at a first start."""
        position = self.positions[name]
        if self.proves(name) or not (self.state.served_token or position.epoch > 0):
            return ""
        if position == EMPTY:
            return "every member was empty, so the group has started afresh"
        if self.copies and len(doubtful := self.empty + self._unsure(name)) >= wanted_copies:
            return f"{_listed(doubtful)} had no data or no exact position, so acknowledged writes may be missing"
        return ""

    def _unsure(self, but: str) -> list[str]:
        return [name for name in self.asked if name != but and self.positions.get(name, EMPTY).or_more]

    def _has_quorum(self, name: str) -> bool:
        ahead = [other for other in self.asked if self.positions.get(other, EMPTY) > self.positions[name]]
        return len({*self.missing, *self.empty, *self._unsure(name), *ahead}) < self.copies

    def _covers_last_leader(self, position: Position) -> bool:
        last = self.state.served_by
        report = self.answers.get(last.name) if last else None
        if not (last and report and report.uid == last.uid and self._is_intact(report)):
            return False
        # A later epoch may have served if the store was rolled back, so it must be covered too.
        own = report.position or EMPTY
        later = [each for each in self.positions.values() if each.epoch > own.epoch]
        return own != EMPTY and not own.or_more and position >= max([own, *later])

    def _is_intact(self, report: MemberReport) -> bool:
        return 0 < report.intact_since <= self.state.served_token

    def _is_best_left(self, position: Position) -> bool:
        """Waiting longer would show no better member."""
        # With nothing promised, a member that cannot lead keeps out only the empty ones.
        counts = self.copies or position == EMPTY
        rivals = [each for name, each in self.positions.items() if counts or self.can_lead(self.answers[name])]
        return not self.missing and all(position >= each for each in rivals)

    def can_lead(self, report: MemberReport) -> bool:
        # An answer to an earlier holder may be from a member that has died since.
        return report.can_lead and report.ended_through >= self.state.token - 1

    def _able(self, order: Sequence[str]) -> list[str]:
        """The names of the members that can lead, highest first."""
        names = {report.uid: name for name, report in self.answers.items() if self.can_lead(report)}
        return sorted((names[uid] for uid in order if uid in names), key=self.positions.__getitem__, reverse=True)


def _listed(names: Sequence[str]) -> str:
    more = len(names) - MOST_NAMED
    return ", ".join(names[:MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
