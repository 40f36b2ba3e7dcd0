"""Runs the commands of docs/tutorial.md, and compares what they print with what the page shows."""

import os
import re
import shutil

import pytest

from tests.e2e.support.cluster import ROOT, run
from tests.e2e.support.quickstart import GROUP
from tests.e2e.test_quickstart import assert_only_the_labelled_pod_answers
from tests.support.waiting import wait_for

STEP = re.compile(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
POD = re.compile(r"\b(hello|web)-[a-z0-9]{5,10}-[a-z0-9]{5}\b")
# A reader would run these again if the cluster had not caught up yet.
READ_ONLY = ("kubectl get", "kubectl exec")


def shape(output):
    """The lines of an output, without what differs from one run, or one version of kubectl, to the next."""
    output = POD.sub(r"\1-POD", output)
    output = re.sub(r"\b\d{13}\b", "TOKEN", output)
    output = re.sub(r"\b(\d+[ms])+\b", "AGE", output)
    output = re.sub(r"deleted from \S+ namespace", "deleted", output)
    return sorted(line.split() for line in output.splitlines() if line.strip())


class Terminal:
    """The reader's shell, whose current namespace is the test's."""

    def __init__(self, world, folder):
        self._world = world
        kubeconfig = shutil.copy(os.environ["KUBECONFIG"], folder)
        self._exports = f"export KUBECONFIG='{kubeconfig}'\n"
        self._run(f"kubectl config set-context --current --namespace {world.namespace}")

    def _run(self, command, check=True):
        return run(["bash", "-euc", self._exports + command], check=check, timeout=200)

    def follow(self, command, expected):
        if command.startswith("export "):
            self._exports += command
            return
        repeatable, attempts = command.startswith(READ_ONLY), []

        def as_shown():
            done = self._run(command, check=not repeatable)
            attempts.append(done)
            matches = done.returncode == 0 and shape(done.stdout) == shape(expected)
            # Where the page shows a single pod, it is the leader.
            if matches and repeatable and len(pods := list(POD.finditer(done.stdout))) == 1:
                return pods[0][0] == self._world.leader(GROUP).pod
            return matches

        try:
            wait_for(as_shown, f"the output that the page shows:\n{expected}", 60 if repeatable else 0, 0.5)
        finally:
            print(f"$ {command}", *(done.stdout + done.stderr for done in attempts[-1:]), sep="")


@pytest.mark.backends("Raft")
def test_each_command_of_the_tutorial_prints_what_the_page_shows(world, tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text()
    first_look, rest = page.split("## 5. ")
    terminal = Terminal(world, tmp_path)

    for command, expected in STEP.findall(first_look):
        terminal.follow(command, expected)
    first = assert_only_the_labelled_pod_answers(world)
    assert set(world.pods.now) == set(world.members(GROUP)) and not world.kube.list("PersistentVolumeClaim")
    nodes = world.cluster.system.list("Pod", "tenure.dev/ensemble=shared")
    assert len({pod["spec"]["nodeName"] for pod in nodes}) == 3

    for command, expected in STEP.findall(rest):
        terminal.follow(command, expected)
    tokens = [moment.objects.get(GROUP, {}).get("status", {}).get("token", 0) for moment in world.groups.moments]
    assert max(tokens) > first.token
    assert world.labelled("web") == [world.status("web")["leader"]]
    assert world.kube.get("LeadershipGroup", GROUP) is None
