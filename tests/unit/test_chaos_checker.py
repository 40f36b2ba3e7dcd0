"""The chaos checker passes a faultless history, and each of its checks fails on one change to it.

In the history, a leads with token 1 until it is frozen at 110, and b with token 2 from 112.
"""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

from tests.chaos import checker
from tests.chaos.checker.evidence import Evidence, Group


def pod(name, role, token):
    marks = {"mark.tenure.dev/main": f"{token}:leading"}
    return {"metadata": {"name": name, "labels": {"tenure.dev/role": role}, "annotations": marks}}


class History:
    def __init__(self):
        self.group = Group("raft", 2, ["n1"], defaultdict(list), [], [], [], [])
        self.drill = {"outage": "stop API server", "began": 105, "struck": 110, "ended": 114}
        self.round = {"healed": 115, "ended": 119, "trouble": None}
        self.exit_code = 137
        # Row 3 was never acknowledged, so a pod may hold it or not.
        self.database = {"group": "redis", "acknowledged": [[1, 104], [2, 116]], "held": {"a": [1, 2], "b": [1, 2, 3]}}
        for name, token, times in [("a", 1, range(100, 111)), ("b", 2, range(112, 120))]:
            for time in times:
                self.answer(name, token, time)
            self.group.statuses.append((times[0] + 0.1, {"leader": name, "token": token}))
            self.route(name, token, times[0] + 0.1)
            self.label(times[0] + 0.2, pod(name, "leader", token))
            self.request(name, times[4], tokens=[token])
            self.append(f"{name}/1", token, times[4])
            self.read(f"{name}/1", times[5])
        self.request("a", 108)
        self.route("c", 2, 119, pulse="2:9:suspected")
        self.append("a/late", 1, 118, status=409)

    def answer(self, name, token, time, leads=True, valid_ms=250):
        seen = {"isLeader": leads, "leader": name if leads else None, "token": token, "validForMs": valid_ms}
        self.group.apps["answer"].append({"pod": name, "asked": time, "time": time + 0.01, **seen})
        self.group.apps["answer"].sort(key=lambda answer: answer["time"])

    def request(self, name, sent, answered=True, kept=False, **logged):
        logged = {"name": f"{name}/{sent}", "kept": kept, "parsed": "tokens" in logged, **logged}
        self.group.apps["request"].append({"pod": name, "sent": sent, "time": sent + 0.01, **logged})
        result = {"target": "raft-leader", "node": "n1", "sent": sent, "time": sent + 0.02}
        self.group.clients.append(result | {"pod": name if answered else None, "error": None if answered else "EOF"})

    def append(self, entry, token, time, status=204):
        self.group.apps["append"].append({"entry": entry, "token": token, "time": time})
        self.group.apps["appended"].append({"entry": entry, "status": status, "time": time + 0.01})

    def read(self, entry, time):
        self.group.apps["read"].append({"pod": "c", "entry": entry, "asked": time, "time": time + 0.01})

    def label(self, time, *pods):
        self.group.pods.append((time, {each["metadata"]["name"]: each for each in pods}))

    def route(self, name, token, time, pulse=""):
        endpoint = {"targetRef": {"name": name}, "conditions": {"ready": True}}
        body = pod("s", "", token) | {"endpoints": [endpoint]}
        body["metadata"]["annotations"]["mark.tenure.dev/main.pulse"] = pulse
        self.group.slices.append((time, {"s": body}))

    def serve_after_lapsing(self):
        for time in (120.1, 120.2):
            self.answer("b", None, time, leads=False)
        self.request("b", 125, kept=True)

    def judge(self, profile="faults", faults=()):
        ended = {"name": "agent", "state": {"terminated": {"exitCode": self.exit_code}}}
        pods = [{"metadata": {"name": "a"}, "status": {"containerStatuses": [ended]}}]
        return checker.judge(Evidence([self.group], faults, [self.drill], [self.round], pods, profile, [self.database]))


def test_a_faultless_history_passes():
    report = History().judge()
    assert report.passed, report


