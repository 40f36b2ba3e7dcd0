"""Keeps application data from filling a managed ensemble's heap.

A hard ZooKeeper quota would refuse leases and rosters too. So the operator sets a quota with no limit, which only
makes the servers count the tree, and each client reads that count before it adds application data.
"""

import asyncio
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from kazoo import exceptions as zk
from kazoo.security import READ_ACL_UNSAFE

from tenure.raft.core import room
from tenure.store.base import Refused
from tenure.store.zookeeper.connection import ZooKeeperConnection
from tenure.store.zookeeper.layout import path_of

_QUOTAS = "/zookeeper/quota"
_LIMITS, _STATS = "zookeeper_limits", "zookeeper_stats"
_ZNODES_PER_KEY = 2  # the key and its stamp


async def track_size(link: ZooKeeperConnection, base: str) -> None:
    """Makes the servers count the znodes and bytes below `base`, which must exist. Safe to repeat."""
    folder, own = _QUOTAS + base, link.access.acl(())

    async def create(path: str, value: bytes) -> None:
        with suppress(zk.NodeExistsError):
            await link.call(lambda client: client.create_async(path, value, [*own, *READ_ACL_UNSAFE]))

    if not await link.call(lambda client: client.exists_async(f"{folder}/{_STATS}")):
        await create(folder, b"")
        await create(f"{folder}/{_LIMITS}", b"count=-1,bytes=-1")
        await create(f"{folder}/{_STATS}", b"count=0,bytes=0")  # creating it makes the servers count what is there


async def check_room(link: ZooKeeperConnection, base: str, puts: Mapping[str, bytes], deletes: Sequence[str]) -> None:
    """Raises Refused if these writes would grow the tree beyond what application data may use."""

    async def stored_size(key: str) -> int:
        stat = await link.call(lambda client: client.exists_async(path_of(base, key)))
        return stat.dataLength + room.KEY_OVERHEAD if stat else 0

    try:
        stats, _ = await link.call(lambda client: client.get_async(f"{_QUOTAS}{base}/{_STATS}"))
    except zk.NoNodeError:  # the operator is still 0.1.0
        return
    counted = {name: int(number) for name, number in re.findall(rb"(\w+)=(-?\d+)", stats)}
    size = counted[b"bytes"] + counted[b"count"] * room.KEY_OVERHEAD // _ZNODES_PER_KEY
    added = sum(len(value) + room.KEY_OVERHEAD for value in puts.values())
    if size + added <= room.data_limit(room.RAISED_LIMIT):
        return
    replaced = await asyncio.gather(*map(stored_size, [*puts, *deletes]))
    growth = added - sum(replaced)
    small_rewrite = all(replaced[: len(puts)]) and all(len(value) <= room.SMALL_VALUE_BYTES for value in puts.values())
    if growth > 0 and size + growth > room.data_limit(room.RAISED_LIMIT, modest=small_rewrite):
        raise Refused(room.no_room_for_data(room.RAISED_LIMIT))
