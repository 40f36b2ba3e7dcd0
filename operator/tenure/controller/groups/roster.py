"""The roster: what it should hold, and how to write it without undoing a newer one."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from tenure.common import names
from tenure.controller.ensembles.identity import fits
from tenure.controller.groups import hookless, keepers, lookups, objects, preferred, revisions
from tenure.controller.groups.disagreement import Disagreement
from tenure.controller.groups.members import MemberPod
from tenure.controller.groups.workloads import Workloads
from tenure.controller.runtime import kinds
from tenure.controller.runtime.context import OperatorContext
from tenure.controller.runtime.kinds import CONTROLLER_REVISIONS, GROUPS, MEMBER_PODS, REPLICA_SETS, Obj
from tenure.controller.runtime.kube import StaleView
from tenure.election.largest_lease import LargestLease, carried_mark
from tenure.election.promotion.records import PromotionState
from tenure.election.records import BadValue, Member, Roster, V, decode, encode
from tenure.resources.group import GroupSpec
from tenure.store.base import Committed, Conflict, Store, StoreUnavailable, Unknown

MAX_MEMBERS = 500
LOWERING_PERIOD = 2.0


def wanted(
    group: Obj, pods: Sequence[MemberPod], stored: Roster | None, default_lease_ms: int, outdated: Collection[str] = ()
) -> Roster:
    """`outdated` are the UIDs of the pods that need replacing."""
    spec, status = objects.spec_of(group), group.get("status", {})
    running = [pod for pod in pods if pod.is_member_of(group) and pod.address and not pod.finished]
    running.sort(key=lambda pod: (pod.created_at, pod.name))
    tokens = [entry.get("token", 0) for entry in status.get("elections", ())]
    lease_ms = spec.lease_ms(default_lease_ms)
    roster = Roster(
        members=tuple(_member(pod, spec, pod.uid in outdated) for pod in running[:MAX_MEMBERS]),
        lease_ms=lease_ms,
        largest_lease_ms=max(lease_ms, status.get("largestLeaseMs", 0), stored.largest_lease_ms if stored else 0),
        lease_mark=carried_mark(stored, lease_ms),
        token_floor=stored.token_floor if stored else max(tokens, default=0),
    )
    return spec.applied_to(roster)


def conceded(own: Roster, stored: Roster) -> Roster:
    """A roster that the writer of `stored` leaves alone, with this replica's facts about the pods.

    Operators of two releases differ on which agents are outdated, and may differ on defaults. Release 0.1.0 compares
    only the fields that it knows, so readiness and the other newer fields can be added without provoking it.
    """
    outdated = {member.uid: member.outdated for member in stored.members}
    return replace(
        own,
        members=tuple(replace(each, outdated=outdated.get(each.uid, each.outdated)) for each in own.members),
        lease_ms=stored.lease_ms,
        drain_timeout_ms=stored.drain_timeout_ms,
        health=stored.health,
        elections=stored.elections,
        jobs=stored.jobs,
    )


def _member(pod: MemberPod, spec: GroupSpec, outdated: bool) -> Member:
    probed_container, lacks_hooks = spec.probed_container, pod.lacks(spec.hooks)
    grace_period = pod.reference["metadata"].get("deletionGracePeriodSeconds")
    return Member(
        uid=pod.uid,
        name=pod.name,
        address=pod.address,
        # A mistyped priority may have been meant to keep the pod from leading.
        priority=0 if lacks_hooks else pod.priority or 0,
        terminating=pod.terminating,
        grace_period_ms=None if grace_period is None else grace_period * 1000,
        containers_running=pod.containers_running,
        ready=pod.ready,
        probe_ready=probed_container in pod.ready_containers,
        lacks_probed_container=bool(probed_container) and probed_container not in pod.containers,
        outdated=outdated,
        lacks_hooks=lacks_hooks,
    )


def _status_lags(group: Obj, roster: Roster) -> bool:
    """Whether status lists other keepers than the roster. If an older operator has dropped the list, it is left to
    the reporter, which gives way to that operator."""
    status = group.get("status", {})
    return "promotion" in status and keepers.status_with(status, roster.hooks) != status


async def _read(store: Store, key: str, kind: type[V]) -> tuple[V | None, str | None]:
    """The value and its version."""
    entry = await store.get(key)
    try:
        return (decode(entry.value, kind), entry.version) if entry else (None, None)
    except BadValue as error:
        raise StoreUnavailable(str(error)) from error


@dataclass(frozen=True, slots=True)
class GroupStore:
    """The store that a group elects on, and what its back end says of it."""

    client: Store
    identity: str  # as `status.store` records it
    default_lease_ms: int


class RosterWriter:
    """Keeps one group's roster equal to its pods and spec. Every replica runs one."""

    def __init__(self, context: OperatorContext, promotion: Callable[[], PromotionState | None] = lambda: None) -> None:
        """`promotion` gives the state of the group's promotion, as last heard of."""
        self._context = context
        self.workloads = Workloads(context.kube)
        self._promotion = promotion
        self._disagreement = Disagreement()
        self._lowering: tuple[Store, LargestLease] | None = None

    async def keep(self, group: Obj, store: GroupStore, seen: Roster | None) -> float | None:
        """`seen` is the stored roster as last heard of. Returns the seconds until it should be called again, if any."""
        group = await keepers.handle_forget(self._context, group)
        await self.workloads.read(group, lookups.members_of(self._context, group))
        own = self._wanted(group, lookups.pods_of(self._context, group), seen, store, self._promotion())
        roster, wait = self._choose(own, seen)
        if roster != seen or _status_lags(group, roster):
            wait = await self._write(group, store)
        await hookless.bar(self._context.kube, group, lookups.members_of(self._context, group))
        return wait

    async def lower_largest_lease(self, group: Obj, store: GroupStore, seen: Roster, version: str) -> float | None:
        """Takes the next step towards forgetting a longer lease than the spec's. Returns as `keep` does."""
        if seen.largest_lease_ms <= seen.lease_ms:
            return None
        if not self._lowering or self._lowering[0] is not store.client:
            self._lowering = store.client, LargestLease(store.client, objects.keys_of(group))

        async def lower_status(lease_ms: int) -> None:
            status = group.get("status", {}) | {"largestLeaseMs": lease_ms}
            # set_status sends nothing if the status is the same, so the version is checked by a read as well.
            written = await self._context.kube.set_status(GROUPS, group, status)
            live = await self._context.kube.get(GROUPS, *kinds.key_of(group))
            if not live or kinds.version_of(live) != kinds.version_of(written):
                raise StaleView("the group has changed")

        lease_ms = objects.spec_of(group).lease_ms(store.default_lease_ms)
        await self._lowering[1].lower(seen, version, lease_ms, lower_status)
        return LOWERING_PERIOD

    async def _write(self, group: Obj, store: GroupStore) -> float | None:
        """Reads the store before the cluster, so a write that commits rests on a newer view than what it replaces."""
        kube, keys = self._context.kube, objects.keys_of(group)
        stored, version = await _read(store.client, keys.roster, Roster)
        live = await kube.get(GROUPS, *kinds.key_of(group))
        if not live or kinds.uid_of(live) != kinds.uid_of(group) or kinds.deleting(live) or (stored and stored.closed):
            return None
        pods, state, state_version = await self._list_pods(live), None, None
        if objects.spec_of(live).replication:
            state, state_version = await _read(store.client, keys.promotion_state, PromotionState)
            await self.workloads.read(live, [pod for pod in pods if pod.is_member_of(live)], again=True)
        own = self._wanted(live, pods, stored, store, state)
        roster, wait = self._choose(own, stored)
        if (roster == stored and not _status_lags(live, roster)) or not fits(live, store.identity):
            return wait
        if (
            roster.hooks
            and roster.hooks.copies
            and set(keepers.listed_in_status(live, "keepers")) - set(roster.hooks.keepers)
        ):
            # A name may leave only by the newest state, and a read can be stale.
            checks = {keys.roster: version, keys.promotion_state: state_version}
            if not isinstance(await store.client.txn(checks), Committed):
                raise StaleView("the group's promotion has changed")
        # Status is written first. It outlives the store's data, so it must know any lease, store or keeper in use.
        known = {"largestLeaseMs": roster.largest_lease_ms, "store": store.identity}
        await kube.set_status(GROUPS, live, keepers.status_with(live.get("status", {}) | known, roster.hooks))
        if roster == stored:
            return wait
        outcome = await store.client.txn({keys.roster: version}, {keys.roster: encode(roster)})
        if isinstance(outcome, Conflict):
            raise StaleView("the roster has changed")
        if isinstance(outcome, Unknown):
            raise StoreUnavailable(outcome.cause or "the roster's write got no answer")
        if roster == own:
            self._disagreement.stored(own)
        return wait

    async def _list_pods(self, group: Obj) -> list[MemberPod]:
        """Asks the API server, and corrects the cache: a silent watch would leave a deleted pod in status."""
        context, (namespace, name) = self._context, kinds.key_of(group)
        listed = await context.kube.list(MEMBER_PODS, namespace, f"{names.GROUP_LABEL}={name}")
        context.cache.offer(MEMBER_PODS, listed)
        for missing in sorted({pod.name for pod in lookups.pods_of(context, group)} - set(map(kinds.name_of, listed))):
            await context.kube.get(MEMBER_PODS, namespace, missing)
        return [MemberPod.of(pod) for pod in listed]

    def _wanted(
        self, group: Obj, pods: list[MemberPod], stored: Roster | None, store: GroupStore, state: PromotionState | None
    ) -> Roster:
        cache, (namespace, name) = self._context.cache, kinds.key_of(group)
        history = [
            revision
            for kind in (REPLICA_SETS, CONTROLLER_REVISIONS)
            for revision in cache.list(kind, namespace, {names.GROUP_LABEL: name})
        ]
        old_agents = lookups.outdated_agents(self._context, group, pods)
        outdated = revisions.behind_a_rollout(pods, history) | {pod.uid for pod in pods if pod.name in old_agents}
        roster = wanted(group, pods, stored, store.default_lease_ms, outdated)
        roster = keepers.added_to(roster, group, stored, state, self.workloads.expected_names)
        return preferred.marked(cache, group, pods, roster)

    def _choose(self, own: Roster, stored: Roster | None) -> tuple[Roster, float | None]:
        """The roster to store now, and for how long, if it is a concession to another replica."""
        if own == stored:
            self._disagreement.stored(own)
        elif stored and (wait := self._disagreement.seconds_to_yield(own)):
            return conceded(own, stored), wait
        return own, None
