"""Polls what the store has no watch for: the folders of members, elections and jobs. An answer shows that it serves."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from tenure.common import clock
from tenure.controller.groups.promotion_cleanup import PromotionCleanup
from tenure.election.cleanup import remove_abandoned
from tenure.election.keys import Keys
from tenure.election.records import BadValue, Checkpoint, Presence, Record, Roster, State, Trigger, V, decode
from tenure.store.base import Committed, Entry, Store


@dataclass(frozen=True, slots=True)
class Rollback:
    """An election's token has fallen, which only a restore of the store from an old copy can cause."""

    election: str
    before: int
    after: int


@dataclass(frozen=True, slots=True)
class PollResult:
    """What one poll found. It is equal from one poll to the next while nothing but renewals happens."""

    presences: Mapping[str, Presence] = field(default_factory=dict)  # by pod UID
    elections: Mapping[str, tuple[int, str | None]] = field(default_factory=dict)  # token and leader
    checkpoints: Mapping[str, Checkpoint] = field(default_factory=dict)
    rollback: Rollback | None = None  # the last that this poller has seen
    triggers: Mapping[str, Trigger] = field(default_factory=dict)  # that no leader has taken yet, by job


class StorePoller:
    """Polls one group's keys, and deletes those that are of no more use."""

    def __init__(self, store: Store, keys: Keys) -> None:
        self.records: dict[str, tuple[Record, str]] = {}  # with their versions
        self.promotion = PromotionCleanup(store, keys)
        self._store = store
        self._keys = keys
        self._since: dict[str, float] = {}  # when each of those versions was first read
        self._rollback: Rollback | None = None

    async def poll(self, roster: Roster | None, roster_version: str | None, keep: Collection[str] = ()) -> PollResult:
        """`keep` are elections that must not be removed as abandoned. Raises StoreError."""
        asked_at = clock.now()
        listing = await self._store.list(self._keys.elections)
        await self._read_records(listing)
        presences = list(_decoded(await self._store.list(self._keys.members), Presence))
        jobs = [job.name for job in roster.jobs] if roster else []
        stored = await self._store.list(self._keys.jobs) if jobs else []
        checkpoints = _by_job(stored, {self._keys.job(name): name for name in jobs}, Checkpoint)
        triggers = _by_job(stored, {self._keys.trigger(name): name for name in jobs}, Trigger)
        for entry, presence in presences:
            if roster and roster.member(presence.uid) is None:
                checks = {entry.key: entry.version, self._keys.roster: roster_version}
                await self._store.txn(checks, deletes=[entry.key])
        unchanged_for = {name: asked_at - since for name, since in self._since.items()}
        if roster and roster_version:
            await remove_abandoned(self._store, self._keys, roster, roster_version, self.records, unchanged_for, keep)
            await self.promotion.clean(listing, roster, roster_version)
        elections = {
            name: (record.token, _leader(record, unchanged_for[name], roster))
            for name, (record, _) in self.records.items()
        }
        by_uid = {presence.uid: presence for _, presence in presences}
        return PollResult(by_uid, elections, checkpoints, self._rollback, triggers)

    async def _read_records(self, listing: Sequence[Entry]) -> None:
        entries = [each for each in listing if self._keys.election_of(each.key)]
        records = {str(self._keys.election_of(e.key)): (record, e.version) for e, record in _decoded(entries, Record)}
        await self._note_rollback(records)
        same = {name for name, state in records.items() if self.records.get(name) == state}
        self._since = {name: self._since[name] if name in same else clock.now() for name in records}
        self.records = records

    async def _note_rollback(self, records: Mapping[str, tuple[Record, str]]) -> None:
        for name, (record, version) in records.items():
            before = self.records[name][0].token if name in self.records else 0
            check = {self._keys.record(name): version}
            # A read can be stale on some back ends, so a transaction must confirm it.
            if record.token < before and isinstance(await self._store.txn(check), Committed):
                self._rollback = Rollback(name, before, record.token)


def _leader(record: Record, unchanged_for: float, roster: Roster | None) -> str | None:
    holder = record.holder if record.state is State.HELD and unchanged_for < record.lease_ms / 1000 else None
    return holder.name if holder and (roster is None or roster.member(holder.uid)) else None


def _by_job(entries: Sequence[Entry], jobs: Mapping[str, str], kind: type[V]) -> dict[str, V]:
    """`jobs` has each job's name by its key."""
    return {jobs[entry.key]: value for entry, value in _decoded([e for e in entries if e.key in jobs], kind)}


def _decoded(entries: Sequence[Entry], kind: type[V]) -> Iterator[tuple[Entry, V]]:
    for entry in entries:
        with suppress(BadValue):
            yield entry, decode(entry.value, kind)
