"""The values under a group's keys: JSON, each with a format number.

Readers skip fields that they do not know, so adding one with a default needs no new format.
"""

from enum import StrEnum
from typing import TypeVar

import msgspec

from tenure.common.names import DEFAULT_ELECTION, DEFAULT_PRIORITY

FORMAT = 1
DEFAULT_LEASE_MS = 2000
# Values of `Presence.protocol`, which says what rules an agent follows beyond those of 0.1.0.
CHECKS_LONGER_LEASES = 2  # it lengthens a lease only on condition of the roster's version
# Agents of 0.1.0 cannot be told to leave a job alone, and delete the checkpoint of one that the roster does not list.
# So a job that they must not fire is listed under this election, which nobody leads.
NO_ELECTION = "tenure.dev/nobody"


class BadValue(ValueError):
    """A stored value is damaged, or was written by a newer release."""


class Part(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    pass


class Value(Part, frozen=True, kw_only=True):
    format: int = FORMAT


V = TypeVar("V", bound=Value)


def encode(value: Value) -> bytes:
    return msgspec.json.encode(value)


def decode(data: bytes, kind: type[V]) -> V:
    try:
        value = msgspec.json.decode(data, type=kind)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise BadValue(f"the stored {kind.__name__.lower()} cannot be read: {error}") from error
    if value.format != FORMAT:
        raise BadValue(f"the stored {kind.__name__.lower()} has format {value.format}; this release reads {FORMAT}")
    return value


class State(StrEnum):
    HELD = "held"
    RELEASED = "released"
    CLOSED = "closed"


class Holder(Part, frozen=True, kw_only=True):
    """The agent process that has or had a tenure, and where other gates reach it."""

    uid: str
    name: str
    nonce: str  # of one agent process
    address: str = ""
    forward_port: int = 0


class Record(Value, frozen=True, kw_only=True):
    """An election's `@record`, and its `@tenure`."""

    state: State
    token: int
    lease_ms: int
    holder: Holder | None = None  # stays after a release or a close, to say whose tenure ended
    successor: str = ""  # the UID that alone may take a released record, for a short while
    renewals: int | None = None  # rises with each renewal, which orders early routing; agents of 0.1.0 do not count
    reserved: bool = False  # released during a pause, and not to hand over: it stays with the holder's name
    # The rest is for people. No decision rests on it.
    cause: str = ""  # why the last tenure ended: this one if it is released, else the one before
    at_ms: int = 0  # when the record took this state, in Unix time
    gap_ms: int = 0  # before this tenure: the time since the release, or since the last renewal


class Transfer(Value, frozen=True, kw_only=True):
    token: int  # of the tenure to end, so that the request cannot replay
    to: str = ""  # a member's UID


class Presence(Value, frozen=True, kw_only=True):
    """What an agent says about itself. It stays in the store if the agent dies, so it does not show that one runs."""

    uid: str
    version: str  # the agent's release
    protocol: int = 1
    ineligible: str = msgspec.field(default="", name="barred")  # why the member cannot lead; empty if it can
    kept_out: dict[str, str] = {}  # why it cannot queue in a Curator latch, by election
    closed_ports: dict[str, str] = {}  # a sentence for each of the group's ports on which the app does not listen
    paused: bool | None = None  # as its roster says; None from an agent of 0.1.0, which cannot pause
    # These two are given only while the roster says `rebalances`.
    able_since_ms: int = 0  # when `ineligible` last became empty; it shows a failure that came between two polls
    joined: tuple[int, ...] = ()  # the run-time elections that it takes part in, by `candidacy.election_digest`
    roll_call: bool = False  # set by the operator; a live agent answers by publishing its presence again


class Member(Part, frozen=True, kw_only=True):
    """One pod of the group, as the operator sees it."""

    uid: str
    name: str
    address: str = ""
    priority: int = DEFAULT_PRIORITY
    preferred: bool = False  # its Node has the labels of `spec.placement.preferNodes`
    terminating: bool = False
    grace_period_ms: int | None = None  # that its deletion was given
    containers_running: bool = True  # the app's, as the kubelet last reported
    ready: bool = True  # all the app's containers pass their readiness probes; an older operator does not say
    probe_ready: bool = False  # the kubelet reports the roster's `probed_container` as ready
    lacks_probed_container: bool = False  # it then has the default health check
    outdated: bool = False  # a rollout has yet to replace it
    lacks_hooks: bool = False  # its pod was made without the group's hooks. Its priority is then 0, for older agents.


class HttpCheck(Part, frozen=True, kw_only=True):
    """A GET that needs more than a path. Agents of 0.1.0 do not know it, and only check the port."""

    path: str = "/"
    tls: bool = False
    headers: tuple[tuple[str, str], ...] = ()


class Health(Part, frozen=True, kw_only=True):
    port: int | str  # a number, or the name of a container port
    path: str | None = None  # a plain GET; with none of the three kinds of request, a TCP connect
    http: HttpCheck | None = None
    grpc_service: str | None = None  # asked by the gRPC health protocol; empty is the whole server
    host: str = ""  # a loopback address, in place of the pod's
    initial_delay_ms: int = 0
    success_threshold: int = 1
    period_ms: int = 1000
    timeout_ms: int = 1000
    failure_threshold: int = 3


class Declared(Part, frozen=True, kw_only=True):
    """An election that every member takes part in."""

    name: str
    curator_latch: str = ""


class JobHeader(Part, frozen=True, kw_only=True):
    """A header of a job's request. A Secret is only named: the agent reads the value from its own pod's volume."""

    name: str
    value: str = ""
    secret: str = ""
    key: str = ""


class Job(Part, frozen=True, kw_only=True):
    """A scheduled request to the leader's app, or a command in one of its containers."""

    name: str
    schedule: str
    path: str
    port: int | str
    time_zone: str = "UTC"
    election: str = DEFAULT_ELECTION
    timeout_ms: int = 60_000
    starting_deadline_ms: int | None = None
    suspend: bool = False
    latest_only: bool = False  # one run stands for all the times that are due
    retries: int = 0
    headers: tuple[JobHeader, ...] = ()
    command: tuple[str, ...] = ()  # in place of the request, whose `path` and `port` agents of 0.1.0 still require
    container: str = ""  # in which it runs; empty if the pod has only one
    hidden_election: str = ""  # the real one, while `election` is NO_ELECTION

    @property
    def led_by(self) -> str:
        """The election whose leader runs the job."""
        return self.hidden_election or self.election


class Hook(Part, frozen=True, kw_only=True):
    """A command to run in the hooks' container, or else a POST to the member's app."""

    command: tuple[str, ...] = ()
    path: str = "/"
    port: int | str = 0  # a number, or the name of a container port
    headers: tuple[JobHeader, ...] = ()
    timeout_ms: int = 30_000


class Hooks(Part, frozen=True, kw_only=True, omit_defaults=True):
    """`spec.hooks` and `spec.replication`. It is false if the group has no hook."""

    container: str = ""
    position: Hook | None = None
    promote: Hook | None = None
    follow: Hook | None = None
    demote: Hook | None = None
    copies: int = 0  # 0 is not set
    # Every name that may hold acknowledged writes, from status. Agents start from these if the store has lost its own.
    keepers: tuple[str, ...] = ()
    forgotten: tuple[str, ...] = ()  # names whose pods, a person says, are gone for good

    def __bool__(self) -> bool:
        return any((self.position, self.promote, self.follow, self.demote))

    @property
    def promotion_ms(self) -> int:
        """How long a new holder's own hooks may take before it serves."""
        return sum(hook.timeout_ms for hook in (self.position, self.promote) if hook)


class Roster(Value, frozen=True, kw_only=True):
    """The group's members and settings, which the operator copies into the store for the agents."""

    members: tuple[Member, ...] = ()
    lease_ms: int = DEFAULT_LEASE_MS
    largest_lease_ms: int = DEFAULT_LEASE_MS  # that may still be running
    lease_mark: str = ""  # stays the same for as long as `lease_ms` does; see `largest_lease.py`
    token_floor: int = 0  # a record that is made anew starts from here at least
    closed: bool = False  # the group is being deleted; never undone
    paused: bool = False  # the leader does not change by itself
    rebalances: bool = False  # the operator moves elections to better members
    drain_timeout_ms: int = 2000
    health: Health | None = None
    probed_container: str = ""  # whose readiness probe is the health check, in place of `health`
    ungated_ports: dict[str, int | str] = {}  # with `gate: None`, the app's TCP ports by the group's names for them
    elections: tuple[Declared, ...] = (Declared(name=DEFAULT_ELECTION),)
    jobs: tuple[Job, ...] = ()
    hooks: Hooks | None = None  # None from an operator that knows no hooks; agents then keep those that they have

    def member(self, uid: str) -> Member | None:
        return next((member for member in self.members if member.uid == uid), None)


class Trigger(Value, frozen=True, kw_only=True):
    """A request to run a job now. The job's leader moves it into the checkpoint, and counts its tries there."""

    id: str
    at_ms: int
    # As the checkpoint's fields of these names, which are for the next scheduled time.
    starts: int = 0
    retries: int = 0
    retry_at_ms: int = 0
    last_result: str = ""


class JobRun(Part, frozen=True, kw_only=True, omit_defaults=True):
    """One run of a job, under way or ended. Times are Unix ms."""

    scheduled_ms: int  # or when it was triggered
    trigger: str = ""  # the request's ID, if it was started by hand
    member: str = ""
    token: int = 0
    started_ms: int = 0
    finished_ms: int = 0
    succeeded: bool = False
    result: str = ""


class Checkpoint(Value, frozen=True, kw_only=True):
    """How far a job has come. Times are Unix ms."""

    done_through_ms: int  # no scheduled time up to this one fires again
    schedule: str = ""  # with its zone. Another schedule starts afresh, and owes nothing for the past.
    last_scheduled_ms: int = 0
    last_finished_ms: int = 0
    last_succeeded: bool = False
    last_result: str = ""  # such as "HTTP 200" or "timed out after 60s"
    last_member: str = ""
    missed: int = 0  # scheduled times that passed their starting deadline
    last_missed_ms: int = 0
    starts: int = 0  # how often the next scheduled time has been started, by any leader
    unanswered: int = 0  # starts in a row, of any scheduled time, that the app did not answer
    started_by: str = ""  # the member that made the last of those
    retries: int = 0  # how often the app has asked for the next scheduled time to be tried again
    retry_at_ms: int = 0
    running: JobRun | None = None  # stays if its tenure ends, so compare its token
    triggered: Trigger | None = None  # until its run has a result
    results: tuple[JobRun, ...] = ()  # the last few, newest first
    # These two are kept apart, since a frequent job pushes a run out of `results` within seconds.
    last_failure: JobRun | None = None
    last_triggered: JobRun | None = None
    failed: int = 0  # runs that failed for good
