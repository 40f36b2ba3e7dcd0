"""What runs when a LeadershipGroup, or anything that belongs to one, changes.

The work is split over several queues, so that a failover never waits for slower work:

  group     `_reconcile`: the finalizer, the watch on the store, the owned objects, status
  route     `_route`: one election's slices, labels and entry in status
  roster    `_keep_roster`: the pods and settings that the agents are told of
  transfer  `_transfer`: a transfer that a user asked for, or one away from a leader that is not ready
  rebalance `_rebalance`: a transfer to a member that has been better for long enough, and the roll call after a pause
  trigger   `_trigger`: a run of a job that a user asked for
"""

import asyncio
from contextlib import suppress
from functools import partial

from pydantic import ValidationError

from tenure.common import names
from tenure.controller.ensembles import Ensembles
from tenure.controller.ensembles.backends.registry import backend_of
from tenure.controller.ensembles.identity import EnsembleId, store_identity
from tenure.controller.groups import deletion, leftovers, lookups, objects, revisions, transfer, triggers
from tenure.controller.groups.binding import binding_of, store_in_status
from tenure.controller.groups.children import Children, Fault
from tenure.controller.groups.roster import GroupStore
from tenure.controller.groups.routing import services
from tenure.controller.groups.state import GroupState
from tenure.controller.groups.status import report
from tenure.controller.runtime import kinds
from tenure.controller.runtime.context import OperatorContext
from tenure.controller.runtime.kinds import ENSEMBLES, GROUPS, Key, Obj
from tenure.controller.runtime.reporting import Condition
from tenure.controller.runtime.slots import Priority
from tenure.store.base import Refused, Store


