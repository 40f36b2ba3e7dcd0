"""One real node in this process: who may do what, certificates, limits, and clients that misbehave."""

import asyncio
import random
import socket
from contextlib import AsyncExitStack, aclosing
from datetime import timedelta

import pytest

from tenure.common import tls
from tenure.raft.admin.client import AdminClient, AdminError
from tenure.raft.core import room
from tenure.raft.core.machine import Txn
from tenure.raft.core.messages import Append, RaftMember
from tenure.raft.protocol import wire
from tenure.raft.protocol.wire import MAX_VALUE_BYTES
from tenure.raft.server import serving as server
from tenure.raft.server import tenants
from tenure.store.base import Committed, Refused, StoreUnavailable, Unknown
from tenure.store.connect import connect
from tests.support.credentials import new_ca, write_credentials
from tests.support.raft_network import Direct
from tests.support.waiting import eventually

GROUP = tls.GROUP + "ns/app/1/"


class Stage:
    def __init__(self, directory, stack):
        self._directory, self._stack, self.ca = directory, stack, new_ca()

    def credentials(self, identity, name=None, ca=None, **more):
        directory = self._directory / (name or f"{random.SystemRandom().random()}")
        return write_credentials(directory, ca or self.ca, identity, **more)

    async def start(self, credentials, host="127.0.0.1", port=0):
        self.running = AsyncExitStack()
        self._stack.push_async_exit(self.running)
        serving = server.serve(self._directory / "data", host, port, None, credentials)
        self.server = await self.running.enter_async_context(serving)
        node = self.server.node
        self.address, self.id = node.address, node.core.ballot.node
        node.obey(wire.Bootstrap(self.address, self.id, "test", (RaftMember(self.id, self.address),)))
        await eventually(lambda: node.core.serving, "the node to lead")

    def store(self, credentials, address=None):
        store = connect(f"raft://{address or self.address}", credentials)
        self._stack.push_async_callback(store.close)
        return store


@pytest.fixture
async def unstarted(tmp_path):
    async with AsyncExitStack() as stack:
        yield Stage(tmp_path, stack)


@pytest.fixture
async def stage(unstarted):
    await unstarted.start(unstarted.credentials(tls.NODE))
    return unstarted


@pytest.fixture
async def plain(unstarted):
    await unstarted.start(None)
    return unstarted


async def put(store, key, value=b"v"):
    outcome = await store.txn({}, {key: value}, timeout=30)
    assert isinstance(outcome, Committed), outcome
    return outcome.versions[key]


async def test_a_group_reaches_only_its_own_keys(stage):
    operator, group = stage.store(stage.credentials(tls.OPERATOR)), stage.store(stage.credentials(GROUP))
    await put(operator, "ns/app/1/roster")
    await put(group, "ns/app/1/data/x")
    for key in ("ns/app/2/data/x", "ns/app/10/data/x", "other"):
        version = await put(operator, key)
        for attempt in (
            group.get(key),
            group.txn({key: version}),
            group.txn({}, {"ns/app/1/data/y": b"", key: b"mine"}),
            group.txn({}, {}, [key]),
            group.get(key, quorum=True),
            group.list("ns/app/"),
            group.purge("ns/"),
        ):
            with pytest.raises(Refused, match="does not reach"):
                await attempt
        async with Direct(stage.address, stage.credentials(GROUP)) as direct:
            assert (await direct.ask(wire.Watch(1, key))).code is wire.Code.REFUSED
        assert (await operator.get(key)).version == version
    assert [entry.key for entry in await group.list("ns/app/1/")] == ["ns/app/1/data/x", "ns/app/1/roster"]


async def test_a_group_reads_and_checks_its_roster_but_cannot_change_it(stage):
    roster, group = "ns/app/1/roster", stage.store(stage.credentials(GROUP))
    version = await put(stage.store(stage.credentials(tls.OPERATOR)), roster)
    for attempt in (group.txn({}, {roster: b"x"}), group.txn({}, {}, [roster]), group.purge("ns/app/1/")):
        with pytest.raises(Refused, match="only the operator"):
            await attempt
    await group.purge("ns/app/1/data/", timeout=30)
    assert await group.txn({roster: version}, timeout=30) == Committed({})
    assert (await group.get(roster)).version == version


