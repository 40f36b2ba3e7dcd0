"""Whether the app listens on a port, found without connecting to it.

Servers take a connection that sends nothing for a fault. Many log each one, and MariaDB and MySQL block the address
after a hundred, which is the address that the gate's own connections come from. So the agent asks the kernel for its
listening sockets, as `ss -l` does; see sock_diag(7). That needs no privilege. /proc/net/tcp has the same list, but
reading it walks the node's whole table of connections, which takes milliseconds.
"""

import asyncio
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address

from tenure.agent.health.verdict import Failure

_AF_NETLINK, _NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY = 16, 4, 20
_REQUEST_A_DUMP = 0x301
_LISTEN_STATE = 1 << 10
_V6_ONLY_ATTRIBUTE = 11
_HEADER = struct.Struct("=IHH8x")  # length, type, flags
_REQUEST = struct.Struct("=BB2xI2s46x")  # family, protocol, states, port
_SOCKET = struct.Struct("=4x2s2x16s32xII4xI")  # port, address, connections in the accept queue, backlog, inode
_ATTRIBUTE = struct.Struct("=HH")  # length, type

_CONNECT_TIMEOUT = 0.2  # the kernel answers a connect to its own address at once


@dataclass(frozen=True, slots=True)
class ListeningSocket:
    address: IPv4Address | IPv6Address
    port: int
    takes_ipv4: bool
    queued: int  # connections that wait for the app to accept them
    full: bool  # its accept queue has no room, so new clients get no answer
    inode: int  # tells it from an earlier socket on the same port

    def serves(self, host: IPv4Address | IPv6Address) -> bool:
        has_family = self.takes_ipv4 if host.version == 4 else self.address.version == 6
        return has_family and (self.address == host or self.address.is_unspecified)


def refused(port: int) -> Failure:
    return Failure(f"its app does not accept connections on port {port}", certain=True)


async def is_closed(host: str, port: int) -> bool:
    """Whether a connection to the port would be refused."""
    if _serving(host, port):
        return False
    # No server sees a connect to a closed port. It settles the matter where the kernel lists nothing, as in a sandbox.
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, host, port)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    transport.close()
    return False


def is_full(host: str, port: int) -> bool:
    """Whether a connection to the port would time out, because the app has let its accept queue fill up."""
    sockets = _serving(host, port)
    return bool(sockets) and all(each.full for each in sockets)


def has_queue(host: str, port: int) -> bool:
    """Whether connections to the port are waiting for the app to accept them."""
    return any(each.queued for each in _serving(host, port))


def listening_sockets(port: int = 0) -> list[ListeningSocket]:
    """This network namespace's listening TCP sockets on one port, or on any. Empty if the kernel does not tell."""
    found: list[ListeningSocket] = []
    with suppress(OSError), socket.socket(_AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.setblocking(False)  # the kernel makes each answer within the call that asks for it
        for family in (socket.AF_INET, socket.AF_INET6):
            request = _REQUEST.pack(family, socket.IPPROTO_TCP, _LISTEN_STATE, port.to_bytes(2))
            kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _REQUEST_A_DUMP) + request)
            found += (_parse(family, message) for message in _messages(kernel))
    return found


def _serving(host: str, port: int) -> list[ListeningSocket]:
    return [each for each in listening_sockets(port) if each.port == port and each.serves(ip_address(host))]


def _messages(kernel: socket.socket) -> Iterator[bytes]:
    """The body of each message of one dump. A message of another type ends it."""
    while True:
        for kind, body in _records(kernel.recv(32_768), _HEADER):
            if kind != _SOCK_DIAG_BY_FAMILY:
                return
            yield body


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """The type and body of netlink's messages or attributes. Each starts with its length, and is padded to 4 bytes."""
    while data:
        length, kind, *_ = header.unpack_from(data)
        yield kind, data[header.size : length]
        data = data[(length + 3) & ~3 :]


def _parse(family: int, message: bytes) -> ListeningSocket:
    port, packed, queued, backlog, inode = _SOCKET.unpack_from(message)
    address: IPv4Address | IPv6Address = IPv4Address(packed[:4])
    if family == socket.AF_INET6:
        address = IPv6Address(packed).ipv4_mapped or IPv6Address(packed)
    v6_only = (_V6_ONLY_ATTRIBUTE, b"\x01") in _records(message[_SOCKET.size :], _ATTRIBUTE)
    return ListeningSocket(address, int.from_bytes(port), not v6_only, queued, queued > backlog, inode)
