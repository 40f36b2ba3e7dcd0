"""Groups that share an ensemble cannot hurt each other. Real stores, with a credential for each group."""

import secrets
from contextlib import AsyncExitStack
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from kazoo import exceptions as zk
from kazoo.security import OPEN_ACL_UNSAFE

import tenure
from tenure.common import web_client
from tenure.controller.ensembles.backends.zookeeper import quotas
from tenure.controller.ensembles.backends.zookeeper.backend import ZooKeeperBackend
from tenure.election.keys import Keys
from tenure.raft.core import room
from tenure.raft.core.machine import Purge, Txn
from tenure.raft.protocol import wire
from tenure.resources.ensemble import EnsembleSpec
from tenure.store.base import Committed, QuotaExceeded, Refused
from tenure.store.zookeeper.quota import QUOTAS
from tests.support import zookeeper
from tests.support.apps import Group
from tests.support.flood import flood
from tests.support.raft import RaftCluster
from tests.support.raft_network import Direct
from tests.support.tenants import SharedStore
from tests.support.waiting import eventually

PATIENT = {"timeout": 30}
VALUE = bytes(64 * 1024)


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
async def cluster(tmp_path, stack):
    return await stack.enter_async_context(RaftCluster(tmp_path, tls=True, forked=True))


@pytest.fixture
def raft(cluster, stack):
    return SharedStore(cluster, cluster.address, stack)


@pytest.fixture
async def managed(stack):
    return await SharedStore.on_zookeeper(zookeeper.shared_managed(), stack)


async def put(store, key, value):
    outcome = await store.txn({}, {key: value}, **PATIENT)
    assert isinstance(outcome, Committed), outcome


async def call(store, request):
    """A request of ZooKeeper's own, with none of the store's checks."""

    async def outcome(link):
        try:
            return await link.call(request)
        except (zk.NoAuthError, zk.QuotaExceededError) as error:
            return error

    return await store.session.run(outcome, 30)


async def observe(store):
    """One round of the operator's, on a ZooKeeper whose only server leads."""
    backend, spec = ZooKeeperBackend(), EnsembleSpec(backend="ZooKeeper", replicas=1)
    backend._states = AsyncMock(return_value={"zk-ensemble-0": "Leader"})
    return await backend.observe(SimpleNamespace(spec=spec, store=store, bootstrap=True, namespace="ns", name="zk"))


async def refusals(cluster):
    """The nodes' counts, by cause."""
    found = {}
    for node in cluster.nodes:
        text = (await web_client.request("GET", node.host, node.status_port, "/metrics", timeout=30)).body.decode()
        for line in text.splitlines():
            if line.startswith("tenure_raft_refusals_total"):
                _, cause, count = line.split('"')
                found[cause] = found.get(cause, 0) + float(count.removeprefix("}"))
    return found


async def flood_beside_a_leader(shared, until, **loads):
    """Returns the flooding group's keys, once it has met each refusal in `until` and a bystander still leads."""
    # The lease allows for a busy test machine. `tests.bench.tenants` has the default one.
    bystander, greedy = await shared.add_group("bystander", lease_ms=6000), await shared.add_group("greedy")
    async with shared.leader(bystander) as member:
        outcomes = await flood(shared.address, shared.credentials(greedy), greedy, 2, until, **loads)
        before = len(member.writes)
        await eventually(lambda: len(member.writes) > before, "one more renewal")
        assert member.tenures_lost == 0
    assert all(refusal in str(outcomes) for refusal in until), outcomes
    return greedy


async def test_on_raft_a_group_that_floods_is_refused_clearly_and_ends_no_other_tenure(raft, cluster):
    until = ["QuotaExceeded: the group has reached its quota of 4000 requests", "its quota of 34 connections"]
    greedy = await flood_beside_a_leader(raft, until, values=64, renewals=100, watches=500, frames=12, idlers=90)
    counted = await refusals(cluster)
    assert all(counted[cause] for cause in ("rate", "connections", "forbidden")), counted
    logs = "".join(node.log.read_text() for node in cluster.nodes)
    assert f"refusing the group {greedy.prefix} (rate)" in logs and "Traceback" not in logs


async def test_on_zookeeper_agents_that_write_at_full_speed_are_refused_and_end_no_other_tenure(managed, monkeypatch):
    monkeypatch.setattr(quotas, "SPARE_BYTES", len(VALUE) - 1 - room.DATA_QUOTA.size)  # so that a short flood fills it
    until = ["QuotaExceeded: ZooKeeper's quota leaves no room"]
    await flood_beside_a_leader(managed, until, agent_values=12, watches=50, connections=1)


async def test_on_raft_every_request_for_another_groups_keys_is_refused(raft, cluster):
    mine, theirs = await raft.add_group("mine"), await raft.add_group("theirs")
    key, own = theirs.data("secret"), mine.data("d")
    await put(raft.client(theirs), key, b"private")
    before = await raft.operator.list(theirs.prefix, **PATIENT)
    commands = [Txn({key: None}, {}, []), Txn({}, {own: b"", key: b""}, []), Txn({}, {}, [key]), Purge(theirs.prefix)]
    requests = [wire.Get(1, key), wire.Get(1, key, quorum=True), wire.Watch(1, key), wire.List(1, theirs.prefix, "")]
    requests += [*(wire.Propose(1, command) for command in commands), wire.AdminRequest(1, None, {})]
    assert {type(request) for request in requests} == set(wire.Request.__args__) - {wire.Unwatch}
    for node in cluster.nodes:
        async with Direct(node.address, raft.credentials(mine)) as direct:
            for request in requests:
                answer = await direct.ask(request)
                assert answer.code is wire.Code.REFUSED and "this credential" in answer.reason, request
    async with Direct((await cluster.leader()).address, raft.credentials(mine)) as direct:
        page = await direct.ask(wire.List(1, mine.prefix, "!"))  # a start before every key stays in the folder
        assert [item[0] for item in page.items] == [mine.record("main"), mine.roster]
    assert await raft.operator.list(theirs.prefix, **PATIENT) == before


