"""The objects that a group owns: its Ensemble, Secret, Services, slices and NetworkPolicy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tenure.common import names
from tenure.controller.ensembles import Ensembles
from tenure.controller.groups import lookups, objects
from tenure.controller.groups.binding import binding_of
from tenure.controller.groups.network_policy import ensemble_policy, network_policy
from tenure.controller.groups.routing import services, slices
from tenure.controller.runtime import kinds
from tenure.controller.runtime.context import OperatorContext
from tenure.controller.runtime.kinds import (
    ENDPOINTS,
    ENSEMBLES,
    GROUPS,
    NETWORK_POLICIES,
    SERVICES,
    SLICES,
    STATEFUL_SETS,
    Kind,
    Obj,
)
from tenure.controller.runtime.kube import ApiError, StaleView
from tenure.controller.runtime.owned import ForeignObject
from tenure.resources.ensemble import EnsembleSpec

FAULT_RETRY = 5.0  # no watch reports that a foreign object has gone, or that a quota has grown


class Fault(NamedTuple):
    """Why an object is not as the spec calls for. It shows in the condition Synced."""

    reason: str
    message: str


class Children:
    """One attempt to make a group's objects match its spec. A failure goes into `faults`, and delays no other."""

    def __init__(self, context: OperatorContext, ensembles: Ensembles, group: Obj) -> None:
        self.faults: list[Fault] = []
        self._context = context
        self._ensembles = ensembles
        self._group = group
        self._secret_due: float | None = None

    async def keep(self) -> float | None:
        """Returns the seconds until the next attempt is due, if one is."""
        await self._keep_ensemble()
        await self._keep_secret()
        await self._keep_services()
        await self._keep_slices()
        await self._keep_member_policy()
        await self._keep_ensemble_policy()
        return min(self._secret_due or FAULT_RETRY, FAULT_RETRY) if self.faults else self._secret_due

    async def _keep_ensemble(self) -> None:
        name, spec = kinds.name_of(self._group), objects.spec_of(self._group)
        if (bound := binding_of(self._group)) and bound.own:
            with self._noting(f"Ensemble {name}"):
                wanted = {"metadata": {"name": name}, "spec": (spec.ensemble or EnsembleSpec()).dump()}
                await self._context.owned.ensure(ENSEMBLES, self._group, wanted)

    async def _keep_secret(self) -> None:
        if lookups.ensemble_of(self._context, self._group):
            with self._noting("the agents' Secret"):
                self._secret_due = await self._ensembles.ensure_group_secret(self._group)

    async def _keep_services(self) -> None:
        wanted = services.leader_services(self._group)
        for service in wanted:
            with self._noting(f"Service {kinds.name_of(service)}"):
                await self._context.owned.ensure(SERVICES, self._group, service)
        with self._noting("an unwanted Service"):
            await self._context.owned.prune(SERVICES, self._group, set(map(kinds.name_of, wanted)))

    async def _keep_slices(self) -> None:
        """Makes and deletes slices and Endpoints. Routing writes what they hold."""
        context, group = self._context, self._group
        for target in lookups.targets_of(context, group):
            held = context.cache.get(target.kind, kinds.key_of(group)[0], target.name)
            if not held or not kinds.owned_by(held, group):
                with self._noting(f"{target.kind.kind} {target.name}"):
                    await self._make_slice(target)
        for kind in (SLICES, ENDPOINTS):
            for held in context.cache.children(kind, group):
                if not self._is_wanted(held):
                    with self._noting(f"{kind.kind} {kinds.name_of(held)}"):
                        await self._delete_slice(kind, held)

    async def _make_slice(self, target: services.Target) -> None:
        """It starts empty and with the mark of the present status, so that no older route can fill it."""
        kube, (namespace, name) = self._context.kube, kinds.key_of(self._group)
        if existing := await kube.get(target.kind, namespace, target.name):
            if not kinds.owned_by(existing, self._group):
                raise ForeignObject(target.kind, target.name)
            if not target.kind.covers(existing):
                await kube.patch(target.kind, existing, {"metadata": {"labels": slices.labels(self._group, target)}})
            return
        live = await kube.get(GROUPS, namespace, name)
        if not live or kinds.uid_of(live) != kinds.uid_of(self._group) or kinds.deleting(live):
            raise StaleView("the group has gone")
        await kube.create(target.kind, slices.empty(live, target, objects.route_in_status(live, target.election).mark))

    async def _delete_slice(self, kind: Kind, held: Obj) -> None:
        # The other replica may have made it for a Service that this one has yet to hear of, so the Service is read.
        await self._context.owned.confirm(self._group)
        if service := kinds.labels(held).get(slices.SERVICE_LABEL):
            await self._context.kube.get(SERVICES, kinds.key_of(held)[0], service)
        if not self._is_wanted(held):
            await self._context.kube.delete(kind, held)

    def _is_wanted(self, held: Obj) -> bool:
        return any(target.name == kinds.name_of(held) for target in lookups.targets_of(self._context, self._group))

    async def _keep_member_policy(self) -> None:
        context, group = self._context, self._group
        name, spec = kinds.name_of(group), objects.spec_of(group)
        policy = f"{name}-gate"
        with self._noting(f"NetworkPolicy {policy}"):
            if spec.network_policy:
                rules = network_policy(name, spec, lookups.members_of(context, group))
                await context.owned.ensure(NETWORK_POLICIES, group, {"metadata": {"name": policy}, "spec": rules})
            await context.owned.prune(NETWORK_POLICIES, group, {policy} if spec.network_policy else set())

    async def _keep_ensemble_policy(self) -> None:
        """The Ensemble owns this policy, and keeps it for as long as any group in its namespace asks for one.

        A group elsewhere has no say, or it could open ports that the Ensemble's owner has closed.
        """
        context, namespace = self._context, kinds.key_of(self._group)[0]
        if not (ensemble := lookups.ensemble_of(context, self._group)) or kinds.key_of(ensemble)[0] != namespace:
            return
        name = names.ensemble_objects(kinds.name_of(ensemble))
        nodes = context.cache.get(STATEFUL_SETS, kinds.key_of(ensemble)[0], name)
        with self._noting(f"NetworkPolicy {name}"):
            if nodes and objects.spec_of(self._group).network_policy:
                wanted = {"metadata": {"name": name}, "spec": ensemble_policy(nodes)}
                await context.owned.ensure(NETWORK_POLICIES, ensemble, wanted)
            elif context.cache.children(NETWORK_POLICIES, ensemble):
                groups = [
                    each
                    for each in context.cache.groups_on(kinds.key_of(ensemble))
                    if kinds.key_of(each)[0] == namespace
                ]
                if not any(group.get("spec", {}).get("networkPolicy") for group in groups):
                    await context.owned.prune(NETWORK_POLICIES, ensemble, set())

    @contextmanager
    def _noting(self, subject: str) -> Iterator[None]:
        try:
            yield
        except ForeignObject as error:
            self.faults.append(Fault("NameTaken", str(error)))
        except ApiError as error:
            if isinstance(error, StaleView) or error.status == 0:
                raise
            self.faults.append(Fault("Refused", f"the API server refused a change to {subject}: {error}"))
