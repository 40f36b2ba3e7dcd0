"""Finds out whether the members that have not confirmed a pause, or its end, are dead. Status then does not wait."""

import asyncio

from tenure.common import clock
from tenure.controller.groups.store_watcher import POLL_PERIOD, StoreWatcher
from tenure.election import roll_call

PATIENCE = 1.5 * POLL_PERIOD  # a live agent's confirmation has been polled by then
MAX_CALLS = 16  # at once


class Stragglers:
    """Serves one group UID."""

    def __init__(self) -> None:
        self._late_since: dict[str, float] = {}  # by the member's UID

    async def call(self, watcher: StoreWatcher) -> float | None:
        """Returns the seconds until it should be called again, if any."""
        store, roster, poll, now = watcher.store, watcher.roster, watcher.poll, clock.now()
        if not store or not roster or not poll or watcher.outage:
            return None
        late = [
            member
            for member in roster.members
            if (presence := poll.presences.get(member.uid))
            and presence.paused is (not roster.paused)
            and not roll_call.is_silent(presence)
        ]
        self._late_since = {member.uid: self._late_since.get(member.uid, now) for member in late}
        due = [member for member in late if now >= self._late_since[member.uid] + PATIENCE][:MAX_CALLS]
        self._late_since |= {member.uid: now for member in due}
        await asyncio.gather(*(roll_call.call(store, watcher.keys, member) for member in due))
        return min((max(since + PATIENCE - clock.now(), 0) for since in self._late_since.values()), default=None)
