"""Keeps an ensemble's Secrets: its CA, and the credentials that the CA signs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus

from tenure.common import names, tls
from tenure.controller.certificates import (
    SEED_FILE,
    Authority,
    BadSecret,
    Files,
    certified_names,
    secret_data,
    secret_files,
)
from tenure.controller.ensembles.backends.base import service_host
from tenure.controller.ensembles.objects import selector
from tenure.controller.groups.binding import ISSUER_ANNOTATION
from tenure.controller.runtime import kinds
from tenure.controller.runtime.context import OperatorContext
from tenure.controller.runtime.kinds import SECRETS, Obj, key_of, name_of
from tenure.controller.runtime.kube import ApiError
from tenure.controller.runtime.owned import ForeignObject, adopted, may_control

# A change to a pod makes the kubelet refresh its mounted Secrets at once, and not a minute or more later.
REFRESH_ANNOTATION = "tenure.dev/credentials"


@dataclass(frozen=True, kw_only=True)
class CredentialRequest:
    """A Secret to keep: a certificate for `identity` and `hosts`, and the back end's `extra` files."""

    owner: Obj
    name: str
    identity: str
    hosts: Sequence[str] = ()
    extra: Mapping[str, bytes]
    pods: Sequence[Obj]  # that mount it
    names_issuer: bool = False  # for a group whose spec does not lead to the Ensemble


def authority_name(ensemble: str) -> str:
    return f"{names.ensemble_objects(ensemble)}-ca"


class CredentialIssuer:
    """Issues and renews certificates. It decides from the cache, and reads the API server again before it writes."""

    def __init__(self, context: OperatorContext) -> None:
        self._context = context
        self._lifetime = context.options.certificate_lifetime

    async def authority(self, ensemble: Obj, *, fresh: bool = False) -> Authority:
        """Made or renewed if that is due. Raises ForeignObject and BadSecret."""
        name = authority_name(name_of(ensemble))
        secret = await self._read(ensemble, name, fresh=fresh)
        try:
            authority = Authority.load(secret_files(secret))
        except BadSecret as error:
            raise BadSecret(f"Secret {name} cannot be used: {error}") from None
        if not authority.seed or not _is_in_order(secret, ensemble):
            authority = await self._checked_against_nodes(ensemble, authority)
        if secret and not kinds.owned_by(secret, ensemble):
            # New members may start on their group's restored Secret, which is for the old group's keys. Under a new CA
            # they cannot connect with it, and read the Secret again at each try until it has been reissued.
            authority = Authority(seed=authority.seed)
        renewed = authority.renewed(self._lifetime, datetime.now(UTC))
        if renewed == authority and _is_in_order(secret, ensemble):
            return authority
        await self._write(ensemble, name, secret, renewed.files(), ensemble)
        return renewed

    async def ensure(self, ensemble: Obj, wanted: CredentialRequest) -> float:
        """Returns the seconds until something is due. Raises ForeignObject and BadSecret."""
        issuer = "/".join(key_of(ensemble)) if wanted.names_issuer else None
        for fresh in (False, True):
            authority = await self.authority(ensemble, fresh=fresh)
            secret = await self._read(wanted.owner, wanted.name, fresh=fresh)
            present, now = secret_files(secret), datetime.now(UTC)
            files, due = authority.credential(
                present, self._lifetime, now, identity=wanted.identity, hosts=wanted.hosts
            )
            files |= wanted.extra
            marked = secret is not None and kinds.annotations(secret).get(ISSUER_ANNOTATION) == issuer
            if files == present and marked and _is_in_order(secret, wanted.owner):
                break
        else:
            written = await self._write(wanted.owner, wanted.name, secret, files, ensemble, issuer)
            for pod in wanted.pods:
                await self._refresh(pod, kinds.version_of(written))
        return max((due - datetime.now(UTC)).total_seconds(), 0) + 0.1

    async def _checked_against_nodes(self, ensemble: Obj, authority: Authority) -> Authority:
        """What to go on with when the CA's Secret is missing or was restored. The nodes' Secret tells which."""
        namespace, name = key_of(ensemble)
        nodes = await self._context.kube.get(SECRETS, namespace, names.ensemble_objects(name))
        if not nodes or not may_control(ensemble, nodes):
            return authority
        files = secret_files(nodes)
        certified = certified_names(files.get(tls.CERT_FILE, b""))
        if certified and service_host(namespace, name) not in certified:
            # A copy of another namespace. With the source's keys, its pods could reach the source's store.
            return Authority()
        # The nodes keep a copy of the seed, so that deleting the CA's Secret does not change the passwords.
        return authority if authority.seed else Authority(seed=files.get(SEED_FILE, b""))

    async def _read(self, owner: Obj, name: str, *, fresh: bool) -> Obj | None:
        key = key_of(owner)[0], name
        secret = None if fresh else self._context.cache.get(SECRETS, *key)
        if not secret or not kinds.owned_by(secret, owner):
            secret = await self._context.kube.get(SECRETS, *key)
        if secret and not may_control(owner, secret):
            raise ForeignObject(SECRETS, name)
        return secret

    async def _write(
        self, owner: Obj, name: str, secret: Obj | None, files: Files, ensemble: Obj, issuer: str | None = None
    ) -> Obj:
        await self._context.owned.confirm(owner)
        wanted = adopted({"metadata": {"name": name, "labels": selector(name_of(ensemble))}}, owner)
        if issuer or (secret and ISSUER_ANNOTATION in kinds.annotations(secret)):
            wanted["metadata"]["annotations"] = {ISSUER_ANNOTATION: issuer}
        if secret is None:
            return await self._context.kube.create(SECRETS, wanted | {"data": secret_data(files)})
        data = dict.fromkeys(secret.get("data") or ()) | secret_data(files)
        return await self._context.kube.patch(SECRETS, secret, wanted | {"data": data})

    async def _refresh(self, pod: Obj, version: str) -> None:
        change = {"metadata": {"uid": kinds.uid_of(pod), "annotations": {REFRESH_ANNOTATION: version}}}
        try:
            await self._context.kube.request("PATCH", kinds.MEMBER_PODS.path(*key_of(pod)), change)
        except ApiError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT, HTTPStatus.UNPROCESSABLE_ENTITY):
                raise


def _is_in_order(secret: Obj | None, owner: Obj) -> bool:
    """Whether it exists, with the owner and the label that Tenure gives it."""
    return secret is not None and kinds.owned_by(secret, owner) and SECRETS.covers(secret)
