"""The nodes together, and the checks of P5 that are made at every step."""

import random

from tenure.raft.server import node as raft_node
from tenure.raft.server import storage
from tenure.store import raft as raft_store
from tests.simulation.connections import Pool
from tests.simulation.node import Node


class Ensemble:
    def __init__(self, world, size):
        self.world = world
        self.nodes = []
        self.on_applied = []  # called with the state machine and the changed keys, once for each index
        self.disk_latency = 0.002  # each sync takes from 0.2 to 1.2 times this
        self.fixed_disk_latency = 0.0  # if set, each sync takes exactly this instead
        self.dawdling = 0.0  # the chance that a node is busy for a moment after a message
        self._clusters = []
        self._begin("")
        # The only things in these modules that a seed would not repeat
        world.tune(raft_node, Random=lambda: random.Random(world.random.random()))
        world.tune(storage, blank=lambda: world.running.blank())
        world.tune(raft_store, NodePool=lambda _tls, _hello, on_frame, on_change, *_: Pool(self, on_frame, on_change))
        self.deploy(size)

    def restore_all(self, copies):
        """Every node returns from a copy of its disk. The checks of P5 start afresh, since no promise covers this."""
        for node, copy in zip(self.nodes, copies, strict=True):
            node.restore(copy)
        self._begin(self.cluster)

    def _begin(self, cluster):
        self.cluster = cluster
        self._clusters.append(cluster)
        self.members, self._members_index = (), 0  # as committed
        self._leaders, self._newest_term = {}, 0
        self._log, self._newest_index = {}, 0

    @property
    def deployed(self):
        return [node for node in self.nodes if node.deployed]

    def deploy(self, size):
        """As a StatefulSet that is scaled. The nodes that go lose their disks."""
        while len(self.nodes) < size:
            self.nodes.append(Node(self, chr(ord("A") + len(self.nodes))))
        for ordinal, node in enumerate(self.nodes):
            if node.deployed != (ordinal < size):
                node.deployed = ordinal < size
                node.start() if node.deployed else node.wipe()

    def named(self, name_or_id):
        return self.nodes[ord(name_or_id[0]) - ord("A")]

    def leader(self):
        node = self._leaders.get(self._newest_term)
        return node if node and node.process and node.raft.serving else None

    def can_spare_a_disk(self):
        """Whether every membership that may yet count has three voters or more, all with their disks."""
        logs = [node.raft.log.members for node in self.nodes if node.process and node.raft.log.last_index]
        logs += [entry.members for node in self.nodes for entry in node.disk.saved.entries if entry.members]
        for members in [self.members, *logs]:
            voters = [member.id for member in members if member.voter]
            if len(voters) < 3 or any(self.named(voter).id != voter for voter in voters):
                return False
        return True

    def has_converged_on(self, size):
        leader, wanted = self.leader(), self.nodes[:size]
        if not leader or sorted((m.id, m.voter) for m in self.members) != [(node.id, True) for node in wanted]:
            return False
        caught_up = all(node.process and node.raft.applied >= leader.raft.leading.first_index for node in wanted)
        return caught_up and len(self.deployed) == size

    # Checks

    def check(self, node):
        raft, world = node.raft, self.world
        if not raft.leading or not self._is_current(node):
            return
        term, log = raft.ballot.term, raft.log
        if term not in self._leaders:
            self._leaders[term] = node
            self._newest_term = max(self._newest_term, term)
            world.counts["Raft leaders"] += 1
            for other in self.nodes:
                self._check_lease(other)
        if self._leaders[term] is not node:
            world.check(False, "P5", f"{node.name} and {self._leaders[term].name} both lead term {term}")
        self._check_lease(node)
        for other, follower in raft.leading.followers.items():
            if follower.rolled_back and not self.named(other).was_restored:
                world.check(False, "P5", f"{node.name} takes {other} for restored from a copy, which it is not")
        if self._members_index < log.members_index <= raft.commit and log.members != self.members:
            world.counts["membership changes"] += bool(self.members)
            self.members, self._members_index = log.members, log.members_index

    def _is_current(self, node):
        if (cluster := node.raft.ballot.cluster) not in self._clusters:
            self.world.counts["recoveries"] += bool(self.cluster)
            self._begin(cluster)
        return cluster == self.cluster

    def _check_lease(self, node):
        """As if a read came now, so that no stale one hides between clients' requests."""
        if not node.process:
            return
        raft, newest = node.raft, self._newest_term
        current = (raft.ballot.cluster, raft.ballot.term) == (self.cluster, newest)
        if not (current and raft.applied >= self._newest_index) and node.has_lease():
            stale = f"in term {raft.ballot.term} at index {raft.applied}"
            latest = f"{self._leaders[newest].name} leads term {newest} and {self._newest_index} has committed"
            self.world.check(False, "P5", f"{node.name} would serve reads {stale}, though {latest}")

    def applied(self, node, index, effect):
        if not self._is_current(node):
            return
        if index not in self._log:
            self._log[index], self._newest_index = effect, max(self._newest_index, index)
            for observer in self.on_applied:
                observer(node.node.machine, effect[-1])
        elif self._log[index] != effect:
            self.world.check(False, "P5", f"{node.name} applies another entry at {index} than the others did")
