"""The Kubernetes API on plain dicts. It costs far less CPU than a kubectl process for each call."""

import json
import os
import ssl
import tempfile
from base64 import b64decode
from pathlib import Path
from urllib.parse import urlencode

import urllib3
import yaml

_KINDS = {
    "api/v1": "Namespace Node Pod Service Secret ConfigMap Event PersistentVolumeClaim ResourceQuota ServiceAccount",
    "apis/apps/v1": "Deployment StatefulSet ReplicaSet",
    "apis/batch/v1": "Job CronJob",
    "apis/discovery.k8s.io/v1": "EndpointSlice",
    "apis/networking.k8s.io/v1": "NetworkPolicy",
    "apis/policy/v1": "PodDisruptionBudget",
    "apis/storage.k8s.io/v1": "StorageClass",
    "apis/tenure.dev/v1alpha1": "LeadershipGroup Ensemble",
}
_ROOTS = {kind: root for root, kinds in _KINDS.items() for kind in kinds.split()}
_PLURALS = {"NetworkPolicy": "networkpolicies", "StorageClass": "storageclasses"}
_CLUSTER_WIDE = {"Namespace", "Node", "StorageClass"}


class ApiError(Exception):
    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")
        self.status = status


UNREACHABLE = (ApiError, urllib3.exceptions.HTTPError)


def _connect():
    config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
    cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
    context = ssl.create_default_context(cadata=b64decode(cluster["certificate-authority-data"]).decode())
    if "client-key-data" in user:
        with tempfile.NamedTemporaryFile(buffering=0) as pem:
            pem.write(b64decode(user["client-certificate-data"]) + b64decode(user["client-key-data"]))
            context.load_cert_chain(pem.name)
    headers = {"Authorization": f"Bearer {user['token']}"} if "token" in user else {}
    return urllib3.connection_from_url(cluster["server"], ssl_context=context, maxsize=16, headers=headers)


class Kube:
    """Calls in one namespace, or in all of them."""

    def __init__(self, namespace=None):
        self.namespace, self._pool = namespace, _connect()

    def path(self, kind, name=None):
        scope = f"/namespaces/{self.namespace}" if self.namespace and kind not in _CLUSTER_WIDE else ""
        return f"/{_ROOTS[kind]}{scope}/{_PLURALS.get(kind, kind.lower() + 's')}" + (f"/{name}" if name else "")

    def open(self, method, path, body=None, content_type="application/json", timeout=30, **query):
        response = self._pool.urlopen(
            method,
            f"{path}?{urlencode({k: v for k, v in query.items() if v is not None})}",
            body=None if body is None else json.dumps(body),
            headers={**self._pool.headers, "Content-Type": content_type},
            timeout=urllib3.Timeout(connect=3, read=timeout),
            retries=False,
            preload_content=False,
        )
        if response.status >= 400:
            raise ApiError(response.status, response.data.decode())
        return response

    def get(self, kind, name):
        """None if there is no such object."""
        try:
            return self.open("GET", self.path(kind, name)).json()
        except ApiError as error:
            if error.status != 404:
                raise

    def list(self, kind, labels=None):
        return self.open("GET", self.path(kind), labelSelector=labels).json()["items"]

    def create(self, kind, name, metadata=None, dry_run=None, **fields):
        version = _ROOTS[kind].partition("/")[2]
        body = {"apiVersion": version, "kind": kind, "metadata": {"name": name, **(metadata or {})}, **fields}
        return self.open("POST", self.path(kind), body, fieldValidation="Strict", dryRun=dry_run).json()

    def patch(self, kind, name, **fields):
        """A JSON merge patch: None removes a field, and a list replaces a list."""
        return self.open("PATCH", self.path(kind, name), fields, "application/merge-patch+json").json()

    def delete(self, kind, name, grace=None):
        """Does not wait, and does not mind if the object is gone."""
        try:
            self.open("DELETE", self.path(kind, name), gracePeriodSeconds=grace).json()
        except ApiError as error:
            if error.status != 404:
                raise

    def logs(self, pod, container=None, previous=None):
        query = {"container": container, "previous": previous, "tailLines": 2000}
        return self.open("GET", self.path("Pod", pod) + "/log", timeout=5, **query).data.decode()


def condition(body, kind):
    """An object's condition of that type, or {}."""
    return next((c for c in (body or {}).get("status", {}).get("conditions", []) if c["type"] == kind), {})


def is_ready(body):
    return condition(body, "Ready").get("status") == "True" and "deletionTimestamp" not in body["metadata"]


def rolled_out(workload):
    """Whether a Deployment or StatefulSet has just the pods that it wants, all up to date and ready."""
    status = workload.get("status", {})
    counts = {status.get(count, 0) for count in ("replicas", "readyReplicas", "updatedReplicas")}
    return status.get("observedGeneration") == workload["metadata"]["generation"] and counts == {
        workload["spec"]["replicas"]
    }
