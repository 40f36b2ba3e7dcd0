"""This replica's view of the cluster, fed by watches and by the answers to its own requests.

The view can be out of date, so every write that rests on it must be conditional. A watch that had to list again does
not report what was deleted meanwhile, and a watch can stall, so the view is also audited against the server's lists.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from http import HTTPStatus

from tenure.common import clock, names
from tenure.common.logs import LogOnce
from tenure.common.waiting import wait_for_event
from tenure.controller import metrics
from tenure.controller.groups.binding import binding_of
from tenure.controller.runtime.kinds import GROUPS, SERVICES, Key, Kind, Obj, controller_of, key_of, uid_of, version_of
from tenure.controller.runtime.kube import ApiError, Kube
from tenure.controller.runtime.trimming import trim

log = logging.getLogger(__name__)

AUDIT_PERIOD = 60.0
AUDIT_DELAY = 2.0  # lets a watch finish its own list, and spaces out retries

CacheListener = Callable[[Obj | None, Obj | None], object]  # the object before and after
# What the index is keyed by: a label and its value, (_OWNER, a UID), (_SELECTS, a group) or (_USES, an Ensemble).
Tag = tuple[str, str]
_OWNER, _SELECTS, _USES = "@owner", "@selects", "@uses"


class Cache:
    """The watched objects, indexed by label and owner. Callers share them, and must never change one."""

    def __init__(self, kube: Kube, namespaces: Sequence[str] = ()) -> None:
        self.namespaces = tuple(namespaces)  # empty: all
        self._kube = kube
        self._objects: dict[Kind, defaultdict[str, dict[str, Obj]]] = {}
        # Names by kind, namespace and tag, so that the work for one group does not go through every group's objects.
        self._index: dict[tuple[Kind, str, Tag], set[str]] = {}
        self._listeners: defaultdict[Kind, list[CacheListener]] = defaultdict(list)
        # The last version of each object that went lately, so that a late event cannot bring it back.
        self._tombstones: dict[tuple[Kind, Key], int] = {}
        self._old_tombstones: dict[tuple[Kind, Key], int] = {}
        self._audit_due = asyncio.Event()
        self._failures = LogOnce(log)
        self._forbidden_since: dict[tuple[Kind, str | None], float] = {}
        kube.observer = self._answered
        kube.held = lambda kind, key: self.get(kind, *key) if kind in self._objects else None

    @property
    def kinds(self) -> list[Kind]:
        return list(self._objects)

    def watch(self, kind: Kind, *listeners: CacheListener) -> None:
        """Keeps objects of this kind. Call it before the operator starts."""
        self._objects.setdefault(kind, defaultdict(dict))
        self._listeners[kind] += listeners

    def get(self, kind: Kind, namespace: str, name: str) -> Obj | None:
        return self._objects[kind].get(namespace, {}).get(name)

    def list(self, kind: Kind, namespace: str | None = None, labels: dict[str, str] | None = None) -> list[Obj]:
        """By name, in one namespace or with None in all."""
        found = []
        for space in sorted(self._objects[kind]) if namespace is None else [namespace]:
            tagged = [self._index.get((kind, space, tag), set()) for tag in (labels or {}).items()]
            held = self._objects[kind].get(space, {})
            found += [held[name] for name in sorted(set.intersection(*tagged) if tagged else held)]
        return found

    def children(self, kind: Kind, owner: Obj) -> Sequence[Obj]:
        return self.list(kind, key_of(owner)[0], {_OWNER: uid_of(owner)})

    def role_services(self, namespace: str, group: str) -> Sequence[Obj]:
        """The Services whose selector has a role label, and names this group or none."""
        return [service for each in (group, "") for service in self.list(SERVICES, namespace, {_SELECTS: each})]

    def groups_on(self, ensemble: Key) -> Sequence[Obj]:
        """The groups, in any namespace, that are bound to the Ensemble of this name."""
        return self.list(GROUPS, None, {_USES: "/".join(ensemble)})

    def on_event(self, kind: Kind, event_type: str | None, obj: Obj) -> None:
        """An event with no type comes from a new list."""
        if event_type is None:
            self._audit_due.set()
        self._offer(kind, key_of(obj), int(version_of(obj)), None if event_type == "DELETED" else obj)

    def offer(self, kind: Kind, objects: Iterable[Obj]) -> None:
        """Takes in the answer to a list."""
        for obj in objects:
            self._answered(kind, key_of(obj), obj)

    def announce(self, kind: Kind, key: Key) -> None:
        """Calls the kind's listeners as if this object had changed."""
        held = self.get(kind, *key)
        self._notify(kind, key, held, held)

    async def fill(self) -> None:
        """Returns once every kind has been listed."""
        await self._audit_all(first=True)
        self._audit_due.set()  # an object may be deleted between this list and the start of its watch

    async def run(self) -> None:
        while True:
            await wait_for_event(self._audit_due, AUDIT_PERIOD)
            await asyncio.sleep(AUDIT_DELAY)
            self._audit_due.clear()
            self._old_tombstones, self._tombstones = self._tombstones, {}
            await self._audit_all(first=False)

    async def _audit_all(self, *, first: bool) -> None:
        while True:
            try:
                for kind in self.kinds:
                    for namespace in self.namespaces if self.namespaces and kind.namespaced else [None]:
                        await self.audit(kind, namespace, first=first)
                return
            except ApiError as error:
                hint = "; `tenure crds` prints the CRDs" if error.status == HTTPStatus.NOT_FOUND else ""
                self._failures.warning(f"cannot list {kind.plural}", f"{error}{hint}")
            await asyncio.sleep(AUDIT_DELAY)

    async def audit(self, kind: Kind, namespace: str | None, *, first: bool = False) -> None:
        """Makes the view agree with the server's list."""
        before = {key_of(obj): obj for obj in self.list(kind, namespace)}
        try:
            listed = await self._kube.list(kind, namespace, kind.watched, metadata_only=not first)
            self._forbidden_since.pop((kind, namespace), None)
        except ApiError as error:
            # A deleted namespace takes the operator's Role with it, which must not stop work in the others.
            if not namespace or error.status != HTTPStatus.FORBIDDEN:
                raise
            if all(namespace != known for _, known in self._forbidden_since):
                log.warning("skipping namespace %s: %s", namespace, error)
            # An API server that is starting refuses too, so one refusal does not mean that the objects are gone.
            if clock.now() < self._forbidden_since.setdefault((kind, namespace), clock.now()) + AUDIT_PERIOD:
                return
            listed = []
        if first:
            self.offer(kind, listed)
        versions = {key_of(obj): version_of(obj) for obj in listed}
        for key in before.keys() | versions.keys():
            held = self.get(kind, *key)
            if held is not before.get(key) or (held and version_of(held)) == versions.get(key):
                continue
            fresh = await self._kube.get(kind, *key) if key in versions else None
            if fresh and self.get(kind, *key) is held and kind.covers(fresh):
                self._set(kind, key, fresh)  # the versions went back, as after a restore of etcd
            elif key not in versions:
                self._answered(kind, key, None)
            if self.get(kind, *key) is not held:
                metrics.MISSED_EVENTS.inc()

    def _answered(self, kind: Kind, key: Key, obj: Obj | None) -> None:
        if kind not in self._objects or (self.namespaces and kind.namespaced and key[0] not in self.namespaces):
            return
        if obj is not None:
            self._offer(kind, key, int(version_of(obj)), obj if kind.covers(obj) else None)
        elif held := self.get(kind, *key):
            self._offer(kind, key, int(version_of(held)), None)

    def _offer(self, kind: Kind, key: Key, version: int, obj: Obj | None) -> None:
        held = self.get(kind, *key)
        deleted_at = self._tombstones.get((kind, key)) or self._old_tombstones.get((kind, key), -1)
        known = int(version_of(held)) if held else deleted_at
        if obj is None and version >= known:
            self._tombstones[kind, key] = version
            self._set(kind, key, None)
        elif obj is not None and version > known:
            self._set(kind, key, obj)

    def _set(self, kind: Kind, key: Key, obj: Obj | None) -> None:
        spaces, (namespace, name) = self._objects[kind], key
        before = spaces[namespace].pop(name, None)
        for tag in _tags(kind, before) if before else ():
            self._index[kind, namespace, tag].remove(name)
            if not self._index[kind, namespace, tag]:
                del self._index[kind, namespace, tag]
        if obj is not None:
            obj = spaces[namespace][name] = trim(kind, obj)
            for tag in _tags(kind, obj):
                self._index.setdefault((kind, namespace, tag), set()).add(name)
        elif not spaces[namespace]:
            del spaces[namespace]
        self._notify(kind, key, before, obj)

    def _notify(self, kind: Kind, key: Key, before: Obj | None, obj: Obj | None) -> None:
        if before or obj:
            for listener in self._listeners[kind]:
                try:
                    listener(before, obj)
                except Exception:
                    log.exception("%s %s/%s could not be handled", kind.kind, *key)


def _tags(kind: Kind, obj: Obj) -> Iterator[Tag]:
    yield from (obj["metadata"].get("labels") or {}).items()
    if owner := controller_of(obj):
        yield _OWNER, owner["uid"]
    if kind == GROUPS and (bound := binding_of(obj)):
        yield _USES, "/".join(bound.key)
    selector = (obj.get("spec", {}).get("selector") or {}) if kind == SERVICES else {}
    if any(map(names.is_role_label, selector)):
        yield _SELECTS, selector.get(names.GROUP_LABEL, "")
