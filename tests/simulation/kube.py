"""Production's API client on the simulated network.

The simulated API server keeps only the fields that faults and checks deal in. This module turns those records into the
objects that Kubernetes would serve, and the operator's requests back into changes to them.
"""

from functools import cache
from http import HTTPStatus

from tenure.common import names
from tenure.controller.admission import injection
from tenure.controller.groups import objects
from tenure.controller.groups.routing import marks, services, slices
from tenure.controller.groups.routing.core import NO_PULSE, Mark
from tenure.controller.groups.routing.marks import pulse_of
from tenure.controller.runtime import kinds
from tenure.controller.runtime.kube import ApiError, Kube
from tenure.controller.runtime.owned import adopted
from tests.simulation.api_server import GROUP, GROUPS, PODS, SLICES, Group
from tests.simulation.client import SILENCE, call
from tests.simulation.members import ELECTION, GROUP_UID, KEYS

NAMESPACE, IMAGE = KEYS.prefix.partition("/")[0], "tenure"
API_TIMEOUT = 0.6
MAX_WRITES = 100  # in one attempt to route
ROLE = names.role_label(ELECTION)
WATCHED = (
    *(kinds.GROUPS, kinds.MEMBER_PODS, kinds.SERVICES, kinds.SLICES),
    *(kinds.ENDPOINTS, kinds.REPLICA_SETS, kinds.CONTROLLER_REVISIONS),  # of which the simulator has none
)
SIMULATED = {kinds.GROUPS.plural: GROUPS, kinds.MEMBER_PODS.plural: PODS, kinds.SLICES.plural: SLICES}


class SimulatedKube(Kube):
    """Only the transport is replaced, so conflicts and missing objects reach the cache as they do in production."""

    def __init__(self, machine, api):
        self._machine, self._api, self._writes = machine, api, 0

    def count_afresh(self):
        self._writes = 0

    async def ask(self, serve, request):
        if (answer := await call(self._machine, self._api, serve, request, API_TIMEOUT)) is SILENCE:
            raise ApiError(0, "the API server does not answer")
        return answer

    async def request(self, method, path, body=None, **_):
        plural, _, rest = path.partition(f"/namespaces/{NAMESPACE}/")[2].partition("/")
        if plural == kinds.EVENTS.plural:
            return body
        kind, name = SIMULATED[plural], rest.removesuffix("/status")
        if not name:
            listed = await self.ask(self._api.list, kind)
            return {"metadata": {}, "items": [_pod(pod) for pod in listed.values()]}
        if kind == SLICES:
            name = name.rpartition("-")[0]
        if method == "GET":
            found, failure = await self.ask(self._api.get, (kind, name)), HTTPStatus.NOT_FOUND
        else:
            found, failure = await self._change(kind, name, body), HTTPStatus.CONFLICT
        if found is None:
            raise ApiError(failure, f"{method} {path} failed")
        return render(kind, name, found)[-1][1]

    async def _change(self, kind, name, body):
        self._writes += 1
        self._machine.world.check(self._writes < MAX_WRITES, "progress", f"{self._machine.name} writes without end")
        version = body["metadata"]["resourceVersion"]
        version = version if str(version).isdecimal() else None  # a guard test has removed the condition
        return await self.ask(self._api.patch, (self._machine.name, kind, name, version, _changes(kind, body)))


def render(kind, name, record):
    """The kinds and objects that one record stands for. A slice comes after its Service."""
    if kind == GROUPS:
        return [(kinds.GROUPS, _group(record))]
    if kind == PODS:
        return [(kinds.MEMBER_PODS, _pod(record))]
    target = _target(name)
    empty = slices.empty(_FIRST_GROUP, target, record.mark)
    empty["metadata"] |= {"uid": target.name, "resourceVersion": record.version}
    if record.pulse:
        empty["metadata"]["annotations"] |= marks.pulse_annotations(ELECTION, record.pulse[0].token, record.pulse[1])
    service = target.service | {"metadata": target.service["metadata"] | {"resourceVersion": record.version}}
    return [(kinds.SERVICES, service), (kinds.SLICES, empty | ((record.intact and record.written) or {}))]


def _changes(kind, body):
    if kind == GROUPS:
        status = body["status"]
        route = objects.route_in_status(body, ELECTION)
        return {"status": route, "largest_lease_ms": status["largestLeaseMs"], "written": status}
    marked = {"mark": marks.mark_of(body, ELECTION)} if kinds.annotations(body) else {}
    if kind == PODS:
        return {"role": kinds.labels(body)[ROLE]} | marked
    if (pulse := pulse_of(body, ELECTION)) != NO_PULSE:
        marked["pulse"] = marked["mark"], pulse
    written = {field: body[field] for field in ("endpoints", "ports")}
    return {"pod": next(iter(slices.listed_pods(body)), None), "intact": True, "written": written} | marked


def _metadata(name, uid, version):
    return {"namespace": NAMESPACE, "name": name, "uid": uid, "resourceVersion": version}


def _group(group):
    deleted = {"deletionTimestamp": "2027-01-01T00:00:00Z"} if group.deleting else {}
    return {
        "apiVersion": kinds.GROUPS.api_version,
        "kind": kinds.GROUPS.kind,
        "metadata": _metadata(GROUP, group.uid, group.version) | deleted,
        "spec": {"leaseDuration": f"{group.lease_ms}ms", "ports": [{"name": "http", "port": 80}]},
        "status": (group.written or {}) | {"largestLeaseMs": group.largest_lease_ms},
    }


_FIRST_GROUP = _group(Group(GROUP_UID, "0", 2000, 2000))


@cache
def _injected():
    spec = objects.spec_of(_FIRST_GROUP)
    agent = injection.Injection(group=GROUP, group_uid=GROUP_UID, spec=spec, image=IMAGE, store="")
    return injection.inject({"spec": {"containers": [{"name": "app"}]}}, agent)


def _pod(pod):
    marked = marks.annotations(ELECTION, pod.mark) if pod.mark != Mark() else {}
    metadata = _metadata(pod.id.name, pod.id.uid, pod.version) | {
        "creationTimestamp": "2027-01-01T00:00:00Z",
        "labels": {names.GROUP_LABEL: GROUP} | ({ROLE: pod.role} if pod.role else {}),
        "annotations": kinds.annotations(_injected()) | marked,
    }
    status = {
        "phase": "Failed" if pod.finished else "Running",
        "podIPs": [{"ip": f"address of {pod.id.uid}"}],
        "containerStatuses": [{"name": "app", "ready": True, "state": {"running": {}}}],
    }
    return {"metadata": metadata, "spec": _injected()["spec"], "status": status}


@cache
def _target(service_name):
    """The slice of the group's own Service, or of a user's that selects the leader."""
    service = {"metadata": _metadata(service_name, service_name, "0"), "spec": {"ipFamilies": ["IPv4"]}}
    if service_name == names.leader_service(GROUP, ELECTION):
        service = adopted(service, _FIRST_GROUP)
    else:
        selector = {names.GROUP_LABEL: GROUP, ROLE: names.LEADER}
        service["spec"] |= {"selector": selector, "ports": [{"port": 80, "protocol": "TCP", "targetPort": "gate-http"}]}
    return services.targets(_FIRST_GROUP, [service], [])[0]
