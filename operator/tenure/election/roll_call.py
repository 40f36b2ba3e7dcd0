"""Learns through the store whether a member's agent runs.

A presence outlives its agent, and a lost node's pods stay Ready for a long time. So the operator sets `roll_call` in
the presence, and a live agent answers by publishing its own again.
"""

import asyncio
from contextlib import aclosing, suppress

from msgspec.structs import replace

from tenure.election.keys import Keys
from tenure.election.records import Member, Presence, decode, encode
from tenure.election.values import follow
from tenure.store.base import Committed, Store

ANSWER_TIMEOUT = 3.0
SILENT = "its agent does not answer"


def is_silent(presence: Presence) -> bool:
    return presence.roll_call and presence.ineligible == SILENT


async def call(store: Store, keys: Keys, member: Member) -> Presence | None:
    """The member's fresh presence, if it answers. If not, it counts as unable until it does. Raises StoreError."""
    key = keys.member(member.name)
    entry = await store.get(key)
    if entry is None or (presence := decode(entry.value, Presence)).uid != member.uid:
        return None
    # A call that another replica has begun is joined. Writing it again would keep either from finding it unanswered.
    asked, version = replace(presence, roll_call=True), entry.version
    if not presence.roll_call:
        outcome = await store.txn({key: version}, {key: encode(asked)})
        if not isinstance(outcome, Committed):
            return None
        version = outcome.versions[key]
    with suppress(TimeoutError):
        async with asyncio.timeout(ANSWER_TIMEOUT), aclosing(follow(store, key, Presence)) as states:
            async for state in states:
                if state and state[1] != entry.version and not state[0].roll_call:
                    return state[0]
    await store.txn({key: version}, {key: encode(replace(asked, ineligible=SILENT))})
    return None
