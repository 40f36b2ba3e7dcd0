"""A namespace for one benchmark's subjects."""

import contextlib
import signal
import sys

from tests.e2e.support.world import World
from tests.support.waiting import wait_for


@contextlib.contextmanager
def scene(cluster, backend, title):
    """A `World` that may harm the cluster. Its pods are gone before the next one starts."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    cluster.may_disrupt = True
    world, failed = World(cluster, backend, f"bench-{title}"), True
    try:
        yield world
        failed = False
    finally:
        try:
            cluster.restore()
        finally:
            world.close(failed)
    wait_for(lambda: not world.kube.list("Pod"), "the pods to go", 60, 0.5)
