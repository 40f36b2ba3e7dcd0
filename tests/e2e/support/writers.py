"""Clients on the nodes that write numbered rows to PostgreSQL or Redis, and which acknowledged rows a server lacks."""

import dataclasses
import itertools
import json
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from tests.e2e.support.cluster import run
from tests.support.waiting import wait_for

WRITER = (Path(__file__).parent / "writer.py").read_text()


@dataclass(frozen=True)
class Database:
    """`kind` is "postgresql" or "redis". With no (host, port) as `address`, Redis's `sentinels` name the `master`."""

    kind: str
    address: tuple | None = None
    password: str | None = None
    sentinels: tuple = ()
    master: str = "mymaster"


@dataclass(frozen=True)
class Write:
    """With no `error`, it was acknowledged: by a commit in PostgreSQL, and by `WAIT 1` in Redis."""

    node: str
    target: str
    row: int
    sent: float
    time: float
    error: str | None


class Writers:
    """Each node sends each of {target: Database} up to `rate` rows a second, one after another on a kept connection.

    After a failure, or `timeout` seconds with no answer, it connects again and goes on with the next row.
    """

    def __init__(self, cluster, databases, nodes=None, rate=10, timeout=1, seconds=900):
        self.cluster, self.databases, self.nodes, self.writes = cluster, databases, list(nodes or cluster.nodes), []
        plan = {"databases": {target: dataclasses.asdict(database) for target, database in databases.items()}}
        plan |= {"interval": 1 / rate, "timeout": timeout, "seconds": seconds}
        self._clients = []
        for node in self.nodes:
            command = cluster.command("python", node, "-Ic", WRITER, "write", json.dumps(plan))
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            reader = threading.Thread(target=self._read, args=(node, process), daemon=True)
            reader.start()
            self._clients.append((process, reader))

    def _read(self, node, process):
        with process.stdout:
            for line in process.stdout:
                self.writes.append(Write(node, **json.loads(line)))

    def stop(self):
        clients, self._clients = self._clients, []
        for process, _ in clients:
            process.stdin.close()
        for process, reader in clients:
            assert process.wait(60) == 0, "a writer crashed"
            reader.join()
        return self

    def select(self, target, since=0, nodes=None):
        """The writes sent from then on, in the order in which they ended."""
        chosen = (w for w in self.writes[:] if w.target == target and w.sent >= since)
        return sorted((w for w in chosen if w.node in (nodes or self.nodes)), key=lambda write: write.time)

    def acknowledged(self, target, since=0, nodes=None):
        return [write for write in self.select(target, since, nodes) if not write.error]

    def longest_pause(self, target, since, nodes=None):
        """The longest time between two acknowledgements, of those that end after `since`."""
        times = [write.time for write in self.acknowledged(target, nodes=nodes)]
        return max(after - before for before, after in itertools.pairwise(times) if after > since)

    def settled(self, nodes=None, run=3, timeout=60):
        """Waits until each node's last `run` writes to each target, all sent from now on, were acknowledged."""
        since = time.time()

        def unsettled():
            for node, target in itertools.product(nodes or self.nodes, self.databases):
                last = self.select(target, since, [node])[-run:]
                if len(last) < run or any(write.error for write in last):
                    return f"{node} to {target}: {[write.error for write in last]}"

        try:
            wait_for(lambda: not unsettled(), "writes to be acknowledged", timeout, 0.1)
        except AssertionError as error:
            raise AssertionError(f"{error}; {unsettled()}") from None
        return self

    def rows(self, target, hosts, port=None, node=None):
        """For each host, the set of rows that its server holds, or None if it does not answer `node`."""
        database = self.databases[target]
        port = port or (database.address[1] if database.address else 6379)
        servers = [dataclasses.asdict(database) | {"address": (host, port)} for host in hosts]
        command = self.cluster.command("python", node or self.nodes[0], "-Ic", WRITER, "read", json.dumps(servers))
        return [None if rows is None else set(rows) for rows in json.loads(run(command).stdout)]

    def missing(self, target, host, **where):
        """The writes acknowledged so far that this server lacks. For the leader, they are lost."""
        acknowledged = self.acknowledged(target)
        [rows] = self.rows(target, [host], **where)
        assert rows is not None, f"{target} at {host} cannot be read"
        return [write for write in acknowledged if write.row not in rows]
