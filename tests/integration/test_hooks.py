"""Real agents with hooks on both stores: HTTP hooks on the model of a replicating server, and commands in a runner."""

import asyncio
import json
import secrets
import tempfile
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import pytest

from tenure.agent import sidecar
from tenure.agent.hooks.calls import HookFailed, parse_position
from tenure.agent.settings import GatePort, Settings
from tenure.common import web, web_client
from tenure.common.runner_protocol import ALWAYS
from tenure.election.admin import request_transfer
from tenure.election.keys import Keys
from tenure.election.promotion.admin import accept_data_loss, read_reports
from tenure.election.promotion.records import EMPTY, Activity, MemberReport, Position, PromotionState
from tenure.election.records import Hook, Hooks, JobHeader, Member, Record, Roster, State, decode, encode
from tenure.store.base import Committed
from tenure.store.connect import connect
from tests.support.apps import on_both, store_address
from tests.support.replicated_log import Disk, Refusal, Server
from tests.support.runners import Container
from tests.support.waiting import eventually

APP, GATE = 21021, 21022
NAMES = "position", "promote", "follow", "demote"
HTTP_HOOKS = {name: Hook(path=f"/{name}", port="app") for name in NAMES}


class Group:
    """Agents in this event loop, each on a loopback address of its own. The test stands in for the operator."""

    def __init__(self, backend, hooks, names="abc"):
        self.address, self.uid, self.hooks = store_address(backend), secrets.token_hex(4), hooks
        self.keys = Keys.of("default", "db", self.uid)
        network = f"127.{1 + secrets.randbelow(250)}.{secrets.randbelow(250)}"
        self.addresses = {name: f"{network}.{place}" for place, name in enumerate(names, 1)}
        self.priorities = {names[0]: 200}
        self.agents, self.leave = {}, {}
        self.stack = AsyncExitStack()

    async def __aenter__(self):
        self.store = connect(self.address, None)
        self.stack.push_async_callback(self.store.close)
        record = encode(Record(state=State.RELEASED, token=1, lease_ms=60_000))
        await self.put({self.keys.record("main"): record, self.keys.tenure("main"): record})
        await self.write_roster()
        return self

    async def __aexit__(self, *_):
        async with self.stack:
            for name in list(self.agents):
                await self.crash(name)

    async def put(self, puts):
        async def committed():
            return isinstance(await self.store.txn({}, puts), Committed)

        await eventually(committed, "a write")

    async def write_roster(self):
        members = tuple(Member(uid=name, name=name, priority=self.priorities.get(name, 100)) for name in self.addresses)
        # No test outlasts the lease, so whatever happens did not wait for it to run out.
        await self.put({self.keys.roster: encode(Roster(members=members, lease_ms=60_000, hooks=self.hooks))})

    def start_agent(self, name, **settings):
        settings = Settings(
            group="db",
            group_uid=self.uid,
            member=name,
            store=self.address,
            address=self.addresses[name],
            api_port=0,
            status_port=0,
            forward_port=0,
            named_ports={"app": APP},
            has_hooks=True,
            **settings,
        )
        self.leave[name] = asyncio.Event()
        self.agents[name] = asyncio.create_task(sidecar.run(settings, leave=self.leave[name]))

    async def crash(self, name):
        (agent := self.agents.pop(name)).cancel()
        with suppress(asyncio.CancelledError):
            await agent

    async def state(self):
        entry = await self.store.get(self.keys.promotion_state, timeout=20)
        return decode(entry.value, PromotionState) if entry else PromotionState(token=0)

    async def await_state(self, condition, what):
        async def holds():
            return condition(state := await self.state()) and state

        return await eventually(holds, what, interval=0.03)

    async def await_report(self, name, condition, what):
        async def holds():
            report = (await read_reports(self.store, self.keys)).get(name, MemberReport(uid=""))
            return condition(report) and report

        return await eventually(holds, f"{name} {what}", interval=0.03)

    async def await_leader(self, leader, followers="", after=0):
        """Returns its token."""
        state = await self.await_state(
            lambda state: state.served_token > after and state.served_by.name == leader, f"{leader} to serve"
        )
        await self.await_report(leader, lambda report: report.activity is Activity.SERVING, "to open its gate")
        for name in followers:
            await self.await_report(name, lambda report: report.follows(state.token), "to follow")
        return state.token

    async def transfer(self, to):
        await request_transfer(self.store, self.keys, "main", (await self.state()).token, to)


