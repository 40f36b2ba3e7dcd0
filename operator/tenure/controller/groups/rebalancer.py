"""Moves a group's elections to better members, by transfer. `election/placement.py` decides what to move."""

from collections.abc import Mapping
from contextlib import suppress

from tenure.common import clock
from tenure.common.names import DEFAULT_ELECTION
from tenure.controller.groups import lookups, objects
from tenure.controller.groups.status.poller import PollResult
from tenure.controller.groups.store_watcher import POLL_RETRY, StoreWatcher
from tenure.controller.runtime.context import OperatorContext
from tenure.controller.runtime.kinds import Obj
from tenure.controller.runtime.reporting import post_event
from tenure.election import placement, roll_call
from tenure.election.keys import Keys
from tenure.election.placement import Bid, Move, PlacementView, Rebalancing, Seat
from tenure.election.promotion.records import MemberReport
from tenure.election.records import BadValue, Record, Roster, State, Transfer, decode, encode
from tenure.store.base import Committed, Store, StoreUnavailable


class Rebalancer:
    """Serves one group UID. Every replica runs one, and they take turns through the store."""

    def __init__(self, context: OperatorContext) -> None:
        self._context = context
        self._since: dict[Bid, float] = {}

    async def rebalance(self, group: Obj, watcher: StoreWatcher) -> float | None:
        """Returns the seconds until it should be called again, if any."""
        spec, store, roster, poll = objects.spec_of(group), watcher.store, watcher.roster, watcher.poll
        after_ms = spec.placement.rebalance_after_ms if spec.placement else None
        if not after_ms or spec.paused or not store or not roster or not poll or watcher.outage:
            self._since = {}
            return None
        if watcher.overdue:
            return POLL_RETRY
        keys, roster_version = watcher.keys, watcher.roster_version
        view = self._view(group, roster, poll, watcher.reports)
        since = self._since = placement.timed(self._since, view, clock.now())
        stored, version = await _read(store, keys)
        state = placement.reviewed(stored, view, clock.unix_ms())
        if state != stored:
            if await _record_review(store, keys, state, version, [m for m in stored.moves if m not in state.moves]):
                await self._report_setbacks(group, roster, stored, state)
            return POLL_RETRY
        move = placement.next_move(view, state, since, after_ms, clock.now(), clock.unix_ms())
        if not isinstance(move, Move):
            return move
        if _is_still_routing(group, view):
            return POLL_RETRY
        checks = {keys.rebalancing: version, keys.roster: roster_version}
        if await _is_still_able(store, keys, view, move) and await _request(store, keys, state, move, checks):
            names = {member.uid: member.name for member in roster.members}
            leader = names[view.seats[move.election].leader]
            message = f"{leader} hands {move.election} over to {names[move.to]}, which {move.reason}"
            await post_event(self._context.kube, group, "Rebalancing", message, once=f"{move.election}/{move.token}")
        return POLL_RETRY

    def _view(
        self, group: Obj, roster: Roster, poll: PollResult, reports: Mapping[str, MemberReport | None]
    ) -> PlacementView:
        uids = {member.name: member.uid for member in roster.members}
        runs = {
            (job.led_by, checkpoint.running.token)
            for job in roster.jobs
            if (checkpoint := poll.checkpoints.get(job.name)) and checkpoint.running
        }
        return PlacementView(
            roster=roster,
            presences=poll.presences,
            seats={
                name: Seat(token, uids.get(leader or "", ""), (name, token) in runs)
                for name, (token, leader) in poll.elections.items()
            },
            behind=placement.not_caught_up(roster, reports, poll.elections.get(DEFAULT_ELECTION, (0, None))[0]),
            ready_since={pod.uid: pod.readiness_changed_at for pod in lookups.members_of(self._context, group)},
        )

    async def _report_setbacks(self, group: Obj, roster: Roster, before: Rebalancing, after: Rebalancing) -> None:
        for uid, setback in after.setbacks.items():
            if setback != before.setbacks.get(uid) and (member := roster.member(uid)):
                message = f"{member.name} did not keep an election that was moved to it, so the next move waits longer"
                once = f"{uid}/{setback.at_ms}"
                await post_event(self._context.kube, group, "RebalanceUndone", message, once=once, warning=True)


def _is_still_routing(group: Obj, view: PlacementView) -> bool:
    """Whether status lags a change of leader. A move then would compete with it for the same pods and status."""
    seats = {name: view.seats.get(name) for name in objects.spec_of(group).election_names}
    return any(
        seat and seat.leader and objects.route_in_status(group, name).token < seat.token for name, seat in seats.items()
    )


async def _read(store: Store, keys: Keys) -> tuple[Rebalancing, str | None]:
    if (entry := await store.get(keys.rebalancing)) is None:
        return Rebalancing(), None
    try:
        return decode(entry.value, Rebalancing), entry.version
    except BadValue as error:
        raise StoreUnavailable(str(error)) from error


async def _record_review(store: Store, keys: Keys, state: Rebalancing, version: str | None, over: list[Move]) -> bool:
    """Also withdraws the request of each move that is over, so that one which was never served cannot fire later."""
    for move in over:
        with suppress(BadValue):
            entry = await store.get(keys.transfer(move.election))
            if entry and decode(entry.value, Transfer) == Transfer(token=move.token, to=move.to):
                await store.txn({keys.rebalancing: version, entry.key: entry.version}, deletes=[entry.key])
    return isinstance(await store.txn({keys.rebalancing: version}, {keys.rebalancing: encode(state)}), Committed)


async def _is_still_able(store: Store, keys: Keys, view: PlacementView, move: Move) -> bool:
    member, polled = view.roster.member(move.to), view.presences[move.to]
    fresh = await roll_call.call(store, keys, member) if member else None
    return fresh is not None and not fresh.ineligible and fresh.able_since_ms == polled.able_since_ms


async def _request(store: Store, keys: Keys, state: Rebalancing, move: Move, checks: dict[str, str | None]) -> bool:
    """Records the move and asks for its transfer in one transaction, if the tenure still runs."""
    entry = await store.get(keys.tenure(move.election))
    if entry is None or ((record := decode(entry.value, Record)).token, record.state) != (move.token, State.HELD):
        return False
    puts = {
        keys.rebalancing: encode(placement.with_move(state, move)),
        keys.transfer(move.election): encode(Transfer(token=move.token, to=move.to)),
    }
    return isinstance(await store.txn(checks | {entry.key: entry.version}, puts), Committed)
