"""What the recipes must come through with no lost write. The tests and the benchmark run the same events.

An event strikes all the recipes of a `Deployed` at once, undoes its fault, and returns {group: seconds until a write
committed}. `Deployed.undergo` then counts the lost writes.
"""

import contextlib
import secrets
import time

from tenure.common import names
from tests.e2e.support.kube import condition
from tests.e2e.support.quickstart import power_off
from tests.e2e.support.recipes import RECIPES, deploy
from tests.support.waiting import wait_for

# How many writes a replica that is held behind misses.
BEHIND = 90


class Deployed:
    def __init__(self, world, groups=tuple(RECIPES), **writing):
        self.world, self.cluster = world, world.cluster
        self.recipes, self.writers = deploy(world, groups, **writing)

    def undergo(self, event):
        """{group: (seconds until a write committed, the most acknowledged writes that one of its pods lacks)}"""
        self.whole()
        seconds = event(self)
        self.whole()
        return {each.name: (seconds[each.name], max(each.lacking(self.writers).values())) for each in self.recipes}

    def whole(self, count=3):
        """Waits until the stores and the groups are whole, and every node's writes are acknowledged."""

        def stores_serve():
            stores = self.world.kube.list("Ensemble") or self.cluster.system.list("Ensemble")
            return all(each.get("status", {}).get("serving") == "3/3" for each in stores)

        wait_for(stores_serve, "the ensembles", 120, 0.25)
        for recipe in self.recipes:
            recipe.healthy(count)
        self.writers.settled()

    def gather_leaders(self):
        """Moves the leaders to one node, which has no operator if there is such a node. Returns it, and them."""
        operators = [pod["spec"].get("nodeName") for pod in self.cluster.operator_pods()]
        node = min(self.cluster.nodes, key=operators.count)
        leaders = {recipe: recipe.lead_from(node) for recipe in self.recipes}
        # Over a second, so that kube-proxy is at rest.
        self.writers.settled(run=25)
        return node, leaders

    def others(self, node):
        return [other for other in self.cluster.nodes if other != node]

    def first_commits(self, struck, since=None, nodes=None):
        """From `struck` until a write commits that was sent after the fault had surely taken hold."""
        since = since or time.time()

        def first(name):
            return wait_for(lambda: self.writers.acknowledged(name, since, nodes), f"a write to {name}", 150, 0.1)[0]

        return {recipe.name: first(recipe.name).time - struck for recipe in self.recipes}

    def pauses(self, since):
        self.writers.settled()
        return {recipe.name: self.writers.longest_pause(recipe.name, since) for recipe in self.recipes}

    def wait_for_commits(self, count):
        since = time.time()
        for name in self.writers.databases:
            wait_for(lambda name=name: len(self.writers.acknowledged(name, since)) >= count, "more writes", 60, 0.1)

    @contextlib.contextmanager
    def dropping(self, recipe, pod, *matches):
        node, name = recipe.node(pod), secrets.token_hex(4)
        self.cluster.drop(node, name, *matches)
        try:
            yield
        finally:
            dropped = self.cluster.undrop(node, name)
        assert dropped, f"no packet of {pod} was dropped"

    def held_behind(self, recipe, pod, leader):
        """That replica gets nothing from the leader's server. Its agent works as before."""
        return self.dropping(
            recipe, pod, f"ip saddr {leader.address} ip daddr {recipe.address(pod)} tcp sport {recipe.port}"
        )

    def isolated(self, recipe, pod):
        # The node's own packets, such as the kubelet's probes, have a device on one side only.
        matches = [f"iif != 0 oif != 0 ip {way} {recipe.address(pod)}" for way in ("saddr", "daddr")]
        return self.dropping(recipe, pod, *matches)


def _replicas(recipe, leader):
    return sorted(recipe.pods.keys() - {leader.pod})


def _uids(recipe):
    return {pod["metadata"]["uid"] for pod in recipe.pods.values()}


