"""The commands that the agent has asked for, from the order to the report of their end."""

import math
from collections.abc import Mapping, Sequence

from tenure.common import runner_protocol as protocol
from tenure.common.clock import now
from tenure.runner.link import Link, Message
from tenure.runner.output import Output
from tenure.runner.tree import CannotRun, ProcessTree


class Order:
    """One `run` or `lead`. It waits until the order before it in its lane has no process left."""

    def __init__(self, message: Message, link: Link, own_command: Sequence[str]) -> None:
        self.link = link
        self.id: int = message["id"]
        self.leads: bool = message["type"] == "lead"
        self.lane: str = "" if self.leads else message["lane"]
        self.token: int | None = message.get("token")
        self.argv: Sequence[str] = own_command if self.leads else message["argv"]
        self.tree: ProcessTree | None = None
        self.output: Output | None = None
        self.status: int | None = None
        self.error = ""  # why it was not started, or was cut short
        self._message = message
        self.stop_at = self.kill_at = math.inf
        self.extend(message)

    @property
    def over(self) -> bool:
        return self.tree.dead if self.tree else bool(self.error)

    def extend(self, message: Message) -> None:
        self.stop_at, self.kill_at = message["stop_at"], message["kill_at"]
        if self.tree:
            self.tree.stop_at, self.tree.kill_at = self.stop_at, self.kill_at

    def stop(self, grace: float, signum: int) -> None:
        if self.tree:
            self.tree.stop(grace, signum)
        else:
            self.error = "was called off before it began"

    def expire(self) -> None:
        if not self.tree and now() >= self.stop_at:
            self.error = self.error or protocol.EXPIRED

    def start(self, environment: Mapping[str, str]) -> None:
        self.output = Output() if self._message.get("capture") else None
        stdout, stderr = self.output.writers if self.output else (None, None)
        environment = {**environment, **self._message["variables"]}
        argv = (
            [protocol.expanded(each, environment) for each in self.argv] if self._message.get("expand") else self.argv
        )
        try:
            self.tree = ProcessTree(argv, environment, side=not self.leads, stdout=stdout, stderr=stderr)
        except CannotRun as error:
            self.status, self.error = error.status, str(error)
        else:
            self.tree.stop_at, self.tree.kill_at = self.stop_at, self.kill_at
            self.tree.keeps_daemons = self.output is not None  # a hook may start a server, and a job may not
        finally:
            if self.output:
                self.output.close_writers()

    def limit_output(self) -> None:
        if self.tree and self.output and self.output.size > protocol.MAX_OUTPUT:
            self.error = f"printed more than {protocol.MAX_OUTPUT >> 20} MiB"
            self.tree.stop(0)

    def report(self) -> None:
        if tree := self.tree:
            self.status = tree.status
            if tree.expired:
                self.error = self.error or protocol.EXPIRED
            elif tree.killed and not tree.exited_itself:
                self.error = self.error or "was killed"
            elif tree.status:
                self.error = self.error or f"exited with status {tree.status}"
        printed = {}
        if output := self.output:
            output.read()
            printed = {"stdout": output.stdout.decode(errors="replace"), "tail": output.tail.decode(errors="replace")}
        self.link.send("ended", id=self.id, status=self.status, error=self.error, **printed)
