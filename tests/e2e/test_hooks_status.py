"""What an operator of a replicated group sees and types, from adding hooks to accepting a loss of data."""

import time

import pytest

from tests.e2e.support.recipes import Recipe
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.extended, pytest.mark.backends("Raft")]
QUIET_SECONDS = 15


def test_hooks_are_added_to_a_running_group_and_a_person_ends_a_wait_for_data(world):
    redis = Recipe(world, "redis").apply(hooks=None, replication=None)
    world.wait_for_members(3, "redis")
    redis.leader()
    redis.apply()
    world.condition("LeaderElected", "False", "redis", saying="made without the group's hooks")
    world.kubectl("rollout", "restart", "statefulset/redis")
    first = redis.healthy()
    world.condition("Replicating", "True", "redis")
    assert world.status("redis")["promotion"]["keepers"] == ["redis-0", "redis-1", "redis-2"]

    since = len(world.groups.moments)
    time.sleep(QUIET_SECONDS)  # Redis moves its offset with every ping to a replica
    assert len(world.groups.moments) - since <= 1

    survivor, second = sorted(redis.pods.keys() - {first.pod})
    assert f"{second} leads main" in world.tenure("transfer", "redis", "--to", second).stdout
    redis.healthy()
    phases = {
        line.split()[1] for line in world.tenure("status", "redis").stdout.splitlines() if line.startswith("redis-")
    }
    assert {"Serving", "Following"} <= phases

    try:
        for pod in (first.pod, second):
            assert redis.signal_server(pod, "STOP")
        world.condition("LeaderElected", "False", "redis", saying="--accept-data-loss", timeout=90)
        shown = world.tenure("status", "redis", check=False)
        print(shown.stdout)
        assert shown.returncode == 3 and world.labelled("redis") == []
        headline = shown.stdout.splitlines()[0]
        assert first.pod in headline and second in headline
        command = headline.split("`")[1].split()
        assert f"{survivor} leads main" in world.tenure(*command[1:]).stdout
    finally:
        for pod in (first.pod, second):
            redis.signal_server(pod, "CONT")
    assert redis.healthy().pod == survivor

    world.kubectl("scale", "statefulset/redis", "--replicas=2")
    redis.healthy(2)
    wait_for(lambda: world.status("redis")["promotion"]["keepers"] == ["redis-0", "redis-1"], "redis-2 to leave", 60)
    print(
        world.tenure("status", "redis").stdout,
        world.kubectl("get", "events", "--field-selector=involvedObject.kind=LeadershipGroup").stdout,
    )
