"""The gate keeps its promises under random faults, and with any one of its guards taken out it does not."""

import asyncio
from collections import Counter
from functools import partial
from unittest import mock

import pytest

from tenure.agent.gate.core.connection import Connection
from tenure.agent.gate.core.gate import Gate
from tenure.agent.gate.core.guard import LeaseGuard
from tenure.agent.gate.core.parsed_connection import ParsedConnection
from tenure.agent.gate.core.states import TRANSITIONS, ConnectionState, Move
from tenure.agent.gate.steps import GateSteps
from tenure.election.phase import Phase, Step
from tests.simulation.gate_ends import SimulatedEnd
from tests.simulation.gates import HTTP_PORT, PORT, GateEnd, gated_group, simulate
from tests.simulation.guards import edit, swap
from tests.simulation.world import Violation

SEARCH = 60


@pytest.mark.parametrize("port", [PORT, HTTP_PORT], ids=["TCP", "HTTP"])
def test_random_faults_break_no_promise(port):
    counts = sum((simulate(seed, port=port).world.counts for seed in range(10)), Counter())
    assert min(counts["tenures"], counts["links"] / 10, counts["answers"] / 10) > 20, "the runs did too little"


@pytest.mark.parametrize("seed", range(2))
def test_planned_handovers_fail_no_client_that_asks_once(seed):
    clients = simulate(seed, {"step_down": 1}).clients
    assert {client.outcome for client in clients if client.kind in ("single", "half-close")} == {"answered"}


@pytest.mark.parametrize("seed", range(2))
def test_planned_handovers_fail_no_http_request_on_a_kept_connection(seed):
    assert {client.outcome for client in simulate(seed, {"step_down": 1}, port=HTTP_PORT).clients} == {"answered"}


def raw_client(group, member, data):
    """Sends once, and records how its connection ends."""
    front, ended = GateEnd(member).join(SimulatedEnd(group.outside)), []
    front.peer.owner = mock.Mock(half_closed=lambda _: ended.append("closed"), lost=lambda *_: ended.append("reset"))
    member.traffic.do(member.accept, front)
    if data:
        front.peer.write(data)
    group.world.run(0.3)
    return ended


def test_unfinished_heads_share_a_limit_and_a_small_request_always_has_room():
    with gated_group(0, port=HTTP_PORT) as group:
        leader, head = group.leader(), b"GET /large HTTP/1.1\r\nX: ".ljust(6000, b"a")
        leader.capacity.max_held_bytes = 10_000
        assert [raw_client(group, leader, data) for data in (head, head, head[:4090])] == [[], ["reset"], []]
        assert leader.capacity.held_bytes == 10_090
        leader.traffic.do(leader.gate.reset_all)
        assert leader.capacity.held_bytes == 0


def test_a_connection_between_requests_outlasts_a_lost_lease_and_is_closed_cleanly_if_it_stays_silent():
    with mock.patch("tenure.agent.gate.core.gate.PARKED_FOR", 3.0), gated_group(0, port=HTTP_PORT) as group:
        leader = group.leader()
        ended = raw_client(group, leader, b"GET /once HTTP/1.1\r\n\r\n")
        group.world.network.split([leader], group.ensemble.nodes)
        group.world.run(2.0)
        assert [each.state for each in leader.gate.connections] == [ConnectionState.RESTING] and not ended
        group.world.expect("the close", lambda: ended == ["closed"] and not leader.capacity.connections, within=3)


@pytest.mark.parametrize("earlier", [b"", b"GET /earlier HTTP/1.1\r\n\r\n"], ids=["new", "kept"])
def test_a_request_is_not_lost_if_the_lease_ends_between_two_checks_of_its_read(earlier):
    with gated_group(0, port=HTTP_PORT) as group:
        leader = group.leader()
        ended = raw_client(group, leader, earlier)
        (connection,), guard, ask = leader.gate.connections, leader.gate.guard, LeaseGuard.serving_token

        def expire_after_the_answer(self, now):
            if (token := ask(self, now)) and self is guard:
                self.acting_token(float("inf"))
            return token

        def read():
            with mock.patch.object(LeaseGuard, "serving_token", expire_after_the_answer):
                connection.received(connection.front, b"GET /late HTTP/1.1\r\n\r\n")

        leader.traffic.do(read)
        group.world.expect("the request", lambda: len(group.requests_run) == 1 + bool(earlier), within=4)
        assert "reset" not in ended


def slow_handover(group, step, seconds):
    """Begins one in which `step` takes that long, and has a client of each member wait for it."""
    for member in group.members:
        member.election.add_step(step, lambda _: asyncio.sleep(seconds))
    leader = group.leader()
    leader.do(lambda: leader.process.spawn(leader.election.step_down("the simulator said so")))
    group.world.run(0.2)
    return [raw_client(group, member, b"GET /%d HTTP/1.1\r\n\r\n" % n) for n, member in enumerate(group.members)]


@pytest.mark.parametrize("step", [Step.GRACE, Step.CATCH_UP, Step.PROMOTE])
def test_connections_wait_for_as_long_as_a_holder_takes_to_stop_or_start(step):
    with gated_group(0, port=HTTP_PORT) as group:
        slow_handover(group, step, 12.0)
        group.world.run(10.0)
        assert group.leader().election.snapshot.phase is not Phase.SERVING and not group.requests_run
        group.world.expect("the requests", lambda: len(group.requests_run) == 3, within=2)