def _wait_for_new_pods(recipe, old):
    wait_for(lambda: not old & _uids(recipe), f"the old pods of {recipe.name} to go", 180, 0.1)


def node_dies(deployed):
    node, leaders = deployed.gather_leaders()
    seconds = deployed.first_commits(power_off(deployed.cluster, node), nodes=deployed.others(node))
    for recipe, old in leaders.items():
        assert recipe.leader(after=old).node != node
    deployed.cluster.repair()
    return seconds


def cut_off_with_clients(deployed):
    node, leaders = deployed.gather_leaders()
    struck = time.time()
    deployed.cluster.cut(node)
    cut = time.time()
    seconds = deployed.first_commits(struck, nodes=deployed.others(node))
    deployed.wait_for_commits(20)
    for recipe in leaders:
        assert {bool(write.error) for write in deployed.writers.select(recipe.name, cut, [node])} == {True}
    deployed.cluster.repair()
    for recipe, old in leaders.items():
        assert recipe.leader(after=old).pod != old.pod
    return seconds


def favourite_is_behind(deployed):
    """One replica is held far behind and has the highest priority, and the leader's node dies."""
    node, leaders = deployed.gather_leaders()

    def prioritise(priority):
        for recipe, leader in leaders.items():
            notes = {"annotations": {names.PRIORITY_ANNOTATION: priority}}
            deployed.world.kube.patch("Pod", _replicas(recipe, leader)[0], metadata=notes)

    with contextlib.ExitStack() as stack:
        for recipe, leader in leaders.items():
            stack.enter_context(deployed.held_behind(recipe, _replicas(recipe, leader)[0], leader))
        prioritise("200")
        deployed.wait_for_commits(BEHIND)
        for recipe in leaders:
            assert 200 in [member["priority"] for member in deployed.world.status(recipe.name)["members"]]
        seconds = deployed.first_commits(power_off(deployed.cluster, node), nodes=deployed.others(node))
        for recipe, old in leaders.items():
            assert recipe.leader(after=old).pod == _replicas(recipe, old)[1]
    prioritise(None)
    deployed.cluster.repair()
    return seconds


def leader_returns_empty(deployed):
    """Its pod is deleted by force with its volume, and the StatefulSet makes it again at once."""
    kube, struck, volumes = deployed.world.kube, time.time(), {}
    leaders = {recipe: recipe.leader() for recipe in deployed.recipes}
    for recipe, old in leaders.items():
        volumes[recipe] = kube.get("PersistentVolumeClaim", f"data-{old.pod}")["metadata"]["uid"]
        uid = recipe.pods[old.pod]["metadata"]["uid"]
        kube.delete("PersistentVolumeClaim", f"data-{old.pod}")
        assert recipe.signal_server(old.pod, "KILL")
        kube.delete("Pod", old.pod, grace=0)
        _wait_for_new_pods(recipe, {uid})
    for recipe, old in leaders.items():
        assert recipe.healthy().pod != old.pod
        assert kube.get("PersistentVolumeClaim", f"data-{old.pod}")["metadata"]["uid"] != volumes[recipe]
    return deployed.pauses(struck)


def both_copies_are_down(deployed):
    """The leader and the only current replica crash and are out of reach. The time counts from the replica's return."""
    world, leaders = deployed.world, {recipe: recipe.leader() for recipe in deployed.recipes}
    with contextlib.ExitStack() as leaders_down, contextlib.ExitStack() as replicas_down:
        for recipe, leader in leaders.items():
            leaders_down.enter_context(deployed.held_behind(recipe, _replicas(recipe, leader)[0], leader))
        deployed.wait_for_commits(BEHIND)
        for recipe, leader in leaders.items():
            current = _replicas(recipe, leader)[1]
            replicas_down.enter_context(deployed.isolated(recipe, current))
            leaders_down.enter_context(deployed.isolated(recipe, leader.pod))
            assert recipe.signal_server(leader.pod, "KILL") and recipe.signal_server(current, "KILL")
        down = time.time()
        for recipe, leader in leaders.items():
            world.condition("LeaderElected", "False", recipe.name, saying=_replicas(recipe, leader)[1])
        enough = time.time() + 2 * world.default_lease
        wait_for(lambda: time.time() > enough, "two more leases", 30)
        for recipe in leaders:
            assert not deployed.writers.acknowledged(recipe.name, down)
            assert condition(world.groups.now[recipe.name], "LeaderElected")["status"] == "False"
            assert not world.labelled(recipe.name)

        back = time.time()
        replicas_down.close()
        seconds = deployed.first_commits(back, since=down)
        for recipe, old in leaders.items():
            assert recipe.leader(after=old).pod == _replicas(recipe, old)[1]
    return seconds


