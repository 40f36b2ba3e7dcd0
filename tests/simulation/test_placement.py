"""Rebalancing comes to rest in the right place, and does not without any one of its guards."""

import random

import pytest
from msgspec.structs import replace

from tenure.election import placement
from tests.simulation.guards import edit, swap
from tests.simulation.placements import AFTER, LONGEST_LAG, Placements
from tests.simulation.world import Violation

PREFERENCES = [(100, False), (100, False), (100, True), (200, False)]


def require(holds, otherwise):
    if not holds:
        raise Violation("scenario", otherwise)


def with_preferred_follower(seed):
    group = Placements(seed, declared=1)
    pod = next(pod for uid, pod in group.pods.items() if not group.loads()[uid])
    pod.member = replace(pod.member, preferred=True)
    return group, pod


@pytest.mark.parametrize("seed", range(30))
def test_any_group_comes_to_rest_once_its_faults_end(seed):
    draw = random.Random(seed)
    preferences = PREFERENCES[: draw.choice([1, 4])]
    group = Placements(seed, draw.randint(2, 5), draw.randint(1, 8), draw.choice([0, 8]), preferences)
    group.run(150, group.strike)
    group.paused = False
    group.come_to_rest(within=900)


@pytest.mark.parametrize("seed", range(5))
def test_twelve_elections_are_four_each_after_a_rolling_update_with_no_move_wasted(seed):
    group = Placements(seed)
    group.come_to_rest(within=200)
    require(len(group.moves) == 8, f"{len(group.moves)} moves where 8 will do")
    for pod in list(group.pods.values()):
        group.replace_pod(pod)
        group.run(2)
    group.come_to_rest(within=200)
    require(group.loads() == dict.fromkeys(group.pods, 4), str(group.loads()))


@pytest.mark.parametrize("seed", range(5))
def test_a_preferred_member_that_flaps_gets_the_lead_only_once_it_has_stopped(seed):
    group, pod = with_preferred_follower(seed)
    for _ in range(20):
        group.blink(pod)
        group.run(group.random.randint(1, AFTER - LONGEST_LAG - 1))
    require(not group.moves, "it got the lead while it flapped")
    group.run(AFTER + 2 * LONGEST_LAG)
    require(group.seats["main"].leader == pod.member.uid, "it did not get the lead")


@pytest.mark.parametrize("seed", range(2))
def test_a_member_that_fails_whenever_it_leads_is_tried_ever_less_often(seed):
    group, pod = with_preferred_follower(seed)
    pod.crashes_when_leading = True
    group.run(1500)
    require(4 <= len(group.moves) <= 8, f"it was tried {len(group.moves)} times")


REMOVALS = {
    "gap of two": ("rest", swap(placement, "LOAD_GAP", 1)),
    "respect for preference in the spread": ("rest", edit(placement, "_why_better", "if equal and", "if")),
    "wait for the last move": ("one at a time", edit(placement, "next_move", "in state.moves if", "in () if")),
    "wait of rebalanceAfter": ("steady", edit(placement, "next_move", "(after_ms + ", "(0 + ")),
    "new wait after a break": ("steady", swap(placement, "_streak", lambda view, uid: None)),
    "pause": ("pause", edit(placement, "bids", "roster.paused", "False")),
    "need to be ready": ("fit", edit(placement, "_open_to", "not member.ready", "False")),
    "need to be caught up": ("fit", edit(placement, "_open_to", "member.uid in view.behind", "False")),
    "need to take part": ("fit", edit(placement, "_open_to", "candidacy.election_digest(name) in joined", "True")),
}


@pytest.mark.parametrize("guard", REMOVALS)
def test_the_simulation_catches_the_removal_of(guard):
    promise, removal = REMOVALS[guard]
    with removal():
        for seed in range(100):
            try:
                test_any_group_comes_to_rest_once_its_faults_end(seed)
            except Violation as violation:
                if violation.promise == promise:
                    return
    pytest.fail(f"100 seeds kept {promise!r} without the {guard}")


def test_a_scenario_catches_the_removal_of_the_back_off():
    with swap(placement, "_barred_until_ms", lambda *_: 0)(), pytest.raises(Violation, match="it was tried"):
        test_a_member_that_fails_whenever_it_leads_is_tried_ever_less_often(0)
