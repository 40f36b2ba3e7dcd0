"""One election's gate: it decides where each connection goes, and ends those of a tenure that is over."""

import math
from collections import Counter
from collections.abc import Callable

from tenure.agent.gate.core.alarms import Alarms
from tenure.agent.gate.core.capacity import Capacity
from tenure.agent.gate.core.connection import Connection
from tenure.agent.gate.core.drain import Drain
from tenure.agent.gate.core.frames import NOT_SERVING_YET, TENURE_OVER, ForwardRequest, FrameKind
from tenure.agent.gate.core.guard import LeaseGuard, SnapshotSource
from tenure.agent.gate.core.holder import HolderView
from tenure.agent.gate.core.interfaces import Link, Surroundings
from tenure.agent.gate.core.patience import Patience, WaitForBack
from tenure.agent.gate.core.states import ConnectionState
from tenure.agent.settings import GatePort
from tenure.election.records import encode

MAX_HELD = 4096
LAST_BYTES_WITHIN = 0.5  # how long the last bytes of an ended tenure may take to arrive over a link
TICK, HELD_PER_TICK = 0.02, 256  # each tick looks at every waiting connection, so a long queue gets fewer ticks
PARKED_FOR = 300.0  # longer than clients' pools keep a connection, so that they are the ones to close it
FORWARDED_FOR = 1.0  # then a client is asked to connect again, if its protocol has a way, and so finds the leader
LOOK_AGAIN_AFTER = 0.002  # at a parser that waits for time to pass
PROMOTION_NOTICE = 0.5  # a holder that is not serving yet gives a forwarded connection back this soon, to say so


