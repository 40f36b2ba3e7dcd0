"""The Kubernetes API server, as conditional writes and late watches, and the checks of P4."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, replace

from tenure.common.names import LEADER
from tenure.controller.groups.routing.core import NO_PULSE, Mark, PodId, PodView, Pulse, Route
from tenure.raft.admin.plan import Founding
from tests.simulation.members import GROUP_UID
from tests.simulation.world import Machine

GROUPS, PODS, SLICES = KINDS = "groups", "pods", "slices"
ENSEMBLES = "ensembles"  # read afresh each time, and never watched
GROUP = "billing"


@dataclass(frozen=True, slots=True)
class Group:
    uid: str
    version: str
    lease_ms: int
    largest_lease_ms: int
    status: Route = Route()  # noqa: RUF009
    deleting: bool = False
    written: dict | None = None  # the whole status, as an operator last wrote it


@dataclass(frozen=True, slots=True)
class EnsembleObject:
    """The Ensemble and its StatefulSet in one."""

    version: str
    replicas: int
    deployed: int
    founding: Founding | None = None
    recover: str = ""  # the cluster that a person agrees to give up


@dataclass(frozen=True, slots=True)
class Slice:
    version: str
    mark: Mark = Mark()  # noqa: RUF009
    pod: PodId | None = None
    intact: bool = True
    written: dict | None = None  # its endpoints and ports, as an operator last wrote them
    pulse: tuple[Mark, Pulse] | None = None  # the last that was written, and the mark that came with it

    @property
    def position(self):
        return self.mark, self.pulse[1] if self.pulse and self.pulse[0] == self.mark else NO_PULSE


class ApiServer(Machine):
    """Its objects outlive its process, as etcd's do."""

    def __init__(self, ensemble, lease_ms):
        super().__init__(ensemble.world, "api")
        self.objects = defaultdict(dict)
        self._ensemble = ensemble
        self._versions = itertools.count(1)
        self._revisions = defaultdict(str)
        self._watches = defaultdict(dict)
        self._forged = set()
        self._holders = {}  # by token
        self._newest_label = 0
        self.put(ENSEMBLES, GROUP, EnsembleObject("", len(ensemble.nodes), len(ensemble.nodes)))
        self.put(GROUPS, GROUP, Group(GROUP_UID, "", lease_ms, lease_ms))
        self.put(SLICES, "billing-leader", Slice(""))

    def boot(self):
        self._watches.clear()

    @property
    def ensemble(self):
        return self.objects[ENSEMBLES][GROUP]

    @property
    def group(self):
        return self.objects[GROUPS][GROUP]

    def labelled(self):
        return [pod.id for pod in self.objects[PODS].values() if pod.role == LEADER]

    # What users and the kubelet do

    def put(self, kind, name, value):
        """None deletes."""
        self._revisions[kind] = version = str(next(self._versions))
        if value is None:
            self.objects[kind].pop(name, None)
        else:
            self.objects[kind][name] = value = replace(value, version=version)
        watches, self._watches[kind] = self._watches[kind], {}
        for answer in watches.values():
            answer((version, dict(self.objects[kind])))
        return value

    def edit(self, kind, name, **changes):
        return self.put(kind, name, replace(self.objects[kind][name], **changes))

    def add_pod(self, pod):
        self.put(PODS, pod, PodView(pod, ""))

    def forge_label(self, pod, role):
        self._forged.add(pod)
        self.edit(PODS, pod, role=role)

    # What the operator asks

    def get(self, request, answer):
        kind, name = request
        answer(self.objects[kind].get(self._key(kind, name)))

    def list(self, kind, answer):
        answer(dict(self.objects[kind]))

    def watch(self, request, answer):
        watcher, kind, known = request
        if known == self._revisions[kind]:
            self._watches[kind][watcher] = answer
        else:
            answer((self._revisions[kind], dict(self.objects[kind])))

    def patch(self, request, answer):
        """Answers with the new object, or with None after a conflict. With no version there is no condition."""
        writer, kind, name, version, changes = request
        old = self.objects[kind].get(name := self._key(kind, name))
        if old is None or version not in (None, old.version):
            self.world.counts["API conflicts"] += 1
            return answer(None)
        new = self.edit(kind, name, **changes)
        self.world.counts["API writes"] += 1
        then = {GROUPS: self._check_status, PODS: self._check_pod, SLICES: self._check_slice, ENSEMBLES: self._scale}
        then[kind](writer, name, old, new)
        return answer(new)

    def _key(self, kind, name):
        """Requests name a pod as Kubernetes does, without its UID."""
        return next((pod for pod in self.objects[PODS] if pod.name == name), None) if kind == PODS else name

    def _scale(self, writer, _, old, new):
        self.note(f"{writer} deploys {new.deployed} nodes for the cluster {new.founding and new.founding.cluster}")
        self.world.after(0, self._ensemble.deploy, new.deployed)

    def _check_status(self, writer, _, old, new):
        self.note(f"{writer} writes the status {_show(new.status.mark, new.status.pod)}")
        self.world.check(new.uid == GROUP_UID, "P4", "a new group of the same name got the old one's status")
        self.world.check(new.status.mark >= old.status.mark, "P4", f"status goes back from {_show(old.status.mark)}")

    def _check_slice(self, writer, name, old, new):
        check, pulse = self.world.check, new.position[1]
        self.note(f"{writer} points {name} at {_show(new.mark, new.pod)}" + (f", {pulse}" if pulse != NO_PULSE else ""))
        check(new.position >= old.position, "P4", f"{name} goes back from {_show(old.mark)}, {old.position[1]}")
        if new.pod and not pulse.suspected:
            holder = self._holders.setdefault(new.mark.token, new.pod)
            check(new.pod == holder, "P4", f"{name} leaves {holder.uid} with no suspicion")
        if pulse != old.position[1] and new.mark == old.mark:
            self.world.counts["detours" if pulse.suspected else "wrong suspicions"] += 1

    def _check_pod(self, writer, pod, old, new):
        self.note(f"{writer} labels {pod.uid} {new.role} with {_show(new.mark)}")
        check = self.world.check
        if new.role == LEADER:
            check(new.mark.token >= self._newest_label, "P4", f"the label goes back from {self._newest_label}")
            self._newest_label = new.mark.token
        elif old.role == LEADER and not new.mark.ended:
            check(old.mark != self.group.status.mark, "P4", f"{pod.uid} is unlabelled with no word that it has ended")
        self._forged.discard(pod)
        labelled = [each.uid for each in self.labelled() if each not in self._forged]
        check(len(labelled) < 2, "P4", f"{labelled} all carry the leader label")


def _show(mark, pod=None):
    return f"({mark.token}, {'ended' if mark.ended else pod.uid if pod else 'leading'})"
