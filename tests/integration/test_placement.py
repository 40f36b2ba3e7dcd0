"""Pause and rebalancing by two `tenure operator` replicas, with a real API server, ZooKeeper and members.

The test plays the kubelet.
"""

import asyncio
import logging
import os
import subprocess
import sys
import urllib.request
from collections import Counter
from contextlib import ExitStack
from functools import partial

import pytest
from click.testing import CliRunner

from tenure.cli import main
from tenure.common import clock, names
from tenure.controller.admission import injection
from tenure.controller.groups import objects
from tenure.controller.groups.store_watcher import POLL_PERIOD
from tenure.controller.runtime import kinds
from tenure.controller.runtime.kinds import GROUPS, MEMBER_PODS, NODES
from tenure.controller.runtime.reporting import condition_of
from tenure.election.core import TRANSFERRED
from tenure.election.membership import HEALTH, Membership
from tenure.election.records import Holder, Presence, encode
from tenure.election.roll_call import SILENT
from tests.integration.test_group_reconciler import Group
from tests.support.raft import free_port

# The operator, with its polls and its wait for a silent agent cut short.
HASTY_OPERATOR = """
import runpy
from tenure.controller.groups import store_watcher
from tenure.election import roll_call
store_watcher.POLL_PERIOD, roll_call.ANSWER_TIMEOUT = 0.5, 1.5
runpy.run_module("tenure", run_name="__main__")
"""


class Operators:
    def __init__(self, server):
        self.server, self.namespace = server, server.new_namespace()
        self.environment = {**os.environ, "KUBECONFIG": str(server.kubeconfig)}
        self.ports = [free_port("127.0.0.1") for _ in range(2)]

    def start(self, port):
        flags = f"--watch-namespaces={self.namespace}", "--image=new", f"--status-port={port}"
        return subprocess.Popen([sys.executable, "-c", HASTY_OPERATOR, "operator", *flags], env=self.environment)

    def api_requests(self):
        pages = [urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode() for port in self.ports]
        counts = [line for page in pages for line in page.splitlines() if line.startswith("tenure_operator_api_req")]
        assert counts
        return counts

    async def tenure(self, *arguments):
        invoke = partial(CliRunner().invoke, main, env=self.environment, catch_exceptions=False)
        try:
            return await asyncio.to_thread(invoke, [*arguments, "-n", self.namespace])
        finally:
            logging.disable(logging.NOTSET)  # a command silences its whole process


class PlacedGroup(Group):
    """Each of its pods has a member that elects in this process."""

    def __init__(self, operators, name, **spec):
        super().__init__(operators.server, operators.namespace, name, {"ports": [], "leaseDuration": "3s"} | spec)
        self.members, self.tasks = {}, {}

    async def start(self, name, node="elsewhere", joins=()):
        spec, uid = objects.spec_of(self.body), kinds.uid_of(self.body)
        pod = {
            "metadata": {"name": name, "labels": {names.GROUP_LABEL: self.name}},
            "spec": {"containers": [{"name": "app", "image": "app"}], "nodeName": node},
        }
        pod = injection.inject(
            pod, injection.Injection(group=self.name, group_uid=uid, spec=spec, image="new", store="")
        )
        self.pods[name] = self.create(MEMBER_PODS, pod["metadata"], spec=pod["spec"])
        address = f"127.77.0.{len(self.pods)}"
        self.patch(MEMBER_PODS, name, {"status": {"podIP": address, "podIPs": [{"ip": address}]}}, "status")
        self.set_ready(name, True)
        me = Holder(uid=kinds.uid_of(self.pods[name]), name=name, nonce="1")
        member = self.members[name] = Membership(self.store, self.keys, me)
        for election in joins:
            member.join(election)
        self.tasks[name] = asyncio.create_task(member.run())
        await self.until(lambda: self.listed(name).get("eligible"), f"{name} to be able to lead")

    def listed(self, name):
        return next((each for each in self.get().get("status", {}).get("members", ()) if each["name"] == name), {})

    def tenures(self):
        """The leader and the token of each election that has them."""
        return {
            election: (name, token)
            for name, member in self.members.items()
            for election, each in member.elections.items()
            if (token := each.serving_token())
        }

    def loads(self):
        return Counter(name for name, _ in self.tenures().values())


@pytest.fixture(scope="module")
def operators(api_server):
    with ExitStack() as stack:
        operators = Operators(api_server)
        for port in operators.ports:
            stack.callback(stack.enter_context(operators.start(port)).kill)
        yield operators


@pytest.fixture
async def make_group(operators):
    made = []

    def make(name, **spec):
        made.append(PlacedGroup(operators, name, **spec))
        return made[-1]

    yield make
    for group in made:
        for task in group.tasks.values():
            task.cancel()
        await asyncio.gather(*group.tasks.values(), return_exceptions=True)
        await group.store.close()


