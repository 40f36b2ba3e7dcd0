"""What an agent is told at its start. Everything that can change while it runs is in the roster."""

import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec

from tenure.common import names
from tenure.common.runner_protocol import RUNNER_VOLUME
from tenure.election.keys import Keys, check_path
from tenure.election.records import Health

if TYPE_CHECKING:
    from tenure.election.leader_command import LeaderCommand

PortNumber = Annotated[int, msgspec.Meta(ge=1, le=65535)]
DEFAULT_MAX_CONNECTIONS = 16_384


class GatePort(msgspec.Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    """One of the group's ports. Members know it by its name, so its numbers may differ between them."""

    name: Annotated[str, msgspec.Meta(min_length=1, max_length=63)]
    port: PortNumber  # the gate's
    target_port: PortNumber  # the app's
    election: str = names.DEFAULT_ELECTION
    proxy_protocol: bool = False
    app_protocol: str = ""  # as in a Service
    idle_after_ms: Annotated[int, msgspec.Meta(ge=1)] = 50  # the silence after which plain TCP counts as idle


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Raises ValueError if the values cannot work. A status or forwarding port of 0 is any free one."""

    group: str
    member: str
    store: str
    namespace: str = "default"
    group_uid: str = "local"
    member_uid: str = ""  # empty: the member's name
    address: str = "127.0.0.1"
    credentials: Path | None = None
    api_port: int = names.API_PORT
    status_port: int = names.STATUS_PORT
    forward_port: int = names.FORWARD_PORT
    gates: tuple[GatePort, ...] = ()
    named_ports: Mapping[str, int] = field(default_factory=dict)
    probes: Mapping[str, Health] = field(default_factory=dict)  # readiness probes that the agent can run, by container
    app_port: int | None = None  # checked if the group sets no health check; None: the first gate's target
    max_connections: int = DEFAULT_MAX_CONNECTIONS
    memory_limit: int | None = None  # the container's, in bytes
    grace_period: float = 0.0  # seconds from the start of the pod's termination until its app is stopped
    job_secrets: Path = Path(names.JOB_SECRETS)
    runners: tuple[str, ...] = ()  # the containers that have the runner in front of their command
    runner_sockets: Path = Path(RUNNER_VOLUME)  # the directory in which the agent listens for them
    leader_commands: "tuple[LeaderCommand, ...]" = ()  # those of them whose command runs only on the leader
    has_hooks: bool = False  # the pod was made while its group had hooks
    hooks_container: str = ""  # the one of them that holds the app which the hooks are for

    def __post_init__(self) -> None:
        ip_address(self.address)
        Keys.of(self.namespace, self.group, self.group_uid).member(self.member)
        for container in filter(None, [self.hooks_container, *(each.container for each in self.leader_commands)]):
            if container not in self.runners:
                raise ValueError(f"the container {container!r} is not among those that have a runner")
        users = {gate.target_port: f"the app behind the gate {gate.name!r}" for gate in self.gates}
        listeners = [("the API", self.api_port), ("the status port", self.status_port)]
        listeners += [("the forwarding port", self.forward_port)]
        for gate in self.gates:
            check_path(gate.election)
            if sum(other.name == gate.name for other in self.gates) > 1:
                raise ValueError(f"two gates are named {gate.name!r}")
            listeners.append((f"the gate {gate.name!r}", gate.port))
        for user, port in listeners:
            if port and users.setdefault(port, user) != user:
                raise ValueError(f"{user} and {users[port]} both use port {port}")

    @property
    def uid(self) -> str:
        return self.member_uid or self.member

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.address else socket.AF_INET

    @property
    def proxied_ports(self) -> set[int]:
        """The app's ports on which it expects a PROXY header."""
        return {gate.target_port for gate in self.gates if gate.proxy_protocol}

    @property
    def keys(self) -> Keys:
        return Keys.of(self.namespace, self.group, self.group_uid)


def parse_gates(text: str) -> tuple[GatePort, ...]:
    """From JSON such as `[{"name": "http", "port": 18080, "targetPort": 8080}]`. Raises ValueError."""
    return msgspec.json.decode(text, type=tuple[GatePort, ...])


def parse_probes(text: str) -> dict[str, Health]:
    """From JSON such as `{"app": {"port": 8080, "path": "/ready"}}`. Raises ValueError."""
    return msgspec.json.decode(text, type=dict[str, Health])


def parse_named_ports(text: str) -> dict[str, int]:
    """From JSON such as `{"http": 8080}`. Raises ValueError."""
    return msgspec.json.decode(text, type=dict[str, PortNumber])


def parse_leader_commands(text: str) -> "tuple[LeaderCommand, ...]":
    """From JSON such as `[{"container": "worker", "graceMs": 5000}]`. Raises ValueError."""
    if not text:
        return ()
    from tenure.election.leader_command import LeaderCommand

    return msgspec.json.decode(text, type=tuple[LeaderCommand, ...])
