"""Members with the production gate core and election, under traffic and faults, and the checks of P3.

A member's two threads are two machines with one clock, so that either can be paused without the other.
"""

from contextlib import contextmanager
from types import SimpleNamespace

from msgspec.structs import replace

from tenure.agent.activity import AppActivity
from tenure.agent.gate.core.capacity import Capacity
from tenure.agent.gate.core.frames import TENURE_OVER, ForwardRequest, FrameKind
from tenure.agent.gate.protocols import trackers_for
from tenure.agent.gate.server import connection_type
from tenure.agent.gate.steps import GateSteps
from tenure.agent.settings import GatePort
from tenure.common import clock
from tenure.election.membership import Membership
from tenure.election.phase import Phase
from tenure.election.records import Holder, Member, Roster, decode, encode
from tenure.raft.core.machine import Txn
from tenure.raft.protocol import wire
from tests.simulation import client as store
from tests.simulation.gate_ends import App, Client, HttpApp, HttpClient, SimulatedEnd
from tests.simulation.members import ELECTION, KEYS
from tests.simulation.stage import stage
from tests.simulation.world import FASTEST, SLOWEST, Machine

PORT = GatePort(name="http", port=1, target_port=2)
HTTP_PORT = replace(PORT, app_protocol="http")
LEASE = 1.0


class GateEnd(SimulatedEnd):
    """An end in a member's traffic thread. It checks each thing that passes to or from the app."""

    def __init__(self, member, owner=None, *, to_app=False):
        super().__init__(member.traffic, owner)
        self.member, self.to_app, self.token, self.used = member, to_app, member.token(), False
        member.ends.append(self)

    def write(self, data):
        if self.to_app and getattr(self.owner, "parser", None) and not self.owner.inbound and data.startswith(b"GET"):
            self.used = False  # each request is new work
        self._check("bytes")
        super().write(data)

    def send(self, kind, payload=b""):
        if kind is FrameKind.TAKEN:  # the work starts here, though the app gets a head only once it is whole
            self.owner.back._check("a forwarded request")
        super().send(kind, payload)

    def write_eof(self):
        self._check("a half-close")
        super().write_eof()

    def close(self):
        if not self.to_app:
            self._check("a close")
        SimulatedEnd.write_eof(self)
        self.owner, self.connected = None, False

    def retire(self):
        SimulatedEnd.write_eof(self)
        self.owner, self.connected = None, False

    def report(self, kind, content):
        self.member.reading = self
        super().report(kind, content)
        self.member.reading = None

    def _check(self, what):
        member, world = self.member, self.member.world
        app = self if self.to_app else member.reading
        if not (app and app.to_app):
            return
        token = member.token()
        world.check(token == app.token, "P3", f"{member.name} passes {what} of tenure {app.token} and holds {token}")
        if not app.used:
            app.used, phase = True, member.election.snapshot.phase
            world.check(phase is Phase.SERVING, "drain", f"{member.name} starts new work while {phase}")


class TrafficThread(Machine):
    def __init__(self, member):
        super().__init__(member.world, f"{member.name} gate")
        self.clock, self._member = member.clock, member

    def boot(self):
        pass

    def after_step(self):
        """`call_soon_threadsafe` wakes a real loop."""
        if (main := self._member.process) and main._ready:
            self.world.after(0.0001, self._member.do, lambda: None)


