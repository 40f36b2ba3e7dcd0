"""Who may lead an election, in which order, and why not. Pure: the agent, the operator and the status all ask here.

A member may lead unless the roster or its own agent objects. Those that may are ranked by readiness, then priority,
then preferred node, then revision. Readiness only ranks, since some apps are ready only while they lead. The order is a
preference: the lease is safe whoever campaigns first.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from zlib import crc32

from tenure.common.names import DEFAULT_ELECTION
from tenure.election.records import Member, Presence, Roster

# How long a challenger leaves the election to the members ranked before it, in seconds.
UNREADY_DELAY = 0.75
PRIORITY_STEP, MAX_PRIORITY_STEPS = 0.05, 4
TIE_STEP, MAX_TIE_STEPS = 0.005, 8

TERMINATING = "the pod is terminating"
PRIORITY_ZERO = "its priority is 0"
LACKS_HOOKS = "its pod was made without the group's hooks"
PLANNED = TERMINATING, PRIORITY_ZERO, LACKS_HOOKS  # the member is asked to leave, and is still able to serve
NO_PART = "it takes no part in this election"
NOT_REPORTED = "its agent has not reported yet"


@dataclass(frozen=True, slots=True)
class Candidacy:
    """One member's standing in one election."""

    rank: int | None = None  # 0 is the most preferred; None if it may not lead
    reason: str = ""  # why it may not lead
    planned: bool = field(default=False, compare=False)  # every objection to it is one of PLANNED
    leaving: str = field(default="", compare=False)  # the first objection that is one of PLANNED
    excused: bool = field(default=False, compare=False)  # only its health is against it, and the group is paused

    @property
    def may_lead(self) -> bool:
        return self.rank is not None

    @property
    def may_stay(self) -> bool:
        """Whether it may keep a tenure that it has."""
        return self.may_lead or self.excused


def assess(
    roster: Roster | None,
    uid: str,
    election: str = DEFAULT_ELECTION,
    objections: Iterable[str] = (),
    unhealthy: str = "",
) -> Candidacy:
    """`objections` are the reasons that only the member's agent knows. `unhealthy` is the health check's among them."""
    own = list(filter(None, objections))
    reason = objection(roster, uid, own)
    if reason or roster is None:
        reasons = reason, *own
        return Candidacy(
            reason=reason,
            planned=all(each in PLANNED for each in reasons),
            leaving=next((each for each in reasons if each in PLANNED), ""),
            excused=roster is not None and roster.paused and set(reasons) == {unhealthy},
        )
    return Candidacy(rank=[member.uid for member in ranked(roster, election)].index(uid))


def assess_all(
    roster: Roster, presences: Mapping[str, Presence], election: str = DEFAULT_ELECTION
) -> dict[str, Candidacy]:
    """Every member's standing by UID, from what the agents have published. Those that may lead come best first."""
    reasons = {member.uid: _reported_objection(roster, member, presences) for member in roster.members}
    able = [member.uid for member in ranked(roster, election) if not reasons[member.uid]]
    unable = {uid: Candidacy(reason=reason) for uid, reason in reasons.items() if reason}
    return {uid: Candidacy(rank=rank) for rank, uid in enumerate(able)} | unable


def objection(roster: Roster | None, uid: str, objections: Iterable[str] = ()) -> str:
    """The `reason` that `assess` gives, without the work of ranking. Empty if the member may lead."""
    if roster is None or (member := roster.member(uid)) is None:
        return "it is not on the roster"
    return _roster_objection(roster, member) or next(filter(None, objections), "")


def ranked(roster: Roster, election: str, without: str = "") -> list[Member]:
    """The members that the roster lets lead, best first. The hash spreads a group's elections over its members."""
    able = [member for member in roster.members if member.uid != without and not _roster_objection(roster, member)]
    return sorted(
        able,
        key=lambda m: (not m.ready, -m.priority, not m.preferred, m.outdated, crc32(f"{m.uid}/{election}".encode())),
    )


def preference(member: Member) -> tuple[int, bool]:
    """How much the user wants this member to lead. A greater value is preferred."""
    return member.priority, member.preferred


def election_digest(name: str) -> int:
    """Stands for an election in a presence, where 256 long names would take too much room."""
    return crc32(name.encode())


def reserves_lead(roster: Roster, election: str) -> bool:
    """Whether a pause keeps the election for its last leader. In a Curator latch the queue decides who is next."""
    return roster.paused and not any(each.name == election and each.curator_latch for each in roster.elections)


def campaign_delay(roster: Roster, election: str, uid: str, last_holder: str) -> float:
    """How long a challenger leaves to those before it. The last holder is not waited for: it has just failed."""
    order = ranked(roster, election, without="" if last_holder == uid else last_holder)
    rank = next((rank for rank, member in enumerate(order) if member.uid == uid), None)
    if rank is None:
        return 0.0
    me = order[rank]
    before = [preference(member) for member in order[:rank] if member.ready == me.ready]
    higher, tied = len(set(before) - {preference(me)}), before.count(preference(me))
    delay = PRIORITY_STEP * min(higher, MAX_PRIORITY_STEPS) + TIE_STEP * min(tied, MAX_TIE_STEPS)
    return delay + (UNREADY_DELAY if order[0].ready and not me.ready else 0.0)


def successor(roster: Roster, election: str, leaving: str, presences: Mapping[str, Presence], wanted: str = "") -> str:
    """The UID to name in a release: `wanted` unless it is known to be unable, else the best that may lead, else none.

    An unready member is not chosen while a ready one might still campaign, as one whose agent has yet to report may.
    """
    standings = assess_all(roster, presences, election)
    possible = [
        member
        for member in ranked(roster, election, without=leaving)
        if standings[member.uid].reason in ("", NOT_REPORTED)
    ]
    if any(member.uid == wanted for member in possible):
        return wanted
    best = (member.uid for member in possible if member.ready == possible[0].ready)
    return next((uid for uid in best if standings[uid].may_lead), "")


def replacement_for_unready(
    roster: Roster,
    election: str,
    leader: str,
    presences: Mapping[str, Presence],
    *,
    leader_was_ready: bool,
    proven: Iterable[str],
) -> str:
    """The UID to which the operator should transfer an election whose leader never became ready, or none.

    `leader_was_ready` is whether it was ready at any time in this tenure. One that was and then fails is left to the
    health check, or overload would pass the lead round. `proven` are the UIDs of the members that have been ready
    during this tenure for longer than their readiness probe takes to fail. That leaves out a former leader whose
    app is ready only while it leads.
    """
    current = roster.member(leader)
    if current is None or current.ready or leader_was_ready:
        return ""
    eligible = set(proven) & {member.uid for member in roster.members if member.ready}
    standings = assess_all(roster, presences, election)
    return next((uid for uid, standing in standings.items() if standing.may_lead and uid in eligible), "")


def _roster_objection(roster: Roster, member: Member) -> str:
    if roster.closed:
        return "the group is being deleted"
    if member.terminating:
        return TERMINATING
    if member.lacks_hooks:
        return LACKS_HOOKS
    return PRIORITY_ZERO if member.priority <= 0 else ""


def _reported_objection(roster: Roster, member: Member, presences: Mapping[str, Presence]) -> str:
    presence = presences.get(member.uid)
    return _roster_objection(roster, member) or (presence.ineligible if presence else NOT_REPORTED)
