"""Tells the roster which members run on the Nodes that `spec.placement.preferNodes` names."""

from collections.abc import Sequence

from msgspec.structs import replace

from tenure.controller.groups import objects
from tenure.controller.groups.members import MemberPod
from tenure.controller.runtime import kinds
from tenure.controller.runtime.cache import Cache
from tenure.controller.runtime.kinds import NODES, Obj
from tenure.election.records import Roster


def marked(cache: Cache, group: Obj, pods: Sequence[MemberPod], roster: Roster) -> Roster:
    placement = objects.spec_of(group).placement
    if not placement or not placement.prefer_nodes:
        return roster
    nodes = {pod.uid: cache.get(NODES, "", pod.node or "") for pod in pods}
    preferred = {uid for uid, node in nodes.items() if node and placement.prefers(kinds.labels(node))}
    return replace(roster, members=tuple(replace(each, preferred=each.uid in preferred) for each in roster.members))