CHANGES = {
    "a promise outlasts the next tenure's start": (lambda h: h.answer("a", 1, 110.5, valid_ms=2000), "P1"),
    "two pods hold one token": (lambda h: h.answer("c", 2, 113.5), "P2"),
    "a tenure resumes": (lambda h: [h.answer("a", None, time, leads=False) for time in (101.3, 101.6)], "P2"),
    "the status goes back": (lambda h: h.group.statuses.append((118, {"leader": "a", "token": 1})), "P2"),
    "a request passes a deposed gate": (lambda h: h.request("a", 113, answered=False), "P3"),
    "a request passes a gate too early": (lambda h: h.request("b", 103, answered=False), "P3"),
    "an open connection outlasts the last tenure": (History.serve_after_lapsing, "P3"),
    "a deposed leader answers": (lambda h: h.request("a", 113), "stale answers"),
    "a request reaches an app twice": (lambda h: h.request("a", 108), "requests"),
    "a request has no token": (lambda h: h.request("b", 117, tokens=[]), "requests"),
    "a request has the last tenure's token": (lambda h: h.request("b", 117, tokens=[1]), "requests"),
    "the slice stays with a standby": (lambda h: h.route("c", 2, 120, pulse="1:9:suspected"), "P4"),
    "two pods have the label": (lambda h: h.label(120, pod("b", "leader", 2), pod("a", "leader", 1)), "P4"),
    "the label goes back": (lambda h: h.label(120, pod("a", "leader", 1)), "P4"),
    "the slice goes back": (lambda h: h.route("a", 1, 120), "P4"),
    "the slice leads to a follower": (lambda h: h.route("c", 2, 120), "P4"),
    "the label has a token that nobody held": (lambda h: h.label(120, pod("c", "leader", 9)), "P4"),
    "a replica lacks an acknowledged row": (lambda h: h.database["held"]["a"].remove(1), "P7"),
    "a database has no pod left": (lambda h: h.database["held"].clear(), "P7"),
    "a read is stale": (lambda h: h.read("a/1", 118), "P5"),
    "every write is lost": (lambda h: h.read(None, 118), "P5"),
    "a refused write is read": (lambda h: h.read("a/late", 119), "P5"),
    "an older token's write is accepted": (lambda h: h.append("a/2", 1, 118.5), "stale writes"),
    "the leader falls with the control plane": (lambda h: h.drill.update(struck=113), "P6"),
    "nobody takes over without the control plane": (lambda h: h.drill.update(ended=111), "P6"),
    "clients fail without the control plane": (lambda h: h.group.clients[-1].update(error="EOF"), "P6"),
    "service does not return": (lambda h: h.round.update(healed=117), "recovery"),
    "a container crashes by itself": (lambda h: setattr(h, "exit_code", 1), "crashes"),
    "a container has a segmentation fault": (lambda h: setattr(h, "exit_code", 139), "crashes"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_it_is_flagged_when(name):
    history, (change, check) = History(), CHANGES[name]
    change(history)
    report = history.judge()
    assert check in report.broken and not report.passed, report


@pytest.mark.parametrize(
    ("kind", "group", "began", "explained"),
    [
        ("transfer", "raft", 110, True),
        ("transfer", "zookeeper", 110, False),
        ("transfer", "raft", 102, False),
        ("transfer", "raft", 113, False),
        ("slow store", "raft", 110, False),
        ("flood with downloads", "raft", 110, False),
    ],
)
def test_under_load_a_tenure_may_end_only_by_a_fault_of_its_own_group_and_time(kind, group, began, explained):
    busy = {"kind": "starve CPU", "group": None, "began": 101, "ended": 119, "effect": "8 loops"}
    report = History().judge("load", [busy, busy | {"kind": kind, "group": group, "began": began, "ended": began + 1}])
    assert report.broken == (set() if explained else {"kept tenures"}), report


def test_under_load_any_restart_is_flagged():
    states = [{"containerStatuses": [{"name": "agent", "restartCount": count}]} for count in (0, 1)]
    pods = [{"metadata": {"name": "a"}, "status": status} for status in states]
    assert [problem for _, problem in checker.service.no_restarts(pods)] == ["agent in a restarted"]


def test_a_check_with_nothing_to_look_at_does_not_pass():
    history = History()
    history.group.pods.clear()
    history.group.slices.clear()
    assert history.judge().unproven == {"P4"}


def test_the_checker_imports_nothing_of_the_product_or_of_other_tests():
    trees = [ast.parse(path.read_text()) for path in Path(checker.__file__).parent.glob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    ours = {name for name in imported if name.startswith(("tenure", "tests"))}
    assert ours and all(name.startswith("tests.chaos.checker") for name in ours)
