"""What a group's status says of its hooks and its members' data. No I/O."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from tenure.common import clock, names
from tenure.controller.admission import mesh
from tenure.controller.groups import keepers, objects
from tenure.controller.groups.members import MemberPod
from tenure.controller.groups.status.wording import by_reason, listed
from tenure.controller.runtime import kinds
from tenure.controller.runtime.kinds import Obj
from tenure.controller.runtime.reporting import Condition
from tenure.election.candidacy import LACKS_HOOKS
from tenure.election.promotion.records import EMPTY, Activity, MemberReport, PromotionState
from tenure.election.records import Record, Roster, State
from tenure.resources.status import PromotionStatus

REFRESH_PERIOD = 60.0  # of what changes all the time in a busy group: positions, and the output of a failing hook
MAX_ERROR = 400
BLOCKED, CONDITION, UNKNOWN = "WaitingForData", "Replicating", "Unknown"
_FIELDS = "phase", "followedToken", "position", "hookError"
# A change before this mark is written at once: the epoch, which hook failed, and why a member cannot lead.
_GIST_ENDS_AT = {"position": " ", "hookError": ":", "reason": ":"}
_HOLDING = Activity.PROMOTING, Activity.SERVING


@dataclass(frozen=True, slots=True, kw_only=True)
class PromotionFacts:
    """What one replica has heard of a group's promotion."""

    state: PromotionState | None = None
    record: Record | None = None  # of the election "main"
    # By name, with None for a member that has none. A member is missing while this replica does not know.
    reports: Mapping[str, MemberReport | None] = field(default_factory=dict)
    workload_objections: Sequence[str] = ()
    now_ms: int = 0


def with_members_data(
    group: Obj, status: Obj, pods: Sequence[MemberPod], roster: Roster | None, facts: PromotionFacts
) -> Obj:
    """Adds `promotion`, and each member's phase, position and hook error."""
    if not objects.spec_of(group).hooks:
        return status
    old: Obj = group.get("status", {})
    before = {each["uid"]: each for each in old.get("members", ()) if "uid" in each}
    uids, summary = {pod.name: pod.uid for pod in pods}, _summary(group, roster, facts.state)
    members = [each | {"uid": uids[each["name"]]} for each in status["members"]]
    fresh = [each | _member_data(group, each, before.get(each["uid"], {}), facts) for each in members]
    if fresh != old.get("members") and _refresh_in(summary, facts.now_ms) == 0:
        summary["positionsTime"] = clock.timestamp(facts.now_ms)
        return status | {"members": fresh, "promotion": summary}
    # While nobody leads, a person may choose a leader by the positions, so they are not held back.
    slow = {name: end for name, end in _GIST_ENDS_AT.items() if name != "position" or "leader" in status}
    held = [each | _with_same_gist(before.get(each["uid"], {}), each, slow) for each in fresh]
    return status | {"members": held if held == old.get("members") else fresh, "promotion": summary}


def _with_same_gist(before: Obj, entry: Obj, fields: Mapping[str, str]) -> Obj:
    """Those of the fields in `before` that say much the same as the entry's."""
    return {
        name: before[name]
        for name, end in fields.items()
        if name in before and name in entry and before[name].partition(end)[0] == entry[name].partition(end)[0]
    }


def next_refresh_in(status: Obj, now_ms: int) -> float | None:
    """The seconds until a position that was held back may be written."""
    return _refresh_in(status["promotion"], now_ms) or None if "promotion" in status else None


def _refresh_in(summary: Obj, now_ms: int) -> float:
    if "positionsTime" not in summary:
        return 0.0
    age = now_ms / 1000 - datetime.fromisoformat(summary["positionsTime"]).timestamp()
    return max(REFRESH_PERIOD - abs(age), 0.0)


