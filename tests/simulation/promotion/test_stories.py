"""Promotion beyond its rules: transfers, a person's overrides, groups with fewer hooks, and hooks that go wrong."""

import math

import pytest
from msgspec.structs import replace

from tenure.election.promotion.admin import accept_data_loss
from tenure.election.promotion.records import Activity
from tenure.election.records import Record, Roster, encode
from tests.simulation.promotion.faults import simulate
from tests.simulation.promotion.group import Group
from tests.simulation.promotion.pods import KEYS
from tests.simulation.promotion.store import Client
from tests.simulation.world import World
from tests.support.replicated_log import Server


@pytest.fixture
def world():
    with World(0) as world:
        yield world
        world.run(0)


@pytest.mark.parametrize("seed", range(20))
def test_no_acknowledged_write_is_lost(seed):
    assert simulate(seed).counts["acknowledged writes"]


def test_a_seed_replays_exactly():
    assert simulate(3).story == simulate(3).story


def accept_loss(group, pod):
    """As the operator does for `tenure transfer --accept-data-loss`."""
    token = group.read(KEYS.record("main"), Record).token
    pod.do(lambda: pod.process.spawn(accept_data_loss(Client(pod, group.store), KEYS, token, pod.uid)))
    group.world.run(0.1)
    group.transfer(pod)


def test_a_transfer_waits_for_no_timer(world):
    _, b, _ = (group := Group(world)).start()
    group.longest_hook = 0.0021
    group.transfer(b)
    assert world.run(0.1, until=lambda: group.leader() is b)
    assert world.run(0.05, until=lambda: all(pod.server.source == b.address for pod in group.living if pod is not b))


def test_a_successor_reads_its_position_once_between_demote_and_promote(world):
    a, b, _ = (group := Group(world)).start()
    a.slow_hooks["demote"] = 0.1
    group.transfer(b)
    assert world.run(1, until=lambda: group.leader() is None)
    a.server.append("the last write")
    world.run(0.05)
    b.server.replicate()
    assert world.run(1, until=lambda: not a.server.primary)
    calls, run_hook = [], b.server.run_hook
    b.server.run_hook = lambda name, *arguments: calls.append(name) or run_hook(name, *arguments)
    assert world.run(1, until=lambda: b.server.primary)
    assert calls == ["position", "promote"]


def test_an_idle_group_writes_nothing_about_promotion(world):
    (group := Group(world)).start()
    group.writing = False
    world.run(20)
    before = {key: entry for key, entry in group.store.entries.items() if key.startswith(KEYS.promotion)}
    world.run(60)
    assert len(before) == 4
    assert before.items() <= group.store.entries.items()


def test_a_transfer_to_a_member_that_lags_is_called_off_while_the_leader_serves(world):
    a, _, c = (group := Group(world)).start()
    token, c.lagging = a.gate_token(), True
    world.run(1)
    group.transfer(c)
    assert not world.run(11, until=lambda: a.gate_token() != token)
    assert (group.state.called_off_count, group.state.target) == (1, None)
    assert "c has not caught up" in group.state.called_off
    c.lagging = False
    group.transfer(c)
    group.expect("c to lead", lambda: group.leader() is c)


def test_a_transfer_is_called_off_after_demote_too(world):
    a, _, c = (group := Group(world)).start()
    token, a.slow_hooks["demote"] = a.gate_token(), 0.5
    group.transfer(c)
    assert world.run(5, until=lambda: group.leader() is None)
    c.lagging = True
    a.server.append("too late for c")
    group.expect("a leader", group.leader)
    assert (group.leader(), a.gate_token(), group.state.called_off_count) == (a, token + 1, 1)


def test_a_leader_that_must_go_releases_though_nobody_has_caught_up(world):
    a, b, c = (group := Group(world, copies=1)).start()
    b.lagging = c.lagging = True
    world.run(1)
    group.delete_pod(a)
    group.expect("a to go", lambda: a.gone, within=6)
    group.expect("status to say why nobody leads", lambda: group.state.blocked)
    assert "a is further ahead and cannot lead" in group.state.blocked.reason


@pytest.mark.parametrize("chosen", "cd")  # one of them holds the lease, and the other does not
def test_a_person_accepts_a_loss_once(world, chosen):
    a, b, c, d = (group := Group(world, 4)).start()
    c.lagging = d.lagging = True
    world.run(1)
    group.destroy_pod(a)
    b.power_off()
    group.size = 0
    group.expect("status to say why nobody leads", lambda: group.state.blocked)
    assert group.state.blocked.missing == ("a", "b")
    group.promised = c.lagging = d.lagging = False
    accept_loss(group, group.pods[chosen])
    group.await_write()
    assert group.leader() is group.pods[chosen]
    assert "--accept-data-loss" in group.state.warning
    assert (group.state.accepted_loss, group.state.keepers) == ("", ("b", "c", "d"))
    b.power_on()
    group.await_all_following()


