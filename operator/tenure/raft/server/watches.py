"""The leader's watches. A watch is owed at most one piece of news, which holds the key's state when it is sent."""

from dataclasses import dataclass, field

from tenure.common import clock
from tenure.raft.protocol import wire
from tenure.raft.protocol.link import RaftConnection
from tenure.raft.server.node import Node
from tenure.raft.server.refusals import Refusal
from tenure.raft.server.scheduler import Scheduler
from tenure.raft.server.tenants import NEWS_COST, READ_BYTES_PER_COST, Lane, Tenant


@dataclass(slots=True, eq=False)
class ClientSession:
    """One client connection and its watches."""

    link: RaftConnection
    tenant: Tenant
    watches: dict[int, "KeyWatch"] = field(default_factory=dict)
    behind: dict[int, "KeyWatch"] = field(default_factory=dict)  # with news that the client is too slow to take


@dataclass(slots=True, eq=False)
class KeyWatch:
    """One watch, which is also the scheduler's `Work` of sending its news."""

    node: Node
    session: ClientSession
    id: int
    key: str
    lane: Lane
    is_owed_news: bool = True

    @property
    def tenant(self) -> Tenant:
        return self.session.tenant

    def start(self, now: float) -> float:
        session = self.session
        if session.watches.get(self.id) is not self:
            return NEWS_COST
        if session.link.congested:
            session.behind[self.id] = self
            return NEWS_COST
        self.is_owed_news, item = False, self.node.machine.get(self.key)
        session.link.send(wire.GetResult(self.id, item))
        return NEWS_COST + (len(item[0]) / READ_BYTES_PER_COST if item else 0)

    def refuse(self, refusal: Refusal | None) -> None:
        """News is dropped only when the node stops leading, and the client then hears of that."""


class WatchTable:
    """Every session's watches, by key."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.count = 0
        self._scheduler = scheduler
        self._by_key: dict[str, dict[KeyWatch, None]] = {}

    def add(self, watch: KeyWatch) -> None:
        watch.session.watches[watch.id] = watch
        self._by_key.setdefault(watch.key, {})[watch] = None
        watch.tenant.watches += 1
        self.count += 1

    def remove(self, session: ClientSession, id: int) -> bool:
        """False if there is no such watch."""
        if watch := session.watches.pop(id, None):
            session.behind.pop(id, None)
            del self._by_key[watch.key][watch]
            if not self._by_key[watch.key]:
                del self._by_key[watch.key]
            session.tenant.watches -= 1
            self.count -= 1
        return watch is not None

    def remove_all(self, session: ClientSession) -> None:
        for id in list(session.watches):
            self.remove(session, id)

    def announce(self, key: str, now: float) -> int:
        """Tells the key's watchers that it has changed. Returns how many it has."""
        watches = self._by_key.get(key, ())
        for watch in watches:
            if not watch.is_owed_news:
                watch.is_owed_news = True
                self._scheduler.submit(watch, NEWS_COST, now, refusable=False)
        return len(watches)

    def catch_up(self, session: ClientSession) -> None:
        while session.behind and not session.link.congested:
            self._scheduler.submit(session.behind.popitem()[1], NEWS_COST, clock.now(), refusable=False)
