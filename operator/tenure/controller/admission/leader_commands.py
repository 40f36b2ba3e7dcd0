"""Moves the probes and lifecycle hooks of a `runOnLeader` container from the kubelet to the agent.

The kubelet would run them on a standby, where nothing answers, and spend the start-up probe there.
"""

import string
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from tenure.common import durations
from tenure.common.runner_protocol import expanded
from tenure.controller.admission import mesh, pods
from tenure.controller.admission.pods import Container, InjectionError, Pod
from tenure.election.leader_command import Handler, LeaderCommand, Probe
from tenure.election.records import Health, HttpCheck
from tenure.resources.group import GroupSpec
from tenure.resources.run_on_leader import RunOnLeaderSpec

_FIELDS = "startupProbe", "livenessProbe", "readinessProbe", "lifecycle"


def describe(pod: Pod, container: Container, wanted: RunOnLeaderSpec, spec: GroupSpec) -> LeaderCommand:
    """Raises InjectionError."""
    own = _declared(container)
    foreign = {number for each in pods.lasting_containers(pod) for number in _declared(each)} - own
    targets = [(port.election, pods.target_number(pod, port.target)) for port in spec.ports if port.protocol == "TCP"]
    ours = [number for election, number in targets if number and election == wanted.election]
    foreign |= {number for _, number in targets if number and number not in ours and number not in own}
    lifecycle = container.get("lifecycle") or {}
    return LeaderCommand(
        container=wanted.container,
        election=wanted.election,
        grace_ms=durations.millis(wanted.grace),
        ports=tuple(dict.fromkeys(number for number in ours if number not in foreign)),
        foreign_ports=tuple(sorted(foreign)),
        stop_signal=lifecycle.get("stopSignal") or "SIGTERM",
        startup=_probe(container, "startupProbe"),
        liveness=_probe(container, "livenessProbe"),
        readiness=_probe(container, "readinessProbe"),
        post_start=_handler(container, lifecycle["postStart"]) if lifecycle.get("postStart") else None,
        pre_stop=_handler(container, lifecycle["preStop"]) if lifecycle.get("preStop") else None,
    )


def take_from_kubelet(pod: Pod, container: Container) -> dict[str, Any]:
    """Returns the fields as they were. The kubelet learns of the container's readiness from the agent."""
    taken = {field: value for field in _FIELDS if (value := container.pop(field, None))}
    if stop_signal := taken.get("lifecycle", {}).get("stopSignal"):
        container["lifecycle"] = {"stopSignal": stop_signal}
    if "startupProbe" in taken or "readinessProbe" in taken:
        timing = {"periodSeconds": 1, "timeoutSeconds": 3, "failureThreshold": 2}
        container["readinessProbe"] = mesh.readiness_request(pod, container["name"]) | timing
    return taken


def give_back(container: Container, taken: Mapping[str, Any]) -> None:
    for field in _FIELDS:
        container.pop(field, None)
        if field in taken:
            container[field] = taken[field]


def _declared(container: Container) -> set[int]:
    ports = container.get("ports") or ()
    return {port["containerPort"] for port in ports if port.get("protocol", "TCP") == "TCP" and "containerPort" in port}


def _probe(container: Container, field: str) -> Probe | None:
    if not (probe := container.get(field)):
        return None
    if command := (probe.get("exec") or {}).get("command"):
        variables = {each["name"]: each.get("value", "") for each in container.get("env") or ()}
        probe = probe | {"exec": {"command": [expanded(each, variables) for each in command]}}
    return Probe(
        handler=_handler(container, probe),
        initial_delay_ms=(probe.get("initialDelaySeconds") or 0) * 1000,
        period_ms=(probe.get("periodSeconds") or 10) * 1000,
        timeout_ms=(probe.get("timeoutSeconds") or 1) * 1000,
        success_threshold=probe.get("successThreshold") or 1,
        failure_threshold=probe.get("failureThreshold") or 3,
    )


def _handler(container: Container, action: Mapping[str, Any]) -> Handler:
    if command := (action.get("exec") or {}).get("command"):
        return Handler(command=tuple(command))
    if not (target := action.get("httpGet") or action.get("tcpSocket") or action.get("grpc")):
        return Handler(sleep_ms=(action.get("sleep") or {}).get("seconds", 0) * 1000)
    http = None
    if action.get("httpGet"):
        headers = tuple((each["name"], each.get("value", "")) for each in target.get("httpHeaders") or ())
        path = "/" + (target.get("path") or "").removeprefix("/")
        http = HttpCheck(
            path=quote(path, safe=string.punctuation), tls=target.get("scheme") == "HTTPS", headers=headers
        )
    service = (target.get("service") or "") if action.get("grpc") else None
    port = _port(container, target.get("port"))
    return Handler(request=Health(port=port, host=target.get("host") or "", http=http, grpc_service=service))


def _port(container: Container, port: object) -> int:
    if isinstance(port, int):
        return port
    for each in container.get("ports") or ():
        if each.get("name") == port:
            return int(each["containerPort"])
    raise InjectionError(f"a probe or hook of the container {container['name']!r} names a port that it lacks: {port!r}")
