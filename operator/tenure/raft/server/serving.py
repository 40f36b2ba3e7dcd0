"""A node on the network: it accepts connections, keeps its own to its peers, and hands over when it stops."""

import asyncio
import logging
import socket
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from math import inf
from pathlib import Path

from tenure.common import clock, tls
from tenure.raft.core.machine import Result
from tenure.raft.core.messages import Header, Message, RaftMember
from tenure.raft.protocol import wire
from tenure.raft.protocol.link import HANDSHAKE_TIMEOUT, RaftConnection, describe, tune
from tenure.raft.protocol.pool import NodePool
from tenure.raft.server import access
from tenure.raft.server.node import Node
from tenure.raft.server.service import ClientService
from tenure.raft.server.storage import Storage

log = logging.getLogger(__name__)

MAX_PEER_CONNECTIONS = 1024
MAX_HANDSHAKES = 256  # one more drops the oldest from the address that has the most
HANDOVER_TIMEOUT = 2.0


class RaftServer:
    """Connects one `Node` to its peers and its clients."""

    def __init__(self, disk: Storage, address: str, credentials: tls.Credentials | None, source: str | None) -> None:
        self.failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._context = credentials.server() if credentials else None
        self._port = wire.parse_address(address)[1]
        self.node = Node(disk, address, self._fail)
        self.service = ClientService(self.node)
        self._pool = NodePool(credentials, self._hello, self._from_peer, self._peer_changed, self._missing, source)
        self._peers: dict[str, list[RaftConnection]] = {}  # the newest is last
        self._others: tuple[wire.Endpoint, ...] = ()
        self._id = self.node.core.ballot.node
        self._members: tuple[RaftMember, ...] = ()
        self._handshakes: dict[asyncio.Task[None], str] = {}  # with the address that each came from

    async def accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                connection, (source, *_) = await loop.sock_accept(listener)
            except OSError as error:
                log.warning("cannot accept a connection: %s", describe(error))
                await asyncio.sleep(0.5)
                continue
            if len(self._handshakes) >= MAX_HANDSHAKES:
                [(busiest, _)] = Counter(self._handshakes.values()).most_common(1)
                oldest = next(task for task, other in self._handshakes.items() if other == busiest)
                del self._handshakes[oldest]
                oldest.cancel()
            task = loop.create_task(self._greet(connection))
            self._handshakes[task] = source
            task.add_done_callback(lambda done: self._handshakes.pop(done, None))
            await asyncio.sleep(0)

    async def hand_over(self) -> None:
        """If this node leads, hands over and waits until the successor leads, since it may need this node's vote."""
        core, deadline = self.node.core, clock.now() + HANDOVER_TIMEOUT
        core.retire()
        led = core.leading is not None
        while led and not core.following and clock.now() < deadline:
            if core.leading and not core.transfer(clock.now()):
                return
            self.node.step_soon()
            await asyncio.sleep(0.005)

    async def close(self) -> None:
        self.node.stop()
        for task in list(self._handshakes):
            task.cancel()
        self._close_links()
        await self._pool.close()

    # What the node tells us.

    def send(self, message: Message) -> None:
        if links := self._peers.get(message.to):
            links[-1].send(message)
            links[-1].flush()

    def applied(self, index: int, term: int, result: Result, changed: list[str]) -> None:
        self.service.applied(index, term, result, changed)

    def read(self, token: object, allowed: bool) -> None:
        self.service.read(token, allowed)

    def stepped(self) -> None:
        core = self.node.core
        if core.ballot.node != self._id:
            self._id = core.ballot.node
            for link in [link for links in self._peers.values() for link in links]:
                link.close()
        if core.log.members is not self._members:
            self._members = core.log.members
            self._list_others()
        self.service.stepped(self._others)

    # Peers. Whichever side dialled a connection, both use it, so one that knows the other's address is enough.

    def _hello(self) -> wire.Hello:
        return wire.Hello(wire.VERSION, self._id, self._port)

    def _absent(self) -> list[RaftMember]:
        return [member for member in self._members if member.id != self._id and member.id not in self._peers]

    def _missing(self) -> list[wire.Endpoint]:
        return [wire.parse_address(member.address) for member in self._absent() if member.address != self.node.address]

    def _from_peer(self, link: RaftConnection, frame: wire.Frame) -> None:
        if not isinstance(frame, Header) or frame.sender != link.node:
            raise wire.Junk("a peer may send only Raft messages of its own")
        self.node.receive(frame)

    def _peer_changed(self, link: RaftConnection) -> None:
        links = [other for other in self._peers.pop(link.node, ()) if other is not link]
        if links := links if link.closed else [*links, link]:
            self._peers[link.node] = links
        self._list_others()
        self.node.step_soon()

    def _list_others(self) -> None:
        self._others = tuple(self._peers[m.id][-1].endpoint for m in self._members if m.id in self._peers)
        self._pool.search()

    # Connections that others dial.

    async def _greet(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        over = asyncio.Event()

        def on_frame(link: RaftConnection, frame: wire.Frame) -> None:
            self._admit(link, frame)
            over.set()

        link, connected = RaftConnection(on_frame, lambda _: over.set()), False
        try:
            tune(connection)
            async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                # With TLS, uvloop returns a protocol of its own from this, not ours.
                await loop.connect_accepted_socket(lambda: link, connection, ssl=self._context)
                connected = True
                await over.wait()
        except OSError as error:
            self.service.counts["bad_handshake"] += 1
            log.debug("a handshake failed: %s", describe(error))
        finally:
            if connected and not over.is_set():
                link.close()

    def _admit(self, link: RaftConnection, hello: wire.Frame) -> None:
        if not isinstance(hello, wire.Hello):
            raise wire.Junk("the first frame is not a greeting")
        if fault := self._admission_fault(link.identity, hello):
            link.send(wire.Failed(0, wire.Code.REFUSED, fault))
            link.close()
            return
        link.send(wire.Welcome(self._id, link.expires_at - time.time() if link.expires_at < inf else None))
        if hello.node:
            link.node, link.endpoint = hello.node, (link.endpoint[0].removeprefix("::ffff:"), hello.port)
            link.on_frame, link.on_close = self._from_peer, self._peer_changed
            self._peer_changed(link)
        else:
            link.on_frame, link.on_close = self._from_client, self.service.close
            self.service.open(link)

    def _admission_fault(self, identity: str | None, hello: wire.Hello) -> str | None:
        if hello.version != wire.VERSION:
            return f"it speaks version {wire.VERSION} of the protocol, not {hello.version}"
        if not access.is_known(identity):
            return "the certificate names no identity that it knows"
        if hello.node:
            if sum(map(len, self._peers.values())) >= MAX_PEER_CONNECTIONS:
                return f"it has reached its limit of {MAX_PEER_CONNECTIONS} connections from peers"
            return None if access.may_be_peer(identity) else "this credential may not speak as a Raft peer"
        return self.service.connection_fault(identity)

    def _from_client(self, link: RaftConnection, frame: wire.Frame) -> None:
        self.service.handle(link, frame)
        if isinstance(frame, wire.AdminRequest) and access.may_administer(link.identity):
            for member in self._absent():
                if member.address in frame.hints and member.address != self.node.address:
                    self._pool.learn(frame.hints[member.address])

    def _close_links(self) -> None:
        for link in [*self.service.sessions, *(link for links in self._peers.values() for link in links)]:
            link.close()

    def _fail(self, error: Exception) -> None:
        if not self.failure.done():
            self.failure.set_result(error)


def _listen(host: str | None, port: int) -> socket.socket:
    if host is None and socket.has_dualstack_ipv6():
        listener = socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=1024)
    else:
        family = socket.AF_INET6 if host and ":" in host else socket.AF_INET
        listener = socket.create_server((host or "", port), family=family, backlog=1024)
    listener.setblocking(False)
    return listener


