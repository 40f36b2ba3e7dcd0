"""Gathers what this replica knows of one group, publishes it as status, and posts the Events that go with it."""

from collections.abc import Iterator, Sequence

from tenure.common import clock, names
from tenure.controller.ensembles.identity import EnsembleId, store_identity
from tenure.controller.groups import lookups, objects
from tenure.controller.groups.binding import binding_of
from tenure.controller.groups.children import Fault
from tenure.controller.groups.routing import marks, services
from tenure.controller.groups.status import jobs, promotion, report
from tenure.controller.groups.status.publisher import StatusPublisher
from tenure.controller.groups.status.vacancy import Vacancy
from tenure.controller.groups.store_watcher import POLL_PERIOD, StoreWatcher
from tenure.controller.groups.workloads import Workloads
from tenure.controller.runtime import kinds
from tenure.controller.runtime.context import OperatorContext
from tenure.controller.runtime.kinds import ENDPOINTS, ENSEMBLES, SLICES, Key, Obj
from tenure.controller.runtime.reporting import Condition, condition_of, post_event
from tenure.store.base import Store

MAX_REMEMBERED = 1000
STARTUP_SECONDS = 5.0  # a new replica leaves status alone for this long, unless it has heard from the store


class StatusReporter:
    """Reports on one group UID."""

    def __init__(self, context: OperatorContext, workloads: Workloads) -> None:
        self._context = context
        self._workloads = workloads
        self._publisher = StatusPublisher(context)
        self._vacancy = Vacancy()
        self._last_warned: dict[tuple[str, str], str] = {}  # the occasion of the last Event, by reason and subject

    async def publish(
        self, group: Obj, watcher: StoreWatcher, roster_refusal: str | None, faults: Sequence[Fault]
    ) -> float | None:
        """Returns the seconds until status may change with nothing to say so, if it may."""
        heard = watcher.outage or (watcher.poll is not None and watcher.roster_known)
        if not heard and report.ensemble_served(group) and (left := watcher.born + STARTUP_SECONDS - clock.now()) > 0:
            return left
        context, pods = self._context, lookups.pods_of(self._context, group)
        members = [pod for pod in pods if pod.is_member_of(group)]
        await self._workloads.read(group, members)
        serving = self._serving(group, watcher, roster_refusal)
        leaders = {name: each.curator_leader for name, each in watcher.trackers.items() if each.curator_leader}
        alarm_in = self._vacancy.alarm_in(group, pods, leaders, serving=bool(serving.status))
        watcher.note_reported(report.polled_entries(group))
        facts = report.Facts(
            serving=serving,
            pods=pods,
            roster=watcher.roster,
            poll=watcher.poll,
            behind=watcher.behind,
            overdue=watcher.overdue,
            leaderless=alarm_in == 0,
            in_doubt=[name for name, tracker in watcher.trackers.items() if tracker.in_doubt],
            curator_leaders=leaders,
            outdated=lookups.outdated_agents(context, group, members),
            bypasses=services.bypasses(group, lookups.targets_of(context, group), members),
            faults=[*faults, *_latch_faults(group, watcher.store), *self._mark_faults(group)],
            promotion=promotion.PromotionFacts(
                state=watcher.promotion,
                record=watcher.trackers[names.DEFAULT_ELECTION].record,
                reports=watcher.reports if serving.status and not watcher.overdue else {},
                workload_objections=list(self._workloads.objections(members)),
                now_ms=clock.unix_ms(),
            ),
        )
        status = report.status(group, facts)
        held_back = await self._publisher.publish(group, status)
        await self._post_warnings(group | {"status": status}, facts)
        now_ms = clock.unix_ms()
        for job, reason, message, occasion in jobs.warnings(group, group | {"status": status}, now_ms):
            await self._warn(group, reason, message, occasion, job)
        backlog_in = jobs.next_warning_in(group | {"status": status}, now_ms)
        # A poll that is answered late and brings no news wakes nobody, so an overdue one is looked at again.
        poll_again = POLL_PERIOD if facts.overdue and serving.status else None
        refresh_in = promotion.next_refresh_in(status, now_ms)
        return min(filter(None, (held_back, alarm_in, poll_again, backlog_in, refresh_in)), default=None)

    def close(self, key: Key) -> None:
        self._publisher.withdraw_metrics(key)

    async def _post_warnings(self, group: Obj, facts: report.Facts) -> None:
        if facts.leaderless and (elected := condition_of(group, "LeaderElected")):
            tokens = [entry.get("token", 0) for entry in objects.routed_entries(group).values()]
            await self._warn(group, report.NO_LEADER, elected["message"], occasion=str(tokens))
        for subject, reason, message, occasion in promotion.warnings(group, facts.promotion):
            await self._warn(group, reason, message, occasion, subject)
        if facts.poll and (rollback := facts.poll.rollback):
            message = (
                f"The store went back from token {rollback.before} to {rollback.after} in {rollback.election}, so it"
                " was restored from an old copy and has lost what was written since. If no leader returns:"
                f" {report.ROLLBACK_CURE}"
            )
            await self._warn(group, report.ROLLED_BACK, message, occasion=str(rollback.before))

    async def _warn(self, group: Obj, reason: str, message: str, occasion: str, subject: str = "") -> None:
        """`subject` is the job or the member that it is about."""
        if self._last_warned.get((reason, subject)) != occasion:
            if len(self._last_warned) >= MAX_REMEMBERED:  # pods come and go; the API server refuses a repeated Event
                self._last_warned.clear()
            self._last_warned[reason, subject] = occasion
            await post_event(self._context.kube, group, reason, message, once=occasion, warning=True)

    def _serving(self, group: Obj, watcher: StoreWatcher, roster_refusal: str | None) -> Condition:
        """The condition Ready, as far as it depends on the ensemble."""
        ensemble = lookups.ensemble_of(self._context, group)
        if ensemble is None:
            return self._why_no_ensemble(group)
        if cause := watcher.outage or roster_refusal:
            return report.unavailable(ensemble, cause)
        if watcher.poll is None or watcher.roster is None:
            return report.unavailable(ensemble, "it is starting")
        return Condition("Ready", True, "EnsembleServes", f"Ensemble {kinds.name_of(ensemble)} serves")

    def _why_no_ensemble(self, group: Obj) -> Condition:
        wanted, shared = EnsembleId.for_group(group), (bound := binding_of(group)) and not bound.own
        named, name = self._context.cache.get(ENSEMBLES, *wanted), wanted.seen_from(kinds.key_of(group)[0])
        if named and shared:
            message = (
                f"Ensemble {name} was made again as {store_identity(named)}, and this group's pods elect on"
                f" {group['status']['store']}. Make it as it was, or remove the pods and make the group again."
            )
            return Condition("Ready", False, "StoreChanged", message)
        if named:
            message = f"Ensemble {name} belongs to something else. Delete it, or share it through ensembleRef."
            return Condition("Ready", False, "NameTaken", message)
        served = self._context.options.namespaces
        if served and wanted.namespace not in served:
            message = f"Ensemble {name} is not served: add {wanted.namespace} to the chart's watchNamespaces."
            return Condition("Ready", False, "EnsembleMissing", message)
        remedy = "Create it." if shared else "The condition Synced says why."
        return Condition("Ready", False, "EnsembleMissing", f"Ensemble {name} does not exist. {remedy}")

    def _mark_faults(self, group: Obj) -> Iterator[Fault]:
        marked = [("Pod", pod.reference) for pod in lookups.pods_of(self._context, group)]
        for kind in (SLICES, ENDPOINTS):
            marked += [(kind.kind, held) for held in self._context.cache.children(kind, group)]
        for kind_name, obj in marked:
            if not marks.is_readable(obj):
                yield Fault(
                    "NewerFormat",
                    f"{kind_name} {kinds.name_of(obj)} was routed by a newer release of Tenure, so this one leaves it"
                    " alone: upgrade the operator, or delete that object",
                )


def _latch_faults(group: Obj, store: Store | None) -> list[Fault]:
    return [
        Fault("NeedsZooKeeper", f"the election {each.name} has a curatorLatch, and its Ensemble is not ZooKeeper")
        for each in objects.spec_of(group).elections
        if each.curator_latch and store and store.latches is None
    ]
