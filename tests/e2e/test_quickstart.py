"""From `kubectl apply` to traffic, and back to nothing."""

import re

import pytest

from tenure.common import names
from tests.e2e.support import quickstart
from tests.e2e.support.kube import is_ready
from tests.e2e.support.quickstart import GROUP, SERVICES
from tests.support.waiting import wait_for


def assert_only_the_labelled_pod_answers(world):
    world.wait_for_members(3, GROUP)
    leader = world.leader(GROUP)
    load = world.load(*SERVICES, rate=60).settled(leader.pod)
    since = load.results[-1].time
    load.settled(leader.pod, run=10).stop()
    assert {result.pod or result.error for result in load.select(since=since)} == {leader.pod}
    return leader


@pytest.mark.backends("ZooKeeper")  # test_tutorial.py runs it on Raft
def test_the_quickstart_sends_every_request_to_the_labelled_pod(world):
    quickstart.apply(world)
    leader = assert_only_the_labelled_pod_answers(world)

    world.condition("Ready", "True", GROUP)
    header, row = world.kubectl("get", "lg").stdout.splitlines()
    shown = {column[0]: row[column.start() :].partition(" ")[0] for column in re.finditer(r"\S+", header)}
    assert [shown[key] for key in ("LEADER", "TOKEN", "MEMBERS", "READY")] == [
        leader.pod,
        str(leader.token),
        "3",
        "True",
    ]
    assert world.kubectl("get", "pods", "-l", "tenure.dev/role=leader", "-oname").stdout == f"pod/{leader.pod}\n"
    assert len(world.labelled(GROUP, role="follower")) == 2
    assert len({pod["spec"]["nodeName"] for pod in world.ensemble_pods(GROUP).values()}) == 3


@pytest.mark.costly
def test_a_deployment_applied_before_its_group_waits_for_it(world):
    group, *others = quickstart.bodies(world.backend)
    world.apply(*others)
    refusals = wait_for(
        lambda: [e["message"] for e in world.kube.list("Event") if e["reason"] == "FailedCreate"], "a refusal", 30, 0.1
    )
    assert re.search(rf"LeadershipGroup\W+(\S+/)?{GROUP}\b", refusals[0])
    assert not world.members(GROUP)

    world.apply(group)
    assert_only_the_labelled_pod_answers(world)


def test_leadership_survives_a_deleted_leader_and_zero_replicas_and_ends_with_the_group(world):
    first = world.start()
    world.service("mine")
    load = world.load("app-leader", "mine").settled(first.pod)

    world.kube.delete("Pod", first.pod)
    second = world.leader(after=first)
    assert second.pod != first.pod
    load.settled(second.pod)

    world.kube.patch("Deployment", "app", spec={"replicas": 0})
    world.wait_for_members(0)
    world.condition("LeaderElected", "False")
    world.condition("Ready", "True")
    assert not world.status().get("leader")

    world.kube.patch("Deployment", "app", spec={"replicas": 2})
    world.wait_for_members(2)
    load.settled(world.leader(after=second).pod)

    members = set(world.members())
    world.kube.delete("LeadershipGroup", "app")
    wait_for(lambda: "app" not in world.groups.now, "the group to go", 60)
    wait_for(lambda: not world.labelled() + world.labelled(role="follower"), "the role labels to go")

    def left():
        kinds = [
            "Ensemble",
            "StatefulSet",
            "Service",
            "Secret",
            "ConfigMap",
            "PodDisruptionBudget",
            "PersistentVolumeClaim",
        ]
        found = {(kind, body["metadata"]["name"]) for kind in kinds for body in world.kube.list(kind)}
        ours = (name for name, body in world.slices.now.items() if "tenure" in str(body["metadata"]["labels"]))
        found |= {("EndpointSlice", name) for name in ours}
        return found - {("Service", "mine"), ("ConfigMap", "kube-root-ca.crt")}

    wait_for(lambda: not left(), "the group's objects to go", 60, 0.5)
    assert set(world.pods.now) == members
    for name, pod in world.pods.now.items():
        assert pod["status"]["containerStatuses"][0]["restartCount"] == 0
        assert world.tell(name, "/") == name


@pytest.mark.costly
def test_groups_that_share_an_ensemble_elect_apart_and_a_pod_without_an_agent_never_leads(world):
    world.kube.create("Ensemble", "shared", spec={"backend": world.backend, "replicas": 1})
    for name in ("app", "other"):
        world.group(name, ensembleRef={"name": "shared"})
        world.workload(name, replicas=1)

    # Only a new pod is injected, so one that gets the label later has no agent.
    template = world.template("app", annotations={names.PRIORITY_ANNOTATION: "1000"})
    labels = template["metadata"].pop("labels")
    world.kube.create("Pod", "bare", template["metadata"], spec=template["spec"])
    wait_for(lambda: "bare" in world.pods.now and is_ready(world.pods.now["bare"]), "the bare pod", 60)
    world.kube.patch("Pod", "bare", metadata={"labels": {names.GROUP_LABEL: labels[names.GROUP_LABEL]}})
    world.condition("PodsCurrent", "False", saying="bare")
    app, other = world.leader("app"), world.leader("other")
    world.load("app-leader").settled(app.pod)
    load = world.load("other-leader").settled(other.pod)

    world.kube.patch("Deployment", "app", spec={"replicas": 0})
    world.wait_for_members(1)
    world.condition("LeaderElected", "False")
    load.settled(other.pod, run=30)
    assert world.leader("other") == other
    assert not world.status().get("leader")
    assert [entry for entry in world.served() if entry["pod"] == "bare"] == []
    for moment in world.pods.moments:
        assert moment.objects.get("bare", {}).get("metadata", {}).get("labels", {}).get("tenure.dev/role") != "leader"


@pytest.mark.disruptive
@pytest.mark.costly
def test_the_defaults_work_with_one_node(world, cluster):
    only, *others = cluster.nodes
    cluster.kubectl("cordon", *others)
    cluster.restart_operator()
    group, *others = quickstart.bodies(world.backend)
    group["spec"].setdefault("ensemble", {})  # the shared ensemble's volumes tie it to all three nodes
    world.apply(group, *others)
    assert_only_the_labelled_pod_answers(world)
    assert {pod["spec"]["nodeName"] for pod in [*world.pods.now.values(), *cluster.operator_pods()]} == {only}

    cluster.repair()
    cluster.restart_operator()
    assert len({pod["spec"]["nodeName"] for pod in cluster.operator_pods()}) == 2
