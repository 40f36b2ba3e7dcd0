"""The names of the pods that may hold acknowledged writes, as status and the roster carry them.

The agents keep the exact set in the store. Status holds every name of it and some more, and outlives the store's data,
so agents that find the store empty start from there. A name enters status before the roster.

The annotation `tenure.dev/forget` is a person's word that some of those pods, separated by commas, are gone for good.
"""

from collections.abc import Collection

from msgspec.structs import replace

from tenure.controller.groups import lookups
from tenure.controller.runtime import kinds
from tenure.controller.runtime.context import OperatorContext
from tenure.controller.runtime.kinds import GROUPS, Obj
from tenure.controller.runtime.reporting import post_event
from tenure.election.promotion.records import PromotionState
from tenure.election.records import Hooks, Roster

FORGET_ANNOTATION = "tenure.dev/forget"


def listed_in_status(group: Obj, field: str) -> list[str]:
    """`field` is "keepers" or "forgotten"."""
    return list(group.get("status", {}).get("promotion", {}).get(field, ()))


def added_to(
    roster: Roster, group: Obj, stored: Roster | None, state: PromotionState | None, expected: Collection[str]
) -> Roster:
    """The roster with its keepers. `expected` are the pods that the workload should have."""
    if not roster.hooks or not roster.hooks.copies:
        return roster
    before = (stored and stored.hooks) or Hooks()
    present = {member.name for member in roster.members}
    # A name stays for one more roster after its pod has gone, because agents add the names that they see there.
    keepers = {*present, *expected, *(member.name for member in (stored.members if stored else ()))}
    if state and state.copies:
        keepers |= set(state.keepers)
    else:
        keepers |= {*listed_in_status(group, "keepers"), *before.keepers}
    # A word that was given for one pod does not count for a later pod of its name.
    forgotten = set(listed_in_status(group, "forgotten")) & (keepers - present)
    hooks = replace(roster.hooks, keepers=tuple(sorted(keepers)), forgotten=tuple(sorted(forgotten)))
    return replace(roster, hooks=hooks)


def status_with(status: Obj, hooks: Hooks | None) -> Obj:
    """`status` with the lists that these hooks carry."""
    if not hooks:
        return {field: value for field, value in status.items() if field != "promotion"}
    promotion = status.get("promotion", {}) | {"keepers": list(hooks.keepers), "forgotten": list(hooks.forgotten)}
    return status | {"promotion": {field: value for field, value in promotion.items() if value}}


async def handle_forget(context: OperatorContext, group: Obj) -> Obj:
    """Moves the annotation into status, where it lasts only until its names have left. Returns the group."""
    if (text := kinds.annotations(group).get(FORGET_ANNOTATION)) is None:
        return group
    kube, occasion = context.kube, kinds.version_of(group)
    asked = {name.removeprefix("pod/") for name in text.replace(",", " ").split()}
    if refusal := _refusal(group, asked, {pod.name for pod in lookups.pods_of(context, group) if not pod.finished}):
        reason, message = (
            "ForgetRefused",
            f"The annotation {FORGET_ANNOTATION} was removed and had no effect: {refusal}",
        )
    else:
        reason, message = "Forgetting", f"{', '.join(sorted(asked))} will not be waited for once the others catch up"
        promotion = group["status"]["promotion"] | {
            "forgotten": sorted({*asked, *listed_in_status(group, "forgotten")})
        }
        group = await kube.set_status(GROUPS, group, group["status"] | {"promotion": promotion})
    group = await kube.patch(GROUPS, group, {"metadata": {"annotations": {FORGET_ANNOTATION: None}}})
    await post_event(kube, group, reason, message, once=occasion, warning=bool(refusal))
    return group


def _refusal(group: Obj, asked: set[str], pods: set[str]) -> str:
    keepers = listed_in_status(group, "keepers")
    if not asked:
        return "it names no pod"
    if unknown := sorted(asked - set(keepers)):
        return f"{unknown[0]!r} is not in status.promotion.keepers, which has {', '.join(keepers) or 'no names'}"
    if existing := sorted(asked & pods):
        return f"the pod {existing[0]} still exists: make sure that it has stopped, and delete it first"
    return ""
