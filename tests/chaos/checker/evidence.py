"""A run's files, sorted by group. All times are from one clock, which the hosts share."""

import json
from collections import defaultdict
from dataclasses import dataclass


@dataclass
class Group:
    name: str
    lease: float
    nodes: list
    apps: dict  # {event: its entries in the apps' logs, oldest first}: see tests/chaos/app.py
    clients: list
    # Watch histories, as [(when the watch showed it, which is never early; what it showed)].
    statuses: list
    pods: list
    slices: list


@dataclass
class Evidence:
    groups: list
    faults: list
    drills: list
    rounds: list
    pods: list  # every version of every pod, the operator's too
    profile: str
    databases: list  # see `save` in tests/chaos/databases.py


def _lines(path):
    # A log that was copied while its app ran may end in half a line.
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def _by_event(entries):
    events = defaultdict(list)
    for entry in entries:
        events[entry["event"]].append(entry)
    return events


def _history(changes, belongs):
    now, history = {}, []
    for change in changes:
        now = {name: body for name, body in now.items() if name not in change["gone"]}
        now |= {name: body for name, body in change["changed"].items() if belongs(body["metadata"])}
        history.append((change["time"], now))
    return history


def read(folder):
    log, clients = _by_event(_lines(folder / "faults.jsonl")), _lines(folder / "clients.jsonl")
    apps = sorted((entry for path in (folder / "apps").iterdir() for entry in _lines(path)), key=lambda e: e["time"])
    watches = {kind: _lines(folder / f"{kind}.jsonl") for kind in ("groups", "pods", "slices", "operators")}

    def group(name, lease, nodes):
        def labelled(key, value):
            return lambda metadata: metadata.get("labels", {}).get(key) == value

        groups = _history(watches["groups"], lambda metadata: metadata["name"] == name)
        return Group(
            name,
            lease,
            nodes,
            apps=_by_event(entry for entry in apps if entry["group"] == name),
            clients=[result for result in clients if result["target"].rpartition("-")[0] == name],
            statuses=[(time, now[name].get("status", {})) for time, now in groups if now],
            pods=_history(watches["pods"], labelled("tenure.dev/group", name)),
            slices=_history(watches["slices"], labelled("kubernetes.io/service-name", f"{name}-leader")),
        )

    groups = [group(entry["group"], entry["lease"], entry["nodes"]) for entry in log["group"]]
    pods = [pod for change in watches["pods"] + watches["operators"] for pod in change["changed"].values()]
    databases = [entry for path in folder.glob("databases.jsonl") for entry in _lines(path)]
    return Evidence(groups, log["fault"], log["drill"], log["round"], pods, log["profile"][0]["name"], databases)
