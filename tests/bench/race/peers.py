"""Other people's elections on the cluster, each behind a Service. They run in the image of `hack/images peers`."""

import itertools
import json
from datetime import datetime
from pathlib import Path

from tests.e2e.support.kube import is_ready
from tests.support.waiting import wait_for

IMAGE = "tenure-peers:dev"
LABELLER = (Path(__file__).parent / "labeller.py").read_text()
_numbers = itertools.count()


class Peer:
    """Each trial has new pods and a new lock, since the first pod to start is the one that leads."""

    def __init__(self, world, tuned):
        self.world, self._tuned, self._pods = world, tuned, []
        self.name = self.TUNED if tuned else self.DEFAULT
        rbac, named = {"apiVersion": "rbac.authorization.k8s.io/v1"}, {"name": "peer"}
        rule = {"apiGroups": ["", "coordination.k8s.io"], "resources": ["pods", "endpoints", "leases"], "verbs": ["*"]}
        account = {"kind": "ServiceAccount", **named}
        world.apply(
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": named},
            {**rbac, "kind": "Role", "metadata": named, "rules": [rule]},
            {
                **rbac,
                "kind": "RoleBinding",
                "metadata": named,
                "roleRef": named | {"kind": "Role"},
                "subjects": [account],
            },
        )

    def victim(self, bare):
        return bare

    def lead_from(self, node):
        world = self.world
        for pod in self._pods:
            world.kube.delete("Pod", pod, grace=1)
        self._scope = f"peer{next(_numbers)}"
        nodes = sorted(world.cluster.nodes, key=lambda other: other != node)[: self.MEMBERS]
        self._pods = [f"{self._scope}-{each}" for each in nodes]
        self.leader = self._pods[0]
        world.kube.create("Service", self._scope, spec=self._service())
        for pod, host in zip(self._pods, nodes, strict=True):
            spec = self._pod(pod) | {"nodeName": host, "serviceAccountName": "peer"}
            world.kube.create("Pod", pod, {"labels": {"app": "peer", "cluster-name": self._scope}}, spec=spec)
            wait_for(lambda: self._role(self.leader) == self.ROLE, f"{self.leader} to lead", 90, 0.1)
        wait_for(self._followers_wait, f"the followers of {self.leader}", 90, 0.25)

    def details(self, *_):
        return {}

    def _role(self, pod):
        return self.world.pods.now.get(pod, {}).get("metadata", {}).get("labels", {}).get("role")

    def _address(self, pod):
        return self.world.pods.now[pod]["status"]["podIP"]

    def _lock(self, root, plural, suffix=""):
        path = f"/{root}/namespaces/{self.world.namespace}/{plural}/{self._scope}{suffix}"
        return self.world.kube.open("GET", path).json()


class ClientGo(Peer):
    """kube-scheduler's election, with a labeller, beside the test app."""

    DEFAULT, TUNED = "client-go, defaults (15 s)", "client-go, tuned (2 s)"
    MEMBERS, ROLE = 3, "leader"

    @property
    def period(self):
        return 0.25 if self._tuned else 2.0

    def load(self, nodes):
        return self.world.load(self._scope, rate=60 if self._tuned else 20, nodes=nodes, timeout=5)

    def renewed_at(self):
        lease = self._lock("apis/coordination.k8s.io/v1", "leases")["spec"]
        assert lease["holderIdentity"].startswith(self.leader), lease
        return datetime.fromisoformat(lease["renewTime"]).timestamp()

    def _service(self):
        return {
            "selector": {"cluster-name": self._scope, "role": "leader"},
            "ports": [{"port": 80, "targetPort": 8080}],
        }

    def _pod(self, name):
        election = {"resourceNamespace": self.world.namespace, "resourceName": self._scope}
        if self._tuned:
            election |= {"leaseDuration": "2s", "renewDeadline": "1.5s", "retryPeriod": "250ms"}
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "leaderElection": election,
            # It has no pods to schedule, and no right to read them. Only its election runs.
            "profiles": [{"schedulerName": "none"}],
            "delayCacheUntilActive": True,
        }
        command = ["python3", "-uISc", LABELLER, name, json.dumps(config)]
        spec = self.world.template(log=False)["spec"]
        return spec | {"containers": [*spec["containers"], {"name": "elector", "image": IMAGE, "command": command}]}

    def _followers_wait(self):
        def waits(pod):
            return "attempting to acquire" in self.world.kube.logs(pod, "elector").lower()

        pods = self.world.pods.now
        return all(pod in pods and is_ready(pods[pod]) for pod in self._pods) and all(map(waits, self._pods[1:]))
