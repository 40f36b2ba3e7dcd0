"""A pod with a group's label, parsed once into everything that the operator reads of it. No I/O."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from tenure.common import names
from tenure.controller.admission import injection
from tenure.controller.groups.routing.core import PodId
from tenure.controller.runtime import kinds
from tenure.controller.runtime.kinds import Obj
from tenure.resources.hooks import HooksSpec
from tenure.resources.ports import GATE_PREFIX, PortSpec

PARSED = "parsed"  # the key under which a cached pod holds its MemberPod, in place of its spec and status
MAX_PRIORITY = 2**31 - 1


class ContainerPort(NamedTuple):
    name: str
    number: int
    protocol: str


class GateTarget(NamedTuple):
    """What a gate does with a connection."""

    port: int | None  # the app's
    election: str
    proxy_protocol: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class MemberPod:
    """The cache keeps only this of a pod. To read another field of the spec or status, add it here."""

    reference: Obj  # the pod with its metadata alone, which is all that a patch needs
    group_uid: str | None  # of the group that its agent was made for; None if it has no agent
    hooks_container: str | None  # where its agent runs hooks' commands; empty if nowhere, None if made without hooks
    node: str | None
    ports: tuple[ContainerPort, ...]  # of the app and of every sidecar, the agent too
    gates: Mapping[str, int]  # the port on which each gate listens, by the container port's name
    gates_by_target: Mapping[GateTarget, int]
    probe_failure_seconds: int  # the longest that a readiness probe of the app takes to report a failure
    addresses: tuple[str, ...]  # the primary one first
    finished: bool  # none of its containers will run again
    agent_running: bool
    containers_running: bool  # the app's
    # Whether all the app's containers are ready. The pod's Ready condition will not do, because an outage of the
    # control plane clears it.
    ready: bool
    containers: tuple[str, ...]  # the app's, and its sidecars
    ready_containers: frozenset[str]  # sidecars too
    readiness_changed_at: str  # RFC 3339, by its node's clock

    @classmethod
    def of(cls, pod: Obj) -> "MemberPod":
        """From a pod as the cache or the API server gives it."""
        return pod.get(PARSED) or _parse(pod)

    @property
    def name(self) -> str:
        return kinds.name_of(self.reference)

    @property
    def uid(self) -> str:
        return kinds.uid_of(self.reference)

    @property
    def id(self) -> PodId:
        return PodId(self.name, self.uid)

    @property
    def labels(self) -> Mapping[str, str]:
        return kinds.labels(self.reference)

    @property
    def created_at(self) -> str:
        return str(self.reference["metadata"]["creationTimestamp"])

    @property
    def terminating(self) -> bool:
        return kinds.deleting(self.reference)

    @property
    def address(self) -> str:
        return self.addresses[0] if self.addresses else ""

    @property
    def priority(self) -> int | None:
        """None if the annotation is not a whole number from 0 up."""
        text = kinds.annotations(self.reference).get(names.PRIORITY_ANNOTATION, "").strip()
        try:
            number = int(text or names.DEFAULT_PRIORITY)
        except ValueError:
            return None
        return min(number, MAX_PRIORITY) if number >= 0 else None

    def is_member_of(self, group: Obj) -> bool:
        """Whether it has the group's label, and an agent that was made for this very group."""
        return self.labels.get(names.GROUP_LABEL) == kinds.name_of(group) and self.group_uid == kinds.uid_of(group)

    @property
    def owner(self) -> Obj:
        """The reference to its workload, or an empty one."""
        return kinds.controller_of(self.reference) or {}

    def lacks(self, hooks: HooksSpec | None) -> bool:
        """Whether its agent cannot run these hooks."""
        return hooks is not None and (self.hooks_container is None or (hooks.needs_runner and not self.hooks_container))

    def port_number(self, target: int | str, protocol: str = "TCP") -> int | None:
        """Resolves a `targetPort`. As for a Service, the first container port of that name counts."""
        if isinstance(target, int):
            return target
        return next((port.number for port in self.ports if (port.name, port.protocol) == (target, protocol)), None)

    def gate_for(self, port: PortSpec) -> int | None:
        """Where its gate for `port` listens. If the port was renamed since, a gate that does the same will do."""
        target = GateTarget(self.port_number(port.target), port.election, port.proxy_protocol)
        return self.gates.get(port.gate_name) or self.gates_by_target.get(target)


def _parse(pod: Obj) -> MemberPod:
    spec, status = pod["spec"], pod.get("status") or {}
    sidecars = [each for each in spec.get("initContainers") or () if each.get("restartPolicy") == "Always"]
    agent: Obj = next((each for each in sidecars if each["name"] == names.AGENT_CONTAINER), {})
    app_states, other_states = status.get("containerStatuses") or [], status.get("initContainerStatuses") or []
    changes = {each["type"]: each.get("lastTransitionTime") for each in status.get("conditions") or ()}
    return MemberPod(
        reference={"metadata": pod["metadata"]},
        group_uid=injection.injected_group_uid(pod),
        hooks_container=_hooks_container(agent),
        node=spec.get("nodeName"),
        ports=tuple(port for container in [*spec["containers"], *sidecars] for port in _ports(container)),
        gates={port.name: port.number for port in _ports(agent) if port.name.startswith(GATE_PREFIX)},
        gates_by_target=_gates_by_target(agent),
        probe_failure_seconds=max(map(_probe_failure_seconds, spec["containers"]), default=0),
        addresses=tuple(each["ip"] for each in status.get("podIPs") or ()),
        finished=status.get("phase") in ("Succeeded", "Failed"),
        agent_running=any(each["name"] == names.AGENT_CONTAINER and _runs(each) for each in other_states),
        containers_running=bool(app_states) and all(map(_runs, app_states)),
        ready=bool(app_states) and all(each.get("ready") for each in app_states),
        containers=tuple(each["name"] for each in [*spec["containers"], *sidecars] if each is not agent),
        ready_containers=frozenset(each["name"] for each in [*app_states, *other_states] if each.get("ready")),
        readiness_changed_at=changes.get("ContainersReady") or "",
    )


def _hooks_container(agent: Obj) -> str | None:
    # The API server drops a variable's value if it is empty.
    values = (each.get("value", "") for each in agent.get("env") or () if each["name"] == "TENURE_HOOKS_CONTAINER")
    return next(values, None)


def _ports(container: Obj) -> Iterator[ContainerPort]:
    for port in container.get("ports") or ():
        yield ContainerPort(port.get("name", ""), port["containerPort"], port.get("protocol", "TCP"))


def _gates_by_target(agent: Obj) -> dict[GateTarget, int]:
    text = next((each.get("value") for each in agent.get("env") or () if each["name"] == "TENURE_GATES"), None)
    declared = {port.number for port in _ports(agent)}
    with suppress(ValueError, TypeError, KeyError):  # a pod's author can write anything in the variable
        return {
            GateTarget(gate["targetPort"], gate["election"], gate["proxyProtocol"]): gate["port"]
            for gate in json.loads(text or "[]")
            if gate["port"] in declared
        }
    return {}


def _probe_failure_seconds(container: Obj) -> int:
    if not (probe := container.get("readinessProbe")):
        return 0
    timeout = probe.get("timeoutSeconds", 1)
    return int(max(probe.get("periodSeconds", 10), timeout) * probe.get("failureThreshold", 3) + timeout)


def _runs(container_status: Obj) -> bool:
    return "running" in container_status.get("state", {})
