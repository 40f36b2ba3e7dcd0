"""Which of an ensemble's pods and claims the operator may take down."""

from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest

from tenure.common import clock
from tenure.controller.ensembles import objects
from tenure.controller.ensembles.backends.base import EnsembleView, Observation
from tenure.controller.ensembles.backends.raft.backend import RaftBackend
from tenure.controller.ensembles.backends.registry import BACKENDS
from tenure.controller.ensembles.diagnosis import with_remedy
from tenure.controller.ensembles.workload import Precedence, Workload, may_roll, to_delete
from tenure.controller.runtime.context import OperatorOptions
from tenure.resources.ensemble import EnsembleSpec

PODS = [f"e-ensemble-{ordinal}" for ordinal in range(3)]


def pods(*ordinals):
    return {PODS[ordinal] for ordinal in ordinals}


def make_view(**fields):
    base = {"namespace": "n", "name": "e", "uid": "u", "spec": EnsembleSpec(), "image": "i", "annotations": {}}
    rest = {"bootstrap": None, "pods": {}, "credentials": Path(), "seed": b"", "external_secret": {}}
    return EnsembleView(**base | rest | fields)


def doomed(serving=(0, 1, 2), ready=(0, 1, 2), outdated=(), deleted_claims=(), running=(0, 1, 2), replicas=3):
    def pod(ordinal):
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": str(ordinal in ready)}]}
        return {"metadata": {"name": PODS[ordinal]}, "spec": {"nodeName": "n"}, "status": status}

    def claim(ordinal):
        deletion = "now" if ordinal in deleted_claims else None
        return {"metadata": {"name": f"claim-{ordinal}", "deletionTimestamp": deletion}, "spec": {"volumeName": "v"}}

    view = make_view(pods={PODS[ordinal]: pod(ordinal) for ordinal in running})
    nodes = dict.fromkeys(pods(*serving), "Follower")
    seen = Observation(ready=bool(serving), settled=len(serving) == replicas, reason="", message="", nodes=nodes)
    claims = {name: claim(ordinal) for ordinal, name in enumerate(PODS)}
    return [obj["metadata"]["name"] for _, obj in to_delete(view, seen, claims, pods(*outdated), replicas)]


@pytest.mark.parametrize(
    ("serving", "outdated", "allowed"),
    [
        ((0, 1, 2), (0, 1, 2), True),
        ((0, 1), (0, 1), True),
        ((0, 2), (0,), True),
        ((1, 2), (0, 1, 2), False),
        ((0, 2), (0, 2), False),
    ],
)
def test_a_rollout_pauses_when_it_would_take_down_a_second_node(serving, outdated, allowed):
    assert may_roll(PODS, pods(*serving), pods(*outdated)) == allowed


def test_an_operator_that_cannot_reach_the_nodes_deletes_none():
    assert doomed(serving=(), outdated=(0, 1, 2), deleted_claims=(0,)) == []


def test_pods_that_only_the_kubelet_calls_unready_stay():
    assert doomed(ready=(), outdated=(0, 1, 2)) == []


def test_a_broken_pod_gets_the_corrected_spec_at_once():
    assert doomed(serving=(1, 2), ready=(1, 2), outdated=(0, 1, 2)) == [PODS[0]]


def test_deleted_claims_go_one_at_a_time_and_only_while_all_others_serve():
    assert doomed(deleted_claims=(0, 1, 2)) == [PODS[0]]
    assert doomed(deleted_claims=(1, 2), serving=(1, 2)) == []
    assert doomed(deleted_claims=(0,), serving=(0,), running=(0,), replicas=1) == ["claim-1", "claim-2"]


def test_a_broken_node_whose_claim_was_deleted_is_replaced():
    assert doomed(deleted_claims=(1,), serving=(0, 2), ready=(0, 2)) == [PODS[1]]


def test_a_removed_nodes_claim_goes_only_when_its_pod_has_gone_and_the_rest_are_settled():
    assert doomed(replicas=1, serving=(0,), running=(0, 1)) == ["claim-2"]
    assert doomed(replicas=1, serving=(), running=(0,)) == []


def test_scheduling_fields_resources_and_pull_secrets_reach_the_pods():
    given = {
        "nodeSelector": {"disk": "fast"},
        "tolerations": [{"operator": "Exists"}],
        "affinity": {"nodeAffinity": {}},
        "topologySpreadConstraints": [],
        "priorityClassName": "high",
    }
    resources = {"limits": {"memory": "1Gi"}}
    view = make_view(spec=EnsembleSpec.model_validate(given | {"resources": resources}))
    pod = objects.pod_template(view, RaftBackend(), OperatorOptions(image="i", image_pull_secrets=("registry",)))[
        "spec"
    ]
    assert given.items() <= pod.items()
    assert pod["containers"][0]["resources"] == resources and pod["imagePullSecrets"] == [{"name": "registry"}]


def template(backend, spec=None, **view):
    spec = EnsembleSpec.model_validate({"backend": backend} | (spec or {}))
    return objects.pod_template(make_view(spec=spec, **view), BACKENDS[backend](), OperatorOptions(image="i"))


