"""Plain TCP ends, to clients, to the app and under the links.

They are not asyncio transports. A transport whose write fails drops what the peer had sent, such as the 413 that
explains the failure. uvloop's can report a reset as a clean close. And neither lets the gate bound a turn of its loop.
"""

import asyncio
import errno
import mmap
import os
import select
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

from tenure.agent.gate import system
from tenure.agent.gate.core.frames import Address
from tenure.agent.gate.core.interfaces import EARLY_BYTES, EndOwner
from tenure.agent.gate.protocols.base import Chunk
from tenure.common import clock
from tenure.common.backoff import backoff

EVENTS_PER_TURN = 128  # the kernel serves ready sockets in rotation, so timers and listeners get their turn between
LONE_WAKEUPS = 32  # a socket that has woken the thread this often by itself is handed to the event loop
MAX_ON_LOOP = 16  # the event loop serves all of its ready sockets in each turn, so it gets only a few
LARGEST_READ = 256 * 1024
SEND_TIMEOUT = 60.0  # for a peer that takes none of the last bytes before a reset
RESET_ON_CLOSE, FIN_ON_CLOSE = struct.pack("ii", 1, 0), struct.pack("ii", 0, 0)  # values of SO_LINGER
_NO_WAIT = int(socket.MSG_DONTWAIT)  # saves the call that would make each accepted socket non-blocking
_READABLE, _WRITABLE = select.POLLIN, select.POLLOUT  # epoll uses the same bits


