"""Raft ensembles: the operator carries out what `tenure.raft.admin.plan` decides."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from tenure.common import names
from tenure.controller.ensembles.backends.base import (
    CREDENTIALS_DIRECTORY,
    DATA_DIRECTORY,
    EnsembleView,
    Observation,
    service_host,
)
from tenure.controller.ensembles.backends.raft.relocation import relocation_step
from tenure.controller.runtime.context import OperatorOptions
from tenure.election import keys
from tenure.raft.admin.client import AdminClient, AdminError
from tenure.raft.admin.plan import Founding, Lost, RecordFounding, Settled, Wait, next_step
from tenure.raft.protocol.wire import format_address
from tenure.resources.ensemble import RECOVER_ANNOTATION, BootstrapStatus, EnsembleSpec

# Every lease depends on the nodes, and on a busy machine they get only the CPU that they request.
_RESOURCES = {"requests": {"cpu": "100m", "memory": "64Mi"}, "limits": {"cpu": "1", "memory": "384Mi"}}
# An ensemble that is open to other namespaces may hold hundreds of groups' connections beside a full store.
_SHARED_RESOURCES = _RESOURCES | {"limits": {"cpu": "1", "memory": "768Mi"}}


class RaftBackend:
    """Runs Tenure's own Raft nodes, and founds, resizes and repairs their cluster."""

    default_lease_ms = 2000
    min_ready_seconds = 2

    def __init__(self) -> None:
        self._admin: AdminClient | None = None

    def default_image(self, options: OperatorOptions) -> str:
        return options.image

    def store_identity(self, spec: EnsembleSpec) -> str:
        return spec.backend

    def address(self, namespace: str, name: str, spec: EnsembleSpec) -> str:
        return f"raft://{service_host(namespace, name)}:{names.RAFT_PORT}"

    def files(self, view: EnsembleView, identity: str) -> Mapping[str, bytes]:
        return {}

    def containers(self, view: EnsembleView, options: OperatorOptions) -> Sequence[dict[str, Any]]:
        def probe(path: str, period: int, failures: int) -> dict[str, Any]:
            get = {"path": path, "port": "metrics"}
            return {"httpGet": get, "periodSeconds": period, "timeoutSeconds": 3, "failureThreshold": failures}

        node = {
            "name": "raft",
            "args": [
                "node",
                f"--data={DATA_DIRECTORY}",
                f"--credentials={CREDENTIALS_DIRECTORY}",
                f"--advertise={_advertised(view, '$(POD_NAME)')}",
            ],
            "env": [{"name": "TENURE_LOG_FORMAT", "value": options.log_format}],
            "ports": [
                {"name": "raft", "containerPort": names.RAFT_PORT},
                {"name": "metrics", "containerPort": names.RAFT_STATUS_PORT},
            ],
            "readinessProbe": probe("/readyz", 2, 3),
            "livenessProbe": probe("/healthz", 10, 6),
            "resources": _RESOURCES if view.spec.allowed_namespaces is None else _SHARED_RESOURCES,
        }
        return [node]

    async def observe(self, view: EnsembleView) -> Observation:
        self._admin = self._admin or AdminClient(view.credentials)
        dial = {
            _advertised(view, pod): format_address((ip, names.RAFT_PORT))
            for pod in view.pods
            if (ip := view.pod_ip(pod))
        }
        wanted = [_advertised(view, view.pod_name(ordinal)) for ordinal in range(view.spec.replicas)]
        founding = msgspec.convert(view.bootstrap.dump(), Founding) if view.bootstrap else None
        # The request names the cluster that it ends, so one that is left in place cannot start a second recovery.
        recover = founding is not None and view.annotations.get(RECOVER_ANNOTATION, "").strip() == founding.cluster
        running = [_advertised(view, pod) for pod in view.pods]
        statuses = await self._admin.statuses(dial)
        domain = f".{service_host(view.namespace, view.name)}:{names.RAFT_PORT}"
        plan = relocation_step(wanted, statuses, founding, running, domain)
        plan = plan or next_step(wanted, statuses, founding, recover, running)

        message = plan.message
        reason = "Converging" if plan.leader else "NoQuorum" if founding else "Starting"
        record, acted = None, False
        match plan.step:
            case Settled():
                reason = "Serving"
            case Wait():
                pass
            case Lost():
                reason = "MajorityLost"
                message += (
                    ". To go on with the data that survived, which may lack the newest writes: kubectl annotate"
                    f" --overwrite -n {view.namespace} ensemble/{view.name}"
                    f" {RECOVER_ANNOTATION}={founding.cluster if founding else ''}"
                )
            case RecordFounding():
                record = BootstrapStatus.model_validate(msgspec.to_builtins(plan.step.founding))
            case order:
                await view.confirm()
                try:
                    await self._admin.perform(order, dial, drop=(keys.RECORD, keys.TENURE, keys.TRANSFER))
                    acted = True
                except AdminError as error:
                    message += f" ({error})"

        return Observation(
            ready=plan.leader is not None,
            settled=isinstance(plan.step, Settled),
            reason=reason,
            message=message.replace(domain, ""),
            leader=_pod(plan.leader) if plan.leader else None,
            nodes={_pod(address): state.capitalize() for address, state in plan.nodes.items()},
            record=record,
            replicas=1 + max(int(_pod(address).rpartition("-")[2]) for address in plan.keep) if plan.keep else None,
            acted=acted,
        )


def _advertised(view: EnsembleView, pod: str) -> str:
    return f"{view.host(pod)}:{names.RAFT_PORT}"


def _pod(address: str) -> str:
    return address.partition(".")[0]
