"""Keeps pods that were made without the group's hooks from leading.

The roster says so too, but an operator of 0.1.0 rewrites the roster from the pods alone. It does obey a priority of 0,
so that is set on the pod itself. The pod's own priority is put back if the hooks are removed.
"""

from collections.abc import Iterable

from tenure.common.names import PRIORITY_ANNOTATION
from tenure.controller.groups import objects
from tenure.controller.groups.members import MemberPod
from tenure.controller.runtime import kinds
from tenure.controller.runtime.kinds import MEMBER_PODS, Obj
from tenure.controller.runtime.kube import Kube

SAVED_PRIORITY = "tenure.dev/priority-before-hooks"


async def bar(kube: Kube, group: Obj, members: Iterable[MemberPod]) -> None:
    hooks = objects.spec_of(group).hooks
    for pod in members:
        annotations = kinds.annotations(pod.reference)
        changes: Obj = {}
        priority, saved = annotations.get(PRIORITY_ANNOTATION, ""), annotations.get(SAVED_PRIORITY)
        if pod.lacks(hooks) and pod.priority != 0:
            changes = {PRIORITY_ANNOTATION: "0", SAVED_PRIORITY: priority}
        elif not pod.lacks(hooks) and saved is not None:
            changes = {PRIORITY_ANNOTATION: (saved if pod.priority == 0 else priority) or None, SAVED_PRIORITY: None}
        if changes:
            await kube.patch(MEMBER_PODS, pod.reference, {"metadata": {"annotations": changes}})
