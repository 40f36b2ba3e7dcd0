"""Checks a write against its group's quota and the store's room, before it is proposed. `core.room` has the rules."""

from tenure.common import tls
from tenure.raft.core import machine, room
from tenure.raft.core.machine import SetLimit, Txn
from tenure.raft.core.messages import LOG_FORMAT
from tenure.raft.core.room import Account, Usage
from tenure.raft.protocol.wire import Code
from tenure.raft.server.node import Node
from tenure.raft.server.refusals import Refusal, RefusalCause

Growth = dict[Account | None, Usage]

_NO_ROSTER = Refusal(RefusalCause.FORBIDDEN, Code.REFUSED, "the group is not in the store, so it may add nothing")
_MAY_NOT_FIT = Refusal(RefusalCause.OVERLOADED, Code.BUSY, "little room is left, and earlier writes may take it")


class SpaceGuard:
    """The leader's view of the room that is used, counting writes that were proposed and have not been applied."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._pending: Growth = {}
        self._pending_bytes = 0
        self._allowance_ends: dict[Account, int] = {}  # the size to which an account that is out of room may grow
        self._raised_limit = False  # though it may not have committed yet

    def growth(self, txn: Txn) -> Growth:
        """The most that `txn` adds. What it frees does not count, since an earlier write may free the same keys."""
        growth: Growth = {}
        items = self._node.machine.items
        for key, value in txn.puts.items():
            item = items.get(key)
            size = len(value) - len(item[0]) if item else len(key) + len(value) + room.KEY_OVERHEAD
            if size > 0:
                growth.setdefault(room.account_of(key), Usage()).add(size, item is None)
        return growth

    def refusal(self, txn: Txn, growth: Growth, identity: str | None) -> Refusal | None:
        """Why `txn` must not be proposed now, if so. Raises the store's limit when that is first needed."""
        state = self._node.machine
        store_size = state.size + sum(added.size for added in growth.values())
        limit = self._raise_limit() if store_size + self._pending_bytes > room.data_limit(state.limit) else state.limit
        for account, added in growth.items():
            # A group at its quota must not keep the operator from ending its tenures and deleting it.
            if account is None or (identity == tls.OPERATOR and not account.is_data):
                continue
            # A certificate outlives its group, and nobody would ever delete what it wrote then.
            if identity not in (None, tls.OPERATOR) and account.group + room.ROSTER not in state.items:
                return _NO_ROSTER
            held, pending = state.usage.get(account, Usage()), self._pending.get(account, Usage())
            wanted = Usage(held.size + added.size, held.keys + added.keys)
            at_most = Usage(wanted.size + pending.size, wanted.keys + pending.keys)
            if not self._fault(txn, account, at_most, store_size + self._pending_bytes, limit):
                self._allowance_ends.pop(account, None)
            elif not self._is_within_allowance(txn, account, held, at_most):
                return self._fault(txn, account, wanted, store_size, limit) or _MAY_NOT_FIT
        return None

    def reserve(self, growth: Growth, sign: int = 1) -> None:
        """Counts a proposed write as made. With a `sign` of -1, stops doing so."""
        for account, added in growth.items():
            pending = self._pending.setdefault(account, Usage())
            pending.add(sign * added.size, sign * added.keys)
            self._pending_bytes += sign * added.size
            if not pending.size:
                del self._pending[account]

    def end_term(self) -> None:
        self._raised_limit = False
        self._allowance_ends.clear()

    def _fault(self, txn: Txn, account: Account, wanted: Usage, store_size: int, limit: int) -> Refusal | None:
        if wanted.size > account.quota.size:
            return Refusal(RefusalCause.BYTES, Code.REFUSED, account.describe_quota(of_keys=False), True)
        if wanted.keys > account.quota.keys:
            return Refusal(RefusalCause.KEYS, Code.REFUSED, account.describe_quota(of_keys=True), True)
        if account.is_data:
            modest = wanted.size <= room.ALLOWANCE or self._node.machine.is_small_rewrite(txn)
            ceiling, reason = room.data_limit(limit, modest=modest), room.no_room_for_data(limit)
        else:
            ceiling = room.election_limit(limit)
            reason = f"{room.no_room(ceiling)} for the elections of large groups"
        return Refusal(RefusalCause.STORE_FULL, Code.REFUSED, reason, True) if store_size > ceiling else None

    def _is_within_allowance(self, txn: Txn, account: Account, held: Usage, wanted: Usage) -> bool:
        """A group that is out of room keeps the elections that it has: their records and its members still change."""
        if account.is_data:
            return False
        items = self._node.machine.items
        if any(room.is_lease_record(key) and key not in items for key in txn.puts):
            return wanted.size <= room.ALLOWANCE // 2
        return wanted.size <= self._allowance_ends.setdefault(account, held.size + room.ALLOWANCE)

    def _raise_limit(self) -> int:
        """The limit under which the next proposal will be applied. It stays as it is while any member runs 0.1.0."""
        core, limit = self._node.core, self._node.machine.limit
        needed = limit < room.RAISED_LIMIT and not self._raised_limit
        if needed and core.leading and core.leading.all_can_apply(LOG_FORMAT):
            self._raised_limit = core.propose(machine.encode(SetLimit(room.RAISED_LIMIT))) is not None
            self._node.step_soon()
        return room.RAISED_LIMIT if self._raised_limit else limit
