"""`lead`, the manual's first examples, and the mistakes that the library reports."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import tenure
from tenure.local import LocalGroup
from tests.support.apps import EXAMPLES, Calls, Group, Program
from tests.support.waiting import wait_for

PROCESS = """
import time
def process(item):
    print("item", item, flush=True)
    time.sleep(0.05)
"""
ASYNC_PROCESS = """
async def process(item):
    print("item", item, flush=True)
    await asyncio.sleep(0.05)
"""


def test_the_manuals_first_examples_survive_a_restart_of_the_agent():
    page = (EXAMPLES.parent / "docs/applications.md").read_text()
    blocking, asynchronous = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[:2]
    assert "AsyncClient" in asynchronous
    with ThreadPoolExecutor() as pool:
        list(pool.map(survives_a_restart, [PROCESS + blocking, ASYNC_PROCESS + asynchronous]))


def survives_a_restart(example):
    with (
        Group(members=1, lease=1.5) as group,
        Program([sys.executable, "-c", example], group.urls["member-1"], stderr=subprocess.STDOUT) as program,
    ):
        program.expect("item 2")
        group.crash("member-1")
        program.expect("main: the leader's work was interrupted")
        last = int(program.said("item")[-1].split()[1])
        group.restart("member-1")
        program.expect(f"item {last + 2}")
        assert len(program.said("item 0")) == 1


def test_lead_goes_on_through_tenures_and_outages_until_its_work_is_done():
    calls = []

    def work(leadership):
        calls.append(leadership.token)
        if len(calls) == 1:
            raise tenure.Unavailable("for a moment")
        if len(calls) == 2:
            client.resign("shard")
            leadership.wait_lost()
        else:
            leadership.put("a", "1")
            leadership.put("b", "2")
            leadership.delete("a")

    with Group(members=1, elections=["shard"]) as group:
        client = group.client("member-1")
        client.lead(work, "shard")
        assert calls == [calls[0], calls[0], calls[0] + 1]
        assert (client.get("a"), client.get("b"), client.leader_address("shard")) == (None, b"2", "127.0.0.1")
        with pytest.raises(ZeroDivisionError):
            client.lead(lambda _: 1 / 0)
        with ThreadPoolExecutor() as pool:
            leading = pool.submit(client.lead, lambda leadership: calls.clear() or leadership.wait_lost())
            wait_for(lambda: not calls, "the work to begin")
            client.close()
            assert leading.result(20) is None


async def test_a_leadership_writes_under_its_own_token_and_election():
    with Group() as group:
        group.open("workers/a")
        async with tenure.AsyncClient(group.urls["member-1"]) as client:
            async with client.leadership("workers/a") as leadership:
                await leadership.put("cursor", "1")
                assert await client.leader_address("workers/a") == "127.0.0.1"
            with group.client("member-2").leadership("workers/a", timeout=20):
                for late in (leadership.put("cursor", "2"), leadership.delete("cursor")):
                    with pytest.raises(tenure.Fenced):
                        await late
            assert await client.get("cursor") == b"1"


async def test_mistakes_that_would_never_lead_or_never_be_called_are_errors():
    class Coroutines(Calls):
        async def deposed(self):
            pass

    with Group(members=1, elections=["shard"]) as group:
        client = group.client("member-1")
        for call in (
            client.is_leader,
            client.token,
            client.leader,
            client.register,
            client.resign,
            lambda name: client.add_listener(Calls(), name),
            lambda name: client.lead(print, name),
        ):
            with pytest.raises(ValueError, match="'Shard' differs from the declared election 'shard'"):
                call("Shard")
        async with tenure.AsyncClient(group.urls["member-1"]) as other:
            with pytest.raises(ValueError, match="letter case"):
                await other.lead(Coroutines().deposed, "MAIN")
        with pytest.raises(TypeError, match="AsyncClient"):
            client.add_listener(Coroutines())
        with pytest.raises(TypeError, match="AsyncClient"):
            client.lead(Coroutines().deposed)
        with pytest.raises(TypeError, match="AsyncClient"):
            group.client(group.leader()).lead(lambda _: Coroutines().deposed())
        with pytest.raises(ValueError, match="resign"):
            client.unregister("main")
    with pytest.raises(TypeError, match="number of seconds"):
        LocalGroup(lease="2s")
    with pytest.raises(TypeError, match=r"\['shard'\]"):
        LocalGroup(elections="shard")
    with pytest.raises(ValueError, match="letter case"):
        LocalGroup(elections=["Main"])


def test_threads_that_wait_to_lead_end_without_a_traceback_when_the_program_exits():
    script = """
import atexit, threading
atexit.register(lambda: [thread.join(20) for thread in threads])  # runs after the library has closed its clients
import tenure
client = tenure.Client()
def block():
    with client.leadership():
        pass
threads = [threading.Thread(target=each, daemon=True) for each in (block, lambda: client.lead(print))]
for thread in threads:
    thread.start()
client.is_leader()
"""
    with Group() as group:
        url = group.urls[group.other(group.leader())]
        result = subprocess.run(
            [sys.executable, "-c", script], env={"TENURE_AGENT_URL": url}, capture_output=True, timeout=15
        )
    assert (result.returncode, result.stderr) == (0, b"")
