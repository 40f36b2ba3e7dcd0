"""Running a group: edits, repairs, the command line, and making it again."""

import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tenure.common import names
from tests.e2e.support.ensembles import delete_under_its_groups
from tests.e2e.support.world import HTTP
from tests.support.waiting import wait_for

ROLE = names.role_label("main")
REGISTER = """
from time import sleep
from urllib.request import Request, urlopen
for _ in range(600):
    urlopen(Request("http://127.0.0.1:4040/v1/elections/jobs/x", method="PUT")).close()
    sleep(0.1)
"""


def routed_to(world, service):
    """The pods in the slices that Tenure keeps for a Service."""
    wanted = {"kubernetes.io/service-name": service, "endpointslice.kubernetes.io/managed-by": "tenure.dev"}
    slices = [each for each in world.slices.now.values() if wanted.items() <= each["metadata"]["labels"].items()]
    return [endpoint["targetRef"]["name"] for each in slices for endpoint in each.get("endpoints") or ()]


def version(body):
    return int(body["metadata"]["resourceVersion"])


def events(world, reason):
    return [event["message"] for event in world.kube.list("Event") if event["reason"] == reason]


def roles(world, group="app"):
    pods = world.members(group).values()
    return [label for pod in pods for label in pod["metadata"]["labels"] if "role" in label]


def one_line_error(world, *arguments):
    done = world.tenure(*arguments, check=False)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1), done.stderr
    return done.stderr


def a_foreign_service_is_left_alone_until_it_goes(world, foreign, leader):
    world.condition("Synced", "False", saying="Service app-leader exists")
    assert world.kube.get("Service", "app-leader") == foreign
    assert routed_to(world, "app-leader") == []
    world.kube.delete("Service", "app-leader")
    world.condition("Synced", "True")
    wait_for(lambda: routed_to(world, "app-leader") == [leader.pod], "the route")


def damage_is_repaired(world, leader):
    ports = world.kube.get("Service", "app-leader")["spec"]["ports"]
    world.kube.patch("Service", "app-leader", spec={"ports": [{"name": "other", "port": 1}]})
    wait_for(lambda: world.kube.get("Service", "app-leader")["spec"]["ports"] == ports, "the ports", 20, 0.1)

    (name,) = (name for name in world.slices.now if name.startswith("app-leader-"))
    for harm in ({"endpoints": []}, {"metadata": {"labels": None}}, None):
        before = world.kube.get("EndpointSlice", name)
        world.kube.patch("EndpointSlice", name, **harm) if harm else world.kube.delete("EndpointSlice", name)

        def mended(before=before):
            now = world.kube.get("EndpointSlice", name) or {"metadata": {}}
            return (now.get("endpoints"), now["metadata"].get("labels")) == (
                before["endpoints"],
                before["metadata"]["labels"],
            )

        wait_for(mended, f"the slice after {harm}", 20, 0.1)

    follower = world.labelled(role=names.FOLLOWER)[0]
    for pod, wrong, right in ((follower, names.LEADER, names.FOLLOWER), (leader.pod, None, names.LEADER)):
        forged = version(world.kube.patch("Pod", pod, metadata={"labels": {ROLE: wrong}}))

        def repaired(pod=pod, right=right, forged=forged):
            return version(world.pods.now[pod]) > forged and pod in world.labelled(role=right)

        wait_for(repaired, f"{pod} to be labelled {right} again")
        # The test's own write is left out of the history, so that P4 is still checked on all of the operator's.
        for moment in world.pods.moments[:]:
            if pod in moment.objects and version(moment.objects[pod]) == forged:
                world.pods.moments.remove(moment)


def fields_are_edited(world):
    job = {"name": "lost", "schedule": "@hourly", "timeZone": "Mars/Olympus", "httpPost": {"port": 8080}}
    service = {"type": "NodePort", "labels": {"team": "a"}, "annotations": {"note": "b"}}
    edits = {"leaseDuration": "3.5s", "service": service, "networkPolicy": True, "elections": [{"name": "cron"}]}
    admin = {"name": "admin", "port": 81, "targetPort": "admin", "election": "cron"}
    jobs = [job, job | {"name": "tick", "schedule": "* * * * * *", "timeZone": "UTC"}]
    world.kube.patch("LeadershipGroup", "app", spec=edits | {"jobs": jobs, "ports": [HTTP, admin]})
    cron = world.leader(election="cron")
    world.condition("JobsValid", "False", saying="job lost is disabled")
    assert all(pod in world.condition("PodsCurrent", "False")["message"] for pod in world.members())
    wait_for(lambda: world.status()["jobs"][1].get("lastResult") == "HTTP 200", "a job's run in status")
    made = world.kube.get("Service", "app-cron-leader")
    assert (made["spec"]["type"], made["metadata"]["labels"]["team"]) == ("NodePort", "a")
    assert world.kube.get("NetworkPolicy", "app-gate")

    undone = dict.fromkeys([*edits, "jobs"]) | {"ports": [HTTP]}
    world.kube.patch("LeadershipGroup", "app", spec=undone)
    world.condition("PodsCurrent", "True")
    wait_for(lambda: set(roles(world)) == {ROLE}, "the removed election's labels to go")
    kept = world.kube.get("Service", "app-leader")
    assert (kept["spec"]["type"], "team" in kept["metadata"]["labels"]) == ("ClusterIP", False)
    assert not world.kube.get("Service", "app-cron-leader") and not world.kube.get("NetworkPolicy", "app-gate")
    assert world.status()["largestLeaseMs"] == 3500
    (entry,) = (each for each in world.status()["elections"] if each["name"] == "cron")
    assert (entry.get("leader"), entry["token"]) == (None, cron.token)

    world.kube.patch("LeadershipGroup", "app", spec={"elections": [{"name": "cron"}]})
    world.leader(election="cron", after=cron)


