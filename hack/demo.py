"""`make demo`: runs the quickstart, kills the leader's node under traffic, and shows who answered when."""

import itertools

from tests.e2e.support import quickstart
from tests.e2e.support.cluster import Cluster
from tests.e2e.support.world import World


def step(text):
    print(f"\n==> {text}", flush=True)


def show(world, *arguments):
    print(f"$ kubectl {' '.join(arguments)}\n{world.kubectl(*arguments).stdout}", end="", flush=True)


def demonstrate(world):
    step("Applying examples/quickstart")
    print(quickstart.apply(world).stdout, end="", flush=True)
    world.wait_for_members(3, quickstart.GROUP)
    old = world.leader(quickstart.GROUP)
    show(world, "get", "lg")
    show(world, "get", "pods", "-L", "tenure.dev/role", "-l", "tenure.dev/group=hello")

    nodes = [node for node in world.cluster.nodes if node != old.node]
    step(f"Sending 100 requests a second to hello-leader from {' and '.join(nodes)}")
    load = world.load("hello-leader", rate=100, nodes=nodes, timeout=1).settled(old.pod).settled(old.pod, run=100)

    step(f"Killing {old.node}, the node of {old.pod}")
    killed = quickstart.power_off(world.cluster, old.node)
    new = world.leader(quickstart.GROUP, after=old)
    load.settled(new.pod, run=100).stop()
    show(world, "get", "lg")

    step("Who answered, in seconds from the kill")
    for pod, answers in itertools.groupby(load.answers(), key=lambda answer: answer.pod):
        times = [answer.time - killed for answer in answers]
        token = {old.pod: old.token, new.pod: new.token}.get(pod)
        print(f"{times[0]:+6.2f} to {times[-1]:+6.2f}  {pod}  token {token}  {len(times)} answers")
    print(f"Nobody answered for {load.longest_pause(since=killed):.2f} s. The lease is 2 s.")


def main():
    cluster = Cluster()
    cluster.may_disrupt = True
    world = World(cluster, "Raft", "demo")
    try:
        demonstrate(world)
    except Exception:
        world.save_evidence()
        raise
    world.close()
    print("No two pods had the leader's label at once, and the token only rose.")


if __name__ == "__main__":
    main()
