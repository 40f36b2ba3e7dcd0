"""Finds the objects that belong to a group in the cache."""

from collections.abc import Mapping

from tenure.common import names
from tenure.controller.admission import injection
from tenure.controller.ensembles.identity import may_use
from tenure.controller.groups import objects
from tenure.controller.groups.binding import binding_of
from tenure.controller.groups.members import MemberPod
from tenure.controller.groups.routing import services
from tenure.controller.runtime import kinds
from tenure.controller.runtime.context import OperatorContext
from tenure.controller.runtime.kinds import ENSEMBLES, GROUPS, MEMBER_PODS, NODES, SERVICES, Obj


def current(context: OperatorContext, group: Obj) -> Obj | None:
    """The newest known state of this very group. None if it has gone, even if another has its name."""
    found = context.cache.get(GROUPS, *kinds.key_of(group))
    return found if found and kinds.uid_of(found) == kinds.uid_of(group) else None


def pods_of(context: OperatorContext, group: Obj) -> list[MemberPod]:
    """Every pod with the group's label, whether or not it is a member."""
    namespace, name = kinds.key_of(group)
    return [MemberPod.of(pod) for pod in context.cache.list(MEMBER_PODS, namespace, {names.GROUP_LABEL: name})]


def members_of(context: OperatorContext, group: Obj) -> list[MemberPod]:
    return [pod for pod in pods_of(context, group) if pod.is_member_of(group)]


def node_labels(context: OperatorContext, name: str | None) -> Mapping[str, str]:
    """Empty for a pod that has no Node yet, or one that is not known."""
    node = context.cache.get(NODES, "", name or "")
    return kinds.labels(node) if node else {}


def targets_of(context: OperatorContext, group: Obj) -> list[services.Target]:
    found = [*context.cache.children(SERVICES, group), *context.cache.role_services(*kinds.key_of(group))]
    return services.targets(group, {kinds.name_of(each): each for each in found}.values(), pods_of(context, group))


def ensemble_of(context: OperatorContext, group: Obj) -> Obj | None:
    """The Ensemble that the group elects on. None also if one of that name is somebody else's, or on another store."""
    if not (bound := binding_of(group)):
        return None
    ensemble = context.cache.get(ENSEMBLES, *bound.key)
    ours = ensemble and (not bound.own or kinds.owned_by(ensemble, group))
    return ensemble if ensemble and ours and may_use(group, ensemble) else None


def outdated_agents(context: OperatorContext, group: Obj, members: list[MemberPod]) -> dict[str, str]:
    """Why a new pod would get a different agent, by the name of each member for which it would."""
    wanted = injection.Injection(
        group=kinds.name_of(group),
        group_uid=kinds.uid_of(group),
        spec=objects.spec_of(group),
        image=context.options.image,
        store="",
    )
    return {pod.name: why for pod in members if (why := injection.outdated(pod.reference, wanted))}
