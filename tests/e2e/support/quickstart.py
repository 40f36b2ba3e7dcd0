"""examples/quickstart, as the tests, the demo and the benchmark run it."""

import time

import yaml

from tests.e2e.support.cluster import ROOT

GROUP = "hello"
SERVICES = ("hello-leader", "hello")
FOLDER = ROOT / "examples/quickstart"


def apply(world):
    """As the README says. For ZooKeeper, with the one field that chooses it."""
    if world.backend == "Raft":
        return world.kubectl("apply", "-f", FOLDER)
    return world.apply(*bodies(world.backend))


def bodies(backend):
    """The group, the Deployment and the Service."""
    group, *others = (yaml.safe_load(file.read_text()) for file in sorted(FOLDER.glob("*.yaml")))
    if backend != "Raft":
        group["spec"]["ensemble"] = {"backend": backend}
    return [group, *others]


def power_off(cluster, node):
    """Kills a node in silence, and returns a time just before that."""
    began = time.time()
    cluster.cut(node)
    cluster.stop(node)
    return began
