"""What every back end offers. `tests/integration/test_store_contract.py` holds them to it.

A key is a path such as `a/b/c`, of printable ASCII, and is never also the folder of another key.
Every back end has the limits of `raft.protocol.wire`, and gives each group a quota of room
(`raft.core.room`; an external ZooKeeper's size is its owner's to limit).
A version is opaque. It changes with every write, even of the same value, and never repeats: not
after a key is deleted and made again, and not after the store is wiped. A running client that notices a rollback
also never matches a version from before it.

Transactions are linearizable on every back end. Reads are linearizable on Raft and may be stale on
ZooKeeper, so whoever must be sure of a read confirms it with a transaction that only checks.
"""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from tenure.store.latches import Latches

DEFAULT_TIMEOUT = 2.0


class StoreError(Exception):
    """The message names the cause, in words fit for a status condition. It never holds a secret."""


class StoreUnavailable(StoreError):
    """No answer came in time. Trying again may work."""


class Refused(StoreError):
    """The request broke a limit or the credential does not allow it. Nothing was written."""


class QuotaExceeded(Refused):
    """The group has used up its share of the store. Deleting something, or asking less often, helps."""


@dataclass(frozen=True, slots=True)
class Entry:
    key: str
    value: bytes
    version: str


@dataclass(frozen=True, slots=True)
class Committed:
    versions: Mapping[str, str]  # of each key that was put


@dataclass(frozen=True, slots=True)
class Conflict:
    """A check failed. Nothing was written."""


@dataclass(frozen=True, slots=True)
class Unknown:
    """The transaction may have committed, may commit later, or may never. It commits at most once."""

    cause: str = ""


Outcome = Committed | Conflict | Unknown


class Store(Protocol):
    """Connects on first use and reconnects by itself. After a timeout it tries another server."""

    linearizable_reads: bool

    @property
    def latches(self) -> Latches | None:
        """None if this back end cannot share an election with Curator."""

    async def get(self, key: str, *, timeout: float = DEFAULT_TIMEOUT) -> Entry | None: ...

    async def list(self, folder: str, *, timeout: float = DEFAULT_TIMEOUT) -> Sequence[Entry]:
        """Every entry below `folder` (which ends in a slash), at any depth, by key. Not one snapshot."""

    def watch(self, key: str) -> AsyncGenerator[Entry | None, None]:
        """The key's state now and after each change, None while it is missing.

        It may be late and may skip states, but never gives one twice in a row. It is silent through an
        outage or a refusal and then goes on. Close it with `contextlib.aclosing`.
        """

    async def txn(
        self,
        checks: Mapping[str, str | None],
        puts: Mapping[str, bytes] = {},
        deletes: Sequence[str] = (),
        *,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> Outcome:
        """Write all or nothing, if each checked key has that version (None: is missing). Raises only Refused."""

    async def purge(self, folder: str, *, timeout: float = DEFAULT_TIMEOUT) -> None:
        """Delete `folder` and all below it. Not atomic, and safe to repeat."""

    async def close(self) -> None: ...
