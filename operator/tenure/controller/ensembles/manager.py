"""Every Ensemble that the operator watches, and what groups need from them."""

import asyncio
import logging
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tenure.common import clock, names, tls
from tenure.common.logs import LogOnce
from tenure.controller.certificates import BadSecret
from tenure.controller.ensembles import usage
from tenure.controller.ensembles.backends.registry import backend_for
from tenure.controller.ensembles.credentials import CredentialIssuer, CredentialRequest
from tenure.controller.ensembles.identity import EnsembleId, may_use
from tenure.controller.ensembles.reconciler import EnsembleReconciler
from tenure.controller.ensembles.restored_data import carry_over, source_of
from tenure.controller.groups.binding import binding_of, is_hidden_from_spec
from tenure.controller.runtime import kinds
from tenure.controller.runtime.context import OperatorContext
from tenure.controller.runtime.kinds import ENSEMBLES, Obj, key_of, uid_of
from tenure.election.keys import Keys
from tenure.resources.ensemble import EnsembleSpec
from tenure.resources.group import GroupSpec
from tenure.store.base import Refused, Store, StoreError

log = logging.getLogger(__name__)

_RESTORE_RETRY = 1.0
_PURGE_RETRY = 2.0
_STARTUP_SECONDS = 10.0  # an Ensemble that is first seen this soon was there before the operator
# Timers stop while a machine is suspended, but certificates go on ageing, so no wait for a renewal is longer.
_LONGEST_WAIT = 3600.0


