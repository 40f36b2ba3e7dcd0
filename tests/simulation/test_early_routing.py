"""Slices that move to a standby on suspicion, with two operator replicas, and each guard of that taken out."""

import pytest

from tenure.controller.groups.routing import core as routing
from tenure.controller.groups.routing import suspicion
from tenure.controller.groups.routing.suspicion import Suspicion
from tests.simulation.api_server import PODS, SLICES, Slice
from tests.simulation.guards import edit, swap
from tests.simulation.members import ELECTION, KEYS
from tests.simulation.stage import routed_group
from tests.simulation.world import Violation

LEASE = 2.0
each_seed = pytest.mark.parametrize("seed", range(3))


def group(seed):
    return routed_group(seed, lease_ms=int(LEASE * 1000))


def routed_to(system, name="billing-leader"):
    pod = system.api.objects[SLICES][name].pod
    return next((member for member in system.members if pod and member.uid == pod.uid), None)


def hide(system, member):
    """From the store and from the operators. Returns what ends that."""
    return system.world.network.split([member], [*system.ensemble.nodes, *system.operators])


def await_detour(world, system):
    leader = system.referee.leader()
    mend = hide(system, leader)
    world.expect("a detour", lambda: routed_to(system) not in (leader, None), within=0.45 * LEASE)
    return leader, mend


def expect_no_write(world, seconds):
    before = world.counts["API writes"]
    world.run(seconds)
    world.check(world.counts["API writes"] == before, "quiet", "an operator wrote to the API server")


@each_seed
def test_slices_leave_a_dead_leader_early_and_its_label_goes_before_any_is_written_again(seed):
    with group(seed) as (world, system, *_):
        for member in system.members:
            member.clock.set_rate(1.0)  # or one with a fast clock would beat the likely successor
        system.api.put(SLICES, "users-service", Slice("", system.api.group.status.mark, intact=False))
        world.expect("the route of the user's Service", system.is_routed, within=1)
        expect_no_write(world, 2 * LEASE)
        labelled = system.api.labelled()
        leader, mend = await_detour(world, system)
        world.run(0.1)
        slices, standby = dict(system.api.objects[SLICES]), routed_to(system)
        assert routed_to(system, "users-service") is standby and system.api.labelled() == labelled

        world.expect("the label to go", lambda: not system.api.labelled(), within=LEASE)
        world.run(0.2)
        assert system.referee.leader() is standby is not leader and system.api.objects[SLICES] == slices
        world.expect("the marks, status and label", system.is_routed, within=0.5)
        mend()


@each_seed
def test_the_next_renewal_brings_the_route_back_even_if_the_suspecting_replica_has_died(seed):
    with group(seed) as (world, system, one, two):
        status = system.api.group.status
        two.deaf.add(KEYS.record(ELECTION))
        leader, mend = await_detour(world, system)
        one.crash()
        two.deaf.clear()
        mend()
        world.expect("the route to come back", lambda: routed_to(system) is leader, within=LEASE)
        assert system.api.group.status == status and system.is_routed()
        expect_no_write(world, 2 * LEASE)


@each_seed
def test_a_stale_suspicion_cannot_undo_the_renewal_that_answered_it(seed):
    with group(seed) as (world, system, _, two):
        leader, mend = await_detour(world, system)
        world.expect("both to suspect", lambda: two.tracker.suspicion.sighting.standby, within=0.1)
        two.deaf.add(KEYS.record(ELECTION))
        mend()
        world.expect("the route to come back", lambda: routed_to(system) is leader, within=LEASE)
        expect_no_write(world, 1.0)


@each_seed
def test_a_replica_that_is_cut_off_or_whose_leader_answers_moves_nothing(seed):
    with group(seed) as (world, system, one, _):
        leader = system.referee.leader()
        mend = world.network.split([one], [leader, *system.ensemble.nodes])
        expect_no_write(world, 2 * LEASE)
        mend()
        world.run(1.0)
        mend = world.network.split([leader], system.ensemble.nodes)
        expect_no_write(world, 0.6 * LEASE)
        mend()


