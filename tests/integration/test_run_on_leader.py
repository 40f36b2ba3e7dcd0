"""`runOnLeader`, with real agents, runners and process trees."""

import os
import signal
import socket
import sys
import urllib.error
import urllib.request

import pytest

from tenure.election.leader_command import Handler, Probe
from tenure.election.records import Health, HttpCheck
from tests.support.apps import is_alive, on_both_at_once, state
from tests.support.runners import STUBBORN, RunnerGroup, shell, survivors
from tests.support.waiting import wait_for

POLITE = """
trap 'echo "stopping $TENURE_TOKEN"; while [ -e slow ]; do sleep 0.02; done; exit 7' TERM
echo "started $TENURE_TOKEN $$"
while :; do sleep 0.02; done 2>/dev/null
"""
# It listens once the file `listen` exists, and is healthy once the file `warm` does.
SERVER = """
import os, socket, sys, time
print("started", os.environ["TENURE_TOKEN"], os.getpid(), flush=True)
while not os.path.exists("listen"):
    time.sleep(0.02)
with socket.create_server(("127.0.0.1", int(sys.argv[1]))) as server:
    while True:
        with server.accept()[0] as client:
            if client.recv(1000):
                status = 200 if os.path.exists("warm") else 503
                print("answered", status, flush=True)
                client.sendall(f"HTTP/1.0 {status} X\\r\\n\\r\\n{os.environ['TENURE_TOKEN']}".encode())
"""


def script(text):
    return Handler(command=tuple(shell(text)))


def is_ready(group, member):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://127.0.0.1:{group.status_port[member]}/v1/ready/app", timeout=20):
            return True
    except urllib.error.HTTPError as error:
        with error:
            assert error.code == 503
        return False


def assert_dead_before_the_next_tenure(backend, fault):
    options = {"backend": backend, "lease": 1.5, "processes": "agent" in fault}
    with RunnerGroup(shell(STUBBORN), {"grace_ms": 60_000 if "agent" in fault else 300}, **options) as group:
        leader = group.leader()
        container, standby = group.containers[leader], group.containers[group.other(leader)]
        token = int(container.expect("started")[1])
        assert (len(survivors(container)), standby.lines) == (4, [])
        if "frozen runner" in fault:
            wait_for(lambda: state(container.process.pid) == "S", "the runner to sleep")
            container.freeze()
        if "transfer" in fault:
            group.http(leader, "POST", "/v1/resign/main")
        if "agent" in fault:
            os.kill(group.pids[leader], signal.SIGKILL if "killed" in fault else signal.SIGSTOP)
        wait_for(lambda: group.record().token > token, "the next tenure", interval=0.002)
        assert survivors(container) == []
        assert int(standby.expect("started")[1]) > token
        assert container.process.poll() is None


@on_both_at_once
def test_a_tree_that_ignores_sigterm_is_dead_before_the_successor_of_a_frozen_agent_leads(backend):
    assert_dead_before_the_next_tenure(backend, "frozen agent")


@pytest.mark.parametrize(
    "fault", ["transfer", "killed agent", "transfer with a frozen runner", "frozen agent and frozen runner"]
)
def test_a_tree_that_ignores_sigterm_is_dead_before_the_next_tenure(fault):
    assert_dead_before_the_next_tenure("Raft", fault)


def test_the_lease_of_a_killed_runner_is_not_released_before_its_last_deadline():
    with RunnerGroup(shell(POLITE), {}, lease=3) as group:
        leader = group.leader()
        _, token, pid = group.containers[leader].expect("started")
        group.containers[leader].process.kill()
        wait_for(lambda: not group.ask(leader)["isLeader"], "the member to stop serving")
        assert group.record().token == int(token)
        assert int(group.containers[group.other(leader)].expect("started")[1]) > int(token)
        assert not is_alive(pid)


def test_a_handover_runs_the_hooks_and_waits_through_a_grace_longer_than_the_lease():
    hooks = {"post_start": script("echo $TENURE_TOKEN >post"), "pre_stop": script("touch slow")}
    with RunnerGroup(shell(POLITE), {"grace_ms": 60_000, **hooks}, lease=1.5) as group:
        leader = group.leader()
        other, container = group.other(leader), group.containers[leader]
        token = container.expect("started")[1]
        assert (group.directories[leader] / "post").read_text().strip() == token
        assert not (group.directories[other] / "post").exists()
        group.http(leader, "POST", "/v1/resign/main")
        container.expect("stopping")
        assert group.ask(other, query=f"token={token}&waitMs=2000")["leader"] == leader
        (group.directories[leader] / "slow").unlink()
        assert group.leader(timeout=20) == other
        assert container.process.poll() is None
        container.process.terminate()
        assert container.process.wait(20) == 0


