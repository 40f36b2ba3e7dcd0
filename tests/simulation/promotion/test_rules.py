"""Each rule of promotion has a story that passes with it, and loses a write or the leader without it."""

import contextlib
import math
from unittest import mock

import pytest
from msgspec.structs import replace

from tenure.agent.health import Checker
from tenure.election import candidacy
from tenure.election.promotion import holding, keepers
from tenure.election.promotion.app import App
from tenure.election.promotion.core import Promoter
from tenure.election.promotion.records import Activity, Position
from tenure.election.promotion.rules import Count
from tenure.election.records import Health
from tests.simulation.guards import edit, swap
from tests.simulation.promotion.group import Group
from tests.simulation.promotion.pods import KEYS, PORT
from tests.simulation.world import Violation, World
from tests.support.replicated_log import Refusal, Server

RULES = {}


def rule(name, broken, removal):
    """`removal` takes the rule out of the production code, and the story must then break the promise `broken`."""

    def register(story):
        RULES[name] = story, broken, removal
        return story

    return register


def fall_behind(group, *pods):
    """These miss some acknowledged writes. The first would win the next election."""
    pods[0].priority = 150
    for pod in pods:
        pod.lagging = True
    group.world.run(0.5)
    group.await_write()


def nobody_leads(group, missing):
    group.world.run(8)
    assert group.leader() is None
    assert group.state.blocked.missing == missing


def mend_all(group):
    for pod in group.living:
        pod.lagging = pod.cut_off = pod.isolated = False
        pod.deaf.clear()
        pod.power_on()
    group.await_all_following()


# Rule 1: starts


@rule("1: a restart ends the tenure", "progress", swap(Promoter, "on_app", lambda *_, **__: None))
def a_leader_restarts_between_two_health_checks(world):
    a, _, _ = (group := Group(world, health=Health(port=PORT))).start()
    a.restart_server()
    group.await_write()


@rule("1: a follower follows again", "progress", edit(App, "doubt", "self.followed = ", ""))
def the_only_follower_restarts(world):
    _, b = (group := Group(world, 2)).start()
    b.restart_server()
    group.await_write()


@rule(
    "1: an agent that starts demotes", "P7", edit(App, "__init__", "self.may_follow = True", "self.may_follow = False")
)
def a_followers_agent_restarts_and_leaves_at_once(world):
    a, b, c = (group := Group(world)).start()
    c.crash()
    c.deaf.add(KEYS.promotion_state)
    c.terminating = True  # and its server is slow to stop
    c.start()
    group.expect("c to leave the keepers", lambda: "c" not in group.state.keepers)
    b.lagging = True
    world.run(1)
    a.power_off()
    group.expect("b to lead", lambda: group.leader() is b)


@rule("1: no hook for a lower token", "P7", swap(Server, "admit", lambda *_: None))
def a_follow_runs_late(world):
    a, b, c = (group := Group(world)).start()
    old_token = a.gate_token()
    a.pause()  # so its server stays a primary
    b.priority = 150
    group.expect("b to lead", lambda: group.leader() is b)
    group.await_write()
    c.pause()
    with contextlib.suppress(Refusal):
        c.server.run_hook("follow", old_token, a.address)
    world.run(1)
    b.power_off()
    a.resume()
    c.resume()
    group.await_write()


# Rules 2 and 3: positions


@rule("2: positions are read after the old tenure", "P7", swap(holding, "is_answer", lambda report, _: report.position))
def the_only_current_members_are_both_down(world):
    a, b, c = (group := Group(world)).start()
    world.run(1)
    fall_behind(group, c)
    a.power_off()
    b.power_off()
    nobody_leads(group, ("a", "b"))
    b.power_on()
    group.expect("b to lead", lambda: group.leader() is b)


def _without_epochs():
    def compare(name):
        return lambda self, other: getattr(int, name)(self.offset, other.offset)

    return mock.patch.multiple(Position, **{name: compare(name) for name in ("__lt__", "__le__", "__gt__", "__ge__")})


@rule("3: the epoch counts before the offset", "P7", _without_epochs)
def an_old_primary_has_a_longer_log(world):
    a, _, _ = (group := Group(world)).start()
    a.isolated = True
    for value in range(1000):
        a.server.append(f"never acknowledged {value}")
    a.power_off()
    group.await_write()
    group.leader().power_off()
    a.isolated, a.priority = False, 200
    a.power_on()
    group.await_write()


@rule("3: an empty member vouches for nothing", "P7", edit(Count, "_has_quorum", "*self.empty, ", ""))
def the_leader_returns_empty_at_once(world):
    a, b, c = (group := Group(world)).start()
    fall_behind(group, c)
    b.cut_off = True
    group.destroy_pod(a)
    a.disk.wipe()
    group.add_pod("a")
    nobody_leads(group, ("b",))
    mend_all(group)


