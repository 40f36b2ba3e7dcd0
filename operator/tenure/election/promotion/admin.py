"""What the operator reads and writes of a group's promotion."""

from urllib.parse import unquote

from msgspec.structs import replace

from tenure.election.keys import Keys
from tenure.election.promotion.records import MemberReport, PromotionState
from tenure.election.records import BadValue, decode, encode
from tenure.store.base import Committed, Store, StoreUnavailable

ATTEMPTS = 20


async def read_reports(store: Store, keys: Keys) -> dict[str, MemberReport]:
    """By the member's name. One that cannot be read is left out. Raises StoreError."""
    reports = {}
    for entry in await store.list(keys.reports):
        try:
            reports[unquote(entry.key.removeprefix(keys.reports))] = decode(entry.value, MemberReport)
        except BadValue:
            continue
    return reports


async def accept_data_loss(store: Store, keys: Keys, token: int, to_uid: str) -> None:
    """Lets that member be promoted whatever it lacks, unless a later tenure than `token` has served.

    The permission ends with the next promotion of any member. Safe to repeat. Raises StoreError.
    """
    for _ in range(ATTEMPTS):
        if (entry := await store.get(keys.promotion_state)) is None:
            raise StoreUnavailable("no member with the hooks has held the lease yet")
        state = decode(entry.value, PromotionState)
        if state.served_token > token or (state.serves(token) and state.served_by and state.served_by.uid == to_uid):
            return
        allowed = encode(replace(state, accepted_loss=to_uid))
        if isinstance(await store.txn({entry.key: entry.version}, {entry.key: allowed}), Committed):
            return
    raise StoreUnavailable("the state of the promotion kept changing")
