"""A group's status, from what this replica knows. No I/O. The routes in it stay as routing wrote them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tenure.common import names
from tenure.controller.groups import objects, pause
from tenure.controller.groups.members import MemberPod
from tenure.controller.groups.status import jobs, promotion
from tenure.controller.groups.status.poller import PollResult
from tenure.controller.groups.status.promotion import PromotionFacts
from tenure.controller.groups.status.wording import by_reason, listed
from tenure.controller.runtime import kinds
from tenure.controller.runtime.kinds import Obj
from tenure.controller.runtime.reporting import Condition, condition_of, conditions
from tenure.election import candidacy
from tenure.election.records import Presence, Roster
from tenure.resources.status import ElectionStatus, MemberStatus

MAX_LISTED_MEMBERS = 100
MAX_RUNTIME_ELECTIONS = 100

NO_LEADER, ROLLED_BACK = "NoLeader", "StoreRolledBack"
_YIELD_TO_HOOKS = "Electing", pause.PAUSED
ROLLBACK_CURE = "Copy any shared data that you need. Delete the group, apply it again and restart its pods."


@dataclass(frozen=True, slots=True, kw_only=True)
class Facts:
    """What one replica knows of a group, apart from the group's own object."""

    serving: Condition  # Ready, as far as it depends on the ensemble
    pods: Sequence[MemberPod] = ()
    roster: Roster | None = None
    poll: PollResult | None = None  # None: the store has not been read, so what came from it stays as it is
    behind: bool = False  # the poll may be older than the run-time elections and jobs in status
    overdue: bool = False  # the store is late with its answer
    leaderless: bool = False  # the group has had pods and no leader for longer than an election takes
    in_doubt: Sequence[str] = ()  # elections
    curator_leaders: Mapping[str, str] = field(default_factory=dict)
    outdated: Mapping[str, str] = field(default_factory=dict)  # why, by pod name
    bypasses: Sequence[str] = ()
    faults: Sequence[tuple[str, str]] = ()  # reason and message, for each owned object that is not as it should be
    promotion: PromotionFacts = field(default_factory=PromotionFacts)

    @property
    def presences(self) -> Mapping[str, Presence]:
        return self.poll.presences if self.poll else {}


def status(group: Obj, facts: Facts) -> Obj:
    old: Obj = group.get("status", {})
    standings = candidacy.assess_all(facts.roster, facts.presences) if facts.roster else {}
    members = [_member(group, pod, facts, standings.get(pod.uid)) for pod in facts.pods if not pod.finished]
    kept = "leader", "token", "ensemble", "store", "largestLeaseMs"
    new = {name: value for name, value in old.items() if name in kept} | {
        "observedGeneration": group["metadata"]["generation"],
        "memberCount": len(facts.roster.members) if facts.roster else old.get("memberCount", 0),
        "elections": [*_declared(group, facts), *_runtime(group, facts)],
        "members": [member.dump() for member in members[:MAX_LISTED_MEMBERS]],
        "jobs": jobs.entries(group, None if facts.behind else facts.poll),
    }
    new = promotion.with_members_data(group, new, facts.pods, facts.roster, facts.promotion)
    members[:MAX_LISTED_MEMBERS] = map(MemberStatus.model_validate, new["members"])  # with reasons that were held back
    elected = _leader_elected(group, members, facts, promotion.why_vacant(group, new["members"], facts.promotion))
    return new | {
        "conditions": conditions(
            group,
            [
                _ready(elected, facts),
                elected,
                _synced(group, facts),
                _pods_current(group, facts),
                jobs.valid(group, facts.presences),
                _gate_bypassed(facts),
                _ports_open(group, facts),
                pause.condition(group, facts.pods, facts.roster, facts.presences),
                *promotion.condition(group, new, facts.pods),
            ],
        ),
    }


def polled_entries(group: Obj) -> list[Obj]:
    """The entries of status that come from polling the store, and that an older poll would turn back."""
    old: Obj = group.get("status", {})
    return [*(each for each in old.get("elections", ()) if each.get("runtime")), *old.get("jobs", ())]


def ensemble_served(group: Obj) -> bool:
    """Whether the group's status says that its ensemble serves."""
    ready = condition_of(group, "Ready") or {}
    return ready.get("status") == "True" or ready.get("reason") == NO_LEADER


def with_condition(group: Obj, condition: Condition) -> Obj:
    """The status as it is, but for one condition."""
    old: Obj = group.get("status", {})
    by_type = {each["type"]: each for each in [*old.get("conditions", ()), *conditions(group, [condition])]}
    return old | {"conditions": list(by_type.values())}


