"""A paused group, with the production agent's election on a simulated store. P1 and P2 are checked all the while."""

from contextlib import contextmanager

import pytest
from msgspec.structs import replace

from tenure.election import candidacy
from tenure.election.core import Lease
from tenure.election.records import Member as Enrolled
from tenure.election.records import Record, Roster, Transfer, decode, encode
from tenure.raft.core.machine import Txn
from tenure.raft.protocol import wire
from tests.simulation.guards import edit, swap
from tests.simulation.members import ELECTION, KEYS, Member, Referee
from tests.simulation.stage import stage
from tests.simulation.world import Violation

LEASE = 1.0
each_seed = pytest.mark.parametrize("seed", range(2))


class PausedGroup:
    """Pods a, b and c, in that order of priority. It is paused while a leads."""

    def __init__(self, scene):
        self.scene, self.referee, self.roster = (
            scene,
            Referee(scene.world),
            Roster(lease_ms=1000, largest_lease_ms=1000),
        )
        self.a, self.b, self.c = (self.add(name, name, 3 - n) for n, name in enumerate("abc"))
        self.leads(self.a)
        self.configure(paused=True)
        scene.run(0.1)

    def add(self, name, uid, priority=1):
        member = Member(self.referee, self.scene.ensemble, name, uid)
        others = [each for each in self.roster.members if each.name != name]
        self.configure(members=(*others, Enrolled(uid=uid, name=name, priority=priority)))
        member.start()
        return member

    def configure(self, **settings):
        self.roster = replace(self.roster, **settings)
        self.put(KEYS.roster, self.roster)

    def edit(self, member, **fields):
        self.configure(members=tuple(replace(m, **fields) if m.uid == member.uid else m for m in self.roster.members))

    def put(self, key, value):
        self.scene.new_leader().request(wire.Propose(1, Txn({}, {key: encode(value)}, [])), lambda _: None)

    @property
    def token(self):
        return decode(self.scene.nodes[0].node.machine.get(KEYS.record(ELECTION))[0], Record).token

    def transfer(self, to=None, token=None):
        self.put(KEYS.transfer(ELECTION), Transfer(token=token or self.token, to=to.uid if to else ""))

    def leads(self, member, after=0):
        """Waits for the next leader, which must be `member`."""
        self.scene.run(4 * LEASE, until=lambda: (leader := self.referee.leader()) and leader.token() > after)
        leader = self.referee.leader()
        self.scene.require(leader is member, f"{leader and leader.name} leads in place of {member.name}")

    def stays_vacant(self):
        self.scene.wait("the tenure to end", lambda: not self.referee.leader())
        self.scene.require(not self.scene.run(4 * LEASE, until=self.referee.leader), "somebody took over")


@contextmanager
def paused_group(seed):
    with stage(seed, nodes=1) as scene:
        yield PausedGroup(scene)


@each_seed
def test_failed_health_checks_end_no_tenure_until_the_group_is_resumed(seed):
    with paused_group(seed) as group:
        token = group.token
        group.a.set_healthy(False)
        group.scene.run(4 * LEASE)
        group.scene.require(group.a.election.snapshot.serving_token(group.a.clock.now()) == token, "its tenure ended")
        group.configure(paused=False)
        group.leads(group.b, after=token)


@each_seed
def test_a_lease_that_ran_out_waits_for_a_healthy_pod_of_the_leaders_name(seed):
    with paused_group(seed) as group:
        token = group.token
        group.a.end()
        group.stays_vacant()
        again = group.add("a", "a again")
        again.set_healthy(False)
        group.stays_vacant()
        again.set_healthy(True)
        group.leads(again, after=token)


@each_seed
def test_a_tenure_that_the_app_ends_comes_back_to_the_same_pod_with_a_new_token(seed):
    with paused_group(seed) as group:
        for _ in range(2):
            token = group.token
            group.a.step_down(to_uid="b")
            group.leads(group.a, after=token)
            group.scene.run(0.1)


