"""The webhook's part of exec hooks, exec jobs and `runOnLeader`."""

import json
import subprocess
import sys

import pytest

from tenure.agent.settings import parse_leader_commands, parse_probes
from tenure.cli.agent import command
from tenure.controller.admission.injection import InjectionError, inject, outdated
from tenure.election.leader_command import Handler, Probe
from tenure.election.records import NO_ELECTION, Health, HttpCheck, Roster, encode
from tests.support.release import release_environment
from tests.unit.test_injection import ADMIN, HTTP, agent, env, group, pod

COMMAND = {"command": ["server", "--port"], "args": ["8080"]}
EXEC, POST = {"exec": {"command": ["true"]}}, {"httpPost": {"port": 8080}}
JOB = {"name": "work", "schedule": "@daily"}
ON_LEADER = {"runOnLeader": [{"container": "app"}]}
NEEDS_RUNNER = [
    {"hooks": {"promote": EXEC}},
    {"hooks": {"position": POST}, "replication": {"copies": 2}},
    {"jobs": [JOB | EXEC]},
    ON_LEADER,
]
PROBES = {
    "env": [{"name": "FILE", "value": "/up"}],
    "startupProbe": {"exec": {"command": ["cat", "$(FILE)", "$$(FILE)", "$(NONE)"]}, "failureThreshold": 30},
    "livenessProbe": {
        "httpGet": {"path": "live?a=é b%21", "port": "web"},
        "initialDelaySeconds": 60,
        "periodSeconds": 5,
    },
    "readinessProbe": {"tcpSocket": {"port": 8080}},
    "lifecycle": {"postStart": {"exec": {"command": ["warm"]}}, "preStop": {"sleep": {"seconds": 3}}},
}


def with_sidecar(given, **fields):
    given["spec"]["containers"].append({"name": "logs", "image": "logs"} | fields)
    return given


def leader_command(injected):
    (found,) = parse_leader_commands(env(agent(injected))["TENURE_LEADER_COMMANDS"])
    return found


@pytest.mark.parametrize("spec", NEEDS_RUNNER)
def test_the_runner_goes_in_front_of_the_command_and_only_the_agent_can_write_to_its_volume(spec):
    injected = inject(pod(COMMAND), group(**spec))
    (app,), (copier, sidecar) = injected["spec"]["containers"], injected["spec"]["initContainers"]
    mode = "leader" if spec is ON_LEADER else "always"
    assert (app["command"][-4:], app["args"]) == (["/.tenure/app.sock", mode, "server", "--port"], ["8080"])
    assert [mount.get("readOnly") for each in (app, sidecar) for mount in each["volumeMounts"][-1:]] == [True, None]
    assert (copier["resources"], copier["securityContext"]) == (sidecar["resources"], sidecar["securityContext"])
    assert {"name": "tenure-runner", "emptyDir": {}} in injected["spec"]["volumes"]
    assert env(sidecar)["TENURE_RUNNERS"] == "app"
    assert set(env(sidecar)) <= {option.envvar for option in command.params}
    assert inject(injected, group(**spec)) == injected


@pytest.mark.parametrize("spec", [{}, {"hooks": {"promote": POST}}, {"jobs": [JOB | POST]}])
def test_a_pod_that_needs_no_runner_gets_no_empty_dir_and_needs_no_command(spec):
    injected = inject(pod(), group(**spec))
    assert "emptyDir" not in json.dumps(injected) and "autoscaler" not in json.dumps(injected)


def test_other_containers_cannot_reach_the_socket_and_the_users_evictable_volumes_stay():
    given, key = with_sidecar(pod(COMMAND)), "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"
    given["metadata"]["annotations"] = {key: "cache"}
    injected = inject(given, group(**ON_LEADER))
    assert not {"volumeMounts", "command"} & set(injected["spec"]["containers"][1])
    assert injected["metadata"]["annotations"][key] == "cache,tenure-runner"


