"""One run of a job: a POST to this member's app."""

import asyncio
import math
import re
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path

import httptools

from tenure.agent.headers import BadSecret, header_values
from tenure.agent.jobs.runner import NotStarted, RunEnd, RunResult
from tenure.common import clock, web_client
from tenure.common.proxy_protocol import proxy_header
from tenure.election.records import Job

BUSY_STATUSES = 408, 429, 502, 503, 504
# The open connection is the only sign that a handler still works. Servers such as uvicorn close theirs when the agent
# hangs up, and let the handler go on. So the agent hangs up on a run that has timed out only as a last resort.
LEAST_OVERRUN = 600.0


@dataclass(slots=True)
class HttpRun:
    """A request that has been sent."""

    call: web_client.Call
    overrun: float

    async def result(self) -> RunResult:
        try:
            reply = await self.call.reply(max_body=0)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return RunResult(RunEnd.BROKEN, "the answer is not HTTP")
        except web_client.RequestFailed as error:
            return RunResult(RunEnd.BROKEN, str(error))
        except OSError as error:
            return RunResult(RunEnd.BROKEN, f"the connection failed: {error}")
        summary = f"HTTP {reply.status}"
        if reply.status in BUSY_STATUSES:
            return RunResult(RunEnd.BUSY, summary, retry_after(reply.headers.get("retry-after", ""), clock.unix_ms()))
        return RunResult(RunEnd.SUCCEEDED if 200 <= reply.status < 300 else RunEnd.FAILED, summary)

    def stop(self) -> None:
        self.call.hang_up()


@dataclass(frozen=True, slots=True)
class HttpRunner:
    """Sends jobs' requests to the app at `address`, which expects a PROXY header on `proxied_ports`."""

    address: str
    named_ports: Mapping[str, int]
    proxied_ports: Collection[int]
    secrets: Path  # has a file SECRET/KEY for each header that names one

    @asynccontextmanager
    async def start(self, job: Job, key: str, token: int, allowed: Callable[[], bool]) -> AsyncIterator[HttpRun]:
        if (port := job.port if isinstance(job.port, int) else self.named_ports.get(job.port)) is None:
            raise NotStarted(f"the pod has no port named {job.port!r}")
        preamble = proxy_header(None, None) if port in self.proxied_ports else b""
        try:
            headers = header_values(job.headers, self.secrets)
        except BadSecret as error:
            raise NotStarted(str(error)) from None
        async with AsyncExitStack() as connection:
            try:
                async with asyncio.timeout(job.timeout_ms / 1000):
                    call = await connection.enter_async_context(web_client.dial(self.address, port, math.inf, preamble))
            except web_client.RequestFailed as error:
                raise NotStarted(str(error)) from None
            except TimeoutError:
                raise NotStarted("the app did not accept the connection") from None
            if not allowed():
                raise NotStarted("the tenure ended before the request was sent")
            try:
                call.send("POST", job.path, headers | {"Idempotency-Key": key, "Tenure-Token": str(token)})
            except (OSError, RuntimeError):  # uvloop raises the latter for a write to a closed transport
                raise NotStarted("the app closed the connection") from None
            yield HttpRun(call, max(LEAST_OVERRUN, job.timeout_ms / 1000))


def retry_after(value: str, now_ms: int) -> float:
    """The seconds that a Retry-After header asks for, as a number or as a date. 0 if it cannot be read."""
    if re.fullmatch(r"[0-9]+([.][0-9]+)?", value := value.strip()):
        return float(value)
    try:
        return max(mktime_tz(date) - now_ms / 1000, 0.0) if (date := parsedate_tz(value)) else 0.0
    except (ValueError, OverflowError):
        return 0.0
