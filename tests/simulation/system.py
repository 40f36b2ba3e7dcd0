"""One run: a whole system is built from the seed, suffers, is healed, and must then work."""

import random
from dataclasses import dataclass

from tenure.common.names import FOLLOWER, LEADER
from tenure.controller.groups.routing.core import PodId, Route
from tenure.raft.core import leader as raft_leader
from tenure.raft.core import log as raft_log
from tests.simulation.api_server import ENSEMBLES, GROUP, PODS, SLICES, ApiServer
from tests.simulation.client import Customer, History
from tests.simulation.ensemble import Ensemble
from tests.simulation.faults import FAULTS, LEASES_MS, Faults
from tests.simulation.members import FENCED, GROUP_UID, Member, Referee
from tests.simulation.operators import Operator
from tests.simulation.world import FASTEST, SLOWEST, World

STRAGGLERS = 3.5  # no message is in the network for longer
RECOVERY = 20.0
CALM = {
    "latency": 0.002,
    "loss": 0,
    "duplication": 0,
    "straggling": 0,
    "disk_latency": 0.005,
    "watch_lag": 0.002,
    "stale_reads": False,
    "old_operator": False,
}


@dataclass(frozen=True)
class Plan:
    """What a run is made of. `Plan.of` draws all of it; a test may fix some of it to aim at one weakness."""

    rates: dict
    seconds: float
    nodes: int
    members: int
    customers: int
    lease_ms: int
    latency: float
    loss: float
    duplication: float
    straggling: float
    disk_latency: float
    watch_lag: float
    compact_bytes: int
    dawdling: float
    message_size: int
    stale_reads: bool
    longest_stop: float
    old_operator: bool  # the second replica routes as release 0.1.0 does

    @classmethod
    def of(cls, seed, **fixed):
        rng = random.Random(f"plan {seed}")
        share, fury = rng.choice([0.15, 0.3, 0.6, 1.0]), rng.choice([0.3, 1.0, 2.0])
        # Many faults at full rate would keep the system down, and a system that is down does nothing wrong.
        scale = fury * min(1.0, 0.2 / share)
        drawn = {
            "rates": {
                name: most * scale * rng.uniform(0.1, 1) for name, most in FAULTS.items() if rng.random() < share
            },
            "seconds": 20.0,
            "nodes": rng.choice([1, 3, 3, 3, 5]),
            "members": rng.choice([1, 2, 3, 3]),
            "customers": rng.choice([1, 2, 3]),
            "lease_ms": rng.choice(LEASES_MS),
            "latency": rng.choice([0.0005, 0.002, 0.01, 0.03]),
            "loss": rng.choice([0, 0, 0.01, 0.05, 0.15]),
            "duplication": rng.choice([0, 0.02, 0.2]),
            "straggling": rng.choice([0, 0.01, 0.1]),
            "disk_latency": rng.choice([0.0005, 0.005, 0.05]),
            "watch_lag": rng.choice([0.002, 0.05, 1.0]),
            "compact_bytes": rng.choice([1, 8000, 1_000_000]),
            "dawdling": rng.choice([0, 0.5]),
            "message_size": rng.choice([1, 4, 1024]),
            "stale_reads": rng.random() < 0.3,
            "longest_stop": rng.choice([0.01, 0.2, 2.0]),
            "old_operator": rng.random() < 0.3,
        }
        return cls(**drawn | fixed)


def simulate(seed, **fixed):
    """Returns the world as it ended. Raises on a failure, with the end of the story as a note."""
    with World(seed) as world:
        System(world, Plan.of(seed, **fixed)).run()
    return world


