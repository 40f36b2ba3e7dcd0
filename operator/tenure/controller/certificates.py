"""When certificates are renewed, and what their Secrets hold. No I/O but `write_directory`.

With a lifetime L, a certificate is renewed after L/3 and a CA lasts 4L. Halfway through a CA's life its
successor joins the trusted bundle, and starts to sign only L/2 later, when everyone has long had that bundle.
Each decision follows from a Secret's content and the clock, and each Secret is written on condition of its
version, so two operators that both act agree.
"""

import base64
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization

from tenure.common import pki, tls

Files = dict[str, bytes]

SEED_FILE = "seed"
_FORMAT = b"1"
_CA_LIFETIMES = 4
_MAX_CAS = 3


class BadSecret(Exception):
    """A CA's Secret cannot be read. It is left as it is."""


@dataclass(frozen=True)
class Authority:
    """The content of a CA's Secret: the CAs that are trusted now, with their keys."""

    cas: tuple[pki.KeyPair, ...] = ()  # oldest first
    seed: bytes = field(default=b"", repr=False)  # never changes; a back end derives passwords from it

    @classmethod
    def load(cls, files: Mapping[str, bytes]) -> "Authority":
        if not files:
            return cls()
        if files.get("format") != _FORMAT:
            raise BadSecret("it is damaged, or was written by a newer release")
        try:
            slots = [slot for slot in range(_MAX_CAS) if f"ca-{slot}.crt" in files]
            cas = tuple(pki.KeyPair(files[f"ca-{slot}.crt"], files[f"ca-{slot}.key"]) for slot in slots)
            for ca in cas:
                _validity(ca.cert)
                serialization.load_pem_private_key(ca.key, None)
            return cls(cas, files[SEED_FILE])
        except (KeyError, ValueError, TypeError):
            raise BadSecret("it is damaged; delete it to get a new CA") from None

    def files(self) -> Files:
        files = {"format": _FORMAT, SEED_FILE: self.seed}
        for slot, ca in enumerate(self.cas):
            files |= {f"ca-{slot}.crt": ca.cert, f"ca-{slot}.key": ca.key}
        return files

    @property
    def bundle(self) -> bytes:
        return b"".join(ca.cert for ca in self.cas)

    def renewed(self, lifetime: timedelta, now: datetime) -> "Authority":
        """Equal to this one if nothing is due."""
        cas = [ca for ca in self.cas if _validity(ca.cert)[1] > now]
        if not cas or now >= _successor_due(cas[-1], lifetime):
            cas.append(pki.make_ca(f"tenure-ca-{secrets.token_hex(8)}", lifetime * _CA_LIFETIMES))
        return replace(self, cas=tuple(cas[-_MAX_CAS:]), seed=self.seed or secrets.token_bytes(32))

    def signer(self, lifetime: timedelta, now: datetime) -> pki.KeyPair:
        started = [new for old, new in pairwise(self.cas) if now >= _signs_from(old, new, lifetime)]
        return started[-1] if started else self.cas[0]

    def next_change(self, lifetime: timedelta, now: datetime) -> datetime:
        switches = [_signs_from(old, new, lifetime) for old, new in pairwise(self.cas)]
        return min([_successor_due(self.cas[-1], lifetime), *(time for time in switches if time > now)])

    def credential(
        self,
        present: Mapping[str, bytes],
        lifetime: timedelta,
        now: datetime,
        *,
        identity: str = "",
        hosts: Sequence[str] = (),
    ) -> tuple[Files, datetime]:
        """A credentials directory's files, and when to ask again. The `present` certificate stays if it is good."""
        signer = self.signer(lifetime, now)
        pair = pki.KeyPair(present.get(tls.CERT_FILE, b""), present.get(tls.KEY_FILE, b""))
        if not _is_issued(pair, signer, {identity, *hosts} - {""}) or now >= _renewal(pair, lifetime):
            pair = pki.issue(signer, lifetime, identity=identity, hosts=hosts)
        files = {tls.CA_FILE: self.bundle, tls.CERT_FILE: pair.cert, tls.KEY_FILE: pair.key}
        return files, min(_renewal(pair, lifetime), self.next_change(lifetime, now))

    def has_issued(self, files: Mapping[str, bytes], identity: str) -> bool:
        """Whether the files hold a certificate from one of these CAs for that identity, and its key."""
        pair = pki.KeyPair(files.get(tls.CERT_FILE, b""), files.get(tls.KEY_FILE, b""))
        return any(_is_issued(pair, ca, {identity}) for ca in self.cas)


def certified_names(cert: bytes) -> list[str]:
    """The DNS names and the identity that a certificate is for. Empty if it cannot be read."""
    try:
        named = x509.load_pem_x509_certificate(cert).extensions.get_extension_for_class(x509.SubjectAlternativeName)
    except (ValueError, x509.ExtensionNotFound):
        return []
    return [str(name.value) for name in named.value]


def _is_issued(pair: pki.KeyPair, signer: pki.KeyPair, names: set[str]) -> bool:
    try:
        cert = x509.load_pem_x509_certificate(pair.cert)
        cert.verify_directly_issued_by(x509.load_pem_x509_certificate(signer.cert))
        key = serialization.load_pem_private_key(pair.key, None)
        named = cert.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (ValueError, TypeError, InvalidSignature, x509.ExtensionNotFound):
        return False
    return key.public_key() == cert.public_key() and {name.value for name in named} == names


def _validity(cert: bytes) -> tuple[datetime, datetime]:
    parsed = x509.load_pem_x509_certificate(cert)
    return parsed.not_valid_before_utc + pki.BACKDATE, parsed.not_valid_after_utc


def _renewal(pair: pki.KeyPair, lifetime: timedelta) -> datetime:
    start, end = _validity(pair.cert)
    return start + min(end - start, lifetime) / 3


def _successor_due(ca: pki.KeyPair, lifetime: timedelta) -> datetime:
    start, end = _validity(ca.cert)
    return start + min(end - start, lifetime * _CA_LIFETIMES) / 2


def _signs_from(old: pki.KeyPair, new: pki.KeyPair, lifetime: timedelta) -> datetime:
    """Sooner if the successor was made late, because the operator was down."""
    made, old_ends = _validity(new.cert)[0], _validity(old.cert)[1]
    return made + min(lifetime, old_ends - made) / 2


def secret_files(secret: Mapping[str, Any] | None) -> Files:
    return {name: base64.b64decode(value) for name, value in ((secret or {}).get("data") or {}).items()}


def secret_data(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: base64.b64encode(value).decode() for name, value in files.items()}


def write_directory(directory: Path, files: Mapping[str, bytes]) -> None:
    """Makes a private directory hold exactly `files`, each replaced in one step."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name, content in files.items():
        (directory / ".new").write_bytes(content)
        (directory / ".new").replace(directory / name)
    for path in directory.iterdir():
        if path.name not in files:
            path.unlink()
