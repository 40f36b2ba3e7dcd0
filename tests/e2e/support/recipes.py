"""examples/postgresql and examples/redis-replicated on the cluster, and which acknowledged writes their pods lack."""

import json

from tenure.common import names
from tests.e2e.support.kube import is_ready
from tests.e2e.support.world import SERVERS_IMAGE
from tests.e2e.support.writers import Database, Writers
from tests.support.recipes import manifests
from tests.support.waiting import wait_for

# By group: the example, the kind of client, the port and the server's process.
RECIPES = {
    "postgres": ("postgresql", "postgresql", 5432, "postgres"),
    "redis": ("redis-replicated", "redis", 6379, "redis-server"),
}
# Runs inside a node. Sends the signal $3 to the processes named $2 in the container whose ID is $1. $4 narrows them.
_SIGNAL = """
init=$(ctr -n k8s.io tasks list | awk -v id="$1" '$1 == id {print $2}')
[ "${init:-0}" != 0 ] && pids=$(pgrep $4 --exact --ns "$init" --nslist pid "$2") && { kill "-$3" $pids || [ -z "$4" ]; }
"""


class Recipe:
    """One of `RECIPES`, by the name of its group."""

    def __init__(self, world, name):
        self.world, self.name = world, name
        self._example, self._kind, self.port, self._process = RECIPES[name]

    def apply(self, **spec):
        """The files that users apply, with the tests' image, and with any `spec` added to the group's."""
        bodies = manifests(self._example)
        kinds = {body["kind"]: body for body in bodies}
        kinds["StatefulSet"]["spec"]["template"]["spec"]["containers"][0]["image"] = SERVERS_IMAGE
        kinds["LeadershipGroup"]["spec"] |= spec
        self._password = kinds["Secret"]["stringData"]["password"]
        self.world.apply(*bodies)
        return self

    @property
    def database(self):
        return Database(
            self._kind, self.world.address(names.leader_service(self.name, "main"), self.port), self._password
        )

    @property
    def pods(self):
        return self.world.members(self.name)

    def node(self, pod):
        return self.pods[pod]["spec"]["nodeName"]

    def address(self, pod):
        return self.pods[pod]["status"]["podIP"]

    def leader(self, **options):
        return self.world.leader(self.name, **options)

    def trouble(self, count=3):
        """Why the group is not one leader with all its other pods following. None if it is."""
        pods, status = self.pods, self.world.status(self.name)
        members = {member["name"]: member for member in status.get("members", [])}
        if len(pods) != count or set(members) != set(pods):
            return f"it has the pods {sorted(pods)} and the members {sorted(members)}"
        for name, pod in pods.items():
            member, role = members[name], pod["metadata"]["labels"].get(names.role_label("main"))
            if name == status.get("leader"):
                placed = role == names.LEADER
            else:
                placed = role == "follower" and member.get("followedToken") == status.get("token")
            if not (placed and member["eligible"] and member.get("uid") == pod["metadata"]["uid"]):
                return f"{name} has the role {role}, and its status is {member}"
            if not is_ready(pod):
                return f"{name} is not ready"

    def healthy(self, count=3, timeout=150):
        """Waits until there is no `trouble`, and returns the leader."""
        try:
            wait_for(lambda: not self.trouble(count), f"{self.name} to be whole", timeout, 0.1)
        except AssertionError as error:
            raise AssertionError(f"{error}; {self.trouble(count)}") from None
        return self.leader()

    def transfer(self, to=""):
        """What `tenure transfer` sets, without the cost of starting it."""
        request = {names.TRANSFER_ANNOTATION: json.dumps({"token": self.leader().token, "to": to})}
        self.world.kube.patch("LeadershipGroup", self.name, metadata={"annotations": request})

    def lead_from(self, node):
        if (leader := self.healthy()).node != node:
            self.transfer(next(pod for pod in self.pods if self.node(pod) == node))
            self.leader(after=leader)
        leader = self.healthy()
        assert leader.node == node
        return leader

    def signal_server(self, pod, signal, everything=False):
        """To the server's first process, or to all of them. Returns whether there was one. It needs no API server."""
        body = self.pods.get(pod, {})
        [status] = body.get("status", {}).get("containerStatuses", [{}])
        container = status.get("containerID", "").rpartition("/")[2]
        command = ("sh", "-c", _SIGNAL, "sh", container, self._process, signal, "" if everything else "--oldest")
        return bool(container) and self.world.cluster.try_enter(body["spec"]["nodeName"], *command) is not None

    def rows(self, writers):
        """{pod: the rows that its server holds, or None}"""
        pods = sorted(name for name, pod in self.pods.items() if "podIP" in pod["status"])
        return dict(zip(pods, writers.rows(self.name, map(self.address, pods)), strict=True))

    def lacking(self, writers, timeout=20):
        """{pod: how many of the writes acknowledged by now it lacks}. Replicas get `timeout` seconds to catch up."""
        acknowledged, counts = {write.row for write in writers.acknowledged(self.name)}, {}
        assert acknowledged

        def complete():
            counts.update({pod: len(acknowledged - (rows or set())) for pod, rows in self.rows(writers).items()})
            return not any(counts.values())

        try:
            wait_for(complete, "the replicas", timeout, 0.5)
        except AssertionError:
            print(f"{self.name} lacks writes: {counts}")
        return counts


def deploy(world, groups=tuple(RECIPES), **writing):
    """([Recipe], their `Writers`), once every node's writes are acknowledged. On Raft, only the image is changed."""
    spec = {}
    if world.backend != "Raft":
        world.kube.create("Ensemble", "store", spec={"backend": world.backend, "replicas": 3})
        spec = {"ensembleRef": {"name": "store"}}
    recipes = [Recipe(world, name).apply(**spec) for name in groups]
    for recipe in recipes:
        recipe.healthy()
    return recipes, Writers(world.cluster, {recipe.name: recipe.database for recipe in recipes}, **writing).settled()
