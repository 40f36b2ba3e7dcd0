"""`tenure dev -f FILE -- COMMAND` and `LocalGroup(manifest=)`, with real programs."""

import os
import socket
import subprocess
import sys
from contextlib import suppress

import pytest

import tenure
from tenure.local import LocalGroup, binds
from tests.support.apps import TENURE, Program, is_alive
from tests.support.laptop import APP, get, workload, write
from tests.support.versions import ROOT
from tests.support.waiting import wait_for


@pytest.fixture
def port():
    """The app's port in the manifest. The test holds it, so a copy that is not moved cannot listen."""
    with socket.create_server(("127.0.0.1", 0)) as held:
        yield held.getsockname()[1]


def served_by(port):
    with suppress(OSError):
        return get(port)[0]


def test_an_unchanged_program_is_served_runs_jobs_and_fails_over_when_it_is_killed(tmp_path, port, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # `tenure dev` is killed, and cannot tidy up
    job = {"name": "poll", "schedule": "@every 1s", "httpPost": {"path": "/poll", "port": port}}
    header = {"name": "Authorization", "valueFrom": {"secretKeyRef": {"name": "jobs", "key": "token"}}}
    post = {"path": "/bill", "port": port, "httpHeaders": [header]}
    jobs = [job, {"name": "bill", "schedule": "@yearly", "suspend": True, "httpPost": post}]
    secret = {"kind": "Secret", "metadata": {"name": "jobs"}, "data": {"token": "c2VzYW1l"}}
    file = write(tmp_path, secret, ports=[{"port": 80, "targetPort": port}], jobs=jobs, elections=[{"name": "mail"}])
    command = [*TENURE, "dev", "-f", file, "--members=2", "--port=0", "--", *APP, port]
    with Program(command, stdin=subprocess.PIPE) as dev:
        service = int(dev.expect("Service shop-leader:80 is at")[-1].rpartition(":")[2])
        first, first_pid = get(service)
        dev.expect(f"{first} leads main")
        dev.expect(f"{first} | POST /poll")
        dev.expect(f"{first} ran the job poll: HTTP 200")
        print("trigger bill", file=dev.process.stdin, flush=True)
        dev.expect(f"{first} | POST /bill sesame")
        dev.expect(f"{first} ran the job bill: HTTP 200")
        wait_for(lambda: [line for line in dev.lines if " leads mail " in line], "the other election's leader")

        since, second = len(dev.lines), ({"member-1", "member-2"} - {first}).pop()
        print(f"kill {first}", file=dev.process.stdin, flush=True)
        dev.expect(f"{second} leads main", since)
        dev.expect(f"{second} | POST /poll", since)
        assert get(service)[0] == second and not is_alive(first_pid)
        own_port = int(dev.expect(f"{first}  TENURE_AGENT_URL=")[2].removeprefix("PORT="))
        wait_for(lambda: served_by(own_port) == first, "the killed copy to start again")

        pids = [get(service)[1], get(own_port)[1]]
        dev.process.kill()
        wait_for(lambda: not any(map(is_alive, pids)), "the copies to end with `tenure dev`")


def test_a_readiness_probe_on_a_named_port_moves_the_leader_and_every_service(tmp_path, port):
    probe = {"httpGet": {"path": "/health", "port": "admin"}, "periodSeconds": 1, "failureThreshold": 1}
    ports = [{"name": "web", "containerPort": port}, {"name": "admin", "containerPort": 9}]
    selector = {"tenure.dev/group": "shop", "tenure.dev/role": "leader"}
    own_ports = [{"port": 81, "targetPort": "gate-http"}, {"port": 82, "targetPort": "admin"}]
    file = write(
        tmp_path,
        workload(ports=ports, readinessProbe=probe | {"timeoutSeconds": 20}),
        {"kind": "Service", "metadata": {"name": "own"}, "spec": {"selector": selector, "ports": own_ports}},
        ports=[{"name": "http", "port": 80, "targetPort": "web", "appProtocol": "http"}],
        health={"readinessProbe": "app"},
    )
    with LocalGroup(manifest=file, command=[*APP, port, "$(PORT_ADMIN)"]) as group:
        services = [group.services["shop-leader"][80], *group.services["own"].values()]
        assert (group.members, len(services)) == (["member-1", "member-2"], 3)
        first, _ = get(services[0], "/fall-ill")
        (second,) = set(group.members) - {first}
        wait_for(lambda: [served_by(each) for each in services] == [second] * 3, "the healthy member to serve")
        pid = get(services[0])[1]
    assert not is_alive(pid)


def test_a_program_with_no_port_fails_over_and_takes_its_children_with_it():
    lines = []
    command = ["sh", "-c", "sleep 600 & echo $!; wait"]
    with LocalGroup(2, command=command, lease=300, output=lines.append) as group:
        first = group.leader()
        child = wait_for(lambda: [int(line.split()[-1]) for line in lines if line.startswith(f"{first} | ")], "a child")
        group.kill(first)
        wait_for(lambda: group.leader() != first, "another leader")
        wait_for(lambda: not is_alive(child[0]), "the child's end")


def test_elections_that_are_registered_at_run_time_are_reported():
    seen = []
    with LocalGroup(1, lease=1) as group:
        group.on_elected(lambda member, election, token: seen.append((member, election)))
        group.client("member-1").register("workers/a")
        wait_for(lambda: {("member-1", "main"), ("member-1", "workers/a")} <= set(seen), "both leaders")


def test_without_a_command_the_user_starts_the_copies(tmp_path):
    with LocalGroup(2, manifest=write(tmp_path, ports=[{"port": 80}], gate="None")) as group:
        wait_for(lambda: "does not accept connections" in _timeout_of(group), "the reason why nobody leads")
        variables = group.environment("member-2")
        with subprocess.Popen([*APP, variables["PORT"]], env=os.environ | {"HOSTNAME": "mine"}) as app:
            try:
                wait_for(lambda: served_by(group.services["shop-leader"][80]) == "mine", "the user's copy to serve")
                assert group.leader() == "member-2"
            finally:
                app.kill()


def _timeout_of(group):
    with pytest.raises(TimeoutError) as raised:
        group.leader(timeout=0)
    return str(raised.value)


def test_copies_share_a_port_that_the_manifest_does_not_mention(tmp_path, port):
    with socket.create_server(("127.0.0.1", 0)) as free:
        metrics = free.getsockname()[1]
    lines, file = [], write(tmp_path, ports=[{"port": 80, "targetPort": port}])
    with LocalGroup(2, manifest=file, command=[*APP, metrics, port], output=lines.append) as group:
        assert {get(int(group.environment(member)["PORT"]))[0] for member in group.members} == set(group.members)
    assert sum(f"binds port {metrics}" in line for line in lines) == 1
    assert sum("In a pod it must listen on 0.0.0.0" in line for line in lines) == 1


def test_where_programs_cannot_be_moved_a_fixed_port_is_explained_and_one_member_works(tmp_path, monkeypatch):
    monkeypatch.setattr(binds, "unavailable", lambda: "not on this system")
    with socket.create_server(("127.0.0.1", 0)) as free:
        fixed = free.getsockname()[1]
    file = write(tmp_path, ports=[{"port": 80, "targetPort": fixed}])
    explained = pytest.raises(tenure.Error, match=r"not on this system.*'\$\(PORT\)'.*--members 1")
    with explained, LocalGroup(2, manifest=file, command=[*APP, fixed]):
        pass
    with LocalGroup(1, manifest=file, command=[*APP, fixed]) as group:
        assert get(group.services["shop-leader"][80]) == get(fixed)


@pytest.mark.parametrize(
    ("command", "cause"),
    [(["no-such-program"], "'no-such-program' is not a program"), (["sh", "-c", "exit 3"], "sh exited with status 3")],
)
def test_a_command_that_cannot_start_is_an_error(tmp_path, command, cause):
    group = LocalGroup(1, manifest=write(tmp_path, ports=[{"port": 80}]), command=command)
    with pytest.raises(tenure.Error, match=cause), group:
        pass


def test_on_macos_the_gates_serve_a_program_that_takes_its_port_from_a_variable(tmp_path):
    code = f"""
import urllib.request
from tenure.local import LocalGroup, binds
assert binds.unavailable()
with LocalGroup(2, manifest={str(write(tmp_path, ports=[{"port": 80}]))!r}, command={[*APP, "$(PORT)"]!r}) as group:
    url = f"http://127.0.0.1:{{group.services['shop-leader'][80]}}"
    for change in (group.leader, group.depose, group.depose):
        leader = change()
        assert urllib.request.urlopen(url, timeout=20).read().decode().split()[0] == leader
"""
    command = [sys.executable, "-m", "tests.support.other_system", "darwin", code]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
