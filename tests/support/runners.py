"""Groups whose members each have a container: the real runner in front of a command, as a local process."""

import dataclasses
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import msgspec

from tenure.agent.settings import GatePort
from tenure.common.runner_protocol import ALWAYS, ON_LEADER
from tenure.election.leader_command import LeaderCommand
from tenure.runner.processes import ProcessTable
from tests.support import apps
from tests.support.apps import Group, Program, is_alive
from tests.support.waiting import eventually, wait_for

# All ignore SIGTERM. One has left the session, and one has also lost its parent.
STUBBORN = """
trap '' TERM
sleep 120 & echo "pid $!"
setsid sleep 120 & echo "pid $!"
(setsid sleep 120 & echo "pid $!")
echo "pid $$"
echo "started $TENURE_TOKEN $PPID"
wait
"""


def survivors(program, count=4):
    """Those of the first processes that said `pid N` which are alive."""
    pids = [int(line.split()[1]) for line in program.said("pid")[:count]]
    assert len(pids) == count
    return list(filter(is_alive, pids))


def shell(script):
    return ["sh", "-c", script]


class Container(Program):
    """Its log is `lines`. Whatever is left of it is killed at the end, as a container runtime would."""

    def __init__(self, directory, mode, command, **options):
        runner = [sys.executable, "-m", "tenure.runner", Path(directory) / "app.sock", mode]
        super().__init__([*runner, *command], stderr=subprocess.STDOUT, start_new_session=True, **options)

    def __exit__(self, *_):
        printed = [int(line.split()[1]) for line in self.said("pid")]
        left = ProcessTable().descendants(self.process.pid) if self.process.poll() is None else []
        super().__exit__()
        for pid in {*left, *(pid for pid in printed if _is_sleep(pid))}:
            if is_alive(pid):
                os.kill(pid, 9)


def _is_sleep(pid):
    return is_alive(pid) and Path(f"/proc/{pid}/cmdline").read_bytes() == b"sleep\x00120\x00"


class RunnerGroup(Group):
    """Each container runs `command`, in a directory of its member's own and with its app's port as the last argument.

    `on_leader` has the fields of a LeaderCommand, or is a function of the port that gives them. With `gated`, that
    port is the group's. The group is entered once a member holds the lease.
    """

    def __init__(self, command, on_leader=None, *, gated=False, **options):
        super().__init__(**options)
        self.containers, self.directories, self.app_port, self.gate_port, self.status_port = {}, {}, {}, {}, {}
        self._container_command, self._on_leader, self._gated = command, on_leader, gated
        self._own = ExitStack()

    def __enter__(self):
        for member in self.members:
            self.directories[member] = Path(self._own.enter_context(tempfile.TemporaryDirectory()))
            for ports in (self.app_port, self.gate_port, self.status_port):
                holder = self._own.enter_context(socket.socket())
                holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                holder.bind(("127.0.0.1", 0))
                ports[member] = holder.getsockname()[1]
            self.start_container(member)
        self.leader = lambda **_: wait_for(lambda: self.record().holder, "a holder")  # serving may be up to the test
        try:
            return super().__enter__()
        finally:
            del self.leader

    def __exit__(self, *_):
        with self._own:
            super().__exit__()

    def start_container(self, member):
        mode, directory = ALWAYS if self._on_leader is None else ON_LEADER, self.directories[member]
        command = [*self._container_command, self.app_port[member]]
        self.containers[member] = self._own.enter_context(Container(directory, mode, command, cwd=directory))

    def holder(self):
        return self.record().holder.name

    async def _run_agent(self, settings):
        member, port = settings.member, self.app_port[settings.member]
        fields = self._on_leader(port) if callable(self._on_leader) else self._on_leader
        commands = () if fields is None else (LeaderCommand(container="app", ports=(port,) * self._gated, **fields),)
        settings = dataclasses.replace(
            settings,
            runners=("app",),
            runner_sockets=self.directories[member],
            leader_commands=commands,
            status_port=self.status_port[member],
            gates=(GatePort(name="app", port=self.gate_port[member], target_port=port),) * self._gated,
        )
        if self.pids is None:
            return await super()._run_agent(settings)
        plain = ["namespace", "group", "group_uid", "member", "store", "api_port", "status_port", "forward_port"]
        variables = {f"TENURE_{name.upper()}": str(getattr(settings, name)) for name in [*plain, "runner_sockets"]}
        variables |= {"TENURE_RUNNERS": "app", "TENURE_LEADER_COMMANDS": msgspec.json.encode(commands).decode()}
        with apps._forks().agent(variables) as pid:
            self.pids[member] = pid
            await eventually(lambda: not is_alive(pid), "the agent's end", timeout=600, interval=0.2)
