"""What each identity may do. The identity is None on a node that runs without TLS, where anyone may do anything."""

from tenure.common import tls
from tenure.raft.core.machine import Command, Purge
from tenure.raft.core.room import ROSTER


def is_known(identity: str | None) -> bool:
    return may_administer(identity) or group_folder(identity) is not None


def may_be_peer(identity: str | None) -> bool:
    return identity in (None, tls.NODE)


def may_administer(identity: str | None) -> bool:
    return identity in (None, tls.NODE, tls.OPERATOR)


def read_fault(identity: str | None, key: str) -> str | None:
    if identity is None or identity == tls.OPERATOR:
        return None
    prefix = group_folder(identity)
    return None if prefix and key.startswith(prefix) else f"this credential does not reach {key!r}"


def write_fault(identity: str | None, command: Command) -> str | None:
    if identity is None or identity == tls.OPERATOR:
        return None
    roster = f"{group_folder(identity)}{ROSTER}"
    if isinstance(command, Purge):
        keys, touches_roster = [command.folder], roster.startswith(command.folder)
    else:
        keys = [*command.checks, *command.puts, *command.deletes]
        touches_roster = roster in command.puts or roster in command.deletes
    for key in keys:
        if fault := read_fault(identity, key):
            return fault
    return "only the operator may write the roster" if touches_roster else None


def group_folder(identity: str | None) -> str | None:
    if identity and identity.startswith(tls.GROUP) and identity.endswith("/"):
        return identity.removeprefix(tls.GROUP) or None
    return None
