"""A tenant is all the connections that show one credential. This is what each may ask of a node, and at what cost.

Only groups have rates. The operator has none, and nor has a connection without TLS, which is a tenant of its own.
"""

from dataclasses import dataclass, field
from math import inf
from typing import Any

import msgspec

from tenure.raft.core import room
from tenure.raft.core.fairness import MAX_BACKLOG, Flow, TokenBucket
from tenure.raft.core.machine import Command, Machine, Purge
from tenure.raft.protocol.wire import Code
from tenure.raft.server import access
from tenure.raft.server.intake import Intake
from tenure.raft.server.refusals import Refusal, RefusalCause


@dataclass(frozen=True, slots=True, eq=False)
class Lane:
    """A kind of request, with a queue of its own. The numbers are costs, and a small request costs 1."""

    subject: str
    rate: int  # for each group, a second
    window: int  # that all tenants together may have on its way to disk
    batch: int  # that is taken from the queue in one turn of the loop


# In the order in which they are served. Each has a batch of its own, so a flood of renewals cannot starve the others.
RENEWALS = Lane("lease renewals", rate=4000, window=1024, batch=48)
LEASE_WATCHES = Lane("watches on elections", rate=4000, window=1024, batch=32)
METADATA = Lane("requests about members and jobs", rate=2000, window=512, batch=16)
ROSTER_WATCHES = Lane("watches on members and jobs", rate=4000, window=512, batch=16)
VALUES = Lane("requests for application data", rate=4000, window=512, batch=16)
LANES = RENEWALS, LEASE_WATCHES, METADATA, ROSTER_WATCHES, VALUES

BURST_SECONDS = 0.02  # of a lane's rate, which a group that was idle may use at once
WRITTEN_BYTES_PER_COST, READ_BYTES_PER_COST = room.KIB, 16 * room.KIB
KEYS_PER_COST, WATCHERS_PER_COST = 4, 32
NEWS_COST = 0.25
MAX_RENEWAL_COST = 4

# A group's quotas grow with its roster. Beyond a total, only groups that have few get more.
BASE_CONNECTIONS, CONNECTIONS_PER_MEMBER, MAX_CONNECTIONS_EACH = 32, 2, 1024
MAX_CONNECTIONS, FEW_CONNECTIONS = 4096, 8
BASE_WATCHES, WATCHES_PER_MEMBER, MAX_WATCHES_EACH = 4096, 1024, 32768
MAX_WATCHES, FEW_WATCHES = 131072, 128

FORGET_AFTER = 10.0  # a tenant outlasts its connections, or reconnecting would clear its debts


def lane_of_key(key: str, *, watched: bool = False) -> Lane:
    section = room.section_of(key)
    if section == room.ELECTIONS:
        return LEASE_WATCHES if watched else RENEWALS
    return VALUES if section == room.DATA else ROSTER_WATCHES if watched else METADATA


def lane_of_folder(folder: str) -> Lane:
    return VALUES if room.is_application_data(folder) else METADATA


def price(command: Command, encoded_bytes: int) -> tuple[Lane, int]:
    """A write's lane and cost. What it holds decides them, so a client cannot claim that it is urgent."""
    if isinstance(command, Purge):
        return lane_of_folder(command.folder), 1
    keys = len(command.checks) + len(command.puts) + len(command.deletes)
    cost = max(1, round(encoded_bytes / WRITTEN_BYTES_PER_COST), keys // KEYS_PER_COST)
    sections = set(map(room.section_of, (*command.puts, *command.deletes) or command.checks))
    if room.DATA in sections:
        return VALUES, cost
    return RENEWALS if sections == {room.ELECTIONS} and cost <= MAX_RENEWAL_COST else METADATA, cost


class _RosterMembers(msgspec.Struct):
    """All that a node reads of a roster."""

    members: list[msgspec.Raw] = []


class Tenant:
    """One credential's connections, watches and place in each lane."""

    def __init__(self, identity: str | None) -> None:
        self.identity = identity
        self.group = access.group_folder(identity)
        self.connections = self.watches = 0
        self.last_seen = -inf
        self.flows: dict[Lane, Flow[Any]] = {
            lane: Flow(TokenBucket(lane.rate, lane.rate * BURST_SECONDS), lane.rate)
            if self.group
            else Flow(TokenBucket(), MAX_BACKLOG)
            for lane in LANES
        }
        self.intake = Intake() if self.group else None
        self._roster: tuple[object, int] = None, 0  # the stored item, and its number of members

    def too_fast(self, lane: Lane) -> Refusal:
        reason = (
            f"the group has reached its quota of {lane.rate} {lane.subject} a second,"
            " in which each KiB written counts as one: slow down"
        )
        return Refusal(RefusalCause.RATE, Code.BUSY, reason)

    def members(self, state: Machine) -> int:
        item = state.items.get(f"{self.group}{room.ROSTER}")
        if item is not self._roster[0]:
            try:
                count = len(msgspec.json.decode(item[0], type=_RosterMembers).members) if item else 0
            except msgspec.MsgspecError:
                count = 0
            self._roster = item, count
        return self._roster[1]

    def watch_refusal(self, state: Machine, total: int) -> Refusal | None:
        """`total` is the number of all tenants' watches."""
        quota = min(BASE_WATCHES + WATCHES_PER_MEMBER * self.members(state), MAX_WATCHES_EACH) if self.group else inf
        if self.watches >= quota:
            return Refusal(RefusalCause.WATCHES, Code.BUSY, f"the group has reached its quota of {quota} watches")
        is_spared = self.watches < (FEW_WATCHES if self.group else MAX_WATCHES_EACH if self.identity else 0)
        if total >= MAX_WATCHES and not is_spared:
            reason = f"the Raft leader has reached its limit of {MAX_WATCHES} watches"
            return Refusal(RefusalCause.OVERLOADED, Code.BUSY, reason)
        return None

    def connection_refusal(self, state: Machine, total: int) -> Refusal | None:
        """`total` is the number of all tenants' connections."""
        quota = BASE_CONNECTIONS + CONNECTIONS_PER_MEMBER * self.members(state) if self.group else inf
        if self.connections >= (quota := min(quota, MAX_CONNECTIONS_EACH)):
            reason = f"the {'group' if self.group else 'credential'} has reached its quota of {quota} connections"
            return Refusal(RefusalCause.CONNECTIONS, Code.REFUSED, reason)
        is_spared = self.connections < (FEW_CONNECTIONS if self.group else MAX_CONNECTIONS_EACH if self.identity else 0)
        if total >= MAX_CONNECTIONS and not is_spared:
            reason = f"it has reached its limit of {MAX_CONNECTIONS} connections"
            return Refusal(RefusalCause.OVERLOADED, Code.REFUSED, reason)
        return None


@dataclass(slots=True)
class Tenants:
    """The tenants that are connected to a node, or were a moment ago."""

    _known: dict[str, Tenant] = field(default_factory=dict)

    def of(self, identity: str | None, now: float) -> Tenant:
        if identity is None:
            return Tenant(None)
        if identity not in self._known:
            since = now - FORGET_AFTER
            self._known = {name: old for name, old in self._known.items() if old.connections or old.last_seen > since}
            self._known[identity] = Tenant(identity)
        self._known[identity].last_seen = now
        return self._known[identity]
