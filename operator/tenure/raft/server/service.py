"""Answers clients: reads, writes and watches. Only the leader does any of them.

A request is checked against its credential as it arrives, waits for its tenant's turn (`scheduler`), and if it is a
write is then checked against the room that is left (`space`).
"""

import logging
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from tenure.common import clock
from tenure.common.logs import LogOnce
from tenure.raft.core import machine, room
from tenure.raft.core.machine import Result, Txn
from tenure.raft.core.membership import Declined
from tenure.raft.protocol import wire
from tenure.raft.protocol.link import RaftConnection
from tenure.raft.protocol.wire import Code, Failed
from tenure.raft.server import access, tenants
from tenure.raft.server.node import Node
from tenure.raft.server.refusals import Refusal, RefusalCause
from tenure.raft.server.scheduler import Scheduler
from tenure.raft.server.space import Growth, SpaceGuard
from tenure.raft.server.tenants import KEYS_PER_COST, READ_BYTES_PER_COST, WATCHERS_PER_COST, Lane, Tenant, Tenants
from tenure.raft.server.watches import ClientSession, KeyWatch, WatchTable

log = logging.getLogger(__name__)

PAGE_BYTES = 512 * 1024  # exceeded by at most one entry

_KeyRequest = wire.Get | wire.List | wire.Propose | wire.Watch


@dataclass(slots=True, eq=False)
class _Call:
    """A request from its arrival to its answer, as the scheduler's `Work`."""

    service: "ClientService"
    session: ClientSession
    tenant: Tenant
    request: _KeyRequest
    lane: Lane
    cost: int = 1
    data: bytes = b""  # of a write
    growth: Growth = field(default_factory=dict)
    watch: KeyWatch | None = None

    def start(self, now: float) -> float:
        return self.service._start(self, now)

    def refuse(self, refusal: Refusal | None) -> None:
        self.service._drop(self, refusal)


