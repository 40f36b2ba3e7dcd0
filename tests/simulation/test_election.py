"""The election at moments that random faults seldom meet."""

import pytest

from tenure.election.records import Record, decode
from tests.simulation.api_server import GROUP, GROUPS
from tests.simulation.members import ELECTION, KEYS
from tests.simulation.stage import routed_group


@pytest.mark.parametrize("seed", range(4))
def test_a_shorter_lease_binds_even_if_its_reply_is_lost(seed):
    with routed_group(seed, lease_ms=5000) as (world, system, *_):
        leader, (node,) = system.referee.leader(), system.ensemble.nodes

        def stored_lease_ms():
            return decode(node.node.machine.get(KEYS.record(ELECTION))[0], Record).lease_ms

        system.api.edit(GROUPS, GROUP, lease_ms=1000)
        world.expect("the shorter lease to commit", lambda: stored_lease_ms() == 1000, within=8)
        world.network.cut([node], [leader])
        world.expect("a successor", lambda: any(m.token() for m in system.members if m is not leader), within=3)
