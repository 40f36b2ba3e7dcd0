"""The headers that users give their jobs and hooks. A value from a Secret is read from the pod's own volume."""

import re
from collections.abc import Iterable
from pathlib import Path

from tenure.election.records import JobHeader

MAX_SECRET_BYTES = 8192


class BadSecret(Exception):
    """The message names the Secret and what is wrong with it, and never holds its value."""


def header_values(headers: Iterable[JobHeader], secrets: Path) -> dict[str, str]:
    """`secrets` has a file SECRET/KEY for each. It is read for each request, so a changed Secret needs no restart."""
    return {header.name: _read_secret(header, secrets) if header.secret else header.value for header in headers}


def _read_secret(header: JobHeader, secrets: Path) -> str:
    subject = f"the key {header.key} of Secret {header.secret}"
    try:
        value = (secrets / header.secret / header.key).read_bytes().strip()  # `echo` ends it with a newline
    except OSError:
        raise BadSecret(f"{subject} is missing, or this pod was made before a job or hook named it") from None
    if len(value) > MAX_SECRET_BYTES or not re.fullmatch(rb"[\t -~]+", value):
        raise BadSecret(f"{subject} must be one line of 1 to {MAX_SECRET_BYTES} printable ASCII characters")
    return value.decode()
