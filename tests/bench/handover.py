"""On the local cluster, under 200 new connections a second: the longest pause between answers, and the failed
connections, for each way of changing the leader. The peer is the same transfer with `gate: None`.

    hack/cluster run .venv/bin/python -m tests.bench.handover [--backend Raft] [--transfers 20] [--rounds 2]
"""

import argparse
import json
import statistics
import time
from collections import defaultdict

from tests.e2e.support import handovers
from tests.e2e.support.cluster import ROOT, Cluster
from tests.e2e.support.handovers import candidates, start_load
from tests.e2e.support.world import World


class Timeline:
    def __init__(self):
        self._events = defaultdict(list)

    def measure(self, name, load, change):
        """`change` returns the pod that then leads."""
        began = time.time()
        load.settled(change())
        self._events[name].append((load, began, time.time()))

    def rows(self):
        for name, events in self._events.items():
            pauses = [1000 * load.longest_pause(began, ended) for load, began, ended in events]
            yield {
                "event": name,
                "times": len(events),
                "median_pause_ms": round(statistics.median(pauses)),
                "worst_pause_ms": round(max(pauses)),
                "failed": sum(len(load.failures(since=began, until=ended)) for load, began, ended in events),
                "connections": sum(len(load.select(began, ended)) for load, began, ended in events),
            }


def with_gate(world, timeline, transfers, rounds):
    cluster, leader = world.cluster, world.start()
    load = start_load(world, leader)

    def planned(name, change):
        candidates(world)
        timeline.measure(name, load, lambda: change(world, world.leader()).pod)

    def kill(name, pod):
        timeline.measure(name, load, lambda: handovers.kill_app(world, load, pod).pod)

    for _ in range(5):
        timeline.measure("nothing", load, lambda: load.settled(leader.pod, run=10) and leader.pod)
    for _ in range(transfers):
        planned("transfer", handovers.transfer)
    for _ in range(rounds):
        planned("delete the leader", handovers.delete)
        candidates(world)
        old = world.leader()
        kill("app killed", old.pod)
        world.leader(after=old)
    planned("rollout restart", handovers.restart)
    planned("drain its node", handovers.drain)
    candidates(world)
    cluster.wait_for_operator()
    last = world.leader()
    cluster.scale_operator(0)
    cluster.stop("control")
    kill("app killed, no control plane", last.pod)
    load.stop()
    cluster.restore()
    cluster.may_disrupt = True
    world.leader(after=last)


def without_gate(world, timeline, transfers):
    leader = world.start(gate="None")
    world.service("mine", target=8080)
    load = start_load(world, leader)
    for _ in range(transfers):
        candidates(world)
        timeline.measure("transfer, gate: None", load, lambda: handovers.transfer(world, world.leader()).pod)
    load.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["Raft", "ZooKeeper"], default="Raft")
    parser.add_argument("--transfers", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=2, help="of deleting the leader and of killing its app")
    options = parser.parse_args()
    cluster, timeline = Cluster(), Timeline()
    cluster.may_disrupt = True
    try:
        for scenario in (
            lambda world: without_gate(world, timeline, 5),
            lambda world: with_gate(world, timeline, options.transfers, options.rounds),
        ):
            world = World(cluster, options.backend, f"bench-handover-{options.backend}")
            try:
                scenario(world)
            except Exception:
                world.save_evidence()
                raise
            finally:
                world.close()
    finally:
        cluster.restore()
    rows = list(timeline.rows())
    (ROOT / "out").mkdir(exist_ok=True)
    (ROOT / f"out/handover-{options.backend}.json").write_text(json.dumps(rows))
    print(f"{'event':<30}{'times':>6}{'median ms':>11}{'worst ms':>10}{'failed':>8}{'of':>8}")
    for row in rows:
        print("{:<30}{:>6}{:>11}{:>10}{:>8}{:>8}".format(*row.values()))


if __name__ == "__main__":
    main()
