"""A StatefulSet with hooks, its operator and its clients, and the check of P7."""

import asyncio
import itertools
from collections import defaultdict
from types import SimpleNamespace

from tenure.agent.health import checker
from tenure.election.promotion.records import MemberReport, PromotionState
from tenure.election.records import Hook, Hooks, Member, Record, Roster, Transfer, decode, encode
from tests.simulation.promotion.pods import KEYS, Pod
from tests.simulation.promotion.store import Data
from tests.support.replicated_log import Disk

TICK = 0.05  # between two rounds of writing and replicating
LEASE_MS = 2000
TIMEOUTS_MS = {"position": 2000, "promote": 5000, "follow": 600_000, "demote": 5000}


class Group:
    """Its members are named a, b, c and so on. Nothing runs until `start`."""

    def __init__(self, world, size=3, copies=2, *, without=(), health=None):
        self.world, self.size, self.health = world, size, health
        self.copies = self.app_copies = copies  # in the spec, and in the servers' own settings
        self.hooks = {
            name: Hook(command=(name,), timeout_ms=timeout)
            for name, timeout in TIMEOUTS_MS.items()
            if name not in without
        }
        self.store = Data(world)
        self.disks = defaultdict(Disk)
        self.pods = {}  # that the API server knows, by name
        self.by_address = {}  # every pod that there has been
        self.status_keepers, self.forgotten = set(), ()
        self.paused = self.operator_down = False
        self.longest_hook, self.hook_failures, self.restarting_hooks = 0.02, 0.0, ()
        self.writing = True
        self.acknowledged, self.acknowledged_at = set(), -1.0
        self.promised = bool(copies)  # whether P7's assumptions hold
        self._pending, self._last_inputs = [], None
        self._numbers = itertools.count(1)
        world.tune(
            checker,
            is_closed=self._is_closed,
            is_full=lambda *_: False,
            closed_ports=SimpleNamespace(report=lambda *_: asyncio.sleep(0)),
        )
        world.after(TICK, self._tick)

    @property
    def names(self):
        return "abcdefgh"[: self.size]

    @property
    def living(self):
        return [pod for pod in self.by_address.values() if not pod.gone]

    def start(self):
        """Starts all, and returns the pods once `a` leads and the others follow."""
        pods = [self.add_pod(name) for name in self.names]
        pods[0].priority = 200
        self.await_all_following()
        pods[0].priority = 100
        self.world.check(self.leader() is pods[0], "set-up", "the preferred member does not lead")
        return pods

    # What Kubernetes and people do

    def add_pod(self, name, **options):
        pod = self.pods[name] = Pod(self, name, len(self.by_address) + 1, **options)
        self.by_address[pod.address] = pod
        pod.power_on()
        return pod

    def delete_pod(self, pod):
        """The server is stopped once the agent has left, or at the end of the grace period."""

        async def pre_stop():
            pod.leaving.begin()
            await pod.leaving.released()
            self.world.after(0.01, self.destroy_pod, pod)

        pod.note("is being deleted")
        pod.terminating = True
        pod.do(lambda: pod.process.spawn(pre_stop()))
        self.world.after(15, self.destroy_pod, pod)

    def destroy_pod(self, pod):
        pod.power_off()
        pod.gone = True
        self.force_delete(pod)

    def force_delete(self, pod):
        """The API server forgets the pod, which may well run on."""
        if self.pods.get(pod.member) is pod:
            del self.pods[pod.member]

    def transfer(self, to=None):
        if record := self.read(KEYS.record("main"), Record):
            request = Transfer(token=record.token, to=to.uid if to else "")
            self.store.commit({}, {KEYS.transfer("main"): encode(request)})

    # What can be seen

    def read(self, key, kind):
        return decode(self.store.entries[key].value, kind) if key in self.store.entries else None

    @property
    def state(self):
        return self.read(KEYS.promotion_state, PromotionState) or PromotionState(token=0)

    def report(self, pod):
        return self.read(KEYS.report(pod.member), MemberReport) or MemberReport(uid="")

    def leader(self):
        return next((pod for pod in self.living if pod.gate_token()), None)

    def expect(self, what, condition, within=20):
        give_up_at = self.world.now + within
        while not condition():
            self.world.check(self.world.now < give_up_at, "progress", f"waited {within:g} s for {what}")
            self.world.run(TICK)

    def await_write(self, within=20):
        since = self.world.now
        self.expect("a write to be acknowledged", lambda: self.acknowledged_at > since + TICK, within)

    def await_all_following(self, within=20):
        def all_follow():
            token = (leader := self.leader()) and leader.gate_token()
            followers = [pod for pod in self.pods.values() if pod is not leader]
            settled = self.state.copies == min(self.copies, len(self.pods))
            return token and settled and all(self.report(pod).follows(token) for pod in followers)

        self.expect("a leader that all others follow", all_follow, within)
        self.await_write(within)

    def gate_opened(self, pod):
        self.world.counts["promotions"] += 1
        # A server that has stopped, or follows nobody after a restart, shows no client anything.
        if self.promised and pod.server and pod.server.primary:
            lost = sorted(self.acknowledged - pod.disk.values())
            self.world.check(not lost, "P7", f"{pod.name} leads without {len(lost)} acknowledged writes, as {lost[:3]}")

    # The operator, the servers and their clients

    def _tick(self):
        self.world.after(TICK, self._tick)
        if not self.operator_down:
            self._write_roster()
        pods = [pod for pod in self.living if pod.server]
        for pod in pods:
            if self.writing and (token := pod.gate_token()) and (added := pod.server.append(next(self._numbers))):
                self._pending.append((pod, pod.server, token, *added))
        for pod in pods:
            if not pod.lagging and self.world.chance(0.7):
                pod.server.replicate()
        self._pending = [write for write in self._pending[-10:] if not self._is_over(pods, *write)]

    def _is_over(self, pods, pod, server, token, index, entry):
        if pod.server is not server or not server.primary or pod.gate_token() != token:
            return True
        followers = [other.server for other in pods if other.server.source == pod.address]
        if 1 + sum(follower.holds(index, entry) for follower in followers) < self.app_copies:
            return False
        self.acknowledged.add(entry[1])
        self.acknowledged_at = self.world.now
        self.world.counts["acknowledged writes"] += 1
        return True

    def _write_roster(self):
        facts = [(pod.uid, pod.priority, pod.terminating) for pod in self.pods.values()]
        versions = [self.store.entries.get(key) for key in (KEYS.roster, KEYS.promotion_state)]
        inputs = facts, versions, self.size, self.copies, self.forgotten, self.paused, list(self.hooks)
        if inputs == self._last_inputs and versions[0]:
            return
        self._last_inputs, state, stored = inputs, self.state, self.read(KEYS.roster, Roster) or Roster()
        kept = {*state.keepers, *(member.name for member in stored.members)} if state.copies else self.status_keepers
        self.status_keepers = {*kept, *self.names, *self.pods}
        members = [
            Member(
                uid=pod.uid,
                name=name,
                address=pod.address,
                priority=pod.priority,
                terminating=pod.terminating,
                lacks_hooks=not pod.has_hooks,
            )
            for name, pod in sorted(self.pods.items())
        ]
        keepers = tuple(sorted(self.status_keepers))
        hooks = Hooks(**self.hooks, copies=self.copies, keepers=keepers, forgotten=self.forgotten)
        roster = Roster(members=tuple(members), lease_ms=LEASE_MS, hooks=hooks, health=self.health, paused=self.paused)
        if roster != stored:
            self.store.commit({}, {KEYS.roster: encode(roster)})

    async def _is_closed(self, address, _port):
        pod = self.by_address[address]
        return pod.server is None or pod.port_closed
