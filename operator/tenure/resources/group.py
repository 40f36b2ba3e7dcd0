"""The LeadershipGroup's spec. Durations stay as they were typed: read them with `durations.millis`."""

from typing import Literal, Self

from msgspec.structs import replace
from pydantic import ConfigDict, Field, model_validator

from tenure.common import names
from tenure.common.durations import millis
from tenure.election.records import Declared, Hooks, Roster
from tenure.resources.ensemble import EnsembleSpec
from tenure.resources.fields import ElectionName, Model, Resources, duration, keyed_by, rule, rules
from tenure.resources.health import HealthSpec
from tenure.resources.hooks import REPLICATION_RULES, HooksSpec, ReplicationSpec
from tenure.resources.jobs import JobSpec
from tenure.resources.placement import PlacementSpec
from tenure.resources.ports import PortSpec, ServiceSpec, gate_number_in_cel, with_distinct_gates
from tenure.resources.run_on_leader import RunOnLeaderSpec
from tenure.resources.sharing import ENSEMBLE_REF_RULES, TWO_STORES, EnsembleReference


def _declared_in_cel(item: str) -> str:
    return f"{item}.election == 'main' || has(self.elections) && self.elections.exists(e, e.name == {item}.election)"


class ElectionSpec(Model):
    name: ElectionName
    """Members carry the label `role.tenure.dev/<name>`. List `main` only to give it a `curatorLatch`."""
    curator_latch: str | None = Field(
        default=None,
        max_length=512,
        json_schema_extra=rules(
            rule(
                "self.matches('^(/[!-.0-~]+)+/?$') && !self.matches('/[.][.]?(/|$)')",
                "curatorLatch must be an absolute ZooKeeper path, such as /services/billing/leader",
            )
        ),
    )
    """On ZooKeeper, the path of a Curator LeaderLatch whose processes share this election."""

    @property
    def latch(self) -> str:
        """The path as ZooKeeper names it in a watch's events, or an empty string."""
        return (self.curator_latch or "").rstrip("/")


class AgentSpec(Model):
    resources: Resources | None = None
    """The agent's resources, in place of the defaults."""
    port: int = Field(
        default=names.API_PORT,
        ge=1024,
        le=65535,
        json_schema_extra=rules(
            rule(
                f"!(self in [{names.STATUS_PORT}, {names.FORWARD_PORT}])",
                f"port cannot be {names.STATUS_PORT} or {names.FORWARD_PORT}, which the agent uses itself",
            )
        ),
    )
    """The port of the agent's API, on 127.0.0.1."""


_GATED = "!has(self.ports) || self.gate == 'None' || "
_RULES = rules(
    rule("!has(self.ensemble) || !has(self.ensembleRef)", "set ensemble or ensembleRef, not both", "ensembleRef"),
    *ENSEMBLE_REF_RULES,
    # The rules inside `ensemble` run only if it is in both the old and the new spec. This one covers adding and
    # removing it, since a group without it uses Raft.
    rule(
        "has(self.ensemble) == has(oldSelf.ensemble) || "
        "(has(self.ensemble) ? self.ensemble.backend : oldSelf.ensemble.backend) == 'Raft'",
        f"ensemble.backend cannot change: {TWO_STORES}",
        "ensemble",
    ),
    rule(
        f"!has(self.ports) || self.ports.all(p, {_declared_in_cel('p')})",
        "each port's election must be main or be listed in spec.elections",
        "ports",
    ),
    rule(
        f"!has(self.jobs) || self.jobs.all(j, {_declared_in_cel('j')})",
        "each job's election must be main or be listed in spec.elections",
        "jobs",
    ),
    rule(
        f"!has(self.runOnLeader) || self.runOnLeader.all(r, {_declared_in_cel('r')})",
        "each election in runOnLeader must be main or be listed in spec.elections",
        "runOnLeader",
    ),
    rule(
        "!has(self.ports) || self.ports.all(a, self.ports.exists_one(b, "
        "a.port == b.port && a.protocol == b.protocol && a.election == b.election))",
        "two ports of one election have the same port number",
        "ports",
    ),
    rule(f"{_GATED}self.ports.all(p, p.protocol == 'TCP')", "protocol UDP needs gate: None", "ports"),
    rule(
        "!has(self.ports) || self.gate != 'None' || self.ports.all(p, !p.proxyProtocol)",
        "proxyProtocol needs gate: Proxy",
        "ports",
    ),
    rule(
        f"{_GATED}self.ports.all(a, [{gate_number_in_cel('a')}].all(g, "
        f"g == 0 || self.ports.exists_one(b, {gate_number_in_cel('b')} == g)))",
        "two ports have the same gate number: give one of them another gatePort",
        "ports",
    ),
    rule(
        f"{_GATED}self.ports.all(a, [{gate_number_in_cel('a')}].all(g, "
        f"!(g in [self.agent.port, {names.STATUS_PORT}, {names.FORWARD_PORT}]) && self.ports.all(b, "
        "has(b.targetPort) ? type(b.targetPort) != int || b.targetPort != g : b.port != g)))",
        "a gate would listen on a port of the app or of the agent: give it another gatePort",
        "ports",
    ),
    rule(
        "!has(self.ports) || size(self.ports) < 2 || self.ports.all(p, p.name != '')",
        "each port needs a name when there are several",
        "ports",
    ),
    rule(
        "!has(self.ports) || self.service.type != 'ClusterIP' || self.ports.all(p, !has(p.nodePort))",
        "nodePort needs service.type: NodePort or LoadBalancer",
        "ports",
    ),
    rule(
        "!has(self.ports) || self.ports.all(a, !has(a.nodePort) || self.ports.exists_one(b, "
        "has(b.nodePort) && a.nodePort == b.nodePort && a.protocol == b.protocol))",
        "two ports have the same nodePort",
        "ports",
    ),
    rule(
        "!has(self.elections) || self.elections.all(e, !has(e.curatorLatch)) || has(self.ensembleRef) || "
        "has(self.ensemble) && self.ensemble.backend == 'ZooKeeper'",
        "curatorLatch needs an ensemble with backend: ZooKeeper",
        "elections",
    ),
    rule("!self.networkPolicy || self.gate != 'None'", "networkPolicy needs gate: Proxy", "networkPolicy"),
    *REPLICATION_RULES,
)


