"""One run of a job: a command in one of this member's containers."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

from tenure.agent.commands import ContainerRunner
from tenure.agent.jobs.runner import NotStarted, RunEnd, RunResult
from tenure.agent.leased_command import LeasedCommand
from tenure.common import clock
from tenure.common.runner_protocol import EXPIRED
from tenure.election.membership import Membership
from tenure.election.phase import Step
from tenure.election.records import Job

STOP_GRACE = 1.0  # between SIGTERM and SIGKILL, if the lease allows that much
# The agent stops a run at its timeout, and records that. This much later the runner kills it, whatever the agent does.
BACKSTOP = STOP_GRACE + 1.0


@dataclass(slots=True)
class ExecRun:
    """A command that the runner has been told to start. What it prints goes to its container's log."""

    leased: LeasedCommand
    overrun: float = 0.0
    stopped: bool = False

    async def result(self) -> RunResult:
        await self.leased.over()
        command = self.leased.command
        if not command.reported:
            return RunResult(RunEnd.BROKEN, "the container stopped during the run")
        if not (error := command.result.error):
            # A program that is told to stop may exit with 0, and still not have done its work.
            return RunResult(RunEnd.BROKEN, "was stopped") if self.stopped else RunResult(RunEnd.SUCCEEDED, "exit 0")
        if self.stopped or error == EXPIRED:
            return RunResult(RunEnd.BROKEN, "was stopped")
        return RunResult(RunEnd.BUSY, error)  # so `retries` applies, as `backoffLimit` does in a Job

    def stop(self) -> None:
        self.stopped |= not self.leased.command.ended.is_set()
        self.leased.stop(STOP_GRACE)


@dataclass(frozen=True, slots=True)
class ExecRunner:
    membership: Membership
    runners: Mapping[str, ContainerRunner]

    @asynccontextmanager
    async def start(self, job: Job, key: str, token: int, allowed: Callable[[], bool]) -> AsyncIterator[ExecRun]:
        only = next(iter(self.runners)) if len(self.runners) == 1 else ""
        if (runner := self.runners.get(job.container or only)) is None:
            raise NotStarted("this pod was made before the job ran a command in that container: replace it")
        if runner.app_start is None:
            raise NotStarted(f"the container {runner.container!r} is not running")
        if not allowed():
            raise NotStarted("the tenure ended before the command was started")
        election = self.membership.election(job.led_by)
        leased = LeasedCommand(
            runner,
            election,
            token,
            "run",
            limit=clock.now() + job.timeout_ms / 1000 + BACKSTOP,
            argv=job.command,
            expand=True,  # as in a CronJob
            variables={"TENURE_TOKEN": str(token), "TENURE_IDEMPOTENCY_KEY": key},
            lane=f"job {job.name}",
        )
        run = ExecRun(leased)

        async def stop_after_drain(_token: int) -> None:
            run.stop()

        remove_step = election.add_step(Step.GRACE, stop_after_drain)
        try:
            yield run
        finally:
            remove_step()
            leased.stop(0)
