"""Where leaders sit: a pause, a preferred node and an even spread."""

import time
from collections import Counter

import pytest

from tenure.common import names
from tests.e2e.support import handovers, recipes
from tests.e2e.support.handovers import candidates
from tests.e2e.support.kube import condition
from tests.support.waiting import wait_for

QUICK_HEALTH = {"httpGet": {"path": "/healthz", "port": 8080}, "period": "200ms", "failureThreshold": 1}
REPORT_PROMOTION = """
import os, urllib.request
urllib.request.urlopen(f"http://127.0.0.1:8081/promoted/{os.environ['TENURE_TOKEN']}")
"""
FREEZE_AGENT = """
import os, pathlib, signal
for each in pathlib.Path("/proc").glob("[0-9]*/cmdline"):
    if b"agent" in each.read_bytes().split(b"\\0"):
        os.kill(int(each.parent.name), signal.SIGSTOP)
"""


def member(world, pod):
    return next(each for each in world.status()["members"] if each["name"] == pod)


def tenures_since(world, since):
    """Every leader of `main` that status has shown from that time on, with its token."""
    shown = (m.objects["app"].get("status", {}) for m in world.groups.moments[:] if m.time >= since)
    return {(status["leader"], status["token"]) for status in (*shown, world.status()) if "leader" in status}


def restart_in_place(world, pod):
    def restarts():
        return world.pods.now[pod]["status"]["containerStatuses"][0]["restartCount"]

    before = restarts()
    world.tell(pod, "/exit")
    wait_for(lambda: restarts() > before, f"the app of {pod} to be restarted", 60)


@pytest.mark.costly
def test_a_paused_group_keeps_its_leader_through_a_restart_and_still_hands_over(world):
    leader = world.start(replicas=2)
    candidates(world, 2)
    assert world.tenure("pause", "app").stdout == "app is paused\n"
    headings, row = (line.split() for line in world.kubectl("get", "lg", "app").stdout.splitlines())
    assert row[headings.index("PAUSED")] == "true"

    since, load = time.time(), world.load()
    restart_in_place(world, leader.pod)
    load.settled(leader.pod, timeout=60)
    assert tenures_since(world, since) == {leader[:2]}

    candidates(world, 2)
    successor = handovers.transfer(world, leader)
    assert successor.pod != leader.pod
    assert handovers.delete(world, successor).pod != successor.pod
    assert world.tenure("resume", "app").stdout == "app is no longer paused\n"


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["hooks", "runOnLeader"])
def test_a_paused_group_gives_the_next_token_to_the_pod_whose_app_restarted(world, kind):
    promote = {"exec": {"command": ["python3", "-ISc", REPORT_PROMOTION]}}
    spec = {"hooks": {"promote": promote}} if kind == "hooks" else {"runOnLeader": [{"container": "app"}]}
    first = world.start(replicas=2, **spec)
    candidates(world, 2)
    world.tenure("pause", "app")
    since, load = time.time(), world.load().settled(first.pod)
    restart_in_place(world, first.pod)
    again = world.leader(after=first)
    load.settled(first.pod, timeout=60)
    assert {pod for pod, _ in tenures_since(world, since)} == {first.pod}
    if kind == "hooks":
        assert (first.pod, f"/promoted/{again.token}") in {(each["pod"], each["path"]) for each in world.served()}
    candidates(world, 2)
    assert handovers.transfer(world, again).pod != first.pod


@pytest.mark.extended
@pytest.mark.backends("Raft")
def test_paused_databases_lose_no_write_to_a_restart_and_fail_back_once_resumed(world):
    (postgres, redis), writers = recipes.deploy(world)
    try:
        first = {each: each.leader() for each in (postgres, redis)}
        for each, leader in first.items():
            world.tenure("pause", each.name)
            assert each.signal_server(leader.pod, "KILL")
        for each, leader in first.items():
            assert each.leader(after=leader, timeout=90).pod == leader.pod

        redis.healthy()
        assert f"{first[redis].pod} leads" not in world.tenure("transfer", "redis").stdout
        before = redis.healthy()

        world.kubectl("annotate", "pod", first[redis].pod, f"{names.PRIORITY_ANNOTATION}=200")
        world.kube.patch("LeadershipGroup", "redis", spec={"paused": False, "placement": {"rebalanceAfter": "1s"}})
        assert redis.leader(after=before).pod == first[redis].pod
        writers.settled()
        for each in (postgres, redis):
            assert set(each.lacking(writers).values()) == {0}
    finally:
        writers.stop()


