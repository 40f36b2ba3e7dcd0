"""A command with all that it starts, and the loop of the single-threaded process that keeps such trees."""

import math
import os
import select
import signal
import subprocess
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress

from tenure.common.clock import now
from tenure.runner import processes
from tenure.runner.processes import ProcessTable

CANNOT_RUN, NOT_FOUND = 126, 127  # exit statuses, as in a shell
SWEEP_PAUSE = 0.005  # between looks at a tree that is being killed
LEFTOVER_PAUSE = 0.05  # and at one whose command has exited, while the rest still has time
# Without a handler for SIGCONT, a `select` that was stopped would go on to sleep for all the time that it had left.
_WAKING = signal.SIGCHLD, signal.SIGCONT


class CannotRun(Exception):
    """A command could not be started. The message names it and the cause."""

    def __init__(self, program: str, error: OSError | ValueError) -> None:
        self.status = NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN
        if isinstance(error, FileNotFoundError) and "/" in program and os.path.exists(program):
            cause = "its interpreter is missing; check its #! line, and that it has no CRLF line ends"
        elif isinstance(error, PermissionError) and os.path.isfile(program):
            cause = "it is not executable; a ConfigMap's files need defaultMode: 0755"
        else:
            cause = str(getattr(error, "strerror", error)).lower()
        super().__init__(f"cannot run {program!r}: {cause}")


class ProcessTree:
    """One run of a command. Raises CannotRun.

    A `side` command runs beside the main one, in a session of its own, and its tree is that session. The main command's
    tree is every other descendant of this process. A tree is stopped at `stop_at`, and killed at `kill_at`.
    """

    def __init__(
        self,
        argv: Sequence[str],
        environment: Mapping[str, str],
        *,
        side: bool = False,
        stdout: int | None = None,
        stderr: int | None = None,
    ) -> None:
        self.side = side
        self.stop_at = self.kill_at = math.inf
        self.signals_all = False  # the stop signal goes to all at once; else to the rest when the command has exited
        self.keeps_daemons = False  # what a command that exits by itself leaves behind may live on
        self.leftover_grace = 0.0  # and otherwise gets this long
        self.stopping = self.dead = False
        self.exited_itself = False
        self.expired = False  # a deadline stopped it, and nobody had asked for that
        self.killed = False  # it did not stop in time
        self.out_of_reach = False  # a process has changed its user, so it cannot be killed
        self._grace_ends_at = math.inf
        self._signal = signal.SIGTERM.value
        self._all_signalled = False
        self._seen: list[int] = []  # one that has left the session is known only by this once its parent is dead
        try:
            self._process = subprocess.Popen(
                argv,
                env=environment,
                stdin=subprocess.DEVNULL if side else None,
                stdout=stdout,
                stderr=stderr,
                start_new_session=side,
                preexec_fn=_die_with_parent if side else _become_foreground,
            )
        except (OSError, ValueError) as error:
            raise CannotRun(argv[0], error) from None
        self.pid = self._process.pid

    @property
    def status(self) -> int | None:
        """The command's exit status, as a shell gives it, once it has exited."""
        code = self._process.returncode
        return code if code is None or code >= 0 else 128 - code

    def reaped(self, wait_status: int) -> None:
        self._process.returncode = os.waitstatus_to_exitcode(wait_status)
        if not self.stopping:
            self.exited_itself, self.dead = True, self.keeps_daemons
            self.stop(self.leftover_grace)

    def send(self, signum: int) -> None:
        """To the command alone, as a container runtime would."""
        if self.status is None:
            processes.send([self.pid], signum)

    def stop(self, grace: float, signum: int = signal.SIGTERM) -> None:
        """Sends the signal, unless one has been sent, and has the tree killed after `grace` seconds at the latest."""
        self._grace_ends_at = min(self._grace_ends_at, now() + grace)
        if not self.stopping:
            self.stopping, self._signal = True, signum
            if self.side and not self.dead:
                self._members(())  # while each still has its parent
            if not self.signals_all:
                self.send(signum)

    def advance(self, others: Iterable["ProcessTree"]) -> float:
        """Does what is due, and returns when to call it again at the latest."""
        if not self.stopping:
            if now() < (stop_at := min(self.stop_at, self.kill_at)):
                return stop_at
            self.expired = True
            self.stop(math.inf)
        kill_at = min(self.kill_at, self._grace_ends_at)
        overdue, running = now() >= kill_at, self.status is None
        if self.dead or (running and not overdue and self._all_signalled == self.signals_all):
            return kill_at
        if overdue and running and not self.side:
            processes.send([-self.pid], signal.SIGKILL)  # most of it in one step, however fast it forks
        members = self._members(others)
        self.dead = not (running or members)
        if overdue:
            self.killed |= not self.dead
            self.out_of_reach = not processes.send(members, signal.SIGKILL)
            return now() + SWEEP_PAUSE
        if not self._all_signalled:
            self._all_signalled = True
            processes.send(members, self._signal)
        return min(now() + LEFTOVER_PAUSE, kill_at)

    def _members(self, others: Iterable["ProcessTree"]) -> list[int]:
        table = ProcessTable()
        if self.side:
            self._seen = table.session(self.pid, self._seen)
            return self._seen
        sides = {pid for each in others if each.side for pid in table.session(each.pid, each._seen)}
        return table.descendants(os.getpid(), but=sides)


def _die_with_parent() -> None:
    processes.signal_at_parents_death(signal.SIGKILL)


def _become_foreground() -> None:
    """Runs in the child. Under `tenure dev` the keeper leads no session, and the child stays in the copy's group."""
    _die_with_parent()
    if os.getsid(0) == os.getppid():
        os.setpgid(0, 0)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
        with suppress(OSError):  # there is no terminal
            os.tcsetpgrp(0, os.getpid())
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Keeper:
    """Makes this process the parent of every orphan below it, and waits for whatever its trees need."""

    def __init__(self, caught: Iterable[int]) -> None:
        self.trees: list[ProcessTree] = []
        self._signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for signum in (*caught, *_WAKING):
            signal.signal(signum, lambda *_: None)
        self._timer = processes.WakeTimer()
        self._wake_at = math.inf
        processes.adopt_orphans()

    def wake_by(self, when: float) -> None:
        """Call it with a tree's deadline before starting the tree, in case this process is stopped just then."""
        self._wake_at = min(self._wake_at, when)
        self._timer.set(self._wake_at)

    def wait(
        self, until: float, reading: Collection[int], writing: Collection[int] = ()
    ) -> tuple[list[int], list[int]]:
        """The signals that came and the descriptors that can be read. Returns early if a tree changes or is dead."""
        due = min((tree.advance(self.trees) for tree in self.trees), default=math.inf)
        if any(tree.dead for tree in self.trees):
            until = -math.inf
        self._wake_at = due
        self._timer.set(due)
        wait = max(min(until, due) - now(), 0)
        ready = select.select([self._signals, *reading], writing, [], None if wait == math.inf else wait)[0]
        signals = os.read(self._signals, 256) if self._signals in ready else b""
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                for tree in self.trees:
                    if tree.pid == child[0] and tree.status is None:
                        tree.reaped(child[1])
        return [each for each in signals if each not in _WAKING], [fd for fd in ready if fd != self._signals]
