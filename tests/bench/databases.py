"""On the local cluster: the PostgreSQL and Redis recipes beside Patroni and Sentinel, with the same writers and faults.

Each event gives the time until a write commits, and how many acknowledged writes the next primary lacks.

    hack/images servers peers
    hack/cluster run .venv/bin/python -m tests.bench.databases [--deaths 3] [--cuts 1] [--switchovers 3] [SCENE...]
"""

import argparse
import contextlib
import time

from tests.bench.failover import bare_node, revive
from tests.bench.race.replicated import Patroni, Sentinel, TenureRecipe
from tests.bench.race.results import Results
from tests.bench.race.scene import scene
from tests.e2e.support.cluster import Cluster
from tests.e2e.support.quickstart import power_off
from tests.e2e.support.writers import Writers
from tests.support.waiting import wait_for

# The subjects of a scene share each fault. No two of them change a Service within the same second, in which one would
# make the other wait for kube-proxy.
SCENES = {
    "postgresql": lambda world: [TenureRecipe(world, "postgres"), Patroni(world, tuned=True)],
    "redis": lambda world: [TenureRecipe(world, "redis"), Sentinel(world, tuned=True)],
    "redis-1s": lambda world: [TenureRecipe(world, "redis", lease=1)],
    "defaults": lambda world: [Patroni(world, tuned=False), Sentinel(world, tuned=False)],
}
DEATH, CUT, SWITCHOVER = "the primary's node dies", "it is cut off with its clients", "switchover"


class Race:
    def __init__(self, world, subjects, results):
        self._world, self._cluster, self._subjects, self._results = world, world.cluster, subjects, results

    def death(self):
        node = bare_node(self._cluster)
        with self._writing(node) as writers:
            seconds = self._first_commits(writers, power_off(self._cluster, node), node)
            self._record(DEATH, writers, seconds, node)
        revive(self._world, node)

    def cut(self):
        node = bare_node(self._cluster)
        with self._writing(node) as writers:
            struck = time.time()
            self._cluster.cut(node)
            seconds = self._first_commits(writers, struck, node)
            self._cluster.repair()
            for subject in self._subjects:
                subject.wait_until_whole()
            self._record(CUT, writers.settled(), seconds, node)

    def switchovers(self, count):
        node = bare_node(self._cluster)
        with self._writing(node) as writers:
            for subject in self._subjects * count:
                writers.settled(run=25)
                began, lost_before = time.time(), self._lost(subject, writers, node)
                subject.switch_over()
                subject.wait_until_whole()
                seconds = writers.settled().longest_pause(subject.name, began)
                lost = self._lost(subject, writers, node) - lost_before
                self._results.add(f"{SWITCHOVER}: {subject.name}", seconds=seconds, lost=lost)

    @contextlib.contextmanager
    def _writing(self, node):
        """With every primary on that node, and a writer on each node."""
        for subject in self._subjects:
            subject.lead_from(node)
        databases = {subject.name: subject.database for subject in self._subjects}
        writers = Writers(self._cluster, databases, rate=20, timeout=0.25)
        try:
            yield writers.settled(run=25)  # over a second, so that kube-proxy is at rest
        finally:
            writers.stop()

    def _others(self, node):
        return [other for other in self._cluster.nodes if other != node]

    def _first_commits(self, writers, struck, node):
        since, others = time.time(), self._others(node)
        writers.settled(others, timeout=120)
        return {each: writers.acknowledged(each.name, since, others)[0].time - struck for each in self._subjects}

    def _lost(self, subject, writers, node):
        return len(writers.missing(subject.name, subject.primary(), node=self._others(node)[0]))

    def _record(self, event, writers, seconds, node):
        old = {
            pod["status"].get("podIP") for pod in self._world.pods.now.values() if pod["spec"].get("nodeName") == node
        }
        for subject in self._subjects:
            wait_for(
                lambda subject=subject: subject.primary() not in old, f"the new primary of {subject.name}", 30, 0.2
            )
            lost = self._lost(subject, writers, node)
            self._results.add(f"{event}: {subject.name}", seconds=seconds[subject], lost=lost)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenes", nargs="*", default=list(SCENES), help=", ".join(SCENES))
    parser.add_argument("--deaths", type=int, default=3)
    parser.add_argument("--cuts", type=int, default=1)
    parser.add_argument("--switchovers", type=int, default=3)
    parser.add_argument("--keep", action="store_true", help="add to the trials of earlier runs")
    options = parser.parse_args()
    cluster, results = Cluster(), Results("databases", options.keep)
    for name in options.scenes:
        with scene(cluster, "Raft", name) as world:
            race = Race(world, SCENES[name](world), results)
            if options.switchovers:
                race.switchovers(options.switchovers)
            for event in [race.cut] * options.cuts + [race.death] * options.deaths:
                event()
    results.show("lost")


if __name__ == "__main__":
    main()
