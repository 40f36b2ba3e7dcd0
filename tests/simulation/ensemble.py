"""Raft nodes: the production core and state machine on a simulated disk, and what is checked at every step."""

import math
import random
from dataclasses import dataclass

from tenure.raft.core import Raft
from tenure.raft.log import Saved
from tenure.raft.machine import Machine as Data
from tenure.raft.machine import Result, encode
from tenure.raft.membership import Declined
from tenure.raft.messages import Ballot, Member
from tenure.store.base import Committed, Conflict, Entry
from tests.simulation.world import Machine

CLUSTER = "cluster"


@dataclass(frozen=True, slots=True)
class NotLeader:
    """Nothing was done, so the client may ask elsewhere."""

    hint: "Node | None"


class Ensemble:
    def __init__(self, world, size):
        self.world = world
        self.nodes = []
        self.wanted = [self.add_node() for _ in range(size)]
        self.on_applied = []  # called with the state machine and the changed keys, once for each index
        self.compaction = 0.0  # the chance of it after each batch
        self.disk_latency = 0.002
        self.dawdling = 0.0  # the chance that a node takes more input before it takes its batch
        self.members = tuple(Member(node.id, node.name) for node in self.wanted)  # as committed
        self.members_index = 1
        self._leaders = {}
        self._newest_term = 0
        self._log = {}
        self._acknowledged = 0
        for node in self.wanted:
            node.start()
            node.call(lambda raft, now: raft.bootstrap(CLUSTER, self.members, Data("v").dump(), now))

    def add_node(self):
        self.nodes.append(node := Node(self, chr(ord("A") + len(self.nodes))))
        return node

    def named(self, node_id):
        return next((node for node in self.nodes if node.name == node_id.rstrip("0123456789")), None)

    def leader(self):
        node = self._leaders.get(self._newest_term)
        return node if node and node.process and node.raft.serving else None

    # Changing the membership, as the operator does

    def next_members(self, members):
        """One step from `members` toward `wanted`, or None."""
        wanted, present = [node.id for node in self.wanted], [member.id for member in members]
        lost = [member for member in members if self.named(member.id).id != member.id]
        if lost:
            return tuple(member for member in members if member != lost[0])
        if learner := next((member for member in members if not member.voter and member.id in wanted), None):
            return tuple(Member(m.id, m.address) if m == learner else m for m in members)
        if node := next((node for node in self.wanted if node.id not in present), None):
            return (*members, Member(node.id, node.name, voter=False))
        spare = next((member for member in members if member.id not in wanted), None)
        return spare and tuple(member for member in members if member != spare)

    def change_a_member(self, node):
        """Asks `node`, which may only think that it leads."""

        def change(raft, now):
            members = self.next_members(raft.log.members)
            if not members or not raft.leading:
                return
            if all(member.id != node.id for member in members):
                raft.transfer(now, self.world.random.choice(self.wanted).id)
                return
            try:
                raft.change_members(members, now)
            except Declined:
                return
            node.note(f"proposes the members {describe(members)}")

        node.call(change)

    def can_spare_a_disk(self):
        """Whether every membership that may yet count keeps a majority of its disks if one more is lost."""
        logs = [node.raft.log.members for node in self.nodes if node.process and node.raft.log.last_index]
        logs += [entry.members for node in self.nodes for entry in node.disk.saved.entries if entry.members]
        for members in [self.members, *logs]:
            voters = [member.id for member in members if member.voter]
            if 2 * (sum(self.named(voter).id == voter for voter in voters) - 1) <= len(voters):
                return False
        return True

    def converged(self):
        leader = self.leader()
        if not leader or self.next_members(self.members):
            return False
        return all(node.process and node.raft.applied >= leader.raft.leading.first_index for node in self.wanted)

    # Checks

    def check(self, node):
        """A lease is checked as if a read came now, so that no stale one hides between clients' requests."""
        raft, world = node.raft, self.world
        if not raft.leading:
            return
        term = raft.ballot.term
        if term not in self._leaders:
            self._leaders[term] = node
            self._newest_term = max(self._newest_term, term)
            world.counts["Raft leaders"] += 1
            node.note(f"leads term {term}")
            for other in self.nodes:
                self._check_lease(other)
        if self._leaders[term] is not node:
            world.check(False, "P5", f"{node.name} and {self._leaders[term].name} both lead term {term}")
        self._check_lease(node)

    def _check_lease(self, node):
        raft, newest = node.raft, self._newest_term
        if not node.process or (raft.ballot.term == newest and raft.applied >= self._acknowledged):
            return
        if node.has_lease():
            stale = f"in term {raft.ballot.term} at index {raft.applied}"
            latest = f"{self._leaders[newest].name} leads term {newest} and {self._acknowledged} is acknowledged"
            self.world.check(False, "P5", f"{node.name} would serve reads {stale}, though {latest}")

    def applied(self, node, index, entry, changed):
        if index in self._log:
            if self._log[index] != entry:
                self.world.check(False, "P5", f"{node.name} applies another entry at {index} than the others did")
            return
        self._log[index] = entry
        if entry.members:
            self.members, self.members_index = entry.members, index
            self.world.counts["membership changes"] += 1
        for observer in self.on_applied if changed else ():
            observer(node.data, changed)

    def acknowledged(self, index):
        self._acknowledged = max(self._acknowledged, index)


def describe(members):
    return " ".join(member.id if member.voter else f"({member.id})" for member in members)