@each_seed
@pytest.mark.parametrize("healthy", [True, False])
@pytest.mark.parametrize("way", ["transfer", "terminating", "priority"])
def test_a_planned_handover_goes_ahead_and_the_successor_is_then_kept(seed, way, healthy):
    with paused_group(seed) as group:
        token = group.token
        group.a.set_healthy(healthy)
        if way == "transfer":
            group.transfer()
        else:
            group.edit(group.a, **({"terminating": True} if way == "terminating" else {"priority": 0}))
        group.leads(group.b, after=token)
        group.b.end()
        group.stays_vacant()


@each_seed
def test_a_pod_hands_over_if_its_app_ended_the_tenure_just_before_it_heard_of_its_deletion(seed):
    with paused_group(seed) as group:
        token = group.token
        group.a.set_healthy(False)
        group.a.step_down()
        group.stays_vacant()
        group.edit(group.a, terminating=True)
        group.leads(group.b, after=token)


@each_seed
def test_a_transfer_with_no_live_leader_lets_in_the_member_that_it_names_and_only_for_its_token(seed):
    with paused_group(seed) as group:
        token = group.token
        group.a.end()
        group.transfer(token=token - 1)
        group.stays_vacant()
        group.transfer(to=group.c)
        group.leads(group.c, after=token)


@each_seed
def test_a_transfer_away_from_a_leader_that_is_cut_off_still_waits_for_its_lease(seed):
    with paused_group(seed) as group:
        token = group.token
        group.scene.world.network.split([group.a], group.scene.nodes)
        group.transfer(to=group.c)
        group.leads(group.c, after=token)


@pytest.mark.parametrize("seed", range(6))
def test_the_end_of_a_pause_elects_the_best_member_and_not_the_quickest(seed):
    with paused_group(seed) as group:
        token = group.token
        group.a.end()
        group.edit(group.c, priority=9)
        group.stays_vacant()
        group.configure(paused=False)
        group.leads(group.c, after=token)


@pytest.mark.parametrize("seed", range(6))
def test_no_mix_of_faults_gives_the_lead_to_another_name(seed):
    with paused_group(seed) as group:
        world, members = group.scene.world, [group.a, group.b, group.c]
        for _ in range(15):
            member, fault = world.random.choice([group.a, *members]), world.random.randrange(5)
            if fault == 0:
                member.crash()
                world.after(world.span(0.01, 3), member.start)
            elif fault == 1:
                world.after(world.span(0.01, 3), world.network.split([member], group.scene.nodes))
            elif fault == 2:
                member.step_down()
            else:
                member.set_healthy(fault == 3)
            usurped = world.run(world.span(0.05, 3), until=lambda: group.b.token() or group.c.token())
            group.scene.require(not usurped, "another pod leads")
        world.run(3)
        group.a.set_healthy(True)
        group.leads(group.a)


GUARDS = {
    "excuse for health": (
        edit(candidacy, "assess", "roster.paused", "False"),
        test_failed_health_checks_end_no_tenure_until_the_group_is_resumed,
    ),
    "reservation": (
        swap(Lease, "_is_kept_out", lambda self, record: False),
        test_a_lease_that_ran_out_waits_for_a_healthy_pod_of_the_leaders_name,
    ),
    "reservation of a release": (
        swap(Lease, "pinned", False),
        test_a_tenure_that_the_app_ends_comes_back_to_the_same_pod_with_a_new_token,
    ),
    "second release": (
        swap(Lease, "_must_unreserve", lambda self, record: False),
        test_a_pod_hands_over_if_its_app_ended_the_tenure_just_before_it_heard_of_its_deletion,
    ),
    "token of a transfer": (
        edit(Lease, "_is_kept_out", "self.transfer.token == record.token", "True"),
        test_a_transfer_with_no_live_leader_lets_in_the_member_that_it_names_and_only_for_its_token,
    ),
    "wait for the lease after a transfer": (
        edit(Lease, "_next_request_at", "self._open_at(record)", "0 if self.transfer else self._open_at(record)"),
        test_a_transfer_away_from_a_leader_that_is_cut_off_still_waits_for_its_lease,
    ),
}


@pytest.mark.parametrize("guard", GUARDS)
def test_a_scenario_catches_the_removal_of(guard):
    removal, scenario = GUARDS[guard]
    with removal(), pytest.raises(Violation):
        scenario(0)
