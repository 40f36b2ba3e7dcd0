"""On the local cluster, with the quickstart: from `kubectl apply` to the first answer through `<group>-leader`,
and from the silent death of the leader's node (cut, then stop) to the first answer by another pod.

    hack/cluster run .venv/bin/python -m tests.bench.failover [--backend Raft] [--starts 3] [--deaths 5]
"""

import argparse
import json
import random
import statistics
import time

from tests.e2e.support import quickstart
from tests.e2e.support.cluster import ROOT, Cluster
from tests.e2e.support.kube import is_ready
from tests.e2e.support.quickstart import GROUP
from tests.e2e.support.world import World
from tests.support.waiting import wait_for

SERVICE = f"{GROUP}-leader"


def first_answer(world):
    began = time.time()
    quickstart.apply(world)
    load = world.load(SERVICE, rate=20, timeout=1)
    answers = wait_for(load.answers, "the first answer", 120, 0.2)
    load.stop(wait=False)
    return answers[0].time - began


def wait_until_whole(world):
    """Asks the processes themselves, since the status of a node that has just come back is stale."""

    def whole():
        members = world.status(GROUP).get("members", [])
        serving = world.kube.get("Ensemble", GROUP).get("status", {}).get("serving") == "3/3"
        ready = all(map(is_ready, world.pods.now.values())) and [m["eligible"] for m in members] == [True] * 3
        return serving and ready and all(world.tell(pod, "/") for pod in world.members(GROUP))

    wait_for(whole, "all members and the whole ensemble", 120, 0.5)
    world.cluster.wait_for_operator()


def node_death(world):
    """The gap, and whether the store's own leader died too."""
    cluster = world.cluster
    wait_until_whole(world)
    old = world.leader(GROUP)
    store_leader = world.pods.now[world.kube.get("Ensemble", GROUP)["status"]["leader"]]
    survivors = [node for node in cluster.nodes if node != old.node]
    # The varying number of answers spreads the deaths over the time between two renewals.
    load = world.load(SERVICE, rate=100, nodes=survivors, timeout=1).settled(old.pod, run=random.randrange(100, 125))
    died = quickstart.power_off(cluster, old.node)
    new = wait_for(lambda: [a for a in load.answers(since=died) if a.pod != old.pod], "another pod", 60, 0.25)
    load.stop(wait=False)
    gap, too = new[0].time - died, store_leader["spec"]["nodeName"] == old.node
    # A second between a write and the answer is kube-proxy's, and not the election's.
    writes = " ".join(f"{moment.time - died:.2f}" for moment in world.slices.moments if moment.time > died - 1)
    what = "node died with the store's leader" if too else "node died"
    print(f"{world.backend}: {what}; slices written after {writes} s; next answer after {gap:.2f} s", flush=True)

    # Without this, each round would restart the same containers, and the kubelet would back off for longer.
    doomed = [(world.kube, pod) for pod in world.pods.now.values()]
    doomed += [(cluster.system, pod) for pod in cluster.operator_pods()]
    for kube, pod in doomed:
        if pod["spec"]["nodeName"] == old.node:
            kube.delete("Pod", pod["metadata"]["name"], grace=0)
    cluster.heal(old.node)
    cluster.start(old.node)
    return gap, too


def summary(seconds):
    return {"median": round(statistics.median(seconds), 2), "all": [round(value, 2) for value in seconds]}


def measure(cluster, backend, starts, deaths):
    firsts, gaps = [], []
    for start in range(starts):
        world = World(cluster, backend, f"bench-failover-{backend}")
        try:
            firsts.append(first_answer(world))
            print(f"{backend}: first answer after {firsts[-1]:.2f} s", flush=True)
            for _ in range(deaths if start == starts - 1 else 0):
                gaps.append(node_death(world))
        except Exception:
            world.save_evidence()
            raise
        finally:
            world.close()
        wait_for(lambda world=world: not world.kube.list("Pod"), "the pods to go", 60, 0.5)
    return {
        "apply_to_first_answer_s": summary(firsts),
        "node_death_to_first_answer_s": summary([gap for gap, _ in gaps]),
        "store_leader_died_too": [too for _, too in gaps],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["Raft", "ZooKeeper"], action="append")
    parser.add_argument("--starts", type=int, default=3)
    parser.add_argument("--deaths", type=int, default=5)
    options = parser.parse_args()
    cluster, results = Cluster(), {}
    (ROOT / "out").mkdir(exist_ok=True)
    for backend in options.backend or ["Raft", "ZooKeeper"]:
        cluster.may_disrupt = True
        try:
            results[backend] = measure(cluster, backend, options.starts, options.deaths)
        finally:
            cluster.restore()
        (ROOT / f"out/failover-{backend}.json").write_text(json.dumps(results[backend]))
        print(backend, json.dumps(results[backend]))
    if len(results) == 2:
        raft, zookeeper = (results[name]["node_death_to_first_answer_s"]["median"] for name in ("Raft", "ZooKeeper"))
        print(f"Node death, ZooKeeper / Raft: {zookeeper / raft:.2f}")


if __name__ == "__main__":
    main()
