"""Decides when one election is routed and with which goal, and does what follows a route: metrics and repairs."""

import asyncio
from collections.abc import Callable

from tenure.common import clock
from tenure.common.durations import millis
from tenure.controller import metrics
from tenure.controller.groups import lookups, objects
from tenure.controller.groups.routing import marks, suspicion
from tenure.controller.groups.routing.core import Mark, PodId, Route
from tenure.controller.groups.routing.evidence import ASK_PERIOD, ASK_TIMEOUT, GRACE, Tracker
from tenure.controller.groups.routing.writer import Goal, RouteWriter
from tenure.controller.runtime import kinds
from tenure.controller.runtime.context import OperatorContext
from tenure.controller.runtime.kinds import GROUPS, MEMBER_PODS, Obj
from tenure.controller.runtime.kube import ApiError
from tenure.election.admin import request_transfer
from tenure.election.core import EXPIRED
from tenure.store.base import Store

# How long after `drainTimeout` a former leader stays in the slices. Its gate still carries the connections that it
# moved to the successor, and this is a pod's default grace period.
DRAIN_LINGER = 30.0
RENEWAL_POLL = 0.2
# After a standby has won: the time that Kubernetes gets to take the old leader out of the slices that follow labels.
UNLABELLING = 0.3
SUCCESSOR_WAIT = 2 * GRACE


class ElectionRouter:
    """Routes one election of one group. `refusal_changed` is called when the API server starts or stops refusing."""

    def __init__(
        self,
        context: OperatorContext,
        election: str,
        refusal_changed: Callable[[], object],
        turn: asyncio.Lock | None = None,
    ) -> None:
        self.refusal: str | None = None
        self._turn = turn
        self._context = context
        self._election = election
        self._refusal_changed = refusal_changed
        self._counted_token: int | None = None
        self._drained = Route()  # the newest route whose former leaders need not stay in the slices
        self._detour = Route(), 0.0  # the newest route that had one, and when that was last seen
        self._stranded: frozenset[PodId] = frozenset()
        self._pod_missing: tuple[Route, float] | None = None  # a route, and since when its pod has been missing

    async def route(self, group: Obj, tracker: Tracker, store: Store | None) -> float | None:
        """Returns the seconds until it should be called again, if any. Raises as `RouteWriter.run` does."""
        if self._election not in objects.spec_of(group).election_names:
            await self._retire(group, tracker.route)
            return None
        if wait := self._wait_for_successor(group, tracker.promoting or tracker.route):
            return wait
        drain_left, since = self._drain_left(group, tracker), tracker.route_since
        wait_left = since + UNLABELLING - clock.now()
        goal = Goal(
            tracker.route,
            tracker.record,
            tracker.cause,
            draining=drain_left is not None,
            promoting=tracker.promoting,
            sighting=tracker.suspicion.sighting,
            may_wait=wait_left > 0,
            stranded=self._stranded if tracker.in_doubt else frozenset(),
        )
        writer = RouteWriter(self._context, group, self._election, goal, self._turn)
        try:
            await writer.run(superseded=lambda: tracker.route != goal.route)
        except ApiError as error:
            if error.refused and not self.refusal:
                self._set_refusal(f"the API server refused a write that routes {self._election}: {error}")
            raise
        finally:
            if writer.met_detour:
                self._detour, self._drained = (goal.route, clock.now()), Route()
        self._set_refusal(None)
        self._stranded = frozenset()
        if writer.waits:
            return wait_left
        self._count(group, goal.route, writer.finished_at - since)
        if store and not kinds.deleting(group):
            await self._end_unroutable_tenure(group, goal.route, store)
        if tracker.in_doubt and writer.standbys:
            token = objects.route_in_status(group, self._election).token
            self._stranded = await suspicion.find_stranded(writer.standbys, self._election, token, ASK_TIMEOUT)
            return RENEWAL_POLL if self._stranded else ASK_PERIOD
        # The tracker reports a renewal only if the suspicion was its own, and not another replica's.
        return RENEWAL_POLL if writer.met_detour else drain_left

    def _wait_for_successor(self, group: Obj, newest: Route) -> float:
        """For how long to leave the route on a leader whose pod has just gone.

        A pod with no grace period vanishes while its agent still forwards. Emptying the slices would refuse those
        connections, and would make the successor's route wait a second for kube-proxy's next sync.
        """
        routed = objects.route_in_status(group, self._election)
        if routed.pod is None or newest.mark > routed.mark:
            return 0.0
        if any(pod.id == routed.pod and not pod.finished for pod in lookups.pods_of(self._context, group)):
            return 0.0
        if not self._pod_missing or self._pod_missing[0] != routed:
            self._pod_missing = routed, clock.now()
        return max(self._pod_missing[1] + SUCCESSOR_WAIT - clock.now(), 0.0)

    def _drain_left(self, group: Obj, tracker: Tracker) -> float | None:
        """For how long former leaders and standbys stay in the slices. None if they do not, as after a lapsed lease."""
        detoured = self._detour[0] == tracker.route
        if (
            tracker.route.pod is None
            or tracker.route == self._drained
            or (tracker.cause in ("", EXPIRED) and not detoured)
        ):
            return None
        drain = millis(objects.spec_of(group).drain_timeout) / 1000 + DRAIN_LINGER
        if (left := (self._detour[1] if detoured else tracker.route_since) + drain - clock.now()) > 0:
            return left
        # Removing them costs kube-proxy a sync, and a failover within the next second would have to wait for another.
        if not tracker.just_renewed and not tracker.in_doubt:
            return RENEWAL_POLL
        self._drained = tracker.route
        return None

    def _set_refusal(self, refusal: str | None) -> None:
        if refusal != self.refusal:
            self.refusal = refusal
            self._refusal_changed()

    def _count(self, group: Obj, route: Route, seconds: float) -> None:
        if route.pod and route.token > (self._counted_token or 0):
            if self._counted_token is not None:
                metrics.ROUTE_SECONDS.observe(seconds)
                metrics.LEADER_CHANGES.labels(*kinds.key_of(group), self._election).inc()
            self._counted_token = route.token

    async def _end_unroutable_tenure(self, group: Obj, route: Route, store: Store) -> None:
        """Asks for a new token if the leader's pod is marked as having ended this one, since marks never fall.

        That happens when an election is removed from the spec and put back while its leader still holds the lease.
        """
        pod = self._context.cache.get(MEMBER_PODS, kinds.key_of(group)[0], route.pod.name) if route.pod else None
        if pod and marks.mark_of(pod, self._election) == Mark(route.token, ended=True):
            await request_transfer(store, objects.keys_of(group), self._election, route.token)

    async def _retire(self, group: Obj, newest: Route) -> None:
        """Unlabels the pods of an election that was removed from the spec.

        Its entry stays in status to record its last token, until an application registers the name at run time.
        """
        election = self._election
        ended = Route(objects.route_in_status(group, election).token)
        await RouteWriter(self._context, group, election, Goal(ended, cause="the election was removed")).run()
        current = lookups.current(self._context, group)
        if not current or election in objects.spec_of(current).election_names:
            return
        if objects.route_in_status(current, election) == ended and (newest.token > ended.token or not ended.token):
            status = current.get("status", {})
            rest = [each for each in status.get("elections", ()) if each["name"] != election or each.get("runtime")]
            await self._context.kube.set_status(GROUPS, current, status | {"elections": rest})
