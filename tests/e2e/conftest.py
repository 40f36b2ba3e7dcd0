"""Fixtures for tests on a real cluster with the chart installed. docs/contributing.md says how to write one."""

import os

import pytest

from tests.e2e.support.cluster import Cluster
from tests.e2e.support.world import World

BACKENDS = ("Raft", "ZooKeeper")
FAILED = pytest.StashKey[bool]()


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("backends")
        spared = metafunc.definition.get_closest_marker("costly") and not os.environ.get("FULL")
        metafunc.parametrize("backend", only.args if only else BACKENDS[:1] if spared else BACKENDS)


def pytest_collection_modifyitems(config, items):
    """The tests marked `extended` do not fit into CI's time, so they run only when FULL is set."""
    if not os.environ.get("FULL"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("extended")])
        items[:] = [item for item in items if not item.get_closest_marker("extended")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    item.stash[FAILED] = item.stash.get(FAILED, False) or report.failed
    return report


@pytest.fixture(scope="session")
def _cluster():
    return Cluster()


@pytest.fixture
def cluster(_cluster, request):
    """After a `disruptive` test, hosts and the operator are put back as they were."""
    disruptive = bool(request.node.get_closest_marker("disruptive"))
    assert not (disruptive and "PYTEST_XDIST_WORKER" in os.environ), "disruptive tests run alone: leave out -n"
    _cluster.may_disrupt = disruptive
    yield _cluster
    if disruptive:
        _cluster.restore()


@pytest.fixture
def world(cluster, backend, request):
    """A namespace of the test's own, once for each back end. P1, P2 and P4 are checked when the test ends."""
    world = World(cluster, backend, request.node.name)
    yield world
    world.close(failed=request.node.stash[FAILED])
