"""Writes one group's status and its metrics."""

from contextlib import suppress

from prometheus_client import Gauge

from tenure.controller import metrics
from tenure.controller.groups.disagreement import Disagreement
from tenure.controller.groups.objects import spec_of
from tenure.controller.groups.status import promotion
from tenure.controller.groups.status.jobs import waiting_from_ms
from tenure.controller.groups.status.report import ensemble_served
from tenure.controller.runtime import kinds
from tenure.controller.runtime.context import OperatorContext
from tenure.controller.runtime.kinds import GROUPS, Key, Obj
from tenure.controller.runtime.reporting import condition_of

_PROMOTION_GAUGES = metrics.PROMOTION_BLOCKED, metrics.FOLLOWERS, metrics.FAILING_HOOKS


class StatusPublisher:
    """Publishes for one group UID. It yields for a while to a replica that has overwritten what it said."""

    def __init__(self, context: OperatorContext) -> None:
        self._context = context
        self._disagreement = Disagreement()
        self._elections: set[str] = set()

    async def publish(self, group: Obj, status: Obj) -> float | None:
        """Returns the seconds after which to offer it again, if it was held back."""
        self._set_metrics(kinds.key_of(group), spec_of(group).election_names, status)
        self._set_job_metrics(group, status)
        self._set_promotion_metrics(kinds.key_of(group), status)
        gist = _without_times(status)
        if status != group.get("status") and (wait := self._disagreement.seconds_to_yield(gist)):
            return wait
        await self._context.kube.set_status(GROUPS, group, status)
        self._disagreement.stored(gist)
        return None

    def withdraw_metrics(self, key: Key) -> None:
        self._keep_elections(key, set())
        metrics.JOBS.groups.pop(key, None)
        _remove(key, metrics.GROUP_READY, metrics.GROUP_MEMBERS, *_PROMOTION_GAUGES)

    def _set_metrics(self, key: Key, elections: list[str], status: Obj) -> None:
        elected = condition_of({"status": status}, "LeaderElected") or {}
        metrics.GROUP_READY.labels(*key).set(ensemble_served({"status": status}))
        metrics.GROUP_MEMBERS.labels(*key).set(status["memberCount"])
        declared = [each for each in status["elections"] if each["name"] in elections]
        self._keep_elections(key, {each["name"] for each in declared})
        for each in declared:
            led = "curatorLeader" in each or ("leader" in each and elected.get("status") != "Unknown")
            metrics.HAS_LEADER.labels(*key, each["name"]).set(led)
            metrics.LEADER_CHANGES.labels(*key, each["name"])

    def _set_job_metrics(self, group: Obj, status: Obj) -> None:
        metrics.JOBS.groups[kinds.key_of(group)] = [
            metrics.JobFigures(job.name, entry.get("failed", 0), entry.get("missed", 0), waiting_from_ms(job, entry))
            for job, entry in zip(spec_of(group).jobs, status["jobs"], strict=True)
        ]

    def _set_promotion_metrics(self, key: Key, status: Obj) -> None:
        if "promotion" not in status:
            _remove(key, *_PROMOTION_GAUGES)
            return
        elected = condition_of({"status": status}, "LeaderElected") or {}
        metrics.PROMOTION_BLOCKED.labels(*key).set(elected.get("reason") == promotion.BLOCKED)
        metrics.FOLLOWERS.labels(*key).set(sum(promotion.follows(each, status) for each in status["members"]))
        metrics.FAILING_HOOKS.labels(*key).set(sum("hookError" in each for each in status["members"]))

    def _keep_elections(self, key: Key, elections: set[str]) -> None:
        for election in self._elections - elections:
            for metric in (metrics.HAS_LEADER, metrics.LEADER_CHANGES):
                with suppress(KeyError):
                    metric.remove(*key, election)
        self._elections = elections


def _remove(key: Key, *gauges: Gauge) -> None:
    for gauge in gauges:
        with suppress(KeyError):
            gauge.remove(*key)


def _without_times(status: Obj) -> Obj:
    if "promotion" in status:
        status = status | {"promotion": status["promotion"] | {"positionsTime": None}}
    return status | {"conditions": [each | {"lastTransitionTime": None} for each in status["conditions"]]}
