"""Fitting the agent in with a service mesh's proxy, whichever of the two webhooks runs first."""

import json
from typing import Any

from tenure.common import names
from tenure.controller.admission.pods import Container, Pod, all_containers, annotations, variable
from tenure.election.leader_command import READY_PATH

_ISTIO_PROXY = "istio-proxy"
PROXIES = {_ISTIO_PROXY, "linkerd-proxy"}
_NETWORK_SETUP = {"istio-init", "istio-validation", "linkerd-init", "linkerd-network-validator"}

WAIT_FOR_RELEASE = {"httpGet": {"path": names.AGENT_WAIT_PATH, "port": names.STATUS_PORT}}
_ISTIO_PROBERS = "ISTIO_KUBE_APP_PROBERS"
_ISTIO_STATUS_PORT = "15020"
# Named like a readiness probe, which the agent does not have, because older proxies refuse any other kind of path.
RELAYED_WAIT_PATH = f"/app-health/{names.AGENT_CONTAINER}/readyz"


def agent_position(init_containers: list[Container]) -> int:
    """Where the agent goes among the init containers.

    It comes before the user's own, which may ask it. It comes after a mesh's, so that its connections are made once
    the network is set up, and it can forward until it stops.
    """
    meshes = PROXIES | _NETWORK_SETUP
    return next((at for at, each in enumerate(init_containers) if each.get("name") not in meshes), len(init_containers))


def wait_hook(pod: Pod) -> dict[str, Any]:
    """The preStop hook that keeps a container running until its member has handed over. May edit Istio's proxy."""
    return _relayed(pod, WAIT_FOR_RELEASE, RELAYED_WAIT_PATH)


def readiness_request(pod: Pod, container: str) -> dict[str, Any]:
    """The probe by which the kubelet asks the agent about a `runOnLeader` container. May edit Istio's proxy."""
    request = {"httpGet": {"path": READY_PATH + container, "port": names.STATUS_PORT}}
    return _relayed(pod, request, f"/app-health/{names.AGENT_CONTAINER}-{container}/readyz")


def _relayed(pod: Pod, request: dict[str, Any], relayed_path: str) -> dict[str, Any]:
    """Under strict mutual TLS, Istio refuses the kubelet's plain request. It relays the hooks and probes that it finds
    when it injects its proxy. If it has done that already, this request is added to those that it relays.
    """
    proxy = next((each for each in all_containers(pod) if each.get("name") == _ISTIO_PROXY), None)
    port = annotations(pod).get("status.sidecar.istio.io/port", _ISTIO_STATUS_PORT)
    rewrites = annotations(pod).get("sidecar.istio.io/rewriteAppHTTPProbers", "true").lower() != "false"
    injected = "sidecar.istio.io/status" in annotations(pod)
    if proxy is None or not (injected and rewrites and port.isdecimal() and int(port)):
        return request
    try:
        probers = json.loads(variable(proxy, _ISTIO_PROBERS) or "{}") | {relayed_path: request}
    except (ValueError, TypeError):
        return request
    others = [each for each in proxy.get("env") or () if each.get("name") != _ISTIO_PROBERS]
    proxy["env"] = [*others, {"name": _ISTIO_PROBERS, "value": json.dumps(probers)}]
    return {"httpGet": {"path": relayed_path, "port": int(port)}}
