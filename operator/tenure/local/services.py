"""A local port for each port of a Service. It does kube-proxy's work: each connection goes to one member."""

import asyncio
import socket
import struct
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress

from tenure.local.ports import HOST, is_free

MAX_CONNECTIONS = 1024  # on one port; more are reset
_CHUNK = 64 * 1024
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)

Destinations = Callable[[], Awaitable[Sequence[tuple[str, int]]]]  # gives addresses and ports


def listen(service_port: int | None, avoid: Collection[int]) -> socket.socket:
    """On the Service's own number, or 8000 more if that needs root. On any free port if it is taken, or with None."""
    wanted = service_port and (service_port if service_port >= 1024 else service_port + 8000)
    sock = socket.create_server((HOST, wanted if wanted and wanted not in avoid and is_free(wanted) else 0))
    sock.setblocking(False)
    return sock


async def serve(listener: socket.socket, destinations: Destinations) -> None:
    """Until cancelled. Each connection goes to the first of `destinations()` that accepts it."""
    loop = asyncio.get_running_loop()
    connections: set[asyncio.Task[None]] = set()
    async with asyncio.TaskGroup() as tasks:
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError:  # out of files, or the client has gone
                await asyncio.sleep(0.1)
                continue
            candidates = await destinations() if len(connections) < MAX_CONNECTIONS else ()
            connections.add(task := tasks.create_task(_carry(client, candidates)))
            task.add_done_callback(connections.discard)


async def _carry(client: socket.socket, candidates: Sequence[tuple[str, int]]) -> None:
    with client:
        for candidate in candidates:
            with suppress(OSError), socket.socket() as member:
                member.setblocking(False)
                await asyncio.get_running_loop().sock_connect(member, candidate)
                broken: set[socket.socket] = set()
                try:
                    async with asyncio.TaskGroup() as directions:
                        directions.create_task(_copy(client, member, broken))
                        directions.create_task(_copy(member, client, broken))
                except* OSError:  # a reset must not reach the other side as the clean end of an answer
                    _reset_on_close(member)
                    _reset_on_close(client)
                return
        _reset_on_close(client)


async def _copy(source: socket.socket, sink: socket.socket, broken: set[socket.socket]) -> None:
    """Raises OSError only if a read fails. After a failed write, the other direction may still have an answer."""
    loop = asyncio.get_running_loop()
    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while data := await loop.sock_recv(source, _CHUNK):
        try:
            await loop.sock_sendall(sink, data)
        except OSError:
            broken.add(sink)
            _reset_on_close(source)
            return
    if source in broken:  # the failed write took the socket's error, so its reset was read as a clean end
        raise ConnectionResetError
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def _reset_on_close(sock: socket.socket) -> None:
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
