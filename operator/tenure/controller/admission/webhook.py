"""The admission webhook that injects the agent, and the certificate that it serves with."""

import asyncio
import base64
import ssl
import tempfile
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import Path

import kopf

from tenure.common import clock, names, tls
from tenure.controller.admission import injection
from tenure.controller.certificates import Authority, BadSecret, Files, secret_data, secret_files, write_directory
from tenure.controller.ensembles import Ensembles
from tenure.controller.runtime import kinds
from tenure.controller.runtime.context import OperatorContext
from tenure.controller.runtime.kinds import GROUPS, SECRETS, Kind, Obj
from tenure.controller.runtime.kube import ApiError
from tenure.controller.runtime.reporting import condition_of
from tenure.resources.group import GroupSpec

# A group and its workload are often applied together, and a refused pod costs its controller a back-off.
GROUP_WAIT = 1.5
# The operator may read only these two objects of their kinds, by name, so it asks for them and keeps no watch.
CHECK_PERIOD = 20.0
CONFIGURATIONS = Kind(
    "admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration", "mutatingwebhookconfigurations"
)


class Webhook:
    """Gives each new member its agent, and keeps the API server trusting the webhook's certificate.

    Both replicas share a CA, in a Secret that the chart ships empty. Each signs a certificate for itself.
    """

    def __init__(self, context: OperatorContext, ensembles: Ensembles) -> None:
        self._context = context
        self._ensembles = ensembles
        self._tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._directory = tempfile.TemporaryDirectory(prefix="tenure-webhook-")
        self._files: Files = {}
        self._trusted = asyncio.Event()
        self._listening = False
        self._resolv_conf = Path("/etc/resolv.conf").read_text()
        context.watches.admission.settings.admission.server = self._serve
        context.readiness.append(lambda: None if self._listening else "the webhook has no certificate yet")
        context.queue("webhook", self._renew, longest_retry=2.0).add(context.options.webhook)

    async def admit(self, pod: Obj) -> Obj:
        """The pod with its agent. Raises InjectionError."""
        namespace, name = pod["metadata"]["namespace"], kinds.labels(pod).get(names.GROUP_LABEL)
        if not name:
            raise injection.InjectionError(f"the label {names.GROUP_LABEL} is empty; it must name a LeadershipGroup")
        deadline, options = clock.now() + GROUP_WAIT, self._context.options
        # From the server, which brings the cache up to date: a cached group could be an earlier one of the same name.
        # A new group is bound meanwhile by the binder. Admission writes nothing, since it may be a dry run.
        group = await self._context.kube.get(GROUPS, namespace, name)
        while not (group and self._ensembles.address(group)) and clock.now() < deadline:
            await asyncio.sleep(0.05)
            group = self._context.cache.get(GROUPS, namespace, name) or group

        subject = f"LeadershipGroup {name!r}, which the label {names.GROUP_LABEL} names,"
        if group is None:
            raise injection.InjectionError(f"{subject} does not exist in namespace {namespace}")
        if kinds.deleting(group):
            raise injection.InjectionError(f"{subject} is being deleted")
        spec = GroupSpec.model_validate(group["spec"])
        if (address := self._ensembles.address(group)) is None:
            ready = condition_of(group, "Ready") or {}
            why = ready["message"] if ready.get("status") == "False" else "The group's condition Ready will say why."
            raise injection.InjectionError(f"{subject} has an Ensemble that is missing or cannot be used. {why}")
        wanted = injection.Injection(
            group=name,
            group_uid=kinds.uid_of(group),
            spec=spec,
            image=options.image,
            store=address,
            image_pull_secrets=options.image_pull_secrets,
            image_pull_policy=options.image_pull_policy,
            log_format=options.log_format,
            limit_ranges=self._context.cache.list(kinds.LIMIT_RANGES, namespace),
            # Not watched: a quota's status changes with every pod in its namespace.
            quotas=await self._context.kube.list(kinds.QUOTAS, namespace),
            resolv_conf=self._resolv_conf,
        )
        return injection.inject(pod, wanted)

    async def _serve(self, handle: kopf.WebhookFn) -> AsyncIterator[kopf.WebhookClientConfig]:
        await self._trusted.wait()
        # kopf would stop listening for a moment if its files changed, so renewals go straight into the context.
        first = Path(self._directory.name, "first")
        write_directory(first, self._files)
        files = {"certfile": first / tls.CERT_FILE, "pkeyfile": first / tls.KEY_FILE}
        async with kopf.WebhookServer(port=self._context.options.webhook_port, context=self._tls, **files) as server:  # type: ignore[arg-type]
            async for config in server(handle):
                self._listening = True
                yield config

    async def _renew(self, name: str) -> float:
        kube, options, now = self._context.kube, self._context.options, datetime.now(UTC)
        secret = await kube.get(SECRETS, options.namespace, name)
        configuration = await kube.get(CONFIGURATIONS, "", name)
        if secret is None or configuration is None:
            missing = SECRETS if secret is None else CONFIGURATIONS
            raise ApiError(HTTPStatus.NOT_FOUND, f"{missing.kind} {name} is missing; `helm upgrade` restores it")
        try:
            stored = Authority.load(secret_files(secret))
        except BadSecret:
            stored = Authority()  # nothing else rests on this CA, so a new one loses nothing
        authority = stored.renewed(options.certificate_lifetime, now)
        if authority != stored:
            data = dict.fromkeys(secret.get("data") or ()) | secret_data(authority.files())
            await kube.patch(SECRETS, secret, {"data": data})

        bundle = base64.b64encode(authority.bundle).decode()
        hooks = configuration["webhooks"]
        if any(hook["clientConfig"].get("caBundle") != bundle for hook in hooks):
            trusting = [hook | {"clientConfig": hook["clientConfig"] | {"caBundle": bundle}} for hook in hooks]
            await kube.patch(CONFIGURATIONS, configuration, {"webhooks": trusting})

        hosts = [f"{name}.{options.namespace}.svc"]
        files, due = authority.credential(self._files, options.certificate_lifetime, now, hosts=hosts)
        if files != self._files:
            directory = Path(self._directory.name, "newest")
            write_directory(directory, files)
            self._tls.load_cert_chain(directory / tls.CERT_FILE, directory / tls.KEY_FILE)
            self._files = files
        self._trusted.set()
        return min((due - now).total_seconds() + 0.1, CHECK_PERIOD)
