"""Whose request the Raft leader serves next. The tests give the time, so nothing here depends on a clock."""

from collections import Counter
from math import inf

import pytest

from tenure.common import tls
from tenure.election.keys import Keys
from tenure.raft.core import fairness
from tenure.raft.core.fairness import FairQueue, Flow, TokenBucket
from tenure.raft.core.machine import Purge, Txn, encode
from tenure.raft.server import intake, tenants
from tenure.raft.server.intake import Intake
from tenure.raft.server.scheduler import Scheduler
from tenure.raft.server.tenants import METADATA, RENEWALS, VALUES, Tenant, Tenants
from tests.support.waiting import eventually

KEYS = Keys.of("ns", "group", "uid")


def backlog(queue, name, cost, count, bucket=None):
    flow = Flow(bucket or TokenBucket(), inf)
    for _ in range(count):
        queue.add(flow, (name, flow, cost), cost, 0.0)
    return flow


def serve(queue, now=0.0):
    """The cost that one batch gives each flow."""
    served = Counter()
    for (name, flow, cost), in_time in queue.take(now):
        assert in_time
        queue.charge(flow, cost, now)
        served[name] += cost
    return served


def test_flows_get_equal_shares_whatever_the_number_and_size_of_their_requests():
    queue = FairQueue(window=inf, batch=32)
    for name, cost, count in (("many", 1, 50_000), ("few", 1, 3000), ("large", 256, 1000)):
        backlog(queue, name, cost, count)
    served = sum((serve(queue) for _ in range(100)), Counter())
    assert min(served.values()) > 1000
    assert max(served.values()) - min(served.values()) <= 256 + fairness.QUANTUM


def test_a_newcomer_waits_for_one_turn_of_each_flow_and_not_for_their_backlogs():
    queue = FairQueue(window=inf, batch=1)
    for name in "ab":
        backlog(queue, name, 1, 10_000)
    backlog(queue, "newcomer", 1, 1)
    turn = fairness.QUANTUM
    assert [serve(queue) for _ in range(3)] == [{"a": turn}, {"b": turn}, {"newcomer": 1}]


def test_a_flow_is_held_to_its_rate_even_when_nobody_else_asks():
    queue, now, served = FairQueue(window=inf, batch=32), 0.0, 0
    backlog(queue, "greedy", 1, 10_000, TokenBucket(rate=1000, burst=20))
    while now < 0.5:
        served += serve(queue, now)["greedy"]
        now = max(now, queue.next_take(now))
    assert served == pytest.approx(20 + 500, abs=1)


def test_a_full_window_stops_large_writes_but_lets_each_flow_have_one_small_one():
    queue = FairQueue(window=512, batch=32)
    greedy, modest = backlog(queue, "greedy", 256, 10), Flow(TokenBucket(), inf)
    queue.occupy(greedy, 512)
    assert not serve(queue) and queue.next_take(0.0) == fairness.LONGEST_WAIT
    assert queue.may_start(modest, 1, 0.0) and not queue.may_start(modest, 256, 0.0)
    queue.occupy(modest, 1)
    assert not queue.may_start(modest, 1, 0.0)
    queue.occupy(greedy, -256)
    assert serve(queue) == {"greedy": 256}


def test_a_request_is_given_up_after_the_longest_wait_and_news_is_not():
    queue, flow = FairQueue(window=inf, batch=32), Flow(TokenBucket(), inf)
    queue.add(flow, "request", 1, 0.0)
    queue.add(flow, "news", 1, 0.0, expires=False)
    assert list(queue.take(fairness.LONGEST_WAIT)) == [("request", False), ("news", True)]
    assert not queue.flows and flow.backlog == 0


def test_others_backlogs_leave_a_flow_room_for_a_small_one():
    queue = FairQueue(window=inf, batch=32)
    greedy, modest = backlog(queue, "greedy", fairness.MAX_BACKLOG, 1), backlog(queue, "modest", 64, 1)
    assert queue.has_room(modest, 64) and not queue.has_room(greedy, 1)


RECORD = KEYS.record("main")


