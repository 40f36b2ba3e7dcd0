"""Deleting a group: close its elections, wait a lease, unlabel its pods, drop its keys. Every stage has a limit."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from http import HTTPStatus

from tenure.common import clock, names
from tenure.controller.groups import lookups, objects
from tenure.controller.groups.members import MemberPod
from tenure.controller.groups.routing.core import Route
from tenure.controller.groups.routing.writer import Goal, RouteWriter
from tenure.controller.runtime import kinds
from tenure.controller.runtime.context import OperatorContext
from tenure.controller.runtime.kinds import GROUPS, Obj
from tenure.controller.runtime.kube import ApiError, StaleView
from tenure.controller.runtime.reporting import post_event
from tenure.election.admin import DELETED, close_elections
from tenure.store.base import Store, StoreError, StoreUnavailable

log = logging.getLogger(__name__)

CLOSE_LIMIT = 10.0
UNLABEL_LIMIT = 20.0
PURGE_LIMIT = 5.0
RETRY = 0.25


def warning_for(group: Obj, pods: Sequence[MemberPod]) -> str | None:
    """What to tell whoever deletes a group whose pods still run."""
    running = [pod for pod in pods if pod.is_member_of(group) and not pod.finished and not pod.terminating]
    if not running:
        return None
    return (
        f"{len(running)} of its pods will keep running, but none will lead or serve through a gate again, and new ones"
        f" are refused. Delete their workload, or remove its label {names.GROUP_LABEL}, or make the group again and"
        " restart them."
    )


class Deletion:
    """The deletion of one group. `store` gives the client as it is at that moment, since it may come or go.

    `purge_later` is called if the group goes while its keys may still be in the store.
    """

    def __init__(
        self, context: OperatorContext, store: Callable[[], Store | None], purge_later: Callable[[Obj], None]
    ) -> None:
        self._context = context
        self._store = store
        self._purge_later = purge_later
        self._quiet_at: float | None = None  # the time from which no holder can be left
        self._closed = False

    async def advance(self, group: Obj) -> float | None:
        """Returns the seconds until it can go on, or None once the finalizer is off."""
        if self._quiet_at is None:
            self._quiet_at = clock.now()
            if warning := warning_for(group, lookups.pods_of(self._context, group)):
                await post_event(self._context.kube, group, "PodsLeftRunning", warning, once="", warning=True)
            await self._close(group)
        if (left := self._quiet_at - clock.now()) > 0:
            return left
        if fault := await _attempt(UNLABEL_LIMIT, lambda: self._unlabel(group)):
            log.warning("%s/%s: role labels may be left on its pods: %s", *kinds.key_of(group), fault)
        if not self._closed or await _attempt(PURGE_LIMIT, lambda: self._purge(group)):
            self._purge_later(group)
        while current := lookups.current(self._context, group):
            others = [each for each in current["metadata"].get("finalizers", ()) if each != objects.FINALIZER]
            try:
                await self._context.kube.patch(GROUPS, current, {"metadata": {"finalizers": others}})
                break
            except StaleView:
                await asyncio.sleep(0.01)
        return None

    def _may_elect(self, group: Obj) -> bool:
        """False once the pods have gone and the Ensemble is going too, as in a namespace that is deleted."""
        if (ensemble := lookups.ensemble_of(self._context, group)) and not kinds.deleting(ensemble):
            return True
        return bool(lookups.members_of(self._context, group))

    def _reachable(self) -> Store:
        if store := self._store():
            return store
        raise StoreUnavailable("its ensemble is gone")

    async def _close(self, group: Obj) -> None:
        async def close() -> None:
            # The group is gone if the other replica has finished.
            if lookups.current(self._context, group) and self._may_elect(group):
                wait = await close_elections(self._reachable(), objects.keys_of(group), objects.largest_lease_ms(group))
                self._quiet_at, self._closed = clock.now() + wait, True

        if fault := await _attempt(CLOSE_LIMIT, close):
            message = (
                f"The elections could not be closed ({fault}), and deletion goes on."
                " Old pods may still lead if they can reach a shared ensemble: restart them."
            )
            await post_event(self._context.kube, group, "NotClosed", message, once="", warning=True)

    async def _unlabel(self, group: Obj) -> None:
        for election in objects.routed_elections(group):
            if current := lookups.current(self._context, group):
                ended = Route(objects.route_in_status(current, election).token)
                await RouteWriter(self._context, current, election, Goal(ended, cause=DELETED)).run()
                if (current := lookups.current(self._context, group)) and objects.route_in_status(
                    current, election
                ).pod:
                    raise StaleView("a later tenure was routed meanwhile")

    async def _purge(self, group: Obj) -> None:
        if lookups.current(self._context, group):
            await self._reachable().purge(objects.keys_of(group).prefix)


async def _attempt(limit: float, work: Callable[[], Awaitable[None]]) -> str | None:
    """Tries until it works. Otherwise returns why it did not."""
    fault = "no answer came in time"
    try:
        async with asyncio.timeout(limit):
            while True:
                try:
                    await work()
                    return None
                except StaleView:
                    await asyncio.sleep(0.01)
                except (ApiError, StoreError) as error:
                    fault = str(error)
                    # A namespace that is being deleted takes the operator's Role with it, and the pods too.
                    if isinstance(error, ApiError) and error.status == HTTPStatus.FORBIDDEN:
                        return fault
                    await asyncio.sleep(RETRY)
    except TimeoutError:
        return fault
    except ValueError as error:  # a spec that cannot be read
        return str(error)
