"""Clients on the nodes, and what they saw. All times are `time.time()`: the hosts share one clock."""

import itertools
import json
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support.waiting import wait_for

CLIENT = (Path(__file__).parent / "programs/client.py").read_text()


@dataclass(frozen=True)
class Result:
    node: str
    target: str
    connection: int | None
    sent: float
    time: float
    pod: str | None
    error: str | None


class Load:
    """`rate` requests a second in all, shared evenly among the nodes and the targets {name: (address, port)}.

    Each request has a new connection. With `keep_alive`, each node holds one per target until it fails.
    """

    def __init__(
        self,
        cluster,
        targets,
        rate=30,
        nodes=None,
        keep_alive=False,
        path="/",
        timeout=10,
        seconds=240,
    ):
        self.targets, self.nodes, self.results = targets, list(nodes or cluster.nodes), []
        self._timeout = timeout
        plan = {"targets": targets, "path": path, "keep_alive": keep_alive, "timeout": timeout, "seconds": seconds}
        plan |= {"interval": len(targets) * len(self.nodes) / rate}
        self._clients = []
        for node in self.nodes:
            command = cluster.command("python", node, "-ISc", CLIENT, json.dumps(plan))
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            reader = threading.Thread(target=self._read, args=(node, process), daemon=True)
            reader.start()
            self._clients.append((process, reader))

    def _read(self, node, process):
        with process.stdout:
            for line in process.stdout:
                self.results.append(Result(node, **json.loads(line)))

    def stop(self, wait=True):
        """Ends the load. With `wait`, every request that was sent has its result by then."""
        clients, self._clients = self._clients, []
        for process, _ in clients:
            process.stdin.close()
            if not wait:
                process.terminate()
        for process, reader in clients:
            status = process.wait(self._timeout + 20)
            reader.join()
            assert status == 0 or not wait, f"a client ended with status {status}"
        return self

    def select(self, since=0, until=float("inf"), target=None, nodes=None):
        """The results of the requests sent in that time, in the order in which they ended."""
        chosen = (r for r in self.results if since <= r.sent < until)
        chosen = (r for r in chosen if target in (None, r.target) and r.node in (nodes or self.nodes))
        return sorted(chosen, key=lambda result: result.time)

    def answers(self, **where):
        return [result for result in self.select(**where) if not result.error]

    def failures(self, **where):
        return [result for result in self.select(**where) if result.error]

    def longest_pause(self, since=0, until=float("inf"), target=None, nodes=None):
        """The longest time between two answers from one target, of those that overlap the period."""
        pauses = []
        for name in [target] if target else self.targets:
            times = [answer.time for answer in self.answers(target=name, nodes=nodes)]
            assert times and times[-1] > since, f"{name} has not answered in that period"
            pauses += [
                after - before for before, after in itertools.pairwise(times) if after > since and before < until
            ]
        return max(pauses)

    def settled(self, pod=None, nodes=None, run=3, timeout=30):
        """Waits until the last `run` requests from each node to each target, all sent from now on, reached `pod`."""
        since = time.time()

        def unsettled():
            recent = self.select(since=since)
            for node, target in itertools.product(nodes or self.nodes, self.targets):
                last = [r for r in recent if (r.node, r.target) == (node, target)][-run:]
                if len(last) < run or any(r.error or pod not in (None, r.pod) for r in last):
                    return f"{node} to {target}: {[r.error or r.pod for r in last]}"

        try:
            wait_for(lambda: not unsettled(), f"all traffic to reach {pod or 'a pod'}", timeout, 0.05)
        except AssertionError as error:
            raise AssertionError(f"{error}; {unsettled()}") from None
        return self
