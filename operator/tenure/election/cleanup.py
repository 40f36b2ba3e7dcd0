"""Removes abandoned run-time elections from the store. The operator runs this.

One transaction deletes an election's keys, on condition that its record is unchanged, and raises the roster's
`token_floor` above its token. That keeps both promises, with agents of 0.1.0 too:

  - Tokens still rise. An agent makes a missing record on condition of the roster's version, so it has read that floor.
  - There are never two holders. The record had not changed for longer than its lease, so nobody held it. A late
    write fails its version check, and a record that is made again is waited out like any missing one.
"""

from collections.abc import Collection, Mapping
from itertools import islice

from msgspec.structs import replace

from tenure.election.keys import Keys
from tenure.election.records import Record, Roster, State, encode
from tenure.store.base import Committed, Store

IDLE_TIME = 60.0  # an election that is joined again sooner keeps its record, and so needs no wait for a first leader
BATCH = 15  # each election takes four of a transaction's 64 operations
MAX_BATCHES = 20  # in one call


def is_abandoned(record: Record, unchanged_for: float) -> bool:
    """Whether a record may go once it has kept one version for `unchanged_for` seconds."""
    if record.state is State.CLOSED:
        return False  # it keeps agents from electing until the whole group is purged
    return unchanged_for >= IDLE_TIME + (record.lease_ms / 1000 if record.state is State.HELD else 0.0)


async def remove_abandoned(
    store: Store,
    keys: Keys,
    roster: Roster,
    roster_version: str,
    records: Mapping[str, tuple[Record, str]],
    unchanged_for: Mapping[str, float],
    keep: Collection[str] = (),
) -> list[str]:
    """Returns the names of the elections that it removed. What it leaves waits for the next call. Raises Refused.

    `records` has each election's record and version. Declared elections stay, and so do those in `keep`.
    """
    if roster.closed or roster.paused:  # during a pause a record says for whom its election is reserved
        return []
    kept = {*keep, *(declared.name for declared in roster.elections)}
    abandoned = (
        name for name, (record, _) in records.items() if name not in kept and is_abandoned(record, unchanged_for[name])
    )
    removed: list[str] = []
    while len(removed) < BATCH * MAX_BATCHES and (batch := list(islice(abandoned, BATCH))):
        above_all = max(records[name][0].token for name in batch) + 1
        roster = replace(roster, token_floor=max(roster.token_floor, above_all))
        checks = {keys.roster: roster_version} | {keys.record(name): records[name][1] for name in batch}
        deletes = [key(name) for name in batch for key in (keys.record, keys.tenure, keys.transfer)]
        outcome = await store.txn(checks, {keys.roster: encode(roster)}, deletes)
        if not isinstance(outcome, Committed):
            break
        roster_version = outcome.versions[keys.roster]
        removed += batch
    return removed
