"""The operator's side of hooks, with a real API server and ZooKeeper. The test plays the kubelet and the agents."""

import asyncio
import json
import os
import sys

import pytest
from msgspec.structs import replace

from tenure.common import clock, names
from tenure.controller.groups import hookless
from tenure.controller.runtime import kinds
from tenure.controller.runtime.kinds import GROUPS, MEMBER_PODS, STATEFUL_SETS
from tenure.controller.runtime.reporting import condition_of
from tenure.election.promotion.records import Activity, Blocked, HookError, MemberReport, Position, PromotionState
from tenure.election.records import Holder, Record, State, Transfer, decode, encode
from tests.integration.test_group_reconciler import Group, operator
from tests.support.release import release_environment

HOOKS = {name: {"exec": {"command": [f"/{name}"]}} for name in ("position", "promote", "follow", "demote")}
POSITION = Position(0, 5)


@pytest.fixture(scope="module")
def namespace(api_server):
    with operator(api_server, namespace := api_server.new_namespace(), "new"):
        yield namespace


@pytest.fixture
async def group(api_server, namespace, request):
    """Its name is the parameter."""
    made = HookedGroup(api_server, namespace, request.param, {"hooks": HOOKS, "replication": {"copies": 2}})
    yield made
    await made.store.close()


class HookedGroup(Group):
    def add_stateful_set(self, replicas, policy="Parallel"):
        labels = {"app": self.name}
        template = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "app", "image": "app"}]}}
        spec = {"replicas": replicas, "podManagementPolicy": policy, "selector": {"matchLabels": labels}}
        made = self.create(STATEFUL_SETS, {"name": self.name}, spec=spec | {"template": template, "serviceName": "x"})
        owner = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": self.name, "uid": kinds.uid_of(made)}
        self.owners = [owner | {"controller": True}]

    async def add_members(self, *ordinals):
        for ordinal in ordinals:
            await self.add_pod(f"{self.name}-{ordinal}", ownerReferences=self.owners)

    def uid(self, name):
        return kinds.uid_of(self.pods[name])

    def status(self):
        return self.get().get("status", {})

    def condition(self, kind):
        return condition_of(self.get(), kind) or {}

    def roles(self):
        return {kinds.name_of(pod): kinds.labels(pod).get("tenure.dev/role") for pod in self.list(MEMBER_PODS)}

    def keepers(self):
        return self.status().get("promotion", {}).get("keepers")

    async def put(self, values):
        await self.store.txn({}, {key: encode(value) for key, value in values.items()}, timeout=30)

    async def read(self, key, kind):
        entry = await self.store.get(key, timeout=30)
        return entry and decode(entry.value, kind)

    async def claim(self, name, token):
        self.holder = Holder(uid=self.uid(name), name=name, nonce="n")
        record = Record(state=State.HELD, token=token, lease_ms=300_000, holder=self.holder, at_ms=clock.unix_ms())
        await self.put({self.keys.record("main"): record, self.keys.tenure("main"): record})

    async def set_state(self, **fields):
        old = await self.read(self.keys.promotion_state, PromotionState) or PromotionState(token=0)
        await self.put({self.keys.promotion_state: replace(old, **fields)})

    async def serve(self, token, **fields):
        await self.set_state(token=token, served_token=token, served_by=self.holder, blocked=None, **fields)
        await self.until(lambda: self.roles()[self.holder.name] == "leader", "the leader's label")

    async def report(self, name, activity, **fields):
        report = MemberReport(uid=self.uid(name), activity=activity, **{"position": POSITION} | fields)
        await self.put({self.keys.report(name): report})

    async def tenure(self, *arguments):
        command = [sys.executable, "-m", "tenure", *arguments]
        command += [] if "-n" in arguments else ["-n", self.namespace]
        environment = {**os.environ, "KUBECONFIG": str(self.server.kubeconfig)}
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
        process = await asyncio.create_subprocess_exec(*command, env=environment, **pipes)
        output = (await process.communicate())[0].decode()
        return process.returncode, output


