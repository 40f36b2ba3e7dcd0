"""Each kind of fault: how it is dealt, how it is undone, and how we know that it took effect.

A kind is a function of a `Blow`. It returns (target, what it was seen to do), or None if it hit nothing.
"""

import contextlib
import itertools
import json
import os
import threading
import time
from functools import partial

from tests.chaos import databases, pressure
from tests.e2e.support.kube import UNREACHABLE

# Runs inside one node, which sees no process but its own. Signals the first process of the container that has the
# variable $1, and prints its pid once the signal has had its effect. The signal 0 only looks.
_SIGNAL = r"""
state() { sed -n 's/^State:\s*\(.\).*/\1/p' "/proc/$pid/status" 2>/dev/null; }
for pid in $(grep -lszxF "$1" /proc/[0-9]*/environ | cut -d/ -f3); do
  grep -qsE '^NSpid:.*[0-9]\s+1$' "/proc/$pid/status" && [ "$2$(state)" != STOPT ] && kill "-$2" "$pid" || continue
  for _ in $(seq 100); do
    case $2$(state) in STOPT | KILL | KILLZ | CONT[RSD] | 0[RSD]) echo "$pid"; exit ;; esac
    [ "$2" != 0 ] && sleep 0.02 || exit 0
  done
done
"""
_VARIABLES = {"app": "POD", "agent": "TENURE_MEMBER", "store": "POD_NAME", "operator": "HOSTNAME"}
_numbers = itertools.count(1)


class Blow:
    """One fault's surroundings. `hold()` returns when it is time to undo it. `aim` is the chance to pick a leader."""

    def __init__(self, stage, group, random, seconds, over, aim=0.5):
        self.stage, self.cluster, self.world = stage, stage.cluster, stage.world
        self.group, self.random, self.seconds, self._over, self._aim = group, random, seconds, over, aim
        self.in_effect = threading.Event()

    def hold(self):
        self.in_effect.set()
        self._over.wait(self.seconds)

    def until(self, condition, seconds):
        deadline = time.monotonic() + seconds
        while not (seen := condition()) and time.monotonic() < deadline and not self._over.wait(0.1):
            pass
        return seen

    def pods(self, part):
        """The pods that have this part, in the order in which to try them."""
        if part == "operator":
            pods, leader = self.stage.operators.now, None
        elif part == "store":
            pods = self.world.ensemble_pods(self.group)
            leader = self.stage.ensembles.now[self.group]["status"].get("leader")
        else:
            pods, leader = self.world.members(self.group), self.stage.leader(self.group)[1]
        aimed = self.random.random() < self._aim
        names = sorted(self.random.sample(sorted(pods), len(pods)), key=lambda name: not (aimed and name == leader))
        return [pods[name] for name in names if pods[name]["status"].get("podIP")]

    def nodes(self):
        """The nodes that are up, in the order in which to try them."""
        nodes = [pod["spec"]["nodeName"] for pod in self.pods("app")] + self.cluster.nodes
        return [node for node in dict.fromkeys(nodes) if node not in self.stage.stopped]

    def signal(self, part, pod, name):
        """The process's pid if it was there to take the signal."""
        variable = f"{_VARIABLES[part]}={_name(pod)}"
        return self.cluster.try_enter(pod["spec"]["nodeName"], "sh", "-c", _SIGNAL, "sh", variable, name)

    def drop(self, node, target, *matches):
        name = f"{os.getpid()}-{next(_numbers)}"
        self.cluster.drop(node, name, *matches)
        self.hold()
        if packets := self.cluster.undrop(node, name):
            return target, f"{packets} packets were dropped"


def _name(pod):
    return pod["metadata"]["name"]


def kill(part, blow):
    for pod in blow.pods(part):
        if pid := blow.signal(part, pod, "KILL"):
            return _name(pod), f"process {pid} ended"


def freeze(part, blow):
    for pod in blow.pods(part):
        if pid := blow.signal(part, pod, "STOP"):
            blow.hold()
            blow.signal(part, pod, "CONT")
            return _name(pod), f"process {pid} was stopped"


def freeze_operators(blow):
    pods = blow.pods("operator")
    if all(pids := [blow.signal("operator", pod, "STOP") for pod in pods]):
        blow.hold()
    for pod in pods:
        blow.signal("operator", pod, "CONT")
    if all(pids):
        return "every operator", f"processes {' and '.join(pids)} were stopped"


def _stop(blow, host, is_down):
    blow.stage.stopped.add(host)
    blow.cluster.stop(host)
    if down := is_down():
        blow.hold()
    blow.cluster.start(host)
    blow.stage.stopped.discard(host)
    return down


def stop_node(blow):
    node = blow.nodes()[0]
    if _stop(blow, node, lambda: blow.cluster.try_enter(node, "true") is None):
        return node, "its processes ended"


