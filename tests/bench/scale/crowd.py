"""Groups whose pods exist only in the API server, and whose members are election drivers in one process.

The operator cannot tell them from others: it injects, registers, labels and routes them all.
"""

import socket
from concurrent.futures import ThreadPoolExecutor

from tenure.common import names
from tenure.controller.certificates import secret_files, write_directory
from tenure.election.keys import Keys
from tests.bench.scale.drivers import Drivers
from tests.e2e.support.kube import Kube
from tests.e2e.support.world import HTTP
from tests.support.waiting import wait_for


class Crowd:
    """Its groups are dealt out over namespaces of its own, and use an Ensemble in the world's."""

    def __init__(self, world, ensemble, directory, namespaces):
        self._world, self._directory, self._count = world, directory, 0
        self._reference = {"name": ensemble, "namespace": world.namespace}
        self._spaces = [Kube(f"{world.namespace}-{number}") for number in range(namespaces)]
        labels = world.kube.get("Namespace", world.namespace)["metadata"]["labels"]
        for kube in self._spaces:
            kube.create("Namespace", kube.namespace, {"labels": labels})
        for kube in self._spaces:
            wait_for(lambda kube=kube: kube.get("ServiceAccount", "default"), "the account that pods need", 30, 0.1)
        nodes = [pod["status"]["podIP"] for pod in world.ensemble_pods(ensemble).values()]
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((nodes[0], names.RAFT_PORT))
            self._address = probe.getsockname()[0]
        self.drivers = Drivers("raft://" + ",".join(nodes))

    def grow_to(self, count):
        """Returns once every group's status and labels show a leader and three members that could take over."""
        with ThreadPoolExecutor(4) as threads:
            for made in threads.map(self._make, range(self._count, count)):
                self.drivers.add(*made)
        self._count = count
        self.drivers.wait_for_leaders()
        for kube in self._spaces:
            wait_for(lambda kube=kube: _routed(kube), f"every group in {kube.namespace} to be routed", 180, 1)

    def _make(self, number):
        kube, name = self._spaces[number % len(self._spaces)], f"crowd-{number}"
        group = kube.create("LeadershipGroup", name, spec={"ports": [HTTP], "ensembleRef": self._reference})
        members = dict(self._make_pod(kube, name, f"{name}-{ordinal}") for ordinal in range(3))
        secret = wait_for(lambda: kube.get("Secret", names.group_secret(name)), f"the Secret of {name}", 60, 0.2)
        write_directory(self._directory / name, secret_files(secret))
        return Keys.of(kube.namespace, name, group["metadata"]["uid"]), self._directory / name, members

    def _make_pod(self, kube, group, name):
        template = self._world.template(group, log=False, schedulerName="nobody")
        template["spec"]["containers"][0]["command"] = ["serve"]  # the test app's has its whole source
        pod = kube.create("Pod", name, template["metadata"], spec=template["spec"])
        status = {"status": _running(pod, self._address)}
        kube.open("PATCH", kube.path("Pod", name) + "/status", status, "application/merge-patch+json").json()
        return name, pod["metadata"]["uid"]

    def close(self):
        """Waits for the groups to go, since they need the Ensemble until then."""
        self.drivers.close()
        for kube in self._spaces:
            kube.delete("Namespace", kube.namespace)
        for kube in self._spaces:
            wait_for(lambda kube=kube: not kube.list("LeadershipGroup"), "the crowd's groups to go", 300, 1)


def _routed(kube):
    label = names.role_label(names.DEFAULT_ELECTION)
    labelled = {pod["metadata"]["name"]: pod["metadata"]["labels"].get(label) for pod in kube.list("Pod")}

    def routed(status):
        roles = {each["name"]: labelled.get(each["name"]) for each in status.get("members", ()) if each["eligible"]}
        return len(roles) == 3 and all(roles.values()) and roles.get(status.get("leader")) == names.LEADER

    return all(routed(group.get("status", {})) for group in kube.list("LeadershipGroup"))


def _running(pod, address):
    """As much status as a kubelet writes, since the operator keeps it in memory."""
    since = pod["metadata"]["creationTimestamp"]

    def state(container):
        return {
            "name": container["name"],
            "image": container["image"],
            "imageID": f"sha256:{'0' * 64}",
            "containerID": f"containerd://{'0' * 64}",
            "ready": True,
            "started": True,
            "restartCount": 0,
            "state": {"running": {"startedAt": since}},
            "resources": container["resources"],
            "allocatedResources": container["resources"]["requests"],
            "volumeMounts": container.get("volumeMounts", []),
        }

    conditions = "PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"
    return {
        "phase": "Running",
        "startTime": since,
        "podIP": address,
        "podIPs": [{"ip": address}],
        "conditions": [{"type": each, "status": "True", "lastTransitionTime": since} for each in conditions],
        "initContainerStatuses": [state(each) for each in pod["spec"]["initContainers"]],
        "containerStatuses": [state(each) for each in pod["spec"]["containers"]],
    }
