"""On the local cluster, for Tenure and for client-go: from the silent death of the leader's node (cut, then stop) to
the first answer by another pod through the Service, and to the last new connection that fails. Clients wait 5 s. Also
from `kubectl apply` of the quickstart to its first answer.

    hack/images peers
    hack/cluster run .venv/bin/python -m tests.bench.failover [--deaths 5] [--starts 3] [--keep] [SCENE...]
"""

import argparse
import time

from tests.bench.race import charts, ours
from tests.bench.race.ours import Tenure
from tests.bench.race.peers import ClientGo
from tests.bench.race.results import Results
from tests.bench.race.scene import scene
from tests.e2e.support import quickstart
from tests.e2e.support.cluster import Cluster
from tests.support.waiting import wait_for

# Subjects share a death only if neither can make the other wait for kube-proxy, which syncs once a second.
SCENES = {
    "raft": ("Raft", lambda world: [Tenure(world)]),
    "raft-1s": ("Raft", lambda world: [Tenure(world, lease=1)]),
    "raft-store-leader": ("Raft", lambda world: [Tenure(world, with_store_leader=True)]),
    "zookeeper": ("ZooKeeper", lambda world: [Tenure(world)]),
    "client-go": (None, lambda world: [ClientGo(world, tuned=False), ClientGo(world, tuned=True)]),
    "client-go-tuned": (None, lambda world: [ClientGo(world, tuned=True)]),
}
DEFAULT_SCENES = [name for name in SCENES if name != "client-go-tuned"]  # "client-go" has that too
STARTS = {"start-raft": "Raft", "start-zookeeper": "ZooKeeper"}


def first_answer(world):
    began = time.time()
    quickstart.apply(world)
    load = world.load(f"{quickstart.GROUP}-leader", rate=20, timeout=1)
    return wait_for(load.answers, "the first answer", 120, 0.2)[0].time - began


def bare_node(cluster):
    cluster.wait_for_operator()
    return min(set(cluster.nodes) - {pod["spec"]["nodeName"] for pod in cluster.operator_pods()})


def node_death(world, subjects, phase, results):
    """It comes at `phase`, from 0 to 1, of the time between two of the first subject's renewals."""
    cluster, pacer = world.cluster, subjects[0]
    node = pacer.victim(bare_node(cluster))
    for subject in subjects:
        subject.lead_from(node)
    loads = {subject: subject.load([other for other in cluster.nodes if other != node]) for subject in subjects}
    for subject, load in loads.items():
        load.settled(subject.leader, run=30)  # over a second, so kube-proxy is at rest
    time.sleep((pacer.renewed_at() + phase * pacer.period - time.time()) % pacer.period)
    died = quickstart.power_off(cluster, node)

    for subject, load in reversed(loads.items()):
        target = next(iter(load.targets))

        def by_another(subject=subject, load=load, target=target):
            return [a for a in load.answers(since=died, target=target) if a.pod != subject.leader]

        first = wait_for(by_another, f"a new leader of {subject.name}", 90, 0.5)[0]
        load.settled(first.pod, run=30).stop()  # and so until the connections that went astray have timed out
        figures = {"phase": phase}
        for name, prefix in zip(load.targets, ("", "users_service_"), strict=False):
            answer = next(a for a in load.answers(since=died, target=name) if a.pod != subject.leader)
            failed = [failure.sent - died for failure in load.failures(since=died - 1, target=name)]
            figures |= {f"{prefix}seconds": answer.time - died, f"{prefix}failing_seconds": max([0.0, *failed])}
        results.add(subject.name, **figures, **subject.details(load, node, died, first))
    revive(world, node)


def revive(world, node):
    """With new pods, or the kubelet would back off for longer each time. An operator replica goes elsewhere."""
    cluster = world.cluster
    for pod in cluster.operator_pods():
        if pod["spec"]["nodeName"] == node:
            cluster.kube.patch("Node", node, spec={"unschedulable": True})
            cluster.system.delete("Pod", pod["metadata"]["name"], grace=0)
            wait_for(lambda: sum("nodeName" in p["spec"] for p in cluster.operator_pods()) == 2, "a replica", 30, 0.2)
    cluster.repair()
    for name, pod in world.pods.now.items():
        if pod["spec"].get("nodeName") == node:
            world.kube.delete("Pod", name, grace=0)
            uid = pod["metadata"]["uid"]
            wait_for(lambda uid=uid: all(p["metadata"]["uid"] != uid for p in world.pods.now.values()), f"{name} to go")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenes", nargs="*", default=[*DEFAULT_SCENES, *STARTS], help=", ".join([*SCENES, *STARTS]))
    parser.add_argument("--deaths", type=int, default=5)
    parser.add_argument("--starts", type=int, default=3)
    parser.add_argument("--keep", action="store_true", help="add to the trials of earlier runs")
    options = parser.parse_args()
    cluster, deaths, starts = Cluster(), Results("failover", options.keep), Results("start", options.keep)
    for name in options.scenes:
        if name in STARTS:
            for _ in range(options.starts):
                with scene(cluster, STARTS[name], name) as world:
                    starts.add(f"apply to first answer on {world.backend}", seconds=first_answer(world))
            continue
        backend, make = SCENES[name]
        with scene(cluster, backend, name) as world:
            subjects = make(world)
            for death in range(options.deaths):
                node_death(world, subjects, (death + 0.5) / options.deaths, deaths)
    starts.show()
    deaths.show()
    for row in deaths.rows:
        names = ("failing_seconds", "users_service_seconds", "users_service_failing_seconds")
        medians = (f"{name} {deaths.median(row, name):.3f}" for name in names if deaths.values(row, name))
        print(f"{row}, medians: {', '.join(medians)}")
    for row in (ours.row("ZooKeeper"), ClientGo.TUNED, ClientGo.DEFAULT):
        deaths.compare(row, ours.row("Raft"))
    charts.draw()


if __name__ == "__main__":
    main()
