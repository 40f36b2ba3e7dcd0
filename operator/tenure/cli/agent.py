"""`tenure agent`"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tenure.cli import options
from tenure.cli.options import setting
from tenure.common import logs, names
from tenure.common.runner_protocol import RUNNER_VOLUME

if TYPE_CHECKING:
    from tenure.agent.settings import Settings

log = logging.getLogger(__name__)

# A renewal gives up the GIL at each system call, and may wait this much CPU time to get it back from the other thread.
# Python's default of 5 ms is a twentieth of a second under a CPU limit of 100m.
GIL_SWITCH_INTERVAL = 0.0005
_PORT = click.IntRange(0, 65535)


@click.command()
@setting("--group", help="The group's name.", required=True)
@setting("--member", help="This member's name on the roster.", required=True)
@setting("--store", help="The ensemble: raft://HOST[:PORT],... or zk://HOST[:PORT],...", required=True)
@setting("--namespace", help="The group's namespace.", default="default")
@setting("--group-uid", help="The group's UID.", default="local")
@setting("--member-uid", help="This member's UID, if it is not its name.", default="")
@setting(
    "--address",
    help="The IP address at which other members reach this one, and it reaches its app.",
    default="127.0.0.1",
)
@setting(
    "--credentials",
    help="A directory with ca.crt, tls.crt and tls.key, for mutual TLS.",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
)
@setting("--api-port", help="The port of the API, on 127.0.0.1.", type=_PORT, default=names.API_PORT)
@setting("--status-port", help="The port for probes and metrics; 0 is any.", type=_PORT, default=names.STATUS_PORT)
@setting("--forward-port", help="The port for forwarded connections; 0 is any.", type=_PORT, default=names.FORWARD_PORT)
@setting("--gates", help='As JSON: [{"name": "http", "port": 18080, "targetPort": 8080}]', default="[]")
@setting("--named-ports", help='The app\'s ports by name, as JSON: {"http": 8080}', default="{}")
@setting("--probes", help='Readiness probes by container, as JSON: {"app": {"port": 8080}}', default="{}")
@setting(
    "--app-port",
    help="The port that shows the app to be alive, if not the first gate's.",
    type=click.IntRange(1, 65535),
)
@setting("--memory-limit", help="In bytes. Under a small one the gates carry less.", type=click.IntRange(0))
@setting(
    "--grace-period",
    help="Seconds for which the app runs on once the member begins to leave. A job's run may use them.",
    type=click.FloatRange(0),
    default=0,
)
@setting("--runners", help="The containers that have Tenure's runner, with commas between them.", default="")
@setting(
    "--runner-sockets",
    help="The directory in which to listen for those runners.",
    type=click.Path(path_type=Path),
    default=RUNNER_VOLUME,
)
@setting("--leader-commands", help='Those that run only on the leader, as JSON: [{"container": "app"}]', default="")
@setting("--has-hooks", help="Whether this member can run the group's hooks.", type=bool, default=False)
@setting("--hooks-container", help="The one of those containers that the group's hooks are for.", default="")
@setting("--pid-file", help="Where to write the process's ID.", type=click.Path(readable=False, path_type=Path))
@options.log_format
@options.log_level
def command(pid_file: Path | None, log_format: str, log_level: str, **given: Any) -> None:
    """Run one member's agent.

    On SIGTERM it hands over, forwards while connections still come, and exits. A second SIGTERM ends it at once.
    On SIGUSR1 it hands over for good and keeps running.
    """
    import uvloop

    from tenure.agent import settings

    logs.configure(log_format, log_level)
    for name, parse in (
        ("gates", settings.parse_gates),
        ("named_ports", settings.parse_named_ports),
        ("probes", settings.parse_probes),
        ("leader_commands", settings.parse_leader_commands),
    ):
        try:
            given[name] = parse(given[name])
        except ValueError as error:
            raise click.ClickException(f"--{name.replace('_', '-')}: {error}") from None
    given["runners"] = tuple(given["runners"].replace(",", " ").split())
    try:
        uvloop.run(_run(settings.Settings(**given), pid_file))
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None


async def _run(settings: "Settings", pid_file: Path | None) -> None:
    import asyncio
    import gc
    import signal
    import sys

    from tenure.agent import sidecar

    stop, leave = asyncio.Event(), asyncio.Event()
    running = asyncio.create_task(sidecar.run(settings, stop, leave))
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, lambda: running.cancel() if stop.is_set() else stop.set())
    loop.add_signal_handler(signal.SIGUSR1, leave.set)
    sys.setswitchinterval(GIL_SWITCH_INTERVAL)
    gc.freeze()  # so that collections, which pause the gate, skip all that was imported
    with _pid_written(pid_file) if pid_file else nullcontext(), suppress(asyncio.CancelledError):
        await running


@contextmanager
def _pid_written(path: Path) -> Iterator[None]:
    """With `hostIPC` the file is in the node's /dev/shm, where other users have files too and nobody tidies up."""
    try:
        path.unlink(missing_ok=True)
        with path.open("x") as file:  # never through a link that somebody else has put there
            file.write(f"{os.getpid()}\n")
    except OSError as error:
        log.warning("cannot write the pid file, so only the operator can begin this pod's handover: %s", error)
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