class ClientService:
    """Checks each request against the limits and the client's rights, and answers it when the node can."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.sessions: dict[RaftConnection, ClientSession] = {}
        self._tenants = Tenants()
        self._scheduler = Scheduler(node.guarded)
        self._space = SpaceGuard(node)
        self.watches = WatchTable(self._scheduler)
        self._proposals: dict[int, _Call] = {}
        self._deferred: list[_Call] = []  # writes that came during a transfer
        self._notice = wire.Notice("", 0, False, ())
        self.counts: Counter[str] = Counter()
        self.refusals: Counter[RefusalCause] = Counter()
        self._log_once = LogOnce(log)

    # Connections and their requests.

    def connection_fault(self, identity: str | None) -> str | None:
        """Why a client with this identity may not connect now, if so."""
        tenant = self._tenants.of(identity, clock.now())
        if refusal := tenant.connection_refusal(self._node.machine, len(self.sessions)):
            self._record(tenant, refusal)
        return refusal.reason if refusal else None

    def open(self, link: RaftConnection) -> None:
        session = self.sessions[link] = ClientSession(link, self._tenants.of(link.identity, clock.now()))
        session.tenant.connections += 1
        link.on_drain = partial(self.watches.catch_up, session)
        link.send(self._notice)

    def close(self, link: RaftConnection) -> None:
        if session := self.sessions.pop(link, None):
            session.tenant.connections -= 1
            session.tenant.last_seen = clock.now()
            self.watches.remove_all(session)

    def handle(self, link: RaftConnection, request: wire.Frame) -> None:
        session, now = self.sessions[link], clock.now()
        match request:
            case wire.Propose() | wire.Get() | wire.List() | wire.Watch():
                served = self._accept(session, request, now)
            case wire.Unwatch():
                served = self.watches.remove(session, request.id)
            case wire.AdminRequest():
                served = self._administer(session, request)
            case _:
                raise wire.Junk(f"{type(request).__name__} is not a request")
        if intake := session.tenant.intake:
            intake.count(link, now, served=served)

    def _accept(self, session: ClientSession, request: _KeyRequest, now: float) -> bool:
        """False if the request is refused at once."""
        tenant = session.tenant
        if refusal := _check(request, tenant.identity):
            self._refuse(session, request.id, refusal)
            return False
        if not self._notice.serving:
            self._fail(session, request.id, Code.NOT_LEADER)
            return False
        match request:
            case wire.Propose():
                data = machine.encode(request.command)
                call = _Call(self, session, tenant, request, *tenants.price(request.command, len(data)), data)
            case wire.Get():
                call = _Call(self, session, tenant, request, tenants.lane_of_key(request.key))
            case wire.List():
                call = _Call(self, session, tenant, request, tenants.lane_of_folder(request.folder))
            case wire.Watch():
                self.watches.remove(session, request.id)
                if refusal := tenant.watch_refusal(self._node.machine, self.watches.count):
                    self._refuse(session, request.id, refusal)
                    return False
                call = _Call(self, session, tenant, request, tenants.lane_of_key(request.key, watched=True))
                call.watch = KeyWatch(self._node, session, request.id, request.key, call.lane)
                self.watches.add(call.watch)  # now, since an Unwatch may follow before its turn comes
        return self._scheduler.submit(call, call.cost, now)

    def _start(self, call: _Call, now: float) -> float:
        """A request's turn has come. Returns its cost."""
        request, core = call.request, self._node.core
        if call.session.link.closed:
            return tenants.NEWS_COST
        if isinstance(request, wire.Watch):
            return max(call.cost, call.watch.start(now) if call.watch else 0)
        if isinstance(request, wire.Propose):
            self._write(call, request.command)
        # The clock is read again, since the lease must hold at the moment of the read.
        elif not (isinstance(request, wire.Get) and request.quorum) and core.has_lease(clock.now()):
            return call.cost + self._answer_read(call.session, request, "lease_read")
        else:
            self._scheduler.occupy(call, call.cost)
            core.read(call, clock.now(), quorum=True)
            self._node.step_soon()
        return call.cost

    def _drop(self, call: _Call, refusal: Refusal | None) -> None:
        """A request will not get its turn."""
        session, id = call.session, call.request.id
        if call.watch and session.watches.get(id) is call.watch:
            self.watches.remove(session, id)
        if refusal:
            # An application should hear at once that it writes too fast. All else is repeated until its timeout.
            at_once = refusal.cause is RefusalCause.RATE and call.lane is tenants.VALUES and bool(call.data)
            self._refuse(session, id, refusal._replace(over_quota=at_once))
        else:
            self._fail(session, id, Code.NOT_LEADER)

    # What the node tells us.

    def applied(self, index: int, term: int, result: Result, changed: list[str]) -> None:
        if call := self._proposals.pop(index, None) if term == self._notice.term else None:
            self._finish_write(call)
            session, id = call.session, call.request.id
            if result is Result.FULL:
                reason = room.no_room(self._node.machine.limit)
                self._refuse(session, id, Refusal(RefusalCause.STORE_FULL, Code.REFUSED, reason, over_quota=True))
            else:
                committed = result is Result.COMMITTED
                self.counts["committed" if committed else "conflict"] += 1
                session.link.send(wire.Done(id, self._node.machine.version(index) if committed else None))
        if self.watches.count:
            now = clock.now()
            watchers = sum([self.watches.announce(key, now) for key in changed])
            if call and watchers >= WATCHERS_PER_COST:
                self._scheduler.charge(call, watchers // WATCHERS_PER_COST, now)

    def read(self, token: object, allowed: bool) -> None:
        if isinstance(token, _Call) and isinstance(token.request, wire.Get | wire.List):
            self._scheduler.release(token, token.cost)
            if allowed:
                cost = self._answer_read(token.session, token.request, "quorum_read")
                self._scheduler.charge(token, cost, clock.now())
            else:
                self._fail(token.session, token.request.id, Code.NOT_LEADER)

    def stepped(self, others: tuple[wire.Endpoint, ...]) -> None:
        core, old = self._node.core, self._notice
        notice = wire.Notice(core.ballot.cluster, core.ballot.term, core.serving, others)
        if notice != old:
            self._notice = notice
            if old.serving and not (notice.serving and notice.term == old.term):
                self._stop_serving()
            for link in self.sessions:
                link.send(notice)
        if self._deferred and not (core.leading and core.leading.successor):
            deferred, self._deferred = self._deferred, []
            for call in deferred:
                self._propose(call)

    def _stop_serving(self) -> None:
        for call in self._proposals.values():
            self._finish_write(call)
            self._fail(call.session, call.request.id, Code.UNKNOWN, "the Raft leader stepped down")
        self._proposals.clear()
        self._space.end_term()
        for work in self._scheduler.clear():
            work.refuse(None)
        for session in self.sessions.values():
            self.watches.remove_all(session)

    # Writes and reads.

    def _write(self, call: _Call, command: machine.Command) -> None:
        if isinstance(command, Txn) and (growth := self._space.growth(command)):
            if refusal := self._space.refusal(command, growth, call.tenant.identity):
                return self._refuse(call.session, call.request.id, refusal)
            call.growth = growth
            self._space.reserve(growth)
        self._scheduler.occupy(call, call.cost)
        self._propose(call)

    def _propose(self, call: _Call) -> None:
        core = self._node.core
        if not self._notice.serving:
            self._finish_write(call)
            self._fail(call.session, call.request.id, Code.NOT_LEADER)
            return
        if core.ballot.term == self._notice.term and (index := core.propose(call.data)):
            self._proposals[index] = call
        else:
            self._deferred.append(call)
        self._node.step_soon()

    def _finish_write(self, call: _Call) -> None:
        self._scheduler.release(call, call.cost)
        if call.growth:
            self._space.reserve(call.growth, -1)

    def _answer_read(self, session: ClientSession, request: wire.Get | wire.List, outcome: str) -> float:
        """Returns what the answer's size adds to the request's cost."""
        if session.link.congested:
            self._fail(session, request.id, Code.BUSY, "this connection is not taking its answers")
            return 0
        self.counts[outcome] += 1
        state = self._node.machine
        if isinstance(request, wire.Get):
            item = state.get(request.key)
            session.link.send(wire.GetResult(request.id, item))
            return len(item[0]) / READ_BYTES_PER_COST if item else 0
        keys = state.below(request.folder, request.after)
        items, size = [], 0
        for key in keys:
            value, index = state.items[key]
            items.append((key, value, state.version(index)))
            size += len(key) + len(value) + wire.MAX_VERSION_BYTES
            if size > PAGE_BYTES:
                break
        session.link.send(wire.Page(request.id, items, len(items) < len(keys)))
        return size / READ_BYTES_PER_COST + len(items) / KEYS_PER_COST

    def _administer(self, session: ClientSession, request: wire.AdminRequest) -> bool:
        """False if the credential does not allow it."""
        if not access.may_administer(session.tenant.identity):
            reason = "this credential may not administer the ensemble"
            self._refuse(session, request.id, Refusal(RefusalCause.FORBIDDEN, Code.REFUSED, reason))
            return False
        try:
            if request.order:
                self._node.obey(request.order)
        except Declined as error:
            session.link.send(Failed(request.id, Code.REFUSED, str(error)))
        else:
            session.link.send(wire.Report(request.id, self._node.status()))
        return True

    # Failures.

    def _refuse(self, session: ClientSession, request: int, refusal: Refusal) -> None:
        self._record(session.tenant, refusal)
        self.counts[refusal.code.name.lower()] += 1
        session.link.send(Failed(request, refusal.code, refusal.reason, refusal.over_quota))

    def _record(self, tenant: Tenant, refusal: Refusal) -> None:
        self.refusals[refusal.cause] += 1
        if tenant.group:
            self._log_once.warning(f"refusing the group {tenant.group} ({refusal.cause})", refusal.reason)

    def _fail(self, session: ClientSession, request: int, code: Code, reason: str = "that node does not lead") -> None:
        self.counts[code.name.lower()] += 1
        session.link.send(Failed(request, code, reason))


def _check(request: _KeyRequest, identity: str | None) -> Refusal | None:
    """Refuses a request that breaks a limit of the protocol, or that its credential does not allow."""
    match request:
        case wire.Propose():
            invalid = wire.command_fault(request.command)
            fault = invalid or access.write_fault(identity, request.command)
        case wire.List():
            invalid = wire.folder_fault(request.folder) or (wire.key_fault(request.after) if request.after else None)
            fault = invalid or access.read_fault(identity, request.folder)
        case _:
            invalid = wire.key_fault(request.key)
            fault = invalid or access.read_fault(identity, request.key)
    return Refusal(RefusalCause.INVALID if invalid else RefusalCause.FORBIDDEN, Code.REFUSED, fault) if fault else None
