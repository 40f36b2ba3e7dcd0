"""Follows a local group that has hooks: who serves, who follows, which hooks fail, and why nobody may lead."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress

from tenure.common import clock
from tenure.election.keys import Keys
from tenure.election.promotion.admin import read_reports
from tenure.election.promotion.records import Activity, PromotionState
from tenure.election.records import decode
from tenure.election.values import follow
from tenure.local.watch import POLL, WORTH_SAYING_AFTER
from tenure.store.base import Store, StoreError


async def tenures(store: Store, keys: Keys, callback: Callable[[str | None, int], object]) -> None:
    """As `watch.tenures` for the election "main", but a holder counts only once its app has been promoted."""
    last = None
    async with aclosing(follow(store, keys.promotion_state, PromotionState)) as states:
        async for state, _ in (each async for each in states if each):
            news = state.served_by.name if state.served_by and state.serves(state.token) else None, state.token
            if news != last:
                callback(*(last := news))


async def read_state(store: Store, keys: Keys) -> PromotionState:
    entry = await store.get(keys.promotion_state)
    return decode(entry.value, PromotionState) if entry else PromotionState(token=0)


async def followers(store: Store, keys: Keys, token: int) -> list[str]:
    return [name for name, report in (await read_reports(store, keys)).items() if report.follows(token)]


async def problems(store: Store, keys: Keys) -> list[str]:
    """A sentence for each hook that fails, and one if nobody may lead."""
    reports, state = await read_reports(store, keys), await read_state(store, keys)
    found = [
        f"the hook {report.error.hook} of {name} failed: {report.error.message}"
        for name, report in reports.items()
        if report.error
    ]
    if blocked := state.blocked:
        cure = f" To go on at the risk of losing writes: accept-data-loss {blocked.best}" if blocked.best else ""
        cure = " Type depose." if blocked.loses_nothing else cure
        found.append(f"nobody may lead: {blocked.reason.rstrip('.')}.{cure}")
    return found


async def report(store: Store, keys: Keys, output: Callable[[str], object]) -> None:
    said: set[object] = set()
    since: dict[str, float] = {}  # of each problem; a hook may fail for a moment while its app starts
    while True:
        with suppress(StoreError):
            state = await read_state(store, keys)
            since = {problem: since.get(problem, clock.now()) for problem in await problems(store, keys)}
            news: dict[object, str] = {
                (name, each.leader_token): f"{name} follows {each.leader}"
                + (f", from position {each.position}" if each.position else "")
                for name, each in (await read_reports(store, keys)).items()
                if each.activity is Activity.FOLLOWING
            }
            news |= {problem: problem for problem, at in since.items() if clock.now() > at + WORTH_SAYING_AFTER}
            if state.warning:
                news[state.served_token, state.warning] = f"Warning: {state.warning}"
            for event, line in news.items():
                if event not in said:
                    output(line)
            said = set(news)
        await asyncio.sleep(POLL)
