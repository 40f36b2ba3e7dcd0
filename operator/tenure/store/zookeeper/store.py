"""The store on ZooKeeper. `layout.py` says how keys and versions are kept."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from kazoo import exceptions as zk

from tenure.common import clock
from tenure.raft.core.machine import Txn
from tenure.raft.core.room import is_application_data
from tenure.raft.protocol.wire import command_fault, folder_fault, key_fault
from tenure.store.base import (
    DEFAULT_TIMEOUT,
    Committed,
    Conflict,
    Entry,
    Outcome,
    QuotaExceeded,
    Refused,
    StoreError,
    StoreUnavailable,
    Unknown,
)
from tenure.store.zookeeper import quota
from tenure.store.zookeeper.access import GROUP_DEPTH, parse_connect
from tenure.store.zookeeper.connection import ZooKeeperConnection
from tenure.store.zookeeper.latch import ZooKeeperLatches
from tenure.store.zookeeper.layout import STAMP, FailureCause, TransactionPlan, ancestors, key_of, path_of, version_of
from tenure.store.zookeeper.session import SESSION_TIMEOUT, Watcher, ZooKeeperSession

T = TypeVar("T")

# A session's replies come in order, so a lease renewal waits behind every large read that was sent before it.
MAX_DATA_READS = 32


@dataclass(frozen=True, slots=True)
class _Znode:
    data: bytes
    version: str | None  # None for a folder
    children: Sequence[str]


class ZooKeeperStore:
    """A `Store` on one ZooKeeper session."""

    linearizable_reads = False

    def __init__(self, hosts: str, credentials: Path | None = None, session_timeout: float = SESSION_TIMEOUT) -> None:
        """`hosts` is a connect string. Raises ValueError if it is none."""
        servers, self.base = parse_connect(hosts)
        self.session = ZooKeeperSession(servers, credentials, session_timeout)
        self.latches = ZooKeeperLatches(self)
        self._given = hosts, credentials
        self._data_reads = asyncio.Semaphore(MAX_DATA_READS)

    def with_own_session(self, timeout: float) -> "ZooKeeperStore":
        return ZooKeeperStore(*self._given, timeout)

    async def get(self, key: str, *, timeout: float = DEFAULT_TIMEOUT) -> Entry | None:
        _refuse(key_fault(key))
        run = self.session.run if is_application_data(key) else self.session.run_urgent
        return await run(lambda link: self._entry(link, key), timeout)

    async def list(self, folder: str, *, timeout: float = DEFAULT_TIMEOUT) -> Sequence[Entry]:
        _refuse(folder_fault(folder))
        top = path_of(self.base, folder[:-1])
        znodes = await self.session.run(lambda link: _walk(link, top), timeout)
        entries = (Entry(key_of(self.base, p), z.data, z.version) for p, z in znodes.items() if z.version and p != top)
        return sorted(entries, key=lambda entry: entry.key)

    def watch(self, key: str) -> AsyncGenerator[Entry | None, None]:
        _refuse(key_fault(key))
        return self.session.follow(path_of(self.base, key), lambda link, watcher: self._entry(link, key, watcher))

    async def txn(
        self,
        checks: Mapping[str, str | None],
        puts: Mapping[str, bytes] = {},
        deletes: Sequence[str] = (),
        *,
        timeout: float = DEFAULT_TIMEOUT,
        provided: str = "",
    ) -> Outcome:
        """`provided` is one more check: the absolute path of a znode that must exist."""
        _refuse(command_fault(Txn(dict(checks), dict(puts), [*deletes])))
        work = partial(self._transact, checks=checks, puts=puts, deletes=deletes, provided=provided)
        urgent = puts and not any(map(is_application_data, puts))  # most such writes are lease renewals
        give_up_at = clock.now() + timeout
        try:
            outcome = await (self.session.run_urgent if urgent else self.session.run)(work, timeout, repeat=False)
        except StoreUnavailable as error:
            return Unknown(str(error))
        if isinstance(outcome, Committed) and (folders := self._removable_folders(deletes)):
            with suppress(StoreError):
                await self.session.run(partial(_remove_if_empty, folders=folders), give_up_at - clock.now())
        return outcome

    async def purge(self, folder: str, *, timeout: float = DEFAULT_TIMEOUT) -> None:
        _refuse(folder_fault(folder))
        await self.session.run(lambda link: self._purge(link, path_of(self.base, folder[:-1])), timeout)

    async def close(self) -> None:
        await self.session.close()

    def _removable_folders(self, keys: Sequence[str]) -> Sequence[str]:
        """The folders above `keys`, deepest first. A group's top folders stay, since it cannot make them again."""
        depth = self.base.count("/") + GROUP_DEPTH + 1
        folders = {folder for key in keys for folder in ancestors(path_of(self.base, key)) if folder.count("/") > depth}
        return sorted(folders, key=len, reverse=True)

    async def _entry(self, link: ZooKeeperConnection, key: str, watcher: Watcher | None = None) -> Entry | None:
        async with self._data_reads if is_application_data(key) else nullcontext():
            znode = await _read(link, path_of(self.base, key), watcher)
        return Entry(key, znode.data, znode.version) if znode and znode.version else None

    async def _transact(
        self,
        link: ZooKeeperConnection,
        checks: Mapping[str, str | None],
        puts: Mapping[str, bytes],
        deletes: Sequence[str],
        provided: str,
    ) -> Outcome:
        # A `multi` goes through a quorum even if it only checks, and even if it fails.
        unchecked = [key for key in (*puts, *deletes) if key not in checks]
        while True:
            entries = await _each(unchecked, lambda key: self._entry(link, key))
            found = {key: entry.version if entry else None for key, entry in entries.items()}
            absent = [key for key, version in {**checks, **found}.items() if version is None]
            if link.access.managed:
                await quota.check_room(link, self.base, puts, absent)
            missing = await _missing_folders(link, [path_of(self.base, key) for key in absent])
            if self.base in missing and link.access.confined and not any(checks.values()):
                raise zk.NoAuthError(self.base)  # only the operator may create the base path
            plan = TransactionPlan(self.base, link.access, missing)
            if provided:
                plan.require(provided)
            plan.build(checks, found, puts, deletes)
            results = await link.call(plan.commit)
            # What came before the operation that failed is reported as rolled back.
            failures = (pair for pair in zip(plan.steps, results, strict=True) if _is_failure(pair[1]))
            match next(failures, None):
                case None:
                    return Committed(plan.versions)
                case step, zk.NoAuthError():
                    raise zk.NoAuthError(step.path)
                case step, zk.NodeExistsError():
                    if (
                        step.is_key
                        and not await _clear_folder(link, step.path)
                        and step.failure_cause is FailureCause.CALLER
                    ):
                        return Conflict()
                case step, zk.NoNodeError() | zk.BadVersionError():
                    if step.failure_cause is FailureCause.CALLER and not step.is_key:
                        return Conflict()
                case step, zk.NotEmptyError():
                    raise Refused(f"{step.path} is both a key and a folder")
                case step, zk.QuotaExceededError():
                    raise QuotaExceeded(f"ZooKeeper's quota leaves no room for {step.path}")
                case _, error:
                    raise error

    async def _purge(self, link: ZooKeeperConnection, top: str) -> None:
        while znodes := await _walk(link, top):
            if znodes[top].version:
                return  # `top` is a key, so there is no folder of that name
            await _each([*reversed(znodes)], lambda path: _remove(link, path, znodes[path]))
        for folder in reversed([folder for folder in ancestors(top) if len(folder) > len(self.base)]):
            with suppress(zk.NoAuthError):
                await _remove(link, folder, _Znode(b"", None, ()))


