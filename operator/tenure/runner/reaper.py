"""The process between `tenure run` and its command: `python -m tenure.runner.reaper SOCKET COMMAND...`.

It keeps the command's tree as the injected runner does, and exits only when that is dead. When the socket closes, as
it does if `tenure run` is killed, it kills the tree. It keeps the last deadline also if `tenure run` is frozen.

    tenure run: extend {stop_at, kill_at}, signal {number}, stop {number, grace}
    reaper:     stopping {exited}, ended {status, killed}       `exited`: the command did so by itself
"""

import math
import os
import signal
import socket
import sys

from tenure.common.clock import now
from tenure.runner.link import Link, Message
from tenure.runner.tree import CannotRun, Keeper, ProcessTree


def keep(link: Link, command: list[str]) -> None:
    # `tenure run` may get these signals too, and decides what to do.
    keeper = Keeper([signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
    keeper.wait(math.inf, [link.fileno()])
    orders = link.receive()
    deadlines = [order["stop_at"] for order in orders if order["type"] == "extend"]
    if link.closed or any(order["type"] == "stop" for order in orders) or now() >= max(deadlines, default=0):
        link.send("ended", status=0, killed=False)
        return  # the tenure ended while this process was starting
    keeper.wake_by(deadlines[-1])
    try:
        tree = ProcessTree(command, os.environ)
    except CannotRun as error:
        print(f"Error: {error}", file=sys.stderr)
        link.send("stopping", exited=True)
        link.send("ended", status=error.status, killed=False)
        return
    tree.signals_all, tree.leftover_grace = True, math.inf
    keeper.trees.append(tree)
    told = False
    while not tree.dead:
        for order in orders:
            _obey(tree, order)
        if link.closed:
            tree.stop(0)
        readable = keeper.wait(math.inf, [] if link.closed else [link.fileno()])[1]
        orders = link.receive() if readable else []
        if tree.stopping and not told:
            told = True
            link.send("stopping", exited=tree.exited_itself)
    link.send("ended", status=tree.status, killed=tree.killed)


def _obey(tree: ProcessTree, order: Message) -> None:
    match order["type"]:
        case "extend":
            tree.stop_at, tree.kill_at = order["stop_at"], order["kill_at"]
        case "signal":
            tree.send(order["number"])
        case "stop":
            tree.stop(order["grace"], order["number"])


if __name__ == "__main__":
    keep(Link(socket.socket(fileno=int(sys.argv[1]))), sys.argv[2:])
    os._exit(0)  # at once: the successor is waiting
