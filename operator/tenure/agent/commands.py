"""Runs commands in the app's containers, through the runner that is the first process of each."""

import asyncio
import itertools
import logging
import os
import socket
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import msgspec

from tenure.common import clock
from tenure.common import runner_protocol as protocol
from tenure.common.observers import Observers
from tenure.common.waiting import wait_for_event

log = logging.getLogger(__name__)

HOOKS = "hooks"  # the lane that all hooks share
REPORT_WAIT = 1.0  # how long after a command's deadline the runner may take to report its end


class CommandResult(msgspec.Struct, frozen=True, kw_only=True):
    """How a command ended."""

    status: int | None = None  # its exit status; None if it never started, or the runner went away
    error: str = ""  # empty if it succeeded, else such as "exited with status 3" or "cannot run '/x': no such file"
    stdout: str = ""  # the last 4 KiB
    tail: str = ""  # the last 4 KiB of stdout and stderr together


class _Hello(msgspec.Struct, tag="hello"):
    version: int
    start: str


class _Ended(CommandResult, frozen=True, kw_only=True, tag="ended"):
    id: int


class Command:
    """A command that a runner has been told to start."""

    def __init__(self, send: Callable[..., None], number: int) -> None:
        self.ended = asyncio.Event()  # set when its processes are dead, or the runner has gone
        self.result = CommandResult(error="the container has stopped")
        self._send, self._id = send, number

    @property
    def reported(self) -> bool:
        """Whether the runner has said that its processes are dead."""
        return isinstance(self.result, _Ended)

    def extend(self, stop_at: float, kill_at: float) -> None:
        self._tell("extend", stop_at=stop_at, kill_at=kill_at)

    def stop(self, grace: float = 0.0, signal: str = "SIGTERM") -> None:
        """The signal now, and SIGKILL after `grace` seconds or at its deadline, whichever is sooner."""
        self._tell("stop", grace=grace, signal=signal)

    def expect_exit(self) -> None:
        """From now on the container outlives this command, as it does one that was told to stop."""
        self._tell("expect_exit")

    def restart_container(self, reason: str) -> None:
        """The container exits, with `reason` in its log, once this command has ended."""
        self._tell("exit", reason=reason)

    def _tell(self, kind: str, **fields: object) -> None:
        if not self.ended.is_set():
            self._send(kind, id=self._id, **fields)


class ContainerRunner:
    """The agent's end of the link to one container's runner."""

    def __init__(self, container: str) -> None:
        self.container = container
        # Names the present start of the container, also across restarts of the agent. None while it is not running.
        self.app_start: str | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._connected = asyncio.Event()
        self._one_runner = asyncio.Lock()
        self._observers = Observers()
        self._ids = itertools.count(1)
        self._commands: dict[int, Command] = {}
        self._lanes: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def subscribe(self, callback: Callable[[], object]) -> Callable[[], None]:
        """Calls back when `app_start` changes. A new app starts only after the callbacks have returned."""
        return self._observers.subscribe(callback)

    async def run(
        self,
        argv: Sequence[str],
        variables: Mapping[str, str],
        *,
        timeout: float,
        token: int | None = None,
        lane: str = HOOKS,
    ) -> CommandResult:
        """Runs a command, with no shell, and kills it at the timeout or if this call is cancelled.

        Commands of one lane run one at a time, and one with a lower token than the lane has seen is refused. The
        timeout begins when the command's turn comes, and includes waiting for the container to start.
        """
        async with self._lanes[lane]:
            until = clock.now() + timeout
            if not await wait_for_event(self._connected, timeout):
                return CommandResult(error=f"the container {self.container!r} is not running")
            command = self.start(
                "run", until, until, argv=argv, variables=variables, lane=lane, token=token, capture=True
            )
            try:
                ended = await wait_for_event(command.ended, until + REPORT_WAIT - clock.now())
            finally:
                command.stop()
            if not ended or command.result.error == protocol.EXPIRED:
                return msgspec.structs.replace(command.result, error=f"timed out after {timeout:g}s")
            return command.result

    def start(self, kind: str, stop_at: float, kill_at: float, **fields: object) -> Command:
        """Sends `run` or `lead`. If the container is not running, the command has ended at once."""
        command = Command(self._send, number := next(self._ids))
        if self._writer:
            self._commands[number] = command
            self._send(kind, id=number, stop_at=stop_at, kill_at=kill_at, **fields)
        else:
            command.ended.set()
        return command

    def report_terminating(self) -> None:
        """Lets the runner take any signal for the kubelet's, since it cannot know the image's stop signal."""
        self._send("terminating")

    def _send(self, kind: str, **fields: object) -> None:
        # A runner that is frozen reads nothing. It kills its commands when it finds the link closed.
        if self._writer and self._writer.transport.get_write_buffer_size() > protocol.MAX_MESSAGE:
            self._writer.transport.abort()
        if self._writer and not self._writer.is_closing():
            self._writer.write(msgspec.json.encode({"type": kind, **fields}) + b"\n")

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """One runner's connection. While it lasts, no other process can take the container's commands."""
        try:
            if not self._one_runner.locked():  # the runner of a container that has just restarted tries again
                async with self._one_runner:
                    await self._converse(reader, writer)
        except (OSError, ValueError) as error:
            log.warning("lost the runner of the container %s: %s", self.container, error)
        finally:
            writer.close()

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        hello = msgspec.json.decode(await reader.readline(), type=_Hello)
        if hello.version != protocol.VERSION:
            raise ValueError(f"it speaks version {hello.version}, and this agent {protocol.VERSION}")
        self._writer, self.app_start = writer, hello.start
        self._connected.set()
        try:
            self._observers.notify()
            self._send("welcome")
            while line := await reader.readline():
                ended = msgspec.json.decode(line, type=_Ended)
                if command := self._commands.pop(ended.id, None):
                    command.result = ended
                    command.ended.set()
        finally:
            self._writer = self.app_start = None
            self._connected.clear()
            while self._commands:
                self._commands.popitem()[1].ended.set()
            self._observers.notify()


@asynccontextmanager
async def listening(directory: Path, containers: Sequence[str]) -> AsyncIterator[dict[str, ContainerRunner]]:
    """Listens for the runner of each container. Raises OSError."""
    runners = {container: ContainerRunner(container) for container in containers}
    connections: set[asyncio.Task[None]] = set()

    def accept(runner: ContainerRunner) -> Callable[[asyncio.StreamReader, asyncio.StreamWriter], None]:
        def accepted(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            connections.add(task := asyncio.create_task(runner.serve(reader, writer)))
            task.add_done_callback(connections.discard)

        return accepted

    with ExitStack() as stack:
        stack.callback(lambda: [task.cancel() for task in connections])
        for container, runner in runners.items():
            path = directory / protocol.socket_name(container)
            with suppress(FileNotFoundError):
                path.unlink()
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(str(path))
            os.chmod(path, 0o666)  # the app may run as any user; only the pod's containers can reach the directory
            server = await asyncio.start_unix_server(accept(runner), sock=listener, limit=protocol.MAX_MESSAGE)
            stack.callback(server.close)
        yield runners
