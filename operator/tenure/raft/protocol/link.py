"""One connection that carries frames, and how to make one."""

import asyncio
import logging
import socket
import ssl
import sys
import time
from collections.abc import Callable
from math import inf
from typing import cast

from tenure.common import tls
from tenure.raft.protocol import wire

log = logging.getLogger(__name__)

CONNECT_TIMEOUT = 1.0
HANDSHAKE_TIMEOUT = 5.0
MAX_UNSENT_BYTES = 8 * 1024 * 1024
DEAD_AFTER_MS = 3500  # with nothing acknowledged by the other side's kernel
_FLUSH_BYTES = 64 * 1024


class RaftConnection(asyncio.Protocol):
    """Frames sent in one turn of the loop go out in one write. It ends when the other side's certificate does."""

    def __init__(
        self, on_frame: "Callable[[RaftConnection, wire.Frame], None]", on_close: "Callable[[RaftConnection], None]"
    ) -> None:
        self.on_frame, self.on_close = on_frame, on_close
        self.on_drain: Callable[[], None] | None = None  # if set, nothing is read while the other side is not reading
        self.identity: str | None = None  # None without TLS
        self.node = ""
        self.endpoint: wire.Endpoint = ("", 0)
        self.expires_at = inf  # Unix time
        self.closed = self.congested = False
        self.superseded = False  # a newer connection to the same place has been made
        self.cause = "the connection was closed"
        self._loop = asyncio.get_running_loop()
        self._decoder = wire.Decoder()
        self._out = bytearray()
        self._receiving = self._held = False
        self._expiry: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.endpoint = (transport.get_extra_info("peername") or self.endpoint)[:2]
        if certificate := transport.get_extra_info("peercert"):
            self.identity = tls.identity(certificate)
            self.expires_at = ssl.cert_time_to_seconds(certificate["notAfter"])
            self._expiry = self._loop.call_later(self.expires_at - time.time(), self.close, "its certificate expired")

    def data_received(self, data: bytes) -> None:
        self._decoder.feed(data)
        self._receiving = True
        try:
            while self._is_reading() and (frame := self._decoder.next()):
                self.on_frame(self, frame)
        except wire.Junk as error:
            log.debug("dropped %s: %s", wire.format_address(self.endpoint), error)
            self.close(str(error))
        finally:
            self._receiving = False
        self.flush()

    @property
    def frame_bytes(self) -> int:
        """The size of the frame that `on_frame` was last given."""
        return self._decoder.frame_bytes

    def hold(self) -> None:
        """Reads no more frames until `release`."""
        self._held = True
        if not self.closed:
            self._transport.pause_reading()

    def release(self) -> None:
        self._held = False
        self._read_on()

    def send(self, frame: wire.Frame) -> None:
        if self.closed:
            return
        if not self._out and not self._receiving:
            self._loop.call_soon(self.flush)
        self._out += wire.encode(frame)
        if len(self._out) > _FLUSH_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._out and not self.closed and not self._transport.is_closing():
            data, self._out = self._out, bytearray()
            self._transport.write(data)
            if self.congested and self._transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
                self._loop.call_soon(self.close, "it does not read")

    def pause_writing(self) -> None:
        self.congested = True
        if self.on_drain:
            self._transport.pause_reading()

    def resume_writing(self) -> None:
        self.congested = False
        if self.on_drain:
            self._loop.call_soon(self._resume, self.on_drain)

    def _resume(self, on_drain: Callable[[], None]) -> None:
        if not (self.closed or self.congested):
            on_drain()
            self._read_on()

    def _is_reading(self) -> bool:
        return not (self.closed or self._held or (self.congested and self.on_drain))

    def _read_on(self) -> None:
        # The frames that have already come go first. If they stop the reading again, no more pile up behind them.
        self.data_received(b"")
        if self._is_reading() and not self._transport.is_closing():
            self._transport.resume_reading()

    def close(self, cause: str = "") -> None:
        if not self.closed:
            self.cause = cause or self.cause
            self.flush()
            self._ended()
            self._transport.close()
            # Closing waits for the other side, which may be gone.
            self._loop.call_later(1.0, self._transport.abort)

    def connection_lost(self, error: Exception | None) -> None:
        if not self.closed:
            self.cause = describe(error) if error else self.cause
            self._ended()

    def _ended(self) -> None:
        self.closed = True
        if self._expiry:
            self._expiry.cancel()
        self.on_close(self)


def tune(connection: socket.socket) -> None:
    """The kernel notices a dead peer, so an idle connection costs this process nothing."""
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 2)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, DEAD_AFTER_MS)


def describe(error: BaseException) -> str:
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    return "timed out" if isinstance(error, TimeoutError) else tls.describe_error(error)


async def dial(
    endpoint: wire.Endpoint,
    credentials: tls.Credentials | None,
    hello: wire.Hello,
    on_open: Callable[[RaftConnection], None],
    source: str | None = None,
) -> RaftConnection:
    """Connect to a node at an IP address. `on_open` sets the link's callbacks. Raises OSError."""
    loop = asyncio.get_running_loop()
    failure: asyncio.Future[str | None] = loop.create_future()

    def on_close(link: RaftConnection) -> None:
        if not failure.done():
            failure.set_result(f"{link.cause} before its greeting: does it accept these credentials?")

    def on_frame(link: RaftConnection, frame: wire.Frame) -> None:
        if failure.done():
            return
        if isinstance(frame, wire.Welcome):
            link.node = frame.node
            link.expires_at = min(link.expires_at, time.time() + (frame.expires_in or inf))
            failure.set_result(None)
            on_open(link)
        else:
            failure.set_result(frame.reason if isinstance(frame, wire.Failed) else "it is not a Tenure node")

    context = credentials.client() if credentials else None
    connection = socket.socket(socket.AF_INET6 if ":" in endpoint[0] else socket.AF_INET)
    try:
        tune(connection)
        if source:
            connection.bind((source, 0))
        async with asyncio.timeout(CONNECT_TIMEOUT):
            await loop.sock_connect(connection, endpoint)
    except BaseException:
        connection.close()
        raise
    async with asyncio.timeout(HANDSHAKE_TIMEOUT):
        _, link = await loop.create_connection(
            lambda: RaftConnection(on_frame, on_close),
            sock=connection,
            ssl=context,
            server_hostname="" if context else None,
        )
        try:
            # The same CA signs for groups, and their certificates can serve too.
            if context and link.identity != tls.NODE:
                raise ConnectionError("its certificate is not a node's")
            link.send(hello)
            if cause := await failure:
                raise ConnectionError(cause)
        except BaseException:
            link.close()
            raise
    return link
