"""The local cluster, through hack/cluster, and the operator that is installed on it."""

import functools
import os
import subprocess
from pathlib import Path

from tests.e2e.support.kube import UNREACHABLE, ApiError, Kube, is_ready, rolled_out
from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[3]
OPERATOR_NAMESPACE = "tenure-system"
RUN_LABEL = "e2e.tenure.dev/run"

_REQUEST = """
import http.client, sys
connection = http.client.HTTPConnection(sys.argv[1], int(sys.argv[2]), timeout=float(sys.argv[4]))
try:
    connection.request("GET", sys.argv[3])
    sys.stdout.buffer.write(connection.getresponse().read())
except OSError:
    sys.exit(3)
"""

# From source ports that no other client uses: a connection tried too early leaves its port without a route for 2 min.
_UNTIL_ROUTED = """
import socket, sys
for port in range(20000, 20300):
    try:
        socket.create_connection((sys.argv[1], int(sys.argv[2])), 0.1, ("", port)).close()
    except ConnectionRefusedError:
        sys.exit()
    except OSError:
        continue
    sys.exit()
sys.exit("kube-proxy has not learnt of the Service")
"""


def run(command, check=True, stdin=None, timeout=180):
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=timeout, cwd=ROOT)
    assert done.returncode == 0 or not check, f"{' '.join(map(str, command))[:300]}: {done.stdout}{done.stderr}"
    return done


