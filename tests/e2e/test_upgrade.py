"""Upgrading from the last release, and renewing certificates, while groups on both back ends serve."""

import json
import time
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509

from tenure.common import names, tls
from tenure.controller.certificates import secret_files
from tenure.resources.ports import PortSpec
from tenure.version import VERSION
from tests.e2e.support.cluster import OPERATOR_NAMESPACE
from tests.e2e.support.ensembles import settled, uids
from tests.e2e.support.release import reinstalling
from tests.e2e.support.world import HTTP
from tests.support.release import release_source
from tests.support.versions import RELEASE_VERSION
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.disruptive, pytest.mark.backends("Raft")]  # it makes a group on ZooKeeper by itself

# ZooKeeper's group has the lease that the release's manual asks for. The other names no ensemble.
GROUPS = {"raft": {"ensemble": None}, "zookeeper": {"ensemble": {"backend": "ZooKeeper"}, "leaseDuration": "4s"}}
JOB_PERIOD = 2
JOB = {"name": "tick", "schedule": f"*/{JOB_PERIOD} * * * * *", "httpPost": {"path": "/tick", "port": 8080}}
VALUES = {"cursor": "41", "reports/last": "caf\u00e9", "large": "x" * 60_000}
GATE = PortSpec(**HTTP).gate_number
PUT_VALUES = """
import json, sys, urllib.request as r
for name, value in json.load(sys.stdin).items():
    r.urlopen(r.Request(f"http://127.0.0.1:4040/v1/data/{name}?token={sys.argv[1]}", value.encode(), method="PUT"))
"""


@pytest.fixture
def install(cluster, tmp_path):
    """Begins with the last release installed.

    Ask for it before `world`, so that the ensembles are gone and need not roll again when the values come back.
    """
    # The release's CRDs are too costly for API servers before 1.34, so there it runs on today's.
    takes_old_crds = int(cluster.kube.open("GET", "/version").json()["minor"].rstrip("+")) >= 34
    with reinstalling(cluster, tmp_path) as install:
        wait_for(
            lambda: not cluster.system.get("Ensemble", "shared")["metadata"].get("finalizers"), "no group", 90, 0.2
        )
        crds = f"crds.install={str(takes_old_crds).lower()}"
        install(crds, chart=release_source() / "charts/tenure", without=["sharedEnsemble"])
        cluster.kubectl("delete", "ensemble/shared", "--namespace", OPERATOR_NAMESPACE, "--cascade=foreground")
        yield install


def certificate(world):
    secret = world.kube.get("Secret", names.group_secret("raft"))
    return x509.load_pem_x509_certificate(secret_files(secret)[tls.CERT_FILE])


def short_certificate(world):
    """In a slow rollout, the last release's operator may be the last to issue one, and that lasts a year."""
    found = certificate(world)
    return found.not_valid_after_utc < datetime.now(UTC) + timedelta(minutes=1) and found


def leaders(world):
    return {group: world.leader(group) for group in GROUPS}


def agent_versions(world, group):
    return {member["name"]: member.get("agentVersion") for member in world.status(group)["members"]}


def wait_for_agents(world, group, *versions):
    """Until the group has just these agents, all able to lead. Returns the pod of the last."""

    def joined():
        eligible = all(member["eligible"] for member in world.status(group)["members"])
        return eligible and sorted(map(str, agent_versions(world, group).values())) == sorted(versions)

    world.wait_for_members(len(versions), group)
    wait_for(joined, f"the agents {versions} in {group}", 60)
    return next(pod for pod, version in agent_versions(world, group).items() if version == versions[-1])


def assert_values_read_back(world, pod):
    assert {name: world.tell(pod, f"/local/4040/v1/data/{name}") for name in VALUES} == VALUES


