"""The pod of a group that has hooks, exec jobs or `runOnLeader`. Those belong to a container, so it is imitated."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from tenure.common import runner_protocol as protocol
from tenure.controller.admission import runner
from tenure.controller.admission.pods import Container, lasting_containers
from tenure.election.leader_command import Handler, LeaderCommand
from tenure.election.records import Roster
from tenure.local.volumes import VARIABLE, Stored, Volumes
from tenure.resources.group import GroupSpec

_PROBES, _LIFECYCLE = ("startup", "liveness", "readiness"), ("post_start", "pre_stop")


class Launch(NamedTuple):
    """How one process of a member is started."""

    container: str  # empty for the one that the user's command stands for
    command: Sequence[str]
    variables: Mapping[str, str]  # added to the user's environment
    directory: str | None = None
    runner: Sequence[str] = ()  # goes in front of the command


@dataclass(frozen=True, kw_only=True)
class PodTemplate:
    """What the user's files say of the pod."""

    containers: Mapping[str, Container]
    main: str  # the container that the user's command stands for
    plan: runner.RunnerPlan
    volumes: Sequence[Mapping[str, Any]] = ()
    config_maps: Stored = field(default_factory=dict)
    secrets: Stored = field(default_factory=dict, repr=False)
    has_init_containers: bool = False

    @property
    def has_programs(self) -> bool:
        """Whether anything is run even if the user gives no command."""
        return bool(self.plan.containers or self.containers[self.main].get("command"))

    @property
    def ports(self) -> Iterator[int]:
        """The ports that the agent uses on behalf of `runOnLeader` containers."""
        for command in self.plan.leader_commands:
            handlers = [probe.handler for name in _PROBES if (probe := getattr(command, name))]
            handlers += filter(None, (getattr(command, name) for name in _LIFECYCLE))
            yield from (*command.ports, *command.foreign_ports, *(h.request.port for h in handlers if h.request))


def template(
    group: str, spec: GroupSpec, pod: Mapping[str, Any], config_maps: Stored, secrets: Stored
) -> PodTemplate | None:
    """None if the group needs no container. `pod` is empty if the files have no workload. Raises InjectionError."""
    named = [spec.hooks.container] if spec.hooks else []
    named += [job.exec.container for job in spec.jobs if job.exec]
    named += [each.container for each in spec.run_on_leader or ()]
    if not named:
        return None
    found = lasting_containers(pod) or [{"name": name} for name in dict.fromkeys(filter(None, named)) or ["app"]]
    containers = {each["name"]: each for each in found}
    # Whether a container has a command is checked later, since the user's may stand for it.
    plan = runner.plan({"spec": {"containers": [each | {"command": ["-"]} for each in found]}}, spec, group)
    main = plan.hooks_container or (spec.hooks and spec.hooks.container) or ""
    main = main if main in containers else found[0]["name"]
    used = {mount["name"] for name in (main, *plan.containers) for mount in containers[name].get("volumeMounts") or ()}
    pod_spec = pod.get("spec") or {}
    return PodTemplate(
        containers=containers,
        main=main,
        plan=plan,
        volumes=[each for each in pod_spec.get("volumes") or () if each["name"] in used],
        config_maps=config_maps,
        secrets=secrets,
        has_init_containers=any(each not in found for each in pod_spec.get("initContainers") or ()),
    )


