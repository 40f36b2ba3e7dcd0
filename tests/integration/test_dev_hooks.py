"""Hooks, exec jobs and `runOnLeader` in `LocalGroup` and the pytest fixture, with real servers and no cluster."""

import os
import socket
import subprocess
import sys
import urllib.request

import pytest

import tenure
from tenure.local import LocalGroup, binds
from tenure.local.volumes import VARIABLE, Volumes
from tenure.testing import tenure_group  # noqa: F401
from tests.support.apps import is_alive
from tests.support.laptop import APP, get, workload, write
from tests.support.versions import ROOT
from tests.support.waiting import wait_for

NUMBERED_APP = [sys.executable, str(ROOT / "tests/support/numbered_app.py")]


@pytest.fixture
def port():
    """The app's port in the manifest. The test holds it, so a copy that is not moved cannot listen."""
    with socket.create_server(("127.0.0.1", 0)) as held:
        yield held.getsockname()[1]


def redis(port, *commands):
    environment = os.environ | {"REDISCLI_AUTH": "change-me"}
    done = subprocess.run(
        ["redis-cli", "-p", str(port)], input="\n".join(commands), env=environment, capture_output=True, text=True
    )
    return done.stdout.split()


def text_at(port):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/", timeout=20) as answer:
        return answer.read().decode().split()


def with_volumes(deployment, *volumes):
    deployment["spec"]["template"]["spec"]["volumes"] = list(volumes)
    return deployment


def config_map(**files):
    return {"kind": "ConfigMap", "metadata": {"name": "scripts"}, "data": files}


@pytest.mark.parametrize("tenure_group", [{"manifest": ROOT / "examples/redis-replicated", "lease": 2}], indirect=True)
def test_the_redis_recipe_runs_unchanged_and_keeps_its_data(tenure_group):  # noqa: F811
    group = tenure_group
    writes, reads = (group.services[name][6379] for name in ("redis-leader", "redis-replicas"))
    assert len(group.followers()) == 2
    assert redis(writes, "SET a 1", "WAIT 2 30000") == ["OK", "2"]
    assert [redis(reads, "GET a", "ROLE")[:2] for _ in range(4)] == [["1", "slave"]] * 4

    first = group.leader()
    assert group.depose() != first and first in group.followers()
    second = group.leader()
    (marker := group.path(second, "/data/marker")).touch()
    group.wipe(second)
    wait_for(lambda: not marker.exists(), "the leader's volume to be emptied")
    group.followers()
    assert redis(writes, "GET a", "SET a 2", "WAIT 2 30000") == ["1", "OK", "2"]

    last, *_ = group.followers()
    for member in set(group.members) - {last}:
        group.crash(member)

    def why_nobody_leads():
        with pytest.raises(TimeoutError) as raised:
            group.leader(timeout=0.2)
        return str(raised.value)

    wait_for(lambda: f"accept-data-loss {last}" in why_nobody_leads(), "the last member to wait for the others")
    assert group.depose(to=last, accept_data_loss=True) == last
    assert redis(writes, "GET a") == ["2"]


def test_http_hooks_get_their_secret_and_reach_the_leader_at_the_manifests_port(tmp_path, port):
    header = {"name": "Authorization", "valueFrom": {"secretKeyRef": {"name": "hooks", "key": "token"}}}
    names = "position", "promote", "follow", "demote"
    hooks = {name: {"httpPost": {"path": f"/{name}", "port": port, "httpHeaders": [header]}} for name in names}
    secret = {"kind": "Secret", "metadata": {"name": "hooks"}, "stringData": {"token": "sesame"}}
    file = write(tmp_path, secret, ports=[{"port": 80, "targetPort": port}], hooks=hooks, paused=True, placement={})
    lines, seen = [], []
    with LocalGroup(2, manifest=file, command=[*NUMBERED_APP, port], output=lines.append) as group:
        group.on_elected(lambda member, election, token: seen.append(member))
        for change in (group.leader, group.depose):
            leader, (follower,) = change(), group.followers()
            name, role, *position = text_at(group.services["shop-leader"][80])
            assert (name, role) == (leader, "primary")
            assert text_at(group.environment(follower)["PORT"]) == [follower, f"replica-of-{leader}", *position]
        wait_for(lambda: seen == [follower, leader], "both leaders to be reported")
    assert any("is paused" in line for line in lines) and any("placement has no effect" in line for line in lines)


