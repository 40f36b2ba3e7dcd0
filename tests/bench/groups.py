"""On the local cluster: many groups, in 20 namespaces, on one Raft Ensemble. The aims: no idle API request for each
group, a failover within 10% of a lone group's, and an operator of at most 150 MiB.

One group has real pods. The others' pods exist only in the API server, and their members are election drivers in one
process. A failover runs from freezing the real leader's agent, halfway between two renewals, to the first answer by
another pod through the Service.

    hack/cluster run .venv/bin/python -m tests.bench.groups [--trials 7] [--idle 62] [--namespaces 20] [COUNT...]
"""

import argparse
import contextlib
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from tenure.common import names
from tenure.controller.runtime import cache
from tenure.election.core import hold_time
from tenure.election.records import DEFAULT_LEASE_MS
from tests.bench.race.results import Results
from tests.bench.race.scene import scene
from tests.bench.scale.crowd import Crowd
from tests.bench.scale.meters import Machine, cpu_percent, mib, raft_costs, scrape
from tests.e2e.support import ensembles, handovers
from tests.e2e.support.cluster import Cluster
from tests.support.waiting import wait_for

ENSEMBLE = "shared"
OPERATOR_PORT = 8080
RENEWAL_PERIOD = DEFAULT_LEASE_MS / 4000

# It waits on its input, so the time that it takes to start is no part of a trial.
_FREEZER = """
pid=$(grep -lszx "TENURE_MEMBER=$1" /proc/[0-9]*/environ | cut -d/ -f3)
echo "$pid"
read -r _ && kill -STOP "$pid" && read -r _
kill -CONT "$pid"
"""


def operators(cluster):
    return [scrape(pod["status"]["podIP"], OPERATOR_PORT) for pod in cluster.operator_pods()]


def nodes(world):
    pods = sorted(world.ensemble_pods(ENSEMBLE).items())
    return [scrape(pod["status"]["podIP"], names.RAFT_STATUS_PORT) for _, pod in pods]


def growth(before, after, name):
    return [last[name] - first[name] for first, last in zip(before, after, strict=True)]


def idle(world, seconds):
    """Each figure of the operator is the larger replica's."""
    before, store, machine = operators(world.cluster), nodes(world), Machine()
    time.sleep(seconds)
    after = operators(world.cluster)
    return {
        "idle_seconds": seconds,
        "operator_api_requests": max(growth(before, after, "tenure_operator_api_requests_total")),
        "operator_cpu_percent": max(map(cpu_percent, before, after)),
        "operator_mib": max(map(mib, after)),
        **raft_costs(store, nodes(world)),
        **machine.use(),
    }


@contextlib.contextmanager
def frozen_between_renewals(cluster, leader):
    """Gives the time at which the agent stopped."""
    command = cluster.command("enter", leader.node, "sh", "-c", _FREEZER, "sh", leader.pod)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as freezer:
        assert freezer.stdout.readline().strip().isdigit(), f"no agent of {leader.pod} was found"
        agent = scrape(leader.address, names.STATUS_PORT)
        renewed = agent["time"] + agent["tenure_agent_lease_remaining_seconds"] - hold_time(DEFAULT_LEASE_MS)
        time.sleep((renewed + RENEWAL_PERIOD / 2 - time.monotonic()) % RENEWAL_PERIOD)
        freezer.stdin.write(b"\n")
        yield time.time()


def failover(world, load):
    handovers.candidates(world)
    old = world.leader()
    load.settled(old.pod, run=40)  # over a second, so kube-proxy is at rest
    before = operators(world.cluster)
    with frozen_between_renewals(world.cluster, old) as froze:
        new = world.leader(after=old)
        load.settled(new.pod)
    first = next(answer for answer in load.answers(since=froze) if answer.pod != old.pod)
    routing = growth(before, operators(world.cluster), "tenure_operator_route_seconds_sum")
    return {"seconds": first.time - froze, "operator_seconds": max(routing)}


def restart(cluster):
    """A new replica lists everything at once, so this may be when it is largest."""
    began = time.monotonic()
    cluster.restart_operator()
    ready = time.monotonic() - began
    time.sleep(15)
    return {"ready_seconds": ready, "operator_mib": max(map(mib, operators(cluster)))}


def measure(world, crowd, count, options, results):
    began = time.monotonic()
    crowd.grow_to(count - 1)
    start = {"seconds_to_add": time.monotonic() - began, "lost_while_adding": crowd.drivers.report()["tenures_lost"]}
    time.sleep(5)  # for the last groups' status and Events
    results.add(f"{count} groups, idle", **start, **idle(world, options.idle), **crowd.drivers.report())
    load = world.load(rate=100, timeout=1, seconds=60 + 15 * options.trials)
    for _ in range(options.trials):
        results.add(f"{count} groups, failover", **failover(world, load))
    load.stop(wait=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("counts", nargs="*", type=int, default=[1, 20, 200])
    parser.add_argument("--trials", type=int, default=7)
    parser.add_argument("--namespaces", type=int, default=20, help="for all but the group that has real pods")
    parser.add_argument(
        "--idle", type=float, default=cache.AUDIT_PERIOD + cache.AUDIT_DELAY, help="by default, one round of lists"
    )
    options, cluster, results = parser.parse_args(), Cluster(), Results("groups")
    counts = sorted(options.counts)
    with scene(cluster, "Raft", "groups") as world, tempfile.TemporaryDirectory() as directory:
        cluster.restart_operator()  # so that it holds no memory from earlier work
        world.kube.create("Ensemble", ENSEMBLE, spec={"replicas": 3, "allowedNamespaces": {"selector": {}}})
        world.start(ensembleRef={"name": ENSEMBLE})
        ensembles.settled(world, 3, ENSEMBLE)
        with contextlib.closing(Crowd(world, ENSEMBLE, Path(directory), options.namespaces)) as crowd:
            for count in counts:
                measure(world, crowd, count, options, results)
            results.add(f"{counts[-1]} groups, operator restarted", **restart(cluster), **crowd.drivers.report())
    wait_for(lambda: not world.kube.get("Namespace", world.namespace), "the groups to go", 300, 1)

    print("One group has real pods. The others' members are election drivers in one process.")
    medians = {count: statistics.median(results.values(f"{count} groups, failover")) for count in counts}
    for count, median in medians.items():
        print(f"{count} groups: median failover {median:.3f} s, {median / medians[counts[0]] - 1:+.1%} on the first")


if __name__ == "__main__":
    main()
