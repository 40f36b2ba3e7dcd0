"""Groups that fill their ensemble, through their agents."""

import itertools

import pytest

from tests.e2e.support.ensembles import ask_agent
from tests.support.waiting import wait_for

# Prints the first refusal, if there is one.
WRITE_VALUES = """
import http.client, sys
agent = http.client.HTTPConnection("127.0.0.1", 4040)
for number in range(int(sys.argv[1]), int(sys.argv[2])):
    agent.request("PUT", f"/v1/data/{number}", bytes(65536))
    answer = agent.getresponse()
    if text := answer.read().decode():
        print(answer.status, text)
        break
"""


@pytest.mark.extended
def test_groups_that_fill_an_ensemble_are_told_so_and_a_new_group_still_elects_and_writes(world):
    def write(leader, first, end):
        command = "python3", "-c", WRITE_VALUES, str(first), str(end)
        return world.kubectl("exec", leader.pod, "-c", "app", "--", *command).stdout

    world.kube.create("Ensemble", "common", spec={"backend": world.backend, "replicas": 1})
    spec = {"replicas": 1, "leaseDuration": "6s", "ensembleRef": {"name": "common"}}
    first, second = world.start("first", **spec), world.start("second", **spec)
    assert write(first, 0, 256) == write(second, 0, 120) == ""
    ends = itertools.count(130)  # on ZooKeeper, the total reaches the agents only after some seconds
    refusal = wait_for(lambda: write(second, (end := next(ends)) - 10, end), "a refusal", 60, 0.5)
    assert refusal.startswith("429") and "limit of 24 MiB for application data" in refusal

    assert write(world.start("new", **spec), 0, 1) == ""
    ask_agent(world, second.pod, "DELETE", "/v1/data/0")
    assert (world.leader("first"), world.leader("second")) == (first, second)
