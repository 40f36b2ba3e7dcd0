"""Reads a LeadershipGroup from the user's files, with what its workload, Services and Secrets add to it."""

import base64
import json
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from tenure.common import names
from tenure.controller.admission.pods import Container, InjectionError, lasting_containers
from tenure.election.records import Health
from tenure.local.pod import PodTemplate, template
from tenure.local.volumes import Stored
from tenure.resources.group import GroupSpec
from tenure.resources.health import HealthSpec

MAX_FILE_BYTES = 16 * 1024 * 1024
_API_VERSION = f"{names.API_GROUP}/{names.API_VERSION}"
_SUFFIXES = ".yaml", ".yml", ".json"

File = str | os.PathLike[str]
Document = dict[str, Any]


@dataclass(frozen=True, slots=True)
class ServicePort:
    """A port of a Service that selects the group's members."""

    service: str
    port: int
    election: str
    target: int | str  # the app's port
    gate: str = ""  # the gate's name in the agent; empty if traffic goes straight to the app
    role: str = names.LEADER  # of the members that it selects, in that election; empty for all members


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What a local group takes from the user's files. With no file, it is a group with an empty spec."""

    name: str = "dev"
    spec: GroupSpec = field(default_factory=GroupSpec)
    replicas: int | None = None  # of the workload
    container_ports: list[int] = field(default_factory=list)
    named_ports: dict[str, int] = field(default_factory=dict)
    probe: Health | None = None  # the readiness probe that `health.readinessProbe` names, if an agent can run it
    services: list[ServicePort] = field(default_factory=list)
    secrets: Stored = field(default_factory=dict, repr=False)
    pod: PodTemplate | None = None  # only if the group has hooks, exec jobs or `runOnLeader`
    is_parallel: bool = True  # the workload, if there is one, suits `replication`

    def job_secrets(self) -> dict[tuple[str, str], bytes | None]:
        """The value of each Secret's key that a job's or a hook's header names, or None if the files lack it."""
        senders = [*self.spec.jobs, *(self.spec.hooks.by_name.values() if self.spec.hooks else ())]
        headers = [header.record() for each in senders if each.http_post for header in each.http_post.http_headers]
        return {(h.secret, h.key): self.secrets.get(h.secret, {}).get(h.key) for h in headers if h.secret}

    def notes(self) -> Iterator[str]:
        """What the manifest asks for and a local group cannot do."""
        if (container := self.spec.probed_container) and not self.probe:
            yield (
                f"the files have no HTTP, TCP or gRPC readiness probe for the container {container}, "
                "so a member counts as ready while its program runs."
            )
        for port in self.spec.ports:
            if port.protocol != "TCP":
                yield f"the {port.protocol} port {port.port} gets no local port."
        for (secret, key), value in self.job_secrets().items():
            if value is None:
                yield f"the files have no Secret {secret} with the key {key}, so a job or hook that needs it fails."
        if self.spec.placement:
            yield "spec.placement has no effect here: members have no nodes, and nothing rebalances."
        if self.spec.paused:
            yield "the group is paused, so a leader that fails is replaced only by `depose`."
        if self.pod and self.pod.has_init_containers:
            yield "the pod's init containers are not run."
        if self.spec.replication and not self.is_parallel:
            yield "in a cluster, replication.copies needs a StatefulSet with podManagementPolicy: Parallel."