def test_a_container_runs_only_on_the_leader_with_its_own_variables_volumes_and_jobs(tmp_path, port, monkeypatch):
    monkeypatch.setenv("GREETING", "mine")
    monkeypatch.setenv("STATE", str(tmp_path))
    env = [{"name": name, "value": value} for name, value in {"GREETING": "theirs", "STATE": "/data/x"}.items()]
    env.append({"name": "WHO", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}})
    mounts = [{"name": "data", "mountPath": "/data"}, {"name": "scripts", "mountPath": "/scripts"}]
    container = {"command": APP, "args": [str(port)], "env": env, "volumeMounts": mounts}
    container["readinessProbe"] = {"httpGet": {"port": port}, "periodSeconds": 1}
    ask = f"import urllib.request as r; print(r.urlopen('http://localhost:{port}').read().decode().split()[0])"
    scripts = {"name": "scripts", "configMap": {"name": "scripts", "defaultMode": 0o755}}
    odd = "/data/it's $HOME; `x`"
    job = {
        "name": "note",
        "schedule": "@yearly",
        "exec": {"command": ["/scripts/note", odd, sys.executable, "-c", ask]},
    }
    file = write(
        tmp_path,
        with_volumes(workload(**container), scripts, {"name": "data", "emptyDir": {}}),
        config_map(note='#!/bin/sh\necho "$WHO $("$2" "$3" "$4") $GREETING $STATE" >"$1"\n'),
        ports=[{"port": 80, "targetPort": port}],
        runOnLeader=[{"container": "app"}],
        jobs=[job],
    )
    with LocalGroup(manifest=file) as group:
        first, pid = get(group.services["shop-leader"][80])
        (second,) = set(group.members) - {first}
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", int(group.environment(second)["PORT"])))
        assert group.depose() == second == get(group.services["shop-leader"][80])[0]
        assert not is_alive(pid)
        group.trigger("note")
        note = group.path(second, odd)
        written = wait_for(lambda: note.exists() and note.read_text(), "the job's file")
        assert written == f"{second} {second} mine {group.path(second, '/data/x')}\n"


def test_a_hook_that_cannot_run_is_named(tmp_path):
    container = {"command": ["sleep", "600"], "volumeMounts": [{"name": "scripts", "mountPath": "/scripts"}]}
    pods = with_volumes(workload(**container), {"name": "scripts", "configMap": {"name": "scripts"}})
    hooks = {"position": {"exec": {"command": ["/scripts/position"]}}}
    file = write(tmp_path, pods, config_map(position="#!/bin/sh\necho 1 1"), hooks=hooks)
    with pytest.raises(TimeoutError, match=r"position.*not executable"), LocalGroup(1, manifest=file, start_timeout=5):
        pass


TRUE = {"exec": {"command": ["true"]}}
HOOKS = {"position": TRUE, "promote": TRUE}
MOUNTED = {"command": ["true"], "volumeMounts": [{"name": "v", "mountPath": "/v"}]}


@pytest.mark.parametrize(
    ("neighbours", "spec", "cause"),
    [
        ([workload()], {"hooks": HOOKS | {"container": "db"}}, "'db'.*no such container: use app"),
        ([], {"hooks": HOOKS}, "the container app has no command in the files: give it after --"),
        ([workload(command=["/app/server"])], {"hooks": HOOKS}, "'/app/server' is not a program .* on this machine"),
        ([workload()], {"hooks": HOOKS, "replication": {"copies": 3}}, "copies is 3, above the number of members, 2"),
        ([], {"hooks": HOOKS, "replication": {"copies": 2}, "gate": "None"}, "needs gate: Proxy"),
        (
            [with_volumes(workload(**MOUNTED), {"name": "v", "configMap": {"name": "gone"}})],
            {"hooks": HOOKS},
            "the ConfigMap gone, which is not in the files",
        ),
        (
            [
                with_volumes(workload(**MOUNTED), {"name": "v", "configMap": {"name": "scripts"}}),
                config_map(**{"../a": ""}),
            ],
            {"hooks": HOOKS},
            "must be relative",
        ),
    ],
)
def test_a_pod_that_cannot_be_imitated_is_refused_with_the_cause(tmp_path, neighbours, spec, cause):
    with (
        pytest.raises((ValueError, tenure.Error), match=cause),
        LocalGroup(manifest=write(tmp_path, *neighbours, **spec)),
    ):
        pass


def test_where_ports_cannot_be_moved_hooks_are_kept_from_a_server_that_is_not_theirs(tmp_path, port, monkeypatch):
    monkeypatch.setattr(binds, "unavailable", lambda: "not on this system")
    file = write(tmp_path, ports=[{"port": port}], hooks=HOOKS)
    refused = pytest.raises(tenure.Error, match=f"another program listens on port {port}")
    with refused, LocalGroup(manifest=file, command=["true"]):
        pass


def test_a_path_is_replaced_only_as_a_whole_value_and_by_its_deepest_mount(tmp_path):
    mounts = [{"name": "a", "mountPath": "/data/"}, {"name": "b", "mountPath": "/data/wal", "subPath": "x"}]
    volumes, container, own = Volumes(tmp_path, [], {}, {}), {"volumeMounts": mounts}, tmp_path / "m"
    given = ["/data", "--dir=/data/wal/1", "/database", "see /data", ""]
    expected = [f"{own}/a", f"--dir={own}/b/x/1", *given[2:]]
    assert [volumes.local(each, container, "m") for each in given] == expected
    command = volumes.command_for_all(["printf", "%s\\n", *given * 2], container)
    printed = subprocess.check_output(command, env=os.environ | {VARIABLE: str(own)}, text=True)
    assert printed.splitlines() == expected * 2
