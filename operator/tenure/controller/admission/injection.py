"""Turning a new pod into a member, and reading back what a member was given. Pure functions on plain dicts."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from zlib import crc32

from pydantic import ValidationError

from tenure.common import names
from tenure.controller.admission import job_secrets, mesh, pods, resolver, runner, sizing
from tenure.controller.admission.pods import Container, Pod
from tenure.controller.admission.pods import InjectionError as InjectionError
from tenure.election.records import Health
from tenure.resources.group import GroupSpec
from tenure.resources.health import HealthSpec
from tenure.resources.ports import PortSpec

ANNOTATION = "tenure.dev/injection"  # digests of what went in, since other webhooks may rewrite the container
VOLUME = "tenure-credentials"
CREDENTIALS = "/var/run/secrets/tenure.dev"
# /dev/shm is writable under a read-only root, and an emptyDir would stop `kubectl drain` and autoscalers.
# The name holds the pod's UID because pods with hostIPC share the node's /dev/shm.
PID_FILE = "/dev/shm/tenure-agent-$(TENURE_MEMBER_UID).pid"

_AGENT_URL = "TENURE_AGENT_URL"
_OWN_VOLUMES = VOLUME, resolver.VOLUME["name"], job_secrets.MOUNT["name"], runner.NAME
_CHANGES = {
    "ports": "the group's ports have changed",
    "agent": "spec.agent has changed",
    "image": "its agent is old",
    "secrets": "the Secrets that jobs use have changed",
    "hooks": "spec.hooks has changed",
    "jobs": "the containers in which jobs run commands have changed",
    "runOnLeader": "spec.runOnLeader has changed",
}


@dataclass(frozen=True, kw_only=True)
class Injection:
    """What the webhook knows when it gives a pod its agent."""

    group: str
    group_uid: str
    spec: GroupSpec
    image: str
    store: str
    image_pull_secrets: Sequence[str] = ()
    image_pull_policy: str | None = None
    log_format: str = "text"
    limit_ranges: Sequence[Mapping[str, Any]] = ()  # of the pod's namespace
    quotas: Sequence[Mapping[str, Any]] = ()  # its ResourceQuotas
    resolv_conf: str = ""  # the operator's own, which names the cluster's DNS server


def inject(pod: Pod, injection: Injection) -> dict[str, Any]:
    """A copy of a pod that is being created, with the agent in it. Raises InjectionError."""
    new = copy.deepcopy(dict(pod))
    metadata, spec = new.setdefault("metadata", {}), new["spec"]
    _strip_routing(metadata)
    if _is_current(pod, injection):
        # A second call, after other webhooks. What they did to the agent stays, but a proxy may be new.
        _wait_for_release(new, [each for each in spec["containers"] if each.get("name") in mesh.PROXIES])
        return new
    _remove_agent(new)
    _check_shape(new)
    runners = runner.plan(new, injection.spec, injection.group)
    runner.take_over(new, runners)
    agent = _agent(new, injection, runners)
    _check_ports(new, agent, injection)

    # Readable by all, so that it needs no fsGroup. Only the agent mounts it.
    secret = {"secretName": names.group_secret(injection.group), "defaultMode": 0o444}
    spec["volumes"] = [*(spec.get("volumes") or ()), {"name": VOLUME, "secret": secret}]
    digests = ",".join(f"{part}={digest}" for part, digest in _digests(injection).items())
    metadata["annotations"] = {**pods.annotations(new), ANNOTATION: digests}
    if resolv_conf := resolver.resolv_conf(new, injection.store, injection.resolv_conf):
        metadata["annotations"][resolver.ANNOTATION] = resolv_conf
        spec["volumes"].append(copy.deepcopy(resolver.VOLUME))
        agent["volumeMounts"].append(dict(resolver.MOUNT))
    if volume := job_secrets.volume(injection.spec):
        spec["volumes"].append(volume)
        agent["volumeMounts"].append(dict(job_secrets.MOUNT))
    for name in injection.image_pull_secrets:
        if {"name": name} not in (pull_secrets := spec.get("imagePullSecrets") or []):
            spec["imagePullSecrets"] = [*pull_secrets, {"name": name}]

    _wait_for_release(new, spec["containers"])
    _announce_api(new, injection.spec.agent.port)
    _declare_gates(new, injection.spec)
    init_containers = spec["initContainers"] = spec.get("initContainers") or []
    position = mesh.agent_position(init_containers)
    init_containers[position:position] = [*runner.init_containers(agent, runners), agent]
    return new


def injected_group_uid(pod: Pod) -> str | None:
    """The UID of the group that the pod's agent belongs to. None if it has no agent."""
    return _variable(pod, "TENURE_GROUP_UID")


