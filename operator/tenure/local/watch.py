"""Follows a local group in its store: who leads, who cannot and why, and how jobs have ended."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from contextlib import aclosing, suppress
from typing import Any

from tenure.common import clock
from tenure.election.keys import Keys
from tenure.election.records import Checkpoint, Presence, Record, State, decode
from tenure.election.values import follow
from tenure.store.base import Store, StoreError

POLL = 0.2  # a store can watch a key, but not a folder
WORTH_SAYING_AFTER = 3.0  # every member is unable to lead for a moment when its program starts


async def tenures(store: Store, keys: Keys, election: str, callback: Callable[[str | None, int], object]) -> None:
    """Calls back with the leader and its token, now and at each change. The leader is None after a release."""
    async with aclosing(follow(store, keys.tenure(election), Record)) as states:
        async for state in states:
            if state:
                record = state[0]
                callback(record.holder.name if record.holder and record.state is State.HELD else None, record.token)


async def elections(
    store: Store, keys: Keys, declared: Iterable[str], watch: Callable[[str], Coroutine[Any, Any, None]]
) -> None:
    """Runs `watch` for each election, also for those that are registered later."""
    watched, found = set(), list(declared)
    async with asyncio.TaskGroup() as tasks:
        while True:
            for election in found:
                if election not in watched:
                    watched.add(election)
                    tasks.create_task(watch(election))
            await asyncio.sleep(POLL)
            with suppress(StoreError):
                found = [name for entry in await store.list(keys.elections) if (name := keys.election_of(entry.key))]


async def objections(store: Store, keys: Keys) -> dict[str, str]:
    """Why each member cannot lead, or an empty string if it can. One whose agent has not spoken yet is left out."""
    presences = [decode(entry.value, Presence) for entry in await store.list(keys.members)]
    return {presence.uid: presence.ineligible for presence in presences}


async def report_health(store: Store, keys: Keys, output: Callable[[str], object]) -> None:
    able_at: dict[str, float] = {}
    said: dict[str, str] = {}
    while True:
        with suppress(StoreError):
            for member, reason in (await objections(store, keys)).items():
                if not reason or member not in able_at:
                    able_at[member] = clock.now()
                is_due = not reason or clock.now() > able_at[member] + WORTH_SAYING_AFTER
                if is_due and reason != said.get(member, ""):
                    said[member] = reason
                    output(f"{member} cannot lead: {reason}" if reason else f"{member} can lead")
        await asyncio.sleep(POLL)


async def report_runs(store: Store, keys: Keys, job: str, output: Callable[[str], object]) -> None:
    """Reports each run's result, and each new reason why one has to be tried again."""
    said: list[object] = []
    async with aclosing(follow(store, keys.job(job), Checkpoint)) as states:
        async for state in states:
            if state:
                news = _news(job, state[0])
                for event, line in news.items():
                    if event not in said:
                        output(line)
                said = list(news)


def _news(job: str, checkpoint: Checkpoint) -> dict[object, str]:
    """Lines, oldest first, each under a key that stays the same while the checkpoint still tells of it."""
    news: dict[object, str] = {
        run: f"{run.member} ran the job {job}: {run.result}" for run in reversed(checkpoint.results)
    }
    # `last_result` is a scheduled run's final result too, which is not news.
    is_pending = checkpoint.last_scheduled_ms > checkpoint.done_through_ms
    for setback in (is_pending and checkpoint.last_result, checkpoint.triggered and checkpoint.triggered.last_result):
        if setback:
            news[setback] = f"the job {job} has not ended: {setback}"
    return news
