"""The bytes of a link, over TLS if the members have credentials.

It runs the standard library's TLS on one of the gate's own sockets. The event loop's TLS transport takes several times
the CPU for a small frame, and keeps a large buffer for each link.
"""

import asyncio
import errno
import os
import socket
import ssl
from contextlib import suppress
from ipaddress import ip_address
from typing import Protocol

from tenure.agent.gate.core.frames import FrameKind
from tenure.agent.gate.core.interfaces import End, Link
from tenure.agent.gate.protocols.base import Chunk
from tenure.agent.gate.sockets import FIN_ON_CLOSE, Poller, SocketEnd, keep_alive
from tenure.agent.gate.system import nonblocking_socket
from tenure.common import tls

# A link has no use for a large window, and each read from it costs memory while its client is slow.
RECEIVE_BUFFER = 64 * 1024
SHUTDOWN_TIMEOUT = 600.0  # a link that is shut down by force loses what a slow client has yet to read
CLOSED = "the link closed"
_LARGEST_RECORD = 16 * 1024


class TlsFailure(str):
    """A cause of loss that is worth a line in the log, such as a certificate that has expired."""


class StreamOwner(Protocol):
    def stream_opened(self, identity: str) -> None:
        """`identity` is what the peer's certificate says, or empty."""

    def stream_received(self, data: Chunk) -> None: ...
    def stream_stalled(self, stalled: bool) -> None: ...
    def stream_lost(self, cause: object) -> None: ...


def tune_for_links(sock: socket.SocketType) -> None:
    """Accepted sockets inherit this from a listener."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    keep_alive(sock)


def dial(poller: Poller, address: str, port: int) -> SocketEnd:
    """Raises OSError, or ValueError for what is no IP address."""
    sock = nonblocking_socket(socket.AF_INET6 if ip_address(address).version == 6 else socket.AF_INET)
    end = SocketEnd(poller, sock, FIN_ON_CLOSE)
    try:
        tune_for_links(sock)
        if (error := sock.connect_ex((address, port))) not in (0, errno.EINPROGRESS):
            raise OSError(error, os.strerror(error))
    except (OSError, OverflowError) as failure:
        end.reset()
        raise OSError(str(failure)) from None
    end.await_connection((address, port))
    return end


class LinkStream:
    """Owns the socket's end. It has no half-close: a peer that stops sending has ended the link."""

    __slots__ = ("_incoming", "_open", "_outgoing", "_owner", "_shutdown", "_tls", "end")
    waiting = False

    def __init__(self, owner: StreamOwner, end: SocketEnd, context: ssl.SSLContext | None, *, accepted: bool) -> None:
        self.end, end.owner = end, self
        self._owner = owner
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=accepted) if context else None
        self._open = False  # the handshake is over
        self._shutdown: asyncio.TimerHandle | None = None

    # What its owner asks for

    def write(self, data: bytes) -> None:
        if self._shutdown:
            return
        if self._tls:
            try:
                self._tls.write(data)
            except ssl.SSLError:  # the read that broke the session is about to report that
                return
            data = self._outgoing.read()
        self.end.write(data)

    def shut_down(self) -> None:
        """The loss is reported once the peer has read everything and closed. What it still sends is dropped."""
        if not self._shutdown:
            self._say_goodbye()
            self._shutdown = asyncio.get_running_loop().call_later(SHUTDOWN_TIMEOUT, self.end.fail, CLOSED)
            self.end.write_eof()
            self.end.set_reading(True)

    def close(self) -> None:
        """Cleanly, and with no report."""
        self._say_goodbye()
        self.end.owner = None
        self.end.close()

    def reset(self) -> None:
        self.end.reset()
        if self._shutdown:
            self._shutdown.cancel()

    # What the socket reports

    def connected(self, end: End) -> None:
        if self._tls:
            self._shake_hands(self._tls)
        else:
            self._open = True
            self._owner.stream_opened("")

    def received(self, end: End, data: Chunk) -> None:
        if self._shutdown:
            return
        if not (session := self._tls):
            self._owner.stream_received(data)
            return
        incoming, plain, cause = self._incoming, [], None
        incoming.write(data)
        if not self._open:
            self._shake_hands(session)
            if not self._open or end.owner is not self:
                return
        try:
            while incoming.pending:
                if not (record := session.read(_LARGEST_RECORD)):
                    cause = CLOSED
                    break
                plain.append(record)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            cause = TlsFailure(tls.describe_error(error))
        if plain:
            self._owner.stream_received(b"".join(plain))
        if cause:
            self.end.fail(cause)

    def half_closed(self, end: End) -> None:
        self.end.fail(CLOSED)

    def lost(self, end: End, cause: object) -> None:
        self.reset()
        self._owner.stream_lost(cause)

    def adjust_flow(self) -> None:
        self._owner.stream_stalled(self.end.stalled)

    def signalled(self, link: Link, kind: FrameKind, payload: bytes) -> None:
        """A socket has no frames."""

    # TLS

    def _shake_hands(self, session: ssl.SSLObject) -> None:
        try:
            session.do_handshake()
        except ssl.SSLWantReadError:
            self._flush()
        except ssl.SSLError as error:
            self.close()  # the alert tells the peer why
            self._owner.stream_lost(TlsFailure(tls.describe_error(error)))
        else:
            self._flush()
            self._open = True
            self._owner.stream_opened(tls.identity(session.getpeercert()))

    def _say_goodbye(self) -> None:
        if self._tls and self._open:
            with suppress(ssl.SSLError):  # it does not wait for the peer's answer
                self._tls.unwrap()
        self._flush()

    def _flush(self) -> None:
        if self._outgoing.pending:
            self.end.write(self._outgoing.read())
