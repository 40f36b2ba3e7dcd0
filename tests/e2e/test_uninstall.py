"""Limiting the operator to some namespaces, and removing it, while groups serve."""

import json
import time

import pytest

from tests.e2e.support.cluster import OPERATOR_NAMESPACE
from tests.e2e.support.kube import ApiError, Kube, condition
from tests.e2e.support.release import RELEASE, reinstalling
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.disruptive, pytest.mark.costly]


@pytest.fixture
def install(cluster, world, tmp_path):
    """A function that reinstalls the chart with other values.

    It depends on `world` so that the usual operator is back before `world` saves its evidence.
    """
    with reinstalling(cluster, tmp_path) as install:
        yield install


@pytest.fixture
def neighbour(world):
    """A function that makes another namespace, which is deleted after the test."""
    made = []

    def make(name):
        made.append(kube := Kube(f"{world.namespace}-{name}"))
        kube.create("Namespace", kube.namespace)
        return kube

    yield make
    for kube in made:
        if (kube.get("Namespace", kube.namespace) or {}).get("status", {}).get("phase") == "Active":
            kube.delete("Namespace", kube.namespace)


def finalizers(kube):
    return kube.get("LeadershipGroup", "app")["metadata"].get("finalizers")


def try_pod(kube, template):
    return kube.create("Pod", "a", template["metadata"], dry_run="All", spec=template["spec"])


def with_no_webhook_only_labelled_pods_are_refused(world, cluster):
    change = {"webhooks": [{"name": "inject.tenure.dev", "clientConfig": {"service": {"name": "absent"}}}]}
    cluster.kubectl("patch", "mutatingwebhookconfiguration", "tenure-webhook", "--patch", json.dumps(change))
    template = world.template(log=False)

    def refused():
        try:
            try_pod(world.kube, template)
        except ApiError as error:
            return "failed calling webhook" in str(error)

    wait_for(refused, "a labelled pod to be refused", 20, 0.1)
    assert try_pod(world.kube, template | {"metadata": {}})


def test_a_limited_operator_lets_a_namespace_go_and_an_uninstall_leaves_groups_serving(
    world, cluster, install, neighbour
):
    doomed, dropped = neighbour("doomed"), neighbour("dropped")
    dropped.create("LeadershipGroup", "app", spec={"ensembleRef": {"name": "absent"}})
    wait_for(lambda: finalizers(dropped), "a finalizer", 30, 0.1)

    # The node's network and other ports, as EKS with another CNI needs, are checked on the way.
    network = ("hostNetwork=true", "webhookPort=9555", "statusPort=9556")
    install(f"watchNamespaces={{default,{world.namespace},{doomed.namespace}}}", "replicas=1", *network)
    doomed.create("LeadershipGroup", "app", spec={"ensemble": {"replicas": 1}})
    doomed.create("LeadershipGroup", "sharing", spec={})
    world.group(ensemble=None)
    world.workload(replicas=1)
    for name in ("app", "sharing"):
        wait_for(lambda n=name: condition(doomed.get("LeadershipGroup", n), "Ready").get("status") == "True", name, 60)
    assert finalizers(doomed)
    doomed.delete("Namespace", doomed.namespace)
    first = world.leader()
    load, start = world.load().settled(first.pod), time.time()

    assert all(pod["status"]["podIP"] == pod["status"]["hostIP"] for pod in cluster.operator_pods())
    assert "initContainers" not in try_pod(dropped, world.template(log=False))["spec"]
    account = f"--as=system:serviceaccount:{OPERATOR_NAMESPACE}:tenure"
    for namespace, answer in ((world.namespace, "yes"), (dropped.namespace, "no")):
        asked = cluster.kubectl("auth", "can-i", "get", "secrets", "-n", namespace, account, check=False)
        assert asked.stdout.strip() == answer
    with_no_webhook_only_labelled_pods_are_refused(world, cluster)
    wait_for(lambda: not doomed.get("Namespace", doomed.namespace), "the namespace to go", 90, 0.2)

    assert finalizers(world.kube) and finalizers(dropped)
    cluster.helm("uninstall", *RELEASE, "--wait")
    assert not finalizers(world.kube) and not finalizers(dropped)
    kinds = "mutatingwebhookconfigurations,clusterroles,clusterrolebindings,roles,secrets,serviceaccounts,jobs"
    assert cluster.kubectl("get", kinds, "-A", "-l", "app.kubernetes.io/name=tenure", "-oname").stdout == ""
    assert not cluster.system.get("Ensemble", "shared")["metadata"].get("finalizers")
    wait_for(
        lambda: not cluster.system.list("Pod", "app.kubernetes.io/name=tenure"), "the operator's pods to go", 60, 0.2
    )
    assert load.settled(first.pod).stop().failures(since=start) == []
    assert world.leader() == first
