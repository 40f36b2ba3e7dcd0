"""One connection through the gate: what it does with each thing that its ends report. Read `states.py` first."""

from typing import Protocol

from tenure.agent.gate.core.frames import Address, ForwardRequest, FrameKind
from tenure.agent.gate.core.guard import LeaseGuard
from tenure.agent.gate.core.interfaces import EARLY_BYTES, End, Link, Surroundings
from tenure.agent.gate.core.states import TRANSITIONS, WAITING, ConnectionState, Move
from tenure.agent.gate.protocols import forwarding_tracker
from tenure.agent.gate.protocols.base import Chunk, RequestTracker
from tenure.agent.settings import GatePort
from tenure.common.proxy_protocol import proxy_header

# Looking up an enum's member is slow, and these two are compared at each read.
_SERVING, _FORWARDING = ConnectionState.SERVING, ConnectionState.FORWARDING
_RESTING = ConnectionState.RESTING


class Router(Protocol):
    """What a connection asks of its gate, which decides where it goes."""

    guard: LeaseGuard
    surroundings: Surroundings

    def greet(self, connection: "Connection", link: Link) -> None: ...
    def accepted(self, connection: "Connection") -> None: ...
    def move(self, connection: "Connection") -> None: ...
    def returned(self, connection: "Connection", reason: bytes) -> None: ...
    def retry(self, connection: "Connection", cause: object) -> None: ...
    def cut(self, connection: "Connection") -> None: ...
    def park(self, connection: "Connection") -> None: ...
    def wake(self, connection: "Connection") -> None: ...
    def limit_stay(self, connection: "Connection") -> None: ...
    def look_again(self, connection: "Connection") -> None: ...
    def count_held(self, connection: "Connection", size: int) -> bool: ...
    def forget(self, connection: "Connection") -> None: ...


