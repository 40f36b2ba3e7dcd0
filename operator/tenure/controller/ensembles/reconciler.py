"""Reconciles one Ensemble: its credentials, its objects, one step of its nodes towards the spec, and its status."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from math import inf
from pathlib import Path

from prometheus_client import Gauge

from tenure.common import clock, names, tls
from tenure.controller import metrics
from tenure.controller.certificates import SEED_FILE, Authority, BadSecret, Files, secret_files, write_directory
from tenure.controller.ensembles import objects, usage
from tenure.controller.ensembles.backends.base import EnsembleView, Observation, service_host
from tenure.controller.ensembles.backends.registry import backend_of
from tenure.controller.ensembles.credentials import CredentialIssuer, CredentialRequest
from tenure.controller.ensembles.diagnosis import Diagnosis, EnsembleProblem
from tenure.controller.ensembles.workload import Workload
from tenure.controller.runtime import kinds, reporting
from tenure.controller.runtime.context import OperatorContext
from tenure.controller.runtime.kinds import ENSEMBLES, Obj, key_of, uid_of
from tenure.controller.runtime.kube import ApiError
from tenure.controller.runtime.owned import ForeignObject
from tenure.controller.runtime.reporting import Condition
from tenure.resources.ensemble import BootstrapStatus, EnsembleSpec
from tenure.store.base import Store
from tenure.store.connect import connect

# These polls go to the nodes, never to the API server.
BUSY_POLL, STUCK_POLL, IDLE_POLL = 0.4, 2.0, 5.0
BUSY_SECONDS = 60.0
# Two replicas that see the nodes differently must not take turns to rewrite the status.
REPEAT_STATUS_SECONDS = 15.0
EXTERNAL_CERTIFICATE_SECONDS = 600.0

_LABELS = ["namespace", "ensemble"]
_READY = Gauge("tenure_ensemble_ready", "Whether the ensemble serves.", _LABELS, registry=metrics.REGISTRY)
_SETTLED = Gauge(
    "tenure_ensemble_settled", "Whether every node is up and matches the spec.", _LABELS, registry=metrics.REGISTRY
)


class EnsembleReconciler:
    """Serves one Ensemble UID, and holds the operator's client for its store.

    `changed` is called when groups on it should look again. `inherited` says that the Ensemble was there when this
    operator started.
    """

    def __init__(
        self, context: OperatorContext, ensemble: Obj, directory: Path, changed: Callable[[], None], *, inherited: bool
    ) -> None:
        self.uid = uid_of(ensemble)
        self.backend = backend_of(ensemble)
        self.view: EnsembleView | None = None
        self.store: Store | None = None
        self.serving = False
        self._key = key_of(ensemble)
        self._context = context
        self._directory = directory
        self._changed = changed
        self._credentials = CredentialIssuer(context)
        self._workload = Workload(context, inherited=inherited)
        self._diagnosis = Diagnosis(context.kube)
        self._files: Files = {}
        self._connected_with: object = None
        self._external: tuple[str, Files, float] | None = None  # name, content, when to read it again
        self._reported: tuple[object, float] = None, 0.0
        self._status_changed_at = clock.now()

    async def close(self) -> None:
        if self.store:
            await self.store.close()
        shutil.rmtree(self._directory, ignore_errors=True)
        _READY.remove(*self._key)
        _SETTLED.remove(*self._key)

    async def reconcile(self, ensemble: Obj) -> float:
        """Returns the seconds until it should be called again."""
        problems: list[EnsembleProblem] = []
        view = None
        with _collecting(problems):
            ensemble = await usage.keep_finalizer(self._context, ensemble)
        with _collecting(problems):
            view = await self._prepare(ensemble)
        if view is None:
            seen = Observation(ready=False, settled=False, reason=problems[-1].reason, message=str(problems[-1]))
            self._external = None
            await self._report(ensemble, seen, None)
            return IDLE_POLL

        managed = not view.spec.external and (usage.is_held(ensemble) or not kinds.deleting(ensemble))
        if managed:
            with _collecting(problems):
                await self._ensure_secret_service_and_budget(ensemble, view)
        before = self._workload.current(view)
        seen = await self.backend.observe(view)
        if seen.record:
            await self._record(ensemble, view, seen.record)
            return 0
        if not seen.ready:
            self._external = None  # so that a corrected Secret is read
        if managed and not problems:
            with _collecting(problems):
                if not await self._workload.reconcile(ensemble, view, self.backend, seen, before) and seen.settled:
                    seen = replace(seen, settled=False, reason="Updating", message="pods are being replaced")
        refused = bool(problems)
        if managed and not seen.settled and not problems:
            found = await self._diagnosis.of(view, self._workload.current(view), self._workload.claims(view))
            problems += filter(None, [found])
        await self._report(ensemble, seen, problems[0] if problems else None)

        if seen.acted:
            return 0.05
        if seen.settled or view.spec.external or (refused and not view.pods):
            return IDLE_POLL
        return BUSY_POLL if clock.now() - self._status_changed_at < BUSY_SECONDS and not refused else STUCK_POLL

    async def _prepare(self, ensemble: Obj) -> EnsembleView:
        (namespace, name), options = self._key, self._context.options
        spec = EnsembleSpec.model_validate(ensemble["spec"])
        authority = await self._credentials.authority(ensemble)
        bootstrap = ensemble.get("status", {}).get("bootstrap")
        pods = self._context.cache.list(kinds.ENSEMBLE_PODS, namespace, objects.selector(name))
        view = EnsembleView(
            namespace=namespace,
            name=name,
            uid=self.uid,
            spec=spec,
            image=spec.image or self.backend.default_image(options),
            annotations=kinds.annotations(ensemble),
            bootstrap=BootstrapStatus.model_validate(bootstrap) if bootstrap else None,
            pods={kinds.name_of(pod): pod for pod in pods},
            credentials=self._directory,
            seed=authority.seed,
            limit_ranges=self._context.cache.list(kinds.LIMIT_RANGES, namespace),
            openshift=self._context.openshift,
            confirm=partial(self._context.owned.confirm, ensemble),
            external_secret=await self._external_secret(spec),
        )
        view = replace(view, pods={name: pod for name, pod in view.pods.items() if view.ordinal(name) is not None})
        try:
            await self._connect(view, authority)
        except ValueError as error:
            raise EnsembleProblem("BadSettings", str(error)) from error
        return replace(view, store=self.store)

    async def _external_secret(self, spec: EnsembleSpec) -> Files:
        """The user's Secret is not watched. It is read again while the store is down, or if it holds a certificate."""
        if not spec.external or not spec.external.secret_ref:
            return {}
        name = spec.external.secret_ref.name
        if not self._external or self._external[0] != name or clock.now() > self._external[2]:
            secret = await self._context.kube.get(kinds.SECRETS, self._key[0], name)
            if secret is None:
                raise EnsembleProblem("SecretMissing", f"Secret {name}, which external.secretRef names, does not exist")
            files = secret_files(secret)
            self._external = (
                name,
                files,
                clock.now() + (EXTERNAL_CERTIFICATE_SECONDS if tls.CERT_FILE in files else inf),
            )
        return self._external[1]

    async def _connect(self, view: EnsembleView, authority: Authority) -> None:
        """The operator's own credential is in no Secret: each replica signs one for itself."""
        lifetime = self._context.options.certificate_lifetime
        files, _ = authority.credential(self._files, lifetime, datetime.now(UTC), identity=tls.OPERATOR)
        files |= self.backend.files(view, tls.OPERATOR)
        if files != self._files:
            write_directory(self._directory, files)
            self._files = files
        address = self.backend.address(view.namespace, view.name, view.spec)
        earlier, self.view, basis = self.view, view, (address, view.external_secret, view.seed)
        if earlier and earlier.bootstrap != view.bootstrap:
            self._changed()
        if basis != self._connected_with:
            old, self.store, self._connected_with = self.store, connect(address, self._directory), basis
            self._changed()
            if old:
                await old.close()

    async def _ensure_secret_service_and_budget(self, ensemble: Obj, view: EnsembleView) -> None:
        host = service_host(view.namespace, view.name)
        wanted = CredentialRequest(
            owner=ensemble,
            name=names.ensemble_objects(view.name),
            identity=tls.NODE,
            hosts=[host, f"*.{host}"],
            extra={**self.backend.files(view, tls.NODE), SEED_FILE: view.seed},
            pods=list(view.pods.values()),
        )
        await self._credentials.ensure(ensemble, wanted)
        await self._context.owned.ensure(
            kinds.SERVICES, ensemble, objects.service(view, self.backend, self._context.options)
        )
        await self._context.owned.ensure(kinds.BUDGETS, ensemble, objects.budget(view))

    async def _record(self, ensemble: Obj, view: EnsembleView, bootstrap: BootstrapStatus) -> None:
        """The write fails if the Ensemble has changed, so two replicas cannot both found the cluster."""
        status = ensemble.get("status", {}) | {"bootstrap": bootstrap.dump()}
        await self._context.kube.set_status(ENSEMBLES, ensemble, status)
        if view.bootstrap and view.bootstrap.cluster != bootstrap.cluster:
            message = "Recovering from the data that survived. The newest writes may be lost; no token is used again."
            await reporting.post_event(
                self._context.kube, ensemble, "Recovering", message, once=bootstrap.cluster, warning=True
            )

    async def _report(self, ensemble: Obj, seen: Observation, problem: EnsembleProblem | None) -> None:
        settled, cause = seen.settled and not problem, (seen.reason, seen.message)
        if problem and seen.reason != "MajorityLost":
            cause = problem.reason, str(problem)
        ready = (
            Condition("Ready", True, "Serving", "the ensemble serves")
            if seen.ready
            else Condition("Ready", False, *cause)
        )
        self.serving = seen.ready
        _READY.labels(*self._key).set(seen.ready)
        _SETTLED.labels(*self._key).set(settled)

        spec, conditions = ensemble["spec"], [ready, Condition("Settled", settled, *cause)]
        view = {
            "observedGeneration": ensemble["metadata"]["generation"],
            "leader": seen.leader,
            "serving": None if "external" in spec else f"{len(seen.serving)}/{spec['replicas']}",
            "nodes": [{"name": name, "state": state} for name, state in sorted(seen.nodes.items())],
            "conditions": conditions,
            **usage.status(self._context, ensemble),
        }
        last, written_at = self._reported
        if view != last:
            self._status_changed_at = clock.now()
        elif clock.now() - written_at < REPEAT_STATUS_SECONDS:
            return
        status = view | {
            "conditions": reporting.conditions(ensemble, conditions),
            "bootstrap": ensemble.get("status", {}).get("bootstrap"),
        }
        written = await self._context.kube.set_status(ENSEMBLES, ensemble, {k: v for k, v in status.items() if v})
        if written is not ensemble or view != last:
            self._reported = view, clock.now() if written is not ensemble else 0.0


@contextmanager
def _collecting(problems: list[EnsembleProblem]) -> Iterator[None]:
    """Turns what a person must correct into a problem for the status. Other failures are retried by the queue."""
    try:
        yield
    except EnsembleProblem as problem:
        problems.append(problem)
    except ForeignObject as error:
        problems.append(EnsembleProblem("NameTaken", str(error)))
    except BadSecret as error:
        problems.append(EnsembleProblem("BadSecret", str(error)))
    except ApiError as error:
        if not error.refused:
            raise
        problems.append(EnsembleProblem("Refused", f"the API server refused a change: {error}"))
