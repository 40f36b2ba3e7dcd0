"""Notices the restart of an app that has no runner to report it. A server that starts again listens on new sockets."""

from collections.abc import Iterable
from ipaddress import ip_address

from tenure.agent.health.listening import listening_sockets

PERIOD = 0.25


class Listeners:
    """Remembers the sockets on which the app last listened. Where the kernel lists none, it notices nothing."""

    def __init__(self, address: str) -> None:
        self.ports: Iterable[int] = ()
        self._address = ip_address(address)
        self._inodes: dict[int, set[int]] = {}  # by port

    def were_replaced(self) -> bool:
        """Whether a port has none of its sockets left, and new ones. Workers that are replaced in turn do not count."""
        replaced = False
        for port in self.ports:
            if inodes := {
                each.inode for each in listening_sockets(port) if each.port == port and each.serves(self._address)
            }:
                replaced |= inodes.isdisjoint(self._inodes.get(port, inodes))
                self._inodes[port] = inodes
        return replaced

    def start_over(self) -> None:
        """A hook has run, and may have restarted the server on purpose."""
        self._inodes.clear()
        self.were_replaced()