class GroupReconciler:
    """Every LeadershipGroup that the operator watches. `controller/handlers.py` calls the `on_` methods."""

    def __init__(self, context: OperatorContext, ensembles: Ensembles) -> None:
        self._context = context
        self._ensembles = ensembles
        self._states: dict[Key, GroupState] = {}
        self._deletions: dict[Key, tuple[str, deletion.Deletion]] = {}  # with the group's UID
        urgent = partial(context.queue, priority=Priority.MEMBERSHIP, longest_retry=1.0)
        self._groups = context.queue("group", self._reconcile, longest_retry=5.0)
        self._routes = urgent("route", self._route)
        self._rosters = urgent("roster", self._keep_roster)
        self._transfers = urgent("transfer", self._transfer)
        self._rebalances = context.queue("rebalance", self._rebalance, longest_retry=5.0)
        self._triggers = context.queue("trigger", self._trigger, longest_retry=1.0)
        self._leavers = context.queue("leaver", partial(leftovers.unlabel_former_member, context))
        self._strays = urgent("stray", partial(leftovers.delete_stray_slice, context))
        context.tasks.append(self._close_at_exit)
        ensembles.subscribe(self._on_ensemble)

    # The work of the queues. Each returns the seconds until it is due again, if it is.

    async def _reconcile(self, namespace: str, name: str) -> float | None:
        group = self._context.cache.get(GROUPS, namespace, name)
        self._forget_if_gone((namespace, name), group)
        if group is None:
            return None
        if kinds.deleting(group):
            return await self._delete(group)
        # The binder reports on a group that has no ensemble yet, and its record wakes this queue.
        if not await self._check_spec(group) or not binding_of(group):
            return None
        group = await self._add_finalizer(group)
        state = self._follow_store(group)
        children = Children(self._context, self._ensembles, group)
        delays = [await children.keep(), await self._report(group, state, children.faults)]
        return min((delay for delay in delays if delay is not None), default=None)

    async def _route(self, namespace: str, name: str, election: str) -> float | None:
        if not (found := self._find(namespace, name)) or election not in found[1].routers:
            return None
        group, state = found
        return await state.routers[election].route(group, state.watcher.trackers[election], state.watcher.store)

    async def _keep_roster(self, namespace: str, name: str) -> float | None:
        if not (found := self._find(namespace, name)) or kinds.deleting(found[0]):
            return None
        group, state = found
        ensemble, client = lookups.ensemble_of(self._context, group), state.watcher.store
        # If the store's client has been replaced, the next watcher wakes this queue again.
        if not ensemble or not client or client is not self._store(group) or not state.watcher.roster_known:
            return None
        if not (identity := store_identity(ensemble)) or not (bound := binding_of(group)):
            return None
        store = GroupStore(client, store_in_status(group, bound, identity), backend_of(ensemble).default_lease_ms)
        try:
            delay = await state.roster_writer.keep(group, store, state.watcher.roster)
        except Refused as error:
            state.roster_refusal = str(error)
            self._groups.add(namespace, name)
            raise
        state.roster_refusal = None
        if delay is None and (seen := state.watcher.roster) and (version := state.watcher.roster_version):
            return await state.roster_writer.lower_largest_lease(group, store, seen, version)
        return delay

    async def _transfer(self, namespace: str, name: str) -> float | None:
        if not (group := self._context.cache.get(GROUPS, namespace, name)) or kinds.deleting(group):
            return None
        await transfer.handle(self._context, self._store(group), group)
        if not (found := self._find(namespace, name)):
            return None
        group, state = found
        store, roster, poll = state.watcher.store, state.watcher.roster, state.watcher.poll
        if not store or not roster or not poll:
            return None
        return await state.unready_leaders.replace(group, store, roster, poll.presences)

    async def _rebalance(self, namespace: str, name: str) -> float | None:
        if not (found := self._find(namespace, name)) or kinds.deleting(found[0]):
            return None
        group, state = found
        delays = [await state.stragglers.call(state.watcher), await state.rebalancer.rebalance(group, state.watcher)]
        return min((delay for delay in delays if delay is not None), default=None)

    async def _trigger(self, namespace: str, name: str) -> None:
        if (found := self._find(namespace, name)) and not kinds.deleting(found[0]):
            group, watcher = found[0], found[1].watcher
            if watcher.store and watcher.roster:
                await triggers.handle(self._context, watcher.store, watcher.roster, group)

    # The steps of `_reconcile`

    def _forget_if_gone(self, key: Key, group: Obj | None) -> None:
        uid = kinds.uid_of(group) if group else None
        if key in self._states and self._states[key].uid != uid:
            self._states.pop(key).close()
        if key in self._deletions and self._deletions[key][0] != uid:
            del self._deletions[key]

    async def _delete(self, group: Obj) -> float | None:
        if objects.FINALIZER not in group["metadata"].get("finalizers", ()):
            return None
        with suppress(ValidationError):
            self._follow_store(group)
        store = partial(self._store, group)
        begun = kinds.uid_of(group), deletion.Deletion(self._context, store, self._ensembles.purge_later)
        return await self._deletions.setdefault(kinds.key_of(group), begun)[1].advance(group)

    async def _check_spec(self, group: Obj) -> bool:
        """Whether the spec can be read. If not, status says why."""
        try:
            objects.spec_of(group)
        except ValidationError as error:
            first = error.errors()[0]
            fault = Condition("Ready", False, "BadSpec", f"spec.{'.'.join(map(str, first['loc']))}: {first['msg']}")
            await self._context.kube.set_status(GROUPS, group, report.with_condition(group, fault))
            return False
        return True

    async def _add_finalizer(self, group: Obj) -> Obj:
        finalizers = group["metadata"].get("finalizers", [])
        if objects.FINALIZER in finalizers:
            return group
        changes = {"metadata": {"finalizers": [*finalizers, objects.FINALIZER]}}
        return await self._context.kube.patch(GROUPS, group, changes)

    def _follow_store(self, group: Obj) -> GroupState:
        key, store = kinds.key_of(group), self._store(group)
        if key not in self._states:
            self._states[key] = GroupState(self._context, group, partial(self._on_store, *key))
        for election in self._states[key].follow(group, store):
            self._routes.add(*key, election)
        return self._states[key]

    async def _report(self, group: Obj, state: GroupState, faults: list[Fault]) -> float | None:
        # Routing may have written status since the reconcile began. A changed spec gets a reconcile of its own.
        current = lookups.current(self._context, group)
        if not current or current["metadata"]["generation"] != group["metadata"]["generation"]:
            return None
        refusals = [Fault("Refused", router.refusal) for router in state.routers.values() if router.refusal]
        return await state.reporter.publish(current, state.watcher, state.roster_refusal, [*faults, *refusals])

    # What wakes the queues

    def on_group(self, old: Obj | None, new: Obj | None) -> None:
        self._wake(*kinds.key_of(new or old or {}))

    def on_pod(self, old: Obj | None, new: Obj | None) -> None:
        for pod in filter(None, (old, new)):
            self._wake(kinds.key_of(pod)[0], kinds.labels(pod)[names.GROUP_LABEL])
        if old and not new and not kinds.deleting(old):
            self._leavers.add(*kinds.key_of(old))

    def on_node(self, old: Obj | None, new: Obj | None) -> None:
        if new and (not old or kinds.labels(old) != kinds.labels(new)):
            for group in self._context.cache.list(GROUPS):
                if group.get("spec", {}).get("placement", {}).get("preferNodes"):
                    self._rosters.add(*kinds.key_of(group))

    def on_revision(self, old: Obj | None, new: Obj | None) -> None:
        """A ReplicaSet or a ControllerRevision of a workload whose pods are members."""
        if not old or not new or revisions.number_of(old) != revisions.number_of(new):
            revision = new or old or {}
            self._rosters.add(kinds.key_of(revision)[0], kinds.labels(revision)[names.GROUP_LABEL])

    def on_service(self, old: Obj | None, new: Obj | None) -> None:
        self.on_child(old, new)
        for service in filter(None, (old, new)):
            namespace, selector = kinds.key_of(service)[0], services.selector_of(service)
            if not any(map(names.is_role_label, selector)):
                continue
            if name := selector.get(names.GROUP_LABEL):
                self._wake(namespace, name)
            else:
                for group in self._context.cache.list(GROUPS, namespace):
                    self._wake(*kinds.key_of(group))

    def on_slice(self, old: Obj | None, new: Obj | None) -> None:
        """An EndpointSlice or an Endpoints."""
        if new and leftovers.is_stray(new):
            self._strays.add(*kinds.key_of(new))
        if name := kinds.labels(held := new or old or {}).get(names.GROUP_LABEL):
            self._wake(kinds.key_of(held)[0], name)
        self.on_child(old, new)

    def on_network_policy(self, old: Obj | None, new: Obj | None) -> None:
        self.on_child(old, new)
        policy = new or old or {}
        if (owner := kinds.controller_of(policy)) and owner["kind"] == ENSEMBLES.kind:
            self._on_ensemble(kinds.key_of(policy)[0], owner["name"])

    def on_child(self, old: Obj | None, new: Obj | None) -> None:
        for child in filter(None, (old, new)):
            if (owner := kinds.controller_of(child)) and owner["kind"] == GROUPS.kind:
                self._wake(kinds.key_of(child)[0], owner["name"])

    def _on_ensemble(self, namespace: str, name: str) -> None:
        for group in self._context.cache.groups_on((namespace, name)):
            self._wake(*kinds.key_of(group))

    def _on_store(self, namespace: str, name: str, election: str | None) -> None:
        if election:
            self._routes.add(namespace, name, election, priority=Priority.FAILOVER)
        self._wake_group(namespace, name)

    def _wake(self, namespace: str, name: str) -> None:
        if state := self._states.get((namespace, name)):
            for election in state.routers:
                self._routes.add(namespace, name, election)
        self._wake_group(namespace, name)

    def _wake_group(self, namespace: str, name: str) -> None:
        for queue in (self._transfers, self._rosters, self._groups, self._rebalances):
            queue.add(namespace, name)
        group = self._context.cache.get(GROUPS, namespace, name)
        if group and any(each.startswith(names.TRIGGER_PREFIX) for each in kinds.annotations(group)):
            self._triggers.add(namespace, name)

    def deletion_warnings(self, namespace: str, name: str) -> list[str]:
        """What kubectl should print when this group is deleted."""
        group = self._context.cache.get(GROUPS, namespace, name)
        warning = group and deletion.warning_for(group, lookups.pods_of(self._context, group))
        return [f"LeadershipGroup {name}: {warning}"] if warning else []

    def _find(self, namespace: str, name: str) -> tuple[Obj, GroupState] | None:
        group, state = self._context.cache.get(GROUPS, namespace, name), self._states.get((namespace, name))
        return (group, state) if group and state and state.uid == kinds.uid_of(group) else None

    def _store(self, group: Obj) -> Store | None:
        with suppress(ValidationError):
            if ensemble := lookups.ensemble_of(self._context, group):
                return self._ensembles.store(*EnsembleId.of(ensemble))
        return None

    async def _close_at_exit(self) -> None:
        try:
            await asyncio.Event().wait()
        finally:
            while self._states:
                self._states.popitem()[1].close()