def outdated(pod: Pod, injection: Injection) -> str | None:
    """Why a new pod would get a different agent than this one has, if it would."""
    given = pods.annotations(pod).get(ANNOTATION, "").split(",")
    if not injection.spec.run_on_leader and any(each.startswith("runOnLeader=") for each in given):
        return _CHANGES["runOnLeader"]
    return next((_CHANGES[part] for part, new in _digests(injection).items() if f"{part}={new}" not in given), None)


def _variable(pod: Pod, name: str) -> str | None:
    return pods.variable(_find_agent(pod) or {}, name)


def _find_agent(pod: Pod) -> Container | None:
    containers = (pod.get("spec") or {}).get("initContainers") or ()
    return next((each for each in containers if each.get("name") == names.AGENT_CONTAINER), None)


def _is_current(pod: Pod, injection: Injection) -> bool:
    """Whether the pod has the very agent that it would be given now."""
    given = injected_group_uid(pod), _variable(pod, "TENURE_STORE")
    return given == (injection.group_uid, injection.store) and outdated(pod, injection) is None


def _remove_agent(pod: dict[str, Any]) -> None:
    """Undoes an earlier injection, by any release. A pod that is restored from a backup, or copied, carries one."""
    if (agent := _find_agent(pod)) is None or injected_group_uid(pod) is None:
        return
    spec = pod["spec"]
    spec["initContainers"].remove(agent)
    runner.remove(pod)
    mounted = {mount.get("name") for mount in agent.get("volumeMounts") or ()}.intersection(_OWN_VOLUMES)
    spec["volumes"] = [volume for volume in spec.get("volumes") or () if volume.get("name") not in mounted]
    (pod["metadata"].get("annotations") or {}).pop(resolver.ANNOTATION, None)
    api_port = pods.variable(agent, "TENURE_API_PORT")
    urls = [] if api_port == str(names.API_PORT) else [_agent_url(api_port)]
    for container in pods.all_containers(pod):
        for field, added in (("env", urls), ("ports", agent.get("ports") or [])):
            if kept := [each for each in container.pop(field, None) or () if each not in added]:
                container[field] = kept
    for container in spec["containers"]:
        hook = ((container.get("lifecycle") or {}).get("preStop") or {}).get("httpGet") or {}
        if hook.get("path") in (names.AGENT_WAIT_PATH, mesh.RELAYED_WAIT_PATH):
            del container["lifecycle"]["preStop"]


def _check_shape(pod: Pod) -> None:
    if pod["spec"].get("hostNetwork"):
        raise InjectionError(
            "a member cannot use hostNetwork, since the agent's API would be open to the whole node: "
            "use a hostPort or the group's service.type: NodePort"
        )
    containers = pods.all_containers(pod)
    for container in containers:
        if container.get("name") in (names.AGENT_CONTAINER, runner.NAME):
            raise InjectionError(f"the container name {container['name']!r} is the Tenure agent's: rename yours")
    mounts = [mount for container in containers for mount in container.get("volumeMounts") or ()]
    for volume in [*(pod["spec"].get("volumes") or ()), *mounts]:
        if volume.get("name") in _OWN_VOLUMES:
            raise InjectionError(f"the volume name {volume['name']!r} is the Tenure agent's: rename your volume")


def _strip_routing(metadata: dict[str, Any]) -> None:
    """A copy of a leader, by `kubectl debug` or from a backup, must not start with its label or its mark."""
    labels, annotations = metadata.get("labels") or {}, metadata.get("annotations") or {}
    for key in list(labels):
        if names.is_role_label(key):
            del labels[key]
    for key in list(annotations):
        if key.startswith(names.MARK_PREFIX):
            del annotations[key]


def _gated(spec: GroupSpec) -> list[PortSpec]:
    return spec.ports if spec.gate == "Proxy" else []


def _first_tcp(spec: GroupSpec) -> PortSpec | None:
    return next((port for port in spec.ports if port.protocol == "TCP"), None)


