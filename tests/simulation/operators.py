"""An operator replica. It runs production's cache, evidence, router and roster writer, and its decisions on
closing, transfers and the ensemble's membership. The watches and the loops that call these parts are a model."""

import asyncio
from contextlib import suppress
from types import SimpleNamespace

from msgspec.structs import replace

from tenure.controller.groups import objects
from tenure.controller.groups.roster import GroupStore, RosterWriter
from tenure.controller.groups.routing import evidence, marks, testimony
from tenure.controller.groups.routing.core import NO_PULSE
from tenure.controller.groups.routing.marks import pulse_of
from tenure.controller.groups.routing.router import ElectionRouter
from tenure.controller.runtime import kinds
from tenure.controller.runtime.cache import Cache
from tenure.controller.runtime.context import OperatorOptions
from tenure.controller.runtime.kube import ApiError
from tenure.election import admin, keys
from tenure.election.records import DEFAULT_LEASE_MS, Roster, decode
from tenure.raft.admin import plan
from tenure.raft.protocol import wire
from tenure.store.base import StoreError
from tests.simulation.api_server import ENSEMBLES, GROUP, GROUPS, KINDS, SLICES, Group
from tests.simulation.client import SILENCE, Client, call
from tests.simulation.kube import API_TIMEOUT, IMAGE, NAMESPACE, WATCHED, SimulatedKube, render
from tests.simulation.members import ELECTION, GROUP_UID, KEYS
from tests.simulation.world import Machine

RETRY = 0.4
ELECTION_KEYS = keys.RECORD, keys.TENURE, keys.TRANSFER


