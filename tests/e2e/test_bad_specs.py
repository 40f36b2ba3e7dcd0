"""A mistake is refused by `kubectl apply`, or else shows as a condition and heals."""

import pytest

from tests.e2e.support.world import HTTP

pytestmark = pytest.mark.backends("Raft")

REFUSED = [
    ({"leaseDuration": "10ms"}, "spec.leaseDuration"),
    ({"leaseDuration": "soon"}, "spec.leaseDuration"),
    ({"ensemble": {"replicas": 2}}, "spec.ensemble.replicas"),
    ({"ports": [HTTP, {**HTTP, "port": 81}]}, "spec.ports[1]"),
    ({"ports": [{**HTTP, "name": "elevenchars"}]}, "spec.ports[0].name"),
    ({"ensemble": {}, "ensembleRef": {"name": "shared"}}, "spec.ensembleRef"),
]


def apply(world, spec):
    body = {"apiVersion": "tenure.dev/v1alpha1", "kind": "LeadershipGroup", "metadata": {"name": "app"}, "spec": spec}
    return world.apply(body, check=False)


def test_a_bad_spec_is_refused_with_the_name_of_the_field(world):
    for spec, field in REFUSED:
        refusal = apply(world, spec)
        assert refusal.returncode == 1 and field in refusal.stderr, (spec, refusal.stderr)

    assert apply(world, {"ensembleRef": {"name": "one"}}).returncode == 0
    refusal = apply(world, {"ensembleRef": {"name": "another"}})
    assert refusal.returncode == 1 and "spec.ensembleRef" in refusal.stderr, refusal.stderr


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
