"""Limiting the operator to some namespaces, and removing it, while groups serve."""

import time

import pytest

from tests.e2e.support.cluster import OPERATOR_NAMESPACE
from tests.e2e.support.kube import Kube
from tests.e2e.support.release import RELEASE, reinstalling
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.disruptive, pytest.mark.backends("Raft")]


@pytest.fixture
def install(cluster, world, tmp_path):
    with reinstalling(cluster, tmp_path) as install:
        yield install


def test_a_limited_operator_lets_a_namespace_go_and_an_uninstall_leaves_groups_serving(world, cluster, install):
    doomed = Kube(f"{world.namespace}-doomed")
    doomed.create("Namespace", doomed.namespace)
    try:
        install(f"watchNamespaces={{default,{world.namespace},{doomed.namespace}}}")
        doomed.create("LeadershipGroup", "app", spec={"ensemble": {"replicas": 1}})
        first = world.start(replicas=1, ensemble={"replicas": 1})
        assert doomed.get("LeadershipGroup", "app")["metadata"]["finalizers"]
    finally:
        doomed.delete("Namespace", doomed.namespace)
    load, start = world.load().settled(first.pod), time.time()

    template = world.template(log=False)
    elsewhere = Kube("kube-public").create("Pod", "a", template["metadata"], dry_run="All", spec=template["spec"])
    assert "initContainers" not in elsewhere["spec"]
    account = f"--as=system:serviceaccount:{OPERATOR_NAMESPACE}:tenure"
    for namespace, answer in ((world.namespace, "yes"), ("kube-public", "no")):
        asked = cluster.kubectl("auth", "can-i", "get", "secrets", "-n", namespace, account, check=False)
        assert asked.stdout.strip() == answer
    wait_for(lambda: not doomed.get("Namespace", doomed.namespace), "the namespace to go", 90, 0.5)

    assert world.kube.get("LeadershipGroup", "app")["metadata"]["finalizers"]
    cluster.helm("uninstall", *RELEASE, "--wait")
    assert not world.kube.get("LeadershipGroup", "app")["metadata"].get("finalizers")
    kinds = "mutatingwebhookconfigurations,clusterroles,clusterrolebindings,roles,secrets,serviceaccounts,jobs"
    assert cluster.kubectl("get", kinds, "-A", "-l", "app.kubernetes.io/name=tenure", "-oname").stdout == ""
    wait_for(lambda: not cluster.system.list("Pod"), "the operator's pods to go", 60, 0.2)
    assert load.settled(first.pod).stop().failures(since=start) == []
    assert world.leader() == first