class Cluster:
    """A host is a node's name or "control", which runs the API server. Only `disruptive` tests may harm one."""

    def __init__(self):
        assert "CLUSTER_SHARED" in os.environ, "no cluster: use 'make test', or 'hack/cluster run pytest ...'"
        self.kubeconfig = os.environ["KUBECONFIG"]
        # A directory that this machine and every node have at the same path.
        self.shared = Path(os.environ["CLUSTER_SHARED"])
        self.kube, self.system = Kube(), Kube(OPERATOR_NAMESPACE)
        self.nodes = self._do("nodes").split()
        self.may_disrupt = False
        # On disk, so that a run that was killed can still be cleaned up after.
        self._harmed = self.shared / "harmed"

    def command(self, *arguments):
        return [str(ROOT / "hack/cluster"), *map(str, arguments)]

    def _do(self, *arguments):
        return run(self.command(*arguments)).stdout

    def _harm(self, verb, host, *arguments):
        assert self.may_disrupt, "mark this test 'disruptive'"
        with self._harmed.open("a") as file:
            print(host, file=file)
        self._do(verb, host, *arguments)

    def load(self, archive):
        self._do("load", archive)

    def stop(self, host):
        self._harm("stop", host)

    def start(self, host):
        self._do("start", host)

    def cut(self, host):
        self._harm("cut", host)

    def heal(self, host):
        self._do("heal", host)

    def drop(self, host, name, *matches):
        """Drops the packets in that host that meet one of these nftables matches."""
        self._harm("drop", host, name, *matches)

    def undrop(self, host, name):
        """Returns how many were dropped."""
        return int(self._do("undrop", host, name))

    def reconnect(self, *hosts):
        """After an outage, spares the wait for the kubelets, kube-proxy and DNS to try again."""
        for host in hosts or self._harmed_hosts():
            self._do("reconnect", host)

    def _harmed_hosts(self):
        return set(self._harmed.read_text().split()) if self._harmed.exists() else set()

    def enter(self, host, *command):
        return self._do("enter", host, *command)

    def try_enter(self, host, *command):
        """None if the command fails or the host is down."""
        done = run(self.command("enter", host, *command), check=False)
        return None if done.returncode else done.stdout.strip()

    def get(self, node, address, port, path="/", timeout=3):
        """The body of one GET sent from that node, or None. It needs no API server."""
        done = run(self.command("python", node, "-ISc", _REQUEST, address, port, path, timeout), check=False)
        assert done.returncode in (0, 3), done.stderr
        return None if done.returncode else done.stdout

    def wait_for_route(self, address, port):
        """Until every node's kube-proxy knows a new Service, with or without endpoints."""
        for node in self.nodes:
            run(self.command("python", node, "-ISc", _UNTIL_ROUTED, address, port))

    def kubectl(self, *arguments, **options):
        return run(["kubectl", *arguments], **options)

    def helm(self, *arguments, **options):
        return run(["helm", *arguments], **options)

    @property
    def operator(self):
        """The operator's Deployment."""
        (deployment,) = self.system.list("Deployment")
        return deployment

    @functools.cached_property
    def image(self):
        """The Tenure image that is installed."""
        return self.operator["spec"]["template"]["spec"]["containers"][0]["image"]

    def operator_pods(self):
        labels = self.operator["spec"]["selector"]["matchLabels"]
        return self.system.list("Pod", ",".join(f"{key}={value}" for key, value in labels.items()))

    def scale_operator(self, replicas):
        assert self.may_disrupt, "mark this test 'disruptive'"
        self.system.patch("Deployment", self.operator["metadata"]["name"], spec={"replicas": replicas})
        wait_for(lambda: len(self.operator_pods()) == replicas, f"{replicas} operator pods", 90, 0.2)
        if replicas:
            self.wait_for_operator()

    def restart_operator(self, nodes=None):
        assert self.may_disrupt, "mark this test 'disruptive'"
        for pod in self.operator_pods():
            if nodes is None or pod["spec"].get("nodeName") in nodes:
                self.system.delete("Pod", pod["metadata"]["name"], grace=1)
        self.wait_for_operator()

    def wait_for_operator(self):
        def serves():
            operator, pods = self.operator, self.operator_pods()
            ready = len(pods) == operator["spec"]["replicas"] and all(map(is_ready, pods))
            return ready and rolled_out(operator) and self._webhook_answers()

        wait_for(serves, "the operator to serve", 120, 0.2)

    def _webhook_answers(self):
        metadata, spec = {"labels": {"tenure.dev/group": "absent"}}, {"containers": [{"name": "a", "image": "a"}]}
        try:
            Kube("default").create("Pod", "probe", metadata, dry_run="All", spec=spec)
        except ApiError as error:
            return "denied the request" in str(error)

    def repair(self):
        """Brings every host back."""
        harmed = self._harmed_hosts()
        for host in sorted(harmed):
            self.heal(host)
            self.start(host)
        self.reconnect()
        self._harmed.unlink(missing_ok=True)
        for node in self.kube.list("Node"):
            if node["spec"].get("unschedulable"):
                self.kube.patch("Node", node["metadata"]["name"], spec={"unschedulable": None})
        return harmed

    def restore(self):
        """Undoes whatever a disruptive test did, and returns when the cluster is as quick as before."""
        self.may_disrupt, harmed = True, self.repair()

        def nodes_ready():
            nodes = [self.kube.get("Node", name) for name in self.nodes]
            return all(is_ready(node) and not node["spec"].get("taints") for node in nodes)

        wait_for(nodes_ready, "the nodes", 90, 0.2)
        if self.operator["spec"]["replicas"] != 2:
            self.scale_operator(2)
        elif harmed:
            # An operator that was cut off or killed may be backing off, and its pod's status may be stale.
            self.restart_operator(None if "control" in harmed else harmed)
        self.wait_for_operator()
        self.may_disrupt = False

    def remove_namespace(self, name):
        """Does not wait, but ends the pods at once, so that they take no CPU from the next test."""
        kube = Kube(name)
        kube.delete("Namespace", name)
        for kind in ("Deployment", "ReplicaSet", "StatefulSet"):
            kube.open("DELETE", kube.path(kind)).json()
        kube.open("DELETE", kube.path("Pod"), gracePeriodSeconds=1).json()

    def operator_logs(self):
        logs = {}
        for pod in self.operator_pods():
            try:
                logs[pod["metadata"]["name"]] = self.system.logs(pod["metadata"]["name"])
            except UNREACHABLE as error:
                logs[pod["metadata"]["name"]] = str(error)
        return logs
