"""An operator replica whose writes come late and whose watches go silent.

It runs in the test's namespace, limited to it and with rights in no other, behind programs/api_proxy.py.
"""

import json
import time
from pathlib import Path
from urllib.parse import unquote

import pytest

from tenure.common import names
from tests.e2e.support.kube import is_ready
from tests.e2e.support.world import APP_IMAGE
from tests.support.waiting import wait_for

PROXY = (Path(__file__).parent / "support/programs/api_proxy.py").read_text()
KUBECONFIG = {
    "current-context": "proxy",
    "contexts": [{"name": "proxy", "context": {"cluster": "proxy"}}],
    "clusters": [{"name": "proxy", "cluster": {"server": "http://127.0.0.1:8001"}}],
}


class Replica:
    def __init__(self, world):
        self.world, operator = world, world.cluster.operator
        (installed,) = operator["spec"]["template"]["spec"]["containers"]
        env = {each["name"]: each.get("value", "") for each in installed["env"]}
        env |= {"TENURE_WEBHOOK": "", "TENURE_WATCH_NAMESPACES": world.namespace, "KUBECONFIG": "/config/file"}
        env |= {"TENURE_SHARED_ENSEMBLE": ""}  # that is in a namespace which this replica does not serve
        world.kube.create("ServiceAccount", "replica")
        role, account = operator["metadata"]["name"], f"{world.namespace}:replica"
        world.kubectl("create", "rolebinding", "replica", "--clusterrole", role, "--serviceaccount", account)
        _let_read_labels(world, f"{role}-labels")
        world.kube.create("ConfigMap", "replica", data={"file": json.dumps(KUBECONFIG)})
        container = {
            "name": "operator",
            "image": installed["image"],
            "args": ["operator"],
            "env": [{"name": name, "value": value} for name, value in env.items()],
            "volumeMounts": [{"name": "config", "mountPath": "/config"}],
            "readinessProbe": {"httpGet": {"path": "/readyz", "port": 8080}, "periodSeconds": 1, "timeoutSeconds": 5},
        }
        spec = {
            "serviceAccountName": "replica",
            "containers": [{"name": "proxy", "image": APP_IMAGE, "command": ["python3", "-ISc", PROXY]}, container],
            "volumes": [{"name": "config", "configMap": {"name": "replica"}}],
        }
        world.kube.create("Pod", "replica", spec=spec)

    def do(self, verb="log"):
        return json.loads(self.world.tell("replica", f"/test/{verb}", 8001))

    def held(self):
        return [entry for entry in self.do() if entry["held"]]

    def wait_until_quiet(self, seconds, leader):
        """Watches, and the lists that check them, are made once for all groups. Nothing else is sent or logged."""
        first_seen = {}

        def quiet():
            paths = [(entry["method"], unquote(entry["path"])) for entry in self.do() if not entry["watch"]]
            count = sum(
                method != "GET" or "limit=" not in path or f"{names.GROUP_LABEL}=" in path for method, path in paths
            )
            speakers = [("replica", "operator"), (leader, names.AGENT_CONTAINER), *zip(self.world.ensemble_pods())]
            state = count, *(self.world.kube.logs(*speaker) for speaker in speakers)
            return time.monotonic() - first_seen.setdefault(state, time.monotonic()) > seconds

        wait_for(quiet, f"{seconds} s with no request and no log line", 5 * seconds, 1)


def _let_read_labels(world, role):
    """Of Nodes and Namespaces, as the chart does. The namespace owns the binding, so that they go together."""
    uid = world.kube.get("Namespace", world.namespace)["metadata"]["uid"]
    owner = {"apiVersion": "v1", "kind": "Namespace", "name": world.namespace, "uid": uid}
    world.apply(
        {
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRoleBinding",
            "metadata": {"name": world.namespace, "ownerReferences": [owner]},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "ServiceAccount", "name": "replica", "namespace": world.namespace}],
        }
    )


def ask_for(world, pod):
    world.kube.patch("LeadershipGroup", "app", metadata={"annotations": {names.TRANSFER_ANNOTATION: pod}})


@pytest.mark.disruptive
@pytest.mark.costly
def test_a_replica_with_late_writes_and_silent_watches_undoes_nothing_and_is_silent_when_idle(world, cluster):
    replica = Replica(world)
    a = world.start(ensemble={"replicas": 1})
    b, third = sorted(world.members().keys() - {a.pod})
    wait_for(lambda: is_ready(world.pods.now["replica"]), "the replica", 90)

    # Idle groups, one of them broken, beside one whose leader renews.
    for name, ensemble in {"broken": "absent", **{f"idle-{n}": "app" for n in range(5)}}.items():
        world.group(name, ensembleRef={"name": ensemble})
    world.condition("Ready", "True", "idle-4")
    replica.wait_until_quiet(7, a.pod)

    # Alone, it routes a token as far as status. Its label for that token is kept back, and the tenure ends.
    cluster.scale_operator(0)
    replica.do("hold")
    ask_for(world, b)
    wait_for(replica.held, "a write of the label", 30, 0.2)
    wait_for(
        lambda: names.TRANSFER_ANNOTATION not in world.groups.now["app"]["metadata"].get("annotations", {}),
        "the request to go",
    )
    assert (world.status()["leader"], world.labelled()) == (b, [])
    ask_for(world, third)
    wait_for(lambda: world.status()["leader"] == third, "the next token", 30)

    # Restarted replicas label the successor, and then the old write arrives.
    cluster.scale_operator(2)
    c = world.leader(after=a)
    replica.do("release")
    wait_for(lambda: all(entry["status"] for entry in replica.held()), "the late writes", 20, 0.2)
    assert {entry["status"] for entry in replica.held() if f"/pods/{b}" in entry["path"]} == {409}
    assert world.leader() == c

    # Its watches go silent, and it hears of a failover and a change of members only from the store.
    silenced_at = len(replica.do("silence"))
    world.kube.delete("Pod", c.pod)
    d = world.leader(after=c)
    world.wait_for_members(3)
    wait_for(lambda: all(member["eligible"] for member in world.status()["members"]), "the new member on the roster")
    world.load().settled(d.pod).stop()

    def watches(since):
        return {entry["path"].partition("?")[0] for entry in replica.do()[since:] if entry["watch"]}

    wait_for(lambda: watches(silenced_at) == watches(0), "the silent watches to be replaced", 60, 0.5)
    assert world.leader() == d