@rule("3: at first every member must answer", "P7", edit(keepers, "with_settings", "copies=1", "copies=2"))
def hooks_are_added_to_a_server_with_data(world):
    group = Group(world)
    for name, log in ("a", [(0, -2), (0, -1)]), ("b", [(0, -2)]), ("c", [(0, -2)]):
        group.disks[name].log, group.disks[name].whole = log, True
    group.acknowledged = {-2, -1}
    group.add_pod("c")
    group.add_pod("b")
    nobody_leads(group, ("a",))
    group.add_pod("a")
    group.await_all_following()
    assert not group.state.warning


# Rule 4: the count


@rule("4: enough keepers are at or below the holder", "P7", swap(Count, "_has_quorum", lambda *_: True))
def the_preferred_member_is_far_behind(world):
    a, b, c = (group := Group(world)).start()
    fall_behind(group, c)
    a.power_off()
    group.expect("b to lead", lambda: group.leader() is b, within=3.5)


@rule("4: a member need not be the highest", "progress", swap(Count, "proves", lambda *_: False))
def the_highest_member_cannot_lead(world):
    a, b, c = (group := Group(world)).start()
    group.writing = False
    world.run(0.5)
    a.isolated, a.priority = True, 0
    a.server.append("never acknowledged")
    a.restart_server()
    group.expect("b or c to lead", lambda: group.leader() in (b, c))


@rule("4: the last leader suffices alone", "progress", swap(Count, "_covers_last_leader", lambda *_: False))
def the_leaders_lease_lapses_while_the_others_copy_from_it(world):
    a, b, c = (group := Group(world)).start()
    c.power_off()
    b.lagging = True
    b.disk.wipe()
    a.cut_off = True
    group.expect("the lease to lapse", lambda: group.leader() is None)
    a.cut_off = False
    group.expect("a to lead again", lambda: group.leader() is a)


@rule("4: but not after a restart", "P7", swap(Count, "_is_intact", lambda *_: True))
def the_leader_restarts_without_its_last_writes(world):
    a, _, _, d, e = (group := Group(world, 5)).start()
    fall_behind(group, d, e)
    a.stop_server()
    del a.disk.log[len(d.disk.log) :]
    for pod in group.living:
        pod.slow_hooks["position"] = 0.01 if pod in (a, d) else 0.5
    a.start_server()
    group.await_write()


@rule("4: with too many empty, the highest leads", "progress", swap(Count, "_is_best_left", lambda *_: False))
def pods_appear_one_by_one_and_then_lose_their_disks(world):
    group = Group(world)
    for name in "cba":
        assert group.leader() is None
        group.add_pod(name)
        world.run(4)
    group.await_all_following()
    assert not group.state.warning
    for wiped, warning in ("ab", "a, b had no data"), ("abc", "started afresh"):
        group.promised = False
        for pod in group.living:
            pod.power_off()
        for name in wiped:
            group.disks[name].wipe()
        mend_all(group)
        assert warning in group.state.warning


# Rule 5: the keepers


@rule("5: a member is a keeper before it follows", "P7", swap(Promoter, "_is_admitted", lambda *_: True))
def the_leader_is_slow_to_hear_of_a_new_member(world):
    a, b, c = (group := Group(world)).start()
    a.deaf.add(KEYS.report("d"))
    group.size = 4
    group.add_pod("d")
    world.run(2)
    b.lagging = c.lagging = True
    world.run(1)
    a.power_off()
    group.pods["d"].power_off()
    group.expect("b or c to lead", lambda: group.leader() in (b, c))


@rule("5: status remembers the keepers", "P7", edit(keepers, "_everybody", "*known.hooks.keepers, ", ""))
def the_store_is_lost_while_the_current_members_are_gone(world):
    a, b, c = (group := Group(world)).start()
    fall_behind(group, c)
    group.destroy_pod(a)
    group.destroy_pod(b)
    group.store.restore({})
    nobody_leads(group, ("a", "b"))
    group.add_pod("a")
    group.add_pod("b")
    mend_all(group)


@rule(
    "5: a keeper stays until it says it has stopped",
    "P7",
    edit(keepers, "_has_departed", "name in known.hooks.forgotten and ", ""),
)
def a_force_deleted_pod_still_acknowledges(world):
    a, b, c, d = (group := Group(world, 4)).start()
    d.cut_off, group.size = True, 3
    group.force_delete(d)
    world.run(2)
    fall_behind(group, b, c)
    a.power_off()
    nobody_leads(group, ("a", "d"))


