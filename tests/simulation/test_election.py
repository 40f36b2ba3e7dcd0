"""The election at moments that random faults seldom meet."""

import asyncio
from functools import partial

import pytest

from tenure.election.admin import request_transfer
from tenure.election.fencing import StaleToken, fenced_txn
from tenure.election.phase import HANDOVER, Phase, Step
from tenure.election.records import Member as Enrolled
from tenure.election.records import Record, Roster, State, decode, encode
from tenure.election.steps import SHUT_TIMEOUT
from tenure.raft.core.machine import Txn
from tenure.raft.protocol import wire
from tests.simulation.api_server import GROUP, GROUPS
from tests.simulation.members import ELECTION, FENCED, KEYS, Member, Referee
from tests.simulation.stage import routed_group, stage

LEASE = 2.0
each_seed = pytest.mark.parametrize("seed", range(4))


def enrol(s, **priorities):
    """Members that are on the roster and have yet to start."""
    members = tuple(Enrolled(uid=name, name=name, priority=priority) for name, priority in priorities.items())
    roster = encode(Roster(members=members, lease_ms=int(LEASE * 1000)))
    s.new_leader().request(wire.Propose(1, Txn({}, {KEYS.roster: roster}, [])), lambda _: None)
    referee = Referee(s.world)
    return [Member(referee, s.ensemble, name, name) for name in priorities]


def stored(s):
    item = s.nodes[0].node.machine.get(KEYS.record(ELECTION))
    return item and decode(item[0], Record)


def begin(member, work):
    """The task, which runs in the member's agent."""
    tasks = []
    member.do(lambda: tasks.append(member.process.create_task(work)))
    return tasks[0]


@each_seed
def test_a_shorter_lease_binds_even_if_its_reply_is_lost(seed):
    with routed_group(seed, lease_ms=5000) as (world, system, *_):
        leader, (node,) = system.referee.leader(), system.ensemble.nodes

        def stored_lease_ms():
            return decode(node.node.machine.get(KEYS.record(ELECTION))[0], Record).lease_ms

        system.api.edit(GROUPS, GROUP, lease_ms=1000)
        world.expect("the shorter lease to commit", lambda: stored_lease_ms() == 1000, within=8)
        world.network.cut([node], [leader])
        world.expect("a successor", lambda: any(m.token() for m in system.members if m is not leader), within=3)


@each_seed
def test_a_member_that_hears_of_its_win_after_the_lease_never_leads_and_is_fenced(seed):
    with stage(seed) as s:
        a, b = enrol(s, a=100, b=100)
        a.start()
        s.wait("A's claim to commit", lambda: (record := stored(s)) and record.holder, within=5)
        won, mend = stored(s).token, s.world.network.cut(s.nodes, [a])
        b.start()
        s.wait("a leader", lambda: a.token() or b.token())
        s.require(b.token(), "A heard of its win in time")
        mend()
        s.require(not s.run(LEASE, until=a.token), "A leads on the late reply")
        write = begin(a, fenced_txn(a.membership.store, KEYS, ELECTION, won, {}, {FENCED: b"%d" % won}))
        s.wait("the store's answer", write.done)
        assert isinstance(write.exception(), StaleToken)


@each_seed
@pytest.mark.parametrize("acquired", [False, True], ids=["before it acquires", "once it has acquired"])
def test_a_successor_that_dies_is_replaced_and_never_by_a_member_of_priority_0(seed, acquired):
    with stage(seed) as s:
        a, b, c, never = enrol(s, a=100, b=100, c=100, never=0)
        a.start()
        s.wait("A to lead", a.token, within=5)
        for member in b, c, never:
            member.start()
        s.run(0.5)
        begin(a, request_transfer(a.membership.store, KEYS, ELECTION, a.token(), b.uid))
        s.wait("the release to B", lambda: (stored(s).state, stored(s).successor) == (State.RELEASED, b.uid))
        if acquired:
            s.wait("B to lead", b.token)
        b.end()
        # The lease is counted from when the others see B's claim, and then their own has to commit.
        s.wait("another member to lead", lambda: a.token() or c.token(), within=LEASE + 0.05 if acquired else 1)
        a.end()
        c.end()
        s.require(not s.run(3 * LEASE, until=never.token), "the member of priority 0 leads")


