"""`tenure dev`."""

import logging
import math
import os
import re
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tenure.client.errors import Error
from tenure.common import clock, logs
from tenure.common.durations import seconds
from tenure.common.names import API_PORT

if TYPE_CHECKING:
    from tenure.local import LocalGroup

_TERMINAL_POLL = 0.05
_LOGGED = re.compile(r"\S+ \| ")  # begins a line of a program or a hook
# The addresses wait for a pause in the programs' logs, or a server's first lines would push them off the screen.
_LOG_PAUSE, _LONGEST_WAIT_FOR_PAUSE = 0.3, 2.0


class _Console:
    """Prints for many threads. On a terminal the group's own lines are bold, to stand out from the programs'."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._logged_at = -math.inf

    def say(self, line: str) -> None:
        """If nobody reads any more, as after `| head`, the programs must not be held up."""
        with self._lock, suppress(BrokenPipeError):
            if logged := _LOGGED.match(line):
                self._logged_at = clock.now()
            click.echo(line if logged else click.style(line, bold=True))

    def await_pause(self) -> None:
        give_up_at = clock.now() + _LONGEST_WAIT_FOR_PAUSE
        while (left := min(self._logged_at + _LOG_PAUSE, give_up_at) - clock.now()) > 0:
            time.sleep(left)


@click.command("dev", context_settings={"allow_interspersed_args": False})
@click.option(
    "-f",
    "--filename",
    "files",
    multiple=True,
    metavar="FILE",
    help="A file or directory with a LeadershipGroup, as for kubectl. May be repeated.",
)
@click.option("--group", "name", metavar="NAME", help="Which group to run, if the files have several.")
@click.option("--members", type=int, help="How many to start. By default the workload's replicas, or 3.")
@click.option("--lease", type=seconds, metavar="DURATION", help="From 1s to 5m. By default the group's, or 2s.")
@click.option("--election", "elections", multiple=True, help="An election to declare beside main. May be repeated.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help=f"The first agent's port; the others count up from it. By default {API_PORT}, or any with a COMMAND. "
    "0 takes any free ones, for Services too.",
)
@click.option("--store", help="A store to use in place of the embedded one, such as zk://localhost:2181.")
@click.option(
    "--credentials",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A directory with the credentials for --store.",
)
@click.argument("program", metavar="[-- COMMAND [ARG]...]", nargs=-1, type=click.UNPROCESSED)
def command(
    files: tuple[str, ...],
    name: str | None,
    members: int | None,
    lease: float | None,
    elections: tuple[str, ...],
    port: int | None,
    store: str | None,
    credentials: Path | None,
    program: tuple[str, ...],
) -> None:
    """Run a group on this machine, with no Kubernetes.

    Each member gets an agent and a copy of COMMAND, and each Service a local port. Nothing is kept when it ends.
    A group with hooks, exec jobs or runOnLeader needs no COMMAND if its container's own can run on this machine.
    """
    from tenure.local import LocalGroup

    if credentials and not store:
        raise click.UsageError("--credentials needs --store")
    if name and not files:
        raise click.UsageError("--group needs -f")
    if program and not files and program[0].endswith((".yaml", ".yml")):
        raise click.UsageError(f"give the manifest as -f {program[0]}")
    logs.configure(level="warning")
    for part in ("health", "jobs", "hooks"):  # the group reports the same, with the member's name
        logging.getLogger(f"tenure.agent.{part}").setLevel(logging.ERROR)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.platform != "win32":
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # else reading commands would suspend a background process
    console = _Console()
    try:
        group = LocalGroup(
            members,
            manifest=files or None,
            group=name,
            command=program,
            lease=lease,
            elections=elections,
            store=store,
            credentials=credentials,
            port=port,
            well_known_ports=port != 0,
            start_timeout=math.inf,
            output=console.say,
        )
        with suppress(KeyboardInterrupt), ExitStack() as stack:
            with _only_quit(console):
                stack.enter_context(group)
            console.await_pause()
            _introduce(group, console)
            group.on_elected(lambda who, election, token: console.say(f"{who} leads {election} with token {token}"))
            _obey(group, console)
    except (Error, OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None


def _introduce(group: "LocalGroup", console: _Console) -> None:
    for member in group.members:
        console.say(f"{member}  {' '.join(f'{key}={value}' for key, value in group.environment(member).items())}")
    for service, ports in group.services.items():
        for number, local in ports.items():
            console.say(f"Service {service}:{number} is at 127.0.0.1:{local}")
    console.say(_usage(group))


def _usage(group: "LocalGroup") -> str:
    more = ("kill MEMBER, " if group.has_programs else "") + ("trigger JOB, " if group.jobs else "")
    more += "wipe MEMBER, accept-data-loss MEMBER, " if group.has_hooks else ""
    return f"Type depose [ELECTION], {more}crash MEMBER, restart MEMBER or quit. Enter shows the addresses."


@contextmanager
def _only_quit(console: _Console) -> Iterator[None]:
    """Answers a person while the group starts, which with a bad hook is for ever. A script's commands wait instead."""
    over = threading.Event()

    def listen() -> None:
        with suppress(OSError):  # as in the background, or on Windows
            while not over.is_set():
                if not select.select([sys.stdin], [], [], _TERMINAL_POLL)[0]:
                    continue
                if not (line := os.read(sys.stdin.fileno(), 4096)):
                    return
                if line.strip() in (b"quit", b"exit"):
                    os.kill(os.getpid(), signal.SIGTERM)
                    return
                console.say("The group is still starting. Wait for a leader, or type quit.")

    listener = threading.Thread(target=listen, name="terminal", daemon=True)
    if sys.stdin and sys.stdin.isatty():
        listener.start()
    try:
        yield
    finally:
        over.set()
        if listener.is_alive():
            listener.join()


def _obey(group: "LocalGroup", console: _Console) -> None:
    with suppress(OSError):
        for line in sys.stdin or ():
            try:
                match line.split():
                    case ["depose", *election] if len(election) <= 1:
                        group.depose(*election)
                    case ["kill", member]:
                        group.kill(member)
                    case ["wipe", member]:
                        group.wipe(member)
                    case ["accept-data-loss", member]:
                        group.depose(to=member, accept_data_loss=True)
                    case ["trigger", job]:
                        group.trigger(job)
                    case ["crash", member]:
                        group.crash(member)
                        console.say(f"{member} is down")
                    case ["restart", member]:
                        group.restart(member)
                        console.say(f"{member} is up")
                    case ["quit" | "exit"]:
                        return
                    case []:
                        _introduce(group, console)
                    case _:
                        console.say(_usage(group))
            except (Error, TimeoutError, ValueError) as error:
                click.echo(f"Error: {error}", err=True)
    threading.Event().wait()  # with no input, as under a process manager, run until a signal comes
