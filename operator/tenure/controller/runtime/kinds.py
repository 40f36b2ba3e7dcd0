"""The kinds of object that Tenure reads and writes, and which of each kind it watches."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from tenure.common import names

Obj = dict[str, Any]
Key = tuple[str, str]  # namespace and name

MANAGED_BY, MANAGER = "app.kubernetes.io/managed-by", "tenure"
_OURS = f"{MANAGED_BY}={MANAGER}"
_OUR_API = f"{names.API_GROUP}/{names.API_VERSION}"


@dataclass(frozen=True, slots=True)
class Kind:
    """A resource of the Kubernetes API, and the label by which Tenure picks its objects."""

    api_version: str
    kind: str
    plural: str
    watched: str = ""  # `label` or `label=value`: the cache holds only objects that carry it
    namespaced: bool = True  # the key of any other object has an empty namespace

    @property
    def resource(self) -> tuple[str, str, str]:
        """Group, version and plural, which is how kopf names a resource."""
        group, _, version = self.api_version.rpartition("/")
        return group, version, self.plural

    def path(self, namespace: str | None = None, name: str = "", subresource: str = "") -> str:
        root = f"/apis/{self.api_version}" if "/" in self.api_version else f"/api/{self.api_version}"
        parts = [*(("namespaces", namespace) if namespace else ()), self.plural, name, subresource]
        return "/".join([root, *(quote(part, safe="") for part in parts if part)])

    def covers(self, obj: Obj) -> bool:
        label, _, value = self.watched.partition("=")
        return not label or (labels(obj).get(label) == value if value else label in labels(obj))


GROUPS = Kind(_OUR_API, names.GROUP_KIND, names.GROUP_PLURAL)
ENSEMBLES = Kind(_OUR_API, names.ENSEMBLE_KIND, names.ENSEMBLE_PLURAL)
MEMBER_PODS = Kind("v1", "Pod", "pods", names.GROUP_LABEL)
ENSEMBLE_PODS = Kind("v1", "Pod", "pods", names.ENSEMBLE_LABEL)
CLAIMS = Kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims", names.ENSEMBLE_LABEL)
SERVICES = Kind("v1", "Service", "services")  # all of them: the server cannot filter by a Service's selector
SECRETS = Kind("v1", "Secret", "secrets", _OURS)
LIMIT_RANGES = Kind("v1", "LimitRange", "limitranges")
QUOTAS = Kind("v1", "ResourceQuota", "resourcequotas")
NODES = Kind("v1", "Node", "nodes", namespaced=False)
NAMESPACES = Kind("v1", "Namespace", "namespaces", namespaced=False)
EVENTS = Kind("v1", "Event", "events")
SLICES = Kind("discovery.k8s.io/v1", "EndpointSlice", "endpointslices", _OURS)
ENDPOINTS = Kind("v1", "Endpoints", "endpoints", _OURS)
REPLICA_SETS = Kind("apps/v1", "ReplicaSet", "replicasets", names.GROUP_LABEL)
CONTROLLER_REVISIONS = Kind("apps/v1", "ControllerRevision", "controllerrevisions", names.GROUP_LABEL)
STATEFUL_SETS = Kind("apps/v1", "StatefulSet", "statefulsets", _OURS)
BUDGETS = Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets", _OURS)
NETWORK_POLICIES = Kind("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies", _OURS)


def key_of(obj: Obj) -> Key:
    return obj["metadata"].get("namespace", ""), obj["metadata"]["name"]


def name_of(obj: Obj) -> str:
    return str(obj["metadata"]["name"])


def uid_of(obj: Obj) -> str:
    return str(obj["metadata"]["uid"])


def version_of(obj: Obj) -> str:
    return str(obj["metadata"]["resourceVersion"])


def labels(obj: Obj) -> dict[str, str]:
    return obj["metadata"].get("labels") or {}


def annotations(obj: Obj) -> dict[str, str]:
    return obj["metadata"].get("annotations") or {}


def deleting(obj: Obj) -> bool:
    return bool(obj["metadata"].get("deletionTimestamp"))


def controller_of(obj: Obj) -> Obj | None:
    """The owner reference that controls `obj`."""
    return next((owner for owner in obj["metadata"].get("ownerReferences") or () if owner.get("controller")), None)


def owned_by(obj: Obj, owner: Obj) -> bool:
    return (controller_of(obj) or {}).get("uid") == uid_of(owner)
