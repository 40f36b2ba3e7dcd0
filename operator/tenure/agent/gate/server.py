"""All gates of one agent, with the sockets, links and timers that their cores are given."""

import asyncio
import logging
import math
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import cached_property, partial

from tenure.agent.activity import AppActivity
from tenure.agent.gate.app_dialer import AppDialer
from tenure.agent.gate.core.capacity import MAX_HELD_BYTES, Capacity
from tenure.agent.gate.core.connection import Connection
from tenure.agent.gate.core.frames import TENURE_OVER, ForwardRequest
from tenure.agent.gate.core.gate import Gate
from tenure.agent.gate.core.interfaces import End, EndOwner, Link
from tenure.agent.gate.forwarding_port import ForwardingPort
from tenure.agent.gate.limits import Limits, limits_for
from tenure.agent.gate.link_pool import LinkPool, Peer
from tenure.agent.gate.listeners import PortListener, bind_gate_port
from tenure.agent.gate.protocols import trackers_for
from tenure.agent.gate.protocols.base import RequestTracker
from tenure.agent.gate.sockets import RESET_ON_CLOSE, Poller, SocketEnd
from tenure.agent.gate.steps import GateSteps
from tenure.agent.settings import GatePort, Settings
from tenure.common import clock, tls
from tenure.common.app_protocols import parsed_protocol
from tenure.common.logs import LogOnce
from tenure.election import candidacy
from tenure.election.membership import Membership
from tenure.election.records import Holder, Roster

log = logging.getLogger(__name__)

QUIET = 2.0  # an agent exits once its gates have had no traffic for this long
PREPARED_PEERS, PREPARED_LINKS = 4, 2  # to how many other members a leader keeps links ready, and how many to each
PREPARE_PERIOD = 0.5
BUSY_FOR = 60.0  # after its last new connection


def connection_type(port: GatePort) -> type[Connection]:
    if not parsed_protocol(port.app_protocol):
        return Connection
    # Imported late, so that an agent with only plain ports stays smaller.
    from tenure.agent.gate.core.parsed_connection import ParsedConnection

    return ParsedConnection


