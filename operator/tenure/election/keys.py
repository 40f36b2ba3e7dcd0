"""Where a group keeps things in its store.

    <namespace>/<group>/<group UID>/
        roster                          written by the operator alone
        rebalancing                     the operator's recent moves of elections
        members/<pod name>              whether that member can lead, and why not
        elections/<path>/@record        the lease
        elections/<path>/@tenure        a copy of the record that renewals leave alone
        elections/<path>/@transfer      a request to end one tenure
        elections/main/@promotion/      only in a group with hooks
            state                       who has served, and who may hold acknowledged writes
            reports/<pod name>          that member's position, and whom it follows
        data/<name>                     the application's; data/@count is how many there are
        jobs/<name>                     checkpoints
        jobs/<name>@trigger             a request to run that job now, until its leader takes it

Names are percent-encoded, so none can hold the `@` that marks an election's or a job's own keys.
"""

import re
from dataclasses import dataclass
from urllib.parse import quote

from tenure.common.names import DEFAULT_ELECTION

MAX_PATH_LENGTH = 200
MAX_PATH_SEGMENTS = 8
RECORD, TENURE, TRANSFER = "/@record", "/@tenure", "/@transfer"

_SEGMENT = re.compile(r"[A-Za-z0-9._-]+")


class BadName(ValueError):
    """The message says what is wrong with the name."""


def check_path(path: str) -> str:
    """Returns an election's or a value's name unchanged. Raises BadName."""
    if len(path) > MAX_PATH_LENGTH:
        raise BadName(f"the name has {len(path)} characters; the limit is {MAX_PATH_LENGTH}")
    segments = path.split("/")
    if len(segments) > MAX_PATH_SEGMENTS:
        raise BadName(f"{path!r} has {len(segments)} segments; the limit is {MAX_PATH_SEGMENTS}")
    for segment in segments:
        if not segment:
            raise BadName(f"{path!r} has an empty segment")
        if segment in (".", ".."):
            raise BadName(f"{path!r} has the segment {segment!r}")
        if not _SEGMENT.fullmatch(segment):
            raise BadName(f"{path!r} may hold only ASCII letters, digits, '.', '_' and '-' between its slashes")
    return path


def _escape(name: str) -> str:
    if not name:
        raise BadName("a name cannot be empty")
    return name.replace(".", "%2E") if name in (".", "..") else quote(name, safe="")


@dataclass(frozen=True, slots=True)
class Keys:
    """The names of one group's keys."""

    prefix: str

    @classmethod
    def of(cls, namespace: str, group: str, uid: str) -> "Keys":
        return cls(f"{_escape(namespace)}/{_escape(group)}/{_escape(uid)}/")

    @property
    def roster(self) -> str:
        return f"{self.prefix}roster"

    @property
    def rebalancing(self) -> str:
        return f"{self.prefix}rebalancing"

    @property
    def members(self) -> str:
        return f"{self.prefix}members/"

    @property
    def elections(self) -> str:
        return f"{self.prefix}elections/"

    @property
    def jobs(self) -> str:
        return f"{self.prefix}jobs/"

    @property
    def promotion(self) -> str:
        return f"{self.elections}{DEFAULT_ELECTION}/@promotion/"

    @property
    def promotion_state(self) -> str:
        return f"{self.promotion}state"

    @property
    def reports(self) -> str:
        return f"{self.promotion}reports/"

    def report(self, name: str) -> str:
        return self.reports + _escape(name)

    @property
    def data_count(self) -> str:
        return f"{self.prefix}data/@count"

    def member(self, name: str) -> str:
        return self.members + _escape(name)

    def record(self, election: str) -> str:
        return self.elections + check_path(election) + RECORD

    def tenure(self, election: str) -> str:
        return self.elections + check_path(election) + TENURE

    def transfer(self, election: str) -> str:
        return self.elections + check_path(election) + TRANSFER

    def data(self, name: str) -> str:
        return f"{self.prefix}data/{_escape(check_path(name))}"

    def job(self, name: str) -> str:
        return self.jobs + _escape(name)

    def trigger(self, job: str) -> str:
        return f"{self.job(job)}@trigger"

    def election_of(self, key: str) -> str | None:
        """The election whose record `key` is."""
        is_record = key.startswith(self.elections) and key.endswith(RECORD)
        return key[len(self.elections) : -len(RECORD)] if is_record else None
