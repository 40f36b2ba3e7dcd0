"""A mistake that the API server cannot see shows as a condition, and heals."""

import pytest

from tests.e2e.support.ensembles import delete_under_its_groups
from tests.e2e.support.kube import ApiError
from tests.support.waiting import wait_for

pytestmark = pytest.mark.backends("Raft")


def a_group_does_not_follow_its_ensemble_to_another_store(world):
    def make_again(**spec):
        delete_under_its_groups(world, "shared")
        world.kube.create("Ensemble", "shared", spec=spec)

    delete = "delete", "ensemble/shared", "--dry-run=server"
    assert "is deleted once they have gone" in world.kubectl(*delete).stderr
    assert "Delete them first" in world.kubectl(*delete, "--cascade=foreground", check=False).stderr

    first, template = world.leader(), world.template(log=False)
    make_again(backend="ZooKeeper", external={"connect": "no-such-zk/elsewhere"})
    assert world.condition("Ready", "False", saying="under /elsewhere")["reason"] == "StoreChanged"

    def refused():
        try:
            world.kube.create("Pod", "new", template["metadata"], dry_run="All", spec=template["spec"])
        except ApiError as error:
            return "cannot be used" in str(error)

    wait_for(refused, "a new pod to be refused", 10, 0.1)
    make_again(replicas=1)
    world.leader(after=first, timeout=150)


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
        a_group_does_not_follow_its_ensemble_to_another_store(world)
    finally:
        world.kube.delete("StorageClass", storage_class)
