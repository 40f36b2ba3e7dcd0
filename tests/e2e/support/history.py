"""Everything that a watch shows of one kind of object in one namespace."""

import contextlib
import json
import threading
import time
from dataclasses import dataclass

from tests.e2e.support.kube import UNREACHABLE


@dataclass(frozen=True)
class Moment:
    """All objects by name, as they stood after one change. `time` is when the watch showed it, so never early."""

    time: float
    objects: dict


class History:
    def __init__(self, kube, kind):
        self.moments, self._kube, self._kind = [], kube, kind
        self._stopped, self._response = threading.Event(), None
        self._list()
        threading.Thread(target=self._run, daemon=True).start()

    @property
    def now(self):
        """The last state seen. It can be read while the API server is down."""
        return self.moments[-1].objects

    def _list(self):
        listed = self._kube.open("GET", self._kube.path(self._kind)).json()
        self._version = listed["metadata"]["resourceVersion"]
        self.moments.append(Moment(time.time(), {item["metadata"]["name"]: item for item in listed["items"]}))

    def _watch(self):
        path = self._kube.path(self._kind)
        self._response = self._kube.open("GET", path, timeout=60, watch="true", resourceVersion=self._version)
        for line in self._response:
            event = json.loads(line)
            if event["type"] == "ERROR":
                # A restarted API server no longer has the changes since our version.
                self._version = None
                return
            metadata, objects = event["object"]["metadata"], dict(self.now)
            metadata.pop("managedFields", None)
            objects[metadata["name"]] = event["object"]
            if event["type"] == "DELETED":
                del objects[metadata["name"]]
            self._version = metadata["resourceVersion"]
            self.moments.append(Moment(time.time(), objects))

    def _run(self):
        while not self._stopped.is_set():
            try:
                self._watch() if self._version else self._list()
            except (*UNREACHABLE, ValueError):  # a line that was cut short, or garbled by `stop`
                self._stopped.wait(0.2)

    def stop(self):
        self._stopped.set()
        if self._response:
            with contextlib.suppress(ValueError, RuntimeError, OSError):
                self._response.shutdown()
