"""Links from this member to leaders."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tenure.agent.gate.core.frames import ForwardRequest, FrameKind
from tenure.agent.gate.core.interfaces import End, EndOwner, Link
from tenure.agent.gate.link_stream import LinkStream, dial
from tenure.agent.gate.links import IDLE_TIMEOUT, ForwardingLink, SpareLinkOwner
from tenure.agent.gate.sockets import Poller
from tenure.common import tls
from tenure.common.observers import Observers
from tenure.election.records import Holder, encode

# Handshakes share one thread, so each delays the first link. Only a long queue is worth more of them at once.
MIN_HANDSHAKES, MAX_HANDSHAKES, QUEUED_PER_HANDSHAKE = 2, 8, 32
PREPARED_WITHIN = 5.0
# The other member closes a new link that stays silent. It refuses this preamble, and then keeps the link as idle.
_NOBODY = encode(ForwardRequest(group="", election="", port="", uid="", token=0))


class Peer(NamedTuple):
    """Where another member's agent takes links."""

    uid: str
    address: str
    forward_port: int


class LinkPool:
    """Gives a connection an idle link to the leader, or dials a new one."""

    def __init__(
        self, poller: Poller, credentials: tls.Credentials | None, identity: str | None, max_idle: int
    ) -> None:
        self.available = Observers()  # notified when `take` may succeed again
        self._poller = poller
        self._credentials = credentials
        self._identity = identity
        self._max_idle = max_idle
        self._idle: dict[ForwardingLink, Peer] = {}
        self._preparing: dict[ForwardingLink, Peer] = {}
        self._handshakes: set[ForwardingLink] = set()

    def take(self, owner: EndOwner, leader: Holder, queued: int) -> ForwardingLink | None:
        """None while no link is idle and enough handshakes are under way."""
        peer = Peer(leader.uid, leader.address, leader.forward_port)
        link = next((link for link, each in reversed(self._idle.items()) if each == peer and link.owner), None)
        if link:
            del self._idle[link]
            link.disown()
        elif len(self._handshakes) < min(MIN_HANDSHAKES + queued // QUEUED_PER_HANDSHAKE, MAX_HANDSHAKES):
            self._handshakes.add(link := self._new_link(peer))
        else:
            return None
        link.owner = owner
        return link

    def prepare(self, peer: Peer, count: int) -> None:
        """Dials until `count` links to the peer are idle. A failure is ignored: nobody is waiting for them yet."""
        self._preparing = {link: each for link, each in self._preparing.items() if isinstance(link.owner, _Preparing)}
        have = [link for link, each in (self._idle | self._preparing).items() if link.owner and each == peer]
        for _ in range(count - len(have)):
            self._preparing[link := self._new_link(peer)] = peer
            _Preparing(link, PREPARED_WITHIN)

    def _new_link(self, peer: Peer) -> ForwardingLink:
        link = ForwardingLink(self._identity, partial(self._retire, peer), self._handshake_over)
        try:
            context = self._credentials.client() if self._credentials else None
            link.stream = LinkStream(link, dial(self._poller, peer.address, peer.forward_port), context, accepted=False)
        except (OSError, ValueError) as error:
            asyncio.get_running_loop().call_soon(link.fail, tls.describe_error(error))
        return link

    def _handshake_over(self, link: ForwardingLink) -> None:
        self._handshakes.discard(link)
        self.available.notify()

    def _retire(self, peer: Peer, link: ForwardingLink) -> None:
        link.write_eof()
        _AwaitingFree(link, partial(self._keep, peer))

    def _keep(self, peer: Peer, link: ForwardingLink) -> None:
        self._idle[link] = peer
        if len(self._idle) > self._max_idle:
            del self._idle[oldest := next(iter(self._idle))]
            oldest.reset()
        self.available.notify()


class _Preparing(SpareLinkOwner):
    """Owns a link that is dialled ahead of need, until the other member has refused its first preamble."""

    def connected(self, end: End) -> None:
        self.link.send(FrameKind.HELLO, _NOBODY)

    def signalled(self, link: Link, kind: FrameKind, payload: bytes) -> None:
        self.link.disown()
        link.retire()


class _AwaitingFree(SpareLinkOwner):
    """Owns a link after a connection. The link is fit for the next one once the leader has sent FREE."""

    def __init__(self, link: ForwardingLink, on_free: Callable[[ForwardingLink], None]) -> None:
        super().__init__(link, IDLE_TIMEOUT)
        self._on_free = on_free

    def signalled(self, link: Link, kind: FrameKind, payload: bytes) -> None:
        if kind is FrameKind.FREE:
            self.link.begin_again()
            self._on_free(self.link)