def test_that_wait_has_a_limit_and_is_soon_over_if_no_member_renews_the_lease():
    with mock.patch("tenure.agent.gate.core.patience.LONGEST_HOLD", 8.0), gated_group(0, port=HTTP_PORT) as group:
        ended = slow_handover(group, Step.PROMOTE, 60.0)
        group.world.run(6.0)
        assert ended == [[]] * 3
        group.world.expect("the limit", lambda: ended == [["reset"]] * 3, within=2.5)
    with gated_group(0, port=HTTP_PORT) as group:
        ended = slow_handover(group, Step.GRACE, 60.0)
        group.world.network.split(group.members, group.ensemble.nodes)
        group.world.expect("the usual limit", lambda: ended == [["reset"]] * 3, within=4.5)


def test_a_seed_replays_exactly():
    assert simulate(7).world.story == simulate(7).world.story


def renewal_published_late(seed):
    """The election accepts a renewal in time, and is paused before it publishes the new deadline."""
    with gated_group(seed) as group:
        world, leader = group.world, group.leader()
        world.run(0.1)
        token, guard, deadline = leader.token(), leader.gate.guard, leader.election.snapshot.deadline
        world.expect("a renewal", lambda: leader.election.snapshot.deadline > deadline, within=1)
        renewed = leader.election.snapshot
        with mock.patch.object(leader.election, "snapshot", type(renewed)(token, 0.0, renewed.phase, renewed.record)):
            leader.pause()
            leader.traffic.do(guard.acting_token, leader.clock.now())
        world.check(guard.acting_token(leader.clock.now()) is None, "P2", f"the gate opens again for {token}")
        leader.resume()
        world.expect("another tenure", lambda: group.leader() and group.leader().token() > token, within=5)


@pytest.mark.parametrize("seed", range(2))
def test_a_gate_that_saw_its_deadline_pass_stays_shut_and_its_tenure_ends(seed):
    renewal_published_late(seed)


async def _confirm_at_once(self, token):
    self._call_on_gate(lambda: self.gate.shut(token))


def under(port=PORT, **rates):
    return partial(simulate, rates=rates, port=port)


LEASE_CHECK = "self.state is _SERVING and gate.guard.acting_token(now) != self.token"
ANY_TOKEN = "self.state is _SERVING and gate.guard.acting_token(now) is None"
# Each guard, with how it is removed, the promise that then breaks, and the faults that show it.
GUARDS = {
    "comparison with the clock": (
        edit(LeaseGuard, "acting_token", "now >= snapshot.deadline", "False"),
        "P3",
        under(pause_main_thread=1),
    ),
    "check of each read": (edit(Connection, "received", LEASE_CHECK, "False"), "P3", under(pause_agent=1)),
    "check of a half-close": (edit(Connection, "half_closed", LEASE_CHECK, "False"), "P3", under(pause_agent=1)),
    "comparison of tokens": (
        edit(Connection, "received", LEASE_CHECK, ANY_TOKEN),
        "P3",
        partial(simulate, rates={"pause_traffic_thread": 1, "step_down": 1, "isolate": 0.5}, members=1),
    ),
    "refusal of new work in a drain": (
        swap(LeaseGuard, "serving_token", LeaseGuard.acting_token),
        "drain",
        under(step_down=1),
    ),
    "memory of a deadline that passed": (
        edit(LeaseGuard, "acting_token", " or token <= self.shut_token", ""),
        "P2",
        renewal_published_late,
    ),
    "end of a tenure that the gate has shut": (
        swap(GateSteps, "_end_tenure", lambda self, token: None),
        "progress",
        renewal_published_late,
    ),
    "wait for the gate's confirmation": (
        swap(GateSteps, "_shut", _confirm_at_once),
        "shut",
        under(step_down_with_a_stalled_gate=0.5),
    ),
    "cut of quiet connections when a tenure ends": (
        edit(Gate, "refresh", "connection.token != acting", "False"),
        "shut",
        under(isolate=1),
    ),
    "doubt about offered bytes": (
        lambda: mock.patch.dict(TRANSITIONS[ConnectionState.OFFERED], {Move.DETACH: ConnectionState.HELD}),
        "once",
        under(break_links=10),
    ),
    "reset of a connection that only seems idle": (
        edit(Connection, "close_idle", "self.front.reset_when_sent()", "self.front.close()"),
        "whole answers",
        under(step_down=1),
    ),
    "check of each read of HTTP": (
        edit(Connection, "received", LEASE_CHECK, "False"),
        "P3",
        under(HTTP_PORT, pause_agent=1),
    ),
    "refusal of a kept connection's next request in a drain": (
        swap(ParsedConnection, "_would_start_late", lambda *_: False),
        "drain",
        under(HTTP_PORT, step_down=1),
    ),
}


@pytest.mark.parametrize("guard", GUARDS)
def test_the_simulator_catches_the_removal_of_the(guard):
    remove, promise, run = GUARDS[guard]
    with remove():
        seed = next((seed for seed in range(SEARCH) if breaks(promise, run, seed)), None)
    assert seed is not None, f"{SEARCH} seeds kept {promise} without the {guard}"
    run(seed)


def breaks(promise, run, seed):
    try:
        run(seed)
    except Violation as violation:
        return violation.promise == promise
    return False