def transfer(deployed):
    """One group after the other, by the real command."""
    seconds = {}
    for recipe in deployed.recipes:
        old, began = recipe.leader(), time.time()
        deployed.world.tenure("transfer", recipe.name)
        assert recipe.leader(after=old).pod != old.pod
        seconds[recipe.name] = deployed.pauses(began)[recipe.name]
    return seconds


def rolling_update(deployed):
    began, old = time.time(), {recipe: _uids(recipe) for recipe in deployed.recipes}
    deployed.world.kubectl("rollout", "restart", *(f"statefulset/{recipe.name}" for recipe in old))
    for recipe, uids in old.items():
        _wait_for_new_pods(recipe, uids)
        deployed.world.wait_for_rollout(recipe.name, "StatefulSet")
    return deployed.pauses(began)


def all_pods_are_deleted(deployed):
    began, old = time.time(), {recipe: _uids(recipe) for recipe in deployed.recipes}
    for recipe in old:
        for pod in recipe.pods:
            deployed.world.kube.delete("Pod", pod)
    for recipe, uids in old.items():
        _wait_for_new_pods(recipe, uids)
    deployed.whole()
    return deployed.pauses(began)


def all_servers_crash(deployed):
    began = time.time()
    for recipe in deployed.recipes:
        old = recipe.leader()
        for pod in [*_replicas(recipe, old), old.pod]:
            assert recipe.signal_server(pod, "KILL")
    deployed.first_commits(began)
    return deployed.pauses(began)


def scaling(deployed):
    """From 3 to 5, to 2 with a leader among those that go, and back to 3."""
    began = time.time()
    for count in (5, 2, 3):
        for recipe in deployed.recipes:
            deployed.world.kube.patch("StatefulSet", recipe.name, spec={"replicas": count})
        deployed.whole(count)
        for recipe in deployed.recipes:
            assert recipe.lacking(deployed.writers) == dict.fromkeys(recipe.pods, 0)
            # With 2 left, this transfer needs the names of those that went to have left the record.
            old, last = recipe.leader(), max(recipe.pods)
            recipe.transfer(last if old.pod != last else "")
            recipe.leader(after=old)
            recipe.healthy(count)
    return deployed.pauses(began)


def primary_is_killed_with_no_api_server(deployed):
    cluster, leaders = deployed.cluster, {recipe: recipe.leader() for recipe in deployed.recipes}
    cluster.stop("control")
    struck = time.time()
    for recipe, leader in leaders.items():
        assert recipe.signal_server(leader.pod, "KILL")
    deployed.first_commits(struck)
    seconds = deployed.pauses(struck)
    cluster.restore()
    cluster.may_disrupt = True
    for recipe, old in leaders.items():
        recipe.leader(after=old)
    return seconds


# Events that replace pods stand between those that crash them, or the kubelet's back-off would grow with each crash.
EVENTS = (
    transfer,
    favourite_is_behind,
    leader_returns_empty,
    cut_off_with_clients,
    rolling_update,
    both_copies_are_down,
    scaling,
    node_dies,
    all_pods_are_deleted,
    all_servers_crash,
    primary_is_killed_with_no_api_server,
)