def _summary(group: Obj, roster: Roster | None, state: PromotionState | None) -> Obj:
    old: Obj = group.get("status", {})
    if "promotion" not in old and roster and roster.hooks:  # an operator of 0.1.0 drops what it does not know
        old = keepers.status_with(old, roster.hooks)
    summary = dict(old.get("promotion", {}))
    if state and state.called_off_count:
        summary |= PromotionStatus(
            transfers_called_off=state.called_off_count, called_off_because=_one_line(state.called_off)
        ).dump()
    return summary


def _member_data(group: Obj, entry: Obj, before: Obj, facts: PromotionFacts) -> Obj:
    route = objects.route_in_status(group, names.DEFAULT_ELECTION)
    # The other replica may have routed a tenure of which this one has yet to hear.
    if entry["name"] not in facts.reports or (facts.record and facts.record.token < route.token):
        return _data_in(before)
    if (report := facts.reports[entry["name"]]) is None or report.uid != entry["uid"]:
        return {}
    data = {
        "phase": UNKNOWN if _is_stale(report, facts.record, route.token) else report.activity.title(),
        "followedToken": report.leader_token if report.activity is Activity.FOLLOWING else None,
        "position": None if report.position is None else str(report.position),
        "hookError": report.error and f"{report.error.hook}: {_one_line(report.error.message)}",
    }
    return {name: value for name, value in data.items() if value}


def _is_stale(report: MemberReport, record: Record | None, routed_token: int) -> bool:
    """A report stays in the store when its agent dies. This tells one that later tenures have overtaken."""
    if report.activity in _HOLDING:
        return record is not None and record.holder is not None and record.holder.uid != report.uid
    return report.activity is Activity.FOLLOWING and report.leader_token < routed_token


def _data_in(entry: Obj) -> Obj:
    return {name: entry[name] for name in _FIELDS if name in entry}


def _one_line(text: str) -> str:
    """Without the control characters of a hook's output. If it is too long, the cause and the last words stay."""
    lines = ("".join(c if c.isprintable() else " " for c in line).strip() for line in text.splitlines())
    line = " | ".join(filter(None, lines))
    return line if len(line) <= MAX_ERROR else f"{line[: MAX_ERROR // 3]} ... {line[-MAX_ERROR * 2 // 3 + 6 :]}"


def why_vacant(group: Obj, members: Sequence[Obj], facts: PromotionFacts) -> tuple[str, str] | None:
    """The reason and the message, if a member holds the lease of "main" and its app is not promoted."""
    record, state = facts.record, facts.state
    if not objects.spec_of(group).hooks or record is None or record.holder is None:
        return None
    is_held = record.state is State.HELD and any(each.get("uid") == record.holder.uid for each in members)
    if is_held and state and state.token == record.token and (blocked := state.blocked):
        namespace, name = kinds.key_of(group)
        command = f"tenure transfer {name} --to {blocked.best}"
        cure = f" To go on at the risk of losing acknowledged writes: `{command} --accept-data-loss -n {namespace}`."
        if blocked.loses_nothing:
            cure = f" Run `{command} -n {namespace}`."
        # While hooks are being rolled out, the pods that have yet to be replaced hold the data, and will answer.
        if old := [
            each["name"] for each in members if each["name"] in blocked.missing and each.get("reason") == LACKS_HOOKS
        ]:
            cure = f" Replace the pods that were made without the hooks, and keep their volumes: {listed(old)}."
        # The command comes before the hooks' errors, since a long message is cut at its end.
        errors = f" Hooks fail ({by_reason(failing)})." if (failing := _errors(members)) else ""
        return BLOCKED, f"{_one_line(blocked.reason).rstrip('.')}.{cure if blocked.best else ''}{errors}"
    if (failing := _errors(members)) and not (state and state.serves(record.token)):
        return "HookFailed", f"hooks fail, and are being retried ({by_reason(failing)})."
    if is_held and record.token > objects.route_in_status(group, names.DEFAULT_ELECTION).token:
        return "Promoting", f"{record.holder.name} holds the lease, and leads once its app has been promoted."
    return None