def unavailable(ensemble: Obj, cause: str) -> Condition:
    """Gives the cause in the Ensemble's own status if it has one, since that says more than a failed request."""
    own = condition_of(ensemble, "Ready") or {}
    cause = own.get("message") or cause if own.get("status") == "False" else cause
    return Condition(
        "Ready", False, "EnsembleUnavailable", f"Ensemble {kinds.name_of(ensemble)} does not serve: {cause}"
    )


def _declared(group: Obj, facts: Facts) -> list[Obj]:
    entries = []
    for name in objects.routed_elections(group):
        entry = dict(objects.routed_entries(group).get(name, {"name": name}))
        entry.pop("curatorLeader", None)
        if name in facts.curator_leaders:
            entry["curatorLeader"] = facts.curator_leaders[name]
        entries.append(entry)
    return entries


def _runtime(group: Obj, facts: Facts) -> list[Obj]:
    declared = objects.routed_elections(group)
    old = [each for each in group.get("status", {}).get("elections", ()) if each["name"] not in declared]
    if facts.poll is None:
        return old
    kept = {each["name"]: (each.get("token", 0), each.get("leader")) for each in old}
    found = [
        ElectionStatus(name=name, token=token, leader=leader if facts.serving.status else None, runtime=True)
        for name, (token, leader) in (kept if facts.behind else facts.poll.elections).items()
        if name not in declared
    ]
    found.sort(key=lambda each: (each.leader is None, each.name))
    return [each.dump() for each in found[:MAX_RUNTIME_ELECTIONS]]


def _member(group: Obj, pod: MemberPod, facts: Facts, standing: candidacy.Candidacy | None) -> MemberStatus:
    reason = _pod_fault(group, pod, facts) or (standing or candidacy.assess(facts.roster, pod.uid)).reason
    presence = facts.presences.get(pod.uid)
    member = facts.roster.member(pod.uid) if facts.roster else None
    return MemberStatus(
        name=pod.name,
        eligible=not reason,
        reason=reason or None,
        ready=pod.ready,
        priority=pod.priority,
        preferred=True if member and member.preferred else None,
        agent_version=presence.version if presence else None,
    )


def _pod_fault(group: Obj, pod: MemberPod, facts: Facts) -> str | None:
    """What keeps a pod from leading that neither the roster nor its agent can tell."""
    if fault := _agent_fault(group, pod):
        return fault
    if pod.lacks(objects.spec_of(group).hooks):
        return candidacy.LACKS_HOOKS
    if pod.priority is None:
        return f"its annotation {names.PRIORITY_ANNOTATION} is not a whole number from 0 up"
    if not pod.address:
        return "it has not started"
    if facts.poll is None:
        return "the ensemble has not answered"
    return None if pod.agent_running else "its agent is not running"


def _agent_fault(group: Obj, pod: MemberPod) -> str | None:
    if pod.is_member_of(group):
        return None
    return "its agent belongs to another or an earlier group" if pod.group_uid else "it has no agent"


def _ready(elected: Condition, facts: Facts) -> Condition:
    """A group with no pods is ready, or `helm install --wait` would never end for a chart that has only the group."""
    if facts.serving.status and facts.leaderless:
        return Condition("Ready", False, NO_LEADER, elected.message)
    return facts.serving


def _leader_elected(
    group: Obj, members: Sequence[MemberStatus], facts: Facts, unpromoted: tuple[str, str] | None
) -> Condition:
    """`unpromoted` is why the hooks leave "main" without a leader, if they do."""
    elections = objects.spec_of(group).election_names
    leaders = {name: objects.route_in_status(group, name).pod for name in elections}
    if vacant := [name for name in elections if leaders[name] is None]:
        reason, why = _why_vacant(group, vacant[0], members, facts)
        if unpromoted and vacant[0] == names.DEFAULT_ELECTION and reason in _YIELD_TO_HOOKS:
            # A pause stays the reason for a vacancy, unless the member that it waits for cannot be promoted.
            reason, why = unpromoted if reason != pause.PAUSED or unpromoted[0] == promotion.BLOCKED else (reason, why)
        return Condition("LeaderElected", False, reason, f"No pod leads {listed(vacant)}: {why}")
    if facts.in_doubt:
        message = (
            f"No renewal of {listed(facts.in_doubt)} has been seen for over a lease, and neither the ensemble nor the"
            " leader's agent says that the tenure has ended. The label and the route stay until one does."
        )
        return Condition("LeaderElected", None, "NoEvidence", message)
    who = [f"{pod.name} leads {name}" for name, pod in leaders.items() if pod]
    return Condition("LeaderElected", True, "Elected", listed(who))


