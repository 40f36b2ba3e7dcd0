"""Jobs in a group's status, and what to warn of. No I/O."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from tenure.common.clock import timestamp
from tenure.common.schedule import BadSchedule, Schedule
from tenure.controller.groups import objects
from tenure.controller.groups.status.poller import PollResult
from tenure.controller.runtime.kinds import Obj
from tenure.controller.runtime.reporting import Condition
from tenure.election.records import Checkpoint, JobRun, Presence, Trigger
from tenure.resources.jobs import JobSpec
from tenure.resources.status import JobStatus, RunStatus

FAR_BEHIND_MS = 300_000
# A job that goes wrong every second still gets only one Event of each kind in this time.
EVENT_PERIOD_MS, BACKLOG_EVENT_PERIOD_MS = 60_000, 1_800_000
_LAST_RUN = "lastScheduledTime", "lastFinishedTime", "lastSucceeded", "lastResult", "lastMember"


class JobWarning(NamedTuple):
    job: str
    reason: str
    message: str
    occasion: str  # one Event is posted for each


def entries(group: Obj, poll: PollResult | None) -> list[Obj]:
    """`status.jobs`. With no `poll`, each job stays as it is."""
    old, jobs = _by_name(group), []
    for job in objects.spec_of(group).jobs:
        entry = said = old.get(job.name) or {"name": job.name}
        if poll and (job.name in poll.checkpoints or job.name in poll.triggers):
            entry = _entry(job, poll)
            # A store that has lost its data has forgotten the last run.
            if said.get("lastScheduledTime", "") > entry.get("lastScheduledTime", ""):
                entry |= {field: said[field] for field in _LAST_RUN if field in said}
        jobs.append(entry)
    return jobs


def valid(group: Obj, presences: Mapping[str, Presence]) -> Condition:
    """The condition JobsValid."""
    jobs = objects.spec_of(group).jobs
    read = {job.name: _read_schedule(job.schedule, job.time_zone) for job in jobs}
    if bad := [f"job {name} is disabled: {why}" for name, why in read.items() if isinstance(why, str)]:
        return Condition("JobsValid", False, "BadSchedule", "; ".join(bad))
    for job in jobs:
        leader = objects.route_in_status(group, job.election).pod
        presence = presences.get(leader.uid) if leader else None
        if leader and presence and presence.protocol == 1 and job.needs_new_agent and not job.suspend:
            work = "send headers" if job.record().headers else "run commands"
            message = f"job {job.name} waits, since the agent of {leader.name} is too old to {work}: replace it"
            return Condition("JobsValid", False, "OldAgent", message)
    return Condition("JobsValid", True, "Valid", "Every job's schedule can be read" if jobs else "There are no jobs")


def waiting_from_ms(job: JobSpec, entry: Obj) -> int | None:
    """The first scheduled time that has neither a result nor a run under way. From then on, the job is behind."""
    schedule, running = _read_schedule(job.schedule, job.time_zone), entry.get("running", {})
    if job.suspend or isinstance(schedule, str) or "nextScheduledTime" not in entry:
        return None
    next_ms = unix_ms(entry["nextScheduledTime"])
    if not running or "result" in running:
        return next_ms
    if job.catch_up == "Latest":
        return None  # one run will serve all that falls due meanwhile
    with suppress(BadSchedule):
        return next_ms if "trigger" in running else schedule.after(next_ms)
    return None


def warnings(before: Obj, after: Obj, now_ms: int) -> Iterator[JobWarning]:
    """What has gone wrong between two states of a group."""
    old, new = _by_name(before), _by_name(after)
    for job in objects.spec_of(after).jobs:
        name, was, entry = job.name, old.get(job.name, {}), new.get(job.name, {})
        if (run := entry.get("lastFailure")) and run != was.get("lastFailure"):
            which = f"triggered as {run['trigger']}" if "trigger" in run else f"for {run['scheduledTime']}"
            message = f"The run of job {name} {which} failed on {run.get('member')}: {run['result']}"
            occasion = run.get("trigger") or unix_ms(run["finishedTime"]) // EVENT_PERIOD_MS
            yield JobWarning(name, "JobFailed", message, f"{name}/{occasion}")
        if (count := entry.get("missed", 0) - was.get("missed", 0)) > 0:
            message = f"Job {name} missed its startingDeadline {count} time(s), last for {entry['lastMissedTime']}"
            occasion = unix_ms(entry["lastMissedTime"]) // EVENT_PERIOD_MS
            yield JobWarning(name, "JobMissed", message, f"{name}/{occasion}")
        if (since_ms := waiting_from_ms(job, entry)) is not None and now_ms >= since_ms + FAR_BEHIND_MS:
            message = f"Job {name} is behind: its run for {timestamp(since_ms)} still waits. `tenure jobs` shows more."
            yield JobWarning(name, "JobBehind", message, f"{name}/{now_ms // BACKLOG_EVENT_PERIOD_MS}")


def next_warning_in(group: Obj, now_ms: int) -> float | None:
    """The seconds until a job may be found far behind, though nothing in the store changes."""
    known = _by_name(group)
    since = (waiting_from_ms(job, known.get(job.name, {})) for job in objects.spec_of(group).jobs)
    left = [each + FAR_BEHIND_MS - now_ms for each in since if each is not None]
    return min([BACKLOG_EVENT_PERIOD_MS, *(each for each in left if each > 0)]) / 1000 if left else None


def unix_ms(time: str) -> int:
    return round(datetime.fromisoformat(time).timestamp() * 1000)


def _by_name(group: Obj) -> dict[str, Obj]:
    return {each["name"]: each for each in group.get("status", {}).get("jobs", ())}


def _entry(job: JobSpec, poll: PollResult) -> Obj:
    checkpoint = poll.checkpoints.get(job.name) or Checkpoint(done_through_ms=0)
    token, leader = poll.elections.get(job.election, (0, None))
    running = checkpoint.running if leader and checkpoint.running and checkpoint.running.token == token else None
    entry = JobStatus(
        name=job.name,
        missed=checkpoint.missed or None,
        last_missed_time=timestamp(checkpoint.last_missed_ms) if checkpoint.missed else None,
        failed=checkpoint.failed or None,
        next_scheduled_time=_next_time(job, checkpoint),
        running=_run(running) if running else None,
        triggered=_triggered(checkpoint.triggered or poll.triggers.get(job.name)),
        last_triggered=_run(checkpoint.last_triggered) if checkpoint.last_triggered else None,
        last_failure=_run(checkpoint.last_failure) if checkpoint.last_failure else None,
        results=list(map(_run, checkpoint.results)) or None,
    )
    last = JobStatus(
        name=job.name,
        last_scheduled_time=timestamp(checkpoint.last_scheduled_ms),
        last_finished_time=timestamp(checkpoint.last_finished_ms),
        last_succeeded=checkpoint.last_succeeded,
        last_result=checkpoint.last_result,
        last_member=checkpoint.last_member,
    )
    return entry.dump() | (last.dump() if checkpoint.last_scheduled_ms else {})


def _next_time(job: JobSpec, checkpoint: Checkpoint) -> str | None:
    schedule = _read_schedule(job.schedule, job.time_zone)
    if isinstance(schedule, Schedule) and checkpoint.schedule == f"{job.schedule} {job.time_zone}":
        with suppress(BadSchedule):
            return timestamp(schedule.after(checkpoint.done_through_ms))
    return None


def _run(run: JobRun) -> RunStatus:
    return RunStatus(
        scheduled_time=timestamp(run.scheduled_ms),
        trigger=run.trigger or None,
        member=run.member or None,
        started_time=timestamp(run.started_ms) if run.started_ms else None,
        finished_time=timestamp(run.finished_ms) if run.finished_ms else None,
        succeeded=run.succeeded if run.finished_ms else None,
        result=run.result or None,
    )


def _triggered(trigger: Trigger | None) -> RunStatus | None:
    return _run(JobRun(scheduled_ms=trigger.at_ms, trigger=trigger.id, result=trigger.last_result)) if trigger else None


@lru_cache(maxsize=1024)
def _read_schedule(schedule: str, time_zone: str) -> Schedule | str:
    """The schedule, or what is wrong with it."""
    try:
        return Schedule(schedule, time_zone)
    except BadSchedule as error:
        return str(error)