class System:
    def __init__(self, world, plan):
        self.world, self.plan = world, plan
        world.note("plan", str(plan))
        world.tune(raft_leader, MAX_APPEND_ENTRIES=plan.message_size, SNAPSHOT_PIECE=256 * plan.message_size)
        world.tune(raft_log, COMPACT_BYTES=plan.compact_bytes)
        # Tokens need a roughly right wall clock only if records are lost.
        self.largest_wall_error = 0.3 if {"lose_records", "lose_most_disks"} & plan.rates.keys() else 36_000.0
        self.deleted = self.ruined = False
        self.ensemble = Ensemble(world, plan.nodes)
        self.ensemble.dawdling = plan.dawdling
        self.ensemble.on_applied.append(self._applied)
        self.history = History(self.ensemble)
        self.referee = Referee(world)
        self.api = ApiServer(self.ensemble, plan.lease_ms)
        self.operators = [Operator(self.api, self.ensemble, self.referee, f"operator{n}") for n in (1, 2)]
        self.operators[1].routes_early = not plan.old_operator
        self.customers = [
            Customer(self.ensemble, self.history, f"client{n}", world.span(0.1, 1.0)) for n in range(plan.customers)
        ]
        self.members = []
        for n in range(plan.members):
            self.add_pod(f"pod{n}")
        for machine in world.machines:
            machine.clock.set_rate(world.random.choice([SLOWEST, FASTEST, 1.0]))
            machine.start()

    def add_pod(self, name):
        uid = f"{name}.{len(self.referee.members)}"
        member = Member(self.referee, self.ensemble, name, uid, stale_reads=self.plan.stale_reads)
        member.longest_stop = self.plan.longest_stop
        self.members.append(member)
        self.api.add_pod(PodId(name, uid))
        member.start()

    def end_pod(self, member):
        member.end()
        self.members.remove(member)
        return PodId(member.pod_name, member.uid)

    def run(self):
        world, plan = self.world, self.plan
        world.run(world.random.choice([0.0, 2.0]))
        self._set_weather(plan.latency, plan.loss, plan.duplication, plan.straggling, plan.disk_latency, plan.watch_lag)
        faults = Faults(self, plan.rates)
        world.run(plan.seconds)
        world.note("healing", "all faults end")
        faults.heal()
        self._set_weather()
        self._expect_progress()
        self.history.check()
        reported = any(operator.reports_loss_of for operator in self.operators)
        world.check(self.ruined or not reported, "P5", "a majority's disks were reported lost, and were not")
        world.run(0)

    def _set_weather(self, latency=0.001, loss=0, duplication=0, straggling=0, disk_latency=0.002, watch_lag=0.002):
        network = self.world.network
        network.latency, network.loss, network.duplication, network.straggling = latency, loss, duplication, straggling
        self.ensemble.disk_latency = disk_latency
        for operator in self.operators:
            operator.watch_lag = watch_lag

    def ruin(self):
        self.ruined, self.history.void_from = True, self.world.now
        self.world.after(max(LEASES_MS) / 1000 + 1, self._agree_to_a_recovery)

    def _agree_to_a_recovery(self):
        resource = self.api.ensemble
        if resource.recover != resource.founding.cluster in [operator.reports_loss_of for operator in self.operators]:
            self.world.note("person", "agrees to a recovery")
            self.api.edit(ENSEMBLES, GROUP, recover=resource.founding.cluster)
        self.world.after(0.3, self._agree_to_a_recovery)

    def _applied(self, data, changed):
        if FENCED in changed and (item := data.get(FENCED)):
            self.referee.fenced_write_applied(int(item[0]))

    # Progress

    def _expect_progress(self):
        healed_at, size = self.world.now, self.api.ensemble.replicas
        self._await("a Raft leader with the wanted members", lambda: self.ensemble.has_converged_on(size))
        self._await("each client to write, and to read each key", lambda: self._clients_are_served(healed_at))
        if self.deleted:
            self._await("the group's deletion", self.is_deleted)
            self.world.run(STRAGGLERS)
        else:
            self._await("a leader, with the label, the slices and the status", self.is_routed)

    def _await(self, what, condition):
        give_up_at = self.world.now + RECOVERY
        while not condition():
            self.world.check(self.world.now < give_up_at, "progress", f"waited {RECOVERY:g} s for {what}")
            self.world.run(0.05)

    def _clients_are_served(self, since):
        # Reading each key also shows the history whether an acknowledged write was lost.
        read = all(any(client.last_read[key] > since for client in self.customers) for key in Customer.KEYS)
        return not self.customers or (read and any(client.last_commit > since for client in self.customers))

    def is_deleted(self):
        return self.api.group.uid != GROUP_UID

    def is_routed(self):
        if not (leader := self.referee.leader()):
            return not self.members
        route = Route(leader.token(), PodId(leader.pod_name, leader.uid))
        pods, slices = self.api.objects[PODS].values(), self.api.objects[SLICES].values()
        return (
            self.api.group.status == route
            and all(pod.role == (LEADER if pod.id == route.pod else FOLLOWER) for pod in pods)
            and all((each.mark, each.pod) == (route.mark, route.pod) for each in slices)
        )
