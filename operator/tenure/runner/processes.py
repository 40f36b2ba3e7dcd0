"""Finding and signalling a whole process tree, on Linux."""

import ctypes
import os
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_libc = ctypes.CDLL(None, use_errno=True)


def adopt_orphans() -> None:
    """From now on no descendant can leave this process's tree, not even by forking twice."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def signal_at_parents_death(signum: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signum)


def _prctl(option: int, value: int) -> None:
    if _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "prctl failed")


def descendants(root: int, but: Collection[int] = ()) -> list[int]:
    """Parents first, so that one which is killed cannot replace its children. Leaves out the trees of `but`."""
    children = defaultdict(list)
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError):  # it has just gone
            parent = Path(f"/proc/{name}/stat").read_bytes().rpartition(b")")[2].split()[1]
            children[int(parent)].append(int(name))
    found = [root]
    for pid in found:
        found.extend(child for child in children.pop(pid, ()) if child not in but)
    return found[1:]


def send(pids: Collection[int], signum: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signum)
