"""How groups share a store's room, so that none takes what another needs to elect a leader.

The state machine has one limit for all keys, and every node must enforce the same one. Everything else here is checked
by the leader alone, before it proposes a write, so nodes of two releases cannot disagree about it.

A group has two accounts: one for its application's values, and one for the keys that Tenure keeps for it. The fuller
the store is, the fewer writes may grow it:

    up to 12/16 of the limit    any write within its account's quota
    up to 13/16                 a group's first values, and small rewrites of values
    up to 14/16                 Tenure's own keys
    up to the limit             the operator's writes, and a small allowance of Tenure's own keys for each group
"""

from dataclasses import dataclass
from typing import NamedTuple

KIB, MIB = 1024, 1024 * 1024

# A snapshot holds the whole state at once, so the limit bounds pauses and peak memory.
INITIAL_LIMIT = 16 * MIB  # what a store starts with, and all that nodes with log format 1 know
RAISED_LIMIT = 32 * MIB
KEY_OVERHEAD = 256  # counted for each key, beside its name and value

SMALL_VALUE_BYTES = 2 * KIB
ALLOWANCE = 128 * KIB  # of each account, which a group can still use once larger groups have filled the store

ROSTER, DATA, ELECTIONS = "roster", "data", "elections"  # in a group's folder


@dataclass(slots=True)
class Usage:
    """What an account holds, may hold, or is about to gain."""

    size: int = 0
    keys: int = 0

    def add(self, size: int, keys: int) -> None:
        self.size += size
        self.keys += keys


DATA_QUOTA = Usage(17 * MIB, 1024)  # the agent's API allows 256 values of 64 KiB
ELECTION_QUOTA = Usage(4 * MIB, 8192)


class Account(NamedTuple):
    """The keys that count against one quota."""

    group: str  # its folder, `<namespace>/<group>/<group UID>/`
    is_data: bool

    @property
    def quota(self) -> Usage:
        return DATA_QUOTA if self.is_data else ELECTION_QUOTA

    def describe_quota(self, *, of_keys: bool) -> str:
        amount = f"{self.quota.keys} keys" if of_keys else f"{self.quota.size // MIB} MiB"
        use = "application data: delete some values" if self.is_data else "elections, members and jobs"
        return f"the group has reached its quota of {amount} for {use}"


def section_of(key: str) -> str:
    """The folder in its group that a key is below, such as DATA. Empty if there is none."""
    parts = key.split("/", 4)
    return parts[3] if len(parts) == 5 else ""


def is_application_data(key: str) -> bool:
    return section_of(key) == DATA


def is_lease_record(key: str) -> bool:
    """Whether creating this key makes a new election."""
    return key.endswith("/@record")


def account_of(key: str) -> Account | None:
    """None for a key outside every group, and for a roster, whose size is not the group's doing."""
    parts = key.split("/", 3)
    if len(parts) < 4 or parts[3] == ROSTER:
        return None
    return Account(key.removesuffix(parts[3]), parts[3].startswith(f"{DATA}/"))


def data_limit(limit: int, *, modest: bool = False) -> int:
    """The size to which values may grow a store. A `modest` write is a small rewrite, or within the allowance."""
    return limit * (13 if modest else 12) // 16


def election_limit(limit: int) -> int:
    """The size to which Tenure's own keys may grow a store, before groups fall back on their allowances."""
    return limit * 14 // 16


def no_room_for_data(limit: int) -> str:
    return (
        f"the store has reached its limit of {data_limit(limit) // MIB} MiB for application data, which all groups"
        " of the ensemble share: delete some values"
    )


def no_room(limit: int) -> str:
    return f"the store has reached its limit of {limit // MIB} MiB"
