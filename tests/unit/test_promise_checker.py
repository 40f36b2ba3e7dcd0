"""The check that ends every end-to-end scenario must pass good histories and fail bad ones."""

from tests.e2e.support.history import Moment
from tests.e2e.support.promises import violations

PORTS = [{"name": "http", "port": 80, "targetPort": 8080}]
A_THEN_B = [(1, 7, "a"), (5, 8, "b")]


def check(statuses=A_THEN_B, served=(), labels=(), routes=(), label="tenure.dev/role", **request):
    """Statuses are (time, token, holder), requests (time, pod), labels the leaders at each moment, routes pods."""

    def group(token, holder):
        return {"spec": {"ports": PORTS}, "status": {"elections": [{"name": "main", "token": token, "leader": holder}]}}

    def route(pod):
        pod, marks = (pod, {}) if isinstance(pod, str) else pod
        metadata = {"labels": {"kubernetes.io/service-name": "app-leader"}, "annotations": marks}
        return {"metadata": metadata, "endpoints": [{"addresses": ["10.0.0.1"], "targetRef": {"name": pod}}]}

    leader = {"metadata": {"labels": {"tenure.dev/group": "app", label: "leader"}}}
    entry = {"group": "app", "port": 8080, "method": "GET", "via_agent": True, **request}
    found = violations(
        [Moment(time, {"app": group(token, holder)}) for time, token, holder in statuses],
        [Moment(0, dict.fromkeys(pods, leader)) for pods in labels],
        [Moment(0, {"slice": route(pod)}) for pod in routes],
        [{"time": time, "pod": pod, **entry} for time, pod in served],
    )
    return [violation[:2] for violation in found]


def test_a_clean_failover_passes():
    assert check(served=[(2, "a"), (3, "a"), (4, "b"), (6, "b")], labels=["a", "", "b"], routes="ab") == []


def test_two_pods_serving_by_turns_break_p1():
    assert check(served=[(2, "a"), (3, "b"), (4, "a")]) == ["P1"]


def test_serving_after_the_successor_is_known_breaks_p1():
    assert check(served=[(2, "a"), (6, "a")]) == ["P1"]


def test_a_pod_that_never_led_may_not_serve():
    assert check(served=[(2, "c")]) == ["P1"]
    assert check(statuses=[(1, None, None)], served=[(2, "a")]) == ["P1"]


def test_a_pod_may_lead_again_with_a_new_token():
    statuses = [*A_THEN_B, (9, 9, "a")]
    assert check(statuses, served=[(2, "a"), (6, "b"), (10, "a")], labels="aba", routes="aba") == []


def test_a_skipped_token_excuses_one_unseen_tenure_and_no_more():
    statuses = [(1, 7, "a"), (9, 9, "b")]
    assert check(statuses, served=[(2, "a"), (3, "c"), (4, "b")]) == []
    assert check(statuses, served=[(2, "a"), (3, "c"), (4, "a"), (5, "b")]) == ["P1"]


def test_a_leap_of_the_token_does_not_excuse_everything():
    assert check([(1, 7, "a"), (9, 10**12, "b")], served=[(2, "a"), (3, "b"), (4, "a"), (5, "b")]) == ["P1"]


def test_requests_that_went_around_the_gate_prove_nothing():
    assert check(served=[(2, "c")], via_agent=False) == []


def test_a_falling_token_breaks_p2():
    assert check([(1, 8, "a"), (2, 7, "b")]) == ["P2"]


def test_one_token_with_two_holders_breaks_p2():
    assert check([(1, 7, "a"), (2, 7, "b")]) == ["P2"]


def test_a_lapsed_tenure_that_resumes_breaks_p2():
    assert check([(1, 7, "a"), (2, 7, None), (3, 7, "a")]) == ["P2"]


def test_two_labels_at_one_moment_break_p4():
    assert check(labels=["a", "ab", "b"]) == ["P4"]
    assert check(labels=["ab"], label="role.tenure.dev/scheduler") == ["P4"]


def test_a_label_or_a_route_that_goes_back_breaks_p4():
    assert check(labels="aba") == ["P4"]
    assert check(routes="aba") == ["P4"]


def test_only_a_suspicion_of_the_marked_token_excuses_a_route_to_a_standby():
    def detour(pulse):
        return "c", {"mark.tenure.dev/main": "7:leading", "mark.tenure.dev/main.pulse": pulse}

    assert check(routes=["a", detour("7:30:suspected"), "a", "b"]) == []
    assert check(routes=["a", detour("7:30:renewed"), "a"]) == check(routes=[detour("6:30:suspected")]) == ["P4"]
