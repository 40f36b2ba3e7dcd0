"""A managed ZooKeeper's heap, log and watches stay bounded, and its client works over a slow network."""

import asyncio
import itertools
import secrets
from contextlib import AsyncExitStack, aclosing, suppress

import pytest

from tenure.common import tls
from tenure.controller.ensembles.backends.zookeeper.backend import secure
from tenure.election.keys import Keys
from tenure.store.base import Committed
from tenure.store.connect import connect
from tests.support import zookeeper
from tests.support.relay import Relays
from tests.support.waiting import eventually

PATIENT = {"timeout": 30}
VALUE = bytes(64 * 1024)


@pytest.fixture
def zk():
    cluster = zookeeper.shared_managed()
    [server] = cluster.servers
    assert server.process.poll() is None, server.log.read_text()[-1000:]
    return cluster


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
async def operator(zk, stack):
    store = connect(zk.secure_address, zk.credentials())
    stack.push_async_callback(store.close)
    await store.get("ready", **PATIENT)
    await secure(store)
    return store


@pytest.fixture
def group(zk, stack, operator):
    async def make():
        keys = Keys.of(f"ns-{secrets.token_hex(3)}", "billing", "uid")
        await put(operator, keys.roster, b"{}")
        store = connect(zk.secure_address, zk.credentials(tls.GROUP + keys.prefix))
        stack.push_async_callback(operator.purge, keys.prefix, **PATIENT)
        stack.push_async_callback(store.close)
        return keys, store

    return make


async def put(store, key, value):
    outcome = await store.txn({}, {key: value}, **PATIENT)
    assert isinstance(outcome, Committed), outcome


async def test_old_logs_and_snapshots_go_after_each_new_snapshot_and_before_a_start(tmp_path, stack):
    zk = stack.enter_context(zookeeper.ZooKeeperCluster(tmp_path, size=1, snapSizeLimitInKb=256))
    [server], store = zk.servers, connect(zk.address())
    stack.push_async_callback(store.close)
    files, backlog = server.data / "version-2", tmp_path / "backlog"
    backlog.mkdir()

    async def made_many_snapshots():
        await put(store, "rewritten", VALUE)
        for file in files.glob("*.*"):
            with suppress(FileExistsError, FileNotFoundError):
                (backlog / file.name).hardlink_to(file)
        return len([*backlog.glob("snapshot.*")]) >= 10

    def purged():
        # The newest snapshot may have been unfinished at the purge. The oldest needs the log that began before it.
        return len([*files.glob("snapshot.*")]) <= 5 and len([*files.glob("log.*")]) <= 6

    await eventually(made_many_snapshots, "ten snapshots", timeout=60, interval=0)
    await eventually(purged, "the purge", timeout=60, interval=0.1)
    last = await store.get("rewritten", **PATIENT)

    server.kill()
    for file in backlog.iterdir():
        file.replace(files / file.name)
    (server.data / "myid").unlink()
    server.start()
    await eventually((server.data / "myid").exists, "the first write to the volume", timeout=60)
    assert purged()
    assert await store.get("rewritten", timeout=60) == last


async def test_long_polled_names_leave_no_watch_in_the_server_or_the_client(zk, group):
    keys, store = await group()
    await put(store, keys.data("0"), b"")
    async with aclosing(store.watch(keys.data("0"))) as staying:
        await anext(staying)
        before, numbers = zk.servers[0].watch_count(), itertools.count()

        async def poll():
            while (number := next(numbers)) < 300:
                async with aclosing(store.watch(keys.data(str(number)))) as watch:
                    await anext(watch)

        await asyncio.gather(*(poll() for _ in range(30)))
        await eventually(lambda: zk.servers[0].watch_count() <= before, "the server's watches to go", interval=0.1)
        assert len(store.session._watches) == 1
        # After a reconnection, which a busy machine can cause, the one watch is missing for a moment.
        await eventually(lambda: len(store.session._link._client._data_watchers) == 1, "the client's watches to go")
        await put(store, keys.data("0"), b"news")
        assert (await asyncio.wait_for(anext(staying), 30)).value == b"news"


async def test_a_watch_that_is_closed_and_opened_at_once_still_gets_news(group):
    keys, store = await group()
    for turns in range(4):
        async with aclosing(store.watch(keys.data("k"))) as watch, asyncio.timeout(30):
            await anext(watch)
            await put(store, keys.data("k"), b"%d" % turns)
            assert (await anext(watch)).value == b"%d" % turns
        for _ in range(turns):
            await asyncio.sleep(0)


async def test_a_delete_takes_the_folders_that_it_empties_but_not_the_groups_own(group):
    keys, store = await group()
    folder = f"{store.base}/{keys.elections}"[:-1]

    def children(path):
        return store.session.run(lambda link: link.call(lambda client: client.get_children_async(path)), 30)

    await store.txn({}, dict.fromkeys([keys.record("a"), keys.record("a/b/c")], b""), **PATIENT)
    await store.txn({}, {}, [keys.record("a/b/c")], **PATIENT)
    assert await children(f"{folder}/a") == ["@record"]
    await store.txn({}, {}, [keys.record("a")], **PATIENT)
    assert await children(folder) == []


async def slow_store(zk, stack):
    """A new client behind a relay, and the versions of two keys that it has written."""
    relays = await stack.enter_async_context(Relays([zk.servers[0].port]))
    store = connect(f"zk://{relays.hosts}{zookeeper.new_chroot()}")
    stack.push_async_callback(store.close)
    return relays, store, (await store.txn({}, {"lease": b"", "other": b""}, **PATIENT)).versions


def committed_in_time(outcome):
    """False if a busy machine used up the whole timeout. A client that hung up before then fails the test."""
    assert isinstance(outcome, Committed) or "did not answer in time" in outcome.cause, outcome
    return isinstance(outcome, Committed)


async def test_a_client_keeps_its_connection_when_each_round_trip_comes_to_take_420_ms(zk, stack):
    async def renews():
        relays, store, checks = await slow_store(zk, stack)
        async with aclosing(store.watch("lease")) as watch:
            await anext(watch)
            link, relays.reply_delay = store.session._link, 0.42
            await eventually(lambda: link.round_trip >= 0.42 or link.ended.is_set(), "a probe")
            committed = committed_in_time(await store.txn({"lease": checks["lease"]}, {"lease": b"renewed"}))
            return committed and store.session._link is link and not link.ended.is_set()

    assert await renews() or await renews() or await renews()


async def test_a_lease_write_leaves_a_silent_server_with_time_to_spare_and_then_allows_for_a_slow_one(zk, stack):
    async def renews():
        relays, store, checks = await slow_store(zk, stack)
        relays.cut()
        assert "broke" in (await store.txn({"other": checks["other"]}, {"other": b""}, timeout=1.2)).cause
        relays.heal()
        await store.get("lease", **PATIENT)
        relays.reply_delay = 0.7
        return committed_in_time(await store.txn({"lease": checks["lease"]}, {"lease": b""}, timeout=1.2))

    assert await renews() or await renews() or await renews()
