"""What to write next so that one election's labels and slices follow its record. No I/O and no clock.

Every replica routes, from a view that may be old, and any write may arrive late. Two things make that safe.
Each write is conditional on the version in the view. And status, pods and slices carry a mark, (token, ended),
that only rises. For a route with token t:

  1. Point every slice at the leader.
  2. If status names another pod, write `follower` and (status's token, ended) on it, even if it has no label.
     That changes the pod's version, so a write of `leader` that is still on its way fails.
  3. Write the route to status, on condition of the version that step 2 used.
  4. Write `leader` and (t, leading) on the new pod.

Only the pod in status is ever labelled, and status moves off a pod only once that pod's mark says that its tenure
has ended. So no two pods carry the label, whatever the order of the writes.

While a leader is only suspected to have died, its slices may lead to a standby, whose gate holds or forwards. No label
moves for that. Within one token a slice's `Pulse` orders these detours: a suspicion beats the renewal that it waited
after, and the next renewal beats the suspicion. The mark stays (t, leading), so a replica that knows no pulses, as one
of 0.1.0, still orders tenures rightly. It only takes a detour for damage, and points the slice at the leader again.

With hooks, a new holder leads only once its app has been promoted. Until then it gets only the slices that go through
its gate, which holds their connections.

The caller carries out the step, updates its view from the answer (after a conflict, from a new read) and asks again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tenure.common.names import FOLLOWER, LEADER


@dataclass(frozen=True, slots=True, order=True)
class Mark:
    """How far routing has come on one object. The end of a token sorts after its start."""

    token: int = 0
    ended: bool = True


@dataclass(frozen=True, slots=True, order=True)
class Pulse:
    """Orders the writes to one slice under one mark."""

    renewals: int = 0
    suspected: bool = False  # the renewal after that many is overdue


NO_PULSE = Pulse()


@dataclass(frozen=True, slots=True)
class PodId:
    name: str
    uid: str


@dataclass(frozen=True, slots=True)
class Route:
    """`pod` leads under `token`. With no pod: there is evidence that `token` has ended."""

    token: int = 0
    pod: PodId | None = None

    @property
    def mark(self) -> Mark:
        return Mark(self.token, self.pod is None)


@dataclass(frozen=True, slots=True)
class Sighting:
    """The newest renewal that a replica has seen. With a standby, it suspects that there will be no other."""

    token: int = 0
    renewals: int = 0
    standby: PodId | None = None


NO_SIGHTING = Sighting()


@dataclass(frozen=True, slots=True)
class PodView:
    id: PodId
    version: str
    role: str | None = None
    mark: Mark = Mark()
    member: bool = True  # has the group's label, and an agent of this group UID
    finished: bool = False  # none of its containers will run again
    follows: bool = True  # its app replicates from the leader, or the group has no hook for that


@dataclass(frozen=True, slots=True)
class SliceView:
    name: str
    version: str
    mark: Mark = Mark()
    intact: bool = True  # its addresses and ports are what its mark calls for
    pulse: Pulse = NO_PULSE
    standby: PodId | None = None  # the pod that it leads to on suspicion
    can_detour: bool = False  # all its ports would lead to gates of the sighting's standby
    follows_labels: bool = False  # its Service has a selector, so Kubernetes lists the labelled pod as well
    gated: bool = True  # all its ports are gates


@dataclass(frozen=True, slots=True)
class View:
    """What one replica believes the cluster holds for one election."""

    group_uid: str
    version: str  # the group's, and so its status's
    status: Route
    pods: Mapping[PodId, PodView]
    slices: Sequence[SliceView] = ()
    gone: frozenset[PodId] = frozenset()  # the API server said so; missing from the cache is not enough
    retired: bool = False  # the group is being deleted, or the election has left its spec
    fresh: bool = False  # the group was read from the API server during this attempt
    may_wait: bool = False  # the route is so new that there is time for `Wait`
    promoting: Route | None = None  # a holder whose app is not promoted yet


@dataclass(frozen=True, slots=True)
class LookUp:
    """Read the pod from the API server, and put it in `pods` or in `gone`."""

    pod: PodId


@dataclass(frozen=True, slots=True)
class Refresh:
    """Read the group from the API server."""


@dataclass(frozen=True, slots=True)
class Wait:
    """Stop here, and ask again once `may_wait` is over."""


@dataclass(frozen=True, slots=True)
class WriteSlices:
    """Point these slices at the standby, or else at the route, in any order. With no pulse, each keeps its own."""

    slices: tuple[SliceView, ...]
    route: Route
    pulse: Pulse | None = None
    standby: PodId | None = None


@dataclass(frozen=True, slots=True)
class WritePod:
    pod: PodView
    role: str | None
    mark: Mark


@dataclass(frozen=True, slots=True)
class WriteStatus:
    version: str
    route: Route


Step = LookUp | Refresh | Wait | WriteSlices | WritePod | WriteStatus


def next_step(group_uid: str, route: Route, view: View, sighting: Sighting = NO_SIGHTING) -> Step | None:
    """`route` is the newest that the store of `group_uid` has shown. None: there is nothing more to do."""
    if _is_another_group(group_uid, view):
        return None
    if step := _hold_for_promotion(view):
        return step
    if _status_is_ahead(route, view):
        route = view.status  # its writer may have died before step 4
    if route.pod and _has_ended(route.pod, view):
        route = Route(route.token)
    if route.pod and route.pod not in view.pods:
        return LookUp(route.pod)
    return (
        _unlabel_ahead_of_marks(route, view)
        or _point_slices(route, view)
        or _fence_predecessor(route, view)
        or _record(route, view)
        or _repair(_unlabel_impostor(view), view)
        or _label_leader(route, view)
        or _follow_pulse(route, view, sighting)
        or _repair(_mend_slices(route, view) or _label_follower(view), view)
    )


def _hold_for_promotion(view: View) -> Step | None:
    route = view.promoting
    if route is None or route.pod is None or route.pod not in view.pods or _has_ended(route.pod, view):
        return None
    behind = tuple(each for each in view.slices if each.gated and _slice_is_behind(each, route))
    return WriteSlices(behind, route) if behind else None


# The four steps


def _point_slices(route: Route, view: View) -> Step | None:
    behind = tuple(each for each in view.slices if _slice_is_behind(each, route))
    return WriteSlices(behind, route) if behind else None


def _fence_predecessor(route: Route, view: View) -> Step | None:
    old = view.status.pod
    if old is None or old == route.pod or _is_gone(old, view):
        return None
    if old not in view.pods:
        return LookUp(old)
    pod, mark = view.pods[old], Mark(view.status.token, ended=True)
    return None if _is_fenced(pod, mark) else WritePod(pod, _resting_role(pod, view), mark)


def _record(route: Route, view: View) -> Step | None:
    return WriteStatus(view.version, route) if route != view.status else None


def _label_leader(route: Route, view: View) -> Step | None:
    if route.pod is None:
        return None
    pod = view.pods[route.pod]
    if not pod.member or _pod_is_ahead(pod, route.mark) or (pod.role, pod.mark) == (LEADER, route.mark):
        return None
    return WritePod(pod, LEADER, route.mark)


# Early routing


def _follow_pulse(route: Route, view: View, sighting: Sighting) -> Step | None:
    if route.pod is None or sighting.token != route.token:
        return None
    current = [each for each in view.slices if _shows(each, route)]
    suspicion, renewal = Pulse(sighting.renewals, suspected=True), Pulse(sighting.renewals)
    if sighting.standby and (due := tuple(e for e in current if e.can_detour and _pulse_is_behind(e, suspicion))):
        return WriteSlices(due, route, suspicion, sighting.standby)
    # A renewal is written only over a suspicion, so that a healthy leader costs no write.
    due = tuple(each for each in current if each.pulse.suspected and _pulse_is_behind(each, renewal))
    return WriteSlices(due, route, renewal) if due else None


def _unlabel_ahead_of_marks(route: Route, view: View) -> Step | None:
    """When the standby has won, only its predecessor's label still sends traffic astray.

    Any write to a slice, even of a mark, would use up kube-proxy's sync and keep that label in effect for a second.
    """
    behind = [each for each in view.slices if _slice_is_behind(each, route)]
    arrived = [each for each in behind if route.pod and each.standby == route.pod]
    if not view.may_wait or route == view.status or not any(each.follows_labels for each in arrived):
        return None
    others = tuple(each for each in behind if each not in arrived)
    return WriteSlices(others, route) if others else _fence_predecessor(route, view) or Wait()


# Repairs, which move no mark


def _repair(step: Step | None, view: View) -> Step | None:
    # No mark orders repairs, so the group is read first: an old view would undo a deletion or a change of spec.
    return Refresh() if step and not view.fresh else step


def _unlabel_impostor(view: View) -> Step | None:
    pod = next((pod for pod in _bystanders(view) if pod.role == LEADER), None)
    return WritePod(pod, _resting_role(pod, view), pod.mark) if pod else None


def _label_follower(view: View) -> Step | None:
    pod = next((pod for pod in _bystanders(view) if pod.role != _resting_role(pod, view)), None)
    return WritePod(pod, _resting_role(pod, view), pod.mark) if pod else None


def _mend_slices(route: Route, view: View) -> Step | None:
    damaged = tuple(each for each in view.slices if each.mark == route.mark and not each.intact)
    return WriteSlices(damaged, route) if damaged else None


def _bystanders(view: View) -> list[PodView]:
    others = (pod for pod in view.pods.values() if pod.id != view.status.pod)
    return [pod for pod in others if not (pod.member and _leads_unseen(pod, view))]


def _resting_role(pod: PodView, view: View) -> str | None:
    return FOLLOWER if pod.member and pod.follows and not view.retired else None


# The conditions


def _is_another_group(group_uid: str, view: View) -> bool:
    return view.group_uid != group_uid


def _status_is_ahead(route: Route, view: View) -> bool:
    return view.status.mark >= route.mark


def _slice_is_behind(each: SliceView, route: Route) -> bool:
    return each.mark < route.mark


def _shows(each: SliceView, route: Route) -> bool:
    return each.mark == route.mark


def _pulse_is_behind(each: SliceView, pulse: Pulse) -> bool:
    return each.pulse < pulse


def _is_gone(pod: PodId, view: View) -> bool:
    return pod in view.gone


def _has_ended(pod: PodId, view: View) -> bool:
    return pod in view.gone or (pod in view.pods and view.pods[pod].finished)


def _is_fenced(pod: PodView, mark: Mark) -> bool:
    return pod.mark >= mark


def _pod_is_ahead(pod: PodView, mark: Mark) -> bool:
    return pod.mark > mark


def _leads_unseen(pod: PodView, view: View) -> bool:
    """Whether the pod was labelled for a token that this view's status has yet to show."""
    return pod.mark.token > view.status.token
