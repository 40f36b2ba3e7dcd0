"""The StatefulSets that own a replicated group's pods. They carry no label to watch them by, so they are asked for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tenure.controller.groups import objects
from tenure.controller.groups.members import MemberPod
from tenure.controller.runtime import kinds
from tenure.controller.runtime.kinds import Kind, Obj
from tenure.controller.runtime.kube import Kube

MAX_REPLICAS = 500
_STATEFUL_SETS = Kind("apps/v1", "StatefulSet", "statefulsets")  # not the kind that is cached, which are Tenure's own


@dataclass(frozen=True, slots=True)
class UsersStatefulSet:
    parallel: bool
    pod_names: tuple[str, ...]  # that it should have, whether or not they exist


class Workloads:
    """What was last read of one group's StatefulSets. It reads nothing for a group without `replication`."""

    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._known: dict[str, UsersStatefulSet | None] = {}  # by UID; None if it has been deleted

    @property
    def expected_names(self) -> set[str]:
        return {name for known in self._known.values() if known for name in known.pod_names}

    async def read(self, group: Obj, members: Sequence[MemberPod], *, again: bool = False) -> None:
        """Reads those that it does not know yet, or with `again` all. Raises ApiError."""
        owners = {pod.owner["uid"]: pod.owner["name"] for pod in members if _is_stateful_set(pod.owner)}
        known = {}
        for uid, name in owners.items() if objects.spec_of(group).replication else ():
            if uid in self._known and not again:
                known[uid] = self._known[uid]
            else:
                found = await self._kube.get(_STATEFUL_SETS, kinds.key_of(group)[0], name)
                known[uid] = _parse(found) if found and kinds.uid_of(found) == uid else None
        self._known = known

    def objections(self, members: Sequence[MemberPod]) -> Iterator[str]:
        """A clause for each workload, or pod, that `replication` cannot work with."""
        for pod in members:
            if not pod.owner:
                yield f"the pod {pod.name} belongs to no StatefulSet"
            elif not _is_stateful_set(pod.owner):
                yield f"some pods belong to the {pod.owner['kind']} {pod.owner['name']}"
            elif (known := self._known.get(pod.owner["uid"])) and not known.parallel:
                yield f"the StatefulSet {pod.owner['name']} has podManagementPolicy: OrderedReady"


def _is_stateful_set(owner: Obj) -> bool:
    return (owner.get("apiVersion"), owner.get("kind")) == (_STATEFUL_SETS.api_version, _STATEFUL_SETS.kind)


def _parse(stateful_set: Obj) -> UsersStatefulSet:
    spec, name = stateful_set["spec"], kinds.name_of(stateful_set)
    first, count = spec.get("ordinals", {}).get("start", 0), min(spec["replicas"], MAX_REPLICAS)
    pod_names = tuple(f"{name}-{ordinal}" for ordinal in range(first, first + count))
    return UsersStatefulSet(spec["podManagementPolicy"] == "Parallel", pod_names)