def _refuse(fault: str | None) -> None:
    # The limits are Raft's, so that what works on one back end works on the other.
    if fault:
        raise Refused(fault)


def _is_failure(result: object) -> bool:
    return isinstance(result, Exception) and not isinstance(result, zk.RolledBackError)


async def _together(*works: Awaitable[Any]) -> Sequence[Any]:
    """Sends the requests in order, without waiting for each reply. None is left running after a failure."""
    results = await asyncio.gather(*works, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


async def _each(names: Iterable[str], work: Callable[[str], Awaitable[T]]) -> dict[str, T]:
    names = tuple(dict.fromkeys(names))
    return dict(zip(names, await _together(*map(work, names)), strict=True)) if names else {}


async def _read(link: ZooKeeperConnection, path: str, watcher: Watcher | None = None) -> _Znode | None:
    while True:
        try:
            (data, stat), (children, again) = await _together(
                link.call(lambda client: client.get_async(path, watcher)),
                link.call(lambda client: client.get_children_async(path, include_data=True)),
            )
        except zk.NoNodeError:
            # Only `exists` can watch what is missing.
            if watcher is None or not await link.call(lambda client: client.exists_async(path, watcher)):
                return None
            continue
        if stat.mzxid == again.mzxid:  # else a write came between the two, and the stamp is another value's
            stamp = next((child for child in children if child.startswith(STAMP)), None)
            return _Znode(data or b"", version_of(stamp, stat.version) if stamp else None, children)


async def _walk(link: ZooKeeperConnection, top: str) -> dict[str, _Znode]:
    """Every key and folder from `top` down, parents first."""
    znodes: dict[str, _Znode] = {}
    level = [top]
    while level:
        read = {path: znode for path, znode in (await _each(level, lambda path: _read(link, path))).items() if znode}
        znodes |= read
        level = [f"{path}/{child}" for path, z in read.items() for child in z.children if not child.startswith(STAMP)]
    return znodes


async def _missing_folders(link: ZooKeeperConnection, paths: Sequence[str]) -> set[str]:
    async def is_missing(folder: str) -> bool:
        try:
            return not await link.call(lambda client: client.exists_async(folder))
        except zk.NoAuthError:  # ZooKeeper 3.9 answers so if the znode exists and its ACL does not admit us
            return False

    parents = await _each((path.rpartition("/")[0] for path in paths), is_missing)
    above = await _each((top for parent, gone in parents.items() if gone for top in ancestors(parent)), is_missing)
    return {folder for folder, gone in (above | parents).items() if gone}


async def _clear_folder(link: ZooKeeperConnection, path: str) -> bool:
    """Removes an empty folder from where a key should go. False if it is no folder."""
    znodes = await _walk(link, path)
    if path not in znodes or znodes[path].version:
        return False
    if any(znode.version for znode in znodes.values()):
        raise Refused(f"{path} is a folder, so it cannot be a key")
    await _each([*reversed(znodes)], lambda folder: _remove(link, folder, znodes[folder]))
    return True


async def _remove_if_empty(link: ZooKeeperConnection, folders: Sequence[str]) -> None:
    await _each(folders, lambda folder: _remove(link, folder, _Znode(b"", None, ())))


async def _remove(link: ZooKeeperConnection, path: str, znode: _Znode) -> None:
    """Does nothing if the znode has changed since it was read."""

    def send(client: Any) -> Any:
        multi = client.transaction()
        for stamp in (child for child in znode.children if child.startswith(STAMP)):
            multi.delete(f"{path}/{stamp}")
        multi.delete(path)
        return multi.commit_async()

    if any(isinstance(result, zk.NoAuthError) for result in await link.call(send)):
        raise zk.NoAuthError(path)
