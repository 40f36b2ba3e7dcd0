"""Jobs that are commands, with real agents and runners."""

import os
import signal

import pytest

from tenure.resources.jobs import JobSpec
from tests.support.apps import on_both
from tests.support.runners import RunnerGroup, shell, survivors
from tests.support.waiting import wait_for

APP = shell("exec sleep 120")
HANGS = """trap '' TERM; (sleep 120 & echo "pid $!"); setsid sleep 120 & echo "pid $!"; echo "pid $$$$"
echo "started $TENURE_TOKEN $TENURE_IDEMPOTENCY_KEY"; wait"""


def job(script, schedule="@yearly", name="work", **fields):
    command = shell(script) if isinstance(script, str) else script
    return JobSpec.model_validate({"name": name, "schedule": schedule, "exec": {"command": command}} | fields).record()


def start(group, *jobs):
    group.configure(jobs=jobs, drain_timeout_ms=100)
    group.jobs = [each.name for each in jobs]
    for name in group.jobs:
        group.trigger(name)


def first_result(group, name="work"):
    return wait_for(lambda: (checkpoint := group.checkpoint(name)) and checkpoint.results, "a result")[-1]


@on_both
def test_a_run_happens_on_the_leader_with_its_output_in_the_log_and_its_status_as_the_result(backend):
    with RunnerGroup(APP, backend=backend) as group:
        leader = group.leader()
        start(
            group,
            job('sleep 120 & echo "pid $!"; echo "ran $TENURE_TOKEN $TENURE_IDEMPOTENCY_KEY"'),
            job(["echo", "expanded", "$(TENURE_TOKEN)", "$(HOME)", "$$(HOME)", "$(NONE)"], name="expands"),
            job("exit 3", name="fails"),
            job(["/no/such"], name="missing"),
            job("test -e second || { touch second; false; }", name="retried", retries=1),
        )
        results = {name: first_result(group, name) for name in group.jobs}
        assert {name: (run.succeeded, run.result) for name, run in results.items()} == {
            "work": (True, "exit 0"),
            "expands": (True, "exit 0"),
            "fails": (False, "exited with status 3"),
            "missing": (False, "cannot run '/no/such': no such file or directory"),
            "retried": (True, "exit 0"),
        }
        run, container = results["work"], group.containers[leader]
        assert container.expect("ran")[1:] == [str(group.record().token), f"work-manual-{run.trigger}"]
        assert container.expect("expanded")[1:] == [str(run.token), os.environ["HOME"], "$(HOME)", "$(NONE)"]
        assert (survivors(container, 1), group.containers[group.other(leader)].lines) == ([], [])


def test_a_run_is_killed_at_its_timeout_and_the_next_does_not_overlap_it():
    with RunnerGroup(APP, members=1) as group:
        overlap = 'test -e pid && test -e "/proc/$(cat pid)" && echo overlap; echo $$$$ >pid;'
        group.configure(jobs=(job(overlap + HANGS, "* * * * * *", timeout="500ms"),))
        container = group.containers["member-1"]
        wait_for(lambda: len(container.said("started")) > 1, "a second run")
        assert (survivors(container, 3), container.said("overlap")) == ([], [])
        assert first_result(group).result == "timed out after 0.5s"


@pytest.mark.parametrize("end", ["resignation", "frozen agent"])
def test_a_run_is_dead_before_the_next_tenure_which_starts_it_again(end):
    with RunnerGroup(APP, lease=1.5, processes=end == "frozen agent") as group:
        leader = group.leader()
        start(group, job(HANGS, timeout="1h"))
        _, token, key = group.containers[leader].expect("started")
        if end == "resignation":
            group.http(leader, "POST", "/v1/resign/main")
        else:
            os.kill(group.pids[leader], signal.SIGSTOP)
        wait_for(lambda: group.record().token > int(token), "the next tenure", interval=0.002)
        assert survivors(group.containers[leader], 3) == []
        assert group.containers[group.other(leader)].expect("started")[2] == key


def test_a_pod_without_the_runner_in_that_container_says_so():
    with RunnerGroup(APP, members=1) as group:
        start(group, job("true", exec={"container": "other", "command": ["true"]}))
        wait_for(lambda: (found := group.checkpoint("work")) and found.triggered and found.triggered.last_result, "it")
        assert "replace it" in group.checkpoint("work").triggered.last_result
