"""An operator replica. Routing decisions, closing and transfers are production's; the calls around them are a model."""

import asyncio
from contextlib import suppress

from msgspec.structs import replace

from tenure.controller.groups import routing
from tenure.controller.groups.routing import PodId, Route, SliceView, View
from tenure.election import admin
from tenure.election.records import Member, Record, Roster, State, decode, encode
from tenure.election.values import follow
from tenure.store.base import Committed, StoreError, Unavailable
from tests.simulation.api_server import GROUP, GROUPS, KINDS, PODS, SLICES, Group
from tests.simulation.client import SILENCE, Client, call
from tests.simulation.members import ELECTION, GROUP_UID, KEYS
from tests.simulation.world import Machine

API_TIMEOUT = 0.6
RETRY = 0.4
MAX_STEPS = 100


class Operator(Machine):
    def __init__(self, api, ensemble, referee, name):
        super().__init__(api.world, name)
        self._api, self._ensemble, self._referee = api, ensemble, referee
        self.watch_lag = 0.002

    def boot(self):
        self._store = Client(self, self._ensemble)
        self._cache = {}
        self._route = Route()
        self._changed = asyncio.Event()
        for kind in KINDS:
            self.process.spawn(self._watch(kind))
        for work in self._follow_record, self._ask_for_evidence, self._keep_routing, self._keep_the_group:
            self.process.spawn(work())

    def transfer(self, to_uid):
        async def request():
            with suppress(StoreError):
                await admin.request_transfer(self._store, KEYS, ELECTION, self._route.token, to_uid)

        self.do(lambda: self.process.spawn(request()))

    # What it learns

    async def _watch(self, kind):
        known = None
        while True:
            answer = await call(self, self._api, self._api.watch, (self.name, kind, known), 1.0)
            if answer is not SILENCE:
                await self._be_late(kind)
                known, self._cache[kind] = answer[0], dict(answer[1])
                self._changed.set()

    async def _be_late(self, watch):
        await asyncio.sleep(self.world.span(0.001, self.watch_lag))
        await self.hear(watch)

    async def _follow_record(self):
        async for state in follow(self._store, KEYS.record(ELECTION), Record):
            await self._be_late(ELECTION)
            if state:
                record = state[0]
                holder = record.holder if record.state is State.HELD else None
                self._learn(Route(record.token, holder and PodId(holder.name, holder.uid)))

    async def _ask_for_evidence(self):
        while True:
            await asyncio.sleep(self.world.span(0.1, 1.5))
            if (route := self._route).pod:
                member = next(member for member in self._referee.members if member.uid == route.pod.uid)
                if await call(self, member, member.evidence, route.token, API_TIMEOUT) is True:
                    self._learn(Route(route.token))

    def _learn(self, route):
        if route.mark > self._route.mark:
            self._route = route
            self._changed.set()

    async def _ask(self, serve, request):
        if (answer := await call(self, self._api, serve, request, API_TIMEOUT)) is SILENCE:
            raise Unavailable("the API server does not answer")
        return answer

    async def _fetch(self, kind, name):
        return self._remember(kind, name, await self._ask(self._api.get, (kind, name)))

    async def _patch(self, kind, name, version, **changes):
        self._remember(kind, name, await self._ask(self._api.patch, (self.name, kind, name, version, changes)))

    def _remember(self, kind, name, value):
        if value is None:
            self._cache[kind].pop(name, None)
        else:
            self._cache[kind][name] = value
        return value

    # Routing

    async def _keep_routing(self):
        while True:
            await self._changed.wait()
            self._changed.clear()
            try:
                if len(self._cache) == len(KINDS):
                    await self._route_once()
            except Unavailable:
                self._changed.set()

    async def _route_once(self):
        gone, fresh = frozenset(), False
        for _ in range(MAX_STEPS):
            group = self._cache[GROUPS][GROUP]
            slices = [SliceView(name, s.version, s.mark, s.intact) for name, s in self._cache[SLICES].items()]
            view = View(group.uid, group.version, group.status, self._cache[PODS], slices, gone, group.deleting, fresh)
            match routing.next_step(GROUP_UID, self._route, view):
                case None:
                    return
                case routing.LookUp(pod):
                    if await self._fetch(PODS, pod) is None:
                        gone |= {pod}
                case routing.Refresh():
                    fresh = bool(await self._fetch(GROUPS, GROUP))
                case routing.WriteSlices(slices, route):
                    changes = {"mark": route.mark, "pod": route.pod, "intact": True}
                    await asyncio.gather(*(self._patch(SLICES, s.name, s.version, **changes) for s in slices))
                case routing.WritePod(pod, role, mark):
                    await self._patch(PODS, pod.id, pod.version, role=role, mark=mark)
                case routing.WriteStatus(version, route):
                    await self._patch(GROUPS, GROUP, version, status=route)
        self.world.check(False, "progress", f"{self.name} is still routing after {MAX_STEPS} steps")

    # The roster, and deletion

    async def _keep_the_group(self):
        while True:
            await asyncio.sleep(self.world.span(RETRY / 8, RETRY))
            if len(self._cache) == len(KINDS) and (group := self._cache[GROUPS][GROUP]).uid == GROUP_UID:
                with suppress(StoreError):
                    await (self._delete_group() if group.deleting else self._write_roster(group))

    async def _write_roster(self, group):
        entry = await self._store.get(KEYS.roster)
        if entry is None:
            # It may be missing because the group is gone, which a cache may not know.
            group = await self._fetch(GROUPS, GROUP)
            if group.deleting or group.uid != GROUP_UID:
                return
        old = decode(entry.value, Roster) if entry else Roster(largest_lease_ms=0, token_floor=group.status.token)
        pods = [pod for pod in self._cache[PODS].values() if not pod.finished]
        roster = replace(
            old,
            members=tuple(Member(uid=pod.id.uid, name=pod.id.name) for pod in pods),
            lease_ms=group.lease_ms,
            largest_lease_ms=max(old.largest_lease_ms, group.largest_lease_ms),
        )
        if not old.closed and (entry is None or roster != old):
            outcome = await self._store.txn({KEYS.roster: entry and entry.version}, {KEYS.roster: encode(roster)})
            if isinstance(outcome, Committed):
                self.note(f"writes the roster {[m.uid for m in roster.members]} with a lease of {roster.lease_ms} ms")

    async def _delete_group(self):
        seconds = await admin.close_elections(self._store, KEYS)
        self.note(f"has closed the elections and waits {seconds} s")
        await asyncio.sleep(seconds)
        self._referee.group_closed()
        await self._store.purge(KEYS.prefix)
        if self._api.group.uid == GROUP_UID:
            self.note("lets the group go, and a user makes another of the same name")
            self._api.put(GROUPS, GROUP, Group("group-2", "", 2000, 2000))
            for name in list(self._api.objects[SLICES]):
                self._api.put(SLICES, name, None)
