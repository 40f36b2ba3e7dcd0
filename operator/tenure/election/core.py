"""One member's side of one election, as a state machine with no I/O and no clock of its own.

The election is one record in a store, changed only on condition of its version.

  The holder reads its clock (s), then rewrites the record. On success it leads until s + 0.8 L.
  A challenger reads its clock (r) after it receives a version. It may replace that version from r + L on.

A version is received after it is written, so s < r, and the holder stops before a challenger starts
unless one clock runs over 1.25 times as fast as the other. Only the writes must be linearizable: a
stale or late read can delay a challenger or make its write fail, and nothing else.

A claim is this process's hold on one token. It starts with the write that asks for the token and ends
for good at its deadline, on news of a later record, or when the member steps down. A token whose write
may have landed is never asked for twice, so "that tenure has ended" stays true once it is said.

A promise is an answer given to the application: "you lead until then". None outlasts the deadline.
A release lets the next member start at once, so it waits for the promises, as does a shorter lease.

During a pause the record is reserved for the name of its last holder, unless that holder handed over or a transfer
names its token. A reservation only keeps challengers out. Whoever is let in still waits as above.

The caller feeds in what it learns (`observe`, `on_read`, `on_write`), sends the one request that `poll`
returns, and polls again after each input and at `wake_at`.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto

from msgspec.structs import replace

from tenure.common.backoff import backoff
from tenure.election.phase import ElectionSnapshot, Phase
from tenure.election.records import DEFAULT_LEASE_MS, Holder, Record, State, Transfer
from tenure.store.base import DEFAULT_TIMEOUT, Committed, Conflict, Outcome

DRIFT_FACTOR = 0.8  # the share of a lease that its holder uses, since clocks run at different speeds
MARGIN = 0.02  # between checking the deadline and acting on the answer
SUCCESSOR_WINDOW = 0.4  # how long a named successor has a released record to itself
RETAKE_DELAY = 0.3  # how much longer than the others a member waits to take back what it released
MAX_TIMEOUT = 10.0
FIRST_RETRY, HOLDER_RETRY, CHALLENGER_RETRY = 0.01, 0.05, 0.25
EXPIRED = "the lease ran out"
TRANSFERRED = "a transfer was requested"


def hold_time(lease_ms: int) -> float:
    """How long after sending a successful write the holder may act."""
    return DRIFT_FACTOR * lease_ms / 1000 - MARGIN


@dataclass(frozen=True, slots=True)
class Terms:
    """What the roster and this member's health allow."""

    enrolled: bool = False  # may make a missing record
    candidate: bool = False  # may acquire
    lease_ms: int = DEFAULT_LEASE_MS
    largest_lease_ms: int = DEFAULT_LEASE_MS
    token_floor: int = 0
    delay: float = 0.0  # before campaigning, so that the preferred challenger writes first
    terminating: frozenset[str] = frozenset()  # members' UIDs; nobody waits for one of these as the successor
    paused: bool = False  # the record is reserved for its last holder's name
    leaving: str = ""  # why this member is asked to give way, which it does even during a pause


@dataclass(frozen=True, slots=True)
class Seen:
    """The record as it was read or written, and its version in the store."""

    record: Record
    version: str


class Purpose(Enum):
    CREATE = auto()
    ACQUIRE = auto()
    RENEW = auto()  # the only write that leaves `@tenure` alone
    RELEASE = auto()


@dataclass(frozen=True, slots=True)
class Write:
    purpose: Purpose
    record: Record
    version: str | None  # the condition
    sent_at: float
    timeout: float
    # A second condition: the roster that the terms came from is still the stored one. It is set on a write that makes a
    # record, gives it its first holder or lengthens its lease. `cleanup.py` and `largest_lease.py` rely on that.
    checks_roster: bool = False


@dataclass(frozen=True, slots=True)
class Read:
    timeout: float


