"""The client of the Raft store.

It holds a connection to every node, and each node says when it starts or stops leading. So when a leader dies
without a word, requests and watches move the moment its successor can serve.

It ignores a node that claims a lower term than one it has used, since that is usually a deposed leader. If such a node
gets a majority to confirm a read, then all nodes were restored from an older copy, and the client follows it.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from tenure.common import clock, tls
from tenure.common.logs import LogOnce
from tenure.raft.core.machine import Purge, Txn
from tenure.raft.protocol import wire
from tenure.raft.protocol.link import RaftConnection
from tenure.raft.protocol.pool import NodePool
from tenure.raft.protocol.wire import Code, Failed
from tenure.store.base import (
    DEFAULT_TIMEOUT,
    Committed,
    Conflict,
    Entry,
    Outcome,
    QuotaExceeded,
    Refused,
    StoreUnavailable,
    Unknown,
)
from tenure.store.lookups import LookupLog

log = logging.getLogger(__name__)

RETRY_PAUSE = 0.02
WATCH_RETRY = 1.0
ROLLBACK_RECHECK = 0.25


@dataclass(slots=True, eq=False)
class _KeySubscription:
    """One caller's watch on a key. It is sent again to each new leader."""

    key: str
    id: int = 0  # new for each subscription, so that nothing from an earlier one is believed
    latest: Entry | None = None
    news: asyncio.Event = field(default_factory=asyncio.Event)