@rule("5: and until the others have caught up", "P7", swap(keepers, "_has_reached", lambda *_: True))
def the_only_current_follower_is_scaled_away(world):
    a, b, c = (group := Group(world)).start()
    fall_behind(group, b)
    group.size = 2
    group.delete_pod(c)
    world.run(2)
    a.power_off()
    nobody_leads(group, ("a", "c"))


@rule(
    "5: copies falls at once",
    "P7",
    edit(keepers, "with_settings", "min(state.copies, known.hooks.copies)", "state.copies"),
)
def copies_is_lowered(world):
    a, b, c = (group := Group(world)).start()
    group.copies = group.app_copies = 1
    fall_behind(group, b, c)
    a.power_off()
    nobody_leads(group, ("a",))


@rule(
    "5: copies rises once that many have caught up",
    "P7",
    edit(keepers, "with_change", "min(caught_up, change.copies)", "change.copies"),
)
def copies_is_raised(world):
    a, b, c = (group := Group(world, copies=1)).start()
    fall_behind(group, b, c)
    group.copies = group.app_copies = 2
    world.run(2)
    a.power_off()
    nobody_leads(group, ("a",))


# Rule 6: following


def _follow_any_holder():
    def followable(self):
        record, state = self.known.record, self._state
        if state and record and record.holder and record.holder.uid != self.known.me.uid and not self.holding:
            return replace(state, token=record.token, served_by=record.holder)

    return mock.patch.object(Promoter, "_followable", property(followable))


@rule("6: only a holder that serves is followed", "P7", _follow_any_holder)
def an_empty_member_wins_the_lease(world):
    a, b, c = (group := Group(world)).start()
    world.tune(Server, check_leader=lambda *_: None)  # a `follow` that copies whatever it finds
    a.power_off()
    a.disk.wipe()
    b.priority = c.priority = 0
    a.power_on()
    world.run(8)
    b.priority = 100
    group.await_all_following()


@rule("6: the leader is confirmed before it is followed", "P7", swap(Promoter, "_may_follow", lambda *_: True))
def a_member_restarts_and_reads_from_a_server_that_lags(world):
    a, b, c = (group := Group(world)).start()
    stale = dict(group.store.entries)
    a.pause()
    b.priority = 150
    group.expect("b to lead", lambda: group.leader() is b)
    group.await_write()
    c.power_off()
    c.stale_entries = stale
    c.power_on()
    world.run(1)
    b.power_off()
    c.stale_entries = None
    a.resume()
    group.await_write()


@rule("6: a new token stops a follow", "progress", swap(Promoter, "unwanted", None))
def a_follow_hangs(world):
    a, _, c = (group := Group(world)).start()
    c.slow_hooks["follow"] = math.inf
    c.restart_server()
    group.expect("c to run follow", lambda: group.report(c).activity is Activity.JOINING)
    a.power_off()
    group.expect("the lease to lapse", lambda: group.leader() is None)
    group.expect("a new leader", group.leader)


# Rule 7: handovers


@rule("7: a successor catches up before the release", "progress", swap(holding, "CATCH_UP_WAIT", 0))
def a_leader_is_scaled_away_with_the_current_followers(world):
    a, b, c, d, e = (group := Group(world, 5)).start()
    group.transfer(e)
    group.expect("e to lead", lambda: group.leader() is e)
    group.await_all_following()
    fall_behind(group, a, b)
    group.size = 2
    for pod in (c, d, e):
        group.delete_pod(pod)
    world.run(2)
    a.lagging = b.lagging = False
    group.await_write()
    group.expect("the others to leave the keepers", lambda: group.state.keepers == ("a", "b"))


# Rule 8: health, and pods without the hooks


@rule("8: health checks pause during a hook", "progress", swap(Checker, "_is_excused", lambda *_: False))
def promote_restarts_the_server(world):
    group = Group(world, health=Health(port=PORT))
    group.restarting_hooks = ("promote",)
    group.start()


@rule(
    "8: a pod without the hooks cannot lead",
    "progress",
    edit(candidacy, "_roster_objection", "member.lacks_hooks", "False"),
)
def an_old_pod_is_preferred(world):
    a, _, _ = (group := Group(world)).start()
    group.add_pod("d", has_hooks=False).priority = 200
    world.run(2)
    a.power_off()
    group.await_write()


def tell(story, seed=0):
    with World(seed) as world:
        story(world)
        world.run(0)


@pytest.mark.parametrize("name", RULES)
def test_a_story_needs_the_rule(name):
    story, broken, removal = RULES[name]
    tell(story)
    with removal(), pytest.raises(Violation) as violation:
        tell(story)
    assert violation.value.promise == broken