@pytest.mark.parametrize("identity", [GROUP, tls.OPERATOR])
async def test_only_a_node_may_speak_as_a_peer(stage, identity):
    credentials, usurp = stage.credentials(identity), Append("test", "x", stage.id, 99, 1, 0, 0, 0, [], 0)
    async with Direct(stage.address, credentials, wire.Hello(wire.VERSION, "x", 1)) as direct:
        assert "may not speak as a Raft peer" in direct.greeting.reason
    async with Direct(stage.address, credentials) as direct:
        assert await direct.ask(usurp) is None
    assert stage.server.node.core.serving


async def test_a_group_gives_no_orders_and_a_node_reads_no_keys(stage):
    with pytest.raises(AdminError, match="may not administer"):
        await AdminClient(stage.credentials(GROUP)).perform(wire.Reset(stage.address, stage.id, "test"))
    with pytest.raises(Refused):
        await stage.store(stage.credentials(tls.NODE)).get("k", timeout=30)


@pytest.mark.parametrize("order", [wire.Reset, lambda *whom: wire.Recover(*whom, "new")], ids=["reset", "recover"])
async def test_a_cluster_with_a_leader_cannot_be_rolled_back(stage, order):
    with pytest.raises(AdminError, match="has a leader"):
        await AdminClient(stage.credentials(tls.OPERATOR)).perform(order(stage.address, stage.id, "test"))


@pytest.mark.parametrize("who", ["no certificate", "another CA", "expired", "no identity", "no prefix"])
async def test_a_stranger_reads_and_changes_nothing(stage, who):
    credentials = {
        "no certificate": lambda: None,
        "another CA": lambda: stage.credentials(tls.OPERATOR, ca=new_ca()),
        "expired": lambda: stage.credentials(tls.OPERATOR, lifetime=timedelta(minutes=-1)),
        "no identity": lambda: stage.credentials("tenure:visitor"),
        "no prefix": lambda: stage.credentials(tls.GROUP),
    }[who]()
    if credentials:
        (credentials / tls.CA_FILE).write_bytes(stage.ca.cert)  # it is the node that must refuse
    with pytest.raises(AdminError, match=r"credentials|no identity|certificate|reset|closed"):
        await AdminClient(credentials).status(stage.address, timeout=30)
    assert isinstance(await stage.store(credentials).txn({}, {"k": b"v"}, timeout=0.2), Unknown)
    assert not stage.server.node.machine.items and not stage.server.service.sessions


async def test_a_client_does_not_take_a_groups_certificate_for_a_nodes(unstarted):
    await unstarted.start(unstarted.credentials(GROUP))
    with pytest.raises(AdminError, match="not a node's"):
        await AdminClient(unstarted.credentials(tls.OPERATOR)).status(unstarted.address, timeout=30)


async def test_connections_move_to_renewed_certificates_unnoticed_and_others_end_with_theirs(unstarted):
    stage, short = unstarted, {"lifetime": timedelta(seconds=5)}
    await stage.start(stage.credentials(tls.NODE, "node", **short))
    store, operator = (
        stage.store(stage.credentials(GROUP, "group", **short)),
        stage.store(stage.credentials(tls.OPERATOR)),
    )
    await put(operator, "ns/app/1/roster")
    await operator.close()
    async with (
        aclosing(store.watch("ns/app/1/k")) as watch,
        Direct(stage.address, stage.credentials(GROUP, **short)) as never_renewed,
    ):
        assert await anext(watch) is None
        first = set(stage.server.service.sessions)
        stage.credentials(tls.NODE, "node")
        stage.credentials(GROUP, "group")

        async def write_until_the_first_connections_are_gone():
            # Unconditional, so the client cannot hide a broken connection by sending it again.
            version = await put(store, "ns/app/1/k")
            assert (await anext(watch)).version == version
            return all(link.closed for link in first)

        await eventually(write_until_the_first_connections_are_gone, "the old certificates to end")
        assert await never_renewed.receive() is None
        await write_until_the_first_connections_are_gone()


