"""A link between two members, over mutual TLS. `core/frames.py` says what is sent on it."""

import asyncio
import struct
from collections.abc import Callable

from tenure.agent.gate.core.frames import FrameKind
from tenure.agent.gate.core.interfaces import End, EndOwner, Link
from tenure.agent.gate.link_stream import LinkStream
from tenure.agent.gate.protocols.base import Chunk
from tenure.common import clock

MAX_DATA = 64 * 1024
MAX_CONTROL = 2048
IDLE_TIMEOUT = 300.0
NOT_OF_THIS_GROUP = "its certificate is not of this group"

_HEADER = struct.Struct("!BI")
_KINDS = {kind.value: kind for kind in FrameKind}
_DATA, _END = FrameKind.DATA, FrameKind.END


class ForwardingLink:
    """A `Link` on a stream. It reports to the connection that uses it, or else to a `SpareLinkOwner`."""

    __slots__ = (
        *("__weakref__", "_eof_sent", "_identity", "_input", "_on_retired", "_on_settled", "connected", "eof"),
        *("heard_at", "owner", "stalled", "stream"),
    )

    def __init__(
        self,
        identity: str | None,
        on_retired: Callable[["ForwardingLink"], object],
        on_settled: Callable[["ForwardingLink"], object],
    ) -> None:
        """`identity` is what the peer's certificate must say, or None without TLS.

        `on_settled` is called once, soon after the handshake has succeeded or the link has ended without one.
        """
        self.owner: EndOwner | None = None
        self.stream: LinkStream | None = None  # given by whoever dials or accepts, and None once it has ended
        self.connected = self.eof = self.stalled = False
        self.heard_at = 0.0
        self._identity = identity
        self._on_retired = on_retired
        self._on_settled: Callable[[ForwardingLink], object] | None = on_settled
        self._input = b""  # the beginning of a frame
        self._eof_sent = False

    # What the stream reports

    def stream_opened(self, identity: str) -> None:
        self.connected = True
        self._settle()
        if self._identity is not None and identity != self._identity:
            self.fail(NOT_OF_THIS_GROUP)
        elif self.owner:
            self.owner.connected(self)

    def stream_lost(self, cause: object) -> None:
        self.stream = None
        self.fail(cause)

    def stream_stalled(self, stalled: bool) -> None:
        self.stalled = stalled
        if self.owner:
            self.owner.adjust_flow()

    def stream_received(self, data: Chunk) -> None:
        self.heard_at = clock.now()
        data, at = self._input + data, 0
        while (owner := self.owner) and (start := at + _HEADER.size) <= len(data):
            number, size = _HEADER.unpack_from(data, at)
            kind = _KINDS.get(number)
            if kind is None or size > (MAX_DATA if kind is _DATA else MAX_CONTROL):
                self.fail("it sent a frame that is not valid")
                break
            if start + size > len(data):
                break
            at = start + size
            if kind is _DATA:
                if size:
                    owner.received(self, data[start:at])
            elif kind is _END:
                self.eof = True
                owner.half_closed(self)
            else:
                owner.signalled(self, kind, data[start:at])
        self._input = data[at:] if self.owner else b""

    # What its owner asks for

    def addresses(self) -> tuple[None, None]:
        return None, None  # the client's are in the preamble

    def set_reading(self, reading: bool) -> None:
        if self.stream and self.connected:
            self.stream.end.set_reading(reading)

    def has_unread(self) -> bool:
        return self.stream is not None and self.connected and not self.eof and self.stream.end.has_unread()

    def send(self, kind: FrameKind, payload: Chunk = b"") -> None:
        if self.stream and self.connected:
            self.stream.write(_HEADER.pack(kind, len(payload)) + payload)

    def write(self, data: Chunk) -> None:
        if len(data) <= MAX_DATA:
            self.send(_DATA, data)
        else:
            for start in range(0, len(data), MAX_DATA):
                self.send(_DATA, data[start : start + MAX_DATA])

    def write_eof(self) -> None:
        if not self._eof_sent:
            self._eof_sent = True
            self.send(_END)

    def close(self) -> None:
        self.write_eof()
        if self.eof and self.connected and not self.stalled:
            self.retire()
        else:
            self.reset_when_sent()

    def reset_when_sent(self) -> None:
        """Closes the link with no END, which the other member passes on as a reset."""
        if self.stream and self.connected:
            self.stream.shut_down()
        else:
            self.reset()

    def reset(self) -> None:
        if stream := self._end():
            stream.reset()

    def retire(self) -> None:
        self.set_reading(True)
        self._on_retired(self)

    # Between connections

    def fail(self, cause: object) -> None:
        """Resets it, and tells the owner."""
        owner = self.owner
        self.reset()
        if owner:
            owner.lost(self, cause)

    def disown(self) -> None:
        if isinstance(self.owner, SpareLinkOwner):
            self.owner.timer.cancel()  # or the timer would keep the link's buffers alive
        self.owner = None

    def hang_up(self) -> None:
        """Closes a link. If the other member has just chosen it for a connection, that tries another."""
        if stream := self._end():
            stream.close()

    def begin_again(self) -> None:
        self.eof = self._eof_sent = False

    def _end(self) -> LinkStream | None:
        self.disown()
        self._settle()
        stream, self.stream, self.connected, self.stalled = self.stream, None, False, False
        return stream

    def _settle(self) -> None:
        on_settled, self._on_settled = self._on_settled, None
        if on_settled:
            asyncio.get_running_loop().call_soon(on_settled, self)


class SpareLinkOwner:
    """Owns a link for a limited time while no connection does. It drops what still comes for the last one."""

    waiting = True

    def __init__(self, link: ForwardingLink, lifetime: float) -> None:
        self.link = link
        self.timer = asyncio.get_running_loop().call_later(lifetime, link.reset)
        link.owner = self

    def signalled(self, link: Link, kind: FrameKind, payload: bytes) -> None:
        link.reset()

    def lost(self, end: End, cause: object) -> None:
        self.timer.cancel()

    def connected(self, end: End) -> None: ...
    def received(self, end: End, data: Chunk) -> None: ...
    def half_closed(self, end: End) -> None: ...
    def adjust_flow(self) -> None: ...