class Gate:
    """Holds, serves or forwards connections as the election's snapshot says. One thread makes all calls to it.

    It must be told to `refresh` when the election's phase or leader changes. Being told late delays connections, and
    never lets a byte pass that should not.
    """

    def __init__(
        self, name: str, election: SnapshotSource, guard: LeaseGuard, surroundings: Surroundings, capacity: Capacity
    ) -> None:
        self.name = name  # of the election
        self.guard = guard
        self.surroundings = surroundings
        # Dicts stand for sets throughout, to keep the order of arrival.
        self.connections: dict[Connection, WaitForBack] = {}
        self.waiting: dict[Connection, None] = {}  # those whose state is in WAITING
        self.counts: Counter[tuple[str, str]] = Counter()  # by port and outcome
        self._election = election
        self._capacity = capacity
        self._holder = HolderView(election, guard, surroundings.me)
        self._patience = Patience(surroundings)
        self._local: dict[Connection, None] = {}  # those that a drain waits for, and that the end of a tenure cuts
        self._linked: set[Connection] = set()
        self._awaiting_link: dict[Connection, None] = {}
        self._stranded: dict[Connection, float] = {}  # forwarded to a tenure that is over, and when last found active
        self._parked: Alarms[Connection] = Alarms(PARKED_FOR)
        self._guests: Alarms[Connection] = Alarms(FORWARDED_FOR)  # forwarded here, with a protocol that is parsed
        self._muted: Alarms[Connection] = Alarms(LOOK_AGAIN_AFTER)
        self._refreshed_token: int | None = None
        self._drain: Drain | None = None
        self._timer_at = math.inf

    # What the agent asks for

    def admit(self, connection: Connection) -> None:
        capacity = self._capacity
        if capacity.connections >= capacity.max_connections:
            self._refuse(connection, "over_limit", f"{capacity.max_connections} connections are open")
        elif len(self.waiting) >= MAX_HELD:
            self._refuse(connection, "over_limit", f"{MAX_HELD} connections are waiting for a leader")
        else:
            capacity.connections += 1
            self.connections[connection] = WaitForBack(self.surroundings.now())
            self._hold(connection)
            self._route(connection)

    def refresh(self) -> None:
        """Brings every connection into line with the election's snapshot."""
        now = self.surroundings.now()
        acting = self.guard.acting_token(now)
        if self._refreshed_token is not None and self._refreshed_token != acting:
            self.guard.shut(self._refreshed_token)
        self._refreshed_token = acting
        serving, leader = self.guard.serving_token(now), self._holder.leader()
        for connection in list(self.connections):
            if connection in self._local:
                if connection.movable and connection.token != serving:
                    self.move(connection)
                elif connection.token != acting:
                    self.cut(connection)
            elif connection.movable:
                if leader is None or leader[0] != connection.token:
                    self.move(connection)
            elif connection.outbound and self._holder.has_ended(connection.token):
                self._stranded.setdefault(connection, now)
        self._plan_tick(now)

    def drain(self, done: Callable[[], object]) -> None:
        """Lets the app's connections end or go idle, for `drainTimeout` at most, and then calls `done`."""
        self.refresh()
        now = self.surroundings.now()
        self._drain = Drain(self._local, now + self.surroundings.roster().drain_timeout_ms / 1000, self.cut, done)
        self._drain.begin(now)
        self._continue_drain(now)
        self._plan_tick(now)

    def shut(self, token: int) -> None:
        """When this returns, the app has no connection of that tenure, and never gets another."""
        self.guard.shut(token)
        self.refresh()

    def close_for_exit(self, silence: float, since: float) -> None:
        """Ends the connections that have been silent for that long and, `drainTimeout` after `since`, busy ones too."""
        now = self.surroundings.now()
        overdue = now >= since + self.surroundings.roster().drain_timeout_ms / 1000
        for connection in list(self.connections):
            if now >= connection.heard_at + silence and connection.is_idle(now):
                connection.close_idle()
            elif overdue:
                connection.wind_down(now)

    def reset_all(self) -> None:
        for connection in list(self.connections):
            connection.reset()

    def count_refusal(self, port: GatePort, outcome: str, cause: str) -> None:
        self.counts[port.name, outcome] += 1
        self.surroundings.warn(f"refusing connections to the port {port.name!r}", cause)

    def link_available(self) -> None:
        if connection := next(iter(self._awaiting_link), None):
            self._route(connection)

    def tick(self) -> None:
        now, self._timer_at = self.surroundings.now(), -math.inf  # no timer is set until the end of this call
        if self.guard.acting_token(now) != self._refreshed_token:
            self.refresh()  # the election's own thread may be too busy to say that the deadline has passed
        self._tend_waiting(now)
        self._cut_stranded(now)
        self._ring_alarms(now)
        self._continue_drain(now)
        self._timer_at = math.inf
        self._plan_tick(now)

    # What connections ask for

    def greet(self, connection: Connection, link: Link) -> None:
        leader = self._holder.leader()
        if leader is None or leader[0] != connection.token:
            self.move(connection)
            return
        client, dialed = connection.addresses()
        request = ForwardRequest(
            group=self.surroundings.group,
            election=self.name,
            port=connection.port.name,
            uid=leader[1].uid,
            token=connection.token,
            client=client,
            dialed=dialed,
        )
        link.send(FrameKind.HELLO, encode(request))

    def accepted(self, connection: Connection) -> None:
        del self.waiting[connection]
        self.connections[connection].accepted_at = connection.heard_at
        if connection.outbound:
            self._patience.forwarded_at = connection.heard_at
        self.counts[connection.port.name, "forwarded" if connection.outbound else "served"] += 1

    def move(self, connection: Connection) -> None:
        """Its tenure takes no more work and nothing has passed, so it starts again."""
        wait = self.connections[connection]
        wait.failures, wait.retry_at = 0, 0.0
        if not connection.waiting:
            wait.since = self.surroundings.now()
        self._detach(connection)
        self._route(connection)

    def returned(self, connection: Connection, reason: bytes) -> None:
        if reason == TENURE_OVER:
            self._holder.returned_token = connection.token
            self.move(connection)
        elif reason == NOT_SERVING_YET:
            self._patience.holder_busy_at = self.surroundings.now()
            self.move(connection)
        else:
            self.retry(connection, reason.decode(errors="replace"))

    def retry(self, connection: Connection, cause: object) -> None:
        """Its back failed before anything had passed."""
        surroundings = self.surroundings
        surroundings.warn("cannot forward to the leader" if connection.outbound else "cannot reach the app", cause)
        if not connection.outbound:
            surroundings.activity.report_refused(connection.port.target_port)
        if connection.inbound and not connection.waiting:
            connection.give_back(connection.inbound, b"its app dropped the connection")
            return
        wait, now = self.connections[connection], surroundings.now()
        if not connection.waiting:
            wait.since += now - wait.accepted_at  # the time that a silent client spent at an app was no wait
        wait.back_off(now)
        self._detach(connection)

    def cut(self, connection: Connection) -> None:
        """Its tenure is over."""
        if connection.can_leave_app:
            connection.leave_app(cleanly=False)
        else:
            self.counts[connection.port.name, "cut"] += 1
            connection.reset()

    def park(self, connection: Connection) -> None:
        self._forget_back(connection)
        self._parked.set(connection, self.surroundings.now())
        self._tick_by(self._parked.next_at)

    def wake(self, connection: Connection) -> None:
        self._parked.cancel(connection)
        self.connections[connection] = WaitForBack(self.surroundings.now())
        self._hold(connection)
        self._route(connection)

    def limit_stay(self, connection: Connection) -> None:
        self._guests.set(connection, self.surroundings.now())
        self._tick_by(self._guests.next_at)

    def look_again(self, connection: Connection) -> None:
        self._muted.set(connection, self.surroundings.now())
        self._tick_by(self._muted.next_at)

    def count_held(self, connection: Connection, size: int) -> bool:
        """Notes how much its parser holds. False if the agent has no room for that, and it has been reset."""
        if self._capacity.hold(connection, size):
            return True
        self.count_refusal(connection.port, "over_limit", f"{self._capacity.max_held_bytes} bytes of requests are held")
        connection.reset()
        return False

    def forget(self, connection: Connection) -> None:
        if self.connections.pop(connection, None):
            self._capacity.connections -= 1
            self.waiting.pop(connection, None)
            if connection.back is None:
                self._parked.cancel(connection)
            self._forget_back(connection)

    # Finding a back

    def _route(self, connection: Connection) -> None:
        surroundings = self.surroundings
        token = self.guard.serving_token(surroundings.now())
        if connection.inbound and connection.request and connection.request.token != token:
            if not self._holder.may_yet_serve(connection.request.token):
                connection.give_back(connection.inbound, TENURE_OVER)  # so a connection makes one hop at most
        elif token is not None:
            self._awaiting_link.pop(connection, None)
            self._local[connection] = None
            connection.attach(token, surroundings.dial_app(connection, connection.port))
        elif (leader := self._holder.leader()) and self._capacity.links < self._capacity.max_links:
            link = surroundings.dial_leader(connection, leader[1], len(self._awaiting_link))
            if link is None:
                self._awaiting_link[connection] = None
                return
            self._awaiting_link.pop(connection, None)
            self._linked.add(connection)
            self._capacity.links += 1
            connection.attach(leader[0], link, link)

    def _hold(self, connection: Connection) -> None:
        self.waiting[connection] = None
        self._tick_by(self.surroundings.now() + TICK)

    def _detach(self, connection: Connection) -> None:
        connection.detach()
        self._forget_back(connection)
        self._hold(connection)

    def _forget_back(self, connection: Connection) -> None:
        self._awaiting_link.pop(connection, None)
        self._local.pop(connection, None)
        if connection.inbound:
            self._guests.cancel(connection)
        if connection in self._capacity.holders:
            self._capacity.hold(connection, 0)
        if connection in self._linked:
            self._linked.remove(connection)
            self._capacity.links -= 1
            self._stranded.pop(connection, None)
        if self._drain and not self._local:
            self._finish_drain()

    def _refuse(self, connection: Connection, outcome: str, cause: str) -> None:
        self.count_refusal(connection.port, outcome, cause)
        if connection.inbound:
            connection.give_back(connection.inbound, cause.encode())
        else:
            connection.reset()

    # Time

    def _plan_tick(self, now: float) -> None:
        if self._drain:
            self._tick_by(now + self._drain.tick)
        elif self.waiting or self._stranded:
            self._tick_by(now + TICK * (1 + len(self.waiting) // HELD_PER_TICK))
        elif self._refreshed_token is not None:
            self._tick_by(self._election.snapshot.deadline)
        self._tick_by(min(self._parked.next_at, self._guests.next_at, self._muted.next_at))

    def _tend_waiting(self, now: float) -> None:
        if busy := self._holder.is_starting_or_stopping(now):
            self._patience.holder_busy_at = now
        cutoff = self._patience.cutoff(now)
        for connection in list(self.waiting):
            wait = self.connections[connection]
            if wait.since <= cutoff:
                self._refuse(connection, "timed_out", "no leader took them in time")
            elif busy and connection.inbound and now >= wait.since + PROMOTION_NOTICE:
                connection.give_back(connection.inbound, NOT_SERVING_YET)
            elif connection.state is ConnectionState.HELD and now >= wait.retry_at:
                self._route(connection)

    def _ring_alarms(self, now: float) -> None:
        while connection := self._guests.take_due(now):
            connection.begin_drain(now)
        while connection := self._muted.take_due(now):
            connection.follow_parser(now)
        while connection := self._parked.take_due(now):
            connection.close_idle()

    def _tick_by(self, when: float) -> None:
        if when < self._timer_at:
            self._timer_at = when
            self.surroundings.set_timer(when)

    def _cut_stranded(self, now: float) -> None:
        """A leader whose node has died cannot reset the connections that were forwarded to it, so this gate does."""
        for connection, active_at in list(self._stranded.items()):
            link = connection.outbound
            if link is None or connection.state is ConnectionState.CLOSING:
                del self._stranded[connection]
            elif connection.front.stalled or link.has_unread():
                self._stranded[connection] = now
            elif now >= max(active_at, link.heard_at) + LAST_BYTES_WITHIN:
                self.cut(connection)

    def _continue_drain(self, now: float) -> None:
        if self._drain:
            self._drain.proceed(now)
            if not self._local:
                self._finish_drain()

    def _finish_drain(self) -> None:
        drain, self._drain = self._drain, None
        if drain:
            drain.done()
