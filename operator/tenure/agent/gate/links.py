"""A link between two members, over mutual TLS. `core/frames.py` says what is sent on it."""

import asyncio
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from tenure.agent.gate.core.frames import FrameKind
from tenure.agent.gate.core.interfaces import End, EndOwner, Link
from tenure.agent.gate.protocols.base import Chunk
from tenure.agent.gate.sockets import RESET_ON_CLOSE, Poller, is_readable
from tenure.common import clock, tls

MAX_DATA = 64 * 1024
MAX_CONTROL = 2048
IDLE_TIMEOUT = 300.0
# TLS that is shut down by force loses what a slow client has yet to read.
SHUTDOWN_TIMEOUT = 600.0
# A link has no use for a large window, and each read from it costs memory while its client is slow.
RECEIVE_BUFFER = 64 * 1024
WRITE_BUFFER = 16 * 1024  # TLS counts each write as buffered for a moment
NOT_OF_THIS_GROUP = "its certificate is not of this group"

_HEADER = struct.Struct("!BI")
_KINDS = {kind.value: kind for kind in FrameKind}
_DATA, _END = FrameKind.DATA, FrameKind.END


class ForwardingLink(asyncio.Protocol):
    """A `Link` on an asyncio transport. It reports to the connection that uses it, or else to a `SpareLinkOwner`."""

    __slots__ = (
        *("__weakref__", "_eof_sent", "_identity", "_input", "_on_retired", "_poller", "_reading", "_transport"),
        *("connected", "dial", "eof", "heard_at", "owner", "stalled"),
    )
    _transport: asyncio.Transport

    def __init__(self, poller: Poller, identity: str | None, on_retired: Callable[["ForwardingLink"], object]) -> None:
        """`identity` is what the peer's certificate must say, or None without TLS."""
        self.owner: EndOwner | None = None
        self.dial: asyncio.Task[None] | None = None
        self.connected = self.eof = self.stalled = False
        self.heard_at = 0.0
        self._poller = poller
        self._identity = identity
        self._on_retired = on_retired
        self._input = bytearray()
        self._reading = True
        self._eof_sent = False

    # What asyncio reports

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self.connected, self.dial = cast(asyncio.Transport, transport), True, None
        self._transport.set_write_buffer_limits(WRITE_BUFFER, 0)
        if self._identity is not None and tls.identity(transport.get_extra_info("peercert")) != self._identity:
            self.fail(NOT_OF_THIS_GROUP)
        elif self.owner:
            self.owner.connected(self)
        else:
            transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        owner, self.owner, self.connected = self.owner, None, False
        self._poller.set_stalled(self, False)
        if owner:
            owner.lost(self, tls.describe_error(exc) if exc else "the link closed")

    def pause_writing(self) -> None:
        self._poller.set_stalled(self, self.connected)

    def resume_writing(self) -> None:
        self._poller.set_stalled(self, False)

    def data_received(self, data: bytes) -> None:
        self.heard_at = clock.now()
        self._input += data
        while self.owner and len(self._input) >= _HEADER.size:
            number, size = _HEADER.unpack_from(self._input)
            kind = _KINDS.get(number)
            if kind is None or size > (MAX_DATA if kind is _DATA else MAX_CONTROL):
                self.fail("it sent a frame that is not valid")
                break
            if len(self._input) < (end := _HEADER.size + size):
                return
            payload = bytes(self._input[_HEADER.size : end])
            del self._input[:end]
            if kind is _END:
                self.eof = True
                self.owner.half_closed(self)
            elif kind is not _DATA:
                self.owner.signalled(self, kind, payload)
            elif payload:
                self.owner.received(self, payload)
        if not self.owner:
            self._input.clear()

    # What its owner asks for

    def addresses(self) -> tuple[None, None]:
        return None, None  # the client's are in the preamble

    def set_reading(self, reading: bool) -> None:
        if reading != self._reading and self.connected:
            self._reading = reading
            if reading:
                self._transport.resume_reading()
            else:
                self._transport.pause_reading()

    def has_unread(self) -> bool:
        sock = self._transport.get_extra_info("socket") if self.connected and not self.eof else None
        return sock is not None and sock.fileno() >= 0 and is_readable(sock.fileno())

    def send(self, kind: FrameKind, payload: Chunk = b"") -> None:
        if self.connected and not self._transport.is_closing():
            try:  # noqa: SIM105 (contextlib.suppress is slow, and this runs for each chunk)
                self._transport.write(_HEADER.pack(kind, len(payload)) + payload)
            except RuntimeError:  # uvloop, for a transport whose loss it is about to report
                pass

    def write(self, data: Chunk) -> None:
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
        if self.connected:
            self.set_reading(True)  # or the peer's answer to the TLS shutdown would never be read
            self._transport.close()
        else:
            self.reset()

    def reset(self) -> None:
        self.disown()
        if self.dial:
            self.dial.cancel()
        if self.connected:
            with suppress(OSError):
                if sock := self._transport.get_extra_info("socket"):
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
            self._transport.abort()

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
        self.disown()
        self.reset_when_sent()

    def begin_again(self) -> None:
        self.eof = self._eof_sent = False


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
