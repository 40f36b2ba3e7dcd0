"""Nodes, clients and data of the last release, together with the present ones."""

import asyncio
import json
import shutil
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from tenure.common import web_client
from tenure.election.keys import Keys
from tenure.raft.core import room
from tenure.raft.protocol import wire
from tenure.raft.server.serving import single_node
from tenure.store.base import Committed, Refused
from tenure.store.connect import connect
from tests.support.raft import RaftCluster
from tests.support.raft_restarts import until_missed
from tests.support.release import release_environment
from tests.support.tenants import SharedStore
from tests.support.waiting import eventually

FIXTURE = Path(__file__).parents[1] / "fixtures" / "raft-0.1.0"
KEYS = Keys.of("ns", "group", "uid")

# Run by the release's code: its client writes, checks, reads and watches.
OLD_CLIENT = """
import asyncio, pathlib, sys
from tenure.store.connect import connect

async def main():
    store = connect(sys.argv[1], pathlib.Path(sys.argv[2]))
    versions = (await store.txn({}, {"by/old": b"1"}, timeout=30)).versions
    versions = (await store.txn(versions, {"by/old": b"2"}, timeout=30)).versions
    assert (await anext(store.watch("by/old"))).version == versions["by/old"]
    print((await store.get("by/new", timeout=30)).value.decode())

asyncio.run(main())
"""


async def test_a_directory_that_the_release_wrote_opens_whole(tmp_path):
    expected = json.loads((FIXTURE / "entries.json").read_text())
    async with single_node(shutil.copytree(FIXTURE / "data", tmp_path / "data")) as address:
        store = connect(address)
        entries = await store.list("shop/", timeout=30)
        assert {entry.key: [entry.value.hex(), entry.version] for entry in entries} == expected
        checks = {entry.key: entry.version for entry in entries}
        assert await store.txn(checks, timeout=30) == Committed({})
        await store.close()


async def metric(node, name):
    text = (await web_client.request("GET", node.host, node.status_port, "/metrics", timeout=30)).body.decode()
    return float(dict(line.rsplit(" ", 1) for line in text.splitlines())[f"tenure_raft_{name}"])


async def put(store, key, value):
    async def committed():
        return isinstance(await store.txn({}, {key: value}, timeout=10), Committed)

    await eventually(committed, f"a write of {key}", timeout=60)


async def test_a_store_that_the_release_filled_stays_in_step_while_its_nodes_roll_and_then_has_room(tmp_path):
    cluster = RaftCluster(tmp_path, tls=True, forked=True)
    for node in cluster.nodes:
        node.environment = release_environment()
    first, second, last = cluster.nodes

    async def upgrade(node):
        identity = (await cluster.admin.status(node.direct)).id
        assert await node.terminate() == 0
        await until_missed(cluster, identity)
        node.environment = None
        node.start()
        await cluster.converge()

    async def lead(node):
        async def leads():
            status = await cluster.admin.status((await cluster.leader()).direct)
            if status.address != node.address:
                to = (await cluster.admin.status(node.direct)).id
                await cluster.try_order(wire.TransferLeadership(status.address, status.id, status.cluster, to))
            return status.address == node.address

        await eventually(leads, "the transfer", timeout=60, interval=0.05)

    async def in_step():
        names = ("commit_index", "state_bytes", "state_limit_bytes")
        states = {tuple([await metric(node, name) for name in names]) for node in cluster.nodes}
        return len(states) == 1 and states.pop()

    async def old_client_works():
        arguments = "-c", OLD_CLIENT, cluster.address, cluster.credentials()
        client = await asyncio.create_subprocess_exec(
            sys.executable, *arguments, env=release_environment(), stdout=asyncio.subprocess.PIPE
        )
        return (await client.communicate())[0] == b"new\n"

    async with cluster:
        store = cluster.store()
        for key, value in {"by/new": b"new", "by/old": b"0", KEYS.roster: b"{}"}.items():
            await put(store, key, value)
        with pytest.raises(Refused, match="reached its limit of 16 MiB"):
            for number in range(100):
                await put(store, KEYS.data(str(number)), bytes(wire.MAX_VALUE_BYTES))
        larger_roster = bytes(wire.MAX_VALUE_BYTES)

        await upgrade(first)
        for leader in (last, first):  # an old leader with a new follower, and a new leader with old ones
            await lead(leader)
            with pytest.raises(Refused, match="reached its limit of 16 MiB"):
                await put(store, KEYS.roster, larger_roster)
            await put(store, KEYS.roster, b'{"small": "rewrites go on"}')
            assert (await eventually(in_step, "all nodes to agree", interval=0.1))[2] == room.INITIAL_LIMIT
        assert await old_client_works()

        await upgrade(second)
        await upgrade(last)
        await put(store, KEYS.roster, larger_roster)
        assert (await eventually(in_step, "all nodes to agree", interval=0.1))[2] == room.RAISED_LIMIT
        assert len(await store.list(KEYS.prefix + "data/", timeout=60)) == number
        assert not any("Traceback" in node.log.read_text() for node in cluster.nodes)


# Run by the release's code, with a group's credential: it leads, and then writes until the new node refuses.
OLD_MEMBER = """
import asyncio, itertools, pathlib, sys
from tenure.election.keys import Keys
from tenure.election.membership import Membership
from tenure.election.records import Holder
from tenure.store.base import Refused
from tenure.store.connect import connect

async def main():
    store, keys = connect(sys.argv[1], pathlib.Path(sys.argv[2])), Keys(sys.argv[3])
    member = Membership(store, keys, Holder(uid="u", name="m", nonce="n"))
    election, running = member.election("main"), asyncio.create_task(member.run())
    while not (token := election.token()):
        await asyncio.sleep(0.01)
    try:
        for first in itertools.count(0, 32):
            await store.txn({}, {keys.data(str(n)): b"" for n in range(first, first + 32)}, timeout=30)
    except Refused as error:
        print(election.token() == token, error)

asyncio.run(asyncio.wait_for(main(), 60))
"""


async def test_a_member_of_the_release_leads_on_a_new_node_and_understands_its_refusals(tmp_path):
    async with RaftCluster(tmp_path, size=1, tls=True, forked=True) as cluster, AsyncExitStack() as stack:
        shared = SharedStore(cluster, cluster.address, stack)
        keys = await shared.add_group("old", lease_ms=30_000)
        arguments = "-c", OLD_MEMBER, cluster.address, shared.credentials(keys), keys.prefix
        member = await asyncio.create_subprocess_exec(
            sys.executable, *arguments, env=release_environment(), stdout=asyncio.subprocess.PIPE
        )
        assert (await member.communicate())[0].startswith(b"True the group has reached its quota of 1024 keys")
