"""Runs kube-scheduler for its election, and moves the label role=leader here as soon as it logs that it has won.

Arguments: this pod's name, and the scheduler's configuration. Standard library only.
"""

import http.client
import json
import os
import signal
import ssl
import subprocess
import sys
from pathlib import Path

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
POD, CONFIG = sys.argv[1:]
ELECTION = json.loads(CONFIG)["leaderElection"]
CONTEXT = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")
api = http.client.HTTPSConnection(os.environ["KUBERNETES_SERVICE_HOST"], context=CONTEXT, timeout=10)


def call(method, path, body=None):
    token = (ACCOUNT / "token").read_text()
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/merge-patch+json"}
    api.request(method, f"/api/v1/namespaces/{ELECTION['resourceNamespace']}/pods{path}", body, headers)
    return json.load(api.getresponse())


def label(pod, role):
    call("PATCH", f"/{pod}", json.dumps({"metadata": {"labels": {"role": role}}}))


def take_label():
    # This pod first. The other order would empty the Service, and kube-proxy would then wait a second.
    label(POD, "leader")
    for pod in call("GET", f"?labelSelector=role=leader,cluster-name={ELECTION['resourceName']}")["items"]:
        if pod["metadata"]["name"] != POD:
            label(pod["metadata"]["name"], None)


signal.signal(signal.SIGTERM, lambda *_: sys.exit())
label(POD, None)  # which also opens the connection ahead of need
Path("/tmp/scheduler.json").write_text(CONFIG)
command = ["kube-scheduler", "--config", "/tmp/scheduler.json", "--secure-port", "0"]
for line in subprocess.Popen(command, stderr=subprocess.PIPE, text=True).stderr:
    if "successfully acquired lease" in line.lower():
        take_label()
    print(line, end="")