class GatedMember(Machine):
    """The machine is the agent's main thread. It is also its gate's `Surroundings`."""

    def __init__(self, group, name):
        super().__init__(group.world, name)
        self._group, self._lives = group, 0
        self.traffic = TrafficThread(self)
        self.group, self.activity = KEYS.prefix, AppActivity()
        self.ends, self.reading = [], None

    def token(self):
        return self.election.snapshot.held_token(self.clock.now()) if self.process else None

    def boot(self):
        self._lives += 1
        self.me = Holder(uid=self.name, name=self.name, nonce=str(self._lives), address=self.name, forward_port=1)
        self.membership = Membership(store.Client(self, self._group.ensemble), KEYS, self.me)
        self.election = self.membership.election(ELECTION)
        self.capacity, self.last_tenure = Capacity(max_connections=100, max_links=100), None
        self._calls, self._timer = [], None
        self.traffic.start()
        self.gate = GateSteps(self.election, self, self.capacity, self._call_on_gate).gate
        self.process.spawn(self.membership.run())

    def crash(self):
        super().crash()
        self.traffic.crash()
        for end in self.ends:
            if end.connected:
                end.reset()
        self.ends = []

    def after_step(self):
        snapshot, before = self.election.snapshot, self.last_tenure
        if self.token() is None:
            return
        self.last_tenure = snapshot
        if not before or before.token != snapshot.token:
            self.world.counts["tenures"] += 1
            for other in self._group.members:
                if other is not self and other.process and other.is_open_under_a_running_lease():
                    self.world.check(False, "shut", f"{self.name} leads while {other.name}'s app has connections")

    def is_open_under_a_running_lease(self):
        running = self.last_tenure and self.clock.now() < self.last_tenure.deadline
        mine = (end for end in self.ends if running and end.token == self.last_tenure.token)
        return any(end.to_app and end.used and end.connected for end in mine)

    def _call_on_gate(self, function):
        self._calls.append(function)
        self.world.after(self.world.span(0.0001, 0.02), self.traffic.do, self._run_calls)

    def _run_calls(self):
        """Each call brings the gate up to date, so it then has no connection of an ended tenure, however quiet."""
        while self._calls:
            self._calls.pop(0)()
            stale = any(end.to_app and end.used and end.connected and end.token != self.token() for end in self.ends)
            self.world.check(not stale, "shut", f"{self.name}'s app keeps a connection of a tenure that has ended")

    # Surroundings

    def now(self):
        return clock.now()

    def roster(self):
        return self.membership.roster or Roster()

    def new_tracker(self, port, token, forwarded):
        return trackers_for(port)(token, forwarded)

    def warn(self, subject, cause):
        self.note(f"{subject}: {cause}")

    def set_timer(self, when):
        if self._timer:
            self._timer.cancel()
        self._timer = self.traffic.process.call_at(when, self.gate.tick)

    def dial_app(self, owner, port):
        end = GateEnd(self, owner, to_app=True).join(SimulatedEnd(self._group.outside))
        (HttpApp if port.app_protocol else App)(end.peer, self._group.requests_run)
        return self._connect_later(end) if self.world.chance(0.3) else end

    def dial_leader(self, owner, leader, queued):
        (other,) = (member for member in self._group.members if member.name == leader.address)
        link = GateEnd(self, owner).join(GateEnd(other, SimpleNamespace(signalled=other.read_preamble)))
        link.peer.owner.lost = link.peer.owner.half_closed = lambda *_: None
        self._group.links.append(link)
        self.world.counts["links"] += 1
        if not other.process:
            link.break_off()
            return link
        return self._connect_later(link) if self.world.chance(0.3) else link

    def _connect_later(self, end):
        def connect():
            if end.owner:
                end.connected = True
                end.owner.connected(end)

        end.connected = False
        self.traffic.process.later(self.world.span(0.0001, 0.02), connect)
        return end

    # What the listeners do

    def accept(self, front):
        self.gate.admit(connection_type(self._group.port)(self.gate, self._group.port, front))

    def read_preamble(self, link, kind, payload):
        assert kind is FrameKind.HELLO
        request = decode(payload, ForwardRequest)
        if request.uid == self.name:
            self.gate.admit(connection_type(self._group.port)(self.gate, self._group.port, link, link, request))
        else:
            link.send(FrameKind.RETURNED, TENURE_OVER)
            link.retire()


class Outside(Machine):
    """Where the clients and the apps run. It never fails."""

    def boot(self):
        pass


