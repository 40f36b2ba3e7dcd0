"""Routing's decisions one at a time. tests/simulation races them against each other."""

from dataclasses import replace

from tenure.controller.groups.routing.core import (
    LookUp,
    Mark,
    PodId,
    PodView,
    Pulse,
    Refresh,
    Route,
    Sighting,
    SliceView,
    View,
    WritePod,
    WriteSlices,
    WriteStatus,
    next_step,
)

A, B, C = (PodId(name, f"uid-{name}") for name in "abc")
LEADING_7, ENDED_7, LEADING_8 = Mark(7, False), Mark(7, True), Mark(8, False)


def settled(*changed, **fields):
    """A leads with token 7, and everything shows it."""
    pods = [PodView(A, "1", "leader", LEADING_7), PodView(B, "1", "follower"), PodView(C, "1", "follower"), *changed]
    slices = [SliceView("own", "1", LEADING_7), SliceView("extra", "1", LEADING_7)]
    return replace(View("g", "1", Route(7, A), {pod.id: pod for pod in pods}, slices), **fields)


def story(route, view):
    told = []
    while step := next_step("g", route, view):
        match step:
            case WriteSlices(slices, to):
                told.append(f"slices {'+'.join(each.name for each in slices)} -> {to.pod and to.pod.name}")
                written = {each.name: SliceView(each.name, "2", to.mark) for each in slices}
                view = replace(view, slices=[written.get(each.name, each) for each in view.slices])
            case WritePod(pod, role, mark):
                told.append(f"{pod.id.name} {role} {mark.token}{'e' if mark.ended else ''}")
                view = replace(view, pods={**view.pods, pod.id: replace(pod, role=role, mark=mark)})
            case WriteStatus(_, to):
                told.append(f"status {to.token} {to.pod and to.pod.name}")
                view = replace(view, status=to)
            case LookUp(pod):
                told.append(f"look up {pod.name}")
                view = replace(view, gone=view.gone | {pod})
            case Refresh():
                told.append("refresh")
                view = replace(view, fresh=True)
    return told


def test_a_settled_election_needs_no_request():
    assert story(Route(7, A), settled()) == []


def test_traffic_moves_first_and_the_old_label_goes_before_the_new_one_comes():
    assert story(Route(8, B), settled()) == ["slices own+extra -> b", "a follower 7e", "status 8 b", "b leader 8"]


def test_a_predecessor_that_was_never_labelled_is_marked_all_the_same():
    assert "a follower 7e" in story(Route(8, B), settled(PodView(A, "1", "follower")))


def test_only_the_api_server_can_say_that_a_predecessor_is_gone():
    view = settled(pods={B: PodView(B, "1", "follower")})
    assert story(Route(8, B), view) == ["slices own+extra -> b", "look up a", "status 8 b", "b leader 8"]


def test_a_pod_that_succeeds_itself_keeps_its_label_throughout():
    assert story(Route(8, A), settled()) == ["slices own+extra -> a", "status 8 a", "a leader 8"]


def test_an_ended_tenure_empties_the_slices_and_takes_the_label():
    assert story(Route(7), settled()) == ["slices own+extra -> None", "a follower 7e", "status 7 None"]


def test_the_end_of_the_pod_is_the_end_of_its_tenure():
    view = settled(PodView(A, "1", "leader", LEADING_7, finished=True))
    assert story(Route(7, A), view) == ["slices own+extra -> None", "a follower 7e", "status 7 None"]


def test_an_older_token_and_another_groups_record_change_nothing():
    assert story(Route(6, B), settled()) == []
    assert story(Route(9, B), settled(group_uid="made again")) == []


def test_a_replica_with_no_store_finishes_what_status_began():
    assert story(Route(), settled(PodView(A, "1", "follower"))) == ["a leader 7"]


def test_an_old_view_leaves_newer_marks_alone():
    ahead = [PodView(A, "2", "follower", ENDED_7), PodView(B, "2", "leader", LEADING_8)]
    assert story(Route(7, A), settled(*ahead, slices=[SliceView("own", "2", LEADING_8, intact=False)])) == []


def test_a_foreign_leader_label_goes_before_the_real_leader_gets_its_own():
    told = story(Route(8, B), settled(PodView(C, "1", "leader")))
    assert told[-3:] == ["refresh", "c follower 0e", "b leader 8"]


def test_a_pod_that_is_no_member_has_no_role_whatever_its_mark():
    assert story(Route(7, A), settled(PodView(C, "1", "leader", Mark(99, False), member=False)))[-1] == "c None 99"


def test_a_damaged_slice_is_mended_alone():
    slices = [SliceView("own", "1", LEADING_7), SliceView("extra", "1", LEADING_7, intact=False)]
    assert story(Route(7, A), settled(slices=slices)) == ["refresh", "slices extra -> a"]


def test_a_retired_election_leaves_no_label_but_a_mark_that_stops_late_writes():
    told = story(Route(7), settled(retired=True, slices=[]))
    assert told == ["a None 7e", "status 7 None", "refresh", "b None 0e", "c None 0e"]


def test_a_holder_that_is_being_promoted_gets_only_the_slices_that_lead_to_its_gate():
    slices = [SliceView("own", "1", LEADING_7), SliceView("extra", "1", LEADING_7, gated=False)]
    assert story(Route(7, A), settled(slices=slices, promoting=Route(8, B))) == ["slices own -> b"]


def test_a_member_that_has_not_followed_the_leader_has_no_role():
    assert story(Route(7, A), settled(PodView(C, "1", "follower", follows=False))) == ["refresh", "c None 0e"]


def test_a_suspicion_moves_no_label_and_no_slice_that_goes_around_the_gate():
    gated, direct = SliceView("own", "1", LEADING_7, can_detour=True), SliceView("extra", "1", LEADING_7)
    suspicion = Sighting(7, 30, B)
    step = next_step("g", Route(7, A), settled(slices=[gated, direct]), suspicion)
    assert step == WriteSlices((gated,), Route(7, A), Pulse(30, suspected=True), B)
    assert next_step("g", Route(7, A), settled(slices=[replace(gated, pulse=step.pulse), direct]), suspicion) is None
    assert next_step("g", Route(7, A), settled(slices=[gated]), Sighting(6, 99, B)) is None
