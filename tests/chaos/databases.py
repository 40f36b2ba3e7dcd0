"""The PostgreSQL and Redis recipes in a chaos run: their writers, their own faults, and the file for the checker."""

import json
import time

from tests.e2e.support.recipes import RECIPES, Recipe
from tests.e2e.support.writers import Writers

WRITES_PER_SECOND = 5  # from each node to each database


class Databases:
    """They elect on these ensembles, in turn, and so share the stores' faults."""

    def __init__(self, world, ensembles, seconds):
        self.recipes = {name: Recipe(world, name) for name in RECIPES}
        for number, recipe in enumerate(self.recipes.values()):
            recipe.apply(ensembleRef={"name": ensembles[number % len(ensembles)]})
        for recipe in self.recipes.values():
            recipe.healthy()
        targets = {name: recipe.database for name, recipe in self.recipes.items()}
        self._writers = Writers(world.cluster, targets, rate=WRITES_PER_SECOND, timeout=3, seconds=seconds)

    def trouble(self, since):
        for name, recipe in self.recipes.items():
            if reason := recipe.trouble():
                return f"{name}: {reason}"
            served = {write.node for write in self._writers.acknowledged(name, since)}
            if unserved := [node for node in self._writers.nodes if node not in served]:
                return f"{name}: no write from {', '.join(unserved)} is acknowledged"

    def stop(self):
        self._writers.stop()

    def save(self, path):
        """The acknowledged rows and the rows on each pod, once the replicas have had time to catch up."""
        self.stop()
        with path.open("w") as file:
            for name, recipe in self.recipes.items():
                recipe.lacking(self._writers)
                held = {pod: sorted(rows or []) for pod, rows in recipe.rows(self._writers).items()}
                acknowledged = [[write.row, write.time] for write in self._writers.acknowledged(name)]
                print(json.dumps({"group": name, "acknowledged": acknowledged, "held": held}), file=file)


def _recipe(blow):
    return blow.stage.databases.recipes[blow.group]


def _names(blow):
    return [pod["metadata"]["name"] for pod in blow.pods("app")]


def kill_database(blow):
    for pod in _names(blow):
        if _recipe(blow).signal_server(pod, "KILL"):
            return pod, "its server ended"


def freeze_database(blow):
    for pod in _names(blow):
        if _recipe(blow).signal_server(pod, "STOP", everything=True):
            blow.hold()
            _recipe(blow).signal_server(pod, "CONT", everything=True)
            return pod, "its server was stopped"


def wipe_database(blow):
    """P7 allows one of these at a time, so a round has one for each group."""
    kube = blow.world.kube
    for pod in _names(blow):
        claim = f"data-{pod}"
        old = kube.get("PersistentVolumeClaim", claim)["metadata"]["uid"]
        kube.delete("PersistentVolumeClaim", claim)
        _recipe(blow).signal_server(pod, "KILL")
        kube.delete("Pod", pod, grace=0)

        def gone(claim=claim, old=old):
            return (kube.get("PersistentVolumeClaim", claim) or {}).get("metadata", {}).get("uid") != old

        return (pod, "its volume was deleted") if blow.until(gone, 20) else None


def roll_database(blow):
    def uids():
        return {pod["metadata"]["uid"] for pod in _recipe(blow).pods.values()}

    before, notes = uids(), {"chaos.tenure.dev/roll": str(time.time())}
    blow.world.kube.patch("StatefulSet", blow.group, spec={"template": {"metadata": {"annotations": notes}}})
    if blow.until(lambda: before - uids(), 20):
        return blow.group, "pods were replaced"
