"""A group's quota of room on a managed ensemble, as its own agents check it.

The operator puts a ZooKeeper quota on each of a group's folders, so the servers count what is below it. At a hard
limit they refuse every write there, even a renewal or a delete, since each write creates a stamp. So the hard limits
are a backstop, and a client refuses earlier: it reads the count before it adds a value or an election.
"""

import asyncio
import re
from collections.abc import Collection, Mapping

import msgspec
from kazoo import exceptions as zk

from tenure.raft.core import room
from tenure.raft.core.room import Account, Usage
from tenure.store.base import QuotaExceeded
from tenure.store.zookeeper.connection import ZooKeeperConnection
from tenure.store.zookeeper.layout import path_of

QUOTAS = "/zookeeper/quota"  # followed by the path that a quota is on
LIMITS, STATS = "zookeeper_limits", "zookeeper_stats"
TOTAL = "@usage"  # below the base path
ZNODES_PER_KEY = 2  # the key and its stamp


class TotalUsage(msgspec.Struct, rename="camel"):
    """The value of TOTAL. Quotas cannot be nested, so the operator adds up the groups' counts."""

    format: int = 1
    data_bytes: int = 0


async def read_counts(link: ZooKeeperConnection, folder: str) -> tuple[int, int] | None:
    """The bytes and znodes that the servers count in a folder. None if it has no quota yet."""
    try:
        stats, _ = await link.call(lambda client: client.get_async(f"{QUOTAS}{folder}/{STATS}"))
    except zk.NoNodeError:
        return None
    counted = {name: int(number) for name, number in re.findall(rb"(\w+)=(-?\d+)", stats)}
    return counted[b"bytes"], counted[b"count"]


async def read_usage(link: ZooKeeperConnection, folder: str) -> Usage | None:
    """The same, as the Raft store would count it."""
    if (counts := await read_counts(link, folder)) is None:
        return None
    keys = counts[1] // ZNODES_PER_KEY
    return Usage(counts[0] + keys * room.KEY_OVERHEAD, keys)


async def check_room(link: ZooKeeperConnection, base: str, puts: Mapping[str, bytes], new: Collection[str]) -> None:
    """Raises QuotaExceeded if these writes add values or elections that do not fit. `new` keys are missing now."""
    limited: dict[Account, dict[str, bytes]] = {}
    for key, value in puts.items():
        account = room.account_of(key)
        if account and (account.is_data or (key in new and room.is_lease_record(key))):
            limited.setdefault(account, {})[key] = value
    for account, values in limited.items():
        await _check_account(link, base, account, values, new)


async def _check_account(
    link: ZooKeeperConnection, base: str, account: Account, puts: Mapping[str, bytes], new: Collection[str]
) -> None:
    async def growth(key: str) -> int:
        stat = None if key in new else await link.call(lambda client: client.exists_async(path_of(base, key)))
        return max(len(puts[key]) - (stat.dataLength if stat else -room.KEY_OVERHEAD), 0)

    async def total() -> int:
        try:
            value, _ = await link.call(lambda client: client.get_async(f"{base}/{TOTAL}"))
        except zk.NoNodeError:  # the operator is still 0.1.0
            return 0
        return msgspec.json.decode(value, type=TotalUsage).data_bytes

    folder = path_of(base, account.group + (room.DATA if account.is_data else room.ELECTIONS))
    held, added = await asyncio.gather(read_usage(link, folder), asyncio.gather(*map(growth, puts)))
    if held is None or not any(added):
        return
    held.add(sum(added), sum(key in new for key in puts))
    if held.size > account.quota.size or (held.keys > account.quota.keys and any(key in new for key in puts)):
        raise QuotaExceeded(account.describe_quota(of_keys=held.size <= account.quota.size))
    if account.is_data:
        small_rewrite = all(key not in new and len(value) <= room.SMALL_VALUE_BYTES for key, value in puts.items())
        # The total is seconds old, so it may be far above the limit. Modest writes must not depend on it.
        if not (small_rewrite or held.size <= room.ALLOWANCE) and await total() >= room.data_limit(room.RAISED_LIMIT):
            raise QuotaExceeded(room.no_room_for_data(room.RAISED_LIMIT))
