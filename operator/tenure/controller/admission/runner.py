"""Puts the runner in front of the containers that need it: for exec hooks, exec jobs and `runOnLeader`."""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from tenure.common import runner_protocol as protocol
from tenure.controller.admission import leader_commands, mesh, pods
from tenure.controller.admission.pods import Container, InjectionError, Pod
from tenure.election.leader_command import LeaderCommand
from tenure.resources.group import GroupSpec

NAME = "tenure-runner"  # of the init container and of the volume
TAKEN = "tenure.dev/run-on-leader"  # an annotation with the probes and hooks that were taken from containers
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"
_MOUNT = {"name": NAME, "mountPath": protocol.RUNNER_VOLUME}


@dataclass(frozen=True)
class RunnerPlan:
    """Which of a pod's containers get the runner, and what for."""

    containers: tuple[str, ...]
    hooks_container: str | None  # None without hooks, and empty if they need no runner
    leader_commands: tuple[LeaderCommand, ...]

    def variables(self) -> dict[str, str]:
        """What the agent is told."""
        told = {"TENURE_RUNNERS": ",".join(self.containers)} if self.containers else {}
        if self.hooks_container is not None:
            told |= {"TENURE_HAS_HOOKS": "true", "TENURE_HOOKS_CONTAINER": self.hooks_container}
        if self.leader_commands:
            told["TENURE_LEADER_COMMANDS"] = pods.json_variable(self.leader_commands)
        return told


def digest_parts(spec: GroupSpec) -> dict[str, list[Any]]:
    """What in the spec decides a pod's plan."""
    parts: dict[str, list[Any]] = {}
    if spec.hooks:
        parts["hooks"] = [spec.hooks.container or "", _hooks_need_runner(spec)]
    if containers := sorted({job.exec.container or "" for job in spec.jobs if job.exec}):
        parts["jobs"] = containers
    if spec.run_on_leader:
        parts["runOnLeader"] = [each.dump() for each in spec.run_on_leader]
    return parts


def _hooks_need_runner(spec: GroupSpec) -> bool:
    # With `copies`, even HTTP hooks do: only the runner sees each restart of the app, and with it a loss of data.
    return bool(spec.hooks and (spec.hooks.needs_runner or spec.replication))


def plan(pod: Pod, spec: GroupSpec, group: str) -> RunnerPlan:
    """For a pod that has no runner yet. Raises InjectionError."""
    apps = {each["name"]: each for each in pods.lasting_containers(pod) if each["name"] not in mesh.PROXIES}
    needed: dict[str, str] = {}  # why, by container

    def need(setting: str, name: str | None) -> str:
        choice = " or ".join(apps)
        if name is None and len(apps) > 1:
            raise InjectionError(
                f"this pod has several containers, so {setting} of the LeadershipGroup {group!r} must name one in "
                f"`container`: {choice}"
            )
        if (name := name or next(iter(apps), "")) not in apps:
            raise InjectionError(
                f"{setting} of the LeadershipGroup {group!r} names the container {name!r}, and this pod has no such "
                f"container: use {choice}"
            )
        needed.setdefault(name, setting)
        return name

    hooks_container = "" if spec.hooks else None
    if spec.hooks and _hooks_need_runner(spec):
        hooks_container = need("spec.hooks", spec.hooks.container)
    for job in spec.jobs:
        if job.exec:
            need(f"the job {job.name!r}", job.exec.container)
    commands = tuple(
        leader_commands.describe(pod, apps[need("spec.runOnLeader", each.container)], each, spec)
        for each in spec.run_on_leader or ()
    )
    for name, setting in needed.items():
        if not apps[name].get("command"):
            raise InjectionError(
                f"the container {name!r} needs a `command`, since {setting} of the LeadershipGroup {group!r} puts "
                "Tenure's runner in front of it. Set it to the image's entry point, and put the image's Cmd in `args` "
                "unless you have your own. To see both: docker image inspect --format "
                f"'{{{{json .Config.Entrypoint}}}} {{{{json .Config.Cmd}}}}' {apps[name].get('image', 'IMAGE')}"
            )
    return RunnerPlan(tuple(needed), hooks_container, commands)


def take_over(pod: dict[str, Any], planned: RunnerPlan) -> None:
    """Edits the app's containers, and adds the volume."""
    if not planned.containers:
        return
    on_leader, taken = {each.container for each in planned.leader_commands}, {}
    for container in pods.lasting_containers(pod):
        if (name := container["name"]) in planned.containers:
            mode = protocol.ON_LEADER if name in on_leader else protocol.ALWAYS
            container["command"] = [*protocol.runner_command(protocol.RUNNER_VOLUME, name, mode), *container["command"]]
            # Read-only, so that no app can change the runner of another container, or stand in for the agent.
            container["volumeMounts"] = [*(container.get("volumeMounts") or ()), _MOUNT | {"readOnly": True}]
        if name in on_leader:
            taken[name] = leader_commands.take_from_kubelet(pod, container)
    pod["spec"]["volumes"] = [*(pod["spec"].get("volumes") or ()), {"name": NAME, "emptyDir": {}}]
    added = {SAFE_TO_EVICT: ",".join([*_evictable(pod), NAME])} | ({TAKEN: json.dumps(taken)} if taken else {})
    pod["metadata"]["annotations"] = {**pods.annotations(pod), **added}


def init_containers(agent: Container, planned: RunnerPlan) -> list[Container]:
    """Also gives the agent the volume. The container has the agent's resources, so the pod asks for no more."""
    if not planned.containers:
        return []
    agent["volumeMounts"].append(dict(_MOUNT))
    shared = "image", "imagePullPolicy", "resources", "securityContext", "terminationMessagePolicy"
    command = ["python", "-m", "tenure.runner.bundle", protocol.RUNNER_VOLUME]
    like_agent = {field: copy.deepcopy(agent[field]) for field in shared if field in agent}
    return [{"name": NAME, "command": command, "volumeMounts": [dict(_MOUNT)], **like_agent}]


def remove(pod: dict[str, Any]) -> None:
    """Undoes an earlier injection, except for the volume, which goes with the agent's others."""
    spec, annotations = pod["spec"], pod["metadata"].get("annotations") or {}
    if not any(each.get("name") == NAME for each in spec["initContainers"]):
        return
    spec["initContainers"] = [each for each in spec["initContainers"] if each.get("name") != NAME]
    taken = _taken(annotations.pop(TAKEN, "{}"))
    if others := _evictable(pod):
        annotations[SAFE_TO_EVICT] = ",".join(others)
    else:
        annotations.pop(SAFE_TO_EVICT, None)
    for container in pods.all_containers(pod):
        socket = f"{protocol.RUNNER_VOLUME}/{protocol.socket_name(container['name'])}"
        if socket in (command := container.get("command") or []):
            container["command"] = command[command.index(socket) + 2 :]
        if mounts := [each for each in container.pop("volumeMounts", None) or () if each.get("name") != NAME]:
            container["volumeMounts"] = mounts
        if container["name"] in taken:
            leader_commands.give_back(container, taken[container["name"]])


def _taken(text: str) -> Mapping[str, Mapping[str, Any]]:
    try:
        return msgspec.json.decode(text, type=dict[str, dict[str, dict[str, Any]]])
    except ValueError as error:
        raise InjectionError(f"the annotation {TAKEN} is not as Tenure wrote it: {error}") from None


def _evictable(pod: Pod) -> list[str]:
    """The user's own volumes that do not stop the autoscaler."""
    listed = (each.strip() for each in pods.annotations(pod).get(SAFE_TO_EVICT, "").split(","))
    return [each for each in listed if each not in ("", NAME)]