class Operator(Machine):
    def __init__(self, api, ensemble, referee, name):
        super().__init__(api.world, name)
        self._api, self._ensemble, self._referee = api, ensemble, referee
        self.watch_lag = 0.002
        self.reports_loss_of = ""  # a cluster
        self.routes_early = True  # if not, it is blind to pulses, as release 0.1.0 is
        self.world.tune(testimony, ask=lambda *question: self.world.running.ask_agent(*question))
        self.world.tune(marks, pulse_of=lambda *of: pulse_of(*of) if self.world.running.routes_early else NO_PULSE)

    def boot(self):
        self._store = Client(self, self._ensemble)
        self._kube = SimulatedKube(self, self._api)
        self._cache, self._listed = Cache(self._kube), set()
        for kind in WATCHED:
            self._cache.watch(kind)
        self._context = SimpleNamespace(kube=self._kube, cache=self._cache, options=OperatorOptions(image=IMAGE))
        self._roster_writer = RosterWriter(self._context)
        self._said, self._roster = "", None
        self.tracker = evidence.Tracker(
            self._store,
            KEYS,
            ELECTION,
            self._routed,
            self._route_changed,
            self._roster_for_standbys,
        )
        self._changed = asyncio.Event()
        for kind in KINDS:
            self.process.spawn(self._watch(kind))
        for work in self._track, self._keep_routing, self._keep_the_group, self._keep_the_ensemble:
            self.process.spawn(work())

    def transfer(self, to_uid):
        async def request():
            with suppress(StoreError):
                await admin.request_transfer(self._store, KEYS, ELECTION, self.tracker.route.token, to_uid)

        self.do(lambda: self.process.spawn(request()))

    # What it learns

    async def _watch(self, kind):
        known, held = None, {}
        while True:
            answer = await call(self, self._api, self._api.watch, (self.name, kind, known), 1.0)
            if answer is SILENCE:
                continue
            await asyncio.sleep(self.world.span(0.001, self.watch_lag))
            await self.hear(kind)
            (known, listed), before = answer, held
            held = dict(listed)
            for name in [name for name in before if name not in held]:
                for real_kind, obj in render(kind, name, before[name]):
                    obj["metadata"]["resourceVersion"] = str(int(before[name].version) + 1)
                    self._cache.on_event(real_kind, "DELETED", obj)
            for name in [name for name in held if held[name] is not before.get(name)]:
                for real_kind, obj in render(kind, name, held[name]):
                    self._cache.on_event(real_kind, "MODIFIED", obj)
            self._listed.add(kind)
            self._changed.set()
            self.tracker.wake()

    @property
    def _group(self):
        return self._cache.get(kinds.GROUPS, NAMESPACE, GROUP)

    async def _track(self):
        while not self._group:
            await asyncio.sleep(0.01)
        await self.tracker.run()

    def _routed(self):
        route = objects.route_in_status(self._group, ELECTION)
        return evidence.Routed(route, "an address", objects.largest_lease_ms(self._group))

    def _roster_for_standbys(self):
        return self._roster if self.routes_early else None

    def _route_changed(self):
        self._changed.set()
        # A record that is closed ends the route at once, since the group is going anyway.
        if (route := self.tracker.route).pod is None and self.tracker.cause != admin.DELETED:
            self._referee.evidence_found(self, route.token)

    async def ask_agent(self, address, pod, election, token, timeout):
        member = next(member for member in self._referee.members if member.uid == pod.uid)
        answer = await call(self, member, member.evidence, token, timeout)
        return None if answer is SILENCE else answer

    # Routing

    async def _keep_routing(self):
        router, again = ElectionRouter(self._context, ELECTION, lambda: None), None
        group = None  # the tracker follows the first group's store, so each write is made in that group's name
        while True:
            await self._changed.wait()
            self._changed.clear()
            if len(self._listed) < len(KINDS):
                continue
            if not (group := self._group if kinds.uid_of(self._group) == GROUP_UID else group):
                return
            self._kube.count_afresh()
            try:
                wait = await router.route(group, self.tracker, None)
            except ApiError:
                wait = 0.0
            if again:
                again.cancel()
            again = None if wait is None else self.process.later(wait, self._changed.set)

    # The ensemble

    async def _keep_the_ensemble(self):
        while True:
            step = None
            with suppress(ApiError):
                step = await self._steer(await self._kube.ask(self._api.get, (ENSEMBLES, GROUP)))
            await asyncio.sleep(self.world.span(0.5, 1.5) if step == plan.Settled() else self.world.span(0.01, 0.3))

    async def _steer(self, resource):
        founding, wanted = resource.founding, [chr(ord("A") + index) for index in range(resource.replicas)]
        running = self._ensemble.deployed
        answers = await asyncio.gather(*(self._order(node, None) for node in running))
        statuses = [status for status in answers if status is not SILENCE]
        recover = bool(founding) and resource.recover == founding.cluster
        found = plan.next_step(wanted, statuses, founding, recover, [node.name for node in running])
        deployed = ord(max(found.keep)) - ord("A") + 1 if found.keep else max(resource.deployed, resource.replicas)
        if found.message != self._said:
            self.note(found.message)
            self._said = found.message
        match step := found.step:
            case plan.Lost():
                self.reports_loss_of = founding.cluster
            case plan.RecordFounding():
                founding = step.founding
            case wire.Recover():
                await self._order(self._ensemble.named(step.at), replace(step, drop=ELECTION_KEYS))
            case wire.Order():
                await self._order(self._ensemble.named(step.at), step)
        if (founding, deployed) != (resource.founding, resource.deployed):
            changes = {"founding": founding, "deployed": deployed}
            await self._kube.ask(self._api.patch, (self.name, ENSEMBLES, GROUP, resource.version, changes))
        return step

    async def _order(self, node, order):
        return await call(self, node, node.administer, order, API_TIMEOUT)

    # The roster, and deletion

    async def _keep_the_group(self):
        while True:
            await asyncio.sleep(self.world.span(RETRY / 8, RETRY))
            if len(self._listed) == len(KINDS) and kinds.uid_of(group := self._group) == GROUP_UID:
                with suppress(StoreError, ApiError):
                    await (self._delete_group(group) if kinds.deleting(group) else self._keep_roster(group))

    async def _keep_roster(self, group):
        entry = await self._store.get(KEYS.roster)
        self._roster = seen = decode(entry.value, Roster) if entry else None
        await self._roster_writer.keep(group, GroupStore(self._store, "Raft", DEFAULT_LEASE_MS), seen)

    async def _delete_group(self, group):
        seconds = await admin.close_elections(self._store, KEYS, objects.largest_lease_ms(group))
        self.note(f"has closed the elections and waits {seconds} s")
        await asyncio.sleep(seconds)
        self._referee.group_closed()
        await self._store.purge(KEYS.prefix)
        if self._api.group.uid == GROUP_UID:
            self.note("lets the group go, and a user makes another of the same name")
            self._api.put(GROUPS, GROUP, Group("group-2", "", 2000, 2000))
            for name in list(self._api.objects[SLICES]):
                self._api.put(SLICES, name, None)