async def test_a_client_finds_a_node_on_a_new_address_after_dns_has_failed_for_a_while(plain, monkeypatch):
    loop, answers, failures = asyncio.get_running_loop(), ["127.0.0.1"], []
    port = wire.parse_address(plain.address)[1]

    async def look_up(host, port, **_):
        if not answers:
            failures.append(host)
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (answers[0], port))]

    monkeypatch.setattr(loop, "getaddrinfo", look_up)
    store = plain.store(None, f"ensemble.test:{port}")
    version = await put(store, "k")
    answers.clear()
    await plain.running.aclose()
    await plain.start(None, "127.0.0.2", port)
    await eventually(lambda: len(failures) > 1, "lookups to fail")
    with pytest.raises(StoreUnavailable, match="no node of the ensemble answers"):
        await store.get("k", timeout=0.05)
    answers.append("127.0.0.2")
    assert (await store.get("k", timeout=30)).version == version


@pytest.mark.parametrize("greets", [False, True])
@pytest.mark.parametrize("junk", [b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\3abc", wire.encode(wire.Done(1, None))])
async def test_junk_costs_only_its_own_connection(plain, greets, junk):
    store = plain.store(None)
    await put(store, "k")
    [bystander] = plain.server.service.sessions
    async with Direct(plain.address, hello=wire.Hello(wire.VERSION) if greets else None) as direct:
        direct.writer.write(junk)
        assert await direct.receive() is None
    await put(store, "k")
    assert list(plain.server.service.sessions) == [bystander]


async def test_another_version_of_the_protocol_is_told_so(plain):
    async with Direct(plain.address, hello=wire.Hello(2)) as direct:
        assert direct.greeting.reason == "it speaks version 1 of the protocol, not 2"


async def test_the_node_checks_limits_itself(plain):
    async with Direct(plain.address) as direct:
        answer = await direct.ask(wire.Propose(1, Txn({}, {"k": bytes(MAX_VALUE_BYTES + 1)}, [])))
        assert answer.code is wire.Code.REFUSED and str(MAX_VALUE_BYTES) in answer.reason


async def test_a_watcher_that_does_not_read_holds_little_memory_and_later_gets_the_latest_value(plain):
    store = plain.store(None)
    async with Direct(plain.address) as slow:
        for watch in range(200):
            await slow.ask(wire.Watch(watch, "k"))
        [session] = plain.server.service.sessions.values()
        session.link._transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)
        for n in range(4):  # 200 MiB of news
            version = await put(store, "k", bytes([n]) * MAX_VALUE_BYTES)
        assert session.link.congested
        assert session.link._transport.get_write_buffer_size() < 2 * MAX_VALUE_BYTES
        version = await put(store, "k", b"last")
        current = set()
        while len(current) < 200:
            if (event := await slow.receive()).item[1] == version:
                current.add(event.id)


async def test_a_client_that_asks_and_never_reads_is_no_longer_heard(plain):
    store = plain.store(None)
    await put(store, "k", bytes(MAX_VALUE_BYTES))
    async with Direct(plain.address) as greedy:
        link = list(plain.server.service.sessions)[-1]
        greedy.writer.write(wire.encode(wire.Get(1, "k")) * 5000)
        await eventually(lambda: link.congested, "the connection to back up")
        await put(store, "other")
        assert link._transport.get_write_buffer_size() < 2 * MAX_VALUE_BYTES


async def test_a_groups_connections_share_a_quota_of_watches_that_grows_with_its_roster(stage, monkeypatch):
    monkeypatch.setattr(tenants, "BASE_WATCHES", 2)
    monkeypatch.setattr(tenants, "WATCHES_PER_MEMBER", 1)
    key, credentials = "ns/app/1/data/w", stage.credentials(GROUP)
    async with (
        Direct(stage.address, credentials) as first,
        Direct(stage.address, credentials) as second,
        Direct(stage.address, stage.credentials(tls.GROUP + "b/")) as other,
    ):
        for id in range(2):
            assert await first.ask(wire.Watch(id, key)) == wire.GetResult(id, None)
        assert (await second.ask(wire.Watch(1, key))).reason == "the group has reached its quota of 2 watches"
        assert await other.ask(wire.Watch(1, "b/w")) == wire.GetResult(1, None)
        first.send(wire.Unwatch(0))
        assert await first.ask(wire.Watch(2, key)) == wire.GetResult(2, None)
        await put(stage.store(stage.credentials(tls.OPERATOR)), "ns/app/1/roster", b'{"members": [{}]}')
        assert await second.ask(wire.Watch(1, key)) == wire.GetResult(1, None)
    await eventually(lambda: stage.server.service.watches.count == 0, "the watches to end with their connections")


async def test_groups_at_their_connection_limits_lock_out_neither_a_new_group_nor_the_operator(stage, monkeypatch):
    for name, limit in {"BASE_CONNECTIONS": 2, "MAX_CONNECTIONS": 3, "FEW_CONNECTIONS": 1}.items():
        monkeypatch.setattr(tenants, name, limit)
    second, third = tls.GROUP + "b/", tls.GROUP + "c/"
    async with AsyncExitStack() as stack:
        said = []
        for identity in (GROUP, GROUP, GROUP, second, second, third, tls.OPERATOR):
            direct = await stack.enter_async_context(Direct(stage.address, stage.credentials(identity)))
            said.append(getattr(direct.greeting, "reason", "").rpartition(" its ")[2])
    assert said == ["", "", "quota of 2 connections", "", "limit of 3 connections", "", ""]


async def test_a_group_whose_roster_is_gone_can_add_nothing(stage):
    with pytest.raises(Refused, match="not in the store"):
        await put(stage.store(stage.credentials(GROUP)), "ns/app/1/members/late")
    assert not stage.server.node.machine.items


async def test_a_certified_client_that_never_greets_is_dropped(stage, monkeypatch, caplog):
    monkeypatch.setattr(server, "HANDSHAKE_TIMEOUT", 0.5)
    async with Direct(stage.address, stage.credentials(GROUP), hello=None) as silent:
        assert await silent.receive() is None
    assert "Traceback" not in caplog.text


async def test_silent_connections_make_way_for_a_client(stage, monkeypatch):
    monkeypatch.setattr(server, "MAX_HANDSHAKES", 3)
    monkeypatch.setattr(server, "HANDSHAKE_TIMEOUT", 200)
    async with AsyncExitStack() as stack:
        silent = [await stack.enter_async_context(Direct(stage.address, hello=None)) for _ in range(6)]
        await put(stage.store(stage.credentials(tls.OPERATOR)), "k")
        assert [await direct.receive() for direct in silent[:4]] == [None] * 4


async def test_a_full_store_refuses_growth_but_renews_leases_and_takes_deletes(plain, monkeypatch):
    store = plain.store(None)
    await put(store, "record", b"1")
    await put(store, "big", bytes(10_000))
    state = plain.server.node.machine
    monkeypatch.setattr(room, "RAISED_LIMIT", state.size)
    state.limit = state.size
    for puts in ({"new": b""}, {"big": bytes(10_001)}):
        with pytest.raises(Refused, match="has reached its limit"):
            await store.txn({}, puts, timeout=30)
    await put(store, "record", b"a longer record")
    assert isinstance(await store.txn({}, {"new": b""}, ["big"], timeout=30), Committed)


async def test_an_embedded_node_keeps_its_data_across_restarts(tmp_path):
    for expected in (None, b"v"):
        async with server.single_node(tmp_path) as address:
            store = connect(address)
            entry = await store.get("k", timeout=30)
            assert (entry and entry.value) == expected
            await put(store, "k")
            await store.close()
