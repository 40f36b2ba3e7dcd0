"""What processes and the machine have used."""

import http.client
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families


def scrape(host, port):
    """A process's metrics, each summed over its labels, and `time`."""
    with closing(http.client.HTTPConnection(host, port, timeout=20)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    found = {"time": time.monotonic()}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            found[sample.name] = found.get(sample.name, 0) + sample.value
    return found


def rate(before, after, name):
    return (after[name] - before[name]) / (after["time"] - before["time"])


def cpu_percent(before, after):
    """Of one core."""
    return 100 * rate(before, after, "process_cpu_seconds_total")


def mib(metrics):
    return metrics["process_resident_memory_bytes"] / 2**20


class Machine:
    """The use of all cores since this was made."""

    def __init__(self):
        self._before = self._ticks()

    @staticmethod
    def _ticks():
        states = "user", "nice", "system", "idle", "iowait", "irq", "softirq", "steal"
        return Counter(dict(zip(states, map(int, Path("/proc/stat").read_text().split()[1:9]), strict=True)))

    def use(self):
        ticks = self._ticks() - self._before
        return {
            "machine_busy_percent": 100 - 100 * (ticks["idle"] + ticks["iowait"]) / ticks.total(),
            "machine_stolen_percent": 100 * ticks["steal"] / ticks.total(),
        }


def raft_costs(before, after):
    """From two scrapes of each node. A follower's figure is the larger of theirs."""
    pairs = sorted(zip(before, after, strict=True), key=lambda pair: pair[1]["tenure_raft_is_leader"])
    *followers, (first, last) = pairs
    return {
        "raft_elections": last["tenure_raft_term"] - first["tenure_raft_term"],
        "commits_a_second": rate(first, last, "tenure_raft_commit_index"),
        "connections": last["tenure_raft_connections"],
        "store_kib": last["tenure_raft_state_bytes"] / 1024,
        "leader_cpu_percent": cpu_percent(first, last),
        "follower_cpu_percent": max(cpu_percent(*pair) for pair in followers),
        "leader_mib": mib(last),
        "follower_mib": max(mib(end) for _, end in followers),
    }
