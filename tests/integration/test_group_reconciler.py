"""`tenure operator` with a real API server and ZooKeeper. The test plays the kubelet and the agents."""

import asyncio
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tenure.common import clock, names
from tenure.controller.admission import injection
from tenure.controller.groups import objects
from tenure.controller.runtime import kinds
from tenure.controller.runtime.kinds import ENDPOINTS, EVENTS, GROUPS, MEMBER_PODS, REPLICA_SETS, SERVICES, SLICES
from tenure.controller.runtime.reporting import condition_of
from tenure.election.records import CHECKS_LONGER_LEASES, Holder, Presence, Record, Roster, State, decode, encode
from tenure.store.connect import connect
from tests.support import zookeeper
from tests.support.raft import free_port
from tests.support.release import release_environment
from tests.support.waiting import eventually

HTTP = {"name": "http", "port": 80, "targetPort": 8080}
# The operator, with its waits for pods to start and for connections to drain cut short.
HASTY_OPERATOR = """
import runpy
from tenure.controller.groups.routing import router
from tenure.controller.groups.status import vacancy
router.DRAIN_LINGER, vacancy.ELECTION_MARGIN = 2.0, 0.5
runpy.run_module("tenure", run_name="__main__")
"""


@contextmanager
def operator(server, namespace, image, program=("-c", HASTY_OPERATOR), environment=os.environ):
    flags = f"--watch-namespaces={namespace}", f"--image={image}", f"--status-port={free_port('127.0.0.1')}"
    command = [sys.executable, *program, "operator", *flags]
    with subprocess.Popen(command, env={**environment, "KUBECONFIG": str(server.kubeconfig)}) as process:
        try:
            yield
        finally:
            process.kill()


@pytest.fixture(scope="module")
def namespace(api_server):
    with operator(api_server, namespace := api_server.new_namespace(), "new"):
        yield namespace


@pytest.fixture
async def make_group(api_server, namespace):
    made = []

    def make(name, namespace=namespace, **spec):
        made.append(Group(api_server, namespace, name, spec))
        return made[-1]

    yield make
    for group in made:
        await group.store.close()