@each_seed
def test_a_successor_that_died_with_the_leader_is_passed_over(seed):
    with group(seed) as (world, system, *_):
        leader = system.referee.leader()
        likely, other = sorted(set(system.members) - {leader}, key=lambda member: member.election.candidacy.rank)
        mends = [hide(system, leader), hide(system, likely)]
        world.expect("a detour", lambda: routed_to(system) is not leader, within=0.5 * LEASE)
        assert routed_to(system) is other
        for mend in mends:
            mend()


@each_seed
def test_a_standby_whose_pod_goes_leaves_the_slice(seed):
    with group(seed) as (world, system, *_):
        leader, mend = await_detour(world, system)
        system.api.put(PODS, system.end_pod(routed_to(system)), None)
        world.expect("the repair", lambda: routed_to(system) is leader, within=0.2)
        mend()


@each_seed
def test_a_replica_of_the_last_release_undoes_a_detour_once_and_both_route_the_next_tenure(seed):
    with group(seed) as (world, system, one, old):
        old.routes_early = False
        leader, mend = await_detour(world, system)
        world.expect("the old replica's repair", lambda: routed_to(system) is leader, within=0.2)
        expect_no_write(world, 0.4 * LEASE)
        one.crash()
        world.expect("the next route", lambda: system.is_routed() and routed_to(system) is not leader, within=LEASE)
        # It has left the last tenure's suspicion on the slice.
        one.start()
        mend()
        expect_no_write(world, LEASE)


@each_seed
@pytest.mark.parametrize("restarts", [False, True], ids=["same replicas", "restarted replica"])
def test_slices_return_to_the_leader_from_a_standby_that_is_cut_off_with_every_replica(seed, restarts):
    with group(seed) as (world, system, one, two):
        leader = system.referee.leader()
        standby, other = sorted(set(system.members) - {leader}, key=lambda member: member.election.candidacy.rank)
        mend = world.network.split([one, two, standby], [leader, other, *system.ensemble.nodes])
        world.expect("a detour", lambda: routed_to(system) is standby, within=0.5 * LEASE)
        if restarts:
            one.crash()
            two.crash()
            one.start()
        world.expect("the route to come back", lambda: routed_to(system) is leader, within=LEASE + 5)
        world.run(2 * LEASE)
        assert routed_to(system) is system.referee.leader() is leader
        mend()


@each_seed
def test_a_replica_without_the_store_leaves_the_slices_on_a_standby_that_knows_the_successor(seed):
    with group(seed) as (world, system, one, two):
        two.crash()
        leader, mend = await_detour(world, system)
        reconnect = world.network.split([one], system.ensemble.nodes)
        standby = routed_to(system)
        world.run(LEASE + 8)
        assert one.tracker.in_doubt
        world.check(routed_to(system) is standby is not leader, "progress", "the slices are back on the dead leader")
        reconnect()
        mend()


CUT_OFF = test_a_replica_that_is_cut_off_or_whose_leader_answers_moves_nothing
GUARDS = {
    "order of pulses": (
        swap(routing, "_pulse_is_behind", lambda each, pulse: each.pulse != pulse),
        "P4",
        test_a_stale_suspicion_cannot_undo_the_renewal_that_answered_it,
    ),
    "question to the leader": (edit(Suspicion, "_investigate", "if silent and", "if"), "quiet", CUT_OFF),
    "standby's own count of renewals": (
        edit(Suspicion, "_find_standby", "answer.renewals > self.sighting.renewals", "False"),
        "quiet",
        CUT_OFF,
    ),
    "question whether a standby knows a later tenure": (
        edit(suspicion, "find_stranded", " and answer.renewals is not None", ""),
        "progress",
        test_a_replica_without_the_store_leaves_the_slices_on_a_standby_that_knows_the_successor,
    ),
}


@pytest.mark.parametrize("guard", GUARDS)
def test_the_simulator_catches_the_removal_of_the(guard):
    remove, promise, scenario = GUARDS[guard]
    with remove(), pytest.raises(Violation) as caught:
        scenario(0)
    assert caught.value.promise == promise
