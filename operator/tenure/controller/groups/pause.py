"""What a group's status says of `spec.paused`. No I/O."""

from collections.abc import Mapping, Sequence

from tenure.controller.groups import objects
from tenure.controller.groups.members import MemberPod
from tenure.controller.runtime import kinds
from tenure.controller.runtime.kinds import Obj
from tenure.controller.runtime.reporting import Condition
from tenure.election import candidacy, roll_call
from tenure.election.records import Presence, Roster

CONDITION = "Paused"
PAUSED, PAUSING, OLD_AGENTS = "Paused", "Pausing", "OldAgents"
NOT_PAUSED, RESUMING = "NotPaused", "Resuming"


def condition(
    group: Obj, pods: Sequence[MemberPod], roster: Roster | None, presences: Mapping[str, Presence]
) -> Condition:
    """Its status is the spec's. Its reason says whether the running agents have confirmed that.

    An agent that has not reported yet is not waited for, because it reads the roster before it does anything else.
    Nor is one that has missed a roll call: see `stragglers.py`.
    """
    paused = bool(objects.spec_of(group).paused)
    said = {
        pod.name: presence.paused
        for pod in pods
        if pod.agent_running and (presence := presences.get(pod.uid)) and not roll_call.is_silent(presence)
    }
    changing = PAUSING if paused else RESUMING
    if (roster is not None and roster.paused) != paused:
        return Condition(CONDITION, paused, changing, "The ensemble has not been told yet. See the condition Ready.")
    if late := [name for name, says in said.items() if says is (not paused)]:
        return Condition(CONDITION, paused, changing, f"These members have not confirmed it yet: {', '.join(late)}")
    if not paused:
        return Condition(CONDITION, False, NOT_PAUSED, "A leader that fails is replaced")
    if old := [name for name, says in said.items() if says is None]:
        message = (
            "Agents of release 0.1.0 cannot pause: they still give up the lead when their app fails, and take it when"
            f" it is free. Replace these pods, with kubectl rollout restart for example: {', '.join(old)}"
        )
        return Condition(CONDITION, True, OLD_AGENTS, message)
    message = f"A leader that fails is not replaced until `tenure resume {kinds.name_of(group)}`"
    return Condition(CONDITION, True, PAUSED, message)


def why_vacant(group: Obj, election: str, roster: Roster | None) -> str:
    """Why a pause leaves the election without a leader, or an empty string if it does not."""
    tenures = objects.routed_entries(group).get(election, {}).get("tenures")
    if not tenures or not roster or not candidacy.reserves_lead(roster, election):
        return ""
    name = kinds.name_of(group)
    return (
        f"the group is paused, so unless {tenures[0]['leader']} has handed over, only a pod of that name may lead."
        f" `tenure transfer {name}` or `tenure resume {name}` lets another member lead."
    )