@asynccontextmanager
async def serve(
    data: Path, host: str | None, port: int, address: str | None = None, credentials: Path | None = None
) -> AsyncIterator[RaftServer]:
    """Runs a node during the block. Raises StorageError or OSError if it cannot start.

    `address` is how others reach it; by default, where it listens. The block should end once `failure` is set.
    """
    disk = await asyncio.to_thread(Storage, data)
    try:
        with _listen(host, port) as listener:
            address = address or wire.format_address(listener.getsockname()[:2])
            source = host if host not in ("0.0.0.0", "::") else None
            server = RaftServer(disk, address, tls.Credentials(credentials) if credentials else None, source)
            server.node.start(server)
            accepting = asyncio.create_task(server.accept(listener))
            try:
                yield server
                await server.hand_over()
            finally:
                accepting.cancel()
                await server.close()
                await asyncio.wait([accepting])
    finally:
        await asyncio.to_thread(disk.close, 1.0)


@asynccontextmanager
async def single_node(data: Path, port: int = 0) -> AsyncIterator[str]:
    """A whole store in this process, on loopback and without TLS. Gives its `raft://` address once it serves."""
    async with serve(data, "127.0.0.1", port) as server:
        node = server.node
        me = node.core.ballot.node
        if node.core.log.last_index == 0:
            node.obey(wire.Bootstrap(node.address, me, me, (RaftMember(me, node.address),)))
        elif node.core.voters != {me}:
            raise ValueError(f"the data directory {data} belongs to a cluster of several nodes")
        while not node.core.serving:
            if server.failure.done():
                raise server.failure.result()
            await asyncio.sleep(0.002)
        server.failure.add_done_callback(lambda failure: log.error("the store has stopped: %s", failure.result()))
        yield f"raft://{node.address}"