@pytest.mark.extended
def test_a_paused_group_waits_for_a_leader_whose_agent_is_lost_until_a_transfer(world):
    # The app can then freeze the agent, which runs as the same user.
    world.group(paused=True)
    world.workload(replicas=2, shareProcessNamespace=True)
    (other,) = set(candidates(world, 2)) - {(leader := world.leader()).pod}
    world.kubectl("wait", "lg/app", '--for=jsonpath={.status.conditions[?(@.type=="Paused")].reason}=Paused')
    world.kubectl("exec", leader.pod, "-c", "app", "--", "python3", "-c", FREEZE_AGENT)
    assert leader.pod in world.condition("LeaderElected", "False", saying="the group is paused")["message"]
    assert "Paused=True" in world.tenure("status", "app", check=False).stdout
    assert f"{other} leads main" in world.tenure("transfer", "app").stdout
    assert world.leader(after=leader)[:2] == (other, leader.token + 1)
    world.kube.delete("Pod", leader.pod, grace=0)


@pytest.mark.extended
def test_the_preferred_member_leads_again_once_it_has_been_well_for_long_enough(world):
    after = 8
    first = world.start(health=QUICK_HEALTH)
    candidates(world)
    preferred, node = next((n, p["spec"]["nodeName"]) for n, p in world.members().items() if n != first.pod)
    assert [pod["spec"]["nodeName"] for pod in world.members().values()].count(node) == 1
    placement = {"preferNodes": {"kubernetes.io/hostname": node}, "rebalanceAfter": f"{after}s"}
    world.kube.patch("LeadershipGroup", "app", spec={"placement": placement})

    def becomes(able):
        line = f"tenure_agent_candidate {int(able)}.0"
        wait_for(lambda: line in (world.tell(preferred, "/metrics", names.STATUS_PORT) or ""), line, 60, 0.1)

    # It fails again and again, each time soon after it has recovered.
    since = time.time()
    while time.time() < since + 2.5 * after:
        world.tell(preferred, "/resume")
        becomes(able=True)
        world.tell(preferred, "/hang")
        becomes(able=False)
    assert member(world, preferred)["preferred"]
    assert tenures_since(world, since) == {first[:2]}

    load = world.load().settled(first.pod)
    world.tell(preferred, "/resume")
    becomes(able=True)
    well_at = time.time()
    assert world.leader(after=first)[:2] == (preferred, first.token + 1)
    took = time.time() - well_at
    print(f"it led {took:.1f} s after it had recovered")
    assert took > after - 1  # the recovery was seen a moment late
    assert load.settled(preferred).stop().failures() == []
    (event,) = wait_for(lambda: [e for e in world.kube.list("Event") if e["reason"] == "Rebalancing"], "the Event")
    assert event["message"] == f"{first.pod} hands main over to {preferred}, which is on a preferred node"


@pytest.mark.extended
def test_twelve_elections_are_spread_evenly_again_after_a_rolling_update(world):
    elections = ["main", *(f"shard-{n}" for n in range(11))]
    ports = [
        {"name": name, "port": 80, "targetPort": 8080, "gatePort": 20000 + n, "election": name}
        for n, name in enumerate(elections)
    ]
    world.group(ports=ports, elections=[{"name": name} for name in elections[1:]])
    world.workload(spec={"strategy": {"rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1}}})
    candidates(world)
    world.condition("LeaderElected", "True")
    world.kube.patch("LeadershipGroup", "app", spec={"placement": {"rebalanceAfter": "3s"}})

    def tokens():
        return {each["name"]: each.get("token") for each in world.status()["elections"]}

    def is_even():
        loads = Counter(each.get("leader") for each in world.status()["elections"])
        return loads == dict.fromkeys(world.members(), 4)

    wait_for(is_even, "four elections each", 90)
    load = world.load("app-leader", *(f"app-{name}-leader" for name in elections[1:]), rate=72).settled(timeout=60)
    since = time.time()
    handovers.restart(world, world.leader())
    rolled_at = time.time()
    wait_for(is_even, "four elections each again", 90)
    print(f"even {time.time() - rolled_at:.1f} s after the rollout")

    # At rest: twelve answers from each Service on each node take twice as long as rebalanceAfter.
    at_rest = tokens()
    load.settled(run=12, timeout=60).stop()
    assert tokens() == at_rest
    assert condition(world.groups.now["app"], "LeaderElected")["status"] == "True"
    print(f"{len(load.select(since))} connections")
    assert load.failures(since=since) == []
