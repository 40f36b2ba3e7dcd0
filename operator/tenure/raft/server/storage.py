"""The data directory: a journal of writes in SQLite, appended to by one thread.

All that is waiting goes into one row, and so costs one fsync. A write with a snapshot deletes the rows before it.
"""

import fcntl
import os
import random
import secrets
import sqlite3
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from queue import SimpleQueue

from msgspec import DecodeError, msgpack

from tenure.common import clock
from tenure.raft.core.log import Saved
from tenure.raft.core.messages import Ballot, DiskWrite, Snapshot

FORMAT = 1
# After a slow sync the writer pauses briefly, so that clients which have just been answered get into the next one.
# Otherwise each of their writes would just miss a sync and wait for two, which is too long for a lease.
SLOW_SYNC, PAUSE_AFTER_SLOW_SYNC = 0.25, 0.04
# Folding the WAL into the database costs three more syncs, which on a slow disk is too long for a lease. So a node puts
# it off while its disk is slow. Each picks a size of its own, so that the others commit while one is at it.
CHECKPOINT_PAGES, SLOW_DISK_CHECKPOINT_PAGES = range(700, 1000), range(4000, 8000)
SLOW_DISK = 0.05  # a sync that takes longer
DATABASE, LOCK = "raft.db", "lock"
_APPLICATION_ID = int.from_bytes(b"TNRE")
_SCHEMA = "CREATE TABLE journal (row INTEGER PRIMARY KEY, crc INTEGER NOT NULL, writes BLOB NOT NULL)"
_REMEDY = "nothing was changed; empty it to let this node rejoin as a new one, and never restore it from a backup"


class StorageError(Exception):
    """One line that names the directory and the cause."""


def blank() -> DiskWrite:
    """The first write of a new node."""
    return DiskWrite(Ballot(secrets.token_hex(8)), Snapshot(), 1, [])


