"""A group's hooks, by which an app that keeps data is told to lead or to follow, and how it replicates."""

from collections.abc import Sequence
from typing import Annotated

from msgspec.structs import replace
from pydantic import ConfigDict, Field

from tenure.common.durations import millis
from tenure.election.records import Hook, Hooks
from tenure.resources.fields import DNS_LABEL, Model, duration, rule, rules
from tenure.resources.jobs import HttpPost

MAX_COPIES = 9
DEFAULT_TIMEOUTS = {"position": "5s", "promote": "30s", "follow": "10m", "demote": "30s"}

# These compare fields of the group's spec, so they stand on it.
REPLICATION_RULES = [
    rule(
        "!has(self.replication) || self.gate != 'None'",
        "replication.copies needs gate: Proxy, since only the gate keeps a former leader from acknowledging writes",
        "replication",
    ),
    rule(
        "!has(self.replication) || has(self.hooks) && has(self.hooks.position) && has(self.hooks.promote)",
        "replication.copies needs hooks.position and hooks.promote, which read and write the epoch in the data",
        "replication",
    ),
]


class HookCommand(Model):
    command: list[Annotated[str, Field(max_length=4096, pattern=r"^[^\x00]*$")]] = Field(
        min_length=1,
        max_length=32,
        json_schema_extra=rules(rule("size(self) == 0 || self[0] != ''", "command must start with a program")),
    )
    """The program and its arguments. No shell reads them."""


class HookSpec(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            rule("has(self.exec) != has(self.httpPost)", "a hook needs exactly one of exec and httpPost")
        )
    )

    exec: HookCommand | None = None
    """A command in the app's container. It succeeds by exiting with 0."""
    http_post: HttpPost | None = None
    """A request to the member's own app. It succeeds with a status from 200 to 299."""
    timeout: str | None = duration(None, "100ms", "24h")
    """How long the hook may take. It has then failed, and a command is killed. By default 5s for `position`, 10m for
    `follow`, and 30s for the others."""

    def record(self, name: str) -> Hook:
        timeout_ms = millis(self.timeout or DEFAULT_TIMEOUTS[name])
        if post := self.http_post:
            headers = tuple(header.record() for header in post.http_headers)
            return Hook(path=post.path, port=post.port, headers=headers, timeout_ms=timeout_ms)
        return Hook(command=tuple(self.exec.command if self.exec else ()), timeout_ms=timeout_ms)


class HooksSpec(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            rule(
                "has(self.position) || has(self.promote) || has(self.follow) || has(self.demote)",
                "hooks needs at least one of position, promote, follow and demote",
            )
        )
    )

    container: str | None = Field(default=None, max_length=63, pattern=DNS_LABEL)
    """The container in which commands run. It is needed if the pod has several."""
    position: HookSpec | None = None
    """Prints `EPOCH OFFSET`, or `empty`. With it, the member that holds the newest data leads."""
    promote: HookSpec | None = None
    """Makes the app take writes. It runs before the gate opens."""
    follow: HookSpec | None = None
    """Makes the app replicate from the leader. It runs on the other members, once the leader serves."""
    demote: HookSpec | None = None
    """Makes the app stop taking writes. It runs after the gate has shut, and when an agent starts."""

    @property
    def by_name(self) -> dict[str, HookSpec]:
        """The hooks that are set."""
        hooks = {"position": self.position, "promote": self.promote, "follow": self.follow, "demote": self.demote}
        return {name: hook for name, hook in hooks.items() if hook}

    @property
    def needs_runner(self) -> bool:
        return any(hook.exec for hook in self.by_name.values())

    def record(self, replication: "ReplicationSpec | None") -> Hooks:
        """The hooks as agents read them from the roster."""
        hooks = {name: hook.record(name) for name, hook in self.by_name.items()}
        return replace(Hooks(container=self.container or "", copies=replication.copies if replication else 0), **hooks)

    def container_in(self, containers: Sequence[str]) -> str:
        """In which of a pod's containers commands run. Raises ValueError."""
        if self.container is None and len(containers) == 1:
            return containers[0]
        choice = " or ".join(containers)
        if self.container is None:
            raise ValueError(f"the pod has several containers, so spec.hooks.container must name one: {choice}")
        if self.container not in containers:
            raise ValueError(
                f"spec.hooks.container is {self.container}, and the pod has no such container: use {choice}"
            )
        return self.container


class ReplicationSpec(Model):
    copies: int = Field(ge=1, le=MAX_COPIES)
    """How many members hold each write that the app acknowledges, the leader included. No member leads until enough
    of them have answered to show that it has every such write. It needs a StatefulSet with
    `podManagementPolicy: Parallel`."""
