"""The injected runner in real pods: examples/singleton, exec jobs, and `runOnLeader` through faults."""

import itertools
import shutil
import time

import pytest
import yaml

from tests.e2e.support import quickstart
from tests.e2e.support.cluster import ROOT, run
from tests.e2e.support.kube import is_ready
from tests.e2e.support.world import APP, SERVERS_IMAGE
from tests.support.waiting import wait_for

# From a node, through the Service.
PING = """
import socket, sys
with socket.create_connection((sys.argv[1], 6379), 30) as server:
    server.sendall(b"AUTH change-me\\r\\nPING\\r\\n")
    lines = server.makefile()
    print(lines.readline().strip(), lines.readline().strip())
"""
# It ignores SIGTERM, and the writer is a child that has left the session.
HEARTBEAT = """trap '' TERM
setsid sh -c 'while :; do echo "$(date +%s.%N) $TENURE_TOKEN" >>/beats/$POD; sleep 0.02; done' &
wait"""


def container_status(world, pod):
    return world.pods.now[pod]["status"]["containerStatuses"][0]


@pytest.mark.backends("Raft")
def test_the_singleton_example_runs_a_stock_server_on_the_leader_alone(world, cluster):
    group, secret, deployment = yaml.safe_load_all((ROOT / "examples/singleton/singleton.yaml").read_text())
    deployment["spec"]["template"]["spec"]["containers"][0]["image"] = SERVERS_IMAGE
    command = ["sh", "-c", 'echo "job got $(redis-cli ping) with $TENURE_TOKEN"']
    group["spec"]["jobs"] = [{"name": "ping", "schedule": "@yearly", "exec": {"command": command}}]
    world.apply(group, secret, deployment)
    world.wait_for_members(2, "singleton")
    first = world.leader("singleton")
    (standby,) = set(world.members("singleton")) - {first.pod}

    def inside(pod, script):
        return world.kubectl("exec", pod, "-c", "redis", "--", "sh", "-c", script, check=False).stdout.split()

    def ping():
        address = world.address("singleton-leader", 6379)[0]
        return run(cluster.command("python", cluster.nodes[0], "-ISc", PING, address)).stdout.split()

    cluster.wait_for_route(*world.address("singleton-leader", 6379))
    assert ping() == ["+OK", "+PONG"]
    programs = "command -v python3; cat /proc/[0-9]*/comm | grep -E 'tenure|redis'"
    assert inside(first.pod, programs) == ["tenure-runner", "redis-server"]
    assert (inside(standby, programs), world.kube.logs(standby, "redis")) == (["tenure-runner"], "")
    world.tenure("trigger", "singleton", "ping", "--wait")
    log = world.kube.logs(first.pod, "redis")
    assert "Ready to accept connections" in log and f"job got PONG with {first.token}" in log

    world.tenure("transfer", "singleton")
    assert ping() == ["+OK", "+PONG"]
    second = world.leader("singleton", after=first)
    assert "Received SIGTERM" in world.kube.logs(first.pod, "redis")
    assert inside(first.pod, programs) == ["tenure-runner"]

    inside(second.pod, "kill -KILL $(redis-cli info server | sed -n 's/^process_id:\\([0-9]*\\).*/\\1/p')")
    assert world.leader("singleton", after=second).pod == first.pod
    assert ping() == ["+OK", "+PONG"]
    ended = wait_for(lambda: container_status(world, second.pod)["lastState"].get("terminated"), "the restart", 30)
    assert (ended["exitCode"], container_status(world, first.pod)["restartCount"]) == (137, 0)


@pytest.mark.extended
@pytest.mark.backends("Raft")
def test_an_app_that_takes_a_minute_to_start_keeps_its_clients_and_is_not_killed(world):
    probe = {"httpGet": {"port": "http"}, "periodSeconds": 1}
    slow = {
        "command": ["sh", "-c", 'sleep 60; exec "$@"', "sh", "python3", "-ISc", APP],
        "startupProbe": {"tcpSocket": {"port": "http"}, "periodSeconds": 1, "failureThreshold": 90},
        "livenessProbe": probe | {"failureThreshold": 5, "timeoutSeconds": 5},
    }
    world.group(runOnLeader=[{"container": "app"}], ensemble=None)
    world.workload(replicas=2, container=slow)

    def starting():
        pods = world.members()
        return [name for name in pods if pods[name].get("status", {}).get("podIP") and _started(world, name)]

    (leader,) = wait_for(starting, "a command to start", 90, 1)
    (standby,) = set(world.members()) - {leader}
    wait_for(lambda: is_ready(world.pods.now[standby]) and not is_ready(world.pods.now[leader]), "readiness", 30)
    address, port = world.address("app-leader")
    assert leader in world.cluster.get(world.cluster.nodes[0], address, port, timeout=90)
    world.wait_for_members(2)
    assert world.leader().pod == leader
    assert [container_status(world, pod)["restartCount"] for pod in (leader, standby)] == [0, 0]


def _started(world, pod):
    statuses = world.pods.now[pod]["status"].get("containerStatuses", [])
    running = statuses and "running" in statuses[0]["state"]
    return running and "starting the command" in world.kube.logs(pod, "tenure-agent")


@pytest.fixture
def beats(world, cluster):
    """A directory that every node has."""
    directory = cluster.shared / f"{world.namespace}-beats"
    directory.mkdir()
    directory.chmod(0o777)
    yield directory
    shutil.rmtree(directory, ignore_errors=True)


@pytest.mark.extended
@pytest.mark.disruptive
@pytest.mark.backends("Raft")
def test_two_members_never_run_at_once_through_a_rollout_a_partition_and_the_loss_of_a_node(world, cluster, beats):
    world.group(ports=[], runOnLeader=[{"container": "app", "grace": "1s"}])
    spread = world.template()["spec"]["topologySpreadConstraints"]
    world.workload(
        container={"command": ["sh", "-c", HEARTBEAT], "volumeMounts": [{"name": "beats", "mountPath": "/beats"}]},
        volumes=[{"name": "beats", "hostPath": {"path": str(beats)}}],
        topologySpreadConstraints=[spread[0] | {"matchLabelKeys": ["pod-template-hash"]}],
    )

    def tokens():
        """Of every beat, in the order of time. The nodes share one clock."""
        lines = (line.split() for file in beats.iterdir() for line in file.read_text().split("\n")[:-1])
        return [int(token) for _, token in sorted((float(words[0]), words[1]) for words in lines if len(words) == 2)]

    def running(after=None):
        leader = world.leader(after=after)
        wait_for(lambda: tokens().count(leader.token) > 25, f"half a second of {leader}", 60, 0.2)
        return leader

    world.wait_for_members(3)
    first = running()
    world.kube.patch("Deployment", "app", spec={"template": {"metadata": {"annotations": {"at": str(time.time())}}}})
    world.wait_for_rollout()
    world.wait_for_members(3)
    second = running(after=first)
    wait_for(lambda: world.kube.get("Ensemble", "app")["status"].get("serving") == "3/3", "the ensemble", 60, 0.2)
    cluster.cut(second.node)
    third = running(after=second)
    cluster.heal(second.node)
    cluster.reconnect()
    wait_for(lambda: world.kube.get("Ensemble", "app")["status"].get("serving") == "3/3", "the ensemble", 60, 0.2)
    quickstart.power_off(cluster, third.node)
    running(after=third)
    turns = [token for token, _ in itertools.groupby(tokens())]
    assert turns == sorted(set(turns)) and len(turns) >= 4
