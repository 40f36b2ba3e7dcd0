"""The user's side of a local group: the copies of the command, their ports, and the Services in front of them."""

import asyncio
import os
import shutil
import socket
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from tenure.client.errors import Error
from tenure.local import binds, ports, services
from tenure.local.manifest import Manifest, ServicePort
from tenure.local.pod import Launch, LocalPod, expand
from tenure.local.programs import Output, PortMover, Program


class LocalApp:
    """Lays out the ports and makes the programs, without starting anything. `stack` closes its sockets and files."""

    def __init__(
        self,
        manifest: Manifest,
        command: Sequence[str],
        urls: Mapping[str, str],
        stack: AsyncExitStack,
        output: Output,
        *,
        well_known_ports: bool,
    ) -> None:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tenure-")))
        self.pod = LocalPod(manifest.pod, root) if manifest.pod else None
        self.has_programs = bool(command or (manifest.pod and manifest.pod.has_programs))
        self.changed = asyncio.Event()  # set when a copy starts or ends
        is_moved = self.has_programs and not binds.unavailable()
        # A program that is not moved may ask for the manifest's ports, so a Service must leave them alone.
        unmoved = [] if is_moved else ports.numbers(ports.targets(manifest))
        # With a command, a port that is in use belongs to another program, to which no gate must send traffic.
        keep_numbers = len(urls) == 1 and not is_moved and (not self.has_programs or all(map(ports.is_free, unmoved)))
        self.ports = ports.allot(manifest, urls, keep_numbers=keep_numbers)
        self.addresses = ports.addresses(urls, distinct=is_moved and manifest.spec.hooks is not None)
        self.listeners: dict[ServicePort, socket.socket] = {
            port: stack.enter_context(services.listen(port.port if well_known_ports else None, unmoved))
            for port in dict.fromkeys(manifest.services)
        }
        self.variables = {
            member: {"TENURE_AGENT_URL": url, **ports.variables(self.ports[member])} for member, url in urls.items()
        }
        if manifest.spec.hooks:  # where a port cannot be moved, this is how a copy finds the leader's
            peers = {
                f"PORT_OF_{m.upper().replace('-', '_')}": v["PORT"] for m, v in self.variables.items() if "PORT" in v
            }
            self.variables = {member: own | peers for member, own in self.variables.items()}
        taken = [sock.getsockname()[1] for sock in self.listeners.values()]
        mover = (
            PortMover(self.ports, self.addresses, taken, output, moves_connects=bool(self.pod)) if is_moved else None
        )
        self._to_wipe: set[str] = set()
        self.programs = {
            member: [
                Program(member, launch, mover, output, self.changed.set, partial(self._prepare, member))
                for launch in self._launches(member, command)
            ]
            for member in urls
        }
        self.job_secrets = root / "secrets"
        for (secret, key), value in manifest.job_secrets().items():
            if value is not None:
                (self.job_secrets / secret).mkdir(parents=True, exist_ok=True)
                (self.job_secrets / secret / key).write_bytes(value)
        self._shared = unmoved if self.has_programs and not keep_numbers else []  # ports that no copy may listen on
        self._free_at_start = list(filter(ports.is_free, self._shared))
        if self.pod and (busy := [port for port in self._shared if port not in self._free_at_start]):
            raise Error(
                f"another program listens on port {busy[0]}, and a hook or job could reach it by mistake: stop it"
            )

    def _launches(self, member: str, command: Sequence[str]) -> list[Launch]:
        own = self.variables[member] | {"HOSTNAME": member}
        self._prepare(member)
        if self.pod:
            launches = list(self.pod.launches(member, self.addresses[member], own, command))
        else:
            launches = [Launch("", [expand(each, own) for each in command], own)] if command else []
        for launch in launches:
            program = launch.command[0]
            if shutil.which(os.path.join(launch.directory or "", program) if "/" in program else program) is None:
                hint = "" if command and not launch.container else " on this machine, and is a container's command"
                raise Error(f"{program!r} is not a program that can be run{hint}")
        return launches

    def wipe(self, member: str) -> None:
        """Kills the member's programs. Its volumes are emptied before the first of them starts again."""
        self._to_wipe.add(member)
        for program in self.programs[member]:
            program.kill()

    def _prepare(self, member: str) -> None:
        if self.pod:
            if member in self._to_wipe:
                self._to_wipe.remove(member)
                self.pod.volumes.wipe(member)
            self.pod.prepare(member)

    def check_start(self) -> None:
        """Raises Error if a copy has ended, or has taken a port that all copies would need."""
        if taken := [port for port in self._free_at_start if not ports.is_free(port)]:
            name = next(iter(self.programs.values()))[0].name
            raise Error(f"{name} listens on port {taken[0]}, which only one copy can have. {self._advice()}")
        for member, programs in self.programs.items():
            if program := next((each for each in programs if each.last_end), None):
                hint = f". If its port was in use: {self._advice()}" if self._shared else ""
                raise Error(f"{program.name} {program.last_end} while {member} was starting{hint}")

    def _advice(self) -> str:
        return (
            f"Tenure cannot move it to another port here ({binds.unavailable()}). Have it listen on the port in the "
            "variable PORT, or write '$(PORT)' for the number in its arguments, or run one member with --members 1."
        )
