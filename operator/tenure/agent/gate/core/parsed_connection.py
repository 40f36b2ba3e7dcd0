"""A connection whose protocol the gate parses. It can leave an app between two requests, and keep its client."""

from tenure.agent.gate.core.connection import Connection, Router
from tenure.agent.gate.core.frames import ForwardRequest
from tenure.agent.gate.core.interfaces import EARLY_BYTES, End, Link
from tenure.agent.gate.core.states import PARKED, ConnectionState, Move
from tenure.agent.gate.protocols.base import BrokenStreamError, Chunk, ParsingTracker, RequestTracker
from tenure.agent.settings import GatePort

_SERVING = ConnectionState.SERVING  # looking up an enum's member is slow, and this is compared at each read


class ParsedConnection(Connection):
    """Without a `parser` it is a plain connection: while it forwards, before anything has passed, and for TLS."""

    __slots__ = ("_ended", "_holds", "_muted", "parser")

    def __init__(
        self,
        gate: Router,
        port: GatePort,
        front: End,
        inbound: Link | None = None,
        request: ForwardRequest | None = None,
    ) -> None:
        self.parser: ParsingTracker | None = None  # the tracker, while it is one that knows requests
        self._holds = False  # the gate has counted bytes that the parser holds
        self._muted = False  # the app is not read, because the parser has asked for that
        self._ended = False  # the parser has finished, and both ends have been told
        super().__init__(gate, port, front, inbound, request)

    # What the ends report

    def received(self, end: End, data: Chunk) -> None:
        if (parser := self.parser) and parser.unused and end is self.front and self._would_start_late():
            self._unsent += data
            self.heard_at = now = self._gate.surroundings.now()
            self.leave_app(cleanly=self._gate.guard.acting_token(now) == self.token)
            return
        try:
            Connection.received(self, end, data)
        except BrokenStreamError as error:
            self._gate.surroundings.warn(f"resetting a connection to the port {self.port.name!r}", error)
            self.reset()
        parser = self.parser
        # Most reads leave nothing to do, and a parser asks for nothing unless one of these is set.
        if parser and (
            parser.successor or parser.draining or parser.finished or parser.held or parser.released or self._holds
        ):
            self.follow_parser(self.heard_at)

    # What the gate asks for

    @property
    def endless(self) -> bool:
        return bool(self.parser and self.parser.endless)

    @property
    def can_leave_app(self) -> bool:
        parser, back = self.parser, self.back
        if not parser or not back or self.state is not _SERVING or back.stalled:
            return False
        if parser.finished:
            return True
        # A link cannot be given back once something has passed, so a forwarded request stays here.
        return parser.unused and not self.inbound and not back.eof

    def leave_app(self, *, cleanly: bool) -> None:
        assert self.parser
        self._make(Move.LINGER if self.parser.finished else Move.REST)
        self._drop_back(passed=not cleanly)
        self._unsent = b"" if self.parser.finished else self.parser.held + self._unsent
        self.token, self.back, self.parser, self._unanswered = 0, None, None, True
        self._gate.park(self)
        self.adjust_flow()
        if self._unsent or self.front.eof:
            self._stir(b"")

    def begin_drain(self, now: float) -> None:
        if self.parser:
            self.parser.begin_drain()
            self.follow_parser(now)

    def is_idle(self, now: float) -> bool:
        if self.state in PARKED:
            return not self.front.stalled and not self.front.has_unread()
        return super().is_idle(now)

    def wind_down(self, now: float) -> None:
        """The leader ends it after its last answer, and until then a client may have to speak for that to go on."""

    def follow_parser(self, now: float) -> None:
        if self.parser and self.parser.successor:
            self._use(self.parser.successor)
        parser, front, back = self.parser, self.front, self.back
        if not parser or not back or self.state is not _SERVING:
            return
        if (notice := parser.take_notice(now)) and not back.eof:
            front.write(notice)
        if parser.complaint:
            self._gate.surroundings.warn(f"answering in the app's place on {self.port.name!r}", parser.complaint)
            parser.complaint = ""
        if parser.mutes_app or self._muted:
            self._muted = parser.mutes_app
            self._gate.look_again(self)
            self.adjust_flow()
        if parser.held or parser.released or self._holds:
            self._holds = bool(parser.held)
            if not self._gate.count_held(self, len(parser.held)):
                return
            self.adjust_flow()
        if parser.finished and not self._ended:
            self._ended, self._unanswered = True, False
            front.write_eof()
            back.write_eof()
        elif parser.released:
            released, parser.released = parser.released, b""
            self.received(front, released)
            if front.eof and self.back is back and self.state is _SERVING:
                self.half_closed(front)

    # Where it differs from a plain connection

    def _may_read_client(self) -> bool:
        return len(self.parser.held if self.parser and self.parser.blocked else self._unsent) < EARLY_BYTES

    def _may_read_app(self) -> bool:
        return not self._muted

    def _pass_clients_eof(self, back: End) -> None:
        if not (self.parser and self.parser.blocked):  # or it follows the requests that are held
            back.write_eof()

    def _begin_passing(self, end: End, data: Chunk) -> bool:
        if self.state in PARKED:
            self._stir(data)
            return False
        passes = super()._begin_passing(end, data)
        if passes and self.inbound and self.parser:
            self._gate.limit_stay(self)
        return passes

    def _use(self, tracker: RequestTracker) -> None:
        self._tracker, self.parser = tracker, tracker if isinstance(tracker, ParsingTracker) else None

    def _would_start_late(self) -> bool:
        """Whether a request that the client begins now is one that the next leader should have."""
        gate = self._gate
        return gate.guard.serving_token(gate.surroundings.now()) != self.token and self.can_leave_app

    def _stir(self, data: Chunk) -> None:
        """The client of a parked connection has spoken or, with no data, closed."""
        if self._can(Move.WAKE) and (data or self._unsent):
            self._unsent += data
            self._make(Move.WAKE)
            self._gate.wake(self)
            self.adjust_flow()
        elif self.front.eof:
            self.close_idle()
