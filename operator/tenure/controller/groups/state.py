"""What one operator replica remembers of one group between reconciles."""

import asyncio
from collections.abc import Callable

from tenure.controller.groups import lookups, objects
from tenure.controller.groups.rebalancer import Rebalancer
from tenure.controller.groups.roster import RosterWriter
from tenure.controller.groups.routing.core import Route
from tenure.controller.groups.routing.evidence import Routed
from tenure.controller.groups.routing.router import ElectionRouter
from tenure.controller.groups.status.reporter import StatusReporter
from tenure.controller.groups.store_watcher import StoreWatcher
from tenure.controller.groups.stragglers import Stragglers
from tenure.controller.groups.unready import UnreadyLeaders
from tenure.controller.runtime import kinds
from tenure.controller.runtime.context import OperatorContext
from tenure.controller.runtime.kinds import Obj
from tenure.store.base import Store


class GroupState:
    """The parts that serve one group UID. None holds anything that a restart could not learn again.

    `changed` is called with an election whose route has moved, or with None when anything else in the store has.
    """

    def __init__(self, context: OperatorContext, group: Obj, changed: Callable[[str | None], None]) -> None:
        self.uid = kinds.uid_of(group)
        self.roster_writer = RosterWriter(context, lambda: self.watcher.promotion)
        self.roster_refusal: str | None = None  # why the store will not take the roster
        self.routers: dict[str, ElectionRouter] = {}
        self.unready_leaders = UnreadyLeaders(context)
        self.rebalancer = Rebalancer(context)
        self.reporter = StatusReporter(context, self.roster_writer.workloads)
        self.stragglers = Stragglers()
        self.watcher = StoreWatcher(None, objects.keys_of(group), self._routed, changed)
        self._context = context
        self._group = group
        self._changed = changed
        self._turn = asyncio.Lock()  # of the routers, at writing pods and status

    def follow(self, group: Obj, store: Store | None) -> list[str]:
        """Watches the group's elections in `store`. Returns those that it did not watch before."""
        if self.watcher.store is not store:
            self.watcher.close()
            self.watcher = StoreWatcher(store, objects.keys_of(group), self._routed, self._changed)
        spec = objects.spec_of(group)
        latches = {each.name: each.latch for each in spec.elections}
        elections, known = objects.routed_elections(group), set(self.watcher.trackers)
        self.watcher.track({name: latches.get(name, "") for name in elections}, has_hooks=spec.hooks is not None)
        self.routers = {
            name: self.routers.get(name) or ElectionRouter(self._context, name, lambda: self._changed(None), self._turn)
            for name in elections
        }
        return [name for name in elections if name not in known]

    def close(self) -> None:
        self.watcher.close()
        self.reporter.close(kinds.key_of(self._group))

    def _routed(self, election: str) -> Routed:
        if not (group := lookups.current(self._context, self._group)):
            return Routed(Route(), "", 0)
        route = objects.route_in_status(group, election)
        address = next((pod.address for pod in lookups.pods_of(self._context, group) if pod.id == route.pod), "")
        return Routed(route, address, objects.largest_lease_ms(group))
