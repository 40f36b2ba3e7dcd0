"""Clients' connections to nodes. As with TCP, frames come in order or not at all, however late."""

from collections import deque

SWEEP = 0.1
RETRANSMISSION = 0.2
DEAD_AFTER = 3.5


class Link:
    """One end. It has what the client and the service use of production's Link."""

    identity = None
    congested = superseded = False
    cause = "the connection was closed"

    def __init__(self, machine, node=""):
        self.machine, self.process, self.node = machine, machine.process, node
        self.closed = False
        self.other = self.on_frame = self.on_close = None
        self._world = machine.world
        self._unsent, self._unread = deque(), deque()

    def send(self, frame):
        if not self.closed and self.process.alive:
            world, network = self._world, self._world.network
            delay = network.delay(self.machine, self.other.machine) + RETRANSMISSION * world.chance(network.loss)
            self._unsent.append((world.now + delay, frame))
            if len(self._unsent) == 1:
                world.after(delay, self._transmit)

    def flush(self):
        pass

    def _transmit(self):
        # What was sent may still arrive after this end has closed.
        world, other = self._world, self.other
        if other.closed or not other.process.alive:
            return
        if world.network.is_cut(self.machine, other.machine):
            world.after(RETRANSMISSION, self._transmit)
            return
        other._unread.append(self._unsent.popleft()[1])
        while self._unsent and self._unsent[0][0] <= world.now:
            other._unread.append(self._unsent.popleft()[1])
        if self._unsent:
            world.after(self._unsent[0][0] - world.now, self._transmit)
        other.process.step(other._read)

    def _read(self):
        while self._unread and not self.closed:
            self.on_frame(self, self._unread.popleft())

    def close(self):
        if not self.closed:
            self.closed = True
            self.on_close(self)


class Pool:
    """Stands in for production's: it keeps a connection to every node that can be reached."""

    last_failure = ""

    def __init__(self, ensemble, on_frame, on_change):
        self._ensemble, self._world = ensemble, ensemble.world
        self._machine = self._world.running
        self._process = self._machine.process
        self._on_frame, self._on_change = on_frame, on_change
        self._links, self._heard = {}, {}
        self._machine.pool = self
        self._world.after(0.001, self._sweep)

    def search(self):
        pass

    def reset(self, node):
        if link := self._links.pop(node, None):
            link.process.step(link.close)
            self._world.after(self._world.span(0.001, DEAD_AFTER), link.other.process.step, link.other.close)

    def _sweep(self):
        world, me = self._world, self._machine
        for node in self._ensemble.nodes:
            link = self._links.get(node)
            if not self._process.alive:
                self.reset(node)
            elif world.network.is_cut(me, node) or world.network.is_cut(node, me):
                if link and world.now - self._heard[node] > DEAD_AFTER:
                    self.reset(node)
            else:
                self._heard[node] = world.now
                if link and not link.other.process.alive:
                    self.reset(node)
                elif not link and node.process and not (node.process.paused or self._process.paused):
                    self._connect(node)
        if self._process.alive:
            world.after(SWEEP, self._sweep)

    def _connect(self, node):
        near, far, service = Link(self._machine, node.id), Link(node), node.service
        near.other, near.on_frame, near.on_close = far, self._on_frame, self._on_change
        far.other, far.on_frame, far.on_close = near, service.handle, service.close
        self._links[node] = near
        self._process.step(self._on_change, near)
        node.do(service.open, far)
