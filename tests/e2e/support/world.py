"""One scenario's namespace: its groups, workloads and clients, and a record of all that happened in it."""

import contextlib
import json
import os
import re
import secrets
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import yaml

from tenure.common import names
from tests.e2e.support import promises
from tests.e2e.support.cluster import ROOT, RUN_LABEL, run
from tests.e2e.support.history import History
from tests.e2e.support.kube import UNREACHABLE, Kube, condition, is_ready, rolled_out
from tests.e2e.support.load import Load
from tests.support.waiting import wait_for

APP = (Path(__file__).parent / "programs/app.py").read_text()
APP_IMAGE = "python:3.11-slim"
SERVERS_IMAGE = "tenure-servers:dev"
HTTP = {"name": "http", "port": 80, "targetPort": 8080}
DEFAULT_LEASES = {"Raft": 2, "ZooKeeper": 4}


class Leader(NamedTuple):
    pod: str
    token: int
    node: str
    address: str


def _containers(pod):
    status = pod.get("status", {})
    return status.get("initContainerStatuses", []) + status.get("containerStatuses", [])


class World:
    """`pods`, `groups` and `slices` are watch histories: `.now` is the present, with no API call."""

    def __init__(self, cluster, backend, title):
        self.cluster, self.backend, self.title = cluster, backend, re.sub(r"\W+", "-", title).strip("-")
        self.namespace = f"e2e-{secrets.token_hex(3)}"
        self.kube = Kube(self.namespace)
        self.kube.create("Namespace", self.namespace, {"labels": {RUN_LABEL: os.environ.get("E2E_RUN", "local")}})
        self._logs = cluster.shared / self.namespace
        self._logs.mkdir()
        self._logs.chmod(0o777)
        self._loads = []
        # Beginnings of violations that a test causes on purpose, such as by writing the label itself.
        self.expected_violations = ()
        self.pods = History(self.kube, "Pod")
        self.groups = History(self.kube, "LeadershipGroup")
        self.slices = History(self.kube, "EndpointSlice")

    @property
    def default_lease(self):
        return DEFAULT_LEASES[self.backend]

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("--namespace", self.namespace, *arguments, **options)

    def apply(self, *bodies, **options):
        return self.kubectl("apply", "-f", "-", stdin=yaml.safe_dump_all(bodies), **options)

    def tenure(self, *arguments, **options):
        return run([sys.executable, "-m", "tenure", *arguments, "-n", self.namespace], **options)

    def group(self, name="app", **spec):
        """A LeadershipGroup with the port 80. Its ensemble has three nodes in a disruptive test, else one.

        With `ensemble=None` it names none, and so gets the chart's shared one.
        """
        spec.setdefault("ports", [HTTP])
        if spec.get("ensemble", {}) is None:
            del spec["ensemble"]
        elif "ensembleRef" not in spec:
            replicas = 3 if self.cluster.may_disrupt else 1
            spec["ensemble"] = {"backend": self.backend, "replicas": replicas, **spec.get("ensemble", {})}
        return self.kube.create("LeadershipGroup", name, spec=spec)

    def template(self, group="app", name=None, annotations=None, env=None, container=None, log=True, **pod):
        """A pod template of the test app, spread over the nodes. With `log=False` it meets `restricted`."""
        labels = {"app": name or group}
        variables = {"GROUP": group, **({"LOG": "/log/$(POD)"} if log else {}), **(env or {})}
        app = {
            "name": "app",
            "image": APP_IMAGE,
            "command": ["python3", "-ISc", APP],
            "ports": [{"name": "http", "containerPort": 8080}, {"name": "admin", "containerPort": 8081}],
            "env": [
                {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
                *({"name": key, "value": value} for key, value in variables.items()),
            ],
            "resources": {"requests": {"cpu": "1m", "memory": "16Mi"}, "limits": {"cpu": "1", "memory": "128Mi"}},
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            "volumeMounts": [{"name": "log", "mountPath": "/log"}] if log else [],
        }
        spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
        spec = {
            "containers": [app | (container or {})],
            "securityContext": {"runAsNonRoot": True, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}},
            "topologySpreadConstraints": [{**spread, "labelSelector": {"matchLabels": labels}}],
            "volumes": [{"name": "log", "hostPath": {"path": str(self._logs)}}] if log else [],
        }
        metadata = {"labels": {**labels, names.GROUP_LABEL: group}, "annotations": annotations or {}}
        return {"metadata": metadata, "spec": spec | pod}

    def workload(self, group="app", name=None, replicas=3, kind="Deployment", spec=None, **template):
        """A Deployment or StatefulSet of the test app, named like the group. It does not wait."""
        name = name or group
        base = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}}
        if kind == "StatefulSet":
            base |= {"serviceName": name, "podManagementPolicy": "Parallel"}
        base["template"] = self.template(group, name, **template)
        return self.kube.create(kind, name, spec=base | (spec or {}))

    def service(self, name="mine", group="app", target="gate-http", role=names.LEADER, **spec):
        """A Service as a user writes it, with a role in its selector."""
        selector = {names.GROUP_LABEL: group, "tenure.dev/role": role}
        ports = [{"name": "http", "port": 80, "targetPort": target}]
        self.kube.create("Service", name, spec={"selector": selector, "ports": ports, **spec})
        self.cluster.wait_for_route(*self.address(name))

    def start(self, name="app", replicas=3, **spec):
        """A group and its Deployment. Returns the leader, once every member could take over."""
        self.group(name, **spec)
        self.workload(name, replicas=replicas)
        self.wait_for_members(replicas, name)
        return self.leader(name)

    def status(self, group="app"):
        return self.groups.now.get(group, {}).get("status", {})

    def members(self, group="app"):
        """The group's pods by name."""
        pods = self.pods.now.items()
        return {name: pod for name, pod in pods if pod["metadata"].get("labels", {}).get(names.GROUP_LABEL) == group}

    def ensemble_pods(self, ensemble="app"):
        pods = self.pods.now.items()
        return {n: pod for n, pod in pods if pod["metadata"].get("labels", {}).get(names.ENSEMBLE_LABEL) == ensemble}

    def labelled(self, group="app", election="main", role=names.LEADER):
        label = names.role_label(election)
        return [name for name, pod in self.members(group).items() if pod["metadata"]["labels"].get(label) == role]

    def wait_for_members(self, count, group="app", timeout=120):
        """Until the group has just that many pods, all Ready and in its status, and its ensemble's are Ready."""

        def joined():
            self._fail_on_crash_loops()
            pods, listed = self.members(group), {member["name"] for member in self.status(group).get("members", [])}
            ready = all(map(is_ready, [*pods.values(), *self.ensemble_pods(group).values()]))
            return len(pods) == count and listed == set(pods) and ready

        wait_for(joined, f"{count} members of {group}", timeout)

    def _fail_on_crash_loops(self):
        """Waiting for these would only use up the timeout. The test app may be killed on purpose."""
        for name, pod in self.pods.now.items():
            for container in _containers(pod):
                last = container.get("lastState", {}).get("terminated", {})
                crashed = last.get("exitCode") in (1, 2) and container["restartCount"] >= 2
                assert not crashed or container["name"] == "app", f"{name}/{container['name']} keeps crashing"

    def wait_for_rollout(self, name="app", kind="Deployment", timeout=120):
        wait_for(lambda: rolled_out(self.kube.get(kind, name)), f"the rollout of {name}", timeout, 0.2)

    def leader(self, group="app", election="main", after=None, timeout=60):
        """Waits until status and the label agree on a leader, with a larger token than the Leader `after`."""

        def agreed():
            state = next((e for e in self.status(group).get("elections", []) if e["name"] == election), {})
            name, pod = state.get("leader"), self.pods.now.get(state.get("leader"))
            if pod and self.labelled(group, election) == [name] and (not after or int(state["token"]) > after.token):
                return Leader(name, int(state["token"]), pod["spec"]["nodeName"], pod["status"]["podIP"])

        return wait_for(agreed, f"a leader of {group}/{election}" + (f" after {after}" if after else ""), timeout)

    def condition(self, kind, status, name="app", of="LeadershipGroup", saying="", timeout=60):
        """Waits until that condition has that status ("True" or "False") and text in its message, and returns it."""

        def reached():
            found = condition(self.groups.now.get(name) if of == "LeadershipGroup" else self.kube.get(of, name), kind)
            return found.get("status") == status and saying in found.get("message", "") and found

        return wait_for(reached, f"{kind}={status} saying {saying!r} on {name}", timeout, 0.1)

    def address(self, service, port=80):
        return wait_for(lambda: self.kube.get("Service", service), service, 30, 0.1)["spec"]["clusterIP"], port

    def load(self, *targets, **options):
        """Starts clients on every node: see `Load`. A target is a Service's name, or (Service or address, port)."""
        found = {}
        for target in targets or ["app-leader"]:
            host, port = (target, 80) if isinstance(target, str) else target
            found[host if port == 80 else f"{host}:{port}"] = (
                (host, port) if host[0].isdigit() else self.address(host, port)
            )
        self._loads.append(Load(self.cluster, found, **options))
        return self._loads[-1]

    def tell(self, pod, path, port=8080):
        """One GET straight to a pod from its own node, such as /exit or /hang. It needs no API server."""
        body = self.pods.now[pod]
        return self.cluster.get(body["spec"]["nodeName"], body["status"]["podIP"], port, path)

    def served(self):
        """The entries of every test app's log, oldest first: see programs/app.py."""
        lines = (line for log in self._logs.iterdir() for line in log.read_text().split("\n")[:-1])
        return sorted(map(json.loads, lines), key=lambda entry: entry["time"])

    def check_promises(self):
        for load in self._loads:
            load.stop(wait=False)
        served = self.served()

        def broken():
            found = promises.violations(self.groups.moments[:], self.pods.moments[:], self.slices.moments[:], served)
            return [violation for violation in found if not violation.startswith(self.expected_violations)]

        # The last tenure may not have reached the status yet.
        with contextlib.suppress(AssertionError):
            wait_for(lambda: not broken(), "the promises", 10, 0.5)
        assert not broken(), "\n".join(broken())

    def save_evidence(self):
        """Writes objects, logs and results to out/e2e/<test>/."""
        folder = ROOT / "out/e2e" / self.title
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(self._logs, folder / "served")
        statuses = [{m.time: {name: g.get("status") for name, g in m.objects.items()}} for m in self.groups.moments]
        files = {"status-history.jsonl": "\n".join(map(json.dumps, statuses))}
        slices = [{m.time: {name: s.get("endpoints") for name, s in m.objects.items()}} for m in self.slices.moments]
        files["slice-history.jsonl"] = "\n".join(map(json.dumps, slices))
        files["clients.txt"] = "\n".join(str(result) for load in self._loads for result in load.select())
        files["objects.txt"] = self.kubectl("get", "pods,svc,endpointslices,pvc,events", "-owide", check=False).stdout
        files["resources.yaml"] = self.kubectl("get", "leadershipgroups,ensembles", "-oyaml", check=False).stdout
        for name, pod in self.pods.now.items():
            for container in _containers(pod):
                for previous in [None, "true"][: 1 + bool(container["restartCount"])]:
                    with contextlib.suppress(*UNREACHABLE):
                        log = self.kube.logs(name, container["name"], previous)
                        files[f"{name}.{container['name']}{'.previous' if previous else ''}.log"] = log
        files |= {f"operator.{name}.log": log for name, log in self.cluster.operator_logs().items()}
        for name, text in files.items():
            (folder / name).write_text(text)
        print(f"Evidence is in {folder}")

    def close(self, failed=False):
        """Checks the promises, then removes the namespace."""
        try:
            if self.cluster.may_disrupt:
                self.cluster.start("control")
            self.check_promises()
        except BaseException:
            failed = True
            raise
        finally:
            for history in (self.pods, self.groups, self.slices):
                history.stop()
            try:
                if failed:
                    self.save_evidence()
            finally:
                self.cluster.remove_namespace(self.namespace)
                shutil.rmtree(self._logs, ignore_errors=True)
