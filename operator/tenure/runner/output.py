"""Captures the end of what a command prints."""

import os
from contextlib import suppress

from tenure.common.runner_protocol import KEPT_OUTPUT

_LARGEST_PIPE = 1 << 20


class Output:
    """Two pipes. They are read until every writer has closed them, so a daemon that inherits one never blocks."""

    def __init__(self) -> None:
        self.stdout = self.tail = b""
        self.size = 0
        (self._out, out), (err_reader, err) = os.pipe(), os.pipe()
        self.writers = out, err
        self.readers = [self._out, err_reader]
        for fd in self.readers:
            os.set_blocking(fd, False)

    def close_writers(self) -> None:
        for fd in self.writers:
            os.close(fd)

    def read(self) -> None:
        for fd in list(self.readers):
            with suppress(BlockingIOError):
                if not (data := os.read(fd, _LARGEST_PIPE)):
                    self.readers.remove(fd)
                    os.close(fd)
                self.size += len(data)
                self.tail = (self.tail + data)[-KEPT_OUTPUT:]
                if fd == self._out:
                    self.stdout = (self.stdout + data)[-KEPT_OUTPUT:]
