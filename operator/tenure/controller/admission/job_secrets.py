"""The volume through which an agent reads the Secrets that the headers of its jobs and hooks name.

The kubelet delivers the values and keeps them fresh, so they pass through neither the operator nor the store.
"""

from typing import Any

from tenure.common import names
from tenure.resources.group import GroupSpec

MOUNT: dict[str, Any] = {"name": "tenure-job-secrets", "mountPath": names.JOB_SECRETS, "readOnly": True}


def keys(spec: GroupSpec) -> list[tuple[str, str]]:
    """Each Secret's name and key, once and in order."""
    hooks = spec.hooks.by_name.values() if spec.hooks else ()
    requests = [*(job.http_post for job in spec.jobs), *(hook.http_post for hook in hooks)]
    headers = [header.record() for request in requests if request for header in request.http_headers]
    return sorted({(header.secret, header.key) for header in headers if header.secret})


def volume(spec: GroupSpec) -> dict[str, Any] | None:
    """Every source is optional, so a missing Secret holds up its job and not the pod."""
    sources = [
        {"secret": {"name": name, "optional": True, "items": [{"key": key, "path": f"{name}/{key}"}]}}
        for name, key in keys(spec)
    ]
    return {"name": MOUNT["name"], "projected": {"defaultMode": 0o444, "sources": sources}} if sources else None
