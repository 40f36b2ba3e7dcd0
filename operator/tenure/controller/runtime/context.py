"""What the operator's parts share. Each part registers its queues and tasks here before anything runs."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from tenure.controller.runtime.cache import Cache
from tenure.controller.runtime.kube import Kube
from tenure.controller.runtime.owned import OwnedObjects
from tenure.controller.runtime.queue import Queue, Work
from tenure.controller.runtime.slots import Priority, Slots
from tenure.controller.runtime.watches import Watches


@dataclass(frozen=True, slots=True)
class OperatorOptions:
    """The operator's settings. `tenure operator --help` describes each."""

    image: str
    zookeeper_image: str = ""
    image_pull_secrets: tuple[str, ...] = ()
    image_pull_policy: str | None = None
    namespaces: tuple[str, ...] = ()  # empty: all
    status_port: int = 8080
    namespace: str = ""  # the operator's own
    webhook: str = ""  # the name of its Service, Secret and configuration; empty: serve none
    webhook_port: int = 9443
    certificate_lifetime: timedelta = timedelta(days=365)
    shared_ensemble: Mapping[str, Any] | None = None  # its spec; None: a new group gets an ensemble of its own
    log_format: str = "text"  # of agents and Raft nodes too


class OperatorContext:
    """The API client, cache and work queues that the reconcilers share."""

    def __init__(self, options: OperatorOptions, kube: Kube) -> None:
        self.options = options
        self.kube = kube
        self.cache = Cache(kube, options.namespaces)
        self.owned = OwnedObjects(kube, self.cache)
        self.watches = Watches(kube, options.namespaces)
        self.openshift = False  # known before any task starts. OpenShift gives each pod its user and group IDs
        self._slots = Slots()
        # Started once the cache is full. If one ends, so does the operator.
        self.tasks: list[Callable[[], Awaitable[object]]] = [self.cache.run]
        # Each gives the reason why this replica is not ready, or None.
        self.readiness: list[Callable[[], str | None]] = []

    def queue(
        self, name: str, work: Work, *, priority: Priority = Priority.ROUTINE, longest_retry: float = 15.0
    ) -> Queue:
        """A queue that runs with the operator. `priority` is for keys that are added without one."""
        queue = Queue(name, work, self._slots, priority=priority, longest_retry=longest_retry)
        self.tasks.append(queue.run)
        return queue
