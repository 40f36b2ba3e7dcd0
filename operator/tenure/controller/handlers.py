"""Every kopf handler of the operator, and what each one wakes. Start reading here.

No handler reconciles. kopf does not retry event handlers, and most of Tenure's work starts from a change in a store,
which kopf cannot see. So an event goes into the cache, the cache calls the methods in `wakes` below, and those put keys
on work queues, which retry. The cache calls them too for a change that it learns from a list or from its own write.
"""

from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

import kopf

from tenure.controller.admission.injection import InjectionError
from tenure.controller.admission.webhook import Webhook
from tenure.controller.ensembles import Ensembles, usage
from tenure.controller.ensembles.shared import SharedEnsemble
from tenure.controller.groups.binder import Binder
from tenure.controller.groups.reconciler import GroupReconciler
from tenure.controller.runtime import kinds
from tenure.controller.runtime.cache import CacheListener
from tenure.controller.runtime.context import OperatorContext
from tenure.controller.runtime.kinds import Kind
from tenure.controller.runtime.kube import ApiError


def wakes(
    groups: GroupReconciler, ensembles: Ensembles, binder: Binder, shared: SharedEnsemble
) -> dict[Kind, Sequence[CacheListener]]:
    """Each kind that the operator watches, and what is called with the old and the new object when one changes."""
    return {
        kinds.GROUPS: [binder.on_group, groups.on_group, ensembles.on_group],
        kinds.MEMBER_PODS: [groups.on_pod],
        kinds.NODES: [groups.on_node],
        kinds.REPLICA_SETS: [groups.on_revision],
        kinds.CONTROLLER_REVISIONS: [groups.on_revision],
        kinds.SLICES: [groups.on_slice],
        kinds.ENDPOINTS: [groups.on_slice],
        kinds.NETWORK_POLICIES: [groups.on_network_policy],
        kinds.SERVICES: [groups.on_service, ensembles.on_child],
        kinds.SECRETS: [groups.on_child, ensembles.on_secret],
        kinds.ENSEMBLES: [groups.on_child, ensembles.on_ensemble, binder.on_ensemble, shared.on_ensemble],
        kinds.ENSEMBLE_PODS: [ensembles.on_child],
        kinds.STATEFUL_SETS: [ensembles.on_child],
        kinds.CLAIMS: [ensembles.on_child],
        kinds.BUDGETS: [ensembles.on_child],
        kinds.LIMIT_RANGES: [ensembles.on_limit_range],
    }


def register(context: OperatorContext, groups: GroupReconciler, ensembles: Ensembles, webhook: Webhook | None) -> None:
    for kind, listeners in wakes(groups, ensembles, Binder(context), SharedEnsemble(context)).items():
        context.cache.watch(kind, *listeners)
        _on_event(context, kind)
    for instance in (*context.watches.instances, context.watches.admission):
        _on_login(context, instance.registry)
    if webhook:
        _on_pod_creation(context, webhook)
        _on_group_deletion(context, groups)
        _on_ensemble_deletion(context, "guard-ensemble", foreground=False)
        _on_ensemble_deletion(context, "guard-ensemble-cascade", foreground=True)


def _on_event(context: OperatorContext, kind: Kind) -> None:
    @kopf.on.event(*kind.resource, id=kind.plural, registry=context.watches.registry_for(kind))
    async def feed_cache(event: Any, **_: Any) -> None:
        context.cache.on_event(kind, event["type"], event["object"])


def _on_login(context: OperatorContext, registry: kopf.OperatorRegistry) -> None:
    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.ConnectionInfo:
        return await context.watches.connection_info()


def _on_pod_creation(context: OperatorContext, webhook: Webhook) -> None:
    @kopf.on.mutate("", "v1", "pods", id="inject", operations=["CREATE"], registry=context.watches.admission.registry)
    async def inject(body: kopf.Body, patch: kopf.Patch, **_: Any) -> None:
        try:
            injected = await webhook.admit(dict(body))
        except InjectionError as error:
            raise kopf.AdmissionError(str(error), HTTPStatus.BAD_REQUEST) from None
        except ApiError as error:
            raise kopf.AdmissionError(f"cannot read the pod's LeadershipGroup: {error}") from None
        patch.fns.append(lambda pod: pod.update(injected))  # type: ignore[typeddict-item]


def _on_group_deletion(context: OperatorContext, groups: GroupReconciler) -> None:
    registry = context.watches.admission.registry

    @kopf.on.validate(*kinds.GROUPS.resource, id="warn-of-deletion", operations=["DELETE"], registry=registry)
    async def warn_of_deletion(body: kopf.Body, warnings: list[str], **_: Any) -> None:
        """Never refuses. kubectl prints the warnings."""
        warnings.extend(groups.deletion_warnings(*kinds.key_of(dict(body))))


def _on_ensemble_deletion(context: OperatorContext, path: str, *, foreground: bool) -> None:
    """kopf does not pass on a request's options, so the chart sends foreground deletions to a path of their own."""
    registry = context.watches.admission.registry

    @kopf.on.validate(*kinds.ENSEMBLES.resource, id=path, operations=["DELETE"], registry=registry)
    async def guard(body: kopf.Body, warnings: list[str], **_: Any) -> None:
        try:
            warnings.extend(await usage.review_deletion(context, dict(body), foreground=foreground))
        except usage.InUse as error:
            raise kopf.AdmissionError(str(error), HTTPStatus.CONFLICT) from None
        except ApiError as error:
            raise kopf.AdmissionError(f"cannot read the Ensemble's namespace: {error}") from None