def commands_transfer_and_show(world, a):
    b = world.labelled(role=names.FOLLOWER)[0]
    assert world.tenure("transfer", "lg/app", "--to", b).stdout == f"{b} leads main, with token {a.token + 1}\n"
    shown = world.tenure("status").stdout
    assert shown.startswith(f"{world.namespace}/app: {b} leads with token {a.token + 1}\nEnsemble app")
    assert any(a.pod in line and "a transfer was requested" in line for line in shown.splitlines())
    assert json.loads(world.tenure("status", "app", "-o", "json").stdout)["ensemble"]["backend"] == world.backend
    assert "has no LeadershipGroup 'typo'; it has app" in one_line_error(world, "status", "typo")

    for text in ("nobody", a.pod):
        world.kube.patch("LeadershipGroup", "app", metadata={"annotations": {names.TRANSFER_ANNOTATION: text}})
        if text == "nobody":
            wait_for(
                lambda: "'nobody' is not a member" in "".join(events(world, "TransferRefused")), "a refusal", 20, 0.2
            )
    wait_for(lambda: world.leader()[:2] == (a.pod, a.token + 2), "one more handover")

    def told():
        return sorted(text.partition(";")[0] for text in events(world, "LeaderElected") if "leads main" in text)

    tenures = [f"{pod} leads main with token {a.token + n}" for n, pod in enumerate([a.pod, b, a.pod])]
    wait_for(lambda: told() == sorted(tenures), "one Event for each tenure", 20, 0.2)


@contextmanager
def output_of(*command):
    """The lines that a command has printed so far."""
    with tempfile.NamedTemporaryFile() as out, subprocess.Popen(command, stdout=out) as process:
        try:
            yield lambda: Path(out.name).read_text().split("\n")[:-1]
        finally:
            process.kill()


def a_watch_shows_an_election_that_an_app_registers(world, pod):
    with output_of(sys.executable, "-m", "tenure", "status", "-A", "app", "--watch", "-o", "json") as lines:

        def elections():
            groups = (group for line in lines() for group in json.loads(line)["items"])
            mine = (group for group in groups if group["namespace"] == world.namespace)
            return {(e["name"], e.get("leader"), e.get("runtime")) for group in mine for e in group["elections"]}

        wait_for(elections, "the first state", 60, 0.1)
        with output_of("kubectl", "-n", world.namespace, "exec", pod, "-c", "app", "--", "python3", "-c", REGISTER):
            wait_for(lambda: ("jobs/x", pod, True) in elections(), "the run-time election", 40, 0.1)


def a_leader_that_loses_the_groups_label_loses_its_role(world, leader):
    world.kube.patch("Pod", leader.pod, metadata={"labels": {names.GROUP_LABEL: None}})
    successor = world.leader(after=leader)
    wait_for(lambda: "role" not in str(world.pods.now[leader.pod]["metadata"]["labels"]), "its role labels to go")
    world.load().settled(successor.pod)


@pytest.mark.costly
def test_a_live_group_is_repaired_edited_and_handed_over(world):
    foreign = world.kube.create("Service", "app-leader", spec={"ports": [{"port": 9}]})
    leader = world.start(replicas=2)
    a_foreign_service_is_left_alone_until_it_goes(world, foreign, leader)
    damage_is_repaired(world, leader)
    fields_are_edited(world)
    assert world.leader() == leader
    commands_transfer_and_show(world, leader)
    a_watch_shows_an_election_that_an_app_registers(world, leader.pod)
    a_leader_that_loses_the_groups_label_loses_its_role(world, world.leader())


@pytest.mark.costly
def test_a_group_that_is_made_again_shares_nothing_with_its_old_pods_and_deletion_never_hangs(world):
    name, election = "g" * 40, "e" * 15  # as long as a Service's name allows
    spec = {"ensembleRef": {"name": "shared"}, "elections": [{"name": election}]}
    spec["ports"] = [HTTP, {"name": "admin", "port": 81, "targetPort": 8081, "election": election}]
    world.kube.create("Ensemble", "shared", spec={"backend": world.backend, "replicas": 1})
    world.group("shared")
    world.condition("Ready", "False", "shared", saying="belongs to something else")
    world.kube.delete("LeadershipGroup", "shared")

    old = world.start(name, replicas=1, **spec)
    wait_for(lambda: routed_to(world, names.leader_service(name, election)) == [old.pod], "the longest Service")
    world.kube.delete("LeadershipGroup", name)
    wait_for(lambda: not world.groups.now, "both groups to go")
    wait_for(lambda: roles(world, name) == [], "the labels to go")
    assert world.kube.get("Ensemble", "shared"), "a group took an Ensemble with it that was not its own"

    world.group(name, **spec)
    world.condition("PodsCurrent", "False", name, saying=f"{old.pod}: its agent belongs to another or an earlier group")
    world.workload(name, "new", replicas=1)
    new = world.leader(name, after=old)
    assert new.pod != old.pod
    world.load(f"{name}-leader").settled(new.pod).stop()
    evidence = world.tell(old.pod, f"/v1/evidence?election=main&token={old.token}", names.STATUS_PORT)
    assert json.loads(evidence)["ended"]

    delete_under_its_groups(world, "shared")
    wait_for(lambda: not world.labelled(name), "the label to go, on the agent's word")
    world.kube.delete("LeadershipGroup", name)
    wait_for(lambda: not world.groups.now, "the group to go with no ensemble", 40)
    assert "Old pods may still lead" in "".join(events(world, "NotClosed"))
