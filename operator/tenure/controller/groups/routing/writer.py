"""Carries out routing's steps against the API server."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from tenure.common import clock, names
from tenure.controller.groups import lookups, objects
from tenure.controller.groups.members import MemberPod
from tenure.controller.groups.routing import core as routing
from tenure.controller.groups.routing import marks, slices
from tenure.controller.groups.routing.core import NO_SIGHTING, PodId, Route, Sighting
from tenure.controller.groups.routing.services import Target
from tenure.controller.groups.status.followers import is_follower
from tenure.controller.runtime import kinds
from tenure.controller.runtime.context import OperatorContext
from tenure.controller.runtime.kinds import GROUPS, MEMBER_PODS, SLICES, Obj
from tenure.controller.runtime.kube import ApiError, StaleView
from tenure.controller.runtime.owned import holds
from tenure.controller.runtime.reporting import post_event
from tenure.election.core import EXPIRED
from tenure.election.records import Record

POD_ENDED = "its pod is gone"


@dataclass(frozen=True, slots=True)
class Goal:
    """The route that a replica has evidence for, and what it knows of how that came about."""

    route: Route
    record: Record | None = None
    cause: str = ""  # why the route's token ended, or the one before it
    draining: bool = False  # former leaders may still carry connections, so they stay in the slices as terminating
    promoting: Route | None = None  # the holder in `record`, while its app is not promoted yet
    sighting: Sighting = NO_SIGHTING
    may_wait: bool = False
    stranded: frozenset[PodId] = frozenset()  # standbys that have come to know no later tenure, so their detour ends


class RouteWriter:
    """One attempt to bring one election's labels, slices and status up to a goal."""

    def __init__(
        self, context: OperatorContext, group: Obj, election: str, goal: Goal, turn: asyncio.Lock | None = None
    ) -> None:
        """`turn` is shared by a group's elections. They write the same pods and status, and would conflict."""
        self._turn = turn or asyncio.Lock()
        self.finished_at = 0.0
        self.waits = False  # it stopped short of the goal, as `may_wait` allowed
        self.met_detour = False  # a slice of the goal's route was marked as suspected
        self.standbys: dict[PodId, str] = {}  # to which slices lead under the token in status, with their addresses
        self._context = context
        self._group = group
        self._uid = kinds.uid_of(group)
        self._election = election
        self._goal = goal
        self._pods: dict[PodId, MemberPod] = {}
        self._slices: dict[str, tuple[Target, Obj]] = {}
        self._outside: dict[PodId, MemberPod] = {}  # pods that the cache does not list, having left the group
        self._gone: set[PodId] = set()
        self._failed: dict[str, ApiError] = {}  # slices, which must not hold up the labels
        self._fresh = False
        self._events: list[tuple[Route, str]] = []  # posted last, so that they delay no route

    async def run(self, superseded: Callable[[], bool] = lambda: False) -> None:
        """Raises StaleView after a conflict, and ApiError. Stops early for a newer goal, which gets its own run."""
        try:
            while step := self._next_step():
                self.waits = isinstance(step, routing.Wait)
                if self.waits or superseded():
                    break
                if not isinstance(step, routing.WritePod | routing.WriteStatus):
                    await self._take(step)
                    continue
                async with self._turn:
                    if isinstance(step := self._next_step(), routing.WritePod | routing.WriteStatus):
                        await self._take(step)
            self.finished_at = clock.now()
        finally:
            for route, message in self._events:
                reason, lost = ("LeaderElected", False) if route.pod else ("LeaderLost", True)
                once = f"{self._election}/{route.token}"
                await post_event(self._context.kube, self._group, reason, message, once=once, warning=lost)
        if self._failed:
            raise next(iter(self._failed.values()))

    def _next_step(self) -> routing.Step | None:
        view = self._view()
        return routing.next_step(self._uid, self._goal.route, view, self._goal.sighting) if view else None

    def _view(self) -> routing.View | None:
        group = self._context.cache.get(GROUPS, *kinds.key_of(self._group))
        if group is None or self._election not in objects.routed_elections(group):
            return None
        self._group = group
        self._pods = self._outside | {pod.id: pod for pod in lookups.pods_of(self._context, group)}
        self._slices = {}
        for target in lookups.targets_of(self._context, group):
            held = self._context.cache.get(target.kind, kinds.key_of(group)[0], target.name)
            ours = held and kinds.owned_by(held, group) and target.election == self._election
            if held and ours and target.name not in self._failed:
                self._slices[target.name] = target, held
                if marks.pulse_of(held, self._election).suspected:
                    self.met_detour |= marks.mark_of(held, self._election) == self._goal.route.mark
        status = objects.route_in_status(group, self._election)
        slice_views = [self._slice_view(*each, status) for each in self._slices.values()]
        standbys = (each.standby for each in slice_views if each.mark == status.mark)
        self.standbys = {pod: self._pods[pod].address for pod in standbys if pod}
        return routing.View(
            group_uid=kinds.uid_of(group),
            version=kinds.version_of(group),
            status=status,
            pods={id_: self._pod_view(pod) for id_, pod in self._pods.items()},
            slices=slice_views,
            gone=frozenset(self._gone),
            retired=kinds.deleting(group) or self._election not in objects.spec_of(group).election_names,
            fresh=self._fresh,
            promoting=self._goal.promoting,
            may_wait=self._goal.may_wait,
        )

    def _pod_view(self, pod: MemberPod) -> routing.PodView:
        role, mark = pod.labels.get(names.role_label(self._election)), marks.mark_of(pod.reference, self._election)
        version, follows = kinds.version_of(pod.reference), is_follower(self._group, self._election, pod)
        return routing.PodView(pod.id, version, role, mark, pod.is_member_of(self._group), pod.finished, follows)

    def _slice_view(self, target: Target, held: Obj, status: Route) -> routing.SliceView:
        mark, pulse = marks.mark_of(held, self._election), marks.pulse_of(held, self._election)
        # Any standby will do, and so will the leader, or replicas that chose differently would overwrite each other.
        first = next(iter(slices.listed_pods(held)), None) if pulse.suspected else None
        standby = first if self._can_stand_by(target, first, status) else None
        holder = self._pods.get(route.pod) if (route := self._goal.promoting) and route.pod else None
        # Slices are mended only once status shows the route, so status says what this one should hold.
        return routing.SliceView(
            name=target.name,
            version=kinds.version_of(held),
            mark=mark,
            intact=mark != status.mark or holds(held, self._contents(target, held, status, standby)),
            gated=holder is not None and slices.is_gated(self._group, target, holder),
            pulse=pulse,
            standby=standby,
            can_detour=self._can_stand_by(target, self._goal.sighting.standby, status),
            follows_labels=not kinds.owned_by(target.service, self._group),
        )

    def _can_stand_by(self, target: Target, pod: PodId | None, status: Route) -> bool:
        if pod is None or status.pod is None or pod == status.pod or pod in self._goal.stranded:
            return False
        standby, leader = self._pods.get(pod), self._pods.get(status.pod)
        return bool(standby and leader and slices.can_stand_by(self._group, target, standby, leader))

    def _contents(self, target: Target, held: Obj, route: Route, standby: PodId | None) -> Obj:
        # Only pods that the slice lists can stay in it, so one that any replica has removed is never put back.
        # A replica that has yet to hear of the route does not know whether they drain, and leaves them.
        draining = self._goal.draining or self.met_detour or standby or route != self._goal.route
        if route == self._goal.promoting and self._goal.record and self._goal.record.cause in ("", EXPIRED):
            draining = False
        first = standby or route.pod
        former = [
            self._pods[pod] for pod in slices.listed_pods(held) if draining and pod != first and pod in self._pods
        ]
        return slices.contents(self._group, target, self._pods.get(first) if first else None, former)

    async def _take(self, step: routing.Step) -> None:
        kube, (namespace, name) = self._context.kube, kinds.key_of(self._group)
        match step:
            case routing.Refresh():
                await kube.get(GROUPS, namespace, name)
                self._fresh = True
            case routing.LookUp(pod):
                found = await kube.get(MEMBER_PODS, namespace, pod.name)
                if found and kinds.uid_of(found) == pod.uid:
                    self._outside[pod] = MemberPod.of(found)
                else:
                    self._gone.add(pod)
            case routing.WriteSlices():
                await self._write_slices(step)
            case routing.WritePod(pod, role, mark):
                changes: Obj = {"labels": {names.role_label(self._election): role}}
                if mark != pod.mark:
                    changes["annotations"] = marks.annotations(self._election, mark)
                seen = _at_version(self._pods[pod.id].reference, pod.version)
                self._outside[pod.id] = MemberPod.of(await kube.patch(MEMBER_PODS, seen, {"metadata": changes}))
            case routing.WriteStatus(version, route):
                await self._write_status(version, route)

    async def _write_slices(self, step: routing.WriteSlices) -> None:
        # kube-proxy syncs at the first change and makes later ones wait a second. Sent all at once, any of them
        # may be the late one, so the slices of the group's own Service go ahead of the rest.
        def goes_first(each: routing.SliceView) -> bool:
            target = self._slices[each.name][0]
            return target.kind == SLICES and kinds.owned_by(target.service, self._group)

        first = [each for each in step.slices if goes_first(each)]
        rest = [each for each in step.slices if each not in first]
        # A detour's writes try for one sync. A second one would come just before the takeover, and delay the label's.
        for batch in [first + rest] if step.standby else [first, rest]:
            writes = [self._write_slice(each, step) for each in batch]
            for result in await asyncio.gather(*writes, return_exceptions=True):
                if result is not None:
                    raise result

    async def _write_slice(self, view: routing.SliceView, step: routing.WriteSlices) -> None:
        target, held = self._slices[view.name]
        changes = self._contents(target, held, step.route, step.standby)
        pulse = marks.pulse_annotations(self._election, step.route.token, step.pulse) if step.pulse else {}
        changes["metadata"]["annotations"] = marks.annotations(self._election, step.route.mark) | pulse
        try:
            written = await self._context.kube.patch(target.kind, _at_version(held, view.version), changes)
            if not holds(written, changes):
                raise ApiError(0, f"something else changes {target.kind.kind} {target.name} as it is written")
        except StaleView:
            raise
        except ApiError as error:
            self._failed[target.name] = error

    async def _write_status(self, version: str, route: Route) -> None:
        goal, election = self._goal, self._election
        before = objects.route_in_status(self._group, election)
        record = goal.record if goal.record and goal.record.token == route.token else None
        cause = (goal.cause or "the store lost its record") if route == goal.route else POD_ENDED
        status = objects.status_with_route(self._group, election, route, record, cause)
        await self._context.kube.set_status(GROUPS, _at_version(self._group, version), status)
        if route.pod:
            past = objects.routed_entries({"status": status})[election]["tenures"][1:2]
            why = "".join(f"; the tenure of {each['leader']} ended because {each['endCause']}" for each in past)
            self._events.append((route, f"{route.pod.name} leads {election} with token {route.token}{why}"))
        elif before.pod:
            self._events.append(
                (route, f"Nobody leads {election}; the tenure of {before.pod.name} ended because {cause}")
            )


def _at_version(obj: Obj, version: str) -> Obj:
    """`obj`, such that a write to it is conditional on the version that the step names."""
    return obj | {"metadata": obj["metadata"] | {"resourceVersion": version}}