class Group:
    """One LeadershipGroup, with the objects and keys around it."""

    def __init__(self, server, namespace, name, spec):
        self.server, self.namespace, self.name, self.pods = server, namespace, name, {}
        address = zookeeper.shared_managed().address(zookeeper.new_chroot())
        ensemble = {"backend": "ZooKeeper", "external": {"connect": address.removeprefix("zk://")}}
        self.body = self.create(GROUPS, {"name": name}, spec={"ports": [HTTP], "ensemble": ensemble} | spec)
        self.store, self.keys = connect(address), objects.keys_of(self.body)

    def create(self, kind, metadata, **fields):
        body = {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": metadata} | fields
        status, created = self.server.request("POST", kind.path(self.namespace), body)
        assert status == 201, created
        return created

    def patch(self, kind, name, changes, subresource=""):
        path = kind.path(self.namespace, name, subresource)
        status, answer = self.server.request("PATCH", path, changes, content_type="application/merge-patch+json")
        assert status == 200, answer

    def get(self, kind=GROUPS, name=None):
        status, body = self.server.request("GET", kind.path(self.namespace, name or self.name))
        return body if status == 200 else None

    def list(self, kind):
        selector = f"?labelSelector={names.GROUP_LABEL}%3D{self.name}"
        return self.server.request("GET", kind.path(self.namespace) + selector)[1]["items"]

    def events(self, reason):
        found = self.server.request("GET", f"{EVENTS.path(self.namespace)}?fieldSelector=reason%3D{reason}")[1]
        return [each["message"] for each in found["items"] if each["involvedObject"]["name"] == self.name]

    def endpoints(self):
        """Whether each pod in the group's slices is terminating, by the pod's name."""
        listed = (endpoint for each in self.list(SLICES) for endpoint in each["endpoints"] or ())
        return {each["targetRef"]["name"]: each["conditions"]["terminating"] for each in listed}

    def ready(self):
        return (condition_of(self.get(), "Ready") or {}).get("reason")

    async def until(self, condition, what):
        return await eventually(condition, what, timeout=60, interval=0.05)

    async def roster(self):
        entry = await self.store.get(self.keys.roster, timeout=30)
        return decode(entry.value, Roster) if entry else Roster()

    async def roster_says(self, field, **values):
        async def says():
            return {member.name: getattr(member, field) for member in (await self.roster()).members} == values

        await self.until(says, f"the roster to have {field} {values}")

    async def add_pod(self, name, image="new", **metadata):
        spec, uid = objects.spec_of(self.body), kinds.uid_of(self.body)
        metadata |= {"name": name, "labels": {names.GROUP_LABEL: self.name}}
        pod = {"metadata": metadata, "spec": {"containers": [{"name": "app", "image": "app", "command": ["app"]}]}}
        pod = injection.inject(
            pod, injection.Injection(group=self.name, group_uid=uid, spec=spec, image=image, store="")
        )
        self.pods[name] = self.create(MEMBER_PODS, pod["metadata"], spec=pod["spec"])
        address = f"10.0.0.{len(self.pods)}"
        self.patch(MEMBER_PODS, name, {"status": {"podIP": address, "podIPs": [{"ip": address}]}}, "status")
        self.set_ready(name, True)

        async def registered():
            return (await self.roster()).member(kinds.uid_of(self.pods[name]))

        await self.until(registered, f"{name} to be on the roster")
        presence = Presence(uid=kinds.uid_of(self.pods[name]), version="1", protocol=CHECKS_LONGER_LEASES)
        await self.store.txn({}, {self.keys.member(name): encode(presence)}, timeout=30)

    def set_ready(self, name, ready):
        state = {"ready": ready, "state": {"running": {}}, "image": "", "imageID": "", "restartCount": 0}
        app, agent = (state | {"name": container} for container in ("app", names.AGENT_CONTAINER))
        self.patch(
            MEMBER_PODS, name, {"status": {"containerStatuses": [app], "initContainerStatuses": [agent]}}, "status"
        )

    async def lead(self, name, token, cause=""):
        holder = Holder(uid=kinds.uid_of(self.pods[name]), name=name, nonce="n")
        record = Record(
            state=State.HELD, token=token, lease_ms=300_000, holder=holder, cause=cause, at_ms=clock.unix_ms()
        )
        await self.store.txn({}, {self.keys.record("main"): encode(record)}, timeout=30)
        await self.until(lambda: self.get().get("status", {}).get("token") == token, f"token {token} in status")


async def test_a_handover_moves_the_slice_in_one_write_and_the_old_leader_drains_as_terminating(make_group):
    ports = [HTTP | {"nodePort": 30080}, {"name": "http-metrics", "port": 9090}]
    service = {"type": "LoadBalancer", "externalTrafficPolicy": "Local", "loadBalancerSourceRanges": ["10.0.0.0/8"]}
    group = make_group("handover", ports=ports, service=service, drainTimeout="0s")
    for name in "ab":
        await group.add_pod(name)
    await group.lead("a", 1)
    await group.until(lambda: group.endpoints() == {"a": False}, "the first route")
    made = group.get(SERVICES, "handover-leader")["spec"]
    assert (service.items() <= made.items(), made["ports"][0]["nodePort"]) == (True, 30080)
    (before,) = group.list(SLICES)
    assert [port["name"] for port in before["ports"]] == ["http", "http-metrics"]

    await group.lead("b", 2, "a transfer was asked for")
    (after,) = group.list(SLICES)
    assert after["metadata"]["generation"] == before["metadata"]["generation"] + 1
    assert [each["conditions"]["terminating"] for each in after["endpoints"]] == [False, True]
    (subset,) = await group.until(lambda: group.get(ENDPOINTS, "handover-leader").get("subsets"), "the Endpoints")
    assert ([each["targetRef"]["name"] for each in subset["addresses"]], subset["ports"]) == (["b"], after["ports"])
    await group.until(lambda: group.endpoints() == {"b": False}, "the end of the drain")

    await group.lead("a", 3, "the lease ran out")
    assert group.endpoints() == {"a": False}, "connections to a leader that failed should be reset"

    # A pod with no grace period vanishes before its successor has won. The slice must not be emptied in between.
    (before,) = group.list(SLICES)
    group.server.request("DELETE", MEMBER_PODS.path(group.namespace, "a"))
    await group.roster_says("ready", b=True)
    await group.lead("b", 4, "the pod is terminating")
    assert group.list(SLICES)[0]["metadata"]["generation"] == before["metadata"]["generation"] + 1
    group.server.request("DELETE", MEMBER_PODS.path(group.namespace, "b"))
    await group.until(lambda: group.endpoints() == {}, "a route with no successor to end")


async def test_a_group_with_pods_and_no_leader_shows_everywhere_and_its_deletion_warns(make_group):
    group = make_group("vacant", leaseDuration="1s", ports=[{"port": 80}])
    await group.until(lambda: group.ready() == "EnsembleServes", "a group with no pods to be ready")
    await group.add_pod("v")
    await group.until(lambda: group.ready() == "NoLeader" and group.events("NoLeader"), "the alarm")
    assert "False" in group.server.kubectl("get", "lg", "vacant", "-n", group.namespace).stdout.split()
    command = [sys.executable, "-X", "importtime", "-m", "tenure", "status", "vacant", "-n", group.namespace]
    environment = {**os.environ, "KUBECONFIG": str(group.server.kubeconfig)}
    shown = await asyncio.to_thread(subprocess.run, command, env=environment, capture_output=True, text=True)
    assert (shown.returncode, "No pod leads main" in shown.stdout) == (3, True), shown.stderr[-2000:]
    assert not {"kopf", "uvloop"} & {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}

    await group.lead("v", 1)
    await group.until(lambda: group.ready() == "EnsembleServes", "the alarm to end")
    await group.until(
        lambda: [port["name"] for port in group.list(SLICES)[0]["ports"] or ()] == [""], "the unnamed port"
    )
    group.server.request("DELETE", GROUPS.path(group.namespace, "vacant"))
    (warning,) = await group.until(lambda: group.events("PodsLeftRunning"), "the warning")
    assert "none will lead" in warning


async def test_the_roster_follows_a_rollback_and_forgets_a_longer_lease(make_group):
    group = make_group("rolling", leaseDuration="1500ms")
    for number, name in enumerate(("v1", "v2"), start=1):
        owner = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web", "uid": "web", "controller": True}
        labels, revision = {names.GROUP_LABEL: "rolling"}, {"deployment.kubernetes.io/revision": str(number)}
        template = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "app", "image": "app"}]}}
        metadata = {"name": name, "labels": labels, "annotations": revision, "ownerReferences": [owner]}
        made = group.create(REPLICA_SETS, metadata, spec={"selector": {"matchLabels": labels}, "template": template})
        await group.add_pod(name, ownerReferences=[owner | {"kind": "ReplicaSet", "uid": kinds.uid_of(made)}])
    await group.roster_says("outdated", v1=True, v2=False)
    group.patch(REPLICA_SETS, "v1", {"metadata": {"annotations": {"deployment.kubernetes.io/revision": "3"}}})
    await group.roster_says("outdated", v1=False, v2=True)

    async def lowered():
        return (await group.roster()).largest_lease_ms == group.get()["status"]["largestLeaseMs"] == 1000

    group.patch(GROUPS, "rolling", {"spec": {"leaseDuration": "1s"}})
    await group.until(lowered, "the largest lease to fall")