def test_a_command_that_its_prestop_hook_ends_leaves_a_standby_that_can_lead_again():
    stop = {"pre_stop": script("kill -KILL $(cat pid); sleep 120"), "grace_ms": 60_000}
    with RunnerGroup(shell("echo $$ >pid;" + POLITE), stop, members=1) as group:
        container = group.containers["member-1"]
        token = int(container.expect("started")[1])
        group.http("member-1", "POST", "/v1/resign/main")
        container.expect(f"started {token + 1}")


def test_a_command_that_exits_ends_its_container_with_its_status_and_hands_over_at_once():
    with RunnerGroup(shell(POLITE), {}) as group:
        leader = group.leader()
        container = group.containers[leader]
        os.kill(int(container.expect("started")[2]), signal.SIGTERM)
        assert container.process.wait(20) == 7
        group.containers[group.other(leader)].expect("started")
        group.start_container(leader)
        wait_for(lambda: group.depose(to=leader) == leader, "the restarted container to lead")
        group.containers[leader].expect("started")


def test_connections_wait_for_a_slow_start_and_neither_probes_nor_health_end_it():
    def probes(port):
        request = Handler(request=Health(port=port, http=HttpCheck()))
        quick = {"period_ms": 50, "timeout_ms": 20_000}
        return {
            "startup": Probe(handler=script("echo >>tries; test -e warm"), failure_threshold=1000, **quick),
            "liveness": Probe(handler=request, failure_threshold=1, **quick),
            "readiness": Probe(handler=script("test ! -e busy"), failure_threshold=1, **quick),
        }

    with RunnerGroup([sys.executable, "-S", "-c", SERVER], probes, gated=True) as group:
        for _ in range(2):  # the second member has been a standby meanwhile, and gets its whole start-up too
            leader = group.holder()
            other, container, directory = group.other(leader), group.containers[leader], group.directories[leader]
            token = container.expect("started")[1]
            with socket.create_connection(("127.0.0.1", group.gate_port[other]), 30) as client:
                client.sendall(b"GET / HTTP/1.0\r\n\r\n")
                tries = directory / "tries"
                wait_for(lambda tries=tries: tries.exists() and len(tries.read_text()) > 6, "failed start-up probes")
                assert (is_ready(group, leader), is_ready(group, other)) == (False, True)
                (directory / "warm").touch()
                (directory / "listen").touch()
                assert client.recv(100).decode().endswith(token)
            wait_for(lambda leader=leader: is_ready(group, leader), "readiness")
            (directory / "busy").touch()
            wait_for(lambda leader=leader: not is_ready(group, leader), "the readiness probe to fail")
            assert group.record().token == int(token)
            (directory / "warm").unlink()
            assert container.process.wait(20) == 128 + signal.SIGTERM
            assert "liveness probe" in " ".join(container.expect("tenure:"))
            group.containers[other].expect("started")


def test_the_groups_health_check_spares_a_standby_and_a_command_that_is_warming_up():
    with RunnerGroup([sys.executable, "-S", "-c", SERVER], {}, gated=True, members=1) as group:
        container, directory = group.containers["member-1"], group.directories["member-1"]
        token = int(container.expect("started")[1])
        group.configure(health=Health(port=group.app_port["member-1"], path="/", period_ms=50, failure_threshold=1))
        (directory / "listen").touch()
        wait_for(lambda: len(container.said("answered 503")) > 2, "failed checks")
        (directory / "warm").touch()
        assert (group.leader(timeout=20), group.record().token) == ("member-1", token)
        (directory / "warm").unlink()
        wait_for(lambda: not is_alive(container.expect("started")[2]), "the failed check to end the tenure")


def test_a_start_up_probe_that_never_passes_restarts_the_container():
    startup = Probe(handler=script("echo not yet; false"), period_ms=50, timeout_ms=20_000, failure_threshold=2)
    with RunnerGroup(shell(POLITE), {"startup": startup}, members=1) as group:
        container = group.containers["member-1"]
        assert container.process.wait(20) == 7
        container.expect("tenure: the container app failed its start-up probe: exited with status 1: not yet")


def test_a_tcp_probe_of_a_named_host_follows_that_hosts_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        request = Health(host="localhost", port=server.getsockname()[1])
        liveness = Probe(handler=Handler(request=request), period_ms=50, timeout_ms=20_000, failure_threshold=1)
        with RunnerGroup(shell(POLITE), {"liveness": liveness}, members=1) as group:
            container = group.containers["member-1"]
            container.expect("started")
            server.settimeout(20)
            server.accept()[0].close()
            server.close()
            container.expect("tenure: the container app failed its liveness probe")
