"""Gives a group that was restored from a backup the values and job checkpoints that it had.

A group's keys are under its UID, and a restored group has a new one. Its restored Secret names the old keys. They are
carried over before that Secret is reissued, so no agent of the new group finds them missing. Elections are not: the
new group starts its own.

Whoever may write Secrets in the namespace can put any name into that Secret, so `source_of` checks it.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from tenure.common import tls
from tenure.controller.certificates import Authority, certified_names, secret_files
from tenure.controller.runtime.kinds import Obj, key_of, uid_of
from tenure.election.keys import Keys
from tenure.store.base import Store, StoreUnavailable, Unknown

log = logging.getLogger(__name__)

_FOLDERS = ("data/", "jobs/")
_LIST_TIMEOUT = 20.0  # a group's values can come to 16 MiB


class Source(NamedTuple):
    """Where a restored group's data is."""

    keys: Keys
    keep: bool  # the group that was backed up may still be using it


def source_of(secret: Obj, group: Obj, ensemble: Obj, authority: Authority, users: Sequence[Obj]) -> Source | None:
    """None if the Secret names no keys that this group may take. `users` are the groups on the Ensemble."""
    files, (namespace, name) = secret_files(secret), key_of(group)
    identity = next((each for each in certified_names(files.get(tls.CERT_FILE, b"")) if each.startswith(tls.GROUP)), "")
    parts = identity.removeprefix(tls.GROUP).split("/")
    if len(parts) != 4 or not all(parts[:3]) or parts[1] != name or parts[2] == uid_of(group):
        return None
    keys = Keys.of(*parts[:3])
    if tls.GROUP + keys.prefix != identity:
        return None
    if "external" in ensemble["spec"]:  # it is not part of the backup, and only its own namespace uses it
        return Source(keys, keep=True)
    if parts[0] == namespace:
        return Source(keys, keep=False)
    # A copy of another namespace. If the Ensemble was copied too, the keys are nobody's.
    if key_of(ensemble)[0] == namespace and all(uid_of(user) != parts[2] for user in users):
        return Source(keys, keep=False)
    # Otherwise the Secret must be the source's real credential, with which its holder could read the keys anyway.
    return Source(keys, keep=True) if authority.has_issued(files, identity) else None


async def carry_over(store: Store, old: Keys, new: Keys, *, keep_old: bool) -> None:
    """Safe to repeat, and overwrites nothing. Raises StoreError.

    Without `keep_old`, each key is moved in one step, so that the store needs no room for a second copy.
    """
    count = 0
    for folder in _FOLDERS:
        for entry in await store.list(old.prefix + folder, timeout=_LIST_TIMEOUT):
            key = new.prefix + entry.key.removeprefix(old.prefix)
            # The other replica may have moved it already, and the app may have deleted it since.
            moved = {} if keep_old else {entry.key: entry.version}
            outcome = await store.txn({key: None, **moved}, {key: entry.value}, [*moved])
            if isinstance(outcome, Unknown):
                raise StoreUnavailable(outcome.cause or "a write got no answer")
            count += 1
    if not keep_old:
        await store.purge(old.prefix)
    if count:
        log.info("%s was restored, and has the %d keys of %s", new.prefix, count, old.prefix)