class Disk:
    """Each write is atomic, and they land in order. Of those not yet synced, a crash keeps any number."""

    def __init__(self, node, identity):
        self.saved = Saved(Ballot(identity))
        self.unsynced = []
        self.stalled = False
        self.on_write = None
        self._node = node
        self._syncing = False

    def write(self, write):
        self.unsynced.append(write)
        self.go_on()
        if self.on_write:
            self.on_write(write)

    def go_on(self):
        if self.unsynced and not self._syncing:
            self._syncing = True
            delay = self._node.ensemble.disk_latency * (0.2 + self._node.world.random.random())
            self._node.process.later(delay, self._sync, len(self.unsynced))

    def _sync(self, count):
        self._syncing = False
        if not self.stalled:
            self._land(count)
            self._node.call_now(lambda raft, now: raft.synced(count, now))
            self.go_on()

    def _land(self, count):
        for write in self.unsynced[:count]:
            self.saved.apply(write)
        del self.unsynced[:count]

    def lose_power(self, keep):
        self._land(keep)
        self._node.world.counts["unsynced writes dropped"] += len(self.unsynced)
        self.unsynced, self._syncing = [], False


class Node(Machine):
    def __init__(self, ensemble, name):
        super().__init__(ensemble.world, name)
        self.ensemble = ensemble
        self._disks = 1
        self.id = name
        self.disk = Disk(self, self.id)
        self.raft = self.data = None

    def boot(self):
        saved = self.disk.saved
        self.clock.reboot()
        self.raft = Raft(saved, self.clock.now(), random.Random(self.world.random.random()))
        self.data = Data.load(saved.snapshot.data)
        self._proposals, self._watches = {}, {}
        self._timer_at = math.inf
        self._flush()

    def crash(self, keep=None):
        """`keep`: how many of the unsynced writes reached the disk all the same."""
        super().crash()
        self.disk.lose_power(self.world.random.randint(0, len(self.disk.unsynced)) if keep is None else keep)

    def wipe(self):
        self.crash()
        self._disks += 1
        self.id = f"{self.name}{self._disks}"
        self.disk = Disk(self, self.id)

    def stall_disk(self, stalled=True):
        self.disk.stalled = stalled
        self.do(self.disk.go_on)

    def has_lease(self):
        return self.process is not None and self.raft.has_lease(self.clock.now())

    def call(self, action):
        """Has the process run `action(raft, now)`, and then carry out what the core asks."""
        self.do(self.call_now, action)

    def call_now(self, action):
        action(self.raft, self.clock.now())
        self._flush_soon()

    def after_step(self):
        self.ensemble.check(self)

    def receive(self, _, message):
        self.raft.receive(message, self.clock.now())
        self._flush_soon()

    # Clients' requests. Each is given the function that takes its answer.

    def read(self, folder_or_key, answer, *, quorum=False):
        self.world.counts["lease reads" if self.has_lease() and not quorum else "other reads"] += 1
        self.raft.read((folder_or_key, answer), self.clock.now(), quorum=quorum)
        self._flush_soon()

    def read_locally(self, folder_or_key, answer):
        """Possibly stale, as ZooKeeper's reads are."""
        if self.data.incarnation:
            answer(self._look_up(folder_or_key))

    def write(self, command, answer):
        index = self.raft.propose(encode(command))
        if index is None:
            answer(self._not_leader())
        else:
            self._proposals[index, self.raft.ballot.term] = answer
            self._flush_soon()

    def watch(self, wish, answer):
        """Answers once this node has applied `least` and the key's version is not `known`."""
        watcher, key, known, least = wish
        self._watches.setdefault(key, {})[watcher] = known, least, answer
        self._notify(key)

    def _notify(self, key):
        entry, watchers = self._look_up(key), self._watches[key]
        for watcher, (known, least, answer) in list(watchers.items()):
            if self.raft.applied >= least and (entry and entry.version) != known:
                del watchers[watcher]
                answer((entry, self.raft.applied))

    def _look_up(self, key):
        if key.endswith("/"):
            return [self._look_up(each) for each in sorted(self.data.below(key))]
        return (item := self.data.get(key)) and Entry(key, *item)

    def _not_leader(self):
        return NotLeader(self.ensemble.named(self.raft.leader))

    # Carrying out a batch

    def _flush_soon(self):
        if self.world.chance(self.ensemble.dawdling):
            self.process.later(0.002, self._flush)
        else:
            self._flush()

    def _flush(self):
        raft, now, world = self.raft, self.clock.now(), self.world
        batch = raft.take(now)
        if batch.write:
            self.disk.write(batch.write)
        for message in batch.messages:
            target = self.ensemble.named(message.to)
            world.network.send(self, target, target.receive, message)
        if batch.snapshot:
            self.data = Data.load(batch.snapshot.data)
            if batch.snapshot.index > 1:
                world.counts["snapshots installed"] += 1
                self.note(f"installs the snapshot at {batch.snapshot.index}")
        for index, entry in batch.committed:
            self._apply(index, entry)
        for key, answer in batch.reads:
            answer(self._look_up(key))
        for _, answer in batch.refused_reads:
            answer(self._not_leader())
        if batch.committed and world.chance(self.ensemble.compaction):
            raft.compact(self.data.dump())
        if raft.deadline < self._timer_at:
            self._timer_at = raft.deadline
            self.process.later(raft.deadline - now, self._tick, raft.deadline)

    def _apply(self, index, entry):
        result, changed = self.data.apply(index, entry.data) if entry.data else (None, [])
        self.ensemble.applied(self, index, entry, changed)
        if answer := self._proposals.pop((index, entry.term), None):
            self.ensemble.acknowledged(index)
            versions = dict.fromkeys(changed, self.data.version(index))
            answer(Committed(versions) if result is Result.COMMITTED else Conflict())
        for key in changed:
            if key in self._watches:
                self._notify(key)

    def _tick(self, due):
        if due == self._timer_at:
            self._timer_at = math.inf
            self.call_now(Raft.tick)
