"""Stock servers as a group's app, and stock clients in a pod. The programs are in programs/stock/."""

import json
import shutil
import time
from collections import Counter
from functools import partial
from pathlib import Path

from tests.support.waiting import wait_for

IMAGE = "tenure-stock:dev"  # from `hack/images stock`
PROGRAMS = Path(__file__).parent / "programs/stock"
PORTS = [
    {"name": "http", "port": 80, "targetPort": 8080, "appProtocol": "http"},
    {"name": "grpc", "port": 81, "targetPort": 8081, "appProtocol": "grpc"},
]
SERVICE_PORTS = [{"name": port["name"], "port": port["port"], "targetPort": f"gate-{port['name']}"} for port in PORTS]


class Stock:
    """Its files are removed when the `with` block ends."""

    def __init__(self, world):
        self._world, self._folder = world, world.cluster.shared / f"{world.namespace}-stock"
        self._services = ()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        shutil.rmtree(self._folder, ignore_errors=True)

    def _pod(self, program, folder, *arguments):
        (path := self._folder / folder).mkdir(parents=True)
        path.chmod(0o777)
        container = {
            "image": IMAGE,
            "command": ["python3", "-c", (PROGRAMS / program).read_text(), *arguments],
            "resources": {"requests": {"cpu": "1m"}},
            "volumeMounts": [{"name": folder, "mountPath": f"/{folder}"}],
        }
        return container, [{"name": folder, "hostPath": {"path": str(path)}}]

    def start_servers(self):
        container, volumes = self._pod("servers.py", "runs")
        self._world.workload(container=container, volumes=volumes)

    def start_clients(self, *services):
        """On one node, as a DaemonSet, which a drain leaves alone."""
        world, self._services, labels = self._world, services, {"app": "clients"}
        container, volumes = self._pod("clients.py", "control", *(f"{s}={world.address(s)[0]}" for s in services))
        pod = {"containers": [container | {"name": "clients"}], "volumes": volumes}
        pod["nodeSelector"] = {"kubernetes.io/hostname": world.cluster.nodes[0]}
        template = {"metadata": {"labels": labels}, "spec": pod}
        spec = {"selector": {"matchLabels": labels}, "template": template}
        for service in services:
            asked = partial(world.cluster.get, world.cluster.nodes[0], *world.address(service))
            wait_for(lambda asked=asked: asked(f"/before-{time.time()}"), f"a route to {service}", 30)
        world.apply({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "clients"}, "spec": spec})
        wait_for((self._folder / "control/report.json").exists, "the clients to start", 60)

    def report(self):
        return json.loads((self._folder / "control/report.json").read_text())

    def reach(self, pod):
        def reached():
            report = self.report()
            quick = [f"{name}@{service}" for name in ("urllib3", "grpcio", "websocket") for service in self._services]
            return all(report["latest"].get(client) == pod for client in quick) or len(report["failures"]) >= 100

        wait_for(reached, f"all clients to reach {pod}", 30, 0.1)

    def add_slow_requests(self):
        (self._folder / "control/slow").touch()

    def stop_clients(self):
        (self._folder / "control/stop").touch()
        return wait_for(lambda: (report := self.report())["done"] and report, "the clients to stop", 30, 0.1)

    def runs(self):
        """How often each request reached an app, and each pair of a pod and a `Tenure-Token` that it saw."""
        counts, tokens = Counter(), set()
        for log in (self._folder / "runs").iterdir():
            for name, token in map(str.split, log.read_text().split("\n")[:-1]):
                counts[name] += 1
                if token != "-":
                    tokens.add((log.name, token))
        return counts, tokens