class Storage:
    """A node's locked data directory. `saved` is what it held at the start."""

    def __init__(self, directory: Path) -> None:
        """Locks and reads the directory, making it if need be. Blocks."""
        self._directory, self._path = directory, directory / DATABASE
        self._queue: SimpleQueue[DiskWrite | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._row = 0
        self._lock = -1
        self.syncs, self.sync_seconds = 0, 0.0
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = os.open(directory / LOCK, os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.saved = self._load()
            self._db = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
            self._db.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
                "PRAGMA secure_delete = OFF; PRAGMA cache_size = -256; PRAGMA journal_size_limit = 4194304"
            )
        except (OSError, sqlite3.Error, UnicodeDecodeError, StorageError) as error:
            if self._lock >= 0:
                os.close(self._lock)
            raise self._explain(error) from None

    def start(self, on_synced: Callable[[int], object], on_error: Callable[[StorageError], object]) -> None:
        """The callbacks run on the writing thread. After an error nothing more is written."""
        self._thread = threading.Thread(target=self._run, args=(on_synced, on_error), name="journal", daemon=True)
        self._thread.start()

    def write(self, write: DiskWrite) -> None:
        self._queue.put(write)

    def close(self, timeout: float) -> None:
        """Waits up to `timeout` for the queued writes. A thread that hangs on the disk ends with the process."""
        if self._thread:
            self._queue.put(None)
            self._thread.join(timeout)
        else:
            self._release()

    def _release(self) -> None:
        self._db.close()
        os.close(self._lock)

    def _run(self, on_synced: Callable[[int], object], on_error: Callable[[StorageError], object]) -> None:
        pages_by_slowness = {False: random.choice(CHECKPOINT_PAGES), True: random.choice(SLOW_DISK_CHECKPOINT_PAGES)}
        slow: bool | None = None
        try:
            while True:
                waiting = [self._queue.get()]
                waiting += [self._queue.get() for _ in range(self._queue.qsize())]
                if writes := [write for write in waiting if write]:
                    began = clock.now()
                    self._commit(self._db, writes)
                    self.syncs += 1
                    self.sync_seconds += (took := clock.now() - began)
                    on_synced(len(writes))
                    # SQLite takes a damaged WAL for a torn one, and silently drops the rest. This number shows it.
                    os.pwrite(self._lock, self._row.to_bytes(8), 0)
                    if (took > SLOW_DISK) != slow:
                        slow = took > SLOW_DISK
                        self._db.execute(f"PRAGMA wal_autocheckpoint = {pages_by_slowness[slow]}")
                    if took > SLOW_SYNC:
                        time.sleep(PAUSE_AFTER_SLOW_SYNC)
                if len(writes) < len(waiting):
                    return
        except (OSError, sqlite3.Error) as error:
            on_error(self._explain(error))
        finally:
            self._release()

    def _commit(self, db: sqlite3.Connection, writes: list[DiskWrite]) -> None:
        snapshots = [at for at, write in enumerate(writes) if write.snapshot]
        body = msgpack.encode(writes[snapshots[-1] :] if snapshots else writes)
        self._row += 1
        if snapshots:
            db.execute("BEGIN")
            db.execute("DELETE FROM journal")
            # SQLite would make two copies of a bound value, which for a full store is much of a node's memory.
            db.execute("INSERT INTO journal VALUES (?, ?, zeroblob(?))", (self._row, zlib.crc32(body), len(body)))
            with db.blobopen("journal", "writes", self._row) as blob:
                blob.write(body)
            db.execute("COMMIT")
        else:
            db.execute("INSERT INTO journal VALUES (?, ?, ?)", (self._row, zlib.crc32(body), body))

    def _create(self) -> None:
        """Builds the database under another name, so that a crash never leaves one without the node's identity."""
        draft = self._path.with_suffix(".new")
        draft.unlink(missing_ok=True)
        with closing(sqlite3.connect(draft, isolation_level=None)) as db:
            db.executescript(
                "PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF;"
                f"PRAGMA application_id = {_APPLICATION_ID}; PRAGMA user_version = {FORMAT}; {_SCHEMA}"
            )
            self._commit(db, [blank()])
        _sync(draft)
        draft.rename(self._path)
        _sync(self._directory)

    def _load(self) -> Saved:
        reached = int.from_bytes(os.pread(self._lock, 8, 0))
        if not self._path.exists():
            if reached or self._path.with_name(f"{DATABASE}-wal").exists():
                raise self._damaged(f"{DATABASE} is missing")
            self._create()
        if self._path.stat().st_size == 0:  # SQLite would delete the WAL of an empty database
            raise self._damaged(f"{DATABASE} is empty")
        # Read-only, since closing a writable connection would fold the WAL into a database that we may reject.
        with closing(sqlite3.connect(f"{self._path.absolute().as_uri()}?mode=ro", uri=True)) as db:
            if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
                raise self._damaged(f"{DATABASE} is not a Tenure database")
            if (found := db.execute("PRAGMA user_version").fetchone()[0]) != FORMAT:
                raise StorageError(
                    f"the data directory {self._directory} has format {found}, and this version reads only "
                    f"format {FORMAT}: run the newer version that wrote it"
                )
            db.execute("PRAGMA cache_size = -256")
            db.text_factory = lambda text: text.decode(errors="replace")
            if db.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok":
                raise self._damaged(f"{DATABASE} fails SQLite's integrity check")
            # The table's newer name, sqlite_schema, needs SQLite 3.33, which RHEL 8 and Ubuntu 20.04 lack.
            if db.execute("SELECT sql FROM sqlite_master").fetchall() != [(_SCHEMA,)]:
                raise self._damaged(f"the schema of {DATABASE} has changed")
            saved = self._replay(db)
        if self._row < reached:
            raise self._damaged(f"the journal ends at record {self._row} of {reached}")
        return saved

    def _replay(self, db: sqlite3.Connection) -> Saved:
        saved: Saved | None = None
        decoder = msgpack.Decoder(list[DiskWrite])
        for row, crc, body in db.execute("SELECT row, crc, CAST(writes AS BLOB) FROM journal ORDER BY row"):
            if zlib.crc32(body or b"") != crc or (saved and row != self._row + 1):
                raise self._damaged(f"journal record {row} fails its check")
            self._row = row
            try:
                writes = decoder.decode(body or b"")
            except DecodeError:
                raise self._damaged(f"journal record {row} cannot be read") from None
            for write in writes:
                if not saved:
                    if not (write.ballot and write.snapshot):
                        raise self._damaged("the journal has lost its beginning")
                    saved = Saved(write.ballot)
                saved.apply(write)
        if not saved:
            raise self._damaged("the journal is empty")
        return saved

    def _damaged(self, how: str) -> StorageError:
        how = "".join(char if char.isprintable() else "?" for char in how)  # it may quote damaged bytes
        return StorageError(f"the data directory {self._directory} is damaged ({how}): {_REMEDY}")

    def _explain(self, error: Exception) -> StorageError:
        if isinstance(error, StorageError):
            return error
        if isinstance(error, BlockingIOError):
            return StorageError(f"the data directory {self._directory} is in use by another process")
        if isinstance(error, UnicodeDecodeError):  # SQLite's own message quotes the damaged schema
            return self._damaged(f"the schema of {DATABASE} cannot be read")
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
            return self._damaged(str(error))
        cause = error.strerror if isinstance(error, OSError) else error
        advice = ": is the disk full or failing?" if code == sqlite3.SQLITE_IOERR else ""
        return StorageError(f"cannot write to the data directory {self._directory}: {cause}{advice}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
