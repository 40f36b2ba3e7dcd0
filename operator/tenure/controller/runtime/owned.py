"""Makes, repairs and adopts the objects that a group or an ensemble owns.

Server-side apply cannot do this job. It never removes what another manager has set, such as a selector that would
send a leader Service's traffic to every pod, nor what release 0.1.0 wrote, and it takes over any object of the right
name. tests/integration/test_owned_objects.py shows each.
"""

import asyncio
import hashlib
import json
from dataclasses import dataclass
from typing import Any

from tenure.common import clock
from tenure.common.backoff import backoff
from tenure.controller.runtime import kinds
from tenure.controller.runtime.cache import Cache
from tenure.controller.runtime.kinds import Key, Kind, Obj, key_of, uid_of, version_of
from tenure.controller.runtime.kube import Kube, StaleView
from tenure.version import VERSION

# Records the last write: a digest of the wanted object, to notice when that changes, and the names of its fields, to
# remove those that are no longer wanted.
APPLIED = "tenure.dev/applied"
# During an upgrade, an operator of another release may undo our write at once. Each time, we wait longer to redo it.
FIRST_YIELD, LONGEST_YIELD = 2.0, 60.0


class ForeignObject(Exception):
    """An object has the name that Tenure needs, and is somebody else's. No watch reports its removal: look again."""

    def __init__(self, kind: Kind, name: str) -> None:
        super().__init__(f"{kind.kind} {name} exists and belongs to something else; delete or rename it")


@dataclass(slots=True)
class _LastWrite:
    """This replica's last write to one object."""

    version: str
    digest: str
    undone: int  # how many times in a row another release had undone the write before it
    redo_at: float | None = None  # set once another release has undone this one


class OwnedObjects:
    """Compares wanted objects with the cache, and writes only those that differ."""

    def __init__(self, kube: Kube, cache: Cache) -> None:
        self._kube = kube
        self._cache = cache
        self._writes: dict[tuple[Kind, Key], _LastWrite] = {}

    async def ensure(self, kind: Kind, owner: Obj, wanted: Obj) -> Obj:
        """Makes the object hold every field of `wanted`, with no request if it does. Raises ForeignObject and ApiError.

        `kind` must be watched. Namespace, owner and the managed-by label are added. Lists are replaced whole, other
        people's fields are kept, and a field that is None must be absent. An orphan of that name is adopted.
        """
        wanted = adopted(wanted, owner)
        key = key_of(wanted)
        current = self._cache.get(kind, *key)
        if current and kinds.owned_by(current, owner) and self._can_stay(kind, current, wanted):
            return current
        current = await self._kube.get(kind, *key)
        if current and not may_control(owner, current):
            raise ForeignObject(kind, key[1])
        if current and self._can_stay(kind, current, wanted):
            return current
        await self.confirm(owner)
        if current:
            changes = with_removals(_stamped(wanted), _applied(current).get("fields"))
            written = await self._kube.patch(kind, current, changes)
        else:
            written = await self._kube.create(kind, _stamped(wanted))
        self._writes = {old: write for old, write in self._writes.items() if self._cache.get(old[0], *old[1])}
        last = self._writes.get((kind, key))
        undone = last.undone + 1 if last and last.redo_at else 0
        self._writes[kind, key] = _LastWrite(version_of(written), digest(wanted), undone)
        return written

    async def prune(self, kind: Kind, owner: Obj, keep: set[str]) -> None:
        """Deletes the objects of `owner` whose names are not in `keep`."""
        for obj in self._cache.children(kind, owner):
            if kinds.name_of(obj) not in keep and not kinds.deleting(obj):
                await self.confirm(owner)
                await self._kube.delete(kind, obj)

    async def confirm(self, owner: Obj) -> None:
        """Raises StaleView unless `owner` has the server's spec, so that a replica with an old view undoes nothing."""
        kind = kinds.GROUPS if owner["kind"] == kinds.GROUPS.kind else kinds.ENSEMBLES
        live = await self._kube.get(kind, *key_of(owner))
        if not live or any(live["metadata"].get(f) != owner["metadata"].get(f) for f in ("uid", "generation")):
            raise StaleView(f"{kind.kind} {kinds.name_of(owner)} has changed")

    def _can_stay(self, kind: Kind, current: Obj, wanted: Obj) -> bool:
        """Whether `current` is as wanted, or must be left to another release for now."""
        applied, last = _applied(current), self._writes.get((kind, key_of(current)))
        if applied.get("digest") == digest(wanted):
            # The server may respell a value that we wrote (1000m as 1), which is no reason to write it again.
            return bool(last and last.version == version_of(current)) or holds(current, wanted)
        if not last or last.digest != digest(wanted) or not applied or applied.get("release") == VERSION:
            return False
        if last.redo_at is None:
            delay = backoff(last.undone + 1, FIRST_YIELD, LONGEST_YIELD)
            last.redo_at = clock.now() + delay
            # A little late, since a timer may fire a moment before its time.
            asyncio.get_running_loop().call_later(delay + 0.1, self._cache.announce, kind, key_of(current))
        return clock.now() < last.redo_at


