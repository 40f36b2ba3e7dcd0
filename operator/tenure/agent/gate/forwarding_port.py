"""The port on which other members forward connections to this one."""

import asyncio
import socket
import weakref
from collections.abc import Callable
from functools import partial

from tenure.agent.gate.core.frames import ForwardRequest, FrameKind
from tenure.agent.gate.core.interfaces import End, Link
from tenure.agent.gate.link_stream import LinkStream, TlsFailure, tune_for_links
from tenure.agent.gate.links import IDLE_TIMEOUT, NOT_OF_THIS_GROUP, ForwardingLink, SpareLinkOwner
from tenure.agent.gate.listeners import BACKLOG
from tenure.agent.gate.sockets import FIN_ON_CLOSE, Poller, SocketEnd
from tenure.agent.settings import Settings
from tenure.common import tls
from tenure.common.logs import LogOnce
from tenure.common.proxy_protocol import proxy_header
from tenure.election.records import decode

HANDSHAKE_TIMEOUT = 5.0  # and as long again for the first preamble
REFUSING = "refusing a forwarded connection"


def bind_forwarding_port(settings: Settings) -> socket.socket:
    """Comes first, because the member must know the port's number before it can campaign."""
    sock = socket.create_server((settings.address, settings.forward_port), family=settings.family, backlog=BACKLOG)
    sock.setblocking(False)
    tune_for_links(sock)
    return sock


class ForwardingPort:
    """Accepts links, and reads each preamble. `admit` takes the connection, or returns why it is given back."""

    def __init__(
        self,
        poller: Poller,
        credentials: tls.Credentials | None,
        identity: str | None,
        max_links: int,
        log_once: LogOnce,
        admit: Callable[[Link, ForwardRequest], bytes | None],
    ) -> None:
        self.max_links = max_links
        self.log_once = log_once
        self._poller = poller
        self._credentials = credentials
        self._identity = identity
        self._admit = admit
        self._links: weakref.WeakSet[ForwardingLink] = weakref.WeakSet()

    async def serve(self, listener: socket.socket) -> None:
        """Until cancelled."""
        loop = asyncio.get_running_loop()
        context = self._credentials.server() if self._credentials else None
        handshakes: set[ForwardingLink] = set()
        while True:
            try:
                sock, _ = await loop.sock_accept(listener)
            except OSError as error:
                self.log_once.warning("cannot accept on the forwarding port", error)
                await asyncio.sleep(0.1)
                continue
            if len(handshakes) >= self.max_links // 4:  # these peers have shown no certificate yet
                sock.close()
                continue
            handshakes.add(link := ForwardingLink(self._identity, partial(_AwaitingNextHello, self), handshakes.remove))
            _AwaitingHello(self, link, HANDSHAKE_TIMEOUT)
            end = SocketEnd(self._poller, sock, FIN_ON_CLOSE)
            link.stream = stream = LinkStream(link, end, context, accepted=True)
            end.start()
            stream.connected(end)

    def close(self) -> None:
        for link in self._links:
            link.hang_up()

    def make_room_for(self, link: ForwardingLink) -> bool:
        if len(self._links) >= self.max_links:
            self._links = weakref.WeakSet(each for each in self._links if each.connected)
        idle_links = (each for each in self._links if isinstance(each.owner, _AwaitingNextHello))
        if len(self._links) >= self.max_links and (idle := next(idle_links, None)):
            self._links.remove(idle)  # other members' idle links must not keep this one out
            idle.hang_up()
        if room := len(self._links) < self.max_links:
            self._links.add(link)
        return room

    def read_preamble(self, link: Link, payload: bytes) -> None:
        refusal: bytes | None
        try:
            request = decode(payload, ForwardRequest)
            proxy_header(request.client, request.dialed)  # checks the addresses
        except ValueError as error:
            self.log_once.warning("cannot read a forwarded connection's preamble", error.__cause__ or error)
            refusal = b"it cannot read this release's preamble"
        else:
            refusal = self._admit(link, request)
        if refusal:
            link.send(FrameKind.RETURNED, refusal)
            link.retire()


class _AwaitingHello(SpareLinkOwner):
    """Owns a new link from another member until a preamble comes."""

    def __init__(self, port: ForwardingPort, link: ForwardingLink, lifetime: float) -> None:
        super().__init__(link, lifetime)
        self._port = port

    def connected(self, end: End) -> None:
        if self._port.make_room_for(self.link):
            self.link.disown()
            _AwaitingHello(self._port, self.link, HANDSHAKE_TIMEOUT)
        else:
            self._port.log_once.warning(REFUSING, f"{self._port.max_links} are open")
            end.reset()

    def signalled(self, link: Link, kind: FrameKind, payload: bytes) -> None:
        if kind is FrameKind.HELLO:
            self.link.disown()
            self._port.read_preamble(link, payload)
        else:
            link.reset()

    def lost(self, end: End, cause: object) -> None:
        super().lost(end, cause)
        if cause is NOT_OF_THIS_GROUP:
            self._port.log_once.warning(REFUSING, cause)
        elif isinstance(cause, TlsFailure):
            self._port.log_once.warning("a handshake on the forwarding port failed", cause)


class _AwaitingNextHello(_AwaitingHello):
    """Owns a link after a connection, whose END may be still to come."""

    def __init__(self, port: ForwardingPort, link: ForwardingLink) -> None:
        super().__init__(port, link, 2 * IDLE_TIMEOUT)  # the other side is the one to close
        if link.eof:
            self.half_closed(link)

    def half_closed(self, end: End) -> None:
        self.link.begin_again()
        self.link.send(FrameKind.FREE)
