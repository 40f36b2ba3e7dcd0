"""What a chaos run breaks: a group for each back end under load, and the files that it leaves for the checker."""

import dataclasses
import json
import shutil
import threading
import time
from pathlib import Path

from tests.chaos.databases import Databases
from tests.e2e.support.history import History
from tests.e2e.support.kube import is_ready
from tests.e2e.support.load import Load
from tests.e2e.support.world import HTTP, World
from tests.support.waiting import wait_for

APP = (Path(__file__).parent / "app.py").read_text()
MEMBERS = 3
PARSED = {"name": "parsed", "port": 81, "targetPort": 8080, "appProtocol": "http"}
REQUESTS_PER_SECOND = 3  # from each node to each target


class Stage:
    """Groups are named after their back ends. `seconds` bounds the load."""

    def __init__(
        self, cluster, folder, seconds, profile, backends=("Raft", "ZooKeeper"), gate="Proxy", databases=False
    ):
        self.cluster, self.folder, self.profile = cluster, folder, profile
        self._seconds, self._gate, self._with_databases = seconds, gate, databases
        self.databases = None
        self._backends = {backend.lower(): backend for backend in backends}
        self.groups = list(self._backends)
        self.stopped = set()  # hosts
        self._loads, self._log_lock = {}, threading.Lock()

    def __enter__(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        self.world = World(self.cluster, None, f"{self.folder.name}-evidence")
        self._app_logs = self.cluster.shared / self.world.namespace
        self.ensembles = History(self.world.kube, "Ensemble")
        self.operators = History(self.cluster.system, "Pod")
        try:
            self._start()
        except BaseException:
            self.world.save_evidence()
            self.__exit__()
            raise
        return self

    def _start(self):
        world, targets = self.world, {}
        self.note("profile", name=self.profile.name)
        for group, backend in self._backends.items():
            ensemble = {"backend": backend, "replicas": 3}
            world.group(group, ensemble=ensemble, gate=self._gate, ports=[HTTP, PARSED], **self.profile.spec())
            world.workload(group, replicas=MEMBERS, container={"command": ["python3", "-ISc", APP]})
        for group in self.groups:
            world.wait_for_members(MEMBERS, group)
            world.leader(group)
            self.note(
                "group", group=group, lease=world.status(group)["largestLeaseMs"] / 1000, nodes=self.cluster.nodes
            )
            targets[f"{group}-leader"] = world.address(f"{group}-leader")
        if self._with_databases:
            self.databases = Databases(world, self.groups, self._seconds)
        self._load("kept", dict(targets), keep_alive=True)
        parsed = {}
        for group in self.groups if self._gate == "Proxy" else []:
            # Routes soon leave a deposed member. This Service keeps requests coming to its gate.
            ports = [port | {"targetPort": f"gate-{port['name']}"} for port in (HTTP, PARSED)]
            world.kube.create("Service", f"{group}-any", spec={"selector": {"app": group}, "ports": ports})
            targets[f"{group}-any"] = world.address(f"{group}-any")
            parsed |= {f"{group}-{to}:81": world.address(f"{group}-{to}", 81) for to in ("leader", "any")}
        self._load("new", targets)
        if parsed:
            self._load("parsed", parsed, keep_alive=True)
        since = time.time()
        wait_for(lambda: not self.trouble(since), "the groups to serve", 90, 0.25)

    def _load(self, connection, targets, **options):
        rate = REQUESTS_PER_SECOND * len(targets) * len(self.cluster.nodes)
        options |= {"path": f"/{connection}/{{sent}}/{{name}}", "timeout": 3, "seconds": self._seconds}
        self._loads[connection] = Load(self.cluster, targets, rate, **options)

    def __exit__(self, *_):
        world = self.world
        histories = {"pods": world.pods, "groups": world.groups, "slices": world.slices, "operators": self.operators}
        try:
            for load in self._loads.values():
                load.stop(wait=False)
            if self.databases:
                self.databases.stop()
            results = (result for load in self._loads.values() for result in load.results)
            _write(self.folder / "clients.jsonl", map(dataclasses.asdict, results))
            for name, history in histories.items():
                _write(self.folder / f"{name}.jsonl", _changes(history.moments[:]))
            shutil.copytree(self._app_logs, self.folder / "apps")
        finally:
            for history in (*histories.values(), self.ensembles):
                history.stop()
            self.cluster.start("control")
            self.cluster.remove_namespace(world.namespace)
            shutil.rmtree(self._app_logs, ignore_errors=True)

    def note(self, event, **fields):
        """Adds to the fault log."""
        with self._log_lock, (self.folder / "faults.jsonl").open("a") as file:
            print(json.dumps({"event": event, **fields}), file=file)

    def recent(self, group):
        """The last few seconds of the logs of a group's apps, oldest first. It needs no API server."""
        entries = []
        for log in self._app_logs.glob(f"{group}-*"):
            if log.stat().st_mtime > time.time() - 5:
                with log.open("rb") as file:
                    file.seek(max(0, log.stat().st_size - 8192))
                    entries += map(json.loads, file.read().split(b"\n")[1:-1])
        return sorted(entries, key=lambda entry: entry["time"])

    def leader(self, group):
        """(token, pod) of the newest tenure that an app was told of lately, or (0, None). Databases go by status."""
        if group not in self.groups:
            return self.world.status(group).get("token", 0), self.world.status(group).get("leader")
        return max(((e["token"], e["pod"]) for e in self.recent(group) if e.get("isLeader")), default=(0, None))

    def trouble(self, since):
        """Why all is not well yet, going by what happened after `since`. None if it is."""
        operators = self.operators.now.values()
        if len(operators) < 2 or not all(map(is_ready, operators)):
            return "the operators are not all ready"
        for group in self.groups:
            if reason := self._trouble_with_pods(group) or self._trouble_with_service(group, since):
                return f"{group}: {reason}"
        return self.databases and self.databases.trouble(since)

    def _trouble_with_pods(self, group):
        world = self.world
        members, nodes = world.members(group), world.ensemble_pods(group)
        if unready := [name for name, pod in (members | nodes).items() if not is_ready(pod)]:
            return f"{', '.join(unready)} not ready"
        status = self.ensembles.now[group].get("status", {})
        if status.get("serving") != "3/3" or any(c["status"] != "True" for c in status["conditions"]):
            return f"its ensemble has not settled: {[c['message'] for c in status.get('conditions', [])]}"
        listed = world.status(group).get("members", [])
        if len(members) != MEMBERS or {member["name"] for member in listed if member["eligible"]} != set(members):
            return f"not every member can lead: {[member.get('reason') for member in listed]}"

    def _trouble_with_service(self, group, since):
        _, leader = self.leader(group)
        if self.world.labelled(group) != [leader]:
            return f"the label is not on the leader, {leader}"
        if not any(e.get("status") == 204 and e["time"] > since + 1 for e in self.recent(group)):
            return "no append is accepted"
        for load in self._loads.values():
            if f"{group}-leader" not in load.targets:
                continue
            last = {r.node: r for r in load.results[-200:] if r.target == f"{group}-leader" and r.sent > since}
            if unserved := [node for node in load.nodes if node not in last or last[node].pod != leader]:
                return f"clients on {', '.join(unserved)} do not reach {leader}"


def _write(path, entries):
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))


def _changes(moments):
    before = {}
    for moment in moments:
        changed = {name: body for name, body in moment.objects.items() if before.get(name) is not body}
        changed = {name: {key: body[key] for key in body.keys() - {"spec"}} for name, body in changed.items()}
        yield {"time": moment.time, "changed": changed, "gone": sorted(before.keys() - moment.objects.keys())}
        before = moment.objects