@pytest.mark.parametrize("group", ["db"], indirect=True)
async def test_labels_wait_for_the_hooks_and_a_person_can_end_a_wait_for_data_once(group):
    group.add_stateful_set(3)
    await group.add_members(0, 1, 2)
    await group.claim("db-0", 1)
    await group.until(lambda: group.endpoints() == {"db-0": False}, "the holder's gate to get the connections")
    await group.until(lambda: group.condition("LeaderElected").get("reason") == "Promoting", "the reason")
    assert "leader" not in group.status() and set(group.roles().values()) == {None}

    await group.serve(1, keepers=("db-0", "db-1", "db-2"), copies=2)
    await group.report("db-1", Activity.FOLLOWING, leader="db-0", leader_token=1)
    error = HookError(hook="follow", message="exited with status 1: \x1b[31mno space")
    await group.report("db-2", Activity.JOINING, leader="db-0", leader_token=1, error=error)
    await group.until(lambda: group.roles() == {"db-0": "leader", "db-1": "follower", "db-2": None}, "one follower")
    (event,) = await group.until(lambda: group.events("HookFailed"), "the hook's failure")
    assert event == "db-2: follow: exited with status 1:  [31mno space"

    async def requested(token):
        return (await group.read(group.keys.transfer("main"), Transfer) or Transfer(token=0)).token == token

    transfer = asyncio.create_task(group.tenure("transfer", "db", "--to", "db-1"))
    await group.until(lambda: requested(1), "the transfer to reach the store")
    await group.set_state(called_off="db-1 did not catch up", called_off_count=1)
    assert await transfer == (1, "Error: the transfer was called off: db-1 did not catch up\n")

    await group.claim("db-2", 2)
    await group.set_state(token=2, blocked=Blocked(reason="db-0 has given no position", missing=("db-0",), best="db-1"))
    await group.until(lambda: group.events("WaitingForData"), "the alarm")
    assert group.roles() == {"db-0": None, "db-1": "follower", "db-2": None}
    code, shown = await group.tenure("status", "db")
    assert code == 3 and "db-0 has given no position" in shown and "no space" in shown
    assert ["db-1", "Following", "0", "5", "-"] in [line.split() for line in shown.splitlines()]

    command = shown.split("`")[1].split()
    assert command[:6] == ["tenure", "transfer", "db", "--to", "db-1", "--accept-data-loss"]
    transfer = asyncio.create_task(group.tenure(*command[1:]))
    await group.until(lambda: requested(2), "the holder to be asked to give way")
    assert (await group.read(group.keys.promotion_state, PromotionState)).accepted_loss == group.uid("db-1")
    await group.claim("db-1", 3)
    await group.serve(3, accepted_loss="", warning="writes may be missing")
    assert await transfer == (0, "db-1 leads main, with token 3\n")
    await group.until(lambda: group.events("WritesMayBeLost") and group.events("DataLossAccepted"), "the warnings")

    for count, request in enumerate([{"token": 1}, {}], start=1):  # as a tool that applies it again would
        text = json.dumps({"to": "db-2", "acceptDataLoss": True} | request)
        group.patch(GROUPS, "db", {"metadata": {"annotations": {names.TRANSFER_ANNOTATION: text}}})
        await group.until(lambda count=count: len(group.events("TransferRefused")) == count, "the refusal")
    assert not (await group.read(group.keys.promotion_state, PromotionState)).accepted_loss and await requested(2)


@pytest.mark.parametrize("group", ["set"], indirect=True)
async def test_the_keepers_outlive_the_store_and_leave_only_by_the_agents_or_a_persons_word(group):
    everybody = ["set-0", "set-1", "set-2", "set-3"]
    group.add_stateful_set(4, policy="OrderedReady")
    await group.add_members(0)
    assert group.keepers() == list((await group.roster()).hooks.keepers) == everybody
    await group.until(lambda: "above the number of members, 1" in group.condition("Synced")["message"], "both faults")
    assert "the StatefulSet set has podManagementPolicy: OrderedReady" in group.condition("Synced")["message"]
    await group.add_members(1, 2, 3)
    await group.claim("set-0", 1)
    await group.serve(1, keepers=tuple(everybody), copies=2)
    await group.report("set-1", Activity.FOLLOWING, leader="set-0", leader_token=1)
    await group.report("set-3", Activity.STOPPED)

    group.patch(STATEFUL_SETS, "set", {"spec": {"replicas": 2}})
    for name in everybody[2:]:
        group.server.request("DELETE", MEMBER_PODS.path(group.namespace, name))
    await group.roster_says("ready", **{"set-0": True, "set-1": True})
    await group.set_state(keepers=tuple(everybody[:3]))
    await group.until(lambda: group.keepers() == everybody[:3], "the member that stopped to leave")
    await group.until(lambda: "tenure.dev/forget=set-2" in group.condition("Replicating")["message"], "the advice")

    async def roster_has(**fields):
        hooks = (await group.roster()).hooks
        return hooks and all(list(getattr(hooks, field)) == value for field, value in fields.items())

    async def report_is_gone():
        return await group.read(group.keys.report("set-3"), MemberReport) is None

    await group.until(report_is_gone, "its report to be deleted")
    await group.store.txn({}, deletes=[group.keys.roster, group.keys.promotion_state], timeout=30)
    await group.until(lambda: roster_has(keepers=everybody[:3]), "the keepers to return to a store that lost them")

    for names_given, reason in (("set-1", "ForgetRefused"), (" pod/set-2, ", "Forgetting")):
        group.patch(GROUPS, "set", {"metadata": {"annotations": {"tenure.dev/forget": names_given}}})
        await group.until(lambda reason=reason: group.events(reason), f"the Event {reason}")
    await group.until(lambda: roster_has(forgotten=["set-2"]), "the word to reach the agents")
    await group.serve(1, keepers=tuple(everybody[:2]), copies=2)
    await group.until(lambda: roster_has(keepers=everybody[:2], forgotten=[]), "the forgotten member to leave")
    assert group.keepers() == everybody[:2] and "forgotten" not in group.status()["promotion"]


async def test_a_pod_without_the_hooks_cannot_lead_by_the_last_releases_roster_either(api_server):
    namespace = api_server.new_namespace()
    group = HookedGroup(api_server, namespace, "app", {"leaseDuration": "2s"})
    try:
        with operator(api_server, namespace, "old", ("-m", "tenure"), release_environment()):
            await group.add_pod("a", annotations={names.PRIORITY_ANNOTATION: "7"})
            with operator(api_server, namespace, "new"):
                group.patch(GROUPS, "app", {"spec": {"hooks": HOOKS}})
                group.body = group.get()
                await group.roster_says("lacks_hooks", a=True)
                await group.until(
                    lambda: hookless.SAVED_PRIORITY in kinds.annotations(group.get(MEMBER_PODS, "a")), "the mark"
                )
            await group.add_pod("b")  # only the old operator is left to write this roster
            await group.roster_says("priority", a=0, b=100)
            assert (await group.roster()).hooks is None
    finally:
        await group.store.close()