def stop_api_server(blow):
    def unreachable():
        with contextlib.suppress(*UNREACHABLE):
            return not blow.cluster.kube.list("Node")
        return True

    if _stop(blow, "control", unreachable):
        blow.cluster.reconnect("control")
        return "control", "it did not answer"


def cut_node(blow):
    node = blow.nodes()[0]
    return blow.drop(node, node, "iifname eth0", "oifname eth0")


def cut_node_one_way(blow):
    node = blow.nodes()[0]
    way, match = blow.random.choice([("to", "iifname eth0"), ("from", "oifname eth0")])
    return blow.drop(node, f"{way} {node}", match)


def cut_link(blow):
    """Between two nodes, which both still reach the third and the API server."""
    node, other = blow.nodes()[:2]
    pods = [*blow.world.pods.now.values(), *blow.stage.operators.now.values()]
    there = [pod["status"] for pod in pods if pod["spec"].get("nodeName") == other]
    if addresses := ", ".join({status[key] for status in there for key in ("podIP", "hostIP") if key in status}):
        return blow.drop(node, f"{node} and {other}", f"ip saddr {{ {addresses} }}", f"ip daddr {{ {addresses} }}")


def cut_pod(part, blow):
    """From every other pod and node, one way or both. Clients on its own node still reach it."""
    ways = blow.random.choice([["saddr"], ["daddr"], ["saddr", "daddr"]])
    for pod in blow.pods(part):
        if blow.signal(part, pod, "0"):
            # The node's own packets have a device on one side only.
            matches = [f"iif != 0 oif != 0 ip {way} {pod['status']['podIP']}" for way in ways]
            return blow.drop(pod["spec"]["nodeName"], f"{_name(pod)} ({', '.join(ways)})", *matches)


def lose_packets(blow):
    node, percent = blow.nodes()[0], blow.random.choice([5, 15, 30, 50])
    matches = [f"{way} eth0 numgen random mod 100 < {percent}" for way in ("iifname", "oifname")]
    return blow.drop(node, f"{percent}% on {node}", *matches)


def transfer(blow):
    token, leader = blow.stage.leader(blow.group)
    to = blow.random.choice(["", *sorted(blow.world.members(blow.group).keys() - {leader})])

    def ended():
        tenures = blow.world.status(blow.group)["elections"][0].get("tenures", [])
        return next((tenure.get("endCause") for tenure in tenures if tenure["token"] == token), None)

    if leader and not ended():
        request = {"tenure.dev/transfer": json.dumps({"token": token, "to": to})}
        blow.world.kube.patch("LeadershipGroup", blow.group, metadata={"annotations": request})
        if "transfer" in (blow.until(ended, 10) or ""):
            return leader, f"token {token} was handed over"


def _roll(blow, pods, kind, change):
    def uids():
        present = (pod["metadata"] for pod in pods(blow.group).values())
        return {pod["uid"] for pod in present if "deletionTimestamp" not in pod}

    before = uids()
    blow.world.kube.patch(kind, blow.group, spec=change)
    if blow.until(lambda: before - uids(), 20):
        return blow.group, "pods were replaced"


def roll_workload(blow):
    change = {"template": {"metadata": {"annotations": {"chaos.tenure.dev/roll": str(next(_numbers))}}}}
    return _roll(blow, blow.world.members, "Deployment", change)


def roll_ensemble(blow):
    change = {"ensemble": {"resources": {"limits": {"memory": f"{409600 + next(_numbers)}Ki"}}}}
    return _roll(blow, blow.world.ensemble_pods, "LeadershipGroup", change)


KINDS = {
    **{f"{verb.__name__} {part}": partial(verb, part) for verb in (kill, freeze) for part in _VARIABLES},
    "freeze all operators": freeze_operators,
    "stop API server": stop_api_server,
    "stop node": stop_node,
    "cut node": cut_node,
    "cut node one way": cut_node_one_way,
    "cut link": cut_link,
    "cut member": partial(cut_pod, "agent"),
    "cut store": partial(cut_pod, "store"),
    "lose packets": lose_packets,
    "starve CPU": pressure.starve_cpu,
    "slow store": pressure.slow_store,
    "flood with connections": pressure.flood_with_connections,
    "flood with downloads": pressure.flood_with_downloads,
    "flood status port": pressure.flood_status_port,
    "kill database": databases.kill_database,
    "freeze database": databases.freeze_database,
    "kill database with its volume": databases.wipe_database,
    "roll database": databases.roll_database,
    "transfer": transfer,
    "roll workload": roll_workload,
    "roll ensemble": roll_ensemble,
}


def deal(kind, blow):
    """Deals one fault, undoes it, and logs it. Returns whether it took effect."""
    began = time.time()
    try:
        hit = KINDS[kind](blow)
    except UNREACHABLE:
        hit = None
    target, effect = hit or (None, None)
    blow.stage.note("fault", kind=kind, group=blow.group, target=target, effect=effect, began=began, ended=time.time())
    return bool(hit)