class _Loader(yaml.CSafeLoader):
    """Leaves a date as text, as kubectl does."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _loader, node: node.value)


def read(files: File | Sequence[File], group_name: str | None = None) -> Manifest:
    """`files` are as for `kubectl apply -f`: files, directories or `-`. Raises ValueError."""
    from tenure.local.validation import admit  # its libraries are slow to load, and are not installed on Windows

    paths = [Path(files)] if isinstance(files, str | os.PathLike) else list(map(Path, files))
    where = ", ".join(map(str, paths))
    documents = [document for path in paths for document in _documents(path)]
    group = admit(_choose_group(documents, group_name, where))
    name, spec = group["metadata"]["name"], GroupSpec.model_validate(group["spec"])
    try:
        return _with_neighbours(name, spec, documents)
    except InjectionError as error:
        raise ValueError(f"{where}: {error}") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{where}: a workload, Service or Secret beside the group is not valid: {cause}") from None


def _documents(path: Path) -> Iterator[Document]:
    if path.is_dir():
        for file in sorted(each for each in path.iterdir() if each.suffix in _SUFFIXES and each.is_file()):
            yield from _documents(file)
        return
    try:
        with open(sys.stdin.fileno(), "rb", closefd=False) if path == Path("-") else path.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
        # Through JSON, as kubectl sends it: keys become text, and 80.0 becomes 80.
        parsed = json.loads(json.dumps(list(yaml.load_all(data, _Loader))), parse_float=_number)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = ". If it is a Helm template, give the output of `helm template`" if b"{{" in data else ""
        raise ValueError(f"{path}{line} is not YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {str(error).splitlines()[0]}") from None
    for document in parsed:
        items = document.get("items") if isinstance(document, dict) else None
        yield from (each for each in (items if isinstance(items, list) else [document]) if isinstance(each, dict))


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def _at(node: Any, *path: str) -> Any:
    """None if there is nothing at that path."""
    for key in path:
        node = node.get(key) if isinstance(node, dict) else None
    return node


def _choose_group(documents: list[Document], name: str | None, where: str) -> Document:
    groups = []
    for document in documents:
        kind, version = document.get("kind"), document.get("apiVersion")
        if (kind, version) == (names.GROUP_KIND, _API_VERSION):
            groups.append(document)
        elif kind != names.ENSEMBLE_KIND and (kind == names.GROUP_KIND or version == _API_VERSION):
            raise ValueError(
                f'{where}: no matches for kind "{kind or ""}" in version "{version or ""}"; '
                f"a group has kind: {names.GROUP_KIND} and apiVersion: {_API_VERSION}"
            )
    # As with `kubectl apply`, a later document replaces an earlier one of the same name.
    by_name = {str(_at(group, "metadata", "name")): group for group in groups}
    if not by_name:
        raise ValueError(f"there is no {names.GROUP_KIND} in {where}")
    if name is None and len(by_name) > 1:
        raise ValueError(f"{where} has the groups {', '.join(by_name)}: choose one with --group, or `group=` in Python")
    if name is not None and name not in by_name:
        raise ValueError(f"{where} has no {names.GROUP_KIND} {name!r}; it has {', '.join(by_name)}")
    return groups[-1] if name is None else by_name[name]


def _with_neighbours(name: str, spec: GroupSpec, documents: list[Document]) -> Manifest:
    workload = next((each for each in documents if _pod_labels(each).get(names.GROUP_LABEL) == name), {})
    containers = lasting_containers(_pod(workload))
    ports = [port for container in containers for port in container.get("ports") or ()]
    replicas = _at(workload, "spec", "replicas")
    services = [
        ServicePort(
            names.leader_service(name, port.election),
            port.port,
            port.election,
            port.target,
            port.label if spec.gate == "Proxy" else "",
        )
        for port in spec.ports
        if port.protocol == "TCP"
    ]
    labels = _pod_labels(workload) | {names.GROUP_LABEL: name}
    for document in documents:
        if document.get("kind") == "Service":
            services += _users_service(document, spec, labels)
    services.sort(key=lambda port: port.role != names.LEADER)  # the first gets a number that several want
    secrets, config_maps = _stored(documents, "Secret"), _stored(documents, "ConfigMap")
    return Manifest(
        name=name,
        spec=spec,
        replicas=None if replicas is None else int(replicas),
        container_ports=[int(port["containerPort"]) for port in ports],
        named_ports={str(port["name"]): int(port["containerPort"]) for port in reversed(ports) if port.get("name")},
        probe=_probe(spec.probed_container, containers) if spec.probed_container and containers else None,
        services=services,
        secrets=secrets,
        pod=template(name, spec, _pod(workload), config_maps, secrets),
        is_parallel=not (workload and spec.replication) or _at(workload, "spec", "podManagementPolicy") == "Parallel",
    )


def _pod(workload: Document) -> Document:
    pod: Document = workload if workload.get("kind") == "Pod" else _at(workload, "spec", "template") or {}
    return pod


def _pod_labels(workload: Document) -> dict[str, str]:
    return _at(_pod(workload), "metadata", "labels") or {}


def _probe(name: str, containers: list[Container]) -> Health | None:
    container = next((each for each in containers if each.get("name") == name), None)
    if container is None:
        raise ValueError(f"the group has health.readinessProbe: {name}, and its pods have no container of that name")
    probe = container.get("readinessProbe") or {}
    if any(_at(probe, kind, "host") for kind in ("httpGet", "tcpSocket")):
        return None
    return HealthSpec.model_validate(probe).record()


def _users_service(service: Document, spec: GroupSpec, labels: dict[str, str]) -> Iterator[ServicePort]:
    """Its TCP ports, if it selects one of the group's leaders, its followers or all its members."""
    selector = _at(service, "spec", "selector") or {}
    roles = {label: value for label, value in selector.items() if names.is_role_label(label)}
    role = next(iter(roles.values()), "")
    election = next((each for each in spec.election_names if roles in ({}, {names.role_label(each): role})), None)
    name = labels[names.GROUP_LABEL]
    is_ours = selector.get(names.GROUP_LABEL) == name or selector.items() <= (labels | roles).items()
    is_headless = not roles and _at(service, "spec", "clusterIP") == "None"
    if election is None or role not in ("", names.LEADER, names.FOLLOWER) or not selector or not is_ours or is_headless:
        return
    gated = spec.ports if spec.gate == "Proxy" else []
    for port in service["spec"].get("ports") or ():
        if port.get("protocol", "TCP") == "TCP":
            target = port.get("targetPort") or port["port"]
            gate = next((each for each in gated if target in (each.gate_name, each.gate_number)), None)
            behind = (gate.target, gate.label) if gate else (target if isinstance(target, int) else str(target), "")
            yield ServicePort(service["metadata"]["name"], int(port["port"]), election, *behind, role)


def _stored(documents: list[Document], kind: str) -> Stored:
    """The values of the Secrets or of the ConfigMaps."""
    encoded, plain = ("data", "stringData") if kind == "Secret" else ("binaryData", "data")
    return {
        _at(each, "metadata", "name"): {
            key: base64.b64decode(text or "") for key, text in (each.get(encoded) or {}).items()
        }
        | {key: str("" if text is None else text).encode() for key, text in (each.get(plain) or {}).items()}
        for each in documents
        if each.get("kind") == kind
    }
