"""Manifests for `tenure dev`, and a request to the program that its tests run."""

import sys
import urllib.request

import yaml

from tests.support.versions import ROOT

APP = [sys.executable, str(ROOT / "tests/support/laptop_app.py")]
LONG_LEASE = "5m"  # no test outlasts it, so a change of leader never comes from a lease that ran out


def write(folder, *neighbours, **spec):
    group = {"apiVersion": "tenure.dev/v1alpha1", "kind": "LeadershipGroup", "metadata": {"name": "shop"}}
    path = folder / "group.yaml"
    path.write_text(yaml.safe_dump_all([group | {"spec": {"leaseDuration": LONG_LEASE} | spec}, *neighbours]))
    return path


def workload(**container):
    pod = {"metadata": {"labels": {"tenure.dev/group": "shop"}}, "spec": {"containers": [{"name": "app"} | container]}}
    return {"kind": "Deployment", "spec": {"replicas": 2, "template": pod}}


def get(port, path="/"):
    """The member that answered, and its process ID."""
    with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=20) as answer:
        member, pid = answer.read().decode().split()
    return member, int(pid)
