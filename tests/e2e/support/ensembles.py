"""Waiting for an Ensemble to match its spec, and reaching its data through an agent."""

from tenure.resources.ensemble import DELETE_IN_USE_ANNOTATION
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


def delete_under_its_groups(world, name):
    world.kube.patch("Ensemble", name, metadata={"annotations": {DELETE_IN_USE_ANNOTATION: "true"}})
    world.kube.delete("Ensemble", name)
    wait_for(lambda: not world.kube.get("Ensemble", name), "the Ensemble to go", 30, 0.1)


def ask_agent(world, pod, method, path, body=""):
    """The body of the answer, or None for a 404."""
    program = (
        "import http.client, sys; _, method, path, body = sys.argv;"
        "agent = http.client.HTTPConnection('127.0.0.1', 4040); agent.request(method, path, body or None);"
        "answer = agent.getresponse(); print(answer.status, answer.read().decode())"
    )
    done = world.kubectl("exec", pod, "-c", "app", "--", "python3", "-c", program, method, path, body)
    status, _, text = done.stdout.partition(" ")
    assert status in ("200", "204") or (status, method) == ("404", "GET"), done.stdout
    return None if status == "404" else text.strip()


def uids(objects):
    return {each["metadata"]["uid"] for each in objects}