class RaftStore:
    """A `Store` that sends every request to the ensemble's present leader."""

    linearizable_reads = True
    latches = None

    def __init__(self, hosts: str, credentials: Path | None = None) -> None:
        self._seeds = [wire.parse_address(host) for host in hosts.strip().rstrip("/").split(",") if host.strip()]
        if not self._seeds:
            raise ValueError("the store address names no host after raft://")
        self._pool = NodePool(
            tls.Credentials(credentials) if credentials else None,
            lambda: wire.Hello(wire.VERSION),
            self._on_frame,
            self._on_link,
            lambda: () if self._leader else self._seeds,
            None,
            LookupLog().record,
        )
        self._notices: dict[RaftConnection, wire.Notice] = {}
        self._leader: RaftConnection | None = None
        self._led = asyncio.Event()
        self._term = ("", 0)  # the cluster and term of the newest leader that we have used
        self._ids = count(1)
        self._calls: dict[int, tuple[RaftConnection, asyncio.Future[wire.Answer]]] = {}
        self._watches: dict[int, _KeySubscription] = {}
        self._closed = False
        self._log_once = LogOnce(log)
        self._readable_key = ""  # the last that a caller named, so that this credential may read it
        self._rollback_check: asyncio.Task[None] | None = None
        # A restored store gives out the same versions again. This makes them differ from those given out before.
        self._version_suffix = ""

    async def get(self, key: str, *, timeout: float = DEFAULT_TIMEOUT, quorum: bool = False) -> Entry | None:
        """With `quorum` the leader asks a majority even if it has a lease, so the read rests on no clock."""
        _refuse(wire.key_fault(key))
        self._readable_key = key
        answer, _ = await self._call(lambda id: wire.Get(id, key, quorum), clock.now() + timeout)
        if not isinstance(answer, wire.GetResult):
            raise _unavailable(answer)
        return self._entry(key, *answer.item) if answer.item else None

    async def list(self, folder: str, *, timeout: float = DEFAULT_TIMEOUT) -> Sequence[Entry]:
        _refuse(wire.folder_fault(folder))
        self._readable_key = f"{folder}-"
        deadline = clock.now() + timeout
        entries: list[Entry] = []
        while True:
            page, _ = await self._call(lambda id: wire.List(id, folder, entries[-1].key if entries else ""), deadline)
            if not isinstance(page, wire.Page):
                raise _unavailable(page)
            entries.extend(self._entry(*item) for item in page.items)
            if not page.more:
                return entries

    async def watch(self, key: str) -> AsyncGenerator[Entry | None, None]:
        _refuse(wire.key_fault(key))
        watch, self._readable_key = _KeySubscription(key), key
        self._subscribe(watch)
        self._pool.search()
        given: object = watch
        try:
            while True:
                await watch.news.wait()
                watch.news.clear()
                if watch.latest != given:
                    given = watch.latest
                    yield watch.latest
        finally:
            del self._watches[watch.id]
            if self._leader:
                self._leader.send(wire.Unwatch(watch.id))

    async def txn(
        self,
        checks: Mapping[str, str | None],
        puts: Mapping[str, bytes] = {},
        deletes: Sequence[str] = (),
        *,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> Outcome:
        # Versions never repeat, so one that replaces a version it checks can be sent twice and commit only once.
        repeatable = not (puts or deletes) or any(checks.get(key) for key in (*puts, *deletes))
        _refuse(wire.command_fault(Txn(dict(checks), dict(puts), [*deletes])))
        self._readable_key = next(iter((*checks, *puts, *deletes)), self._readable_key)

        def make(id: int) -> wire.Propose:
            # A version from before a rollback is sent as one that no key has.
            suffix = self._version_suffix
            sent = {key: v and (v.removesuffix(suffix) if v.endswith(suffix) else "") for key, v in checks.items()}
            return wire.Propose(id, Txn(sent, dict(puts), [*deletes]))

        answer, repeated = await self._call(make, clock.now() + timeout, repeatable)
        if not isinstance(answer, wire.Done):
            return Unknown(str(_unavailable(answer)))
        if answer.version is not None:
            return Committed(dict.fromkeys(puts, answer.version + self._version_suffix))
        return Unknown("the Raft leader changed") if repeated and (puts or deletes) else Conflict()

    async def purge(self, folder: str, *, timeout: float = DEFAULT_TIMEOUT) -> None:
        _refuse(wire.folder_fault(folder))
        self._readable_key = f"{folder}-"
        answer, _ = await self._call(lambda id: wire.Propose(id, Purge(folder)), clock.now() + timeout)
        if not isinstance(answer, wire.Done):
            raise _unavailable(answer)

    async def close(self) -> None:
        self._closed = True
        if self._rollback_check:
            self._rollback_check.cancel()
        await self._pool.close()
        self._led.set()

    def _entry(self, key: str, value: bytes, version: str) -> Entry:
        return Entry(key, value, version + self._version_suffix)

    async def _call(
        self, make: Callable[[int], wire.Request], deadline: float, repeatable: bool = True
    ) -> tuple[wire.Answer, bool]:
        """The answer, and whether an earlier try may have been carried out too."""
        repeated = False
        while link := self._leader or await self._find_leader(deadline):
            answer = await self._ask(link, make, deadline)
            if not isinstance(answer, Failed):
                return answer, repeated
            if answer.code is Code.REFUSED or answer.over_quota:
                if repeated:
                    return answer, repeated
                raise (QuotaExceeded if answer.over_quota else Refused)(answer.reason)
            repeated |= answer.code is Code.UNKNOWN
            if (repeated and not repeatable) or clock.now() + RETRY_PAUSE >= deadline:
                return answer, repeated
            if link is self._leader:
                await asyncio.sleep(RETRY_PAUSE)
        if self._closed:
            cause = "the client is closed"
        elif self._notices:
            cause = "the ensemble has no leader that can be reached"
        else:
            cause = f"no node of the ensemble answers ({self._pool.last_failure or 'timed out'})"
        return Failed(0, Code.NOT_LEADER, cause), repeated

    async def _ask(self, link: RaftConnection, make: Callable[[int], wire.Request], deadline: float) -> wire.Answer:
        loop = asyncio.get_running_loop()
        id, future = next(self._ids), loop.create_future()
        self._calls[id] = link, future
        timer = loop.call_later(deadline - clock.now(), self._give_up, id, "the Raft leader did not answer in time")
        link.send(make(id))
        if len(self._calls) == 1:
            link.flush()
        try:
            answer: wire.Answer = await future
        finally:
            timer.cancel()
            del self._calls[id]
        return answer

    async def _find_leader(self, deadline: float) -> RaftConnection | None:
        self._pool.search()
        try:
            async with asyncio.timeout(deadline - clock.now()):
                while not (self._leader or self._closed):
                    await self._led.wait()
        except TimeoutError:
            return None
        return self._leader

    def _give_up(self, id: int, cause: str) -> None:
        self._answer(Failed(id, Code.UNKNOWN, cause))

    def _answer(self, answer: wire.Answer) -> None:
        if (call := self._calls.get(answer.id)) and not call[1].done():
            call[1].set_result(answer)

    def _on_frame(self, link: RaftConnection, frame: wire.Frame) -> None:
        match frame:
            case wire.GetResult() if watch := self._watches.get(frame.id):
                watch.latest = self._entry(watch.key, *frame.item) if frame.item else None
                watch.news.set()
            case Failed() if watch := self._watches.get(frame.id):
                if frame.code is not Code.NOT_LEADER:
                    self._log_once.warning(f"cannot watch {watch.key}", frame.reason)
                asyncio.get_running_loop().call_later(WATCH_RETRY, self._watch_again, frame.id)
            case wire.GetResult() | wire.Done() | wire.Page() | Failed():
                self._answer(frame)
            case wire.Notice():
                self._notices.pop(link, None)
                self._notices[link] = frame
                for endpoint in frame.others:
                    self._pool.learn(endpoint)
                self._choose_leader()

    def _on_link(self, link: RaftConnection) -> None:
        if link.closed:
            self._notices.pop(link, None)
            self._abandon(lambda used: used is link, f"lost the Raft leader: {link.cause}")
            self._choose_leader()

    def _abandon(self, which: Callable[[RaftConnection], bool], cause: str) -> None:
        for id, (link, _) in self._calls.items():
            if which(link):
                self._give_up(id, cause)

    def _choose_leader(self) -> None:
        cluster, term = self._term

        def rank(link: RaftConnection) -> tuple[bool, int, bool, bool]:
            notice = self._notices[link]
            # Another cluster has a leader only after a recovery has ended ours.
            return notice.cluster != cluster, notice.term, not link.superseded, link is self._leader

        claims = [link for link, n in self._notices.items() if n.serving and (n.cluster != cluster or n.term >= term)]
        old, new = self._leader, max(claims, key=rank, default=None)
        if not (new or self._rollback_check or self._closed) and self._outdated_leader():
            self._rollback_check = asyncio.create_task(self._check_for_rollback())
        if new is old and (not new or self._term == (self._notices[new].cluster, self._notices[new].term)):
            return
        self._leader = new
        if not new:
            self._led.clear()
            self._pool.search()
            return
        notice = self._notices[new]
        if self._term != (notice.cluster, notice.term):
            self._term = notice.cluster, notice.term
            # The other nodes that claim to lead are deposed, and one that has crashed or hangs will never say so.
            for link in claims:
                if (self._notices[link].cluster, self._notices[link].term) != self._term:
                    del self._notices[link]
            self._abandon(lambda used: used.node != new.node, "the Raft leader changed")
        self._led.set()
        for watch in [*self._watches.values()]:
            if old:
                old.send(wire.Unwatch(watch.id))
            self._subscribe(watch)

    def _outdated_leader(self) -> RaftConnection | None:
        """A node that says it leads our cluster, in a lower term than we have used."""
        cluster, term = self._term
        claims = [link for link, n in self._notices.items() if n.serving and n.cluster == cluster and n.term < term]
        return max(claims, key=lambda link: self._notices[link].term, default=None)

    async def _check_for_rollback(self) -> None:
        while not self._leader and (link := self._outdated_leader()):
            used, claim = self._term, self._notices[link]
            # A majority was in the term that we used. Only if it has forgotten that can it confirm a lower term's read.
            answer = await self._ask(
                link, lambda id: wire.Get(id, self._readable_key, quorum=True), clock.now() + DEFAULT_TIMEOUT
            )
            if isinstance(answer, wire.GetResult) and (self._term, self._notices.get(link)) == (used, claim):
                log.warning(
                    "the ensemble is in term %d after term %d, so it was restored from an older copy:"
                    " the writes since that copy are lost",
                    claim.term,
                    used[1],
                )
                self._term, self._version_suffix = (claim.cluster, 0), f"~{next(self._ids)}"
                self._choose_leader()
            else:
                await asyncio.sleep(ROLLBACK_RECHECK)
        self._rollback_check = None

    def _subscribe(self, watch: _KeySubscription) -> None:
        self._watches.pop(watch.id, None)
        watch.id = next(self._ids)
        self._watches[watch.id] = watch
        if self._leader:
            self._leader.send(wire.Watch(watch.id, watch.key))

    def _watch_again(self, id: int) -> None:
        if watch := self._watches.get(id):
            self._subscribe(watch)


def _refuse(fault: str | None) -> None:
    if fault:
        raise Refused(fault)


def _unavailable(answer: wire.Answer) -> StoreUnavailable:
    return StoreUnavailable(
        answer.reason if isinstance(answer, Failed) else "the node's answer does not fit the request"
    )
