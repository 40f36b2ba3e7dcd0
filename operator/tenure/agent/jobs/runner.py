"""What the scheduler needs from a kind of run. `http_run.py` and `exec_run.py` are the two."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from tenure.election.records import Job


class RunEnd(Enum):
    SUCCEEDED = auto()
    FAILED = auto()  # the app answered with an error, or not within the job's timeout
    BUSY = auto()  # a later try may work: the app said so, or a command failed
    BROKEN = auto()  # the run began and its result was lost, perhaps because it killed the app
    NOT_SENT = auto()


@dataclass(frozen=True, slots=True)
class RunResult:
    end: RunEnd
    summary: str  # for status, such as "HTTP 200"
    retry_after: float = 0.0  # the seconds that a busy app asked to be left alone


class NotStarted(Exception):
    """Nothing reached the app. The message goes into status, so it never holds a secret."""


class StartedRun(Protocol):
    """Work that the app has been given."""

    overrun: float  # how many seconds after its timeout it is told to stop

    async def result(self) -> RunResult:
        """Returns only once the work has ended, as far as that can be known. The job's next run waits for this."""

    def stop(self) -> None:
        """Tells the work to end. It may be called more than once."""


class Runner(Protocol):
    def start(
        self, job: Job, key: str, token: int, allowed: Callable[[], bool]
    ) -> AbstractAsyncContextManager[StartedRun]:
        """`key` is the same for every try of one run. `allowed` is asked at the last moment. Raises NotStarted."""
