"""Which election to move, to which member, and when. Pure: the operator and the simulator both run it.

A member is better than an election's leader if it can lead that election, is ready and is caught up, and then either is
preferred to the leader, or is preferred as much and leads two elections fewer. So each move raises the leaders'
preference, or keeps it and lowers the sum of the squares of the members' loads. Neither can go on for ever, which is
why a group comes to rest once its members stop changing.

Operator replicas share one `Rebalancing` in the store, and change it only on condition of its version. It holds the
recent moves, so that there is one at a time, and the members to which a move did not last.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from tenure.common.backoff import backoff
from tenure.common.names import DEFAULT_ELECTION
from tenure.election import candidacy
from tenure.election.promotion.records import MemberReport
from tenure.election.records import Member, Part, Presence, Roster, Value

LOAD_GAP = 2  # with a gap of one, a move would only swap the two members' places
TRIAL_MS = 600_000  # a move that is undone sooner did not last
MAX_ON_TRIAL = 32
HANDOVER_MARGIN_MS = 60_000  # beyond the drain, the leases and the jobs, before a move counts as failed
LONGEST_BACKOFF_MS = 3_600_000
FORGIVEN_AFTER_MS = 86_400_000

PRIORITY, NODE, SPREAD = "has a higher priority", "is on a preferred node", "leads fewer elections"


class Move(Part, frozen=True, kw_only=True):
    """A transfer that the operator asked for. Times are Unix ms."""

    election: str
    token: int  # of the tenure that it ends
    to: str  # a member's UID
    reason: str
    at_ms: int
    due_ms: int  # when it should be over


class Setback(Part, frozen=True, kw_only=True):
    """How many moves to one member did not last, and when the latest was found undone."""

    count: int
    at_ms: int


class Rebalancing(Value, frozen=True, kw_only=True):
    moves: tuple[Move, ...] = ()  # those on trial, oldest first
    setbacks: Mapping[str, Setback] = {}  # by the member's UID


class Seat(NamedTuple):
    """One election's present state."""

    token: int
    leader: str = ""  # a member's UID
    runs_job: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class PlacementView:
    """What one replica knows of a group."""

    roster: Roster
    presences: Mapping[str, Presence]
    seats: Mapping[str, Seat]  # by election
    behind: Collection[str] = ()  # the UIDs of the members whose data has not caught up with the leader of `main`
    ready_since: Mapping[str, Hashable] = field(default_factory=dict)  # by UID; only compared for equality


class Bid(NamedTuple):
    """A member that is better than an election's leader."""

    election: str
    uid: str
    streak: Hashable  # differs once the member has failed and recovered, even between two views


def not_caught_up(roster: Roster, reports: Mapping[str, MemberReport | None], token: int) -> set[str]:
    """The UIDs of the members whose apps do not yet replicate from the leader of `token`. `reports` are by name."""
    if not (roster.hooks and roster.hooks.follow):
        return set()
    following = {report.uid for report in reports.values() if report and report.follows(token)}
    return {member.uid for member in roster.members} - following


def bids(view: PlacementView) -> dict[Bid, str]:
    """Every member that is better than the leader of an election, with the reason."""
    roster, load = view.roster, _loads(view)
    if roster.paused:
        return {}
    standings = candidacy.assess_all(roster, view.presences)
    able = {member.uid: member for member in roster.members if standings[member.uid].may_lead}
    found = {}
    for member in able.values():
        for election in _open_to(view, member):
            # A leader that is not able is already handing over, or is about to lose its lease.
            leader = able.get(view.seats[election].leader)
            if leader and (reason := _why_better(member, leader, load)):
                found[Bid(election, member.uid, _streak(view, member.uid))] = reason
    return found


def timed(since: Mapping[Bid, float], view: PlacementView, now: float) -> dict[Bid, float]:
    """Since when each bid has stood without a break. `since` is the last result, and `now` is in seconds."""
    return {bid: since.get(bid, now) for bid in bids(view)}


def reviewed(state: Rebalancing, view: PlacementView, unix_ms: int) -> Rebalancing:
    """`state` without the moves whose trial is over, and with a setback for each move that did not last."""
    moves, setbacks = [], dict(state.setbacks)
    for move in state.moves:
        seat = view.seats.get(move.election)
        if seat is None or unix_ms > move.due_ms + TRIAL_MS:
            continue
        if not _is_undone(move, seat, unix_ms):
            moves.append(move)
        # One crash can undo several moves, and counts once.
        elif (last := setbacks.get(move.to, Setback(count=0, at_ms=0))).at_ms <= move.at_ms:
            setbacks[move.to] = Setback(count=last.count + 1, at_ms=unix_ms)
    kept = {
        uid: each
        for uid, each in setbacks.items()
        if view.roster.member(uid) and unix_ms < each.at_ms + FORGIVEN_AFTER_MS
    }
    return Rebalancing(moves=tuple(moves), setbacks=kept)


