"""Reading a pod that is being admitted."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

Pod = Mapping[str, Any]
Container = dict[str, Any]


class InjectionError(ValueError):
    """The pod cannot be a member. The message gives the cause and the cure, in one line."""


def all_containers(pod: Pod) -> list[Container]:
    spec = pod.get("spec") or {}
    return [*(spec.get("containers") or ()), *(spec.get("initContainers") or ())]


def lasting_containers(pod: Pod) -> list[Container]:
    """The containers that run for the pod's whole life: the regular ones, then the native sidecars."""
    spec = pod.get("spec") or {}
    return [*(spec.get("containers") or ()), *filter(is_sidecar, spec.get("initContainers") or ())]


def is_sidecar(init_container: Container) -> bool:
    return init_container.get("restartPolicy") == "Always"


def variable(container: Container, name: str) -> str | None:
    return next((each.get("value") for each in container.get("env") or () if each.get("name") == name), None)


def annotations(pod: Pod) -> Mapping[str, str]:
    return (pod.get("metadata") or {}).get("annotations") or {}


def app_ports(pod: Pod) -> Iterator[Mapping[str, Any]]:
    for container in lasting_containers(pod):
        yield from container.get("ports") or ()


def target_number(pod: Pod, port: int | str, protocol: str = "TCP") -> int | None:
    return port if isinstance(port, int) else named_ports(pod, protocol).get(port)


def named_ports(pod: Pod, protocol: str = "TCP") -> dict[str, int]:
    found: dict[str, int] = {}
    for port in app_ports(pod):
        if port.get("name") and port.get("containerPort") and port.get("protocol", "TCP") == protocol:
            found.setdefault(port["name"], port["containerPort"])  # the first counts, as for a Service
    return found


def json_variable(value: object) -> str:
    """As JSON without a dollar sign, which the kubelet would take for the start of a variable."""
    return msgspec.json.encode(value).decode().replace("$", r"\u0024")
