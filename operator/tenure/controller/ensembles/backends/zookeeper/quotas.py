"""Keeps a hard ZooKeeper quota on each folder that a group can write. `store.zookeeper.quota` is the agents' side."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import msgspec
from kazoo import exceptions as zk
from kazoo.security import ACL, READ_ACL_UNSAFE

from tenure.raft.core import room
from tenure.store.zookeeper.access import GROUP_DEPTH, GROUP_FOLDERS
from tenure.store.zookeeper.connection import ZooKeeperConnection
from tenure.store.zookeeper.layout import ancestors, key_of
from tenure.store.zookeeper.quota import LIMITS, QUOTAS, STATS, TOTAL, TotalUsage, read_counts, read_usage

T = TypeVar("T")

# How far the hard limits are above the quotas that agents check. An election grows to seven znodes after that check.
SPARE_BYTES = 2 * room.MIB
HARD_ZNODES_PER_KEY = 5
AT_ONCE = 16  # requests, since news of a failover waits behind them on the operator's session


async def update_quotas(link: ZooKeeperConnection, base: str) -> None:
    """Gives new groups their quotas, removes those of deleted groups, and publishes the total. Safe to repeat."""
    # In this order, so that a group which is made meanwhile does not look deleted.
    with_quota = {path.removeprefix(QUOTAS) for path in await _group_folders(link, QUOTAS + base)}
    groups = await _group_folders(link, base)
    for group in with_quota.difference(groups):
        await _remove(link, base, group)
    await _map(partial(_add, link, base), set(groups) - with_quota)
    usages = await _map(lambda group: read_usage(link, f"{group}/{room.DATA}"), groups)
    total = msgspec.json.encode(TotalUsage(data_bytes=sum(usage.size for usage in usages if usage)))
    path = f"{base}/{TOTAL}"
    await _create(link, path, total, [*link.access.acl(()), *READ_ACL_UNSAFE])
    await link.call(lambda client: client.set_async(path, total))


async def _add(link: ZooKeeperConnection, base: str, group: str) -> None:
    acl = link.access.acl(key_of(base, group).split("/"))  # the group may read its own counts
    for parent in [*ancestors(QUOTAS + group)][QUOTAS.count("/") :]:
        await _create(link, parent, b"", link.access.acl(()))

    def create(client: Any) -> Any:
        multi = client.transaction()
        multi.create(QUOTAS + group, b"", acl)
        for name in GROUP_FOLDERS:
            multi.create(f"{QUOTAS}{group}/{name}", b"", acl)
            multi.create(f"{QUOTAS}{group}/{name}/{LIMITS}", _limits(name, 0, 0), acl)
            multi.create(f"{QUOTAS}{group}/{name}/{STATS}", b"count=0,bytes=0", acl)  # the servers count what is there
        return multi.commit_async()

    async def raise_above_present(name: str) -> None:
        counts = await read_counts(link, f"{group}/{name}")
        if counts and (limits := _limits(name, *counts)) != _limits(name, 0, 0):
            await link.call(lambda client: client.set_async(f"{QUOTAS}{group}/{name}/{LIMITS}", limits))

    await link.call(create)  # if it fails, the other operator replica was first, or the next round tries again
    await _map(raise_above_present, GROUP_FOLDERS)


def _limits(folder: str, size: int, znodes: int) -> bytes:
    """A group of 0.1.0 may already hold more than its quota, and must still be able to renew its leases."""
    quota = room.DATA_QUOTA if folder == room.DATA else room.ELECTION_QUOTA
    most_bytes, most_znodes = max(quota.size, size) + SPARE_BYTES, max(quota.keys * HARD_ZNODES_PER_KEY, 2 * znodes)
    return f"count=-1,bytes=-1=;byteHardLimit={most_bytes};countHardLimit={most_znodes}".encode()


async def _remove(link: ZooKeeperConnection, base: str, group: str) -> None:
    def delete(client: Any) -> Any:
        multi = client.transaction()
        for name in GROUP_FOLDERS:
            for path in (f"{name}/{LIMITS}", f"{name}/{STATS}", name):
                multi.delete(f"{QUOTAS}{group}/{path}")
        multi.delete(QUOTAS + group)
        return multi.commit_async()

    async def delete_if_empty(path: str) -> None:
        with suppress(zk.NoNodeError, zk.NotEmptyError):
            await link.call(lambda client: client.delete_async(path))

    await link.call(delete)
    for parent in reversed([path for path in ancestors(group) if len(path) > len(base)]):
        await delete_if_empty(QUOTAS + parent)


async def _group_folders(link: ZooKeeperConnection, top: str) -> list[str]:
    async def children(path: str) -> list[str]:
        try:
            return [f"{path}/{name}" for name in await link.call(lambda client: client.get_children_async(path))]
        except zk.NoNodeError:
            return []

    level = [top]
    for _ in range(GROUP_DEPTH):
        level = [child for found in await _map(children, level) for child in found]
    return level


async def _create(link: ZooKeeperConnection, path: str, value: bytes, acl: list[ACL]) -> None:
    if not await link.call(lambda client: client.exists_async(path)):
        with suppress(zk.NodeExistsError):
            await link.call(lambda client: client.create_async(path, value, acl))


async def _map(work: Callable[[str], Awaitable[T]], paths: Iterable[str]) -> list[T]:
    waiting, results = list(paths), list[T]()
    for first in range(0, len(waiting), AT_ONCE):
        results += await asyncio.gather(*map(work, waiting[first : first + AT_ONCE]))
    return results
