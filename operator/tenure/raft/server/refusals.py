"""Why a node refuses a request or a connection."""

from enum import StrEnum, auto
from typing import NamedTuple

from tenure.raft.protocol.wire import Code


class RefusalCause(StrEnum):
    """The label of the metric that counts refusals."""

    INVALID = auto()
    FORBIDDEN = auto()
    # One group's quotas:
    BYTES = auto()
    KEYS = auto()
    RATE = auto()
    WATCHES = auto()
    CONNECTIONS = auto()
    # The limits of the whole ensemble:
    STORE_FULL = auto()
    OVERLOADED = auto()


class Refusal(NamedTuple):
    """The fields of a `wire.Failed`, and the cause under which it is counted."""

    cause: RefusalCause
    code: Code
    reason: str
    over_quota: bool = False


OVERLOADED = Refusal(RefusalCause.OVERLOADED, Code.BUSY, "the Raft leader has too many requests waiting")
