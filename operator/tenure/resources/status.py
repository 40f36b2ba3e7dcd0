"""The LeadershipGroup's status."""

from typing import Annotated

from pydantic import Field

from tenure.resources.fields import Model, StatusCondition, keyed_by
from tenure.resources.sharing import EnsembleBinding

Int64 = Annotated[int, Field(json_schema_extra={"format": "int64"})]


class GroupCondition(StatusCondition):
    type: str
    """`Ready`, `LeaderElected`, `Synced`, `PodsCurrent`, `JobsValid`, `GateBypassed`, `PortsOpen`, `Paused` or
    `Replicating`."""


class TenureStatus(Model):
    token: Int64
    """Its fencing token."""
    leader: str
    """The pod that held it."""
    started_at: str | None = None
    """When it began, by that pod's clock."""
    gap_ms: Int64 | None = None
    """The time before it began, since the last release or the last renewal."""
    end_cause: str | None = None
    """Why it ended. Absent while it lasts."""


class ElectionStatus(Model):
    name: str
    """The election's name, or its path."""
    leader: str | None = None
    """The pod that leads."""
    leader_uid: str | None = None
    """That pod's UID."""
    token: Int64 | None = None
    """The leader's fencing token. With no leader, the last one."""
    runtime: bool | None = None
    """True if an application registered it. It then has no label and no Service."""
    curator_leader: str | None = None
    """The Curator process that is first in the election's latch, while one is."""
    tenures: list[TenureStatus] | None = None
    """The last few tenures, newest first."""


class MemberStatus(Model):
    name: str
    """The pod."""
    eligible: bool
    """Whether it can lead."""
    reason: str | None = None
    """Why it cannot."""
    ready: bool | None = None
    """Whether all its app's containers are ready. Ready members are preferred, but the others can lead too."""
    priority: Int64 | None = None
    """From the pod's annotation `tenure.dev/priority`."""
    preferred: bool | None = None
    """True if its Node has the labels of `spec.placement.preferNodes`."""
    agent_version: str | None = None
    """The release of its agent."""
    uid: str | None = None
    """With hooks, the pod's UID."""
    phase: str | None = None
    """With hooks: `Waiting`, `Joining`, `Following`, `Promoting`, `Serving`, `Demoting`, `Stopped`, or `Unknown` if
    its agent has said nothing since the leader changed."""
    followed_token: Int64 | None = None
    """The token of the leader that it replicates from, once it has that leader's data."""
    position: str | None = None
    """What its hook `position` printed. While the group has a leader, it is refreshed about once a minute."""
    hook_error: str | None = None
    """The hook that last failed, the cause and its last lines of output. It stays until that hook succeeds."""


class PromotionStatus(Model):
    keepers: list[str] | None = None
    """With `replication`, the pods that may hold acknowledged writes. The list outlives the store's data."""
    forgotten: list[str] | None = None
    """Those of them that were named in the annotation `tenure.dev/forget`, and have yet to leave the list."""
    positions_time: str | None = None
    """When the members' positions were last refreshed."""
    transfers_called_off: Int64 | None = None
    """How many transfers were called off."""
    called_off_because: str | None = None
    """Why the last of those was."""


class RunStatus(Model):
    scheduled_time: str
    """Its scheduled time, or when it was triggered."""
    trigger: str | None = None
    """The request's ID, if it was started by hand."""
    member: str | None = None
    """The pod that runs or ran it."""
    started_time: str | None = None
    """When its last try began."""
    finished_time: str | None = None
    """When it ended."""
    succeeded: bool | None = None
    """Whether it succeeded, once it has ended."""
    result: str | None = None
    """Its result, or that of its last try."""


class JobStatus(Model):
    name: str
    """The job."""
    last_scheduled_time: str | None = None
    """The scheduled time of the last run."""
    last_finished_time: str | None = None
    """When that run ended."""
    last_succeeded: bool | None = None
    """Whether it succeeded."""
    last_result: str | None = None
    """Its result, such as `HTTP 200`."""
    last_member: str | None = None
    """The pod that ran it."""
    missed: Int64 | None = None
    """How many runs passed their `startingDeadline` and were skipped."""
    last_missed_time: str | None = None
    """The scheduled time of the last of those."""
    failed: Int64 | None = None
    """How many runs have failed."""
    next_scheduled_time: str | None = None
    """The first scheduled time that has no result yet. It is in the past while the job runs or is behind."""
    running: RunStatus | None = None
    """The run under way. It has a `result` if it has timed out and the app still works on it."""
    triggered: RunStatus | None = None
    """A run that was asked for by hand, until it has ended."""
    last_triggered: RunStatus | None = None
    """The last such run that has ended."""
    last_failure: RunStatus | None = None
    """The last run that failed. A later success does not replace it."""
    results: list[RunStatus] | None = None
    """The last ten runs, newest first."""


class GroupStatus(Model):
    observed_generation: int | None = None
    """The generation that this status describes."""
    leader: str | None = None
    """The pod that leads the election `main`."""
    token: Int64 | None = None
    """Its fencing token. With no leader, the last one."""
    member_count: int | None = None
    """The number of registered members."""
    largest_lease_ms: int | None = None
    """The longest lease that may still be running. A store that lost its data elects nobody for this long."""
    ensemble: EnsembleBinding | None = None
    """The Ensemble that it elects on. It is chosen before the first pod is admitted, and never changes."""
    store: str | None = None
    """The kind of store that holds its leases. The group uses no other, even if its Ensemble is made again."""
    elections: list[ElectionStatus] | None = None
    """Each election, those registered at run time too."""
    members: list[MemberStatus] | None = None
    """Each pod with the group's label, and whether it can lead."""
    promotion: PromotionStatus | None = None
    """With hooks, what concerns all members' data."""
    jobs: list[JobStatus] | None = None
    """Each job's progress and last runs."""
    conditions: list[GroupCondition] | None = Field(None, json_schema_extra=keyed_by("type"))
    """`Ready`: the ensemble serves, and a group that has pods is not stuck without a leader. `LeaderElected`: every
    declared election has a leader."""
