"""On the local cluster, under 200 new connections a second: the longest pause between answers, the longest that a
request took, and the failed connections, for each way of changing the leader. The peer is `gate: None`.

    hack/cluster run .venv/bin/python -m tests.bench.handover [--backend Raft] [--rounds 5] [--keep] [SCENE...]
"""

import argparse
import time

from tests.bench.race import charts
from tests.bench.race.results import Results
from tests.bench.race.scene import scene
from tests.e2e.support import handovers
from tests.e2e.support.cluster import Cluster
from tests.e2e.support.ensembles import settled
from tests.e2e.support.handovers import candidates, start_load


class Timeline:
    def __init__(self):
        self._events = []

    def measure(self, row, load, change):
        """`change` returns the pod that then leads."""
        began = time.time()
        load.settled(change())
        self._events.append((row, load, began, time.time()))

    def save(self, results):
        """Only at the end, when every request has had its time to fail."""
        for row, load, began, ended in self._events:
            load.stop()
            failed, sent = load.failures(since=began, until=ended), load.select(began, ended)
            wait = max(result.time - result.sent for result in sent)
            results.add(
                row, seconds=load.longest_pause(began, ended), wait=wait, failed=len(failed), connections=len(sent)
            )


def planned(world, timeline, load, name, change):
    candidates(world)
    timeline.measure(f"Tenure on {world.backend}, {name}", load, lambda: change(world, world.leader()).pod)


def transfers(world, timeline, rounds):
    leader = world.start()
    load = start_load(world, leader)
    for _ in range(rounds):
        timeline.measure(f"Tenure on {world.backend}, no change", load, lambda: load.settled(run=10) and leader.pod)
    for _ in range(4 * rounds):
        planned(world, timeline, load, "transfer", handovers.transfer)
    for _ in range(rounds):
        planned(world, timeline, load, "leader's pod deleted", handovers.delete)


def crashes(world, timeline, rounds):
    load = start_load(world, world.start())

    def crash(world, old):
        handovers.kill_app(world, load, old.pod)
        return world.leader(after=old)

    for _ in range(rounds):
        old = world.leader()
        planned(world, timeline, load, "app crashes", crash)
        handovers.delete(world, old)  # or the kubelet would back off for longer each time


def maintenance(world, timeline, rounds):
    load = start_load(world, world.start())
    for _ in range(rounds):
        planned(world, timeline, load, "rollout", handovers.restart)
        world.wait_for_members(3)
        store = world.pods.now[settled(world, 3)["leader"]]["spec"]["nodeName"]
        beside = ", with store leader" if store == world.leader().node else ""
        planned(world, timeline, load, f"node drained{beside}", handovers.drain)
        world.wait_for_members(3)


def no_control_plane(world, timeline, _rounds):
    cluster, load = world.cluster, start_load(world, world.start())
    candidates(world)
    cluster.wait_for_operator()
    last = world.leader()
    cluster.scale_operator(0)
    cluster.stop("control")
    row = f"Tenure on {world.backend}, app crashes with no control plane"
    timeline.measure(row, load, lambda: handovers.kill_app(world, load, last.pod).pod)
    load.stop()
    cluster.restore()
    world.leader(after=last)


def no_gate(world, timeline, rounds):
    leader = world.start(gate="None")
    world.service("mine", target=8080)
    load = start_load(world, leader)
    for _ in range(rounds):
        planned(world, timeline, load, "transfer with gate: None", handovers.transfer)


SCENES = {
    "transfers": transfers,
    "crashes": crashes,
    "maintenance": maintenance,
    "no-control-plane": no_control_plane,
    "no-gate": no_gate,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenes", nargs="*", default=SCENES, help=", ".join(SCENES))
    parser.add_argument("--backend", choices=["Raft", "ZooKeeper"], default="Raft")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", action="store_true", help="add to the trials of earlier runs")
    options = parser.parse_args()
    cluster, results = Cluster(), Results("handover", options.keep)
    for name in options.scenes:
        with scene(cluster, options.backend, name) as world:
            timeline = Timeline()
            try:
                SCENES[name](world, timeline, options.rounds)
            finally:
                timeline.save(results)
    results.show("failed", "connections")
    for row in results.rows:
        if waits := results.values(row, "wait"):
            print(f"{row}, longest wait: median {results.median(row, 'wait'):.3f} s, worst {max(waits):.3f} s")
    charts.draw()


if __name__ == "__main__":
    main()
