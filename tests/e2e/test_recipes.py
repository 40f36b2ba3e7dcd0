"""PostgreSQL and Redis lose no acknowledged write (P7). The events follow one another on one deployment of each."""

import pytest

from tests.e2e.support.recipe_events import EVENTS, Deployed

pytestmark = pytest.mark.disruptive
SHORT = 3


def come_through(world, events):
    deployed = Deployed(world)
    try:
        for event in events:
            outcome = deployed.undergo(event)
            print(event.__name__, {name: f"{seconds:.2f} s" for name, (seconds, _) in outcome.items()}, flush=True)
            assert {name: lost for name, (_, lost) in outcome.items()} == {"postgres": 0, "redis": 0}, event.__name__
    finally:
        deployed.writers.stop()


@pytest.mark.costly
def test_no_write_is_lost_to_a_transfer_a_dead_node_or_a_wiped_leader(world):
    come_through(world, EVENTS[:SHORT])


@pytest.mark.extended
@pytest.mark.timeout(1200)
def test_no_write_is_lost_to_partitions_rollouts_restarts_or_scaling(world):
    come_through(world, EVENTS[SHORT:])
