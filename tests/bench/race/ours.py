"""Tenure as a subject of tests/bench/failover.py."""

import json
import re
import time
from datetime import UTC, datetime

from tenure.common import names
from tenure.election.core import hold_time
from tests.e2e.support import ensembles, handovers
from tests.e2e.support.kube import is_ready

STAGES = "expiry", "store write", "answer"


def row(backend, lease=2, with_store_leader=False):
    return f"Tenure on {backend}, {lease} s" + (", with store leader and operator" if with_store_leader else "")


class Tenure:
    """Three members, one on each node, behind the leader Service and a user's own."""

    def __init__(self, world, lease=2, with_store_leader=False, **spec):
        self.world, self.name, self.period = world, row(world.backend, lease, with_store_leader), lease / 4
        self._lease, self._with_store_leader = lease, with_store_leader
        spread = world.template()["spec"]["topologySpreadConstraints"][0] | {"whenUnsatisfiable": "DoNotSchedule"}
        world.group(leaseDuration=f"{lease}s", **spec)
        world.workload(topologySpreadConstraints=[spread])
        world.service("mine", publishNotReadyAddresses=True)

    def victim(self, bare):
        """`bare` is the node with no operator replica."""
        world = self.world
        while True:
            world.wait_for_members(3)
            handovers.candidates(world)
            store_leader = world.pods.now[ensembles.settled(world, 3)["leader"]]
            if (node := store_leader["spec"]["nodeName"]) != bare:
                return node if self._with_store_leader else bare
            world.kube.delete("Pod", store_leader["metadata"]["name"])
            ensembles.settled(world, 3, replacing=ensembles.uids([store_leader]))

    def lead_from(self, node):
        world = self.world
        (self.leader,) = (name for name, pod in world.members().items() if pod["spec"]["nodeName"] == node)
        assert is_ready(world.pods.now[self.leader])
        if (current := world.leader()).pod != self.leader:
            handovers.transfer(world, current, self.leader)

    def load(self, nodes):
        return self.world.load(*handovers.SERVICES, rate=120, nodes=nodes, timeout=5)

    def renewed_at(self):
        answer = json.loads(self.world.tell(self.leader, f"/local/{names.API_PORT}/v1/elections/main?hold=bench"))
        assert answer["isLeader"], answer
        return time.time() + answer["validForMs"] / 1000 - hold_time(self._lease * 1000)

    def details(self, load, node, died, first):
        """Each stage ends at a time from a log, a watch or the client. The hosts share one clock."""
        world, new = self.world, self.world.leader()
        operators = [
            pod["metadata"]["name"] for pod in world.cluster.operator_pods() if pod["spec"]["nodeName"] != node
        ]
        claim = rf"claimed token {new.token}, (-?\d+) ms ago"
        seen, age = min(_logged(world.cluster.system.logs(name), claim) for name in operators)
        committed, _ = _logged(world.kube.logs(new.pod, names.AGENT_CONTAINER), rf"leading with token ({new.token})")
        written = next(m.time for m in world.slices.moments if m.time > died and _leads_to(m.objects, new.pod))
        ends = [died, seen - int(age) / 1000, committed, first.time]
        stages = {stage: ends[index + 1] - ends[index] for index, stage in enumerate(STAGES)}
        return stages | {"routed_seconds": written - died}


def _logged(log, pattern):
    found = re.search(rf"^(\S+ \S+) .*{pattern}", log, re.MULTILINE)
    assert found, f"no {pattern!r} in: {log[-2000:]}"
    return datetime.fromisoformat(found[1]).replace(tzinfo=UTC).timestamp(), found[2]


def _leads_to(slices, pod):
    ours = (each for name, each in slices.items() if name.startswith("app-leader-"))
    endpoints = (endpoint for each in ours for endpoint in each["endpoints"] or ())
    return any(endpoint["targetRef"]["name"] == pod and endpoint["conditions"]["ready"] for endpoint in endpoints)
