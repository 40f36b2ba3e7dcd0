"""The link over which a member forwards one connection to the leader.

Each frame is a kind (one byte), a length (four) and a payload. Frames, and not the bare stream, because TLS
as asyncio offers it has no half-close, and because the leader must be able to give a connection back.

    member                          leader
    HELLO (names the tenure)  ->
                              <-    READY     it leads, and its app has accepted
    DATA, END                 <->   DATA, END
                              <-    TAKEN     something has passed; DATA and END say so too
                              <-    RETURNED  in place of READY or TAKEN: nothing has reached the app

The member sends nothing before READY, and keeps what it sent until TAKEN. So it can always try elsewhere,
except when a link breaks between those two, since the app may then have acted.
"""

import struct
from enum import IntEnum
from ipaddress import ip_address
from typing import Protocol

from tenure import clock
from tenure.agent.ends import Buffers, End, Owner
from tenure.agent.settings import PortNumber
from tenure.election.records import Value

MAX_DATA = 64 * 1024
MAX_CONTROL = 2048
HANDSHAKE_TIMEOUT = 5.0
# TLS that is shut down by force loses what a slow client has yet to read.
SHUTDOWN_TIMEOUT = 600.0
# A link has no use for a large window, and each read from it costs memory while its client is slow.
RECEIVE_BUFFER = 64 * 1024
TENURE_OVER = b"that tenure is over"

_HEADER = struct.Struct("!BI")

Address = tuple[str, PortNumber]


class Frame(IntEnum):
    HELLO = 1
    READY = 2
    TAKEN = 3
    RETURNED = 4
    DATA = 5
    END = 6


class Hello(Value, frozen=True, kw_only=True):
    group: str  # the key prefix, which holds the group's UID
    election: str
    port: str
    uid: str  # of the member that is meant: its address may have passed to another pod
    token: int
    client: Address | None = None
    dialed: Address | None = None


def proxy_header(client: Address | None, dialed: Address | None) -> bytes:
    """Version 1 of the PROXY protocol. Raises ValueError for what is not an address."""
    if client is None or dialed is None:
        return b"PROXY UNKNOWN\r\n"
    source, target = (ip_address(host.partition("%")[0]) for host, _ in (client, dialed))
    return f"PROXY TCP{source.version} {source} {target} {client[1]} {dialed[1]}\r\n".encode()


class LinkOwner(Owner, Protocol):
    def signalled(self, link: "Link", frame: Frame, payload: bytes) -> None: ...


class Link(End):
    __slots__ = ("_ended", "_input", "heard_at")
    owner: LinkOwner | None
    WRITE_BUFFER = 16 * 1024  # TLS counts each write as buffered for a moment

    def __init__(self, buffers: Buffers, owner: LinkOwner) -> None:
        super().__init__(buffers, owner)
        self.heard_at = 0.0
        self._input = bytearray()
        self._ended = False

    def send(self, frame: Frame, payload: bytes = b"") -> None:
        if not self.gone and not self.transport.is_closing():
            super().write(_HEADER.pack(frame, len(payload)) + payload)

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), MAX_DATA):
            self.send(Frame.DATA, data[start : start + MAX_DATA])

    def write_eof(self) -> None:
        if not self._ended:
            self._ended = True
            self.send(Frame.END)

    def close(self) -> None:
        self.write_eof()  # without it, the other side takes the close for a reset
        self.set_reading(True)  # or the peer's answer to the TLS shutdown would never be read
        super().close()

    def eof_received(self) -> None:
        pass

    def data_received(self, data: bytes) -> None:
        self.heard_at = clock.now()
        self._input += data
        while self.owner and len(self._input) >= _HEADER.size:
            kind, size = _HEADER.unpack_from(self._input)
            if not Frame.HELLO <= kind <= Frame.END or size > (MAX_DATA if kind == Frame.DATA else MAX_CONTROL):
                self.transport.abort()
                break
            if len(self._input) < (end := _HEADER.size + size):
                return
            payload = bytes(self._input[_HEADER.size : end])
            del self._input[:end]
            if kind == Frame.DATA:
                self.owner.received(self, payload)
            elif kind == Frame.END:
                self.eof = True
                self.owner.finished(self)
            else:
                self.owner.signalled(self, Frame(kind), payload)
        if not self.owner:
            self._input.clear()
