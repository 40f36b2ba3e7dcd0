"""What the kernel offers for finding, watching over and signalling processes.

On macOS, where only `tenure dev` uses this, a process that loses its parent is lost from sight.
"""

import ctypes
import math
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SIGEV_SIGNAL, _TIMER_ABSTIME = 0, 1
_ARGUMENTS = slice(45, 47)  # arg_start and arg_end in proc_pid_stat(5), counted from the field after the name
_WAKE_AGAIN_NS = 20_000_000

if sys.platform == "linux":
    _libc = ctypes.CDLL("librt.so.1", use_errno=True)  # leads to the C library too; older ones keep their timers here


def adopt_orphans() -> None:
    """From now on no descendant can leave this process's tree, not even by forking twice."""
    if os.getpid() != 1:  # which adopts them anyway, and QEMU's emulation of another processor refuses the call
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def signal_at_parents_death(signum: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signum)


def set_title(title: bytes) -> None:
    """Overwrites this process's command line, as others see it in /proc."""
    if sys.platform == "linux":
        with open("/proc/self/stat", "rb") as stat:
            start, end = map(int, stat.read().rpartition(b")")[2].split()[_ARGUMENTS] or (0, 0))
        if start:  # sandboxes and emulators do not tell
            ctypes.memmove(start, title[: end - start - 1].ljust(end - start, b"\0"), end - start)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _check(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))), "prctl")


def _check(result: int, call: str) -> None:
    if result:
        raise OSError(ctypes.get_errno(), f"{call} failed")


class WakeTimer:
    """Has the kernel send this process SIGCONT at a set time. So SIGSTOP cannot make it miss a deadline."""

    def __init__(self) -> None:
        self._timer = ctypes.c_void_p()
        if sys.platform == "linux":
            event = (ctypes.c_int * 16)()  # a struct sigevent: a pointer, the signal, the kind of notice, padding
            at = ctypes.sizeof(ctypes.c_void_p) // ctypes.sizeof(ctypes.c_int)
            event[at], event[at + 1] = signal.SIGCONT, _SIGEV_SIGNAL
            _check(_libc.timer_create(time.CLOCK_BOOTTIME, event, ctypes.byref(self._timer)), "timer_create")

    def set(self, when: float) -> None:
        """`when` is by `clock.now`. Infinity is never."""
        if sys.platform == "linux":
            first = (0, 0) if when == math.inf else divmod(max(int(when * 1e9), 1), 10**9)
            times = (ctypes.c_long * 4)(0, _WAKE_AGAIN_NS, *first)
            _check(_libc.timer_settime(self._timer, _TIMER_ABSTIME, times, None), "timer_settime")


class ProcessTable:
    """The processes that exist at one moment, including those that have exited and are not yet reaped."""

    def __init__(self) -> None:
        self._children: defaultdict[int, list[int]] = defaultdict(list)
        for pid, parent in _parents():
            self._children[parent].append(pid)

    def descendants(self, root: int, but: Collection[int] = ()) -> list[int]:
        """Parents first, so that one which is killed cannot replace its children. Leaves out the trees of `but`."""
        found = [root]
        for pid in found:
            found.extend(child for child in self._children[pid] if child not in but)
        return found[1:]

    def session(self, leader: int, also: Collection[int]) -> list[int]:
        """This process's children, orphans too, that are in that session or in `also`, and all below them."""
        roots = []
        for pid in self._children[os.getpid()]:
            with suppress(OSError):
                roots += [pid] if pid in also or os.getsid(pid) == leader else []
        return [pid for root in roots for pid in (root, *self.descendants(root))]


def _parents() -> Iterator[tuple[int, int]]:
    if sys.platform == "linux":
        for name in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:  # it may just have gone
                yield int(name), int(stat.read().rpartition(b")")[2].split()[1])
    else:
        with subprocess.Popen(["ps", "-A", "-o", "pid=", "-o", "ppid="], stdout=subprocess.PIPE) as ps:
            rows = [line.split() for line in ps.communicate()[0].splitlines()]
        yield from ((int(pid), int(parent)) for pid, parent in rows if int(pid) != ps.pid)


def send(pids: Collection[int], signum: int) -> bool:
    """Returns whether this process had the right to signal all of them."""
    allowed = True
    for pid in pids:
        try:
            os.kill(pid, signum)
        except ProcessLookupError:
            pass
        except PermissionError:
            allowed = False
    return allowed
