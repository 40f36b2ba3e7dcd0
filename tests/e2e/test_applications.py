"""Jobs and run-time elections in real pods, and the manifests in examples/jobs."""

from datetime import datetime

import pytest
import yaml

from tests.e2e.support.cluster import ROOT
from tests.support.waiting import wait_for

EXAMPLES = ROOT / "examples/jobs"


def start(world, worker):
    """The example's group, whose two pods also run `worker` under a run-time election."""
    example = yaml.safe_load((EXAMPLES / "group.yaml").read_text())
    world.group("hello", **example["spec"])
    template = world.template("hello")
    arguments = ["run", "--election", "workers/orders", "--", "sh", "-c", worker]
    template["spec"]["containers"].append({"name": "worker", "image": world.cluster.image, "args": arguments})
    selector = {"matchLabels": {"app": "hello"}}
    world.kube.create("Deployment", "hello", spec={"replicas": 2, "selector": selector, "template": template})
    world.wait_for_members(2, "hello")
    return example["spec"]["jobs"]


def polls(world):
    return [entry for entry in world.served() if entry["path"] == "/run/poll"]


def job_status(world, name):
    return next((job for job in world.status("hello").get("jobs", []) if job["name"] == name), {})


def output_of(world, job):
    def succeeded():
        pods = [pod for pod in world.pods.now.values() if pod["metadata"].get("labels", {}).get("job-name") == job]
        return next((pod for pod in pods if pod["status"]["phase"] == "Succeeded"), None)

    pod = wait_for(succeeded, f"the Job {job}", 90)
    return world.kube.logs(pod["metadata"]["name"], pod["spec"]["containers"][0]["name"]).strip()


def workers_started(world, pods):
    """(token, pod), oldest first."""
    lines = [(line.split(), pod) for pod in pods for line in world.kube.logs(pod, "worker").splitlines()]
    return sorted((int(words[1]), pod) for words, pod in lines if words[:1] == ["working"])


@pytest.mark.costly
def test_jobs_and_workers_follow_the_leader(world):
    jobs = start(world, 'echo "working $TENURE_TOKEN"; exec sleep 3600')
    first = world.leader("hello")
    wait_for(lambda: polls(world), "the first run")

    bad = {"name": "leap", "schedule": "0 0 30 2 *", "httpPost": {"path": "/never", "port": "http"}}
    world.kube.patch("LeadershipGroup", "hello", spec={"jobs": [*jobs, bad]})
    assert "poll" not in world.condition("JobsValid", "False", "hello", saying="leap")["message"]

    world.tenure("transfer", "hello")
    second = world.leader("hello", after=first)
    world.kubectl("apply", "-f", str(EXAMPLES / "cronjob.yaml"), "-f", str(EXAMPLES / "beside-the-leader.yaml"))
    world.kubectl("create", "job", "now", "--from=cronjob/call-the-leader")
    assert (output_of(world, "now"), output_of(world, "beside-the-leader")) == (second.pod, second.node)

    wait_for(lambda: job_status(world, "poll").get("lastMember") == second.pod, "the new leader's run in status", 60)
    assert job_status(world, "poll")["lastResult"] == "HTTP 200"
    runs = polls(world)
    times = [datetime.fromisoformat(run["headers"]["Idempotency-Key"].removeprefix("poll-")) for run in runs]
    assert [(time - times[0]).seconds for time in times] == list(range(0, 2 * len(runs), 2))
    senders = {(run["pod"], int(run["headers"]["Tenure-Token"])) for run in runs}
    assert senders == {(first.pod, first.token), (second.pod, second.token)}

    pods = set(world.members("hello"))
    [(token, worker)] = wait_for(lambda: workers_started(world, pods), "a worker", interval=0.2)
    world.kubectl("delete", "pod", worker, "--wait=false")
    [(next_token, _)] = wait_for(lambda: workers_started(world, pods - {worker}), "the next worker", interval=0.2)
    assert next_token > token