class GatedGroup:
    """Members and their clients. Each public method without arguments is a fault, or a new client."""

    def __init__(self, scene, members, port):
        self.world, self.ensemble, self.port = scene.world, scene.ensemble, port
        self.outside = Outside(self.world, "outside")
        self.members = [GatedMember(self, name) for name in "abc"[:members]]
        self.requests_run, self.clients, self.links = set(), [], []
        enrolled = tuple(Member(uid=member.name, name=member.name) for member in self.members)
        self._roster = Roster(members=enrolled, largest_lease_ms=int(LEASE * 1000), drain_timeout_ms=500)
        self._write_roster(LEASE)
        for machine in (self.outside, *self.members):
            machine.start()
        self.world.expect("a leader", self.leader, within=10)

    def leader(self):
        return next((member for member in self.members if member.token() is not None), None)

    def connect(self, kind=None):
        random = self.world.random
        if members := [member for member in self.members if member.process]:
            member = random.choice(members)
            front = GateEnd(member).join(SimulatedEnd(self.outside))
            client = HttpClient if self.port.app_protocol else Client
            self.clients.append(client(front.peer, kind or random.choice(client.KINDS), len(self.clients)))
            member.traffic.do(lambda: (member.accept(front), front.set_reading(True)))
            return self.clients[-1]

    def step_down(self):
        member = self._target()
        member.do(lambda: member.process.spawn(member.election.step_down("the simulator said so")))

    def pause_main_thread(self):
        self._pause(self._target())

    def pause_traffic_thread(self):
        self._pause(self._target().traffic)

    def step_down_with_a_stalled_gate(self):
        """For longer than a drain is waited for."""
        if leader := self.leader():
            leader.traffic.pause()
            self.world.after(3.0, leader.traffic.resume)
            leader.do(lambda: leader.process.spawn(leader.election.step_down("the simulator said so")))

    def pause_agent(self):
        member = self._target()
        self._pause(member, member.traffic)

    def crash_agent(self):
        (member := self._target()).crash()
        self.world.after(self.world.span(0.1, 2.0), member.start)

    def isolate(self):
        self.world.after(self.world.span(0.2, 3.0), self.world.network.split([self._target()], self.ensemble.nodes))

    def break_links(self):
        links, self.links = self.links, []
        for link in links:
            link.break_off()

    def drift(self):
        self._target().clock.set_rate(self.world.random.uniform(SLOWEST, FASTEST))

    def change_lease(self):
        self._write_roster(self.world.random.choice([LEASE / 2, LEASE]))

    def _target(self):
        return (self.world.chance(0.8) and self.leader()) or self.world.random.choice(self.members)

    def _pause(self, *machines):
        seconds = self.world.span(0.05, 2.5)
        for machine in machines:
            machine.note(f"pauses for {seconds:.2f} s")
            machine.pause()
            self.world.after(seconds + self.world.span(0.0001, 0.01), machine.resume)

    def _write_roster(self, lease):
        roster = encode(replace(self._roster, lease_ms=int(lease * 1000)))
        self.ensemble.nodes[0].request(wire.Propose(1, Txn({}, {KEYS.roster: roster}, [])), lambda _: None)


# How often each happens, in a second.
ALL_FAULTS = {
    "step_down": 0.6,
    "pause_main_thread": 0.2,
    "pause_traffic_thread": 0.2,
    "pause_agent": 0.2,
    "step_down_with_a_stalled_gate": 0.05,
    "crash_agent": 0.1,
    "isolate": 0.15,
    "break_links": 0.3,
    "drift": 0.3,
    "change_lease": 0.2,
}


@contextmanager
def gated_group(seed, members=3, port=PORT):
    with stage(seed, nodes=1) as scene:
        yield GatedGroup(scene, members, port)


def simulate(seed, rates=ALL_FAULTS, seconds=6.0, clients_a_second=25, members=3, port=PORT):
    """After the faults, a new client must be answered, and every gate must come to hold nothing."""
    with gated_group(seed, members, port) as group:
        world = group.world
        for action, rate in {"connect": clients_a_second, **rates}.items():
            at = 0.0
            while (at := at + world.random.expovariate(rate)) < seconds:
                world.after(at, getattr(group, action))
        world.run(seconds + 3.1)
        world.expect("every client's end", lambda: all(client.outcome for client in group.clients), within=30)
        last = group.connect("single")
        world.expect("an answer after the faults", lambda: last.outcome == "answered", within=8)
        capacities = [member.capacity for member in group.members]
        world.expect("empty gates", lambda: not any(each.connections or each.links for each in capacities), within=8)
        return group
