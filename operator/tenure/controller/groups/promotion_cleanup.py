"""Removes from the store what promotion no longer needs, and a permission to lose data that was not used in time."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from tenure.common import clock
from tenure.election.keys import Keys
from tenure.election.promotion.records import PromotionState
from tenure.election.records import BadValue, Roster, decode, encode
from tenure.store.base import Entry, Store

PERMISSION_MARGIN = 30.0


class PromotionCleanup:
    """Serves one group. Every write is conditional, so an old listing does no harm."""

    def __init__(self, store: Store, keys: Keys) -> None:
        self.state: PromotionState | None = None  # as last listed
        self._store = store
        self._keys = keys
        self._permission: tuple[str, int] | None = None  # the member, and the tenure that had last served
        self._permitted_at = 0.0

    async def clean(self, listing: Sequence[Entry], roster: Roster, roster_version: str) -> None:
        """`listing` has promotion's keys among others. Raises StoreError."""
        keys, self.state = self._keys, None
        entries = {entry.key: entry for entry in listing if entry.key.startswith(keys.promotion)}
        if roster.hooks is None:  # written by an operator that knows no hooks
            return
        checks: dict[str, str | None] = {keys.roster: roster_version}
        needed = {keys.promotion_state, *(keys.report(member.name) for member in roster.members)}
        if roster.hooks and (stored := entries.get(keys.promotion_state)):
            checks[stored.key] = stored.version
            with suppress(BadValue):
                self.state = decode(stored.value, PromotionState)
                await self._withdraw_unused_permission(self.state, stored.version, roster)
            if self.state is None:
                return
            needed |= set(map(keys.report, self.state.keepers))
        needed |= set(map(keys.report, roster.hooks.keepers))
        for key in entries.keys() - (needed if roster.hooks else set()):
            await self._store.txn(checks | {key: entries[key].version}, deletes=[key])

    async def _withdraw_unused_permission(self, state: PromotionState, version: str, roster: Roster) -> None:
        """It would otherwise take effect at some later failover, when nobody expects it."""
        permission = (state.accepted_loss, state.served_token) if state.accepted_loss else None
        if permission != self._permission:
            self._permission, self._permitted_at = permission, clock.now()
        hooks_ms = roster.hooks.promotion_ms if roster.hooks else 0
        limit = PERMISSION_MARGIN + (hooks_ms + roster.drain_timeout_ms + 2 * roster.largest_lease_ms) / 1000
        if permission and clock.now() > self._permitted_at + limit:
            key = self._keys.promotion_state
            await self._store.txn({key: version}, {key: encode(replace(state, accepted_loss=""))})
