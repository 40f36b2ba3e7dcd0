"""Ports for members that share one address.

In a cluster every pod has the manifest's port numbers to itself. Here each member gets other numbers in their place.
The roster is the same for all members, so it gives the app's ports by name, and each agent has its own table of names.
"""

import random
import socket
from collections.abc import Collection, Iterable, Mapping

import msgspec
from msgspec.structs import replace

from tenure.agent.settings import GatePort
from tenure.election.records import Health, Roster
from tenure.local.manifest import Manifest
from tenure.resources.ports import PortSpec

HOST = "127.0.0.1"
# Below the ports that Linux and macOS give to outgoing connections, so that one stays free while its app restarts.
_APP_PORTS = range(20_000, 32_000)

AppPorts = Mapping[int | str, int]  # from a port's number or name in the manifest to one member's own number


def targets(manifest: Manifest) -> list[int | str]:
    """Every port of the app that the manifest mentions, the main one first."""
    spec = manifest.spec
    checks = [spec.health and spec.health.record(), manifest.probe]
    found = [
        *(port.target for port in spec.ports),
        *(check.port for check in checks if check),
        *(job.http_post.port for job in spec.jobs if job.http_post),
        *(hook.http_post.port for hook in (spec.hooks.by_name.values() if spec.hooks else ()) if hook.http_post),
        *(port.target for port in manifest.services),
        *manifest.container_ports,
        *(manifest.pod.ports if manifest.pod else ()),
    ]
    return list(
        dict.fromkeys(manifest.named_ports.get(each, each) if isinstance(each, str) else each for each in found)
    )


def is_needed_to_lead(manifest: Manifest) -> bool:
    """Whether a member can lead only while an app listens."""
    spec = manifest.spec
    if spec.hooks:
        return True
    if spec.health:
        return bool(spec.health.record() or manifest.probe)
    return any(port.protocol == "TCP" for port in spec.ports)


def allot(manifest: Manifest, members: Collection[str], *, keep_numbers: bool) -> dict[str, AppPorts]:
    """Each member's ports. With `keep_numbers`, a port that has a number in the manifest keeps it."""
    wanted = targets(manifest)
    free = (port for port in random.sample(_APP_PORTS, len(_APP_PORTS)) if port not in wanted and is_free(port))
    allotted: dict[str, AppPorts] = {}
    for member in members:
        own = {port: port if keep_numbers and isinstance(port, int) else next(free) for port in wanted}
        allotted[member] = own | {name: own[number] for name, number in manifest.named_ports.items()}
    return allotted


def addresses(members: Iterable[str], *, distinct: bool) -> dict[str, str]:
    """Each member's address. Only Linux has more than one on loopback without being set up for it."""
    return {member: f"127.0.0.{number}" if distinct else HOST for number, member in enumerate(members, start=2)}


def is_free(port: int) -> bool:
    """Whether a server could listen there. It only binds, so a server that has the port notices nothing."""
    try:
        for host in (HOST, ""):  # on macOS, neither keeps a socket from binding the other
            with socket.socket() as sock:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                sock.bind((host, port))
    except OSError:
        return False
    return True


def variables(ports: AppPorts) -> dict[str, str]:
    """PORT for the first port, and for each port a variable such as PORT_8080 or PORT_METRICS."""
    each = {f"PORT_{str(target).upper().replace('-', '_')}": str(port) for target, port in ports.items()}
    return {"PORT": next(iter(each.values()))} | each if each else {}


def named(ports: AppPorts) -> dict[str, int]:
    """An agent's table of names. The name of port 8080 is "8080", which no container port can have."""
    return {str(target): port for target, port in ports.items()}


def gate(port: PortSpec, number: int, app_ports: AppPorts) -> GatePort:
    """One member's gate for a port of the group. It listens on `number`."""
    fields = {"name": port.label, "port": number, "targetPort": app_ports[port.target], "election": port.election}
    return msgspec.convert(fields | {"proxyProtocol": port.proxy_protocol} | port.gate_options, GatePort)


def check_by_name(check: Health) -> Health:
    return replace(check, port=str(check.port))


def roster_by_name(roster: Roster) -> Roster:
    hooks = roster.hooks
    for name in ("position", "promote", "follow", "demote"):
        if hooks and (hook := getattr(hooks, name)):
            hooks = replace(hooks, **{name: replace(hook, port=str(hook.port))})
    return replace(
        roster,
        hooks=hooks,
        health=roster.health and check_by_name(roster.health),
        jobs=tuple(replace(job, port=str(job.port)) for job in roster.jobs),
        ungated_ports={name: str(port) for name, port in roster.ungated_ports.items()},
    )


def numbers(ports: Iterable[int | str]) -> list[int]:
    return [port for port in ports if isinstance(port, int)]
