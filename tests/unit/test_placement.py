"""The parts of placement that the simulation leaves out: ranks, jobs, latches, hooks and the choice among moves."""

import pytest

from tenure.election import candidacy, placement
from tenure.election.placement import Move, PlacementView, Rebalancing, Seat
from tenure.election.promotion.records import Activity, MemberReport
from tenure.election.records import Declared, Hook, Hooks, Job, Member, Presence, Roster
from tenure.resources.placement import PlacementSpec

AFTER_MS = 10_000
JOB = Job(name="report", schedule="@hourly", path="/", port=80, election="jobs", timeout_ms=60_000)


def members(**fields):
    return tuple(Member(uid=uid, name=uid, **each) for uid, each in fields.items())


def view(seats, *, preferred=False, elections=None, able_since_ms=1):
    """Members a and b. `seats` are a's."""
    roster = Roster(
        members=members(a={}, b={"preferred": preferred}),
        elections=elections or tuple(Declared(name=name) for name in seats),
        jobs=(JOB,),
    )
    presences = {uid: Presence(uid=uid, version="", able_since_ms=able_since_ms) for uid in "ab"}
    return PlacementView(roster=roster, presences=presences, seats=seats)


def decide(seen, at, state=None):
    since = placement.timed({}, seen, 0)
    return placement.next_move(seen, state or Rebalancing(), since, AFTER_MS, at, int(1000 * at))


def test_a_preferred_node_ranks_after_readiness_and_priority_and_before_the_revision():
    roster = Roster(
        members=members(
            unready={"ready": False, "priority": 200, "preferred": True},
            plain={},
            preferred={"preferred": True, "outdated": True},
            high={"priority": 200},
        )
    )
    order = [member.uid for member in candidacy.ranked(roster, "main")]
    assert order == ["high", "preferred", "plain", "unready"]
    delays = [candidacy.campaign_delay(roster, "main", uid, "") for uid in order[:3]]
    assert delays == [0, candidacy.PRIORITY_STEP, 2 * candidacy.PRIORITY_STEP]


@pytest.mark.parametrize(
    ("wanted", "preferred"), [({"zone": "a"}, True), ({"zone": "a", "disk": "ssd"}, False), ({}, False)]
)
def test_a_node_is_preferred_if_it_has_every_label(wanted, preferred):
    assert PlacementSpec(prefer_nodes=wanted).prefers({"zone": "a", "disk": "hdd"}) is preferred


def test_a_move_waits_for_a_gap_between_runs_of_a_job_but_not_for_ever():
    busy = view({"jobs": Seat(7, "a", runs_job=True)}, preferred=True)
    assert decide(busy, at=10) == 60
    assert decide(view({"jobs": Seat(7, "a")}, preferred=True), at=10).to == "b"
    move = decide(busy, at=70)
    assert move.due_ms > move.at_ms + JOB.timeout_ms


def test_the_spread_moves_another_election_before_main():
    assert decide(view(dict.fromkeys(["alpha", "main"], Seat(7, "a"))), at=10).election == "alpha"


def test_nothing_moves_in_a_curator_latch_or_to_an_agent_of_the_first_release():
    seats = {"main": Seat(7, "a")}
    assert decide(view(seats, preferred=True, elections=(Declared(name="main", curator_latch="/x"),)), at=99) is None
    assert decide(view(seats, preferred=True, able_since_ms=0), at=99) is None


def test_a_transfer_that_is_never_served_holds_up_the_others_for_a_while_and_then_counts_against_its_member():
    seen = view({"main": Seat(7, "a")}, preferred=True)
    state = placement.with_move(Rebalancing(), move := decide(seen, at=10))
    assert placement.reviewed(state, seen, move.due_ms - 1) == state
    assert decide(seen, at=11, state=state) == move.due_ms / 1000 - 11
    state = placement.reviewed(state, seen, move.due_ms)
    assert (state.moves, state.setbacks["b"].count) == ((), 1)
    assert decide(seen, at=move.due_ms / 1000, state=state) == AFTER_MS / 1000
    assert isinstance(decide(seen, at=(move.due_ms + AFTER_MS) / 1000, state=state), Move)


def test_with_a_follow_hook_only_members_that_follow_the_present_tenure_are_caught_up():
    def report(uid, activity=Activity.FOLLOWING, token=7):
        return MemberReport(uid=uid, activity=activity, leader_token=token)

    reports = {
        "follows": report("follows"),
        "copies": report("copies", Activity.JOINING),
        "late": report("late", token=6),
        "replaced": report("its predecessor"),
        "silent": None,
    }
    listed = members(**{name: {} for name in reports})
    hooks = Hooks(follow=Hook(command=("follow",), timeout_ms=1000))
    assert placement.not_caught_up(Roster(members=listed, hooks=hooks), reports, 7) == set(reports) - {"follows"}
    assert placement.not_caught_up(Roster(members=listed), {}, 7) == set()