async def test_slices_and_endpoints_from_a_backup_are_replaced_by_the_groups_own(make_group):
    group = make_group("restored")
    labels = {kinds.MANAGED_BY: kinds.MANAGER, names.GROUP_LABEL: "restored"}
    await group.until(lambda: group.list(SLICES) and group.list(ENDPOINTS), "the group's own objects")
    assert (await group.until(lambda: group.get().get("status", {}).get("largestLeaseMs"), "a lease")) == 4000
    (own,) = group.list(SLICES)
    stale = {"name": "restored-leader-old", "labels": labels | {"kubernetes.io/service-name": "restored-leader"}}
    group.create(SLICES, stale, addressType="IPv4", endpoints=[{"addresses": ["10.9.9.9"]}])
    orphaned = {"ownerReferences": None, "annotations": {"mark.tenure.dev/main": "99:leading"}}
    subsets = [{"addresses": [{"ip": "10.9.9.9"}], "ports": [{"port": 80}]}]
    group.patch(ENDPOINTS, "restored-leader", {"metadata": orphaned, "subsets": subsets})

    def replaced():
        endpoints = group.get(ENDPOINTS, "restored-leader")
        return group.list(SLICES) == [own] and endpoints and "subsets" not in endpoints

    await group.until(replaced, "only the group's own objects")


async def test_beside_the_last_release_the_roster_status_and_slices_settle(api_server, make_group):
    namespace = api_server.new_namespace()
    with operator(api_server, namespace, "old", ("-m", "tenure"), release_environment()):
        group = make_group("app", namespace, leaseDuration="2s", networkPolicy=True)
        await group.add_pod("a", image="old")
        await group.add_pod("b", image="new")
        await group.lead("a", 1)
        with operator(api_server, namespace, "new"):
            # Only the new operator knows of readiness, so the roster shows when it has had its say.
            group.set_ready("b", False)
            await group.roster_says("ready", a=True, b=False)
            await group.lead("b", 2, "a transfer was asked for")

            async def versions():
                held = [group.get(), *(each for kind in (SLICES, SERVICES) for each in group.list(kind))]
                policy = group.get(kinds.NETWORK_POLICIES, "app-gate")
                roster = await group.store.get(group.keys.roster, timeout=30)
                return [roster.version, *map(kinds.version_of, [*held, policy])]

            async def settled():
                before = await versions()
                await asyncio.sleep(2.5)  # longer than either operator's poll of the store
                return before == await versions()

            await eventually(settled, "the operators to stop writing", timeout=30)
            assert [member.ready for member in (await group.roster()).members] == [True, False]
            assert group.endpoints() == {"b": False}