@each_seed
@pytest.mark.parametrize("seconds", [0.42, 0.75])
def test_a_tenure_starts_and_holds_while_the_store_answers_in_time_for_its_deadline(seed, seconds):
    with stage(seed, nodes=1) as s:
        a, b = enrol(s, a=100, b=100)
        a.start()
        s.wait("A to lead", a.token, within=5)
        b.start()
        s.world.network.lags |= {(s.nodes[0], member): seconds for member in (a, b)}
        token = a.token()
        s.require(not s.run(10, until=lambda: a.token() != token), "the tenure ended")
        a.end()
        s.wait("B to lead", b.token, within=LEASE + 3 * seconds)
        s.require(b.token() == token + 1, "a token was spent in vain")
        s.require(not s.run(10, until=lambda: b.token() != token + 1), "the new tenure ended")


def note_steps(member, **seconds):
    """Returns the list that each step will be added to as it begins, with the phase then."""
    steps = []

    async def act(step, token):
        steps.append((step, member.election.phase))
        await asyncio.sleep(seconds.get(step.name.lower(), 0.01))

    for step in Step:
        member.election.add_step(step, partial(act, step))
    return steps


def test_a_tenure_goes_through_its_steps_in_order_and_is_renewed_through_long_ones():
    with stage(0, nodes=1) as s:
        a, b = enrol(s, a=100, b=100)
        a.start()
        steps = note_steps(a, promote=5, grace=10)
        s.wait("A to hold the lease", a.token, within=5)
        token = a.token()
        b.start()
        assert not s.run(4.9, until=lambda: a.election.snapshot.acting_token(a.clock.now()))
        s.wait("A to serve", lambda: a.election.snapshot.serving_token(a.clock.now()) == token, within=0.2)
        leaving = begin(a, a.election.step_down("it was asked to"))
        assert not s.run(10, until=lambda: a.token() != token or leaving.done())
        s.wait("the release", leaving.done, within=0.5)
        assert steps == [(Step.PROMOTE, Phase.PROMOTING), (Step.START, Phase.PROMOTING), *HANDOVER]
        s.wait("B to lead", b.token, within=0.1)


def test_a_member_whose_promotion_fails_never_serves_and_hands_over(monkeypatch):
    monkeypatch.setattr("tenure.election.steps.log.disabled", True)  # the simulator fails on a logged exception

    async def fail(token):
        raise OSError("the hook failed")

    with stage(0, nodes=1) as s:
        a, b = enrol(s, a=100, b=50)
        a.start()
        b.start()
        steps = note_steps(a)
        a.election.add_step(Step.PROMOTE, fail)
        s.wait("B to lead", b.token, within=5)
        assert [step for step, _ in steps] == [Step.PROMOTE, Step.SHUT, Step.DEMOTE, Step.CATCH_UP]
        assert stored(s).cause == "its promotion failed"


def test_the_lease_of_a_gate_that_does_not_confirm_is_not_released_and_lapses():
    with stage(0, nodes=1) as s:
        a, b = enrol(s, a=100, b=100)
        a.start()
        s.wait("A to lead", a.token, within=5)
        b.start()
        a.gate_stalled = True
        a.step_down()
        s.wait("the gate to be asked", lambda: a.election.snapshot.phase is Phase.DEMOTING)
        s.run(SHUT_TIMEOUT + 0.05)
        deadline = a.election.snapshot.deadline
        s.wait("the tenure to end", lambda: not a.token(), within=LEASE)
        assert (a.clock.now(), stored(s).state) == (pytest.approx(deadline, abs=0.01), State.HELD)
        s.wait("B to lead", b.token, within=LEASE)


def test_steps_are_cancelled_when_the_lease_is_lost():
    with stage(0, nodes=1) as s:
        (a,) = enrol(s, a=100)
        a.start()
        steps = note_steps(a, drain=5)
        s.wait("A to serve", lambda: a.election.snapshot.phase is Phase.SERVING, within=5)
        a.step_down()
        mend = s.cut([a], s.nodes)
        s.wait("the lease to lapse", lambda: not a.token())
        mend()
        s.run(8)
        assert [step for step, _ in steps] == [Step.PROMOTE, Step.START, Step.DRAIN, Step.PROMOTE, Step.START]
        assert a.election.snapshot.phase is Phase.SERVING
