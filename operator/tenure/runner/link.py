"""The runner's end of its link to the agent. It never blocks, since the runner has deadlines to keep."""

import json
import socket
from typing import Any

from tenure.common.runner_protocol import MAX_MESSAGE

Message = dict[str, Any]


class Link:
    def __init__(self, connected: socket.socket) -> None:
        self.closed = False
        self.unsent = b""
        self._socket = connected
        self._socket.setblocking(False)
        self._unread = b""

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, kind: str, **fields: object) -> None:
        self.unsent += json.dumps({"type": kind, **fields}).encode() + b"\n"
        self.flush()
        if len(self.unsent) > MAX_MESSAGE:
            self.close()

    def flush(self) -> None:
        try:
            self.unsent = self.unsent[self._socket.send(self.unsent) :] if self.unsent else b""
        except BlockingIOError:
            pass
        except OSError:
            self.unsent = b""  # the peer has gone, which `receive` finds out

    def receive(self) -> list[Message]:
        """Call it when the socket can be read."""
        try:
            data = self._socket.recv(65_536)
        except BlockingIOError:
            return []
        except OSError:
            data = b""
        *lines, self._unread = (self._unread + data).split(b"\n")
        if not data or len(self._unread) > MAX_MESSAGE:
            self.close()
        return [json.loads(line) for line in lines]

    def close(self) -> None:
        self.closed = True
        self._socket.close()
