"""A group's scheduled jobs."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from tenure.common import durations, names
from tenure.election.records import NO_ELECTION, Job, JobHeader
from tenure.resources.fields import (
    DNS_LABEL,
    DNS_NAME,
    ElectionName,
    JobPortOrName,
    Model,
    duration,
    keyed_by,
    rule,
    rules,
)

_CRON_FIELD = "[-0-9A-Za-z*?/,#]+"
_WORDS = "(?i)@(yearly|annually|monthly|weekly|daily|midnight|hourly)"
_EVERY = f"(?i:@every)[[:blank:]]{durations.PATTERN.strip('^$')}"
_SCHEDULE = f"^ *(({_WORDS})|{_EVERY}|{_CRON_FIELD}([[:blank:]]+{_CRON_FIELD}){{4,5}})[[:space:]]*$"
_WITH_ZONE = "(?i)^ *(CRON_)?TZ="
# Six fields with `?` for the day of the month, as Quartz writes them, and a weekday that is given by its number.
_QUARTZ_WEEKDAY = "^ *([!-~]+[[:blank:]]+){3}[?][[:blank:]]+[!-~]+[[:blank:]]+([!-~]*[-,])?[0-9]"
_AMBIGUOUS = (
    "a schedule with ? and a weekday's number is ambiguous, since Sunday is 1 in Quartz and 0 in cron:"
    " name the day, as in MON, MON-FRI, FRI#3 or FRIL"
)

# Jobs that 0.1.0 stored with such a schedule must stay valid, so it is refused only where it is new. Kubernetes 1.29
# has no `optionalOldSelf`, and skips a rule with `oldSelf` when an object is created. So one rule covers edits, and
# another covers objects without a status, which a new object never has. Both stand at the resource's root.
_NO_JOBS = "!has(self.spec.jobs) || "
NEW_SCHEDULE_RULES = [
    rule(
        f"has(self.status) || {_NO_JOBS}self.spec.jobs.all(j, !j.schedule.matches('{_QUARTZ_WEEKDAY}'))",
        _AMBIGUOUS,
        "spec.jobs",
    ),
    rule(
        f"!has(self.status) || {_NO_JOBS}self.spec.jobs.all(j, !j.schedule.matches('{_QUARTZ_WEEKDAY}') || "
        "has(oldSelf.spec.jobs) && oldSelf.spec.jobs.exists(o, o.name == j.name && o.schedule == j.schedule))",
        _AMBIGUOUS,
        "spec.jobs",
    ),
]


_OWN_HEADERS = "Connection", "Content-Length", "Idempotency-Key", "Tenure-Token", "Transfer-Encoding"


class SecretKey(Model):
    name: str = Field(max_length=253, pattern=DNS_NAME)
    """The Secret's name, in the same namespace."""
    key: str = Field(max_length=253, pattern=r"^[.]?[-_a-zA-Z0-9][-._a-zA-Z0-9]*$")
    """The key in it."""


class HeaderSource(Model):
    secret_key_ref: SecretKey
    """A key of a Secret. Pods that were made before it was named here must be replaced."""


class JobHeaderSpec(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            rule("has(self.value) != has(self.valueFrom)", "a header needs exactly one of value and valueFrom")
        )
    )

    name: str = Field(
        max_length=64,
        pattern=r"^[-!#$%&'*+.^_`|~0-9A-Za-z]+$",
        json_schema_extra=rules(
            rule(
                f"!self.matches('(?i)^({'|'.join(_OWN_HEADERS)})$')",
                f"the agent sets these headers itself: {', '.join(_OWN_HEADERS)}",
            )
        ),
    )
    """The header's name."""
    value: str | None = Field(default=None, max_length=512, pattern=r"^[^\x00-\x08\x0a-\x1f\x7f]*$")
    """Its value."""
    value_from: HeaderSource | None = None
    """In place of `value`. What it holds appears in no status, store or log."""

    def record(self) -> JobHeader:
        if source := self.value_from:
            return JobHeader(name=self.name, secret=source.secret_key_ref.name, key=source.secret_key_ref.key)
        return JobHeader(name=self.name, value=self.value or "")