class GroupSpec(Model):
    """One group of pods, the elections among them, and what goes to each leader."""

    model_config = ConfigDict(json_schema_extra=_RULES)

    ports: list[PortSpec] = Field(default=[], max_length=16, json_schema_extra=keyed_by("name"))
    """The ports that reach the leader, through the Service `<group>-leader`."""
    lease_duration: str | None = duration(None, "1s", "5m")
    """How long a leader that has gone silent keeps the others waiting. By default 2s on Raft and 4s on ZooKeeper."""
    gate: Literal["Proxy", "None"] = "Proxy"
    """`Proxy` passes traffic only while the member holds the lease. `None` routes straight to the app."""
    health: HealthSpec | None = None
    """A member campaigns only while this passes. By default the first port must listen, or the containers run."""
    drain_timeout: str = duration("2s", "0s", "5m")
    """In a planned handover, how long busy connections get to finish."""
    elections: list[ElectionSpec] = Field(default=[], max_length=16, json_schema_extra=keyed_by("name"))
    """More elections among the same members. `main` always exists."""
    jobs: list[JobSpec] = Field(default=[], max_length=32, json_schema_extra=keyed_by("name"))
    """Requests to the leader's own app, or commands in its containers, on a schedule."""
    hooks: HooksSpec | None = None
    """What tells an app that keeps data to lead or to follow, in the election `main`. Pods that were made before hooks
    were added cannot lead."""
    replication: ReplicationSpec | None = None
    """How the app replicates. With it, no acknowledged write is lost at a change of leader."""
    paused: bool | None = None
    """Stops automatic changes of leader, for maintenance. A transfer and a terminating pod still hand over."""
    placement: PlacementSpec | None = None
    """Where leaders should sit, and whether they are moved there."""
    # No default in the schema, which would change the spec of every group that is already stored.
    run_on_leader: list[RunOnLeaderSpec] | None = Field(
        default=None, max_length=8, json_schema_extra=keyed_by("container")
    )
    """Containers whose command runs only while their member leads. It applies to new pods."""
    ensemble: EnsembleSpec | None = None
    """The group's own Ensemble, named like it; `{}` is three Raft nodes. A group with neither this nor `ensembleRef`
    uses the chart's shared ensemble if that is enabled when the group is made, and otherwise gets its own."""
    ensemble_ref: EnsembleReference | None = None
    """An Ensemble to share, in place of the group's own. It cannot be changed, added or removed."""
    service: ServiceSpec = ServiceSpec()
    """Settings for the leader Services."""
    agent: AgentSpec = AgentSpec()
    """Settings for the injected container. They apply to new pods."""
    network_policy: bool = False
    """Make a NetworkPolicy that admits traffic to the members only at their gates and the agent's status port, and from
    each other. Allow any other port in a policy of your own."""

    @model_validator(mode="after")
    def _number_gates(self) -> Self:
        self.ports[:] = with_distinct_gates(self.ports, self.agent.port)
        return self

    def lease_ms(self, backend_default_ms: int) -> int:
        return millis(self.lease_duration) if self.lease_duration else backend_default_ms

    @property
    def probed_container(self) -> str:
        """The container whose readiness probe is the health check, or an empty string."""
        return (self.health and self.health.readiness_probe) or ""

    def applied_to(self, roster: Roster) -> Roster:
        """The roster with every setting that follows from the spec alone. The lease and the members stay."""
        latches = {election.name: election.latch for election in self.elections}
        ungated = self.ports if self.gate == "None" else []
        return replace(
            roster,
            paused=bool(self.paused),
            rebalances=bool(self.placement and self.placement.rebalance_after),
            drain_timeout_ms=millis(self.drain_timeout),
            health=self.health.record() if self.health else None,
            probed_container=self.probed_container,
            ungated_ports={port.label: port.target for port in ungated if port.protocol == "TCP"},
            elections=tuple(Declared(name=name, curator_latch=latches.get(name, "")) for name in self.election_names),
            jobs=tuple(job.record() for job in self.jobs),
            hooks=self.hooks.record(self.replication) if self.hooks else Hooks(),
        )

    @property
    def election_names(self) -> list[str]:
        """Every declared election, with `main` first."""
        return list(dict.fromkeys([names.DEFAULT_ELECTION, *(election.name for election in self.elections)]))
