"""What a gate can tell about the lease's holder, from the election's snapshot and from that holder's answers."""

from tenure.agent.gate.core.guard import LeaseGuard, SnapshotSource
from tenure.election.phase import Phase
from tenure.election.records import Holder, Record, State


class HolderView:
    """It only says where a connection should go or wait. Whether bytes may pass is for `LeaseGuard` to say."""

    def __init__(self, election: SnapshotSource, guard: LeaseGuard, me: Holder) -> None:
        self.returned_token = 0  # its holder has said that it takes no more connections
        self._election = election
        self._guard = guard
        self._me = me
        self._last_record: Record | None = None

    def leader(self) -> tuple[int, Holder] | None:
        """Another member that leads, however old the news: one that is cut off from the store may still reach it."""
        record = self._election.snapshot.record
        if record is None or record.state is not State.HELD or record.token == self.returned_token:
            return None
        holder = record.holder
        is_other = holder and holder.uid != self._me.uid and holder.forward_port
        return (record.token, holder) if holder and is_other else None

    def has_ended(self, token: int) -> bool:
        record = self._election.snapshot.record
        return record is not None and (record.token, record.state) != (token, State.HELD)

    def may_yet_serve(self, token: int) -> bool:
        """Another member can hear of this one's tenure before its own write is answered, or its app is promoted."""
        snapshot = self._election.snapshot
        if token <= self._guard.shut_token or snapshot.phase in (Phase.DRAINING, Phase.DEMOTING):
            return False
        record = snapshot.record
        if record is None or record.token < token:
            return True
        return (record.token, record.state, record.holder) == (token, State.HELD, self._me)

    def is_starting_or_stopping(self, now: float) -> bool:
        """Whether this member holds the lease and does not serve, or one that is leaving has just renewed it."""
        snapshot, before = self._election.snapshot, self._last_record
        record = self._last_record = snapshot.record
        if snapshot.phase_at(now) is not Phase.FOLLOWING:
            return snapshot.phase is not Phase.SERVING
        return (
            record is not None
            and record != before
            and (record.token, record.state) == (self.returned_token, State.HELD)
        )
