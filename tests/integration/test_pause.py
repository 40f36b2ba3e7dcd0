"""What else a pause holds back, on a real ZooKeeper: a Curator latch, the clean-up, and replacing an unready leader."""

import asyncio
from unittest import mock

import pytest
from msgspec.structs import replace

from tenure.agent.curator import latch
from tenure.controller.groups import lookups, roster, unready
from tenure.controller.groups.objects import keys_of
from tenure.election.cleanup import IDLE_TIME, remove_abandoned
from tenure.election.membership import HEALTH, Membership
from tenure.election.records import Declared, Holder, Member, Presence, Record, Roster, State, encode
from tenure.store.connect import connect
from tests.support import zookeeper
from tests.support.objects import group, member_pod
from tests.support.waiting import eventually

KEYS = keys_of(group())


@pytest.fixture
async def store():
    store = connect(zookeeper.shared().address(zookeeper.new_chroot()))
    yield store
    await store.close()


async def put(store, key, value):
    return (await store.txn({}, {key: encode(value)}, timeout=30)).versions[key]


async def test_an_unhealthy_leader_keeps_its_place_in_a_latch_until_the_pause_ends(store):
    declared = Declared(name="main", curator_latch=f"{zookeeper.new_chroot()}/leader")
    paused = Roster(members=(Member(uid="a", name="a"),), elections=(declared,), paused=True)
    await put(store, KEYS.roster, paused)
    await put(store, KEYS.record("main"), Record(state=State.RELEASED, token=1, lease_ms=2000))
    member = Membership(store, KEYS, Holder(uid="a", name="a", nonce="1"))
    election, running = member.election("main"), asyncio.gather(latch.run(member), member.run())
    try:
        token = await eventually(election.serving_token, "a leader")
        member.set_ineligible(HEALTH, "its app is down")
        deadline = election.deadline
        await eventually(lambda: election.deadline > deadline + 0.75 or not election.serving_token(), "two renewals")
        assert election.serving_token() == token
        await put(store, KEYS.roster, replace(paused, paused=False))
        await eventually(lambda: election.record.state is State.RELEASED, "the handover")
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)


@pytest.mark.parametrize(("paused", "removed"), [(True, []), (False, ["shard"])])
async def test_an_idle_run_time_election_keeps_its_record_and_so_its_leaders_name(store, paused, removed):
    stored, record = Roster(paused=paused), Record(state=State.RELEASED, token=1, lease_ms=2000, reserved=True)
    records = {"shard": (record, await put(store, KEYS.record("shard"), record))}
    version = await put(store, KEYS.roster, stored)
    assert await remove_abandoned(store, KEYS, stored, version, records, {"shard": IDLE_TIME}) == removed


@pytest.mark.parametrize(
    ("spec", "replaced"), [({}, True), ({"paused": True}, False), ({"runOnLeader": [{"container": "app"}]}, False)]
)
async def test_a_leader_that_never_became_ready_stays_during_a_pause_or_among_standbys(
    store, monkeypatch, spec, replaced
):
    app = group({"elections": [{"name": "main", "leader": "a", "leaderUid": "uid-a", "token": 7}]}, **spec)
    pods = [member_pod("a", group(), ready=False), member_pod("b", group())]
    monkeypatch.setattr(lookups, "members_of", lambda *_: pods)
    monkeypatch.setattr(unready, "STATUS_LAG", 0)
    await put(store, KEYS.tenure("main"), Record(state=State.HELD, token=7, lease_ms=2000))
    presences = {pod.uid: Presence(uid=pod.uid, version="1") for pod in pods}
    await unready.UnreadyLeaders(mock.AsyncMock()).replace(app, store, roster.wanted(app, pods, None, 2000), presences)
    assert bool(await store.get(KEYS.transfer("main"))) is replaced