@pytest.mark.parametrize("spec", NEEDS_RUNNER)
def test_a_container_without_a_command_is_told_how_to_find_its_entry_point(spec):
    with pytest.raises(InjectionError, match=r"'app' needs a `command`.*docker image inspect .*Entrypoint.* app$"):
        inject(pod(), group(**spec))


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"runOnLeader": [{"container": "db"}]}, "spec.runOnLeader .* 'db', .* no such container: use app or logs"),
        ({"hooks": {"container": "db", "promote": EXEC}}, "spec.hooks .* 'db', .* no such container"),
        ({"jobs": [JOB | EXEC]}, "several containers, so the job 'work' .* must name one"),
    ],
)
def test_an_unknown_or_unnamed_container_is_refused(spec, cause):
    with pytest.raises(InjectionError, match=cause):
        inject(with_sidecar(pod(COMMAND)), group(**spec))


def test_the_agent_takes_over_the_probes_and_hooks_of_a_command_that_runs_on_the_leader():
    injected = inject(pod(COMMAND | PROBES), group(**ON_LEADER, health={"readinessProbe": "app"}))
    (app,), told = injected["spec"]["containers"], leader_command(injected)
    assert not {"startupProbe", "livenessProbe"} & set(app)
    assert app["lifecycle"] == {"preStop": {"httpGet": {"path": "/v1/released", "port": 4041}}}
    assert app["readinessProbe"]["httpGet"] == {"path": "/v1/ready/app", "port": 4041}
    assert parse_probes(env(agent(injected))["TENURE_PROBES"])["app"].path == "/v1/ready/app"
    assert "$" not in env(agent(injected))["TENURE_LEADER_COMMANDS"]
    assert told.startup == Probe(handler=Handler(command=("cat", "/up", "$(FILE)", "$(NONE)")), failure_threshold=30)
    live = Handler(request=Health(port=8080, http=HttpCheck(path="/live?a=%C3%A9%20b%21")))
    assert told.liveness == Probe(handler=live, initial_delay_ms=60_000, period_ms=5000)
    assert told.readiness.handler == Handler(request=Health(port=8080))
    assert (told.post_start, told.pre_stop) == (Handler(command=("warm",)), Handler(sleep_ms=3000))


def test_the_command_is_not_waited_for_on_a_port_of_another_container_or_election():
    ports = [HTTP, ADMIN, {"name": "other", "port": 82, "election": "other"}, {"name": "undeclared", "port": 83}]
    spec = group(**ON_LEADER, ports=ports, elections=[{"name": "other"}])
    told = leader_command(inject(with_sidecar(pod(COMMAND), ports=[{"containerPort": 9000}]), spec))
    assert (told.ports, told.foreign_ports) == ((8080, 83), (82, 9000))


@pytest.mark.parametrize("before", NEEDS_RUNNER)
@pytest.mark.parametrize("after", [{}, {"runOnLeader": [{"container": "app", "grace": "1m"}]}])
def test_a_copy_of_a_member_is_made_as_a_new_pod_would_be(before, after):
    given = pod(COMMAND | PROBES)
    copy = inject(given, group(**before))
    env_of_another_group = next(each for each in agent(copy)["env"] if each["name"] == "TENURE_GROUP_UID")
    env_of_another_group["value"] = "uid-0"
    assert inject(copy, group(**after)) == inject(given, group(**after))


def test_a_pod_is_outdated_when_its_runner_would_differ():
    plain, on_leader = inject(pod(COMMAND), group()), inject(pod(COMMAND), group(**ON_LEADER))
    assert all(outdated(plain, group(**spec)) for spec in NEEDS_RUNNER)
    assert outdated(on_leader, group()) == "spec.runOnLeader has changed"
    assert outdated(on_leader, group(**ON_LEADER)) is None


def test_an_agent_of_the_last_release_reads_a_roster_with_an_exec_job_and_leaves_the_job_alone():
    roster = encode(group(jobs=[JOB | EXEC]).spec.applied_to(Roster()))
    code = "import sys; from tenure.election.records import *; print(decode(sys.stdin.read(), Roster).jobs[0].election)"
    options = {"input": roster, "env": release_environment(), "capture_output": True, "check": True, "timeout": 60}
    assert subprocess.run([sys.executable, "-c", code], **options).stdout.decode().strip() == NO_ELECTION
