"""Waiting for an Ensemble to match its spec."""

from tests.e2e.support.kube import condition, is_ready
from tests.support.waiting import wait_for


def settled(world, replicas, name="app", replacing=(), timeout=120):
    """Waits for just that many nodes and claims, none of them among the UIDs in `replacing`. Returns the status."""

    def reached():
        ensemble, pods = world.kube.get("Ensemble", name), world.ensemble_pods(name).values()
        status = (ensemble or {}).get("status", {})
        if status.get("serving") != f"{replicas}/{replicas}" or condition(ensemble, "Settled")["status"] != "True":
            return None
        claims = world.kube.list("PersistentVolumeClaim", f"tenure.dev/ensemble={name}")
        current = status["observedGeneration"] == ensemble["metadata"]["generation"]
        fresh = not uids([*pods, *claims]) & set(replacing)
        return current and fresh and len(pods) == len(claims) == replicas and all(map(is_ready, pods)) and status

    return wait_for(reached, f"{name} to settle with {replicas} nodes", timeout, 0.25)


def uids(objects):
    return {each["metadata"]["uid"] for each in objects}
