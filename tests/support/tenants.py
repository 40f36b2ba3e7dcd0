"""Groups that share one store, each with a credential of its own."""

import asyncio
import secrets
import time
from contextlib import asynccontextmanager

from tenure.common import tls
from tenure.common.names import DEFAULT_ELECTION
from tenure.controller.ensembles.backends.zookeeper.backend import secure
from tenure.controller.ensembles.backends.zookeeper.quotas import update_quotas
from tenure.election.keys import Keys
from tenure.election.membership import Membership
from tenure.election.records import Holder, Member, Record, Roster, State, encode
from tenure.store.base import Committed
from tenure.store.connect import connect
from tenure.store.zookeeper.store import ZooKeeperStore
from tests.support.waiting import eventually


class SharedStore:
    """Plays the operator for `cluster`, a RaftCluster with TLS or a ZooKeeperCluster. `stack` closes what it opens."""

    def __init__(self, cluster, address, stack):
        self.address, self._cluster, self._stack = address, cluster, stack
        self.operator = self._connect(tls.OPERATOR)

    @classmethod
    async def on_zookeeper(cls, cluster, stack):
        shared = cls(cluster, cluster.secure_address, stack)
        await shared.operator.get("ready", timeout=30)
        await secure(shared.operator)
        return shared

    async def update_quotas(self):
        """What the operator does every few seconds on ZooKeeper. Raft needs nothing."""
        if isinstance(self.operator, ZooKeeperStore):
            await self.operator.session.run(lambda link: update_quotas(link, self.operator.base), 30)

    def credentials(self, keys):
        return self._cluster.credentials(tls.GROUP + keys.prefix)

    def client(self, keys):
        return self._connect(tls.GROUP + keys.prefix)

    def _connect(self, identity):
        store = connect(self.address, self._cluster.credentials(identity))
        self._stack.push_async_callback(store.close)
        return store

    async def add_group(self, name, lease_ms=2000):
        """The keys of a new group with one member."""
        keys = Keys.of(f"ns-{secrets.token_hex(3)}", name, "uid")
        roster = Roster(members=(Member(uid="u", name="m"),), lease_ms=lease_ms, largest_lease_ms=lease_ms)
        released = Record(state=State.RELEASED, token=1, lease_ms=lease_ms)  # spares the wait for a first lease
        puts = {keys.roster: encode(roster), keys.record(DEFAULT_ELECTION): encode(released)}
        outcome = await self.operator.txn({}, puts, timeout=30)
        assert isinstance(outcome, Committed), outcome
        self._stack.push_async_callback(self.operator.purge, keys.prefix, timeout=60)
        await self.update_quotas()
        return keys

    @asynccontextmanager
    async def leader(self, keys):
        """Runs the group's member during the block, which begins once it leads."""
        member = ObservedMember(self.client(keys), keys)
        running = asyncio.create_task(member.membership.run())
        try:
            await eventually(member.election.held_token, f"a leader of {keys.prefix}", timeout=60)
            yield member
        finally:
            running.cancel()
            await asyncio.wait([running])


class ObservedMember:
    """An agent's election driver. `tokens` are all that it has held, and `writes` the seconds that each write took."""

    def __init__(self, store, keys):
        self.store, self.tokens, self.writes = store, set(), []
        self.membership = Membership(store, keys, Holder(uid="u", name="m", nonce=secrets.token_hex(8)))
        self.election = self.membership.election(DEFAULT_ELECTION)
        self.election.subscribe(lambda: self.tokens.update({self.election.held_token()} - {None}))
        self._txn, store.txn = store.txn, self._timed_txn

    @property
    def tenures_lost(self):
        return len(self.tokens) - (self.election.held_token() is not None)

    async def _timed_txn(self, *arguments, **options):
        began = time.perf_counter()
        outcome = await self._txn(*arguments, **options)
        self.writes.append(time.perf_counter() - began)
        return outcome
