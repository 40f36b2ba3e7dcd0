"""On the local cluster: how long after its scheduled time a run starts, for Tenure's jobs and for CronJobs that fire in
the same minutes. Also the latest start of a job that is due every second, when the leader's node dies.

    hack/cluster run .venv/bin/python -m tests.bench.jobs [--minutes 2] [--cronjobs 3] [--deaths 1]
"""

import argparse
import math
import time
from datetime import datetime

from tests.bench.failover import bare_node, revive
from tests.bench.race.ours import Tenure
from tests.bench.race.results import Results
from tests.bench.race.scene import scene
from tests.e2e.support import quickstart
from tests.e2e.support.cluster import Cluster
from tests.e2e.support.world import APP_IMAGE
from tests.support.waiting import wait_for

CRONJOB, POST, EXEC = "CronJob", "Tenure, httpPost", "Tenure, exec"
AFTER_DEATH = "Tenure, the latest run after the leader's node died"
SAY_TIME = ["sh", "-c", 'echo "ran $(date +%s.%N) $TENURE_IDEMPOTENCY_KEY"']


def jobs(schedule):
    return [
        {"name": "post", "schedule": schedule, "httpPost": {"path": "/run", "port": 8080}},
        {"name": "exec", "schedule": schedule, "exec": {"command": SAY_TIME}},
    ]


def scheduled_at(key):
    return datetime.fromisoformat(key.partition("-")[2]).timestamp()


def post_runs(world):
    """(scheduled, started) of each run."""
    runs = (each for each in world.served() if each["method"] == "POST")
    return [(scheduled_at(each["headers"]["Idempotency-Key"]), each["time"]) for each in runs]


def exec_runs(world, pod):
    lines = (line.split() for line in world.kube.logs(pod, "app").splitlines() if line.startswith("ran "))
    return [(scheduled_at(key), float(started)) for _, started, key in lines]


def cronjob_runs(world):
    """A Job's name ends in its scheduled time, in minutes."""
    pods = [pod for pod in world.pods.now.values() if pod["metadata"]["name"].startswith("cron-")]
    ended = [pod["metadata"] for pod in pods if pod["status"].get("phase") == "Succeeded"]
    minutes = {pod["name"]: int(pod["labels"]["job-name"].rpartition("-")[2]) for pod in ended}
    return [(60 * minute, float(world.kube.logs(name).split()[1])) for name, minute in minutes.items()]


def create_cronjobs(world, count):
    """Their image is on the nodes already."""
    pod = {"restartPolicy": "Never", "containers": [{"name": "job", "image": APP_IMAGE, "command": SAY_TIME}]}
    spec = {
        "schedule": "* * * * *",
        "successfulJobsHistoryLimit": 100,
        "jobTemplate": {"spec": {"template": {"spec": pod}}},
    }
    for number in range(count):
        world.kube.create("CronJob", f"cron-{number}", spec=spec)


def side_by_side(world, options, results):
    """Tenure's jobs fire every five seconds, and so also at the CronJobs' times."""
    leader, began = world.leader().pod, time.time()
    create_cronjobs(world, options.cronjobs)
    wanted = options.minutes * options.cronjobs
    wait_for(lambda: len(cronjob_runs(world)) >= wanted, "the CronJobs' runs", 60 * options.minutes + 60, 2)
    runs = {CRONJOB: cronjob_runs(world), POST: post_runs(world), EXEC: exec_runs(world, leader)}
    for number in range(options.cronjobs):
        world.kube.delete("CronJob", f"cron-{number}")
    for row, times in runs.items():
        for scheduled, started in times:
            if scheduled > began:
                results.add(row, seconds=started - scheduled)


def node_death(world, subject, results):
    """The node dies just before a scheduled time."""
    cluster = world.cluster
    subject.lead_from(node := subject.victim(bare_node(cluster)))
    before, settled = world.leader(), time.time()
    wait_for(lambda: any(scheduled > settled for scheduled, _ in post_runs(world)), "a run", 30, 0.2)
    time.sleep((0.5 - time.time()) % 1)
    died = quickstart.power_off(cluster, node)
    successor, last = world.leader(after=before).pod, math.ceil(time.time())

    def all_runs():
        runs = post_runs(world), exec_runs(world, successor)
        return all(any(scheduled >= last for scheduled, _ in each) for each in runs) and [*runs[0], *runs[1]]

    runs = wait_for(all_runs, "the successor's runs", 60, 0.5)
    results.add(AFTER_DEATH, seconds=max(started - scheduled for scheduled, started in runs if started > died))
    revive(world, node)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=int, default=2)
    parser.add_argument("--cronjobs", type=int, default=3)
    parser.add_argument("--deaths", type=int, default=1)
    options = parser.parse_args()
    results = Results("jobs")
    with scene(Cluster(), "Raft", "jobs") as world:
        subject = Tenure(world, jobs=jobs("*/5 * * * * *"))
        world.wait_for_members(3)
        side_by_side(world, options, results)
        world.kube.patch("LeadershipGroup", "app", spec={"jobs": jobs("* * * * * *")})
        for _ in range(options.deaths):
            node_death(world, subject, results)
    results.show()
    for row in (POST, EXEC):
        results.compare(row, CRONJOB)
    print(f"The quickest CronJob: {min(results.values(CRONJOB)):.3f} s")


if __name__ == "__main__":
    main()