class _Network:
    """What the gates share to reach the app and the leaders. It needs Linux, so an agent with no gate makes none."""

    def __init__(self, settings: Settings, limits: Limits) -> None:
        self.credentials = tls.Credentials(settings.credentials) if settings.credentials else None
        self.identity = tls.GROUP + settings.keys.prefix if self.credentials else None
        self.trackers = {port.name: trackers_for(port) for port in settings.gates}
        self.connection_types = {port.name: connection_type(port) for port in settings.gates}
        self.log_once = LogOnce(log, repeat_after=30.0)
        self.poller = Poller(limits.memory_share)
        self.app_dialer = AppDialer(self.poller, settings.address, settings.family)
        self.link_pool = LinkPool(self.poller, self.credentials, self.identity, limits.links // 4)


class _AgentSurroundings:
    """The `Surroundings` of one gate in a running agent."""

    gate: Gate

    def __init__(self, membership: Membership, activity: AppActivity, network: _Network) -> None:
        self.me = membership.me
        self.group = membership.keys.prefix
        self.activity = activity
        self.now = clock.now
        self._membership = membership
        self._network = network
        self._timer: asyncio.TimerHandle | None = None

    def roster(self) -> Roster:
        return self._membership.roster or Roster()  # frozen and replaced whole, so any thread may read it

    def dial_app(self, owner: EndOwner, port: GatePort) -> End:
        return self._network.app_dialer.dial(owner, port.target_port)

    def dial_leader(self, owner: EndOwner, leader: Holder, queued: int) -> Link | None:
        return self._network.link_pool.take(owner, leader, queued)

    def new_tracker(self, port: GatePort, token: int, forwarded: bool) -> RequestTracker:
        return self._network.trackers[port.name](token, forwarded)

    def set_timer(self, when: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(max(when - self.now(), 0.001), self.gate.tick)

    def warn(self, subject: str, cause: object) -> None:
        self._network.log_once.warning(subject, cause)


class GateServer:
    """Made and closed on the main thread. `serve` and `linger` run on the traffic thread.

    Raises OSError if a gate's port cannot be bound.
    """

    def __init__(
        self,
        settings: Settings,
        membership: Membership,
        activity: AppActivity,
        call_on_gate: Callable[[Callable[[], object]], object],
    ) -> None:
        self.ports = {port.name: port for port in settings.gates}
        self.gates: dict[str, Gate] = {}  # by election
        self._settings = settings
        self._addressee = membership.keys.prefix, membership.me.uid
        self._limits = limits_for(settings)
        held_bytes = int(MAX_HELD_BYTES * self._limits.memory_share)
        self._capacity = Capacity(self._limits.connections, self._limits.links, held_bytes)
        self._arrived_at = -math.inf  # the newest client connection
        self._listeners: list[tuple[GatePort, socket.socket]] = []
        with ExitStack() as stack:
            for port in settings.gates:
                sockets = bind_gate_port(settings.address, port.port)
                self._listeners += [(port, stack.enter_context(sock)) for sock in sockets]
                if port.election not in self.gates:
                    surroundings = _AgentSurroundings(membership, activity, self._network)
                    steps = GateSteps(membership.election(port.election), surroundings, self._capacity, call_on_gate)
                    stack.callback(steps.close)
                    self.gates[port.election] = surroundings.gate = steps.gate
            self.close = stack.pop_all().close

    @cached_property
    def _network(self) -> _Network:
        return _Network(self._settings, self._limits)

    async def serve(self, forwarding_socket: socket.socket) -> None:
        """Until cancelled, and then it resets every connection."""
        loop = asyncio.get_running_loop()
        if not self.gates:
            while True:  # a member that forwards here must not be left waiting
                with suppress(ConnectionError):
                    (await loop.sock_accept(forwarding_socket))[0].close()
        network = self._network
        forwarding_port = ForwardingPort(
            network.poller,
            network.credentials,
            network.identity,
            self._limits.links,
            network.log_once,
            self._admit_forwarded,
        )
        with ExitStack() as stack:
            epoll = stack.enter_context(network.poller.epoll)
            loop.add_reader(epoll.fileno(), network.poller.turn)
            stack.callback(loop.remove_reader, epoll.fileno())
            stack.callback(network.poller.close)
            stack.callback(forwarding_port.close)
            for gate in self.gates.values():
                stack.callback(gate.reset_all)
                stack.callback(network.link_pool.available.subscribe(gate.link_available))
            for port, sock in self._listeners:
                admit, count_refusal = partial(self._admit_client, port), partial(self._count_overload, port)
                stack.enter_context(closing(PortListener(sock, network.log_once, admit, count_refusal)))
            stack.callback(loop.create_task(self._prepare_links()).cancel)
            await forwarding_port.serve(forwarding_socket)

    async def _prepare_links(self) -> None:
        """A leader that hands over forwards what it has held, and each first request would wait for a handshake.

        A gate that has no clients prepares nothing. Every member has the same forwarding port, if that is fixed.
        """
        me = self._settings.uid
        while self._settings.forward_port:
            await asyncio.sleep(PREPARE_PERIOD)
            now = clock.now()
            busy = [gate for gate in self.gates.values() if gate.connections or now < self._arrived_at + BUSY_FOR]
            if gate := next((gate for gate in busy if gate.guard.serving_token(now)), None):
                roster = gate.surroundings.roster()
                for member in candidacy.ranked(roster, gate.name, without=me)[:PREPARED_PEERS]:
                    if member.address:
                        peer = Peer(member.uid, member.address, self._settings.forward_port)
                        self._network.link_pool.prepare(peer, PREPARED_LINKS)

    async def linger(self) -> None:
        """Returns once no connection has come for a while, and those that are carried have ended or gone idle."""
        since = clock.now()
        while self.gates and (self._capacity.connections or clock.now() < max(since, self._arrived_at) + QUIET):
            await asyncio.sleep(0.05)
            if clock.now() >= (quiet_at := max(since, self._arrived_at) + QUIET):
                for gate in self.gates.values():
                    gate.close_for_exit(QUIET, quiet_at)

    def _admit_client(self, port: GatePort, sock: socket.socket) -> None:
        self._arrived_at = clock.now()
        gate, front = self.gates[port.election], SocketEnd(self._network.poller, sock, RESET_ON_CLOSE)
        gate.admit(self._network.connection_types[port.name](gate, port, front))
        front.start()

    def _count_overload(self, port: GatePort) -> None:
        self.gates[port.election].count_refusal(port, "over_limit", "they come faster than the agent's CPU allows")

    def _admit_forwarded(self, link: Link, request: ForwardRequest) -> bytes | None:
        port = self.ports.get(request.port)
        if (request.group, request.uid) != self._addressee:
            return TENURE_OVER
        if port is None or port.election != request.election:
            return b"it has no gate for that port"
        gate = self.gates[port.election]
        gate.admit(self._network.connection_types[port.name](gate, port, link, link, request))
        return None