class Servers:
    """The members' apps. Each takes the hooks, and acknowledges a POST to /append once two servers have it."""

    def __init__(self, group):
        self.group, self.disks = group, {name: Disk() for name in group.addresses}
        self.running, self.listening, self.lagging = {}, {}, set()
        self.calls, self.acknowledged = [], set()

    async def start(self, name):
        server = self.running[address := self.group.addresses[name]] = Server(self.disks[name], self.running.get)

        async def handle(request):
            self._replicate()
            if request.path == "/append":
                held = (added := server.append(request.body.decode())) and self._replicate(*added)
                return web.Response(200 if held and held >= 2 else 503)
            given = json.loads(request.body)
            self.calls.append((request.path, given, request.headers))
            try:
                return web.json_response(server.run_hook(request.path[1:], given["token"], given["leaderAddress"]))
            except Refusal as refusal:
                raise web.HttpError(500, str(refusal)) from None

        self.listening[name] = await self.group.stack.enter_async_context(AsyncExitStack())
        await self.listening[name].enter_async_context(web.listen(handle, address, APP))

    async def stop(self, name):
        del self.running[self.group.addresses[name]]
        await self.listening.pop(name).aclose()

    async def write(self, through):
        value = secrets.token_hex(4)
        address = self.group.addresses[through]
        answer = await web_client.request("POST", address, GATE, "/append", body=value.encode(), timeout=20)
        assert answer.status == 200
        self.acknowledged.add(value)

    def _replicate(self, index=0, entry=None):
        for name, address in self.group.addresses.items():
            if address in self.running and name not in self.lagging:
                self.running[address].replicate()
        return sum(server.holds(index, entry) for server in self.running.values())


async def start_all(group, **settings):
    servers = Servers(group)
    for name in group.addresses:
        await servers.start(name)
        group.start_agent(name, gates=(GatePort(name="app", port=GATE, target_port=APP),), **settings)
    return servers


@on_both
async def test_no_acknowledged_write_is_lost_unless_a_person_accepts_it(backend, tmp_path):
    (tmp_path / "hooks").mkdir()
    (tmp_path / "hooks" / "key").write_text("s3cret\n")
    promote = Hook(path="/promote", port=APP, headers=(JobHeader(name="X-Key", secret="hooks", key="key"),))
    async with Group(backend, Hooks(**HTTP_HOOKS | {"promote": promote}, copies=2)) as group:
        servers = await start_all(group, job_secrets=tmp_path)
        first = (await group.await_state(lambda state: state.copies == 2, "two copies")).served_by.name
        await group.await_leader(first, set("abc") - {first})
        await group.transfer("a")
        token = await group.await_leader("a", "bc")
        await servers.write(through="b")
        _, given, headers = [call for call in servers.calls if call[0] == "/promote"][-1]
        assert given == {"token": token, "member": "a", "leader": "a", "leaderAddress": group.addresses["a"]}
        assert headers["x-key"] == "s3cret"

        # The leader restarts empty between two health checks, and the preferred member lags.
        group.priorities = {"a": 200, "c": 150}
        await group.write_roster()
        servers.lagging = {"c"}
        await servers.write(through="a")
        await servers.stop("a")
        servers.disks["a"].wipe()
        await servers.start("a")
        await group.await_leader("b", "a", after=token)
        await servers.write(through="c")
        assert servers.acknowledged <= servers.disks["a"].values() & servers.disks["b"].values()

        # Both current members go down.
        await group.crash("a")
        await servers.stop("a")
        await servers.stop("b")
        state = await group.await_state(lambda state: state.blocked, "status to say why nobody leads")
        assert (state.blocked.missing, state.blocked.best) == (("a", "b"), "c")
        servers.lagging = set()
        await accept_data_loss(group.store, group.keys, state.token, "c")
        await group.await_leader("c")
        assert "--accept-data-loss" in (await group.state()).warning


@on_both
async def test_a_leader_that_leaves_hands_over_and_is_no_longer_waited_for(backend):
    async with Group(backend, Hooks(**HTTP_HOOKS, copies=2)) as group:
        servers = await start_all(group)
        leader = (await group.await_state(lambda state: state.copies == 2, "two copies")).served_by.name
        others = tuple(sorted(set("abc") - {leader}))
        await group.await_leader(leader, others)
        await servers.write(through=leader)
        since = len(servers.calls)
        group.leave[leader].set()
        state = await group.await_state(lambda state: state.keepers == others, "it to leave the keepers")
        calls = [(path, given["member"]) for path, given, _ in servers.calls[since:] if path != "/position"]
        (follower,) = set(others) - {state.served_by.name}
        assert calls == [("/demote", leader), ("/promote", state.served_by.name), ("/follow", follower)]
        await servers.write(through=leader)
        assert servers.acknowledged <= servers.disks[state.served_by.name].values()