def test_a_person_moves_a_live_leader_to_a_member_that_lags(world):
    _, _, c = (group := Group(world)).start()
    c.lagging, group.promised = True, False
    world.run(1)
    accept_loss(group, c)
    group.expect("c to lead", lambda: group.leader() is c, within=1)


def test_a_person_says_that_a_pod_is_gone(world):
    *_, d = (group := Group(world, 4)).start()
    group.size = 3
    group.destroy_pod(d)
    world.run(5)
    assert "d" in group.state.keepers
    group.forgotten = "c", "d"
    group.expect("d to leave the keepers", lambda: group.state.keepers == ("a", "b", "c"))


def test_a_paused_leader_that_returns_empty_waits_for_a_transfer(world):
    a, b, _ = (group := Group(world)).start()
    group.paused = True
    world.run(1)
    a.stop_server()
    a.disk.wipe()
    a.start_server()
    group.expect("status to say why nobody leads", lambda: group.state.blocked)
    assert "paused" in group.state.blocked.reason
    token = group.state.token
    world.run(5)
    assert (group.leader(), group.state.token) == (None, token)
    group.transfer(b)
    group.await_all_following()


def test_tokens_climb_above_the_data_after_the_store_is_rolled_back(world):
    pods = (group := Group(world)).start()
    backup = {key: entry.value for key, entry in group.store.entries.items()}
    for pod in pods[1:] * 2:
        group.transfer(pod)
        group.expect("the transfer", lambda pod=pod: group.leader() is pod)
        group.await_all_following()
    for pod in pods:
        pod.crash()
    group.store.restore(backup)
    for pod in pods:
        pod.start()
    group.await_all_following()


def test_data_from_another_group_is_neither_promoted_nor_overwritten_unasked(world):
    group = Group(world)
    group.disks["c"].log, group.disks["c"].whole = [(2**60, "foreign")], True
    a, *_ = (group.add_pod(name) for name in group.names)
    group.expect("status to say why nobody leads", lambda: group.state.blocked)
    assert f"c has the epoch {2**60}" in group.state.blocked.reason
    accept_loss(group, a)
    group.await_all_following()


def test_a_member_with_no_exact_position_can_lead_but_vouches_for_nobody(world):
    a, b, c = (group := Group(world)).start()
    world.run(1)
    floor, c.lagging, c.priority = len(b.disk.log), True, 150
    group.expect("c to stop at that position", lambda: len(c.disk.log) <= floor)
    world.run(1)
    a.power_off()
    b.restart_server()
    exact, epoch = b.server.position, b.disk.epoch
    b.server.position = lambda *_: exact() if b.server.primary else f"{epoch} 1+"
    world.run(8)
    assert group.leader() is None
    b.server.position = lambda *_: exact() if b.server.primary else f"{epoch} {floor}+"
    group.expect("b to lead", lambda: group.leader() is b)


def test_without_copies_the_most_advanced_member_that_answers_leads(world):
    a, b, c = (group := Group(world, copies=0)).start()
    assert group.state.keepers == ()
    c.lagging, c.priority = True, 150
    world.run(1)
    a.power_off()
    group.expect("b to lead", lambda: group.leader() is b, within=4)
    b.power_off()
    group.expect("c to lead alone", lambda: group.leader() is c, within=4)


def test_without_copies_an_empty_member_gives_the_others_time_to_start(world):
    a, b, c = (group := Group(world, copies=0)).start()
    for pod in (a, b, c):
        pod.power_off()
    c.disk.wipe()
    c.power_on()
    world.run(15)
    assert group.leader() is None
    b.power_on()
    group.expect("b to lead", lambda: group.leader() is b, within=4)


def test_without_position_the_hooks_only_run(world):
    a, b, c = (group := Group(world, copies=0, without=["position"])).start()
    c.lagging = True
    group.transfer(c)
    assert world.run(1, until=lambda: group.leader() is c)
    assert (c.server.primary, a.server.primary) == (True, False)
    group.expect("the others to follow", lambda: a.server.source == b.server.source == c.address)
    assert not world.counts["position hooks"]


