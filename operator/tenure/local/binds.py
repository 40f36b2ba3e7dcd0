"""Moves an unchanged program to another port, on Linux, with no privilege.

A seccomp filter has the kernel ask this process about each bind(2) of the program and its children; see
seccomp_unotify(2). To move one, this process takes a duplicate of the socket and binds it to the other port itself.
That works for any language and for static binaries. A network namespace would also give each copy its own ports, but
would cut it off from the database on localhost and from the internet, and Ubuntu lets only root make one.

Hooks, exec jobs and probes must also find their own copy and the others, so for them connect(2) is moved too.
"""

import ctypes
import errno
import os
import platform
import re
import select
import socket
import struct
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
# From the address and port that a program asks for to the port that it gets. 0 is any free one.
PortChooser = Callable[[str, int], int]

# For each processor: its AUDIT_ARCH, and the numbers of the system calls seccomp, bind and connect.
_MACHINES = {"x86_64": (0xC000003E, 317, 49, 42), "aarch64": (0xC00000B7, 277, 200, 203)}
_PIDFD_OPEN, _PIDFD_GETFD = 434, 438
_PR_SET_NO_NEW_PRIVS = 38
_SET_MODE_FILTER, _FLAG_NEW_LISTENER = 1, 8
_LOAD_WORD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ASK, _ALLOW = 0x7FC00000, 0x7FFF0000
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_CONTINUE = 1  # the kernel carries out the call as it was made
_REQUEST = struct.Struct("=QI4xi12xi4xQI28x")  # ID, thread, call, and its arguments: socket, address, length
_RESPONSE = struct.Struct("=QqiI")  # ID, result, negated errno, flags
_SOCKADDR_IN, _SOCKADDR_IN6 = 16, 28  # their sizes


@cache
def unavailable() -> str:
    """Why programs cannot be moved on this machine. Empty if they can."""
    if sys.platform != "linux" or platform.machine() not in _MACHINES:
        return "that needs Linux on x86-64 or arm64"
    with suppress(OSError):
        if int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text()) > 1:
            return "kernel.yama.ptrace_scope forbids it"
    try:
        with socket.socket() as sock:
            _duplicate(os.getpid(), sock.fileno()).close()
        with ThreadPoolExecutor(1) as thread:
            os.close(thread.submit(_filter_this_thread).result())
    except OSError as error:
        return f"the kernel or the container refuses it: {error.strerror}"
    return ""


def start_moved(start: Callable[[], T], choose: PortChooser, choose_peer: PortChooser | None = None) -> T:
    """Calls `start`. Whatever processes that starts get their ports from `choose`, which runs on another thread.

    `choose_peer` gives the ports that they connect to.
    """
    # A filter stays with its thread for good, and is inherited. So one thread is made for it, and ends at once.
    with ThreadPoolExecutor(1) as thread:
        listener = thread.submit(_filter_this_thread, connects=choose_peer is not None).result()
        threading.Thread(target=_answer, args=(listener, choose, choose_peer), name="binds", daemon=True).start()
        return thread.submit(start).result()


def _libc(function: str, *arguments: int) -> int:
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*map(ctypes.c_long, arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _filter_this_thread(*, connects: bool = False) -> int:
    """Returns the file descriptor on which the kernel asks."""
    architecture, seccomp, bind, connect = _MACHINES[platform.machine()]
    steps = [  # each is an operation, how many steps to skip if true and if false, and an operand
        (_LOAD_WORD, 0, 0, 4),  # seccomp_data.arch
        (_JUMP_IF_EQUAL, 0, 4, architecture),
        (_LOAD_WORD, 0, 0, 0),  # seccomp_data.nr
        (_JUMP_IF_EQUAL, 1, 0, bind),
        (_JUMP_IF_EQUAL, 0, 1, connect if connects else bind),
        (_RETURN, 0, 0, _ASK),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("@HP", len(steps), ctypes.addressof(code)))
    _libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    return _libc("syscall", seccomp, _SET_MODE_FILTER, _FLAG_NEW_LISTENER, ctypes.addressof(program))


def _answer(listener: int, choose: PortChooser, choose_peer: PortChooser | None) -> None:
    """Until the last process with the filter has gone."""
    import fcntl  # Windows lacks it, and must be able to import this package

    connect = _MACHINES[platform.machine()][3]
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    while poll.poll()[0][1] & select.POLLIN:
        request = bytearray(_REQUEST.size)
        with suppress(OSError):  # the caller was killed or interrupted meanwhile
            fcntl.ioctl(listener, _RECEIVE, request)
            request_id, thread, call, *arguments = _REQUEST.unpack(request)
            error = None
            with suppress(OSError):  # a process that cannot be inspected gets the port that it asked for
                if choose_peer and call == connect:
                    error = _call_in_its_place(_connect, choose_peer, thread, *arguments)
                else:
                    error = _call_in_its_place(_bind, choose, thread, *arguments)
            response = _RESPONSE.pack(request_id, 0, -(error or 0), _CONTINUE if error is None else 0)
            fcntl.ioctl(listener, _SEND, response)
    os.close(listener)


def _call_in_its_place(
    call: Callable[[socket.socket, str, int], int], choose: PortChooser, thread: int, fd: int, pointer: int, length: int
) -> int | None:
    """The call's errno, or 0. None if the port stays as it is."""
    if length < _SOCKADDR_IN or pointer > sys.maxsize:
        return None
    with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
        address = os.pread(memory.fileno(), min(length, _SOCKADDR_IN6), pointer).ljust(_SOCKADDR_IN6, b"\0")
    family, port = int.from_bytes(address[:2], sys.byteorder), int.from_bytes(address[2:4])
    if family not in (socket.AF_INET, socket.AF_INET6) or not port:
        return None
    host = socket.inet_ntop(family, address[4:8] if family == socket.AF_INET else address[8:24])
    if (chosen := choose(host, port)) == port:
        return None
    process = re.findall(rb"(?m)^Tgid:\s*(\d+)", Path(f"/proc/{thread}/status").read_bytes())[0]
    with _duplicate(int(process), fd) as sock:
        return call(sock, host, chosen) if sock.family == family else None


def _bind(sock: socket.socket, host: str, port: int) -> int:
    try:
        # A signal can interrupt the call after the socket was bound here, and the program then repeats it.
        if not sock.getsockname()[1]:
            sock.bind((host, port))
    except OSError as error:
        return error.errno or errno.EINVAL
    return 0


def _connect(sock: socket.socket, host: str, port: int) -> int:
    error = sock.connect_ex((host, port))
    return 0 if error == errno.EISCONN else error  # the call was interrupted and repeated, as above


def _duplicate(process: int, fd: int) -> socket.socket:
    with ExitStack() as stack:
        handle = _libc("syscall", _PIDFD_OPEN, process, 0)
        stack.callback(os.close, handle)
        duplicate = _libc("syscall", _PIDFD_GETFD, handle, fd, 0)
        stack.callback(os.close, duplicate)
        # Python makes a socket non-blocking if a default timeout is set, and the program's own would change with it.
        stack.callback(os.set_blocking, duplicate, os.get_blocking(duplicate))
        return socket.socket(fileno=os.dup(duplicate))