async def test_an_app_with_no_runner_is_promoted_again_after_a_quick_restart():
    async with Group("Raft", Hooks(promote=HTTP_HOOKS["promote"]), names="a") as group:
        servers = Servers(group)
        await servers.start("a")
        group.start_agent("a")  # with no port for a health check to look at
        token = await group.await_leader("a")
        await servers.stop("a")
        await servers.start("a")
        await group.await_leader("a", after=token)
        assert servers.running[group.addresses["a"]].primary


SCRIPT = """#!/bin/sh
echo "$1|$TENURE_TOKEN|$TENURE_MEMBER|$TENURE_LEADER|$TENURE_LEADER_ADDRESS" >> calls
case $1 in
  position) echo "a warning" >&2; cat epoch ;;
  promote|follow) echo "$TENURE_TOKEN 1" > epoch ;;
esac
"""


def start_with_runner(group, name, script=SCRIPT, mode=0o755):
    """Returns the container's directory, and the container."""
    directory = Path(group.stack.enter_context(tempfile.TemporaryDirectory()))
    (directory / "epoch").write_text("0 1\n")
    if script:
        (directory / "hook").write_text(script)
        (directory / "hook").chmod(mode)
    group.start_agent(name, runners=("app",), runner_sockets=directory, hooks_container="app")
    return directory, start_container(group, directory)


def start_container(group, directory):
    return group.stack.enter_context(Container(directory, ALWAYS, ["sleep", "120"], cwd=directory))


def commands(**timeouts):
    return {name: Hook(command=("./hook", name), timeout_ms=timeouts.get(name, 30_000)) for name in NAMES}


async def test_commands_get_variables_and_run_again_when_the_container_restarts():
    odd = "$(touch x); b"  # names reach a hook as text
    async with Group("Raft", Hooks(**commands(), copies=2), names=["a", odd]) as group:
        group.priorities[odd] = 0
        await group.write_roster()
        (leader, container), (follower, _) = start_with_runner(group, "a"), start_with_runner(group, odd)
        token = await group.await_leader("a", [odd])
        container.__exit__()
        start_container(group, leader)
        later = await group.await_leader("a", [odd], after=token)

        def calls(directory):
            lines = (directory / "calls").read_text().splitlines()
            return [line.split("|") for line in lines if not line.startswith("position")]

        address = group.addresses["a"]
        assert [call[0] for call in calls(leader)] == ["demote", "promote", "demote", "promote"]
        assert calls(leader)[-1] == ["promote", str(later), "a", "a", address]
        assert calls(follower)[1:] == [["follow", str(each), odd, "a", address] for each in (token, later)]


async def test_each_kind_of_bad_hook_is_named_and_its_member_does_not_lead():
    def position(line):
        return f'#!/bin/sh\n[ "$1" = position ] || exit 0\n{line}\n'

    bad = {
        "missing": ({"script": None}, "no such file"),
        "unexecutable": ({"mode": 0o644}, "not executable"),
        "chatty": ({"script": position("echo OK; echo 99 99")}, "printed 'OK\\n99 99'"),
        "failing": ({"script": position("echo 99 99; echo no such database >&2; exit 3")}, "no such database"),
        "hanging": ({"script": position("echo 99 99; sleep 120")}, "timed out after 3s"),
        "endless": ({"script": position("yes 99 99")}, "printed"),
    }
    names = ["good", *bad, "runnerless"]
    async with Group("Raft", Hooks(container="app", **commands(position=3000)), names) as group:
        group.priorities = {"good": 1}
        await group.write_roster()
        for name, (options, _) in bad.items():
            start_with_runner(group, name, **options)
        group.start_agent("runnerless")
        for name, (_, cause) in (bad | {"runnerless": ({}, "without a container 'app' with the runner")}).items():
            report = await group.await_report(name, lambda report: report.error, "to report an error")
            assert cause in report.error.message
            assert len(report.error.message) < 500
            assert not report.can_lead
        assert (await group.state()).token == 0
        start_with_runner(group, "good")
        await group.await_leader("good")


@pytest.mark.parametrize(
    ("output", "position"),
    [
        ("1800000000000 42\n", Position(1_800_000_000_000, 42)),
        ("  0\t007\r\n", Position(0, 7)),
        ('"3 4"\n', Position(3, 4)),
        ("3 4+", Position(3, 4, or_more=True)),
        ("Empty\n", EMPTY),
    ],
)
def test_a_position_is_read_as_people_print_it(output, position):
    assert parse_position(output) == position


@pytest.mark.parametrize(
    "output", ["", "3", "3 ", "-1 0", "3 4 5", "3 0/16B3748", "1.5 2", "3\n4", "٣ ٤", f"1 {2**63}"]
)
def test_anything_else_is_no_position(output):
    with pytest.raises(HookFailed, match="EPOCH OFFSET"):
        parse_position(output)