def fired_times(world, group):
    runs = (entry for entry in world.served() if (entry["group"], entry["path"]) == (group, "/tick"))
    keys = {run["headers"]["Idempotency-Key"].removeprefix("tick-") for run in runs}
    return sorted(int(datetime.fromisoformat(key).timestamp()) for key in keys)


@pytest.mark.timeout(600)  # ZooKeeper's servers restart one by one
def test_an_upgrade_from_the_last_release_fails_no_request_and_loses_no_data_job_or_tenure(install, world, cluster):
    for group, spec in GROUPS.items():
        world.group(group, jobs=[JOB], **spec)
        world.workload(group, replicas=2)
    for group in GROUPS:
        wait_for_agents(world, group, RELEASE_VERSION, RELEASE_VERSION)
        settled(world, 3, group)
    first, original = leaders(world), certificate(world)
    nodes = {group: uids(world.ensemble_pods(group).values()) for group in GROUPS}
    for leader in first.values():
        command = "python3", "-c", PUT_VALUES, str(leader.token)
        world.kubectl("exec", "-i", leader.pod, "-c", "app", "--", *command, stdin=json.dumps(VALUES))
    load = world.load(*(f"{group}-leader" for group in GROUPS), seconds=600).settled()
    start = time.time()

    install("certificateLifetime=30s", "log.format=json", "sharedEnsemble.enabled=true")
    short = wait_for(lambda: short_certificate(world), "a short certificate", 30, 0.5)
    for group in GROUPS:
        settled(world, 3, group, replacing=nodes[group], timeout=300)
        outdated = world.condition("PodsCurrent", "False", group, saying="old")["message"]
        assert all(name in outdated for name in world.members(group))
    wait_for(lambda: certificate(world).issuer != original.issuer, "a new CA to sign", 90, 0.5)
    wait_for(lambda: datetime.now(UTC) > short.not_valid_after_utc, "the first short certificate to expire", 40, 0.5)

    # A new pod passes the webhook and joins under the new CA. It and the old ones forward to each other.
    for group in GROUPS:
        world.kube.patch("Deployment", group, spec={"replicas": 3})
    newcomers = {group: wait_for_agents(world, group, RELEASE_VERSION, RELEASE_VERSION, VERSION) for group in GROUPS}
    assert leaders(world) == first
    # The last release removes this record, and it is written again a minute later at most.
    wait_for(lambda: all(world.status(group).get("ensemble", {}).get("own") for group in GROUPS), "the records", 70)
    assert "groups" not in cluster.system.get("Ensemble", "shared")["status"]
    for group, newcomer in newcomers.items():
        old = first[group]
        assert_values_read_back(world, old.pod)
        assert world.tell(newcomer, "/", GATE) == old.pod
        world.tenure("transfer", group, "--to", newcomer)
        assert world.leader(group, after=old).pod == newcomer
        assert world.tell(old.pod, "/", GATE) == newcomer

    statuses = [pod["status"] for pod in world.pods.now.values()]
    assert not any(
        c["restartCount"] for s in statuses for c in s["containerStatuses"] + s.get("initContainerStatuses", [])
    )
    logs = [*cluster.operator_logs().values(), *map(world.kube.logs, world.ensemble_pods("raft"))]
    for log in [*logs, *(world.kube.logs(pod, names.AGENT_CONTAINER) for pod in newcomers.values())]:
        assert log and all(json.loads(line)["level"] for line in log.splitlines())

    world.kubectl("rollout", "restart", "deployment")
    for group in GROUPS:
        world.wait_for_rollout(group)
        assert_values_read_back(world, wait_for_agents(world, group, VERSION, VERSION, VERSION))
    rolled = time.time()
    for group in GROUPS:
        wait_for(lambda group=group: fired_times(world, group)[-1] > rolled, f"the job to go on in {group}", 30)
        times = fired_times(world, group)
        assert times == list(range(times[0], times[-1] + 1, JOB_PERIOD)) and times[0] < start + JOB_PERIOD
    assert load.settled().stop().failures(since=start) == []
