"""What the EndpointSlices and the Endpoints of a Service hold, so that it leads to one pod. No I/O."""

from collections.abc import Sequence

from tenure.common import names
from tenure.controller.groups.members import MemberPod
from tenure.controller.groups.objects import spec_of
from tenure.controller.groups.routing import marks, services
from tenure.controller.groups.routing.core import Mark, PodId
from tenure.controller.groups.routing.services import Target
from tenure.controller.runtime import kinds
from tenure.controller.runtime.kinds import ENDPOINTS, Obj
from tenure.controller.runtime.owned import adopted
from tenure.resources.group import GroupSpec
from tenure.resources.ports import PortSpec

SERVICE_LABEL = "kubernetes.io/service-name"
MAX_DRAINING = 3

# The leader counts as ready whatever its pod says, because an outage of the control plane can mark every pod NotReady.
_LEADING = {"ready": True, "serving": True, "terminating": False}
_DRAINING = {"ready": False, "serving": True, "terminating": True}


def empty(group: Obj, target: Target, mark: Mark) -> Obj:
    body: Obj = contents(group, target, None) | ({} if target.kind == ENDPOINTS else {"addressType": target.family})
    body["metadata"] |= {"name": target.name, "annotations": marks.annotations(target.election, mark)}
    return adopted(body, group)


def labels(group: Obj, target: Target) -> dict[str, str]:
    ours = {
        SERVICE_LABEL: kinds.name_of(target.service),
        kinds.MANAGED_BY: kinds.MANAGER,
        names.GROUP_LABEL: kinds.name_of(group),
    }
    if target.kind == ENDPOINTS:
        # Kubernetes would otherwise copy it into a second slice, which would lag behind the first.
        return ours | {"endpointslice.kubernetes.io/skip-mirror": "true"}
    headless = {"service.kubernetes.io/headless": ""} if target.service["spec"].get("clusterIP") == "None" else {}
    return ours | headless | {"endpointslice.kubernetes.io/managed-by": names.API_GROUP}


def listed_pods(endpoint_slice: Obj) -> list[PodId]:
    references = (each.get("targetRef", {}) for each in endpoint_slice.get("endpoints") or ())
    return [PodId(each.get("name", ""), each.get("uid", "")) for each in references]


def contents(group: Obj, target: Target, leader: MemberPod | None, former: Sequence[MemberPod] = ()) -> Obj:
    """The fields that send the Service's traffic to `leader`, or to nobody.

    `former` leaders are listed as terminating while their gates can still carry connections. They get no new ones,
    and a data plane such as Cilium, which resets the connections of an endpoint that is removed, leaves theirs open.
    """
    metadata = {"metadata": {"labels": labels(group, target)}}
    ports = _ports(group, target, leader) if leader else []
    address = leader and ports and _address(leader, target)
    if target.kind == ENDPOINTS:
        subsets = [{"addresses": [{"ip": address} | _whose(leader)], "ports": ports}] if leader and address else []
        return metadata | {"subsets": subsets}
    if not leader or not address:
        return metadata | {"endpoints": [], "ports": ports}
    draining = [pod for pod in former if _can_drain(group, target, pod, ports) and _address(pod, target) != address]
    endpoints = [_endpoint(leader, target, _LEADING), *(_endpoint(pod, target, _DRAINING) for pod in draining)]
    return metadata | {"endpoints": endpoints[: 1 + MAX_DRAINING], "ports": ports}


def is_gated(group: Obj, target: Target, pod: MemberPod) -> bool:
    """Whether all the traffic that the target would send to the pod passes a gate."""
    return all(port["protocol"] == "TCP" and port["port"] in pod.gates.values() for port in _ports(group, target, pod))


def can_stand_by(group: Obj, target: Target, standby: MemberPod, leader: MemberPod) -> bool:
    """Whether the traffic for `leader` would meet only gates at `standby`.

    Endpoints stay as they are: a load balancer that reads them takes far longer than a lease to change its targets.
    """
    ports = _ports(group, target, leader)
    return target.kind != ENDPOINTS and bool(ports) and _can_drain(group, target, standby, ports)


def _can_drain(group: Obj, target: Target, pod: MemberPod, ports: list[Obj]) -> bool:
    """A data plane may fall back on a terminating endpoint, so it must be a gate, which forwards to the leader."""
    alive = pod.is_member_of(group) and not pod.finished and bool(_address(pod, target))
    return alive and is_gated(group, target, pod) and _ports(group, target, pod) == ports


def _address(pod: MemberPod, target: Target) -> str:
    return next((ip for ip in pod.addresses if (":" in ip) == (target.family == "IPv6")), "")


def _endpoint(pod: MemberPod, target: Target, conditions: Obj) -> Obj:
    return {"addresses": [_address(pod, target)], "conditions": conditions} | _whose(pod)


def _whose(pod: MemberPod) -> Obj:
    namespace, name = kinds.key_of(pod.reference)
    return {"nodeName": pod.node, "targetRef": {"kind": "Pod", "namespace": namespace, "name": name, "uid": pod.uid}}


def _ports(group: Obj, target: Target, pod: MemberPod) -> list[Obj]:
    ports: list[tuple[Obj, int | None]] = []  # each of the Service's, with its number in the pod
    if kinds.owned_by(target.service, group):
        spec = spec_of(group)
        ports = [(p.dump(), _leader_port(spec, p, pod)) for p in spec.ports if p.election == target.election]
    elif services.would_select(target.service, pod):
        theirs = target.service["spec"].get("ports", ())
        ports = [(each, services.target_port(each, pod)) for each in theirs]
    return [
        {"name": port.get("name", ""), "protocol": port["protocol"], "port": number}
        | ({"appProtocol": port["appProtocol"]} if port.get("appProtocol") else {})
        for port, number in ports
        if number
    ]


def _leader_port(spec: GroupSpec, port: PortSpec, pod: MemberPod) -> int | None:
    # A pod from before the gate was turned on gets its traffic directly until it is replaced.
    return pod.gate_for(port) if spec.gate == "Proxy" and pod.gates else pod.port_number(port.target, port.protocol)
