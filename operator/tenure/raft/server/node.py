"""Runs the core against the clock, the disk and the state machine, and carries out the operator's orders."""

import asyncio
import logging
from collections.abc import Callable
from math import inf
from random import Random
from typing import Protocol

from tenure.common import clock
from tenure.raft.core import timing
from tenure.raft.core.consensus import Raft
from tenure.raft.core.log import Saved
from tenure.raft.core.machine import Machine, Result
from tenure.raft.core.membership import Declined
from tenure.raft.core.messages import Ballot, Message, RaftMember
from tenure.raft.protocol import wire
from tenure.raft.server import storage
from tenure.version import VERSION

log = logging.getLogger(__name__)

READY_WITHIN_ENTRIES = 1024


class NodeListener(Protocol):
    """Where a node sends its output: messages to peers, applied entries and the outcomes of reads."""

    def send(self, message: Message) -> None: ...
    def applied(self, index: int, term: int, result: Result, changed: list[str]) -> None: ...
    def read(self, token: object, allowed: bool) -> None: ...
    def stepped(self) -> None: ...


class Node:
    """Drives one `Raft` core on the event loop, and carries out each batch that it returns."""

    listener: NodeListener

    def __init__(self, disk: storage.Storage, address: str, on_fatal: Callable[[Exception], None]) -> None:
        self.disk, self.address, self._on_fatal = disk, address, on_fatal
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = inf
        self._step_due = self._stopped = False
        self._unsynced = 0
        self._logged: tuple[object, ...] = ()
        self._logged_rollbacks: set[tuple[int, str]] = set()
        self.leader_changes = 0
        self._become(disk.saved)
        del disk.saved

    def start(self, listener: NodeListener) -> None:
        self.listener = listener
        self.disk.start(
            lambda count: self._from_disk(lambda: self._synced(count)),
            lambda error: self._from_disk(lambda: self._on_fatal(error)),
        )
        self.step_soon()

    def stop(self) -> None:
        self._stopped = True
        if self._timer:
            self._timer.cancel()

    def receive(self, message: Message) -> None:
        self.guarded(self.core.receive, message, clock.now())
        self.step_soon()

    def step_soon(self) -> None:
        """Schedules one step, so that all that arrives in this turn of the loop shares a write and a message."""
        if not self._step_due:
            self._step_due = True
            self._loop.call_soon(self.guarded, self._step)

    def status(self) -> wire.NodeStatus:
        core, now = self.core, clock.now()
        leader, ids = core.leading, [member.id for member in core.log.members]
        return wire.NodeStatus(
            id=core.ballot.node,
            address=self.address,
            cluster=core.ballot.cluster,
            role=core.role.value,
            term=core.ballot.term,
            leader=core.leader,
            last_index=core.log.last_index,
            last_term=core.log.last_term,
            commit=core.commit,
            members=core.log.members,
            members_index=core.log.members_index,
            ready=not self.why_not_ready(),
            version=VERSION,
            serving=core.serving,
            active=tuple(node for node in ids if leader and leader.is_active(node, now)),
            caught_up=tuple(node for node in ids if leader and leader.is_caught_up(node, now)),
            rolled_back=tuple(node for node, each in leader.followers.items() if each.rolled_back) if leader else (),
        )

    def why_not_ready(self) -> str:
        """Empty if this node counts towards the majority, so that another can be spared."""
        core = self.core
        if core.log.last_index == 0:
            return "waiting to be made a member"
        if core.ballot.node not in core.voters:
            return "not a voter"
        if core.log.disk_wait(clock.now()) > timing.DISK_STALL:
            return "the disk is stalled"
        if core.serving:
            return ""
        if not core.following or core.following.leader_commit is None:
            return "no leader"
        needed = max(1, core.following.leader_commit - READY_WITHIN_ENTRIES)
        return "" if min(core.following.matched, core.log.durable_index) >= needed else "catching up"

    def obey(self, order: wire.AnyOrder) -> None:
        """Starts to carry out an order. Raises Declined."""
        self.guarded(self._step)
        core, now = self.core, clock.now()
        if order.node != core.ballot.node:
            raise Declined("the order is for another node")
        if order.cluster != core.ballot.cluster and not isinstance(order, wire.Bootstrap):
            raise Declined("the order is for another cluster")
        match order:
            case wire.Bootstrap():
                _check_members(order.cluster, order.members)
                core.bootstrap(order.cluster, order.members, Machine(order.cluster).dump(), now)
            case wire.ChangeMembers():
                _check_members(order.cluster, order.members)
                if order.after != core.log.members_index:
                    raise Declined("the membership has changed meanwhile")
                core.change_members(order.members, now)
            case wire.TransferLeadership():
                if not core.transfer(now, order.to):
                    raise Declined("no such voter is answering" if core.leading else "this node is not the leader")
            case _ if core.leader and not self._has_moved():
                raise Declined("this node's cluster has a leader")
            case wire.Recover():
                self._recover(order)
            case wire.Reset():
                log.warning(
                    "discarding this node's outdated data of the cluster %s, to rejoin as a new node", order.cluster
                )
                write, saved = storage.blank(), Saved(core.ballot)
                saved.apply(write)
                self.disk.write(write)
                self._unsynced += 1
                self._become(saved)
        self.guarded(self._step)

    def _has_moved(self) -> bool:
        """Whether this node's data lists it under another address, as after a restore into another namespace."""
        return any(each.id == self.core.ballot.node and each.address != self.address for each in self.core.log.members)

    def _recover(self, order: wire.Recover) -> None:
        core, machine = self.core, self.machine
        members = (RaftMember(core.ballot.node, self.address),)
        _check_members(order.into, members)
        if order.into == order.cluster:
            raise Declined("a recovery must make a new cluster")
        log.warning("recovering as the only member of the new cluster %s: the newest writes may be lost", order.into)
        # Entries that we never learned were committed may have been acknowledged all the same.
        for index, entry in enumerate(core.log.between(core.applied + 1, core.log.last_index), core.applied + 1):
            if entry.data:
                machine.apply(index, entry.data)
        self._become(Saved(Ballot(core.ballot.node)))
        self.core.bootstrap(order.into, members, machine.reborn(order.into, order.drop).dump(), clock.now())

    def _become(self, saved: Saved) -> None:
        self.core = Raft(saved, clock.now(), Random())
        self.machine = Machine.load(saved.snapshot.data)
        self._not_ours = self._unsynced  # writes that the previous core made, which this one must not count

    def _from_disk(self, callback: Callable[[], None]) -> None:
        if not self._stopped:
            self._loop.call_soon_threadsafe(self.guarded, callback)

    def guarded(self, action: Callable[..., None], *args: object) -> None:
        """Runs `action`, and stops the node if it raises, because its state may then be half changed."""
        if not self._stopped:
            try:
                action(*args)
            except Exception as error:
                self.stop()
                self._on_fatal(error)

    def _synced(self, count: int) -> None:
        self._unsynced -= count
        ignored = min(count, self._not_ours)
        self._not_ours -= ignored
        self.core.synced(count - ignored, clock.now())
        self._step()

    def _tick(self) -> None:
        self._timer_at = inf
        self.core.tick(clock.now())
        self._step()

    def _step(self) -> None:
        self._step_due = False
        core, listener, now = self.core, self.listener, clock.now()
        batch = core.take(now)
        if batch.write:
            self._unsynced += 1
            self.disk.write(batch.write)
        for message in batch.messages:
            listener.send(message)
        if batch.snapshot:
            self.machine = Machine.load(batch.snapshot.data)
        for index, entry in batch.committed:
            if entry.data:
                listener.applied(index, entry.term, *self.machine.apply(index, entry.data))
        for token in batch.reads:
            listener.read(token, True)
        listener.stepped()
        for token in batch.refused_reads:
            listener.read(token, False)
        if batch.committed and core.log.wants_compaction:
            core.compact(self.machine.dump())
            self.step_soon()
        # Every heartbeat moves the deadline later. An early tick is harmless, so only an earlier one resets the timer.
        if core.deadline < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer_at = core.deadline
            self._timer = self._loop.call_later(max(core.deadline - now, 0) + 0.001, self.guarded, self._tick)
        self._log_changes(batch.lost_voters)

    def _log_changes(self, lost_voters: list[str]) -> None:
        core, term = self.core, self.core.ballot.term
        if lost_voters:
            silent = ", ".join(lost_voters)
            log.warning("term %d: this node has lost its majority and stops leading: no answer from %s", term, silent)
        if core.leader and (core.ballot.cluster, term) != self._logged:
            self._logged = core.ballot.cluster, term
            self.leader_changes += 1
            log.info("term %d: %s leads", term, "this node" if core.leading else self._address_of(core.leader))
        for node, follower in core.leading.followers.items() if core.leading else ():
            if follower.rolled_back and (term, node) not in self._logged_rollbacks:
                self._logged_rollbacks.add((term, node))
                log.warning(
                    "%s has lost entries that it acknowledged, as after a restore from a volume snapshot:"
                    " it no longer counts, and will be emptied to rejoin as a new node",
                    self._address_of(node),
                )

    def _address_of(self, node: str) -> str:
        return next((member.address for member in self.core.log.members if member.id == node), node)


def _check_members(cluster: str, members: tuple[RaftMember, ...]) -> None:
    if not (0 < len(cluster) <= 64 and cluster.isascii()):
        raise Declined("a cluster's identity has 1 to 64 ASCII characters")
    if len({member.id for member in members}) != len(members) or not any(member.voter for member in members):
        raise Declined("members must be distinct, and one must be a voter")
    for member in members:
        try:
            wire.parse_address(member.address)
        except ValueError as error:
            raise Declined(str(error)) from None