class LocalPod:
    """The template's containers and volumes, below `root`, for all members. Raises ValueError."""

    def __init__(self, template: PodTemplate, root: Path) -> None:
        self.plan = template.plan
        self.volumes = Volumes(root, template.volumes, template.config_maps, template.secrets)
        self._template = template
        self._root = root

    def sockets(self, member: str) -> Path:
        return self._root / "run" / member

    def path(self, member: str, path: str) -> str:
        return self.volumes.local(path, self._template.containers[self._template.main], member)

    def prepare(self, member: str) -> None:
        """Makes the member's directories, if they are missing."""
        self.sockets(member).mkdir(parents=True, exist_ok=True)
        for container in self._template.containers.values():
            self.volumes.prepare(member, container)

    def launches(self, member: str, address: str, own: Mapping[str, str], command: Sequence[str]) -> Iterator[Launch]:
        """The main container, with `command` if there is one, and the others that have the runner."""
        template, on_leader = self._template, {each.container for each in self.plan.leader_commands}
        for name in dict.fromkeys([template.main, *self.plan.containers]):
            container, is_main = template.containers[name], name == template.main
            argv = [*container["command"], *(container.get("args") or ())] if container.get("command") else []
            argv = list(command if is_main and command else map(str, argv))
            if not argv and name not in self.plan.containers:
                continue  # the user starts it
            if not argv:
                cure = "give it after --, or as `command=` in Python" if is_main else "add its workload to the files"
                raise ValueError(f"the container {name} has no command in the files: {cure}")
            variables = {**self._variables(container, member, address), **own}
            argv = [self.volumes.local(expand(each, variables), container, member) for each in argv]
            wanted = container.get("workingDir") or ""
            directory = local if (local := self.volumes.local(wanted, container, member)) != wanted else None
            socket = str(self.sockets(member) / protocol.socket_name(name))
            mode = protocol.ON_LEADER if name in on_leader else protocol.ALWAYS
            front = [sys.executable, "-P", "-m", "tenure.runner", socket, mode] if name in self.plan.containers else []
            yield Launch("" if is_main else name, argv, variables, directory, front)

    def _variables(self, container: Container, member: str, address: str) -> dict[str, str]:
        """The user's own variables win, but not for a path in a volume: a script must never reach their real data."""
        fields = {"metadata.name": member, "metadata.uid": member, "metadata.namespace": "local"}
        fields |= {"status.podIP": address, "status.podIPs": address}
        variables = {}
        for name, value in self._declared_variables(container, fields).items():
            local = self.volumes.local(value, container, member)
            variables[name] = local if local != value else os.environ.get(name, value)
        return variables | {VARIABLE: str(self.volumes.of(member))}

    def _declared_variables(self, container: Container, fields: Mapping[str, str]) -> dict[str, str]:
        """A variable whose source is not in the files is left out, so that the user can export it."""
        stores = {"configMap": self._template.config_maps, "secret": self._template.secrets}
        found: dict[str, str] = {}
        for source in container.get("envFrom") or ():
            for kind, stored in stores.items():
                values = stored.get((source.get(f"{kind}Ref") or {}).get("name", ""), {})
                found |= {source.get("prefix", "") + key: os.fsdecode(value) for key, value in values.items()}
        for each in container.get("env") or ():
            if not (source := each.get("valueFrom")):
                found[each["name"]] = expand(str(each.get("value", "")), found)
            elif value := fields.get((source.get("fieldRef") or {}).get("fieldPath", "")):
                found[each["name"]] = value
            for kind, stored in stores.items():
                reference = (source or {}).get(f"{kind}KeyRef") or {}
                if (data := stored.get(reference.get("name", ""), {}).get(reference.get("key", ""))) is not None:
                    found[each["name"]] = os.fsdecode(data)
        return found

    def with_local_commands(self, roster: Roster) -> Roster:
        """The roster with the paths in its hooks and jobs replaced."""

        def local(command: Sequence[str], container: str) -> tuple[str, ...]:
            return self.volumes.command_for_all(command, self._template.containers[container or self._template.main])

        hooks = roster.hooks
        for name in ("position", "promote", "follow", "demote"):
            if hooks and (hook := getattr(hooks, name)):
                hooks = replace(hooks, **{name: replace(hook, command=local(hook.command, ""))})
        jobs = tuple(replace(job, command=local(job.command, job.container)) for job in roster.jobs)
        return replace(roster, hooks=hooks, jobs=jobs)

    def leader_commands(self, member: str, ports: Mapping[int | str, int]) -> tuple[LeaderCommand, ...]:
        """With the member's own ports and paths."""
        return tuple(self._leader_command(each, member, ports) for each in self.plan.leader_commands)

    def _leader_command(self, command: LeaderCommand, member: str, ports: Mapping[int | str, int]) -> LeaderCommand:
        container = self._template.containers[command.container]

        def local(handler: Handler) -> Handler:
            argv = tuple(self.volumes.local(each, container, member) for each in handler.command)
            request = handler.request and replace(handler.request, port=ports[handler.request.port])
            return replace(handler, command=argv, request=request)

        probes = {name: replace(p, handler=local(p.handler)) for name in _PROBES if (p := getattr(command, name))}
        handlers = {name: local(handler) for name in _LIFECYCLE if (handler := getattr(command, name))}
        own, foreign = (tuple(ports[port] for port in each) for each in (command.ports, command.foreign_ports))
        return replace(command, ports=own, foreign_ports=foreign, **probes, **handlers)


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Replaces `$(NAME)`, as the kubelet does in a container's command and variables."""
    return re.sub(r"\$\((\w+)\)", lambda found: variables.get(found[1], found[0]), text)
