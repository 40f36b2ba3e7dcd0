"""Reading typed values from a store."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing

from tenure.election.records import BadValue, V, decode
from tenure.store.base import Store

log = logging.getLogger(__name__)


async def follow(store: Store, key: str, kind: type[V]) -> AsyncGenerator[tuple[V, str] | None, None]:
    """A key's value and version as they change. One that cannot be read is logged and changes nothing."""
    async with aclosing(store.watch(key)) as entries:
        async for entry in entries:
            try:
                state = (decode(entry.value, kind), entry.version) if entry else None
            except BadValue as error:
                log.error("%s: %s", key, error)
            else:
                yield state
