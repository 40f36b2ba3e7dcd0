"""Groups, programs and an app, for the tests of the agent's API, the library and jobs.

A test that takes `backend` runs on both stores. Each store is one real server, shared by the whole run.
"""

import atexit
import dataclasses
import functools
import http.client
import inspect
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from msgspec.structs import replace

from tenure.common import clock
from tenure.election.records import Checkpoint, Record, State, decode, encode
from tenure.local import LocalGroup
from tenure.store.base import Committed
from tests.support import zookeeper
from tests.support.agent_forks import AgentForks
from tests.support.raft import RaftCluster
from tests.support.waiting import eventually, wait_for

EXAMPLES = Path(__file__).parents[2] / "examples"
TENURE = [sys.executable, "-m", "tenure"]
BACKENDS = ["Raft", "ZooKeeper"]
LONG = 60.0  # a lease that no test outlasts: whatever happens under it did not wait for it to run out

on_both = pytest.mark.parametrize("backend", BACKENDS)

_servers = ExitStack()
atexit.register(_servers.close)


@functools.cache
def raft():
    directory = Path(_servers.enter_context(tempfile.TemporaryDirectory()))
    return _servers.enter_context(RaftCluster(directory, size=1))


def store_address(backend):
    return zookeeper.shared().address("/apps") if backend == "ZooKeeper" else raft().address


@functools.cache
def _forks():
    return _servers.enter_context(closing(AgentForks()))


def on_both_at_once(test):
    """As `on_both`, but side by side, for a test that mostly waits for leases to run out."""

    @functools.wraps(test)
    def both(**fixtures):
        def run(backend):
            try:
                test(backend=backend, **fixtures)
            except BaseException as error:
                error.add_note(f"on {backend}")
                raise

        _forks()
        with ThreadPoolExecutor() as pool:
            list(pool.map(run, [backend for backend in BACKENDS if store_address(backend)]))

    signature = inspect.signature(test)
    both.__signature__ = signature.replace(parameters=[p for p in signature.parameters.values() if p.name != "backend"])
    return both


Answer = namedtuple("Answer", "status headers body")


class Group(LocalGroup):
    """With `processes`, each agent is a `tenure agent` that can be frozen and killed.

    `agent` replaces settings, such as ports, in a group of one member. It may be a function of the member.
    """

    def __init__(self, backend="Raft", members=2, *, lease=LONG, processes=False, agent=None, **options):
        super().__init__(members, lease=lease, store=store_address(backend), **options)
        self.pids = {} if processes else None
        self._agent = agent or {}

    async def _run_agent(self, settings):
        if self.pids is None:
            changes = self._agent(settings.member) if callable(self._agent) else self._agent
            return await super()._run_agent(dataclasses.replace(settings, **changes))
        fields = ["namespace", "group", "group_uid", "member", "store", "api_port", "status_port", "forward_port"]
        with _forks().agent({f"TENURE_{field.upper()}": str(getattr(settings, field)) for field in fields}) as pid:
            self.pids[settings.member] = pid
            await eventually(lambda: not is_alive(pid), "the agent's end", timeout=600, interval=0.2)

    def other(self, member):
        return next(name for name in self.members if name != member)

    def http(self, member, method, target, body=None, headers=None):
        with closing(http.client.HTTPConnection("127.0.0.1", self._agents.api_ports[member], timeout=90)) as connection:
            connection.request(method, target, body, headers or {})
            response = connection.getresponse()
            data, is_json = response.read(), response.getheader("Content-Type") == "application/json"
            return Answer(response.status, response.headers, json.loads(data) if is_json else data)

    def ask(self, member, election="main", query="", method="GET"):
        answer = self.http(member, method, f"/v1/elections/{election}?{query}")
        assert answer.status == 200, answer.body
        return answer.body

    def write(self, puts):
        async def committed():
            return isinstance(await self._store.txn({}, puts), Committed)

        self._call(eventually(committed, "a write"))

    def configure(self, **settings):
        self._roster = replace(self._roster, **settings)
        self.write({self._keys.roster: encode(self._roster)})

    def open(self, *elections):
        """Spares run-time elections the lease that a missing record has to wait."""
        record = encode(Record(state=State.RELEASED, token=1, lease_ms=self._roster.lease_ms))
        self.write({key: record for name in elections for key in (self._keys.record(name), self._keys.tenure(name))})

    def record(self, election="main"):
        return decode(self._call(self._store.get(self._keys.record(election), timeout=20)).value, Record)

    def checkpoint(self, job):
        entry = self._call(self._store.get(self._keys.job(job), timeout=20))
        return entry and decode(entry.value, Checkpoint)

    def set_checkpoint(self, job, checkpoint):
        self.write({self._keys.job(job): encode(checkpoint)})


class Program:
    """A process beside one agent, and the lines that it prints."""

    def __init__(self, command, url="", **options):
        environment = os.environ | {"TENURE_AGENT_URL": url}
        self.process = subprocess.Popen(
            list(map(str, command)), env=environment, stdout=subprocess.PIPE, text=True, **options
        )
        self.lines, self.times = [], []
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                self.times.append(clock.now())
                self.lines.append(line.strip())

    def said(self, start, since=0):
        return [line for line in self.lines[since:] if line.startswith(start)]

    def expect(self, start, since=0):
        """The words of the first such line."""
        try:
            return wait_for(lambda: self.said(start, since), f"a line {start!r}", timeout=60)[0].split()
        except AssertionError as error:
            raise AssertionError(f"{error}; the last lines were {self.lines[-10:]}") from None

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


class Calls:
    """A listener that keeps what it was told: a token, or None for `deposed`."""

    def __init__(self):
        self.seen, self.times = [], []

    def elected(self, token):
        self.times.append(clock.now())
        self.seen.append(token)

    def deposed(self):
        self.elected(None)

    def await_count(self, count):
        wait_for(lambda: len(self.seen) >= count, f"{count} calls of the listener")
        return self.seen


Run = namedtuple("Run", "path key token at")


class App(ThreadingHTTPServer):
    """Takes jobs' POSTs. `behave(run, connection)` gives the status, or None to close without an answer."""

    def __init__(self, behave=lambda run, connection: 200, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.behave, self.runs, self.port = behave, [], self.server_address[1]
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def await_runs(self, count, path=""):
        def runs():
            found = [run for run in self.runs if run.path.startswith(path)]
            return len(found) >= count and found

        return wait_for(runs, f"{count} runs")

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        run = Run(self.path, self.headers["Idempotency-Key"], int(self.headers["Tenure-Token"]), clock.unix_ms())
        self.server.runs.append(run)
        if status := self.server.behave(run, self.connection):
            with suppress(OSError):
                self.send_response(status)
                self.send_header("Content-Length", "0")
                self.end_headers()

    def log_message(self, *_):
        pass


def state(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    return "X"


def is_alive(pid):
    return state(pid) not in "ZX"
