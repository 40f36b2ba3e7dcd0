"""Fixtures that several suites share."""

import functools
import gc

import pytest

from tests.support.api_server import ApiServer
from tests.support.sharing import once_per_run, until_exit
from tests.support.versions import KUBERNETES_VERSIONS, ROOT

# The files that take longest, longest first. Started late, one of them would run on alone at the end.
SLOW_FILES = [
    "integration/test_zookeeper_faults.py",
    "integration/test_curator.py",
    "integration/test_postgresql_recipe.py",
    "integration/test_operator_hooks.py",
    "integration/test_shared_ensemble.py",
    "integration/test_placement.py",
    "integration/test_tenants.py",
    "integration/test_run_on_leader.py",
    "integration/test_hooks.py",
    "integration/test_dev_hooks.py",
    "integration/test_raft_processes.py",
    "integration/test_library.py",
    "integration/test_zookeeper_limits.py",
    "integration/test_group_reconciler.py",
    "integration/test_jobs.py",
    "integration/test_run.py",
    "integration/test_store_contract.py",
    "integration/test_gate.py",
    "integration/test_health.py",
    "integration/test_agent_api.py",
    "integration/test_operator_process.py",
    "integration/test_app_examples.py",
    "integration/test_shared_data.py",
    "integration/test_raft_server.py",
    "integration/test_zookeeper_outages.py",
    "simulation/test_seeds.py",
    "simulation/test_guards.py",
]

_servers = {}  # by Kubernetes version


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Groups tests for `--dist loadgroup`, which sends each group to one worker, so that set-up is not repeated.

    The tests of one API server version are a group, and so is the rest of each file. A slow file can split itself
    with `xdist_group` marks of its own. The slow files come first, an order that `--no-loadscope-reorder` keeps.
    """
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            version = _version_of(item)
            item.add_marker(pytest.mark.xdist_group(f"kubernetes-{version}" if version else item.path.stem))
    ranks = {ROOT / "tests" / name: rank for rank, name in enumerate(SLOW_FILES)}
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))


def pytest_collection_finish():
    """Spares the garbage collector the imported modules, which it would otherwise scan again and again."""
    gc.freeze()


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """Stops the API server of a version after its last test, since even an idle one takes CPU time."""
    if (version := _version_of(item)) != _version_of(nextitem) and version in _servers:
        _servers.pop(version).__exit__()


def _version_of(item):
    return item.callspec.params.get("kubernetes_version") if hasattr(item, "callspec") else None


@pytest.fixture(scope="session")
def api_server():
    """An API server of the newest supported version, with Tenure's CRDs.

    Other workers' tests use it at the same time, so work in a `new_namespace()`. A test that changes anything
    cluster-wide takes `each_api_server`, or starts an `ApiServer` of its own.
    """

    def start():
        (server := until_exit(ApiServer)).apply_crds()
        return server

    return once_per_run("api-server", start)


@pytest.fixture(scope="session", params=KUBERNETES_VERSIONS)
def kubernetes_version(request):
    """Each supported version in turn. The session scope makes pytest run the tests of one version together."""
    return request.param


@pytest.fixture
def each_api_server(kubernetes_version):
    """An API server of each supported version, with Tenure's CRDs. The tests of that version use it one by one."""
    if kubernetes_version not in _servers:
        server = until_exit(functools.partial(ApiServer, version=kubernetes_version))
        server.apply_crds()
        _servers[kubernetes_version] = server
    return _servers[kubernetes_version]
