"""The Ensemble resource: the store in which groups hold their elections."""

from typing import Literal

from pydantic import ConfigDict, Field

from tenure.resources.fields import (
    DNS_NAME,
    Model,
    Quantity,
    Reference,
    Resources,
    StatusCondition,
    Verbatim,
    keyed_by,
    rule,
    rules,
)
from tenure.resources.sharing import TWO_STORES as TWO_STORES
from tenure.resources.sharing import AllowedNamespaces

RECOVER_ANNOTATION = "tenure.dev/recover"
DELETE_IN_USE_ANNOTATION = "tenure.dev/delete-in-use"
MAX_LISTED_GROUPS = 100


class StorageSpec(Model):
    size: Quantity = "1Gi"
    """The size of each node's volume. A larger one expands the volumes, if their class allows it."""
    storage_class_name: str | None = Field(default=None, max_length=253, pattern=DNS_NAME)
    """The StorageClass; by default the cluster's. A change applies to claims that are not bound yet."""


class ExternalSpec(Model):
    connect: str = Field(
        min_length=1,
        max_length=2048,
        json_schema_extra=rules(
            rule(
                "self.find('/.*[^/[:space:]]') == oldSelf.find('/.*[^/[:space:]]')",
                f"the chroot in connect cannot change: {TWO_STORES}",
            )
        ),
    )
    """The connect string, such as `zk-0:2181,zk-1:2181/chroot`. The hosts can change; the chroot cannot."""
    secret_ref: Reference | None = None
    """A Secret with a digest credential, TLS files or both."""


class EnsembleSpec(Model):
    """The store's back end, and the pods and volumes that run it."""

    model_config = ConfigDict(
        json_schema_extra=rules(
            rule("!has(self.external) || self.backend == 'ZooKeeper'", "external needs backend: ZooKeeper", "external"),
            rule("self.backend == oldSelf.backend", f"backend cannot change: {TWO_STORES}", "backend"),
            rule(
                "has(self.external) == has(oldSelf.external)",
                f"external cannot be added or removed: {TWO_STORES}",
                "external",
            ),
            rule(
                "self.backend != 'ZooKeeper' || has(self.external) || self.replicas == oldSelf.replicas",
                "replicas cannot change on ZooKeeper: restarting servers with a new list can make two quorums",
                "replicas",
            ),
            rule(
                "!has(self.external) || !has(self.allowedNamespaces)",
                "an external ZooKeeper cannot be shared with other namespaces: each would get its one credential",
                "allowedNamespaces",
            ),
        )
    )

    backend: Literal["Raft", "ZooKeeper"] = "Raft"
    """The kind of store. It cannot change."""
    replicas: int = Field(
        default=3, json_schema_extra=rules(rule("self in [1, 3, 5, 7]", "replicas must be 1, 3, 5 or 7"))
    )
    """The number of nodes: 1, 3, 5 or 7. On Raft it can change at any time; on ZooKeeper it cannot."""
    image: str | None = Field(default=None, max_length=512, pattern=r"^[!-~]+$")
    """The nodes' image; by default the operator's own for Raft, and the chart's `zookeeper.image` for ZooKeeper."""
    storage: StorageSpec = StorageSpec()
    """Each node's volume. The volumes are deleted with the Ensemble."""
    resources: Resources | None = None
    """Each node's resources, in place of the defaults."""
    node_selector: dict[str, str] | None = Field(default=None, max_length=32)
    """As in a pod's spec."""
    tolerations: list[Verbatim] | None = Field(default=None, max_length=32)
    """As in a pod's spec."""
    affinity: Verbatim | None = None
    """As in a pod's spec. It replaces the default, which prefers a different machine for each node."""
    topology_spread_constraints: list[Verbatim] | None = Field(default=None, max_length=8)
    """As in a pod's spec. They replace the default, which prefers to spread the nodes over zones."""
    priority_class_name: str | None = Field(default=None, max_length=253, pattern=DNS_NAME)
    """As in a pod's spec."""
    pod_labels: dict[str, str] | None = Field(default=None, max_length=64)
    """Added to the nodes' pods, such as `sidecar.istio.io/inject: "false"`. Tenure's own labels cannot be replaced."""
    pod_annotations: dict[str, str] | None = Field(default=None, max_length=64)
    """Added to the nodes' pods, such as `linkerd.io/inject: disabled`."""
    external: ExternalSpec | None = None
    """A ZooKeeper that you run yourself. Tenure then deploys nothing. It cannot be added or removed later."""
    allowed_namespaces: AllowedNamespaces | None = None
    """The other namespaces whose new groups may use it. Groups that use it already stay, whatever this says."""


class EnsembleCondition(StatusCondition):
    type: str
    """`Ready`: the ensemble serves. `Settled`: every node is up and matches the spec."""


class EnsembleNodeStatus(Model):
    name: str
    """The node's pod."""
    state: str
    """Such as `Leader`, `Follower`, `Learner` or `Unreachable`."""


class Founder(Model):
    id: str
    """The identity that was made with the node's data directory."""
    address: str
    """Where the other nodes reach it."""
    voter: bool = True
    """Whether it votes."""


class BootstrapStatus(Model):
    cluster: str
    """The cluster's identity. A recovery makes a new one."""
    members: list[Founder] = Field(default=[])
    """On Raft, the first nodes."""
    replaces: list[str] = Field(default=[])
    """On Raft, the clusters that a recovery has ended."""


class EnsembleStatus(Model):
    observed_generation: int | None = None
    """The generation that this status describes."""
    leader: str | None = None
    """The pod that leads the ensemble itself."""
    serving: str | None = None
    """Nodes that serve, out of those wanted, such as `3/3`."""
    nodes: list[EnsembleNodeStatus] | None = None
    """Each node's state."""
    group_count: int | None = None
    """How many groups use it. Its deletion waits until they have gone."""
    groups: list[str] | None = None
    """The first 100 of them, as `NAMESPACE/NAME`."""
    bootstrap: BootstrapStatus | None = None
    """How the ensemble was founded. Written once, so that it is never founded twice."""
    conditions: list[EnsembleCondition] | None = Field(default=None, json_schema_extra=keyed_by("type"))
    """`Ready` and `Settled`."""