async def test_two_replicas_spread_declared_and_run_time_elections_and_then_fall_silent(make_group, operators, caplog):
    caplog.set_level(logging.INFO, "tenure.election.steps")
    group = make_group("spread", elections=[{"name": "second"}], placement={"rebalanceAfter": "1s"})
    shards = [f"shards/{n}" for n in range(4)]
    await group.start("a", joins=shards)
    await group.until(lambda: group.loads() == {"a": 6}, "the first member to lead everything")
    await group.start("b", joins=shards[:1])
    await group.start("c", joins=shards)
    await group.until(lambda: group.loads() == {"a": 2, "b": 2, "c": 2}, "an even spread")
    at_rest = group.tenures()
    assert {name for name in shards if at_rest[name][0] == "b"} <= set(shards[:1])

    # The cache's audit lists everything once a minute, so it can spoil one period and not the next.
    seen = [(clock.now(), None)]

    def silent():
        if (requests := operators.api_requests()) != seen[-1][1]:
            seen.append((clock.now(), requests))
        return clock.now() > seen[-1][0] + POLL_PERIOD

    await group.until(silent, "a period with no request to the API server")
    assert group.tenures() == at_rest
    handovers = sum(message.endswith(f"handing over because {TRANSFERRED}") for message in caplog.messages)
    assert len(group.events("Rebalancing")) == handovers >= 4


async def test_the_lead_follows_a_nodes_label_but_never_to_an_agent_that_has_died(make_group, operators):
    zone = {"example.com/zone": operators.namespace}
    nodes = {name: f"{operators.namespace}-{name}" for name in ("live", "dead")}
    for node in nodes.values():
        assert operators.server.request("POST", NODES.path(), {"metadata": {"name": node}})[0] == 201

    def label(node):
        path, changes = NODES.path(None, node), {"metadata": {"labels": zone}}
        assert operators.server.request("PATCH", path, changes, content_type="application/merge-patch+json")[0] == 200

    group = make_group("zoned", placement={"preferNodes": zone, "rebalanceAfter": "1s"})
    await group.start("first")
    before = await group.until(group.tenures, "a leader")
    for name, node in nodes.items():
        await group.start(name, node)
    group.tasks["dead"].cancel()
    label(nodes["dead"])
    await group.until(lambda: group.listed("dead").get("reason") == SILENT, "status to say that it does not answer")
    assert group.tenures() == before

    label(nodes["live"])
    await group.until(lambda: group.loads() == {"live": 1}, "the preferred member to lead")
    group.members["live"].set_ineligible(HEALTH, "its app is down")
    (warning,) = await group.until(lambda: group.events("RebalanceUndone"), "the move to count as undone")
    assert warning.startswith("live did not keep")


async def test_pause_returns_once_the_members_know_and_status_says_what_it_holds_up(make_group, operators):
    group = make_group("held")
    await group.start("leader")
    _, token = (await group.until(group.tenures, "a leader"))["main"]
    await group.start("other")
    assert (await operators.tenure("pause", "lg/held")).stdout == "held is paused\n"
    assert all(member.roster.paused for member in group.members.values())
    assert "true" in group.server.kubectl("get", "lg", "held", "-n", group.namespace).stdout.split()

    group.tasks["leader"].cancel()
    await group.until(lambda: condition_of(group.get(), "LeaderElected")["reason"] == "Paused", "the vacancy")
    shown = (await operators.tenure("status", "held")).stdout
    assert "unless leader has handed over" in shown and "Paused=True" in shown
    assert group.tenures() == {}
    moved = await operators.tenure("transfer", "held")
    assert moved.stdout == f"other leads main, with token {token + 1}\n", moved.stderr

    # The first leader's agent will never confirm this.
    assert (await operators.tenure("resume", "held")).stdout == "held is no longer paused\n"
    assert (group.members["other"].roster.paused, group.listed("leader")["reason"]) == (False, SILENT)

    old = Presence(uid=kinds.uid_of(group.pods["leader"]), version="0.1.0")
    await group.store.txn({}, {group.keys.member("leader"): encode(old)})
    await group.until(lambda: group.listed("leader")["agentVersion"] == "0.1.0", "status to show the old agent")
    refused = await operators.tenure("pause", "held")
    assert (refused.exit_code, refused.stderr.split()[-1]) == (1, "leader")
    assert condition_of(group.get(), "Paused")["reason"] == "OldAgents"


@pytest.mark.parametrize(
    ("placement", "saying"),
    [
        ({"rebalanceAfter": "30"}, "must be a duration from 1s to 24h"),
        ({"rebalanceAfter": "0s"}, "must be a duration from 1s to 24h"),
        ({"preferNodes": {"zone=a": ""}}, "each key must be the name of a Node's label"),
        ({"preferNodes": {"zone": "a, b"}}, "spec.placement.preferNodes.zone"),
    ],
)
def test_a_placement_that_could_never_work_is_refused(api_server, placement, saying):
    body = {"apiVersion": GROUPS.api_version, "kind": GROUPS.kind, "metadata": {"name": "bad"}}
    status, answer = api_server.request("POST", GROUPS.path("default"), body | {"spec": {"placement": placement}})
    assert (status, saying in answer["message"]) == (422, True), answer
