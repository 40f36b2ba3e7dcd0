"""What one group's flood does to the lease renewals of other groups on the same ensemble.

    python -m tests.bench.tenants [--backend raft|zookeeper] [--seconds 8] [FLOOD...]

Three store processes with mutual TLS and fsync, five bystander groups with the default lease, and the flood's process.
The aim: no bystander loses a tenure.
"""

import argparse
import asyncio
import re
import statistics
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path

import uvloop

from tenure.controller.ensembles.backends.raft.backend import RaftBackend
from tenure.controller.ensembles.backends.zookeeper.backend import ZooKeeperBackend
from tests.bench.race.results import OUT, Results
from tests.bench.raft import cpu_seconds
from tests.support.flood import flood
from tests.support.raft import RaftCluster
from tests.support.tenants import SharedStore
from tests.support.waiting import eventually
from tests.support.zookeeper import ZooKeeperCluster

BYSTANDERS = 5
FLOODS = {
    "8-agents": {"agent_values": 32},
    "64-writers": {"values": 64},
    "240-writers": {"values": 240},
    "false-renewals": {"renewals": 1000},
    "everything": {"values": 64, "renewals": 200, "watches": 6000, "connections": 16},
    "raw-frames": {"frames": 72, "idlers": 30},  # Raft only
    "three-groups": {"values": 8},  # each of three groups: they fill the store, and make its snapshots large
}


async def start(backend, directory, stack):
    """The store, its processes and its default lease."""
    if backend == "raft":
        cluster = await stack.enter_async_context(RaftCluster(directory, tls=True))
        return SharedStore(cluster, cluster.address, stack), cluster.nodes, RaftBackend.default_lease_ms
    cluster = stack.enter_context(ZooKeeperCluster(directory))
    return await SharedStore.on_zookeeper(cluster, stack), cluster.servers, ZooKeeperBackend.default_lease_ms


def peak_mib(server):
    found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())
    return found and int(found[1]) / 1024


async def measure(directory, options):
    results = Results(f"tenants-{options.backend}")
    async with AsyncExitStack() as stack:
        shared, servers, lease_ms = await start(options.backend, directory, stack)
        groups = [await shared.add_group(f"bystander-{n}", lease_ms) for n in range(BYSTANDERS)]
        members = await asyncio.gather(*(stack.enter_async_context(shared.leader(keys)) for keys in groups))

        async def observe(row, work):
            await eventually(lambda: all(each.election.held_token() for each in members), "leaders", timeout=60)
            lost = sum(member.tenures_lost for member in members)
            for member in members:
                member.writes.clear()
            began, used = time.monotonic(), [cpu_seconds([server.process.pid]) for server in servers]
            outcomes = sum(await asyncio.gather(*work), Counter())
            busiest = max(cpu_seconds([each.process.pid]) - old for each, old in zip(servers, used, strict=True))
            took = [seconds * 1000 for member in members for seconds in member.writes]
            results.add(
                row,
                tenures_lost=sum(member.tenures_lost for member in members) - lost,
                renewals=len(took),
                median_ms=statistics.median(took),
                worst_ms=max(took),
                busiest_server_cpu_percent=100 * busiest / (time.monotonic() - began),
                servers_peak_mib=max(peak_mib(server) or 0 for server in servers),
                servers_ended=sum(server.process.poll() is not None for server in servers),
                flood=outcomes,
            )

        await observe("no flood", [asyncio.sleep(options.seconds, Counter())])
        for name in options.floods or [name for name in FLOODS if options.backend == "raft" or name != "raw-frames"]:
            greedy = [await shared.add_group("flood") for _ in range(3 if name == "three-groups" else 1)]
            floods = [flood(shared.address, shared.credentials(k), k, options.seconds, **FLOODS[name]) for k in greedy]
            await observe(name, floods)
            for keys in greedy:
                await shared.operator.purge(keys.prefix, timeout=60)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("floods", nargs="*", metavar="FLOOD", help=", ".join(FLOODS))
    parser.add_argument("--backend", choices=["raft", "zookeeper"], default="raft")
    parser.add_argument("--seconds", type=float, default=8)
    options = parser.parse_args()
    if unknown := set(options.floods) - set(FLOODS):
        parser.error(f"there is no flood named {unknown.pop()}")
    OUT.mkdir(exist_ok=True)
    # The system's temporary directory may be in memory, where fsync is free.
    with tempfile.TemporaryDirectory(dir=OUT) as directory:
        uvloop.run(measure(Path(directory), options))


if __name__ == "__main__":
    main()