def next_move(
    view: PlacementView, state: Rebalancing, since: Mapping[Bid, float], after_ms: int, now: float, unix_ms: int
) -> Move | float | None:
    """The move to make now, or else the seconds until there may be one, or None at rest.

    `state` comes from `reviewed` and `since` from `timed`, both for this view. `after_ms` is `rebalanceAfter`.
    """
    if under_way := [move for move in state.moves if _is_under_way(move, view.seats[move.election], unix_ms)]:
        return (min(move.due_ms for move in under_way) - unix_ms) / 1000
    reasons, load = bids(view), _loads(view)
    waits = {
        bid: max(
            since[bid] + (after_ms + _job_allowance_ms(view, bid.election)) / 1000 - now,
            (_barred_until_ms(state, bid.uid, after_ms) - unix_ms) / 1000,
        )
        for bid in reasons
    }
    if not (due := [bid for bid, wait in waits.items() if wait <= 0]):
        return min(waits.values(), default=None)
    members = {member.uid: member for member in view.roster.members}

    def gain(bid: Bid) -> tuple[object, ...]:
        member, seat = members[bid.uid], view.seats[bid.election]
        # `main` usually carries the traffic, so it is the last to be moved for the sake of the spread.
        quiet = not seat.runs_job, bid.election != DEFAULT_ELECTION
        return candidacy.preference(member), load[seat.leader] - load[bid.uid], not member.outdated, quiet, bid[:2]

    best, roster = max(due, key=gain), view.roster
    takes_ms = roster.drain_timeout_ms + 2 * roster.largest_lease_ms + _longest_job_ms(roster, best.election)
    return Move(
        election=best.election,
        token=view.seats[best.election].token,
        to=best.uid,
        reason=reasons[best],
        at_ms=unix_ms,
        due_ms=unix_ms + takes_ms + HANDOVER_MARGIN_MS,
    )


def with_move(state: Rebalancing, move: Move) -> Rebalancing:
    """An earlier move of the same election ends its trial, since it is not that member's fault that it is undone."""
    others = [each for each in state.moves if each.election != move.election]
    return replace(state, moves=(*others, move)[-MAX_ON_TRIAL:])


def _loads(view: PlacementView) -> Counter[str]:
    return Counter(seat.leader for seat in view.seats.values())


def _open_to(view: PlacementView, member: Member) -> list[str]:
    """The elections that the member could take over now."""
    presence = view.presences[member.uid]
    # An agent of 0.1.0 does not say how long it has been able to lead.
    if not member.ready or not presence.able_since_ms:
        return []
    latches, joined = {each.name: each.curator_latch for each in view.roster.elections}, set(presence.joined)
    return [
        name
        for name in view.seats
        if (name in latches or candidacy.election_digest(name) in joined)
        and not latches.get(name)  # the latch's queue decides who is next
        and not (name == DEFAULT_ELECTION and member.uid in view.behind)
    ]


def _why_better(member: Member, leader: Member, load: Counter[str]) -> str:
    if candidacy.preference(member) > candidacy.preference(leader):
        return PRIORITY if member.priority > leader.priority else NODE
    equal = candidacy.preference(member) == candidacy.preference(leader)
    return SPREAD if equal and load[member.uid] <= load[leader.uid] - LOAD_GAP else ""


def _streak(view: PlacementView, uid: str) -> Hashable:
    return view.presences[uid].able_since_ms, view.ready_since.get(uid)


def _is_under_way(move: Move, seat: Seat, unix_ms: int) -> bool:
    # A view from before the move also ends up here, so no replica counts loads that miss the other's last move.
    return unix_ms < move.due_ms and (seat.token <= move.token or not seat.leader)


def _is_undone(move: Move, seat: Seat, unix_ms: int) -> bool:
    return not _is_under_way(move, seat, unix_ms) and seat.leader not in ("", move.to)


def _barred_until_ms(state: Rebalancing, uid: str, after_ms: int) -> float:
    if (setback := state.setbacks.get(uid)) is None:
        return 0
    return setback.at_ms + backoff(setback.count, after_ms, max(LONGEST_BACKOFF_MS, after_ms))


def _job_allowance_ms(view: PlacementView, election: str) -> int:
    """How much longer to wait for a gap between runs. After that it is the leader that lets its run finish."""
    return _longest_job_ms(view.roster, election) if view.seats[election].runs_job else 0


def _longest_job_ms(roster: Roster, election: str) -> int:
    return max((job.timeout_ms for job in roster.jobs if job.led_by == election), default=0)
