"""Hands over from a leader that has never been ready in its tenure, once another member has proven to be."""

from collections.abc import Mapping, Sequence

from tenure.common import clock
from tenure.controller.groups import lookups, objects
from tenure.controller.groups.members import MemberPod
from tenure.controller.runtime.context import OperatorContext
from tenure.controller.runtime.kinds import Obj
from tenure.controller.runtime.reporting import post_event
from tenure.election.admin import request_transfer
from tenure.election.candidacy import replacement_for_unready
from tenure.election.records import Presence, Roster
from tenure.store.base import Store

STATUS_LAG = 4.0  # allowed from a probe's verdict until this replica sees it in the pod's status


class TenureReadiness:
    """What this replica has seen of the members' readiness during one tenure. No I/O."""

    def __init__(self, election: str, token: int) -> None:
        self.token = token
        self.transfer_requested = False
        self._election = election
        self._leader_was_ready = False
        self._ready_since: dict[tuple[str, str], float] = {}  # by a pod's UID and its last change of readiness

    def replacement(
        self, entry: Obj, members: Sequence[MemberPod], roster: Roster, presences: Mapping[str, Presence]
    ) -> tuple[MemberPod | None, float | None]:
        """The member to transfer to, or else the seconds until there may be one. `entry` is from `status.elections`."""
        leader = next((pod for pod in members if pod.uid == entry["leaderUid"]), None)
        if leader is None:
            return None, None
        # The timestamps cover the time before this replica started. Both come from the clock of the leader's node.
        started_at = entry.get("tenures", [{}])[0].get("startedAt", "")
        self._leader_was_ready |= leader.ready or leader.readiness_changed_at > started_at
        if self._leader_was_ready:
            return None, None
        now, ready = clock.now(), {(pod.uid, pod.readiness_changed_at): pod for pod in members if pod.ready}
        self._ready_since = {key: self._ready_since.get(key, now) for key in ready}
        left = {
            pod.uid: self._ready_since[key] + pod.probe_failure_seconds + STATUS_LAG - now for key, pod in ready.items()
        }
        proven = [uid for uid, seconds in left.items() if seconds <= 0]
        uid = replacement_for_unready(
            roster, self._election, leader.uid, presences, leader_was_ready=self._leader_was_ready, proven=proven
        )
        successor = next((pod for pod in members if pod.uid == uid), None)
        return successor, None if successor else min((each for each in left.values() if each > 0), default=None)


class UnreadyLeaders:
    """Watches the leaders of one group's declared elections."""

    def __init__(self, context: OperatorContext) -> None:
        self._context = context
        self._tenures: dict[str, TenureReadiness] = {}

    async def replace(
        self, group: Obj, store: Store, roster: Roster, presences: Mapping[str, Presence]
    ) -> float | None:
        """Returns the seconds until it should be called again, if any."""
        members, waits = lookups.members_of(self._context, group), []
        # A standby whose command does not run is always ready, which says nothing of how it would do as the leader.
        with_standbys = {each.election for each in objects.spec_of(group).run_on_leader or ()}
        for election, entry in objects.routed_entries(group).items():
            if "leaderUid" not in entry or election in with_standbys:
                self._tenures.pop(election, None)
                continue
            tenure = self._tenures.get(election)
            if tenure is None or tenure.token != entry["token"]:
                tenure = self._tenures[election] = TenureReadiness(election, entry["token"])
            successor, wait = tenure.replacement(entry, members, roster, presences)
            waits += [wait] if wait else []
            if successor and not tenure.transfer_requested and not roster.paused:
                await request_transfer(store, objects.keys_of(group), election, tenure.token, successor.uid)
                tenure.transfer_requested = True
                message = (
                    f"{entry['leader']} has not been ready since it won {election}, so {successor.name} takes over"
                )
                once = f"{election}/{tenure.token}"
                await post_event(self._context.kube, group, "LeaderNotReady", message, once=once, warning=True)
        return min(waits, default=None)