async def test_on_zookeeper_every_request_for_another_groups_keys_is_refused(managed):
    mine, theirs = await managed.add_group("mine"), await managed.add_group("theirs")
    store, key = managed.client(mine), theirs.data("secret")
    await put(managed.client(theirs), key, b"private")
    before = await managed.operator.list(theirs.prefix, **PATIENT)
    for attempt in (
        store.get(key, **PATIENT),
        store.list(theirs.prefix, **PATIENT),
        store.txn({key: before[0].version}, **PATIENT),
        store.txn({}, {key: b""}, **PATIENT),
        store.txn({}, {theirs.record("new"): b""}, **PATIENT),
        store.txn({}, {}, [key], **PATIENT),
        store.purge(theirs.prefix, **PATIENT),
    ):
        with pytest.raises(Refused, match="ACL"):
            await attempt
    path, own_limits = f"/tenure/{key}", f"{QUOTAS}/tenure/{mine.prefix}data/zookeeper_limits"
    for request in (
        lambda client: client.get_async(path, lambda event: None),
        lambda client: client.set_async(path, b""),
        lambda client: client.set_acls_async(path, OPEN_ACL_UNSAFE),
        lambda client: client.create_async(f"{path}/child"),
        lambda client: client.delete_async(path),
        lambda client: client.get_children_async("/tenure"),
        lambda client: client.get_async(f"{QUOTAS}/tenure/{theirs.prefix}data/zookeeper_stats"),
        lambda client: client.set_async(own_limits, b"count=-1,bytes=-1"),
        lambda client: client.delete_async(own_limits),
    ):
        assert isinstance(await call(store, request), zk.NoAuthError)
    assert await managed.operator.list(theirs.prefix, **PATIENT) == before


async def test_on_zookeeper_a_full_group_can_delete_and_elect_and_leaves_others_their_first_values(
    managed, monkeypatch
):
    monkeypatch.setattr(room, "DATA_QUOTA", room.Usage(room.MIB, 1024))
    monkeypatch.setattr(room, "data_limit", lambda limit: room.MIB)
    full, other = await managed.add_group("full"), await managed.add_group("other")
    store, second = managed.client(full), managed.client(other)

    async def fill(store, keys, refusal):
        with pytest.raises(QuotaExceeded, match=refusal):
            for number in range(100):
                await put(store, keys.data(str(number)), VALUE)
        return number

    await put(store, full.data("cursor"), b"9")
    assert await fill(store, full, "quota of 1 MiB for application data") == 15
    await put(second, other.data("0"), VALUE)
    await managed.update_quotas()
    assert await fill(second, other, "which all groups of the ensemble share") == 1
    for key in (full.record("main"), full.member("m"), full.job("j"), full.data("cursor")):
        await put(store, key, b"10")

    # A client that skips its own check meets the servers' limit, which is 2 MiB higher.
    folder = f"/tenure/{full.prefix}data"
    made = [await call(store, lambda c: c.create_async(f"{folder}/x", VALUE * 12, sequence=True)) for _ in range(3)]
    assert [isinstance(each, zk.QuotaExceededError) for each in made] == [False, False, True]
    assert await store.txn({}, {}, [full.data("0")], **PATIENT) == Committed({})

    await managed.operator.purge(full.prefix, **PATIENT)
    await managed.update_quotas()
    await put(second, other.data("fits-again"), VALUE)
    namespaces = await call(managed.operator, lambda client: client.get_children_async(f"{QUOTAS}/tenure"))
    assert [keys.prefix.partition("/")[0] in namespaces for keys in (full, other)] == [False, True]


async def test_on_zookeeper_a_group_that_was_over_its_quota_before_it_had_one_keeps_its_elections(managed, monkeypatch):
    monkeypatch.setattr(room, "ELECTION_QUOTA", room.Usage(room.MIB, 2))
    keys = Keys.of(f"ns-{secrets.token_hex(3)}", "old", "uid")
    store = managed.client(keys)
    await put(managed.operator, keys.roster, b"{}")
    await store.txn({}, {keys.record(str(n)): b"a lease" for n in range(8)}, **PATIENT)
    assert (await observe(managed.operator)).ready
    for key in (keys.record("0"), keys.tenure("0")):
        await put(store, key, b"a longer lease")
    with pytest.raises(QuotaExceeded, match="quota of 2 keys for elections"):
        await put(store, keys.record("one-more"), b"")


def test_a_group_at_its_quota_hears_so_from_the_api_and_the_library_and_keeps_its_leader():
    with Group() as group:
        token = group.ask(group.leader())["token"]
        assert group.http("member-1", "PUT", "/v1/data/cursor", b"1").status == 204
        for first in range(1, room.DATA_QUOTA.keys - 1, 50):
            numbers = range(first, min(first + 50, room.DATA_QUOTA.keys - 1))
            group.write({group._keys.data(str(number)): b"" for number in numbers})
        said = "the group has reached its quota of 1024 keys for application data: delete some values"
        refused = group.http("member-1", "PUT", "/v1/data/more", b"")
        assert (refused.status, refused.body) == (429, {"error": said})
        with group.client("member-1") as client:
            with pytest.raises(tenure.Error, match=said) as raised:
                client.put("more", b"")
            assert type(raised.value) is tenure.Error
            client.delete("cursor")
            client.put("more", b"")
        assert group.ask("member-1")["token"] == token
