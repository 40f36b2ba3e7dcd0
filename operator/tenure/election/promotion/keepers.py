"""The keepers: the members that may hold acknowledged writes. Pure functions, which a holder applies to the state.

Two things stay true. A member can acknowledge a write only while it is a keeper, and `copies` of the keepers have been
given each acknowledged write. So a keeper leaves, and `copies` rises, only once enough of the others have caught up.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from tenure.election.promotion.knowledge import Knowledge
from tenure.election.promotion.records import EMPTY, Activity, Position, PromotionState

MOST_DEPARTURES = 16  # in one transaction, which checks the report of each


@dataclass(frozen=True, slots=True)
class Change:
    """What the leader will change once enough keepers have reached a position that it reads after learning of this."""

    departed: Mapping[str, str | None]  # names, each with the version of its report: it must not have come back
    copies: int


def with_settings(state: PromotionState, known: Knowledge) -> PromotionState:
    """Applies the changes that need no proof."""
    if not known.hooks.copies:
        return replace(state, keepers=(), copies=0)
    if state.copies and state.served_token:
        return replace(state, copies=min(state.copies, known.hooks.copies))
    # Nothing is known of the writes so far. Any member may hold one, and may be the only one that does.
    return replace(state, keepers=tuple(sorted({*state.keepers, *_everybody(known)})), copies=1)


def with_newcomers(state: PromotionState, known: Knowledge) -> PromotionState:
    """Adds the leader, and each member whose agent waits to follow."""
    if not state.copies:
        return state
    reports = known.others
    joining = [
        member.name
        for member in known.roster.members
        if (report := reports.get(member.name)) and report.uid == member.uid and report.activity is not Activity.STOPPED
    ]
    return replace(state, keepers=tuple(sorted({*state.keepers, *joining, known.me.name})))


def pending_change(state: PromotionState, known: Knowledge) -> Change | None:
    names = [name for name in state.keepers if _has_departed(name, known)][:MOST_DEPARTURES]
    departed = {name: known.reports[name].version for name in names}
    return Change(departed, known.hooks.copies) if departed or 0 < state.copies < known.hooks.copies else None


def with_change(state: PromotionState, known: Knowledge, change: Change, mark: Position) -> PromotionState:
    """Applies as much of `change` as the keepers that have reached `mark` allow."""
    staying = [name for name in state.keepers if name not in change.departed]
    reports = known.others
    caught_up = 1 + sum(name in reports and _has_reached(reports[name].position, mark) for name in staying)
    if caught_up < state.copies or mark.or_more:
        return state
    return replace(state, keepers=tuple(staying), copies=min(caught_up, change.copies))


def _everybody(known: Knowledge) -> set[str]:
    return {*known.hooks.keepers, *(member.name for member in known.roster.members)}


def _has_departed(name: str, known: Knowledge) -> bool:
    if name == known.me.name or name not in known.reports:
        return False
    if (report := known.reports[name].value) and report.activity is Activity.STOPPED:
        return True
    # A pod that has left the roster may still run, so that alone is not enough.
    return name in known.hooks.forgotten and all(member.name != name for member in known.roster.members)


def _has_reached(position: Position | None, mark: Position) -> bool:
    return (position or EMPTY) >= mark > EMPTY