def _digests(injection: Injection) -> dict[str, str]:
    spec = injection.spec
    gates = sorted(
        [p.name, p.gate_number, str(p.target), p.election, p.proxy_protocol, *p.gate_options.items()]
        for p in _gated(spec)
    )
    first = _first_tcp(spec)
    parts = {
        "ports": [gates, first and first.target],
        "agent": [spec.agent.port, spec.agent.resources and spec.agent.resources.dump()],
        "image": [injection.image],
        **runner.digest_parts(spec),
    }
    if secrets := job_secrets.keys(spec):
        parts["secrets"] = [secrets]
    return {part: f"{crc32(json.dumps(value, sort_keys=True).encode()):08x}" for part, value in parts.items()}


def _target(pod: Pod, port: PortSpec, group: str) -> int:
    if (number := pods.target_number(pod, port.target, port.protocol)) is None:
        raise InjectionError(
            f"the LeadershipGroup {group!r} has the targetPort {port.target!r}, "
            f"and no container of this pod has a {port.protocol} port of that name"
        )
    return number


def _agent(pod: Pod, injection: Injection, runners: runner.RunnerPlan) -> dict[str, Any]:
    spec, group = injection.spec, injection.group
    gates = [
        {
            "name": port.label,
            "port": port.gate_number,
            "targetPort": _target(pod, port, group),
            "election": port.election,
            "proxyProtocol": port.proxy_protocol,
            **port.gate_options,
        }
        for port in _gated(spec)
    ]
    values = {
        "TENURE_GROUP": group,
        "TENURE_GROUP_UID": injection.group_uid,
        "TENURE_STORE": injection.store,
        "TENURE_CREDENTIALS": CREDENTIALS,
        "TENURE_API_PORT": str(spec.agent.port),
        "TENURE_GATES": json.dumps(gates),
        "TENURE_NAMED_PORTS": json.dumps(pods.named_ports(pod)),
        "TENURE_PROBES": pods.json_variable(_probes(pod, injection)),
        "TENURE_PID_FILE": PID_FILE,
        "TENURE_GRACE_PERIOD": str(_grace_period(pod)),
        "TENURE_LOG_FORMAT": injection.log_format,
        # Set even so: a Service named tenure-status or tenure-forward would otherwise set them to its URL.
        "TENURE_STATUS_PORT": str(names.STATUS_PORT),
        "TENURE_FORWARD_PORT": str(names.FORWARD_PORT),
        "TENURE_APP_PORT": str(_target(pod, first, group)) if (first := _first_tcp(spec)) else "",
        **runners.variables(),
    }
    fields = {
        "TENURE_NAMESPACE": "metadata.namespace",
        "TENURE_MEMBER": "metadata.name",
        "TENURE_MEMBER_UID": "metadata.uid",
        "TENURE_ADDRESS": "status.podIP",
    }
    # The fields come first, because a value can refer only to the variables before it.
    env: list[dict[str, Any]] = [
        *({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in fields.items()),
        *({"name": name, "value": value} for name, value in values.items()),
        {"name": "TENURE_MEMORY_LIMIT", "valueFrom": {"resourceFieldRef": {"resource": "limits.memory"}}},
    ]
    ports = {"tenure-status": names.STATUS_PORT, "tenure-forward": names.FORWARD_PORT}
    ports |= {port.gate_name: port.gate_number for port in _gated(spec)}
    api_listens = ["grep", "-q", f":{spec.agent.port:04X} 00000000:0000 0A ", "/proc/net/tcp"]
    signal_to_leave = ["/bin/sh", "-c", 'read p <"$TENURE_PID_FILE" && kill -USR1 "$p"']
    chosen = spec.agent.resources.dump() if spec.agent.resources else None
    agent = {
        "name": names.AGENT_CONTAINER,
        "image": injection.image,
        "args": ["agent"],
        "restartPolicy": "Always",
        "env": env,
        "ports": [{"name": name, "containerPort": number, "protocol": "TCP"} for name, number in ports.items()],
        "resources": sizing.agent_resources(pod, chosen, injection.limit_ranges, injection.quotas),
        "volumeMounts": [{"name": VOLUME, "mountPath": CREDENTIALS, "readOnly": True}],
        # The next container starts once the agent's API listens. The probe is a command, because a service mesh sends
        # the kubelet's requests through its proxy, which may start only after the agent.
        # No readiness probe: a member is Ready whoever leads.
        # No liveness probe: anyone who could crowd the status port could then end a tenure.
        "startupProbe": {
            "exec": {"command": api_listens},
            "periodSeconds": 1,
            "timeoutSeconds": 5,
            "failureThreshold": 120,
        },
        # A sidecar gets SIGTERM only after the app has exited, so the preStop hook sends a signal. An HTTP hook would
        # need a port that any pod could call to force a handover.
        "lifecycle": {"preStop": {"exec": {"command": signal_to_leave}}},
        "securityContext": _security_context(pod),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    if injection.image_pull_policy:
        agent["imagePullPolicy"] = injection.image_pull_policy
    return agent


def _probes(pod: Pod, injection: Injection) -> dict[str, Health]:
    """The readiness probe that the group follows, if the agent can run it. Otherwise the kubelet's verdict is used."""
    if not (name := injection.spec.probed_container):
        return {}
    container = next((each for each in pods.lasting_containers(pod) if each.get("name") == name), None)
    if container is None:
        raise InjectionError(
            f"the LeadershipGroup {injection.group!r} has health.readinessProbe: {name}, and this pod has no container "
            f"of that name: use {' or '.join(each['name'] for each in pods.lasting_containers(pod))}"
        )
    probe = container.get("readinessProbe") or {}
    # To the kubelet, even `host: localhost` is outside the pod.
    if any(probe.get(kind, {}).get("host") for kind in ("httpGet", "tcpSocket")):
        return {}
    try:
        check = HealthSpec.model_validate(probe).record()
    except ValidationError:
        return {}
    return {name: check} if check else {}


def _grace_period(pod: Pod) -> int:
    """For how many seconds a terminating pod's app is sure to run on. 0 if a preStop hook may stop it early."""
    hooks = [(each.get("lifecycle") or {}).get("preStop") for each in pod["spec"]["containers"]]
    if any(hook and names.AGENT_WAIT_PATH not in json.dumps(hook) for hook in hooks):
        return 0
    return max(int(pod["spec"].get("terminationGracePeriodSeconds", 30)), 0)


def _security_context(pod: Pod) -> dict[str, Any]:
    context: dict[str, Any] = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    # Only root is replaced. The agent runs as any other user, and OpenShift assigns its own.
    if (pod["spec"].get("securityContext") or {}).get("runAsUser") == 0:
        context["runAsUser"] = names.USER_ID
    return context


def _check_ports(pod: Pod, agent: Mapping[str, Any], injection: Injection) -> None:
    spec = injection.spec
    advice = {names.STATUS_PORT: "move the app's", names.FORWARD_PORT: "move the app's"}
    advice[spec.agent.port] = "set the group's spec.agent.port"
    advice |= {port.gate_number: f"give the group's port {port.label!r} another gatePort" for port in _gated(spec)}
    used = [port.get("containerPort") for port in pods.app_ports(pod) if port.get("protocol", "TCP") == "TCP"]
    for number in [*used, *(pods.target_number(pod, port.target) for port in _gated(spec))]:
        if number in advice:
            raise InjectionError(f"the app and the Tenure agent would both use port {number}: {advice[number]}")
    for port in pods.app_ports(pod):
        if any(port.get("name") == own["name"] for own in agent["ports"]):
            raise InjectionError(f"the port name {port['name']!r} is the Tenure agent's: rename the app's port")


def _wait_for_release(pod: Pod, containers: Sequence[Container]) -> None:
    """Delays each container's SIGTERM until the member has handed over, unless it has a preStop hook of its own."""
    for container in containers:
        if not (lifecycle := container.get("lifecycle") or {}).get("preStop"):
            container["lifecycle"] = {**lifecycle, "preStop": copy.deepcopy(mesh.wait_hook(pod))}


def _announce_api(pod: Pod, port: int) -> None:
    """Tells the app's containers where the agent's API is, if it is not on the default port."""
    for container in pods.all_containers(pod):
        env = container.get("env") or []
        if port != names.API_PORT and not any(each.get("name") == _AGENT_URL for each in env):
            container["env"] = [*env, _agent_url(port)]


def _agent_url(port: object) -> dict[str, str]:
    return {"name": _AGENT_URL, "value": f"http://127.0.0.1:{port}"}


def _declare_gates(pod: Pod, spec: GroupSpec) -> None:
    """Lists the gates on a regular container too. Before Kubernetes 1.33, a Service cannot name a sidecar's port."""
    containers = pod["spec"]["containers"]
    app = next((each for each in containers if each.get("name") not in mesh.PROXIES), containers[0])
    for port in _gated(spec):
        gate = {"name": port.gate_name, "containerPort": port.gate_number, "protocol": "TCP"}
        app["ports"] = [*(app.get("ports") or ()), gate]
