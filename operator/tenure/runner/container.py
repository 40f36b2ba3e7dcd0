"""The runner: the first process of an app's container, which starts the container's command and the agent's.

It counts against the app's memory and runs in any image, so it has one thread and imports only the standard library.
It decides nothing. It keeps the deadlines that the agent gave, also when the agent is frozen or gone.
"""

import errno
import math
import os
import signal
import socket
import sys
from collections.abc import Mapping, Sequence

from tenure.common import runner_protocol as protocol
from tenure.common.clock import now
from tenure.runner.link import Link, Message
from tenure.runner.orders import Order
from tenure.runner.output import Output
from tenure.runner.tree import CannotRun, Keeper, ProcessTree

RECONNECT_PAUSE = 0.1
STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGQUIT}
_FAULTS = {signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV, signal.SIGSYS, signal.SIGTRAP}
_OWN = {signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT, signal.SIGCHLD, signal.SIGPIPE}
PASSED_SIGNALS = signal.valid_signals() - _FAULTS - _OWN


class Runner:
    def __init__(self, path: str, command: Sequence[str], environment: Mapping[str, str], *, on_leader: bool) -> None:
        self._path, self._command, self._environment, self._on_leader = path, command, environment, on_leader
        self._start = os.urandom(8).hex()
        self._keeper = Keeper(PASSED_SIGNALS)
        self._link: Link | None = None
        self._connect_at = 0.0
        self._main: ProcessTree | None = None  # the container's own command, while it runs
        self._orders: list[Order] = []
        self._outputs: list[Output] = []
        self._tokens: dict[str, int] = {}  # the highest of each lane
        self._terminating = False  # the pod is, so any signal may be its image's stop signal
        self._exit_with_main = not on_leader
        self._exit_expected = False  # its preStop hook is running
        self._status: int | None = None  # to exit with
        self._last_words = ""

    def run(self) -> int:
        """Returns the container's exit status. Raises CannotRun."""
        if self._on_leader:
            _check_runnable(self._command[0], self._environment)  # say so now, and not on the day of a failover
        while self._status is None:
            self._turn()
        for order in self._orders:
            order.stop(0, signal.SIGKILL)
        self._keeper.wait(0, [])  # a container's end would kill them too, but `tenure dev` has no container
        if self._last_words:
            print(f"tenure: {self._last_words}", file=sys.stderr)
        return self._status

    def _turn(self) -> None:
        if self._link is None and now() >= self._connect_at:
            if self._on_leader and self._main:  # a new agent may count on finding a standby
                self._connect_at = now() + RECONNECT_PAUSE
            else:
                self._connect()
        link = self._link
        reading = [fd for output in self._outputs for fd in output.readers] + ([link.fileno()] if link else [])
        until = min((order.stop_at for order in self._orders if not order.tree), default=math.inf)
        writing = [link.fileno()] if link and link.unsent else []
        signals, readable = self._keeper.wait(until if link else min(until, self._connect_at), reading, writing)
        for signum in signals:
            self._on_signal(signum)
        for output in self._outputs:
            if set(output.readers).intersection(readable):
                output.read()
        self._outputs = [output for output in self._outputs if output.readers]
        if link:
            for message in link.receive() if link.fileno() in readable else ():
                self._obey(link, message)
            link.flush()
        self._settle_main()
        self._settle_orders()
        if link and link.closed:
            self._link, self._connect_at = None, now() + RECONNECT_PAUSE
            for order in self._orders:
                order.stop(math.inf if order.leads else 0, signal.SIGTERM)

    def _connect(self) -> None:
        sock = socket.socket(socket.AF_UNIX)
        sock.setblocking(False)
        if error := sock.connect_ex(self._path):
            sock.close()
            self._connect_at = now() + RECONNECT_PAUSE
            if error != errno.EAGAIN:  # no agent runs, so no gate is open that would have to hear of this start
                self._start_app()
        else:
            self._link = Link(sock)
            self._link.send("hello", version=protocol.VERSION, start=self._start)

    def _start_app(self) -> None:
        if not (self._on_leader or self._main or self._status is not None):
            self._main = ProcessTree(self._command, self._environment)
            self._main.keeps_daemons = True  # they end with the container
            self._keeper.trees.append(self._main)

    def _on_signal(self, signum: int) -> None:
        stops = signum in STOP_SIGNALS or self._terminating
        if self._main:
            self._main.send(signum)
            self._exit_with_main |= stops
        elif stops:
            self._status = 0

    def _obey(self, link: Link, message: Message) -> None:
        order = next((each for each in self._orders if each.link is link and each.id == message.get("id")), None)
        match message["type"]:
            case "welcome":
                self._start_app()
            case "terminating":
                self._terminating = True
            case "run" | "lead":
                self._orders.append(Order(message, link, self._command))
            case "extend" if order:
                order.extend(message)
            case "stop" if order:
                order.stop(message["grace"], getattr(signal, message["signal"], signal.SIGTERM))
            case "expect_exit" if order:
                self._exit_expected = True
            case "exit" if order:
                self._exit_with_main, self._last_words = True, message["reason"]

    def _settle_main(self) -> None:
        if (main := self._main) is None:
            return
        if main.dead:
            self._keeper.trees.remove(main)
            self._main = None
            if self._exit_with_main or (main.exited_itself and not self._exit_expected):
                self._status = main.status
        elif main.out_of_reach:  # the end of the container takes it along
            self._status, self._last_words = 128 + signal.SIGKILL, "a process of the command could not be killed"

    def _settle_orders(self) -> None:
        busy_lanes = set()
        for order in list(self._orders):
            order.expire()
            order.limit_output()
            if not (order.tree or order.over or order.lane in busy_lanes or self._status is not None):
                self._begin(order)
            if order.over:
                self._orders.remove(order)
                if order.tree in self._keeper.trees:
                    self._keeper.trees.remove(order.tree)
                order.report()
            else:
                busy_lanes.add(order.lane)

    def _begin(self, order: Order) -> None:
        if order.leads and not self._on_leader:
            order.error = "was not started, since this container's command runs on every member"
            return
        if order.token is not None:
            if order.token < (highest := self._tokens.get(order.lane, 0)):
                order.error = f"was not started, since its token {order.token} is lower than {highest}"
                return
            self._tokens[order.lane] = order.token
        self._keeper.wake_by(order.stop_at)
        order.start(self._environment)
        if order.output:
            self._outputs.append(order.output)
        if order.tree:
            self._keeper.trees.append(order.tree)
        if order.leads:
            self._main, self._exit_expected = order.tree, False
            if order.error:
                self._status, self._last_words = order.status, order.error


def _check_runnable(program: str, environment: Mapping[str, str]) -> None:
    paths = [program] if "/" in program else [os.path.join(each, program) for each in os.get_exec_path(environment)]
    if not any(os.path.isfile(path) and os.access(path, os.X_OK) for path in paths):
        code = errno.EACCES if any(map(os.path.exists, paths)) else errno.ENOENT
        raise CannotRun(program, OSError(code, os.strerror(code)))
