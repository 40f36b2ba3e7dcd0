"""Runs one copy of the user's command for each member, and restarts it as a kubelet would."""

import asyncio
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from ipaddress import ip_address
from typing import IO, Any, TypeVar

from tenure.common import clock
from tenure.common.backoff import backoff
from tenure.local import binds
from tenure.local.pod import Launch
from tenure.local.ports import HOST, AppPorts

FIRST_RESTART, LONGEST_RESTART = 1.0, 30.0
STABLE_AFTER = 10.0  # a copy that has run this long is restarted after the shortest pause again
STOP_TIMEOUT = 5.0  # between SIGTERM and SIGKILL
LONGEST_LINE = 16_384
POLL = 0.02
# Leads a copy's process group, and kills the group when its input closes. So no copy outlives this process, even if
# this one is killed.
_WATCHDOG = "/bin/sh", "-c", "trap '' TERM; read _; kill -KILL 0"

T = TypeVar("T")
Output = Callable[[str], object]


class PortMover:
    """Decides which port each copy gets when it asks for one, and says once where that differs from a pod."""

    def __init__(
        self,
        app_ports: Mapping[str, AppPorts],
        addresses: Mapping[str, str],
        taken: Collection[int],
        output: Output,
        *,
        moves_connects: bool,
    ) -> None:
        self._moves_connects = moves_connects
        self._app_ports = app_ports
        self._members_at = {address: member for member, address in addresses.items() if address != HOST}
        self._output = output
        self._owners = dict.fromkeys(taken, "")  # of the ports that the manifest does not mention
        self._said: set[str] = set()

    def choose(self, member: str, host: str, port: int) -> int:
        own = self._app_ports[member]
        if port not in own and port not in own.values():
            self._say(
                f"Note: the program binds port {port}, which the manifest does not give as a number. "
                "One copy at most gets it, and the others get any free port."
            )
            return port if self._owners.setdefault(port, member) == member else 0
        if ip_address(host).is_loopback and host not in self._members_at:
            self._say(f"Note: the program listens on {host}. In a pod it must listen on 0.0.0.0 or :: to be reached.")
        return own.get(port, port)

    def choose_peer(self, member: str, host: str, port: int) -> int:
        """As in a cluster, a member's address leads to that member's copy, and localhost to the caller's own."""
        host = host.removeprefix("::ffff:")
        peer = member if host in (HOST, "0.0.0.0", "::1", "::") else self._members_at.get(host)
        return self._app_ports[peer].get(port, port) if peer else port

    def start(self, member: str, start: Callable[[], T]) -> T:
        choose_peer = partial(self.choose_peer, member) if self._moves_connects else None
        return binds.start_moved(start, partial(self.choose, member), choose_peer)

    def _say(self, note: str) -> None:
        if note not in self._said:
            self._said.add(note)
            self._output(note)


class Program:
    """One member's copy of a command, with all the processes that it starts. `prepare` is called before each start."""

    def __init__(
        self,
        member: str,
        launch: Launch,
        mover: PortMover | None,
        output: Output,
        changed: Callable[[], object],
        prepare: Callable[[], object],
    ) -> None:
        self.name = os.path.basename(launch.command[0])
        self.pid: int | None = None  # while it runs
        self.last_end = ""  # how it last ended, such as "exited with status 1"
        self._member = member
        self._label = f"{member}/{launch.container}" if launch.container else member
        self._launch = launch
        self._environment = {"PYTHONUNBUFFERED": "1", **os.environ, **launch.variables}
        self._prepare = prepare
        self._mover = mover
        self._output = output
        self._changed = changed

    async def run(self) -> None:
        """Until cancelled, and then it stops the copy."""
        failures = 0
        while True:
            started_at = clock.now()
            try:
                self.last_end = _describe(await self._run_once())
            except OSError as error:
                self.last_end = f"cannot be run: {error.strerror}"
            failures = 1 if clock.now() > started_at + STABLE_AFTER else failures + 1
            pause = backoff(failures, FIRST_RESTART, LONGEST_RESTART)
            self._output(f"{self._label}: the program {self.last_end}, and starts again in {pause:g}s")
            await asyncio.sleep(pause)

    def kill(self) -> None:
        if self.pid:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    async def _run_once(self) -> int:
        self._prepare()
        with subprocess.Popen(_WATCHDOG, stdin=subprocess.PIPE, process_group=0) as watchdog:
            start = partial(
                subprocess.Popen,
                [*self._launch.runner, *self._launch.command],
                cwd=self._launch.directory,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=watchdog.pid,
            )
            process = self._mover.start(self._member, start) if self._mover else start()
            relay = threading.Thread(target=self._relay, args=(process.stdout,), name=self._member, daemon=True)
            relay.start()
            self._set_pid(process.pid)
            try:
                await _wait(process)
            except asyncio.CancelledError:
                with suppress(OSError):
                    if self._launch.runner:  # it passes the signal on, as in a container
                        process.terminate()
                    else:
                        os.killpg(watchdog.pid, signal.SIGTERM)
                with suppress(TimeoutError):
                    async with asyncio.timeout(STOP_TIMEOUT):
                        await _wait(process)
                raise
            finally:
                with suppress(OSError):
                    os.killpg(watchdog.pid, signal.SIGKILL)
                process.kill()  # in case it has left the group
                process.wait()
                self._set_pid(None)
        await asyncio.to_thread(relay.join, 1.0)  # so that its last words come before the news of its end
        return process.returncode

    def _set_pid(self, pid: int | None) -> None:
        self.pid = pid
        self._changed()

    def _relay(self, pipe: IO[bytes]) -> None:
        with pipe:
            while line := pipe.readline(LONGEST_LINE):
                self._output(f"{self._label} | {line.decode(errors='replace').rstrip()}")


async def _wait(process: "subprocess.Popen[Any]") -> None:
    while process.poll() is None:
        await asyncio.sleep(POLL)


def _describe(status: int) -> str:
    return f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"