@dataclass(slots=True)
class _Claim:
    record: Record
    deadline: float
    stored_lease_ms: int  # in the record that has `version`
    version: str | None = None
    renew_at: float = math.inf
    confirmed: bool = False  # by a write that succeeded in time
    phase: Phase = Phase.PROMOTING
    lapsing: bool = False  # is renewed no more
    renewals: int = 0  # that were sent, since one whose reply is lost may have committed


class Lease:
    """The state machine. Times are seconds on the caller's clock."""

    def __init__(self, me: Holder) -> None:
        self.me = me
        self.terms = Terms()
        self.transfer: Transfer | None = None  # the last request; it matters only during a pause
        self.seen: Seen | None = None
        self._seen_at = math.inf
        self._missing = False
        self._claim: _Claim | None = None
        self._last_seen_token = 0
        self._last_spent_token = 0
        self._promises: dict[Hashable, float] = {}
        self._release_note: tuple[str, str] | None = None  # cause and successor, for the release
        self._incumbent = False  # the last claim has served, or took over from a holder of this name
        self._kept_out = False  # by a reservation, at the last poll
        self._let_in_at = -math.inf
        self._in_flight = False
        self._must_read = False
        self._roster_doubted = False  # the last write checked the roster and failed
        self._failures = 0
        self._retry_at = -math.inf

    # Questions

    def held_token(self, now: float) -> int | None:
        claim = self._claim
        return claim.record.token if claim and claim.confirmed and now < claim.deadline else None

    @property
    def deadline(self) -> float:
        return self._claim.deadline if self._claim and self._claim.confirmed else 0.0

    def phase(self, now: float) -> Phase:
        return self._claim.phase if self._claim and self.held_token(now) is not None else Phase.FOLLOWING

    def snapshot(self, now: float) -> ElectionSnapshot:
        record = self.seen.record if self.seen else None
        return ElectionSnapshot(self.held_token(now), self.deadline, self.phase(now), record)

    @property
    def releasing(self) -> bool:
        """Whether this process has stopped leading, and has yet to release the record that names it."""
        if self._claim or self.seen is None:
            return False
        unwanted = self._release_note is not None or not self.terms.candidate
        return (unwanted and self._is_mine(self.seen.record)) or self._must_unreserve(self.seen.record)

    @property
    def pinned(self) -> bool:
        """Whether a pause keeps the lead with this member, so that a release would only bring it back.

        A member that was handed the record and has not served yet can still pass it on.
        """
        return self.terms.paused and self._incumbent and not self.terms.leaving

    def leader(self, now: float) -> Record | None:
        """Who leads, as far as this member knows. Good for finding the leader, not for being it."""
        if self._claim and self.held_token(now) is not None:
            return self._claim.record
        if self.seen is None or now >= self._view_expires_at():
            return None
        record = self.seen.record
        return record if record.state is State.HELD and record.holder and record.holder.uid != self.me.uid else None

    def ended(self, now: float, token: int) -> bool:
        """Whether this process will never again lead under `token`, which the asker saw in the store."""
        claim = self._claim
        return not (claim and claim.record.token == token and now < claim.deadline)

    # The application's share of the lease

    def promise(self, now: float, seconds: float, grantee: Hashable = None) -> float | None:
        """Until when `grantee` may act without asking again, if this member is serving."""
        return self._grant(now, seconds, grantee) if self.phase(now) is Phase.SERVING else None

    def extend(self, now: float, seconds: float, grantee: Hashable) -> float | None:
        """Prolongs a promise that still runs. Unlike a new promise, this is also granted during a drain."""
        running = grantee is not None and self._promises.get(grantee, now) > now
        allowed = running and self.phase(now) in (Phase.SERVING, Phase.DRAINING)
        return self._grant(now, seconds, grantee) if allowed else None

    def reserve(self, now: float, grantee: Hashable) -> float | None:
        """As `promise`, in any phase of a tenure. It is for processes that the agent itself starts and stops."""
        return None if self.phase(now) is Phase.FOLLOWING else self._grant(now, math.inf, grantee)

    def _grant(self, now: float, seconds: float, grantee: Hashable) -> float:
        until = min(self.deadline, now + seconds, now + hold_time(self.terms.lease_ms))
        if grantee not in self._promises:
            self._promises = {other: end for other, end in self._promises.items() if end > now}
        self._promises[grantee] = max(until, self._promises.get(grantee, until))
        return until

    def hand_back(self, grantee: Hashable) -> None:
        # Promises with no grantee share one entry, so no single caller can hand that back.
        if grantee is not None:
            self._promises.pop(grantee, None)

    # Moving through a tenure

    def enter(self, token: int, phase: Phase) -> None:
        """Moves the tenure of `token` to `phase`. The lease is renewed in every phase."""
        if self._claim and self._claim.record.token == token:
            self._claim.phase = phase
            self._incumbent |= phase is Phase.SERVING

    def intend_release(self, cause: str, successor: str = "") -> None:
        """Once the claim has ended, by `stop` or by lapsing, the record is released and not acquired again."""
        self._release_note = cause, successor

    def stop(self, token: int) -> None:
        """All work under `token` is known to have stopped, so the claim ends before its deadline."""
        if self._claim and self._claim.record.token == token:
            self._claim = None

    def let_lapse(self, token: int) -> None:
        """Work under `token` may still be going on, so only the deadline can end the claim."""
        if self._claim and self._claim.record.token == token:
            self._claim.lapsing = True

    # Inputs

    def observe(self, now: float, seen: Seen | None) -> None:
        """A state from the watch, which may be older than what this member knows."""
        if seen is None:
            if self._claim is None:
                self._see(now, None)
        elif self.seen is None or _progress(seen.record) >= _progress(self.seen.record):
            self._see(now, seen)
            if self._claim and seen.record.token >= self._claim.record.token and not self._is_claimed(seen.record):
                self._claim = None

    def on_read(self, now: float, seen: Seen | None) -> None:
        """A read gives the version to write on. It extends nothing."""
        if seen and self._claim and self._claim.confirmed and seen.record.token < self._claim.record.token:
            self.on_read_failed(now)  # it came from a server that lags
            return
        self._in_flight = self._must_read = False
        self._see(now, seen)
        if self._claim and seen and self._is_claimed(seen.record):
            self._claim.version, self._claim.stored_lease_ms = seen.version, seen.record.lease_ms
            self._claim.renew_at = now
        else:
            self._claim = None

    def on_read_failed(self, now: float) -> None:
        self._in_flight = False
        self._back_off(now)

    def on_write(self, now: float, write: Write, outcome: Outcome, version: str = "") -> None:
        """`version` is the record's new one, if the write committed."""
        self._in_flight = False
        self._roster_doubted = write.checks_roster and not isinstance(outcome, Committed)
        if write.purpose is Purpose.ACQUIRE:
            if isinstance(outcome, Conflict):
                self._claim = None
            else:
                self._last_spent_token = write.record.token
        if not isinstance(outcome, Committed):
            self._must_read = True
            self._back_off(now)
            return
        self._failures = 0
        self.observe(now, Seen(write.record, version))
        claim = self._claim
        if claim and self._is_claimed(write.record) and self._arrived_in_time(now, claim):
            claim.record, claim.version, claim.confirmed = write.record, version, True
            claim.stored_lease_ms = write.record.lease_ms
            claim.deadline = write.sent_at + hold_time(write.record.lease_ms)
            claim.renew_at = write.sent_at + write.record.lease_ms / 4000

    # Output

    def poll(self, now: float, unix_ms: int) -> Read | Write | None:
        """The request to send now. There is one at a time, and its result must be fed back."""
        claim = self._claim
        if claim and (now >= claim.deadline or not (claim.confirmed or self.terms.candidate)):
            self._claim = claim = None
        was_kept_out, self._kept_out = self._kept_out, bool(self.seen and self._is_kept_out(self.seen.record))
        if was_kept_out and not self._kept_out:
            self._let_in_at = now
        if now < self._next_request_at():
            return None
        self._in_flight = True
        if self._must_read:
            return Read(self._timeout(now))
        if claim:
            return self._renew(now, claim)
        if self.seen is None:
            return self._create(now, unix_ms)
        return self._release(now, unix_ms, self.seen) if self.releasing else self._acquire(now, unix_ms, self.seen)

    def wake_at(self, now: float) -> float:
        """When, with no input, a request falls due or the answer to a question changes."""
        change = self._claim.deadline if self._claim else self._view_expires_at()
        return min(self._next_request_at(), change if change > now else math.inf)

    # When to write

    def _next_request_at(self) -> float:
        if self._in_flight:
            return math.inf
        if self._must_read:
            return self._retry_at
        if self._claim:
            return self._renew_at(self._claim)
        if self.seen is None:
            return -math.inf if self._missing and self.terms.enrolled else math.inf
        record = self.seen.record
        if self._is_mine(record) or self._must_unreserve(record):
            return self.promised_until()
        if not self.terms.candidate or self._is_kept_out(record):
            return math.inf
        # The end of a reservation lets every challenger in at once, so their order applies again from then.
        return max(self._open_at(record), self.promised_until(), self._let_in_at + self.terms.delay)

    def _renew_at(self, claim: _Claim) -> float:
        if claim.lapsing:
            return math.inf
        # A lease that was shortened is renewed at the new pace, so that the record soon says so too.
        return claim.renew_at - max(claim.record.lease_ms - self.terms.lease_ms, 0) / 4000

    def _open_at(self, record: Record) -> float:
        match record.state:
            case State.HELD:
                return self._seen_at + self._challengers_wait(record) + self.terms.delay
            case State.RELEASED if record.successor == self.me.uid:
                return self._seen_at
            case State.RELEASED:
                window = SUCCESSOR_WINDOW if record.successor not in {"", *self.terms.terminating} else 0.0
                return self._seen_at + window + self.terms.delay + (RETAKE_DELAY if record.holder == self.me else 0.0)
            case State.CLOSED:
                return math.inf

    def _challengers_wait(self, record: Record) -> float:
        # A record with no holder only stands for a lease that may have been lost, and none is above the largest.
        return (record.lease_ms if record.holder else min(record.lease_ms, self._largest_lease_ms())) / 1000

    def _largest_lease_ms(self) -> int:
        return max(self.terms.largest_lease_ms, self.terms.lease_ms)

    def _arrived_in_time(self, now: float, claim: _Claim) -> bool:
        return now < claim.deadline

    def promised_until(self) -> float:
        return max(self._promises.values(), default=-math.inf)

    def _view_expires_at(self) -> float:
        return self._seen_at + self.seen.record.lease_ms / 1000 if self.seen else math.inf

    def _timeout(self, now: float) -> float:
        """Any answer before the deadline keeps the tenure. Leaving a dead server sooner is the store client's job."""
        useful_for = self._claim.deadline - now if self._claim else max(self.terms.lease_ms / 1000, DEFAULT_TIMEOUT)
        return min(useful_for, MAX_TIMEOUT)

    def _back_off(self, now: float) -> None:
        self._retry_at = now + backoff(self._failures, FIRST_RETRY, HOLDER_RETRY if self._claim else CHALLENGER_RETRY)
        self._failures += 1

    # What to write

    def _create(self, now: float, unix_ms: int) -> Write:
        # The record may have been lost with a leader still running, so it starts as if somebody held it.
        token = max(self._last_seen_token, self._last_spent_token, self.terms.token_floor, unix_ms)
        record = Record(state=State.HELD, token=token, lease_ms=self._largest_lease_ms(), at_ms=unix_ms)
        return Write(Purpose.CREATE, record, None, now, self._timeout(now), checks_roster=True)

    def _acquire(self, now: float, unix_ms: int, seen: Seen) -> Write:
        last = seen.record
        cause, gap_ms = (EXPIRED if last.holder else ""), round((now - self._seen_at) * 1000)
        if last.state is State.RELEASED:
            cause, gap_ms = last.cause, max(gap_ms, unix_ms - last.at_ms)
        record = Record(
            state=State.HELD,
            token=max(last.token, self._last_seen_token, self._last_spent_token) + 1,
            lease_ms=self._lease_after(last.lease_ms) if last.holder else self.terms.lease_ms,
            holder=self.me,
            renewals=0,
            cause=cause,
            at_ms=unix_ms,
            gap_ms=gap_ms,
        )
        self._claim = _Claim(record, now + hold_time(record.lease_ms), last.lease_ms)
        self._release_note, self._incumbent = None, _reserved_for(last) == self.me.name
        checks_roster = last.holder is None or record.lease_ms > last.lease_ms
        return Write(Purpose.ACQUIRE, record, seen.version, now, self._timeout(now), checks_roster)

    def _renew(self, now: float, claim: _Claim) -> Write:
        # A shorter lease binds from the moment it is sent, since it may commit and the reply be lost.
        lease_ms = self._lease_after(claim.stored_lease_ms)
        if self.promised_until() > now + hold_time(lease_ms):
            lease_ms = max(lease_ms, claim.record.lease_ms)
        claim.deadline = min(claim.deadline, now + hold_time(lease_ms))
        claim.renewals += 1
        record = replace(claim.record, lease_ms=lease_ms, renewals=claim.renewals)
        return Write(Purpose.RENEW, record, claim.version, now, self._timeout(now), lease_ms > claim.stored_lease_ms)

    def _lease_after(self, stored_ms: int) -> int:
        """A member whose roster is stale cannot lengthen the lease, and must still be able to lead."""
        return min(self.terms.lease_ms, stored_ms) if self._roster_doubted else self.terms.lease_ms

    def _release(self, now: float, unix_ms: int, seen: Seen) -> Write:
        cause, successor = self._release_note or ("the member could no longer lead", "")
        reserved = self.pinned and cause != TRANSFERRED
        record = replace(
            seen.record,
            state=State.RELEASED,
            successor="" if reserved else successor,
            reserved=reserved,
            cause=self.terms.leaving if seen.record.reserved else cause,
            at_ms=unix_ms,
        )
        return Write(Purpose.RELEASE, record, seen.version, now, self._timeout(now))

    # What the record says

    def _see(self, now: float, seen: Seen | None) -> None:
        self._missing = seen is None
        if seen and not (self.seen and self.seen.version == seen.version):
            self._seen_at = now
            self._last_seen_token = max(self._last_seen_token, seen.record.token)
            if self._claim is None:
                self._failures = 0
        self.seen = seen

    def _is_mine(self, record: Record) -> bool:
        # The holder includes the nonce, so a restarted agent waits out its predecessor like anyone else.
        return record.state is State.HELD and record.holder == self.me

    def _is_kept_out(self, record: Record) -> bool:
        if not self.terms.paused or _reserved_for(record) in (None, self.me.name):
            return False
        return not (self.transfer and self.transfer.token == record.token and self.transfer.to in ("", self.me.uid))

    def _must_unreserve(self, record: Record) -> bool:
        # A pod's app gets SIGTERM first, and may end the tenure before the agent hears that the pod is terminating.
        own = record.state is State.RELEASED and record.holder is not None and record.holder.uid == self.me.uid
        return own and record.reserved and self.terms.paused and bool(self.terms.leaving)

    def _is_claimed(self, record: Record) -> bool:
        return self._claim is not None and self._is_mine(record) and record.token == self._claim.record.token


def _reserved_for(record: Record) -> str | None:
    """The name of the only pod that may take the record during a pause."""
    return record.holder.name if record.holder and (record.state is State.HELD or record.reserved) else None


def _progress(record: Record) -> tuple[int, bool, bool]:
    return record.token, record.state is not State.HELD, record.state is State.CLOSED