@pytest.mark.parametrize(
    "command, lane, cost",
    [
        (Txn({RECORD: "v"}, {RECORD: bytes(400)}, []), RENEWALS, 1),
        (Txn({RECORD: "v", KEYS.roster: "v"}, {RECORD: bytes(400), KEYS.tenure("main"): bytes(400)}, []), RENEWALS, 1),
        (Txn({}, {RECORD: bytes(64 * 1024)}, []), METADATA, 64),
        (Txn({}, {KEYS.record(str(n)): b"" for n in range(64)}, []), METADATA, 16),
        (Txn({KEYS.record(f"{n:0200}"): "v" * 128 for n in range(15)}, {RECORD: b""}, []), METADATA, 5),
        (Txn({}, {RECORD: b"", KEYS.member("m"): b""}, []), METADATA, 1),
        (Txn({}, {RECORD: b"", KEYS.data("d"): b""}, []), VALUES, 1),
        (Txn({KEYS.tenure("main"): "v"}, {}, [KEYS.data("d")]), VALUES, 1),
        (Purge(KEYS.elections), METADATA, 1),
    ],
)
def test_only_a_small_write_to_elections_counts_as_a_renewal(command, lane, cost):
    assert tenants.price(command, len(encode(command))) == (lane, cost)


def test_reconnecting_does_not_make_a_group_a_new_tenant():
    known, identity = Tenants(), tls.GROUP + KEYS.prefix
    tenant = known.of(identity, 0.0)
    known.of("another", 1.0)
    assert known.of(identity, 2.0) is tenant
    known.of("a third", 3.0 + tenants.FORGET_AFTER)
    assert known.of(identity, 4.0 + tenants.FORGET_AFTER) is not tenant


class Job:
    def __init__(self, tenant, lane, events):
        self.tenant, self.lane, self._events = tenant, lane, events

    def start(self, now):
        self._events.append(self.lane)
        return 1

    def refuse(self, refusal):
        self._events.append(refusal)


async def test_renewals_go_first_and_a_flood_of_them_starves_no_other_lane(monkeypatch):
    monkeypatch.setattr("tenure.common.clock.now", lambda: 0.0)
    scheduler, operator, started = Scheduler(lambda callback: callback()), Tenant(tls.OPERATOR), []
    for lane in (VALUES, RENEWALS):
        blocker = Job(operator, lane, started)
        scheduler.occupy(blocker, lane.window)
        for _ in range(500):
            scheduler.submit(Job(operator, lane, started), 1, 0.0)
        scheduler.release(blocker, lane.window)
    await eventually(lambda: len(started) == 1000, "the queues to empty")
    assert started[: RENEWALS.batch + 1] == [RENEWALS] * RENEWALS.batch + [VALUES]


async def test_a_group_that_calls_everything_a_renewal_is_refused_and_another_is_served_at_once():
    scheduler, greedy, events = Scheduler(lambda callback: None), Tenant(tls.GROUP + "greedy/"), []
    accepted = sum(scheduler.submit(Job(greedy, RENEWALS, events), 1, 0.0) for _ in range(3 * RENEWALS.rate))
    assert accepted == pytest.approx(RENEWALS.rate * (1 + tenants.BURST_SECONDS), abs=2)
    assert "quota of 4000 lease renewals a second" in events[-1].reason
    for job in (Job(Tenant(tls.GROUP + "modest/"), RENEWALS, events), Job(greedy, VALUES, events)):
        scheduler.submit(job, 1, 0.0)
    assert events[-2:] == [RENEWALS, VALUES]


class Link:
    frame_bytes, held = 100, False

    def hold(self):
        self.held = True

    def release(self):
        self.held = False


async def test_a_groups_connections_are_read_for_a_few_frames_in_each_turn_of_the_loop():
    reader, links = Intake(), [Link() for _ in range(10)]
    frames = 0
    for link in links:
        while not link.held:
            frames += 1
            reader.count(link, 0.0, served=True)
    assert frames == intake.FRAMES_A_TURN + len(links) - 1
    await eventually(lambda: not any(link.held for link in links), "each connection's turn")


async def test_refusals_slow_only_the_connection_that_earns_them(monkeypatch):
    monkeypatch.setattr(intake, "FRAMES_A_TURN", inf)
    reader, refused, renewing = Intake(), Link(), Link()
    for _ in range(intake.REFUSAL_BURST + 1):
        reader.count(refused, 0.0, served=False)
    reader.count(renewing, 0.0, served=True)
    assert refused.held and not renewing.held
    await eventually(lambda: not refused.held, "the debt to be paid")