def test_pod_labels_and_annotations_reach_the_pods_and_roll_them_but_cannot_replace_tenures_own():
    labels, annotations = {"sidecar.istio.io/inject": "false"}, {"linkerd.io/inject": "disabled"}
    spec = EnsembleSpec().model_copy(update={"pod_labels": labels | {"tenure.dev/ensemble": "other"}})
    metadata = objects.pod_template(make_view(spec=spec), RaftBackend(), OperatorOptions(image="i"))["metadata"]
    assert (labels | {"tenure.dev/ensemble": "e"}).items() <= metadata["labels"].items()
    variants = [
        template("Raft", each)["metadata"] for each in ({}, {"podLabels": labels}, {"podAnnotations": annotations})
    ]
    assert annotations.items() <= variants[2]["annotations"].items()
    assert len({each["annotations"][objects.TEMPLATE_ANNOTATION] for each in variants}) == 3


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("openshift", "expected"), [(False, 65532), (True, None)])
def test_only_openshift_chooses_the_nodes_user_and_volume_group(backend, openshift, expected):
    context = template(backend, openshift=openshift)["spec"]["securityContext"]
    assert [context.get(field) for field in ("runAsUser", "runAsGroup", "fsGroup")] == [expected] * 3
    assert context["runAsNonRoot"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_volume_of_a_node_blocks_a_drain(backend):
    assert not [each for each in template(backend)["spec"]["volumes"] if {"emptyDir", "hostPath"} & set(each)]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_node_finds_its_credentials_only_in_the_namespace_that_it_was_made_for(backend):
    (node,) = template(backend)["spec"]["containers"]
    (mount,) = (each["mountPath"] for each in node["volumeMounts"] if each["name"] == "credentials")
    settings = " ".join([*node.get("args", ()), *(each.get("value", "") for each in node["env"])])
    assert mount not in settings and mount in settings.replace("$(POD_NAMESPACE)", "n")


@pytest.mark.parametrize("backend", BACKENDS)
def test_default_resources_fit_a_small_limit_range_and_the_users_own_are_left_alone(backend):
    small = [
        {
            "metadata": {"name": "small"},
            "spec": {"limits": [{"type": "Container", "max": {"cpu": "500m", "memory": "256Mi"}}]},
        }
    ]
    (node,) = template(backend, limit_ranges=small)["spec"]["containers"]
    assert node["resources"]["limits"] == {"cpu": "500m", "memory": "256Mi"}
    assert node["resources"]["requests"]["cpu"] == "100m"
    own = {"limits": {"memory": "1Gi"}}
    assert template(backend, {"resources": own}, limit_ranges=small)["spec"]["containers"][0]["resources"] == own


def test_raft_nodes_that_are_open_to_other_namespaces_may_use_more_memory():
    pods = [template("Raft", spec)["spec"] for spec in ({}, {"allowedNamespaces": {"selector": {}}})]
    assert [pod["containers"][0]["resources"]["limits"]["memory"] for pod in pods] == ["384Mi", "768Mi"]


def test_a_zookeeper_roll_outlasts_the_cluster_dns_cache():
    view, backend = make_view(spec=EnsembleSpec(backend="ZooKeeper")), BACKENDS["ZooKeeper"]()
    wanted = objects.stateful_set(view, backend, {}, OperatorOptions(image="i"), 3, rolling=True)
    assert wanted["spec"]["minReadySeconds"] > 30 + 2  # CoreDNS, then the JVM


@pytest.mark.parametrize(
    ("refusal", "setting"),
    [
        ('pods "e-0" is forbidden: exceeded quota: small, requested: limits.cpu=1', "spec.ensemble.resources"),
        ('pods "e-0" is forbidden: maximum memory usage per Pod is 256Mi', "spec.ensemble.resources"),
        ("is forbidden: exceeded quota: small, requested: requests.storage=1Gi", "spec.ensemble.storage.size"),
        ("is forbidden: minimum storage usage per PersistentVolumeClaim is 2Gi", "spec.ensemble.storage.size"),
    ],
)
def test_a_refusal_by_a_quota_or_limit_range_names_the_setting(refusal, setting):
    assert setting in with_remedy(refusal) and refusal in with_remedy(refusal)
    assert with_remedy("violates PodSecurity") == "violates PodSecurity"


def test_an_operator_that_keeps_being_overruled_waits_longer_each_time_unless_the_spec_changes(monkeypatch):
    def waits(generation):
        start = clock.now()
        while precedence.must_wait(generation):
            now[0] += 1
        precedence.wrote()
        return clock.now() - start

    now, precedence = [1000.0], Precedence(inherited=True)
    monkeypatch.setattr(clock, "now", lambda: now[0])
    assert [waits(1) for _ in range(9)] == [0, 60, 120, 240, 480, 960, 1920, 3600, 3600]
    assert precedence.must_wait(1)
    assert waits(2) == 60


@pytest.mark.parametrize(("state", "waits"), [(None, True), ("running", True), ("terminated", False)])
async def test_nothing_is_replaced_while_a_restore_fills_a_nodes_volume(state, waits):
    statuses = [{"name": "restore-wait", "state": {state: {}}}] if state else []
    pod = {"spec": {"initContainers": [{"name": "restore-wait"}]}, "status": {"initContainerStatuses": statuses}}
    context = mock.Mock(**{"cache.get.return_value": None, "cache.list.return_value": []})
    workload = Workload(context, inherited=True)
    with mock.patch.object(workload, "_take_over_claims", side_effect=LookupError) as take_over, suppress(LookupError):
        await workload.reconcile({}, make_view(pods={"app-ensemble-0": pod}), None, None, None)
    assert take_over.called != waits
