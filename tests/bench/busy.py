"""On the local cluster: failovers at the default lease while every core is kept busy and nothing fails. The aim is 0.
Slices may move to a standby on suspicion, and no request may fail for that.

A Raft group and a ZooKeeper group run side by side, each with three members, three store nodes and a client.

    hack/cluster run .venv/bin/python -m tests.bench.busy [--seconds 600] [--burners 4]
"""

import argparse
import contextlib
import os
import subprocess
import sys
import time

from tenure.common import names
from tests.bench.race.results import Results
from tests.bench.race.scene import scene
from tests.bench.scale.meters import Machine, scrape
from tests.e2e.support import ensembles
from tests.e2e.support.cluster import Cluster
from tests.e2e.support.promises import is_detour

GROUPS = {"raft": "Raft", "zookeeper": "ZooKeeper"}
SAMPLE_PERIOD = 0.37  # no multiple of the time between renewals, so samples fall all over it

_BURN = """
import os, sys, time
parent, end = os.getppid(), time.monotonic() + float(sys.argv[1])
while time.monotonic() < end and os.getppid() == parent:
    sum(range(100_000))
"""


@contextlib.contextmanager
def burning(count, seconds):
    """Each has a session of its own, since Linux may share the CPU by session, and then all would count as one."""
    command = [sys.executable, "-ISc", _BURN, str(seconds)]
    burners = [subprocess.Popen(command, start_new_session=True) for _ in range(count)]
    try:
        yield
    finally:
        for burner in burners:
            burner.kill()
            burner.wait()


def lease_left(leader):
    return scrape(leader.address, names.STATUS_PORT)["tenure_agent_lease_remaining_seconds"]


def raft_term(world):
    pods = world.ensemble_pods("raft").values()
    return max(scrape(pod["status"]["podIP"], names.RAFT_STATUS_PORT)["tenure_raft_term"] for pod in pods)


def detours(world, group, since):
    moments = (moment.objects for moment in world.slices.moments if moment.time > since)
    ours = (body for slices in moments for name, body in slices.items() if name.startswith(f"{group}-leader-"))
    return len({body["metadata"]["annotations"]["mark.tenure.dev/main.pulse"] for body in ours if is_detour(body)})


def measure(world, seconds, burners, results):
    for group, backend in GROUPS.items():
        world.group(group, ensemble={"backend": backend})
        world.workload(group)
    for group in GROUPS:
        world.wait_for_members(3, group)
        ensembles.settled(world, 3, group)
    first = {group: world.leader(group) for group in GROUPS}
    load = world.load(*(f"{group}-leader" for group in GROUPS), rate=20, seconds=seconds + 120).settled()
    term, left = raft_term(world), {group: [] for group in GROUPS}

    with burning(burners, seconds + 30):
        began, machine = time.time(), Machine()
        while time.time() < began + seconds:
            for group in GROUPS:
                left[group].append(lease_left(world.leader(group)))
            time.sleep(SAMPLE_PERIOD)
        ended, use = time.time(), machine.use()
    # A tenure that lapsed at the very end has been replaced by the time that these requests are answered.
    load.settled(run=10).stop()

    for group, backend in GROUPS.items():
        requests = load.select(since=began, until=ended, target=f"{group}-leader")
        results.add(
            backend,
            seconds=ended - began,
            burners=burners,
            **use,
            # Each tenure takes the next token, so this counts one that was too short to be seen as well.
            failovers=world.leader(group).token - first[group].token,
            early_routes=detours(world, group, began),
            least_lease_left_seconds=min(left[group]),
            lease_samples=len(left[group]),
            requests=len(requests),
            failed_requests=sum(bool(request.error) for request in requests),
            slowest_request_seconds=max(request.time - request.sent for request in requests),
            **({"raft_elections": raft_term(world) - term} if backend == "Raft" else {}),
        )
    if any(sum(results.values(backend, "failovers")) for backend in GROUPS.values()):
        world.save_evidence()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--burners", type=int, default=2 * os.cpu_count(), help="by default, two for each core")
    options = parser.parse_args()
    with scene(Cluster(), None, "busy") as world:
        measure(world, options.seconds, options.burners, Results("busy"))


if __name__ == "__main__":
    main()