class Connection:
    """Owns a front and at most one back, and passes bytes between them while the lease allows it."""

    __slots__ = (
        *("_gate", "_tracker", "_unanswered", "_unsent", "_winding_down", "back", "front", "heard_at", "inbound"),
        *("outbound", "port", "request", "state", "token", "waiting"),
    )
    _tracker: RequestTracker  # from the moment that something passes

    def __init__(
        self,
        gate: Router,
        port: GatePort,
        front: End,
        inbound: Link | None = None,
        request: ForwardRequest | None = None,
    ) -> None:
        self.state = ConnectionState.HELD
        self.waiting = True  # in WAITING or RESTING: it has nowhere to put what it reads
        self.port = port
        self.front = front
        self.inbound = inbound  # the front, if it is a link from another member
        self.request = request  # what that member asked for
        self.back: End | None = None
        self.outbound: Link | None = None  # the back, if it is a link to the leader
        self.token = 0  # of the tenure that the back leads to
        self.heard_at = 0.0  # when the back accepted, or something last passed
        self._gate = gate
        self._unsent = b""  # from the client, kept until it is known to have passed
        self._unanswered = True  # the app has sent nothing since the client last did
        self._winding_down = False  # the client is not read, so that it begins no other request
        front.owner = self

    def _make(self, move: Move) -> None:
        self.state = TRANSITIONS[self.state][move]
        self.waiting = self.state in WAITING or self.state is _RESTING

    def _can(self, move: Move) -> bool:
        return move in TRANSITIONS[self.state]

    @property
    def movable(self) -> bool:
        """Whether it is certain that no app has seen anything of it."""
        return self._can(Move.DETACH)

    def addresses(self) -> tuple[Address | None, Address | None]:
        """The client's address and the one that it dialled, as the first gate saw them."""
        return (self.request.client, self.request.dialed) if self.request else self.front.addresses()

    # What the ends report

    def connected(self, end: End) -> None:
        if self.outbound:
            self._gate.greet(self, self.outbound)
            return
        if self.port.proxy_protocol:
            end.write(proxy_header(*self.addresses()))
        self._accept(end)

    def received(self, end: End, data: Chunk) -> None:
        if self.state is not _SERVING and self.state is not _FORWARDING and not self._begin_passing(end, data):
            return
        gate = self._gate
        self.heard_at = now = gate.surroundings.now()
        if self.state is _SERVING and gate.guard.acting_token(now) != self.token:
            if end is self.front and self.can_leave_app:  # the client stays, so the next leader must get this
                self._unsent += data
            gate.cut(self)
        elif end is not self.front:
            self._unanswered = False
            if self.state is _SERVING:
                gate.surroundings.activity.sent_at[self.port.target_port] = now
            if data := self._tracker.from_app(data, now):
                self.front.write(data)
        elif self.back and (data := self._tracker.from_client(data, now)):
            self._unanswered = True
            self.back.write(data)

    def half_closed(self, end: End) -> None:
        if self.state is not _SERVING and self.state is not _FORWARDING and not self._begin_passing(end, b""):
            return
        gate = self._gate
        self.heard_at = now = gate.surroundings.now()
        if self.state is _SERVING and gate.guard.acting_token(now) != self.token:
            gate.cut(self)
        elif back := self.back:
            if end is back:
                self._app_stopped()
            if self.front.eof and back.eof:
                self._make(Move.CLOSE)
                self.front.close()
                back.close()
                self._end_if_sent()
            elif end is back:
                self.front.write_eof()
            else:
                self._pass_clients_eof(back)

    def signalled(self, link: Link, kind: FrameKind, payload: bytes) -> None:
        if self.state is ConnectionState.CLOSING:
            return
        from_leader = link is self.outbound
        if from_leader and kind is FrameKind.READY and self._can(Move.ACCEPT):
            self._accept(link)
        elif from_leader and kind is FrameKind.TAKEN and self._can(Move.PASS):
            self._pass()
        elif from_leader and kind is FrameKind.RETURNED and (self.movable or self._can(Move.RETURN)):
            if not self.movable:
                self._make(Move.RETURN)
            link.retire()
            self._gate.returned(self, payload)
        else:
            self.reset()

    def lost(self, end: End, cause: object) -> None:
        if self.state is ConnectionState.CLOSING:
            self._end_if_sent()
        elif end is self.back and self.movable:
            self._gate.retry(self, cause)
        elif self.back and self._can(Move.CLOSE) and (end is self.back or end.eof):
            # An app may answer and close before it has read an upload. That answer must arrive ahead of the reset.
            if end is self.back:
                self._app_stopped()
            self._make(Move.CLOSE)
            (self.front if end is self.back else self.back).reset_when_sent()
            self._end_if_sent()
        else:
            self.reset()

    def adjust_flow(self) -> None:
        """Reads from an end only while the other one keeps up."""
        front, back = self.front, self.back
        if self.state is ConnectionState.CLOSING or self.state is ConnectionState.CLOSED:
            return
        front.set_reading(self._may_read_client() and not self._winding_down and not (back and back.stalled))
        if back:
            back.set_reading(self.waiting or (self._may_read_app() and not front.stalled))

    # What the gate asks for

    def attach(self, token: int, back: End, outbound: Link | None = None) -> None:
        self._make(Move.DIAL_LEADER if outbound else Move.DIAL_APP)
        self.token, self.back, self.outbound = token, back, outbound
        if back.connected:
            self.connected(back)

    def detach(self) -> None:
        self._make(Move.DETACH)
        self._drop_back(passed=False)
        self.token, self.back, self.outbound = 0, None, None
        self.adjust_flow()  # the front may have been waiting for that back

    def give_back(self, inbound: Link, reason: bytes) -> None:
        """Tells the member that forwarded it to try elsewhere."""
        self.detach()
        self._end()
        inbound.send(FrameKind.RETURNED, reason)
        inbound.retire()

    def is_idle(self, now: float) -> bool:
        """Whether no request seems to be under way."""
        front, back = self.front, self.back
        if back is None or front.eof or front.stalled or back.stalled:
            return False
        if self._can(Move.CLOSE):
            answered = not self._unanswered if back.eof else self._tracker.seems_idle(now)
        else:
            answered = self.movable and not self.waiting
        return answered and not front.has_unread() and not back.has_unread()

    def wind_down(self, now: float) -> None:
        """Ends a forwarded connection that never pauses, between an answer and a request that no app has seen."""
        if self.state is not _FORWARDING or not self.back:
            return
        speaking = self.front.has_unread()
        self._winding_down = not (speaking and self._unanswered)  # the rest of a request must still pass
        self.adjust_flow()
        if speaking and self._tracker.seems_idle(now) and not self.back.has_unread() and not self.front.stalled:
            self.close_idle()

    def close_idle(self) -> None:
        """Ends a connection that the app has not closed. The client still gets all that the app has sent."""
        if not self._can(Move.CLOSE):
            self.reset()
            return
        self._make(Move.CLOSE)
        if self.back:
            self.back.close()
            self.front.reset_when_sent()
        else:
            self.front.close()  # it was parked, so no answer is under way
        self._end_if_sent()

    def reset(self) -> None:
        self._drop_back(passed=not self.movable)
        if self.front.owner is self:
            self.front.reset()
        self._end()

    # The way to the first byte

    def _accept(self, back: End) -> None:
        self._make(Move.ACCEPT)
        self.heard_at = self._gate.surroundings.now()
        self._gate.accepted(self)
        if self.inbound:
            self.inbound.send(FrameKind.READY)
        front, early, self._unsent = self.front, self._unsent, b""
        if early:
            self.received(front, early)
        if front.eof and self.back is back and self.state is not ConnectionState.CLOSED:
            self.half_closed(front)
        if len(early) >= EARLY_BYTES or front.stalled:
            self.adjust_flow()

    def _begin_passing(self, end: End, data: Chunk) -> bool:
        """Decides on a read while nothing has passed: True if it may. A half-close comes as no data.

        Otherwise a client's bytes are kept, so that they can still go to another back.
        """
        gate, state = self._gate, self.state
        if state is ConnectionState.CLOSING:
            return False
        if self.waiting and (end is self.inbound or end is self.outbound):
            self.reset()  # a link must carry nothing before READY
            return False
        if state is ConnectionState.AT_APP:
            may_pass = gate.guard.serving_token(gate.surroundings.now()) == self.token
        else:
            may_pass = end is self.outbound  # whether a forwarded client's bytes pass is for the leader to say
        if may_pass:
            self._pass()
            return True
        if end is self.front:
            self._unsent += data
        if state is ConnectionState.AT_APP:
            gate.move(self)
        elif self.outbound and self._can(Move.OFFER):
            self._make(Move.OFFER)
            if data:
                self.outbound.write(data)
            else:
                self.outbound.write_eof()
        self.adjust_flow()
        return False

    def _pass(self) -> None:
        self._make(Move.PASS)
        if self.outbound:
            self._tracker = forwarding_tracker(self.port)
        else:
            self._use(self._gate.surroundings.new_tracker(self.port, self.token, self.inbound is not None))
        paused, self._unsent = len(self._unsent) >= EARLY_BYTES, b""
        if self.inbound:
            self.inbound.send(FrameKind.TAKEN)
        if paused:
            self.adjust_flow()

    # What a connection that knows requests adds or changes. See `parsed_connection.py`.

    @property
    def endless(self) -> bool:
        """Whether it carries a stream that no handover should wait for."""
        return False

    @property
    def can_leave_app(self) -> bool:
        """Whether it is certain that the app has answered all that it has seen."""
        return False

    def leave_app(self, *, cleanly: bool) -> None:
        """Gives up the back and keeps the client. Only while `can_leave_app`."""
        raise NotImplementedError

    def begin_drain(self, now: float) -> None:
        """Tells the client to use it for no new request, if its protocol has a way."""

    def follow_parser(self, now: float) -> None:
        """Does what the parser asks for, after a read or as time passes. The lease must just have been checked."""

    def _may_read_client(self) -> bool:
        return len(self._unsent) < EARLY_BYTES

    def _may_read_app(self) -> bool:
        return True

    def _pass_clients_eof(self, back: End) -> None:
        back.write_eof()

    def _use(self, tracker: RequestTracker) -> None:
        self._tracker = tracker

    # The way out

    def _app_stopped(self) -> None:
        """An app that leaves a waiting client without an answer may have crashed, so the health check should look."""
        if self._unanswered and self.state is _SERVING and not self.front.eof:
            self._gate.surroundings.activity.report_refused(self.port.target_port)
        self._unanswered = False

    def _drop_back(self, *, passed: bool) -> None:
        back = self.back
        if back is None or back.owner is not self:
            return
        if passed or self.outbound:
            back.reset()
        else:
            back.owner = None
            back.close()  # an app would log a reset

    def _end_if_sent(self) -> None:
        if self.front.owner is not self and (self.back is None or self.back.owner is not self):
            self._end()

    def _end(self) -> None:
        self._make(Move.END)
        self._gate.forget(self)