def may_control(owner: Obj, obj: Obj) -> bool:
    """Whether `obj` is the owner's, or an orphan for it to adopt.

    An orphan is an object that Tenure made and nothing controls. Restoring a backup leaves orphans, since Velero and
    its like drop owner references. An owner that is being deleted adopts none: `--cascade=orphan` has just made them.
    """
    orphan = kinds.labels(obj).get(kinds.MANAGED_BY) == kinds.MANAGER and not kinds.controller_of(obj)
    return kinds.owned_by(obj, owner) or (orphan and not kinds.deleting(owner))


def adopted(obj: Obj, owner: Obj) -> Obj:
    """`obj` as a child of `owner`. None of the owner's labels are copied, or Argo CD would prune the child."""
    reference = {
        "apiVersion": owner["apiVersion"],
        "kind": owner["kind"],
        "name": kinds.name_of(owner),
        "uid": uid_of(owner),
        "controller": True,
    }
    labels = kinds.labels(obj) | {kinds.MANAGED_BY: kinds.MANAGER}
    metadata = {"namespace": key_of(owner)[0], "labels": labels, "ownerReferences": [reference]}
    return obj | {"metadata": obj["metadata"] | metadata}


def holds(current: Any, wanted: Any) -> bool:
    """Whether `current` has all that `wanted` has. The server drops empty values and fills in defaults."""
    if isinstance(wanted, dict):
        have = {} if current is None else current
        return isinstance(have, dict) and all(holds(have.get(name), value) for name, value in wanted.items())
    if isinstance(wanted, list):
        items = current or []
        return isinstance(items, list) and len(items) == len(wanted) and all(map(holds, items, wanted))
    return bool(current == wanted) or (current is None and not wanted)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _stamped(wanted: Obj) -> Obj:
    record = {"format": 1, "release": VERSION, "digest": digest(wanted), "fields": _fields(wanted)}
    stamp = json.dumps(record, sort_keys=True)
    return wanted | {"metadata": wanted["metadata"] | {"annotations": kinds.annotations(wanted) | {APPLIED: stamp}}}


def _fields(obj: Obj) -> Obj:
    return {name: _fields(value) if isinstance(value, dict) else 0 for name, value in obj.items()}


def _applied(obj: Obj) -> Obj:
    try:
        stamp = json.loads(kinds.annotations(obj).get(APPLIED, "{}"))
    except ValueError:
        return {}
    return stamp if isinstance(stamp, dict) else {}


def with_removals(wanted: Any, earlier: Any) -> Any:
    """`wanted` as a merge patch that also removes the fields which only `earlier` has."""
    if not isinstance(wanted, dict) or not isinstance(earlier, dict):
        return wanted
    return dict.fromkeys(earlier) | {name: with_removals(value, earlier.get(name)) for name, value in wanted.items()}
