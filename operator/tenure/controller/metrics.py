"""The operator's own Prometheus metrics."""

from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from tenure.common import clock


class JobFigures(NamedTuple):
    name: str
    failed: int
    missed: int
    waiting_from_ms: int | None  # the first scheduled time that has not been started


class JobCollector:
    """Jobs' metrics. The counts are those in the store, and a backlog's age is worked out at each scrape."""

    def __init__(self) -> None:
        self.groups: dict[tuple[str, str], list[JobFigures]] = {}

    def collect(self) -> Iterator[Metric]:
        labels, now_ms = ["namespace", "group", "job_name"], clock.unix_ms()  # Prometheus sets `job` itself
        failed = CounterMetricFamily("tenure_job_failures", "Runs that failed, after any retries.", labels=labels)
        missed = CounterMetricFamily("tenure_job_missed", "Times that passed their startingDeadline.", labels=labels)
        behind = GaugeMetricFamily(
            "tenure_job_behind_seconds", "How long the oldest due time has waited.", labels=labels
        )
        for key, jobs in list(self.groups.items()):
            for job in jobs:
                failed.add_metric([*key, job.name], job.failed)
                missed.add_metric([*key, job.name], job.missed)
                behind.add_metric([*key, job.name], max(now_ms - (job.waiting_from_ms or now_ms), 0) / 1000)
        yield from (failed, missed, behind)


REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
REGISTRY.register(JOBS := JobCollector())

API_REQUESTS = Counter(
    "tenure_operator_api_requests_total",
    "Requests to the API server, watches apart. Code 0: no answer came.",
    ["method", "code"],
    registry=REGISTRY,
)
RECONCILES = Counter(
    "tenure_operator_reconciles_total",
    "Reconciles of one object, by result: ok, stale or error.",
    ["queue", "result"],
    registry=REGISTRY,
)
MISSED_EVENTS = Counter(
    "tenure_operator_missed_events_total",
    "Changes that a list showed before any watch did.",
    registry=REGISTRY,
)
ROUTE_SECONDS = Histogram(
    "tenure_operator_route_seconds",
    "From seeing a new tenure in the store until its slices, status and label were all written.",
    buckets=(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10),
    registry=REGISTRY,
)
GROUP_READY = Gauge(
    "tenure_group_ready", "Whether the group's ensemble serves.", ["namespace", "group"], registry=REGISTRY
)
GROUP_MEMBERS = Gauge("tenure_group_members", "Registered members.", ["namespace", "group"], registry=REGISTRY)
PROMOTION_BLOCKED = Gauge(
    "tenure_group_promotion_blocked",
    "Whether nobody may lead, because no member is known to hold every acknowledged write.",
    ["namespace", "group"],
    registry=REGISTRY,
)
FOLLOWERS = Gauge(
    "tenure_group_followers", "Members whose app follows the leader.", ["namespace", "group"], registry=REGISTRY
)
FAILING_HOOKS = Gauge(
    "tenure_group_failing_hooks", "Members whose last hook has failed.", ["namespace", "group"], registry=REGISTRY
)
HAS_LEADER = Gauge(
    "tenure_election_has_leader",
    "Whether a declared election has a leader whose renewals the operator sees.",
    ["namespace", "group", "election"],
    registry=REGISTRY,
)
LEADER_CHANGES = Counter(
    "tenure_election_leader_changes_total",
    "New tenures that this replica has seen.",
    ["namespace", "group", "election"],
    registry=REGISTRY,
)
