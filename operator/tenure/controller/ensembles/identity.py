"""Which Ensemble a group elects on, and whether that is still the store that the group began with."""

from contextlib import suppress
from typing import NamedTuple

from tenure.controller.ensembles.backends.registry import backend_of
from tenure.controller.groups import binding
from tenure.controller.runtime.kinds import Obj, key_of
from tenure.resources.ensemble import EnsembleSpec


class EnsembleId(NamedTuple):
    namespace: str
    name: str

    @classmethod
    def of(cls, ensemble: Obj) -> "EnsembleId":
        return cls(*key_of(ensemble))

    @classmethod
    def for_group(cls, group: Obj) -> "EnsembleId":
        """The Ensemble that the group is bound to, or until then the one that its spec names. It may not exist."""
        return cls(*(binding.binding_of(group) or binding.requested(group)).key)

    def seen_from(self, namespace: str) -> str:
        """Its name for a message to somebody in that namespace."""
        return self.name if namespace == self.namespace else f"{self.namespace}/{self.name}"


def store_identity(ensemble: Obj) -> str | None:
    """Where the Ensemble keeps leases, as a group's `status.store` records it. None while its spec cannot be used."""
    with suppress(ValueError):
        return backend_of(ensemble).store_identity(EnsembleSpec.model_validate(ensemble["spec"]))
    return None


def may_use(group: Obj, ensemble: Obj) -> bool:
    """Whether a group that is bound to this Ensemble's name may elect on it as it is now.

    An external ZooKeeper's one credential never leaves its namespace, whatever a group's status says.
    """
    if "external" in ensemble["spec"] and key_of(ensemble)[0] != key_of(group)[0]:
        return False
    return fits(group, store_identity(ensemble))


def fits(group: Obj, identity: str | None) -> bool:
    """Whether the group may use this store.

    An Ensemble can be deleted and made again on another store. The group's old pods would go on electing in the first
    one, which would give two leaders, so a group keeps to the store in its status.
    """
    stored = group.get("status", {}).get("store")
    return identity is None or stored is None or binding.identity_in(stored) == binding.identity_in(identity)