def test_hooks_are_added_to_running_agents_and_removed_again(world):
    group = Group(world, copies=0)
    hooks, group.hooks = group.hooks, {}
    for name in group.names:
        group.add_pod(name)
    group.expect("a leader", group.leader)
    leader = group.leader()
    assert not leader.server.primary
    group.hooks = hooks
    group.await_all_following()
    assert group.leader() is leader
    token, group.hooks = leader.gate_token(), {}
    world.run(1)
    assert leader.gate_token() == token
    before = world.counts.copy()
    group.transfer()
    group.expect("another leader", lambda: group.leader() not in (None, leader))
    assert {name for name in world.counts - before if "hooks" in name} == set()


def test_a_roster_from_an_operator_that_knows_no_hooks_promotes_nobody_without_them(world):
    a, b, c = (group := Group(world)).start()
    c.lagging, c.priority = True, 150
    world.run(1)
    group.operator_down = True
    group.store.commit({}, {KEYS.roster: encode(replace(group.read(KEYS.roster, Roster), hooks=None))})
    c.crash()
    c.start()
    assert not world.run(1, until=lambda: group.leader() is not a)
    a.power_off()
    world.run(8)
    assert group.leader() is None
    group.operator_down = False
    group.expect("b to lead", lambda: group.leader() is b)


@pytest.mark.parametrize(
    ("hook", "behaviour", "message"),
    [
        ("position", lambda *_: "ERROR 12 34", "printed 'ERROR 12 34'"),
        ("position", lambda *_: "", "printed nothing"),
        ("position", math.inf, "timed out after 2s"),
        ("promote", lambda *_: "", "not the epoch"),
        ("promote", math.inf, "timed out after 5s"),
    ],
)
def test_a_member_whose_hook_goes_wrong_does_not_lead(world, hook, behaviour, message):
    a, b, c = (group := Group(world, copies=3)).start()
    group.writing, c.priority = False, 150
    world.run(0.5)
    if callable(behaviour):
        setattr(c.server, hook, behaviour)
    else:
        c.slow_hooks[hook] = behaviour
    a.power_off()
    world.run(15, until=lambda: group.leader() in (b, c))
    assert group.leader() is b
    group.expect("the error to be reported", lambda: group.report(c).error)
    assert (group.report(c).error.hook, message in group.report(c).error.message) == (hook, True)


def test_a_position_that_echoes_the_token_is_named_and_spends_no_tokens(world):
    world.tune(Server, position=lambda _server, token, _address: f"{token} 1")
    group = Group(world)
    for name in group.names:
        group.add_pod(name)
    group.expect("status to say why nobody leads", lambda: group.state.blocked)
    token = group.state.token
    world.run(5)
    assert "gives the present token as its epoch" in group.state.blocked.reason
    assert (group.leader(), group.state.token) == (None, token)


def test_a_promote_that_writes_no_epoch_is_tried_less_and_less_often(world):
    world.tune(Server, promote=lambda *_: None)
    (group := Group(world, 1, copies=1)).add_pod("a")
    world.run(60)
    assert (world.counts["promote hooks"], world.counts["promotions"]) == (6, 0)
    assert (group.state.served_token, group.state.warning) == (0, "")


def test_a_hook_that_fails_is_retried_with_a_back_off(world):
    _, _, c = (group := Group(world)).start()
    c.broken_hooks.add("follow")
    c.restart_server()
    before = world.counts["follow hooks"]
    world.run(30)
    assert 8 < world.counts["follow hooks"] - before < 15
    assert (group.report(c).activity, group.report(c).error.hook) == (Activity.JOINING, "follow")
    c.broken_hooks.clear()
    group.await_all_following()
    assert group.report(c).error is None


def test_a_follow_that_kept_failing_does_not_delay_the_next_leader(world):
    a, b, c = (group := Group(world)).start()
    c.broken_hooks.add("follow")
    c.restart_server()
    world.run(12)
    c.broken_hooks.clear()
    group.transfer(b)
    assert world.run(0.5, until=lambda: c.server.source == a.server.source == b.address)


def test_a_failover_does_not_wait_for_a_sick_leaders_demote(world):
    a, _, _ = (group := Group(world)).start()
    a.broken_hooks.add("position")
    a.slow_hooks["demote"] = math.inf
    group.expect("a to stop leading", lambda: group.leader() is not a, within=5)
    group.await_write(within=1)


def test_a_leader_whose_position_falls_has_restarted(world):
    a, _, _ = (group := Group(world)).start()
    world.run(1)
    a.disk.wipe()
    a.server = Server(a.disk, a.server.find)  # and no runner tells the agent
    group.await_all_following()
    assert group.leader() is not a