def _errors(members: Sequence[Obj]) -> dict[str, str]:
    return {each["name"]: each["hookError"] for each in members if "hookError" in each}


def faults(group: Obj, members: Sequence[MemberPod], facts: PromotionFacts) -> Iterator[tuple[str, str]]:
    """The reason and the message for each way in which the pods do not fit `hooks` or `replication`."""
    spec = objects.spec_of(group)
    if spec.hooks and (spec.hooks.needs_runner or spec.replication):
        refusals = {}
        # With no container named, a pod that has the runner had only one when it was admitted.
        for pod in (each for each in members if spec.hooks.container or not each.hooks_container):
            try:
                spec.hooks.container_in([name for name in pod.containers if name not in mesh.PROXIES])
            except ValueError as error:
                refusals[pod.name] = str(error)
        if refusals:
            yield "NoSuchContainer", f"new pods like these are refused ({by_reason(refusals)})"
    if not spec.replication or not members:
        return
    if objections := list(dict.fromkeys(facts.workload_objections)):
        message = (
            "replication.copies needs a StatefulSet with podManagementPolicy: Parallel, since names must outlive pods"
            f" and no pod may wait for another, but {listed(objections)}"
        )
        yield "NeedsParallelStatefulSet", message
    if (copies := spec.replication.copies) > len(members):
        message = f"replication.copies is {copies}, above the number of members, {len(members)}: add pods, or lower it"
        yield "TooFewMembers", message


def condition(group: Obj, status: Obj, pods: Sequence[MemberPod]) -> list[Condition]:
    """`Replicating`, in a group with hooks. `status` has the members' data."""
    if not (hooks := objects.spec_of(group).hooks):
        return []
    members, present = status["members"], {pod.name for pod in pods if not pod.finished}
    if failing := _errors(members):
        return [Condition(CONDITION, False, "HookFailed", by_reason(failing))]
    if "leader" not in status:
        return [Condition(CONDITION, False, "NoLeader", "There is no leader to follow")]
    others = [each for each in members if each["name"] != status["leader"]] if hooks.follow else []
    if late := [each["name"] for each in others if not follows(each, status)]:
        return [Condition(CONDITION, False, "NotFollowing", f"Not following {status['leader']} yet: {listed(late)}")]
    summary = status["promotion"]
    if absent := [name for name in summary.get("keepers", ()) if name not in {*present, *summary.get("forgotten", ())}]:
        namespace, name = kinds.key_of(group)
        message = (
            f"A failover may have to wait for {listed(absent)}, which may hold acknowledged writes. Pods that have"
            " stopped in good order are dropped by themselves. For any that will not return:"
            f" kubectl annotate lg {name} -n {namespace} {keepers.FORGET_ANNOTATION}={','.join(absent)}"
        )
        return [Condition(CONDITION, False, "MemberAbsent", message)]
    return [Condition(CONDITION, True, "Following", f"Every other member follows {status['leader']}")]


def follows(entry: Obj, status: Obj) -> bool:
    """Whether a member in status follows the leader in status."""
    return "leader" in status and entry.get("followedToken") == status["token"] and entry.get("position") != str(EMPTY)


def warnings(group: Obj, facts: PromotionFacts) -> Iterator[tuple[str, str, str, str]]:
    """The Events that `group`, with its new status, calls for: a subject, the reason, the message and the occasion."""
    status, state = group["status"], facts.state
    for name, error in _errors(status["members"]).items():
        yield name, "HookFailed", f"{name}: {error}", f"{name}/{error.partition(':')[0]}/{status.get('token', 0)}"
    for each in status["conditions"]:
        if each["type"] == "LeaderElected" and each["reason"] == BLOCKED:
            yield "", BLOCKED, each["message"], str(state.served_token if state else 0)
    if state and state.warning:
        yield "", "WritesMayBeLost", _one_line(state.warning), str(state.served_token)
    if state and state.called_off_count:
        yield "", "TransferCalledOff", _one_line(state.called_off), str(state.called_off_count)