class HttpPost(Model):
    path: str = Field(
        default="/",
        max_length=512,
        json_schema_extra=rules(
            rule("self.matches('^/[!-~]*$')", "path must start with / and hold no spaces; percent-encode the rest")
        ),
    )
    """The path, with a query if you like."""
    port: JobPortOrName
    """The app's port, by number or by name."""
    http_headers: list[JobHeaderSpec] = Field(default=[], max_length=8, json_schema_extra=keyed_by("name"))
    """Sent with the request. `Host` replaces the pod's address."""


class JobCommand(Model):
    container: str | None = Field(default=None, max_length=63, pattern=DNS_LABEL)
    """The container in which it runs, which needs a `command` of its own. It is needed if the pod has several."""
    command: list[Annotated[str, Field(max_length=4096, pattern=r"^[^\x00]*$")]] = Field(
        min_length=1, max_length=32, json_schema_extra=rules(rule("self[0] != ''", "command must start with a program"))
    )
    """The program and its arguments. No shell reads them, but `$(NAME)` and `$$` work as in a container's command."""


class JobSpec(Model):
    """A request that the leader's agent sends to its app on a schedule, or a command that it runs beside the app."""

    model_config = ConfigDict(
        json_schema_extra=rules(
            rule("has(self.exec) != has(self.httpPost)", "a job needs exactly one of httpPost and exec")
        )
    )

    name: str = Field(max_length=63, pattern=DNS_LABEL)
    """Names the job in status and in its `Idempotency-Key`."""
    schedule: str = Field(
        max_length=256,
        json_schema_extra=rules(
            rule(
                f"!self.matches('{_WITH_ZONE}')",
                "schedule cannot start with CRON_TZ= or TZ=: put the zone in the job's timeZone",
            ),
            rule(
                f"self.matches('{_WITH_ZONE}') || self.matches('{_SCHEDULE}')",
                "schedule must be five cron fields, six with seconds first, a word such as @hourly, or like @every 5m",
            ),
        ),
    )
    """A cron line, with an optional first field for seconds; a word such as `@hourly`; or `@every` and a duration."""
    time_zone: str = Field(default="UTC", max_length=64)
    """The IANA zone in which the schedule is read."""
    election: ElectionName = names.DEFAULT_ELECTION
    """Whose leader runs the job."""
    http_post: HttpPost | None = None
    """The request that the leader's agent sends to its own app."""
    exec: JobCommand | None = None
    """In place of `httpPost`: a command, which succeeds by exiting with 0. The first such job needs new pods."""
    timeout: str = duration("1m", "100ms", "24h")
    """How long one run may take."""
    starting_deadline: str | None = duration(None, "1s", "8760h")
    """A run that could not start within this time is skipped and counted. By default none is skipped."""
    # These have no default in the schema, which would change the spec of every group that is already stored.
    suspend: bool | None = None
    """While true, no scheduled run starts. The times that pass meanwhile are owed, as after an outage."""
    catch_up: Literal["All", "Latest"] | None = None
    """When several times are due: `All` runs each in order, and `Latest` only the last. By default `All`."""
    retries: int | None = Field(default=None, ge=0, le=100)
    """How often to try again after HTTP 408, 429, 502, 503 or 504, or after a command has failed. By default never."""

    @property
    def needs_new_agent(self) -> bool:
        """Whether an agent of 0.1.0 must leave it alone. It knows no suspension, headers or commands."""
        return bool(self.suspend or not self.http_post or self.http_post.http_headers)

    def record(self) -> Job:
        """The job as agents read it from the roster."""
        request = self.http_post
        return Job(
            name=self.name,
            schedule=self.schedule,
            path=request.path if request else "",
            port=request.port if request else 0,
            time_zone=self.time_zone,
            election=NO_ELECTION if self.needs_new_agent else self.election,
            hidden_election=self.election if self.needs_new_agent else "",
            timeout_ms=durations.millis(self.timeout),
            starting_deadline_ms=durations.millis(self.starting_deadline) if self.starting_deadline else None,
            suspend=bool(self.suspend),
            latest_only=self.catch_up == "Latest",
            retries=self.retries or 0,
            headers=tuple(header.record() for header in request.http_headers) if request else (),
            command=tuple(self.exec.command) if self.exec else (),
            container=(self.exec and self.exec.container) or "",
        )
