"""The slices leave a leader that is silent, and come back if it was only slow."""

import time

import pytest

from tenure.common import names
from tests.e2e.support import handovers
from tests.e2e.support.promises import is_detour
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.extended, pytest.mark.disruptive, pytest.mark.backends("Raft")]
# A lease this long leaves seconds between a suspicion and the end of the tenure, however busy the machine is.
LEASE = 12


def standbys(world):
    """The pod that each slice with a detour leads to."""
    return [body["endpoints"][0]["targetRef"]["name"] for body in world.slices.now.values() if is_detour(body)]


def test_a_wrong_suspicion_fails_no_connection_and_a_right_one_has_them_wait_for_the_successor(world, cluster):
    leader = world.start(leaseDuration=f"{LEASE}s")
    world.service("mine")
    handovers.candidates(world)
    elsewhere = [node for node in cluster.nodes if node != leader.node]
    world.load(*handovers.SERVICES).settled(leader.pod).stop()
    load = world.load(*handovers.SERVICES, nodes=elsewhere, timeout=2 * LEASE).settled(leader.pod)

    # The leader cannot renew or be asked, and still takes connections.
    hidden = (
        f"ip saddr {leader.address} tcp dport {names.RAFT_PORT}",
        f"ip daddr {leader.address} tcp dport {names.STATUS_PORT}",
    )
    cluster.drop(leader.node, "hidden", *hidden)
    wait_for(lambda: len(standbys(world)) == 2, "both Services to have a detour", LEASE)
    cluster.undrop(leader.node, "hidden")
    assert world.labelled() == [leader.pod]
    wait_for(lambda: not standbys(world), "the routes to come back", LEASE)
    assert world.leader() == leader and load.settled(leader.pod, run=10).failures() == []

    cluster.drop(leader.node, "dead", f"ip saddr {leader.address}", f"ip daddr {leader.address}")
    wait_for(lambda: len(standbys(world)) == 2, "both Services to have a detour", LEASE)
    routed = time.time()
    successor = world.leader(after=leader)
    load.settled(successor.pod)
    # kube-proxy may take a second over a change.
    waited = load.select(since=routed + 2, target="app-leader")
    assert {result.pod for result in waited} == {successor.pod}
    assert max(result.time - result.sent for result in waited) > 1, "no connection waited for the successor"
