"""A user's own Helm chart, with a group and its workload in one release."""

import pytest
import yaml

from tests.e2e.support.kube import is_ready
from tests.e2e.support.world import HTTP
from tests.support.waiting import wait_for


@pytest.mark.backends("Raft")
def test_helm_wait_returns_from_an_install_and_from_a_roll_with_no_pod_to_spare(world, cluster, tmp_path):
    selector = {"matchLabels": {"app": "app"}}
    workload = {
        "replicas": 3,
        "selector": selector,
        "strategy": {"rollingUpdate": {"maxUnavailable": 0, "maxSurge": 3}},
        "template": world.template(annotations={"revision": "r{{ .Release.Revision }}"}),
    }
    objects = [
        ("tenure.dev/v1alpha1", "LeadershipGroup", {"ports": [HTTP], "ensemble": {"replicas": 1}}),
        ("apps/v1", "Deployment", workload),
        ("policy/v1", "PodDisruptionBudget", {"minAvailable": 2, "selector": selector}),
    ]
    bodies = [{"apiVersion": v, "kind": kind, "metadata": {"name": "app"}, "spec": spec} for v, kind, spec in objects]
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: app, version: 1.0.0}")
    (tmp_path / "templates").mkdir()
    (tmp_path / "templates/all.yaml").write_text(yaml.safe_dump_all(bodies, width=10_000))

    def revision(pod):
        return pod["metadata"].get("annotations", {}).get("revision")

    for wanted in "r1", "r2":
        cluster.helm("upgrade", "--install", "app", tmp_path, "-n", world.namespace, "--wait", "--timeout=110s")
        assert [is_ready(pod) for pod in world.kube.list("Pod") if revision(pod) == wanted] == [True] * 3
        wait_for(lambda wanted=wanted: revision(world.pods.now[world.leader().pod]) == wanted, "a new pod to lead")