def _why_vacant(group: Obj, election: str, members: Sequence[MemberStatus], facts: Facts) -> tuple[str, str]:
    if not facts.serving.status:
        return facts.serving.reason, facts.serving.message
    if election in facts.curator_leaders:
        return "CuratorLeads", f"the Curator process {facts.curator_leaders[election]} is first in the latch"
    stored = facts.poll.elections.get(election) if facts.poll and not facts.overdue else None
    if stored and stored[0] < (routed := objects.route_in_status(group, election).token):
        why = f"the store has token {stored[0]} after {routed} was routed, so it was restored from an old copy."
        return ROLLED_BACK, f"{why} {ROLLBACK_CURE}"
    if not members:
        label = f"{names.GROUP_LABEL}: {kinds.name_of(group)}"
        return "NoMembers", (
            f"the group has no pods. Put the label {label} in a pod template, or scale it up. If that is done,"
            " `kubectl get events --field-selector reason=FailedCreate` says why pods are refused."
        )
    if why := pause.why_vacant(group, election, facts.roster):
        return pause.PAUSED, why
    kept_out = {
        pod.name: facts.presences[pod.uid].kept_out.get(election) for pod in facts.pods if pod.uid in facts.presences
    }
    reasons = {member.name: member.reason or kept_out.get(member.name) or "" for member in members}
    if facts.leaderless and set(reasons.values()) == {candidacy.NOT_REPORTED}:
        return "AgentsCannotReachEnsemble", (
            "the ensemble serves, but no agent has reached it. Check the pods' DNS and any NetworkPolicy that limits"
            f" their egress. `kubectl logs {members[0].name} -c {names.AGENT_CONTAINER}` names the cause."
        )
    if all(reasons.values()):
        cure = "A leader is elected as soon as one of them can."
        if stale := sorted({facts.outdated[name] for name in reasons if name in facts.outdated}):
            cure = f"Pods keep what they started with, and {' and '.join(stale)}: run `kubectl rollout restart`."
        return "NoEligibleMember", f"no member can lead ({by_reason(reasons)}). {cure}"
    if facts.overdue:
        return "EnsembleUnavailable", "the ensemble is not answering. If it lasts, the condition Ready names the cause."
    longest = f"{objects.largest_lease_ms(group) / 1000:g} s, the longest lease that may still be running"
    return "Electing", f"the members are electing one, which takes up to {longest}. If it lasts, read the agents' logs."


def _synced(group: Obj, facts: Facts) -> Condition:
    faults, probed = list(facts.faults), objects.spec_of(group).probed_container
    if probed and (lacking := [pod for pod in facts.pods if not pod.finished and probed not in pod.containers]):
        has = by_reason({pod.name: f"has {listed(pod.containers)}" for pod in lacking})
        message = (
            f"health.readinessProbe names the container {probed!r}, which some pods lack ({has}). They use the default"
            " health check, and new pods without it are refused"
        )
        faults.append(("NoSuchContainer", message))
    faults += promotion.faults(group, [pod for pod in facts.pods if not pod.finished], facts.promotion)
    if faults:
        return Condition("Synced", False, faults[0][0], "; ".join(message for _, message in faults))
    return Condition("Synced", True, "Synced", "The group's objects match its spec")


def _pods_current(group: Obj, facts: Facts) -> Condition:
    pods = [pod for pod in facts.pods if not pod.finished and not pod.terminating]
    broken = {pod.name: fault for pod in pods if (fault := _agent_fault(group, pod))}
    old = {pod.name: facts.outdated[pod.name] for pod in pods if pod.name in facts.outdated}
    if not broken and not old:
        return Condition("PodsCurrent", True, "Current", "Every pod has the agent that the spec calls for")
    message = f"Replace these pods, with kubectl rollout restart for example ({by_reason(old | broken)})"
    return Condition("PodsCurrent", False, "NoAgent" if broken else "Outdated", message)


def _gate_bypassed(facts: Facts) -> Condition:
    if facts.bypasses:
        return Condition("GateBypassed", True, "Bypassed", "; ".join(facts.bypasses))
    return Condition("GateBypassed", False, "NoBypass", "No Service that selects a leader goes around a gate")


def _ports_open(group: Obj, facts: Facts) -> Condition:
    """Only the leader counts while there is one, since an app may listen only while it leads."""
    closed = []
    for port in objects.spec_of(group).ports:
        leader = objects.route_in_status(group, port.election).pod
        asked = [pod for pod in facts.pods if leader in (None, pod.id) and pod.uid in facts.presences]
        said = {pod.name: facts.presences[pod.uid].closed_ports.get(port.label, "") for pod in asked}
        if said and all(said.values()):
            closed.append(
                f"Port {port.name or port.port} does not reach the app: check its targetPort ({by_reason(said)})"
            )
    if closed:
        return Condition("PortsOpen", False, "NotListening", "; ".join(closed))
    return Condition("PortsOpen", True, "Listening", "No leader reports a port on which its app does not listen")
