"""What the cache keeps of an object. Whole pods and pod templates would be most of the operator's memory."""

from tenure.controller.groups.members import PARSED, MemberPod
from tenure.controller.runtime.kinds import CONTROLLER_REVISIONS, MEMBER_PODS, NODES, REPLICA_SETS, Kind, Obj


def trim(kind: Kind, obj: Obj) -> Obj:
    """Safe to repeat, and to call on an object that has only metadata."""
    obj["metadata"].pop("managedFields", None)
    if kind == MEMBER_PODS and "spec" in obj:
        return _without(obj, "spec", "status") | {PARSED: MemberPod.of(obj)}
    if kind in (REPLICA_SETS, CONTROLLER_REVISIONS):
        return _without(obj, "spec", "status", "data")
    if kind == NODES:
        return {"metadata": _without(obj["metadata"], "annotations")}
    return obj


def _without(obj: Obj, *fields: str) -> Obj:
    return {name: value for name, value in obj.items() if name not in fields}
