"""Two minutes of `make chaos`, and proof that its checker can fail."""

import random
import threading

import pytest

from tests.chaos.checker import check
from tests.chaos.faults import Blow, deal
from tests.chaos.profiles import LEASE, PROFILES
from tests.chaos.run import run
from tests.chaos.stage import Stage
from tests.e2e.support.cluster import ROOT

pytestmark = pytest.mark.disruptive


@pytest.mark.timeout(720)  # the set-up, and two rounds that may each take their limit to heal
def test_the_promises_hold_through_two_minutes_of_random_faults(cluster):
    # That many take two rounds, and so every kind of fault is dealt however slow the machine is.
    # This seed rolls the Raft ensemble. Rolling ZooKeeper would add minutes of waiting.
    report = run(cluster, ROOT / "out/e2e/chaos", seed=4, faults=50)
    print(report)
    assert report.passed


@pytest.mark.extended
@pytest.mark.timeout(900)
def test_postgresql_and_redis_lose_no_write_in_two_rounds_of_random_faults(cluster):
    report = run(cluster, ROOT / "out/e2e/chaos-with-databases", seed=4, faults=65, databases=True)
    print(report)
    assert report.passed
    assert {group for check, group in report.looked_at if check == "P7"} == {"postgres", "redis"}


def test_the_checker_flags_a_leader_with_no_gate_that_is_cut_off_with_a_client(cluster):
    folder = ROOT / "out/e2e/chaos-with-no-gate"
    with Stage(cluster, folder, 120, PROFILES["faults"], backends=["Raft"], gate="None") as stage:
        token, _ = stage.leader("raft")
        healed = threading.Event()
        blow = Blow(stage, "raft", random.Random(0), 60, healed, aim=1)
        cut = threading.Thread(target=deal, args=("cut node", blow))
        cut.start()
        try:
            assert blow.until(lambda: stage.leader("raft")[0] > token, 30), "nobody took over"
            healed.wait(LEASE)
        finally:
            healed.set()
            cut.join()
    report = check(folder)
    print(report)
    assert report.broken == {"P3", "stale answers"}
