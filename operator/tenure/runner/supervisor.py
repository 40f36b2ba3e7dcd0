"""Starts the command for each period of leadership, and has its whole tree dead before the period's deadline."""

import json
import logging
import math
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from tenure.client.errors import Error
from tenure.client.transport import AgentEndpoint, target
from tenure.client.watcher import ANSWER_TIMEOUT, POLLS_PER_ANSWER, RETRY, ElectionWatcher, LeadingPeriod
from tenure.common.clock import now
from tenure.common.names import DEFAULT_ELECTION
from tenure.common.runner_protocol import stop_times
from tenure.runner import processes, reaper
from tenure.runner.processes import ProcessTable
from tenure.runner.tree import SWEEP_PAUSE

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
PASSED_SIGNALS = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


class Reaper:
    """One run of the command, through a process of `reaper.py`."""

    def __init__(self, command: Sequence[str], token: int, changed: Callable[[], None]) -> None:
        self.stopping = self.exited_itself = self.killed = self.dead = False
        self.status = 128 + signal.SIGKILL
        self._changed = changed
        self._earlier_children = ProcessTable().descendants(os.getpid())  # of a shell that exec'd this process
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", reaper.__name__, str(theirs.fileno()), *command],
                env={**os.environ, "TENURE_TOKEN": str(token)},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # a kill of this process's group must leave the reaper to do its work
            )
        threading.Thread(target=self._watch, daemon=True).start()

    def tell(self, kind: str, **fields: object) -> None:
        with suppress(OSError):
            self._socket.send(json.dumps({"type": kind, **fields}).encode() + b"\n", socket.MSG_DONTWAIT)

    def _watch(self) -> None:
        with self._socket, self._socket.makefile("rb") as lines, suppress(OSError):
            for message in map(json.loads, lines):
                if message["type"] == "stopping":
                    self.stopping, self.exited_itself = True, message["exited"]
                else:
                    self.status, self.killed = message["status"], message["killed"]
                self._changed()
        if self._process.wait():  # it was killed, so its orphans are now this process's
            self.exited_itself |= not self.stopping
            while orphans := ProcessTable().descendants(os.getpid(), but=self._earlier_children):
                processes.send(orphans, signal.SIGKILL)
                time.sleep(SWEEP_PAUSE)
                for pid in orphans:
                    with suppress(ChildProcessError):
                        os.waitpid(pid, os.WNOHANG)
        self.stopping = self.dead = True
        self._changed()


class Supervisor:
    """The main loop of `tenure run`. Signals and news from other threads all reach it through one queue."""

    def __init__(self, agent: AgentEndpoint, election: str, command: Sequence[str], grace: float) -> None:
        self._agent, self._election, self._command, self._grace = agent, election, command, grace
        self._events: queue.SimpleQueue[int] = queue.SimpleQueue()  # a signal's number, or 0 for any other news
        self._stop_signal = 0

    def run(self) -> int:
        """Until the command exits by itself or this process is told to stop. Returns the exit status.

        Raises ValueError if the agent refuses the election's name.
        """
        processes.adopt_orphans()
        for signum in (*STOP_SIGNALS, *PASSED_SIGNALS):
            signal.signal(signum, lambda number, _: self._events.put(number))
        with closing(ElectionWatcher(self._agent, self._election)) as watcher, watcher.observed(self._wake):
            if self._election != DEFAULT_ELECTION:
                watcher.register()
            log.info("waiting to lead %s", self._election)
            spent_deadline = 0.0  # the deadline that stopped the last run; the next run needs a later one
            while not self._stop_signal:
                if watcher.refusal:
                    raise ValueError(watcher.refusal)
                if watcher.deadline == spent_deadline or (period := watcher.use(timeout=0)) is None:
                    self._next_event(math.inf)
                    continue
                try:
                    status, spent_deadline = self._run_once(watcher, period)
                finally:
                    watcher.release(period)
                if status is not None:
                    return status
        return 0

    def _wake(self) -> None:
        self._events.put(0)

    def _next_event(self, until: float) -> int:
        with suppress(queue.Empty):
            event = self._events.get(timeout=None if until == math.inf else max(until - now(), 0))
            if event in STOP_SIGNALS:
                self._stop_signal = event
            return event
        return 0

    def _run_once(self, watcher: ElectionWatcher, period: LeadingPeriod) -> tuple[int | None, float]:
        """Returns the status to exit with, if any, and the period's deadline when the tree was told to stop."""
        log.info("leading with token %d: starting %s", period.token, self._command[0])
        # Nothing is logged while the tree lives: a write to a full pipe would block past the deadline.
        tree, longest = Reaper(self._command, period.token, self._wake), 0.0
        while not (tree.stopping or self._stop_signal) and period.live:
            longest = max(longest, period.deadline - now())
            self._pass_deadline(tree, period, longest)
            if (event := self._next_event(period.deadline)) in PASSED_SIGNALS:
                tree.tell("signal", number=event)
        deadline = period.deadline
        tree.tell("stop", number=self._stop_signal or signal.SIGTERM, grace=self._grace)
        threading.Thread(target=self._extend_while_stopping, args=(watcher, period, tree), daemon=True).start()
        while not tree.dead:
            self._pass_deadline(tree, period, longest)
            self._next_event(math.inf)
        own_status = tree.status if tree.exited_itself else None
        if own_status is None and not self._stop_signal:
            log.info("the tenure with token %d is ending: stopped %s", period.token, self._command[0])
        if tree.killed:
            log.warning("%s did not stop in time and was killed", self._command[0])
        if own_status:  # let a member whose command may work take over
            with suppress(Error):
                self._agent.request(
                    "POST", target("resign", self._election, token=period.token), timeout=ANSWER_TIMEOUT
                )
        return (tree.status if self._stop_signal else own_status), deadline

    def _pass_deadline(self, tree: Reaper, period: LeadingPeriod, longest: float) -> None:
        """`longest` is the longest time that one answer has granted."""
        stop_at, kill_at = stop_times(period.deadline, longest)
        tree.tell("extend", stop_at=stop_at, kill_at=kill_at)

    def _extend_while_stopping(self, watcher: ElectionWatcher, period: LeadingPeriod, tree: Reaper) -> None:
        """Keeps a planned handover waiting through the grace. On a thread, since a request may hang."""
        while not tree.dead and now() < period.deadline:
            extended = period.ended and watcher.extend(period)  # until it has ended, the watcher renews it
            self._wake()
            time.sleep(max((period.deadline - now()) / POLLS_PER_ANSWER, 0.01) if extended else RETRY)
