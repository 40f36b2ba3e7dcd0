"""The replicated state: versioned keys. Pure, and the same on every node that has applied the same entries."""

from bisect import bisect_left, bisect_right, insort
from enum import IntEnum

from msgspec import Struct, msgpack

from tenure.raft.core.room import INITIAL_LIMIT, KEY_OVERHEAD, SMALL_VALUE_BYTES, Account, Usage, account_of

# Small values can be rewritten this far beyond the limit, so that a full store still renews and hands over leases.
OVERDRAFT_BYTES = 2 * 1024 * 1024


class Txn(Struct, frozen=True, array_like=True, gc=False, tag=1):
    checks: dict[str, str | None]
    puts: dict[str, bytes]
    deletes: list[str]


class Purge(Struct, frozen=True, array_like=True, gc=False, tag=2):
    folder: str


class SetLimit(Struct, frozen=True, array_like=True, gc=False, tag=3):
    """New in log format 2. Only a leader proposes it, once every member has said that it can apply that format."""

    limit: int


Command = Txn | Purge  # what a client may propose


class Result(IntEnum):
    COMMITTED = 0
    CONFLICT = 1
    FULL = 2


class _SnapshotState(Struct, array_like=True):
    # The incarnation, paired with the limit once that was changed. A node with log format 1 cannot decode the pair,
    # so it stops. If it could skip the limit, it would refuse writes that the other nodes apply.
    header: str | tuple[str, int]
    items: dict[str, tuple[bytes, int]]


encode = msgpack.Encoder().encode
_decode_command = msgpack.Decoder(Command | SetLimit).decode


class Machine:
    """The keys and values that a log's commands build up. `size` counts them against `limit`."""

    def __init__(self, incarnation: str = "") -> None:
        self.incarnation = incarnation  # part of every version, and new after each recovery
        self.limit = INITIAL_LIMIT
        self.items: dict[str, tuple[bytes, int]] = {}  # the value, and the index of the entry that wrote it
        self.size = 0
        self.usage: dict[Account, Usage] = {}  # for the leader's checks. No command's result depends on it
        self._keys: list[str] = []  # sorted, so that listing one group's folder does not go through every group's keys

    @classmethod
    def load(cls, data: bytes) -> "Machine":
        """The state in a snapshot's data, which is empty on a blank node."""
        machine = cls()
        if data:
            state = msgpack.decode(data, type=_SnapshotState)
            header, machine.items = state.header, state.items
            machine.incarnation, machine.limit = (header, INITIAL_LIMIT) if isinstance(header, str) else header
            for key in state.items:
                machine._count(key, machine._cost(key), 1)
            machine._keys = sorted(state.items)
        return machine

    def dump(self) -> bytes:
        return self._encode(self.incarnation, self.items)

    def version(self, index: int) -> str:
        """The version of every key put by the entry at `index`."""
        return f"{self.incarnation}.{index}"

    def get(self, key: str) -> tuple[bytes, str] | None:
        item = self.items.get(key)
        return (item[0], self.version(item[1])) if item else None

    def below(self, folder: str, after: str = "") -> list[str]:
        """The keys below `folder` that sort after `after`, in order."""
        span = self._span(folder)
        return self._keys[max(span.start, bisect_right(self._keys, after)) : span.stop]

    def apply(self, index: int, data: bytes) -> tuple[Result, list[str]]:
        """Run an encoded command. Also returns the keys that it changed."""
        command = _decode_command(data)
        items = self.items
        if isinstance(command, SetLimit):
            self.limit = command.limit
            return Result.COMMITTED, []
        if isinstance(command, Purge):
            return Result.COMMITTED, self._purge(command.folder)
        for key, version in command.checks.items():
            item = items.get(key)
            if version != (self.version(item[1]) if item else None):
                return Result.CONFLICT, []
        size = self.size + self._growth(command)
        overdrawn = size > self.limit and size > self.size
        if overdrawn and not (self.is_small_rewrite(command) and size <= self.limit + OVERDRAFT_BYTES):
            return Result.FULL, []
        deletes = self._deleted_by(command)
        for key in deletes:
            self._count(key, -self._cost(key), -1)
            del items[key], self._keys[bisect_left(self._keys, key)]
        for key, value in command.puts.items():
            if (item := items.get(key)) is None:
                insort(self._keys, key)
                self._count(key, len(key) + len(value) + KEY_OVERHEAD, 1)
            elif len(value) != len(item[0]):
                self._count(key, len(value) - len(item[0]), 0)
            items[key] = value, index
        return Result.COMMITTED, [*command.puts, *sorted(deletes)]

    def _growth(self, txn: Txn) -> int:
        """The bytes that `txn` would add to `size`. Negative if it frees room."""
        growth = -sum(map(self._cost, self._deleted_by(txn))) if txn.deletes else 0
        for key, value in txn.puts.items():
            item = self.items.get(key)
            growth += len(value) - len(item[0]) if item else len(key) + len(value) + KEY_OVERHEAD
        return growth

    def is_small_rewrite(self, txn: Txn) -> bool:
        return all(key in self.items and len(value) <= SMALL_VALUE_BYTES for key, value in txn.puts.items())

    def reborn(self, incarnation: str, drop: tuple[str, ...]) -> "Machine":
        """A copy in which no version is one that was seen before, without the keys that end in one of `drop`."""
        items = {key: (value, 0) for key, (value, _) in self.items.items() if not key.endswith(drop)}
        return Machine.load(self._encode(incarnation, items))

    def _encode(self, incarnation: str, items: dict[str, tuple[bytes, int]]) -> bytes:
        return encode(_SnapshotState(incarnation if self.limit == INITIAL_LIMIT else (incarnation, self.limit), items))

    def _deleted_by(self, txn: Txn) -> list[str]:
        return [key for key in set(txn.deletes) if key in self.items] if txn.deletes else []

    def _span(self, folder: str) -> slice:
        # Keys are ASCII, so every key below the folder sorts before the second bound.
        return slice(bisect_left(self._keys, folder), bisect_left(self._keys, folder + "\x80"))

    def _purge(self, folder: str) -> list[str]:
        keys = self.below(folder)
        del self._keys[self._span(folder)]
        for key in keys:
            self._count(key, -self._cost(key), -1)
            del self.items[key]
        return keys

    def _count(self, key: str, size: int, keys: int) -> None:
        self.size += size
        if account := account_of(key):
            usage = self.usage.setdefault(account, Usage())
            usage.add(size, keys)
            if not usage.keys:
                del self.usage[account]

    def _cost(self, key: str) -> int:
        return len(key) + len(self.items[key][0]) + KEY_OVERHEAD