class Ensembles:
    """Keeps an `EnsembleReconciler` for each Ensemble, and gives groups their store, its address and their Secret."""

    def __init__(self, context: OperatorContext) -> None:
        self._context = context
        self._reconcilers: dict[EnsembleId, EnsembleReconciler] = {}
        self._subscribers: list[Callable[[str, str], object]] = []
        self._credentials = CredentialIssuer(context)
        self._directory = tempfile.TemporaryDirectory(prefix="tenure-")
        self._failures = LogOnce(log)
        self._started: float | None = None
        self._queue = context.queue("ensemble", self._reconcile, longest_retry=5.0)
        self._purges = context.queue("purge", self._purge)
        context.tasks.append(self._close_at_exit)

    def subscribe(self, callback: Callable[[str, str], object]) -> None:
        """`callback(namespace, ensemble)` when its store, address, status or credentials may have changed."""
        self._subscribers.append(callback)

    def store(self, namespace: str, name: str) -> Store | None:
        """The operator's shared client. It is replaced when the address or the credential changes."""
        reconciler = self._reconciler(namespace, name)
        return reconciler.store if reconciler else None

    def purge_later(self, group: Obj) -> None:
        """Removes a deleted group's keys once its store answers, since the Ensemble may outlive it by years."""
        if bound := binding_of(group):
            self._purges.add(*bound.key, Keys.of(*key_of(group), uid_of(group)).prefix)

    async def _purge(self, namespace: str, name: str, prefix: str) -> float | None:
        if self._context.cache.get(ENSEMBLES, namespace, name) is None:
            return None
        if not (reconciler := self._reconciler(namespace, name)) or not reconciler.serving or not reconciler.store:
            return _PURGE_RETRY
        await reconciler.store.purge(prefix)
        return None

    def address(self, group: Obj) -> str | None:
        """For the group's agents. None while it is not bound, or its Ensemble is missing, invalid or elsewhere."""
        if not (bound := binding_of(group)):
            return None
        key, ensemble = bound.key, GroupSpec.model_validate(group["spec"]).ensemble or EnsembleSpec()
        if not bound.own:
            shared = self._context.cache.get(ENSEMBLES, *key)
            if shared is None or not may_use(group, shared):
                return None
            ensemble = EnsembleSpec.model_validate(shared["spec"])
        try:
            return backend_for(ensemble).address(*key, ensemble)
        except ValueError:
            return None

    async def ensure_group_secret(self, group: Obj) -> float | None:
        """Returns the seconds until it is next due, or None if the Ensemble cannot sign yet. Raises ForeignObject."""
        namespace, name = key_of(group)
        if not (bound := binding_of(group)):
            return None
        reconciler, ensemble = self._reconciler(*bound.key), self._context.cache.get(ENSEMBLES, *bound.key)
        if not reconciler or not reconciler.view or not ensemble:
            return None
        keys = Keys.of(namespace, name, uid_of(group))
        identity = tls.GROUP + keys.prefix
        wanted = CredentialRequest(
            owner=group,
            name=names.group_secret(name),
            identity=identity,
            extra=reconciler.backend.files(reconciler.view, identity),
            pods=self._context.cache.list(kinds.MEMBER_PODS, namespace, {names.GROUP_LABEL: name}),
            names_issuer=is_hidden_from_spec(group, bound),
        )
        try:
            if not await self._carry_over_restored_data(group, keys, ensemble, reconciler):
                return _RESTORE_RETRY
            due = await self._credentials.ensure(ensemble, wanted)
        except BadSecret:
            return None  # the Ensemble's status says so
        return min(due, _LONGEST_WAIT)

    async def _carry_over_restored_data(
        self, group: Obj, keys: Keys, ensemble: Obj, reconciler: EnsembleReconciler
    ) -> bool:
        """Returns False if the group was restored, and the store has yet to give it its data."""
        namespace, name = key_of(group)
        secret = self._context.cache.get(kinds.SECRETS, namespace, names.group_secret(name))
        if not secret or kinds.controller_of(secret):
            return True
        authority, users = await self._credentials.authority(ensemble), self._context.cache.groups_on(key_of(ensemble))
        if (source := source_of(secret, group, ensemble, authority, users)) is None:
            return True
        if not reconciler.serving or not reconciler.store:
            return False
        try:
            await carry_over(reconciler.store, source.keys, keys, keep_old=source.keep)
        except StoreError as error:
            self._failures.warning(f"cannot restore the data of {namespace}/{name}", error)
            return isinstance(error, Refused)  # a refusal would only repeat, so the group starts without the data
        return True

    def _reconciler(self, namespace: str, name: str) -> EnsembleReconciler | None:
        """None until the Ensemble that has this name now has been reconciled."""
        reconciler = self._reconcilers.get(EnsembleId(namespace, name))
        ensemble = self._context.cache.get(ENSEMBLES, namespace, name)
        return reconciler if reconciler and ensemble and reconciler.uid == uid_of(ensemble) else None

    def on_ensemble(self, old: Obj | None, new: Obj | None) -> None:
        key = EnsembleId.of(new or old or {})
        self._queue.add(*key)
        # Each new group changes the list in status, which must not wake all the others.
        if not old or not new or old is new or _seen_by_groups(old) != _seen_by_groups(new):
            self._notify(*key)

    def on_group(self, old: Obj | None, new: Obj | None) -> None:
        before, after = (binding_of(group) if group else None for group in (old, new))
        if before != after:
            for bound in filter(None, (before, after)):
                self._queue.add(*bound.key)

    def on_child(self, old: Obj | None, new: Obj | None) -> None:
        for ensemble in _labelled_ensembles(old, new):
            self._queue.add(*ensemble)

    def on_secret(self, old: Obj | None, new: Obj | None) -> None:
        for ensemble in _labelled_ensembles(old, new):
            self._queue.add(*ensemble)
            self._notify(*ensemble)

    def on_limit_range(self, old: Obj | None, new: Obj | None) -> None:
        for ensemble in self._context.cache.list(ENSEMBLES, key_of(new or old or {})[0]):
            self._queue.add(*EnsembleId.of(ensemble))

    def _notify(self, namespace: str, name: str) -> None:
        for callback in self._subscribers:
            callback(namespace, name)

    async def _reconcile(self, namespace: str, name: str) -> float | None:
        self._started = self._started or clock.now()
        key = EnsembleId(namespace, name)
        if key in self._reconcilers and not self._reconciler(*key):
            gone = self._reconcilers.pop(key)
            self._notify(*key)
            await gone.close()
        if (ensemble := self._context.cache.get(ENSEMBLES, *key)) is None:
            return None
        if key not in self._reconcilers:
            directory = Path(self._directory.name, uid_of(ensemble))
            inherited = clock.now() - self._started < _STARTUP_SECONDS
            self._reconcilers[key] = EnsembleReconciler(
                self._context, ensemble, directory, partial(self._notify, *key), inherited=inherited
            )
        return await self._reconcilers[key].reconcile(ensemble)

    async def _close_at_exit(self) -> None:
        self._started = self._started or clock.now()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.gather(
                *(reconciler.close() for reconciler in self._reconcilers.values()), return_exceptions=True
            )
            self._directory.cleanup()


def _seen_by_groups(ensemble: Obj) -> object:
    status = {name: value for name, value in ensemble.get("status", {}).items() if name not in usage.STATUS_FIELDS}
    return uid_of(ensemble), kinds.controller_of(ensemble), kinds.deleting(ensemble), ensemble.get("spec"), status


def _labelled_ensembles(*objects: Obj | None) -> set[EnsembleId]:
    """The Ensembles that these objects belong to. A group's Secret has the label too, but is the group's."""
    return {
        EnsembleId(key_of(obj)[0], name)
        for obj in filter(None, objects)
        if (name := kinds.labels(obj).get(names.ENSEMBLE_LABEL))
        and (kinds.controller_of(obj) or {}).get("kind") != kinds.GROUPS.kind
    }
