"""A mistake is refused by `kubectl apply`, or else shows as a condition and heals."""

import re

import pytest

from tests.e2e.support.world import HTTP

pytestmark = pytest.mark.backends("Raft")

REFUSED = {
    "short-lease": ({"leaseDuration": "10ms"}, "spec.leaseDuration"),
    "no-duration": ({"leaseDuration": "soon"}, "spec.leaseDuration"),
    "two-replicas": ({"ensemble": {"replicas": 2}}, "spec.ensemble.replicas"),
    "same-port-name": ({"ports": [HTTP, {**HTTP, "port": 81}]}, "spec.ports[1]"),
    "long-port-name": ({"ports": [{**HTTP, "name": "elevenchars"}]}, "spec.ports[0].name"),
    "two-ensembles": ({"ensemble": {}, "ensembleRef": {"name": "shared"}}, "spec.ensembleRef"),
    "moved": ({"ensembleRef": {"name": "another"}}, "spec.ensembleRef"),
}


def test_a_bad_spec_is_refused_with_the_name_of_the_field(world):
    world.group("moved", ensembleRef={"name": "one"})
    kind = {"apiVersion": "tenure.dev/v1alpha1", "kind": "LeadershipGroup"}
    groups = [{**kind, "metadata": {"name": name}, "spec": spec} for name, (spec, _) in REFUSED.items()]
    refusals = world.apply(*groups, check=False).stderr
    reasons = dict(re.findall(r'"([\w-]+)" is invalid: (.*)', refusals))
    for name, (_, field) in REFUSED.items():
        assert field in reasons.get(name, ""), refusals
    assert [group["spec"]["ensembleRef"] for group in world.kube.list("LeadershipGroup")] == [{"name": "one"}]


def test_a_missing_ensemble_and_a_claim_that_cannot_bind_are_named_and_heal(world):
    world.group(ensembleRef={"name": "shared"})
    world.workload(replicas=1)
    world.condition("Ready", "False", saying="shared")

    storage_class = world.namespace
    storage = {"storageClassName": storage_class}
    world.kube.create("Ensemble", "shared", spec={"backend": world.backend, "replicas": 1, "storage": storage})
    world.condition("Ready", "False", "shared", of="Ensemble", saying=storage_class)
    world.condition("Ready", "False", saying=storage_class)
    assert not world.labelled()

    standard = world.kube.get("StorageClass", "standard")
    fields = {key: standard[key] for key in ("provisioner", "volumeBindingMode")}
    world.kube.create("StorageClass", storage_class, **fields)
    try:
        world.condition("Ready", "True", timeout=120)
        world.load().settled(world.leader().pod)
    finally:
        world.kube.delete("StorageClass", storage_class)