def keep_alive(sock: socket.SocketType) -> None:
    """Has the kernel close a connection whose peer has vanished. Accepted sockets inherit this from a listener."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in system.KEEPALIVE_TIMING:
        sock.setsockopt(socket.IPPROTO_TCP, option, value)


def is_readable(fd: int) -> bool:
    poll = select.poll()
    poll.register(fd, _READABLE)
    return bool(poll.poll(0))


class Poller:
    """Watches all sockets of the gates, and holds the one buffer into which they read.

    A slow reader pins the last chunk that was read for it, so chunks shrink as slow readers grow in number.

    The event loop watches `epoll`, which costs one more system call in each turn. Many busy sockets share that cost,
    but a lone client would pay it at every read. So the loop itself watches the few sockets that often wake it alone.
    """

    def __init__(self, memory_share: float) -> None:
        self.epoll = system.Epoll()
        self.sockets: dict[int, SocketEnd] = {}
        self.buffer = memoryview(mmap.mmap(-1, LARGEST_READ))  # its pages cost nothing until they are used
        self.read_size = LARGEST_READ
        self._memory_share = memory_share
        self._stalled = 0
        self.on_loop: dict[SocketEnd, None] = {}  # the oldest first

    def close(self) -> None:
        for end in list(self.sockets.values()):
            end.reset()

    def count_stalled(self, change: int) -> None:
        self._stalled += change
        crowd = self._stalled / self._memory_share
        self.read_size = LARGEST_READ if crowd < 64 else 32 * 1024 if crowd < 512 else 4096

    def turn(self) -> None:
        """Called by the event loop whenever `epoll` is readable."""
        sockets, ready = self.sockets, self.epoll.poll(0, EVENTS_PER_TURN)
        for fd, events in ready:
            if end := sockets.get(fd):
                end.ready(events)
        if len(ready) == 1 and end:
            end.lone_wakeups += 1
            if end.lone_wakeups == LONE_WAKEUPS:
                end.move_to_loop()
                if len(self.on_loop) > MAX_ON_LOOP:
                    next(iter(self.on_loop)).move_off_loop()


class SocketEnd:
    """An `End` on a socket. It tolerates an event that was meant for an earlier socket with its descriptor."""

    __slots__ = (
        *("_after_sending", "_dialing", "_events", "_fd", "_on_released", "_pending", "_poller", "_reading", "_sock"),
        *("_linger", "connected", "eof", "lone_wakeups", "owner", "stalled"),
    )

    def __init__(
        self, poller: Poller, sock: socket.SocketType, linger: bytes, on_released: Callable[[], object] | None = None
    ) -> None:
        """`linger` is the socket's SO_LINGER. `on_released` is called if it closes and its port is free at once."""
        self.owner: EndOwner | None = None
        self.connected = True
        self.eof = False
        self.stalled = False
        self.lone_wakeups = 0
        self._poller = poller
        self._sock = sock
        self._linger = linger
        self._fd = sock.fileno()  # -1 once it is closed
        self._on_released = on_released
        self._dialing: Address | None = None
        self._reading = True
        self._events = 0  # those for which it is registered
        self._pending = b""  # what the kernel has not taken yet
        self._after_sending: Callable[[], object] | None = None
        poller.sockets[self._fd] = self

    def start(self) -> None:
        """Begins to read, unless the owner has paused or closed it meanwhile."""
        self._register()

    def await_connection(self, address: Address) -> None:
        """For a socket whose connect is under way."""
        self.connected, self._dialing = False, address
        self._register()

    def fail(self, cause: object) -> None:
        """Resets it, and tells the owner."""
        owner = self.owner
        self.reset()
        if owner:
            owner.lost(self, cause)

    def addresses(self) -> tuple[Address | None, Address | None]:
        try:
            return self._sock.getpeername()[:2], self._sock.getsockname()[:2]
        except OSError:  # the client has reset the connection already
            return None, None

    # Reading

    def ready(self, events: int) -> None:
        if self._dialing:
            self._finish_connecting(self._dialing)
            return
        if self._pending and events != _READABLE:
            self._send_pending()
        if events != _WRITABLE and self._events & _READABLE:
            self._read()

    def _read(self) -> None:
        if not (owner := self.owner):
            return
        poller = self._poller
        try:
            count = self._sock.recv_into(poller.buffer, EARLY_BYTES if owner.waiting else poller.read_size, _NO_WAIT)
        except BlockingIOError:
            return
        except OSError as error:
            self.fail(error)
            return
        if count:
            owner.received(self, poller.buffer[:count])
        else:
            self.eof = True
            owner.half_closed(self)
            self._register()

    def move_to_loop(self) -> None:
        """Has the event loop report input, for as long as the socket waits for nothing else."""
        self.lone_wakeups = 0
        if self._events == _READABLE and self not in self._poller.on_loop:
            self._poller.on_loop[self] = None
            # The poller still reports errors. libuv reports one only once, though input may be left to read before it.
            self._poller.epoll.modify(self._fd, 0)
            asyncio.get_running_loop().add_reader(self._fd, self._read)

    def move_off_loop(self) -> None:
        del self._poller.on_loop[self]
        asyncio.get_running_loop().remove_reader(self._fd)
        self._poller.epoll.modify(self._fd, self._events)

    def set_reading(self, reading: bool) -> None:
        if reading != self._reading:
            self._reading = reading
            self._register()

    def has_unread(self) -> bool:
        return self._fd >= 0 and not self.eof and is_readable(self._fd)

    def _finish_connecting(self, address: Address) -> None:
        error = self._sock.connect_ex(address)  # a second call says how the first has ended
        if error in (0, errno.EISCONN):
            self.connected, self._dialing = True, None
            self._register()
            if self.owner:
                self.owner.connected(self)
        elif error != errno.EALREADY:
            self.fail(os.strerror(error))

    def _register(self) -> None:
        if self._fd < 0:
            return
        if self._dialing:
            events = _WRITABLE
        else:
            events = (_READABLE if self._reading and not self.eof else 0) | (_WRITABLE if self._pending else 0)
        if events == self._events:
            return
        if self in self._poller.on_loop:
            self.move_off_loop()
        epoll = self._poller.epoll
        if not events:
            epoll.unregister(self._fd)  # or it would still report a reset, at every turn
        elif self._events:
            epoll.modify(self._fd, events)
        else:
            epoll.register(self._fd, events)
        self._events = events

    # Writing

    def write(self, data: Chunk) -> None:
        if self.stalled:
            self._pending += data
            return
        try:
            sent = self._sock.send(data, _NO_WAIT)
        except BlockingIOError:
            sent = 0
        except OSError as error:
            self._write_failed(error)
            return
        if sent < len(data):
            self._pending = bytes(data[sent:])
            self._register()
            self._set_stalled(True)

    def write_eof(self) -> None:
        if self._pending:
            self._after_sending = self.write_eof
            return
        try:  # noqa: SIM105 (contextlib.suppress is slow, and this runs for each connection)
            self._sock.shutdown(socket.SHUT_WR)
        except OSError:  # the peer has reset the connection, which the next read reports
            pass

    def _send_pending(self) -> None:
        try:
            self._pending = self._pending[self._sock.send(self._pending, _NO_WAIT) :]
        except BlockingIOError:
            return
        except OSError as error:
            self._write_failed(error)
            return
        if not self._pending:
            self._register()
            self._set_stalled(False)
            after_sending, self._after_sending = self._after_sending, None
            if after_sending:
                after_sending()

    def _set_stalled(self, stalled: bool) -> None:
        if stalled != self.stalled:
            self.stalled = stalled
            self._poller.count_stalled(1 if stalled else -1)
            if self.owner:
                self.owner.adjust_flow()

    def _write_failed(self, error: OSError) -> None:
        """The write has taken the socket's error, so from now on a read cannot tell a reset from a clean close."""
        if self._poller.sockets.pop(self._fd, None):  # no more events
            self._pending, self._after_sending, self._reading = b"", None, False
            self._register()
            asyncio.get_running_loop().call_soon(self._read_last_bytes, error)

    def _read_last_bytes(self, error: OSError) -> None:
        """Gives the owner what the peer sent before it went, up to one large read, and then the loss."""
        if self.owner and not self.eof:
            with suppress(OSError):
                if data := self._sock.recv(LARGEST_READ, _NO_WAIT):
                    self.owner.received(self, data)
                # Linux gives EPIPE, and not ECONNRESET, if the peer had closed cleanly before its reset.
                if self.owner and error.errno == errno.EPIPE and not self._sock.recv(1, _NO_WAIT):
                    self.eof = True
                    self.owner.half_closed(self)
        self.fail(error)

    # Closing

    def close(self) -> None:
        self._reading = False
        if self._pending:
            self._after_sending = lambda: self._finish(FIN_ON_CLOSE)
            self._register()
        else:
            self._release(FIN_ON_CLOSE)

    def reset_when_sent(self) -> None:
        self.set_reading(False)
        if self._unacknowledged():
            self._await_acknowledgement(0, 0, clock.now())
        else:
            self.reset()

    def reset(self) -> None:
        self._release(RESET_ON_CLOSE)

    def _unacknowledged(self) -> int:
        """How many of the bytes that were written can still reach the peer."""
        if self._fd < 0 or self._sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            return 0
        return system.unacknowledged_bytes(self._sock) + len(self._pending)

    def _await_acknowledgement(self, checks: int, before: int, progressed_at: float) -> None:
        """The kernel has no event for this, so it is polled."""
        left, now = self._unacknowledged(), clock.now()
        if left != before:
            progressed_at = now
        if checks and (not left or now >= progressed_at + SEND_TIMEOUT):
            self._finish(RESET_ON_CLOSE)
        else:
            delay = backoff(checks + 1, 0.002, 0.5)
            asyncio.get_running_loop().call_later(delay, self._await_acknowledgement, checks + 1, left, progressed_at)

    def _finish(self, linger: bytes) -> None:
        owner = self.owner
        self._release(linger)
        if owner:
            owner.lost(self, "closed")

    def _release(self, linger: bytes) -> None:
        self.owner = None
        if self._fd < 0:
            return
        self._set_stalled(False)
        if self in self._poller.on_loop:
            self.move_off_loop()
        self._poller.sockets.pop(self._fd, None)
        if linger is not self._linger:
            try:  # noqa: SIM105 (as in `write_eof`)
                self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            except OSError:  # macOS refuses it once the connection has ended
                pass
        self._sock.close()
        self._fd, self._events, self._pending, self._after_sending, self.connected = -1, 0, b"", None, False
        if self._on_released and (self.eof or linger is RESET_ON_CLOSE):
            self._on_released()
