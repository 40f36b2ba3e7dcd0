"""One member's side of promotion, as a state machine with no I/O and no clock of its own.

The election decides who holds the lease. This decides which hook runs when, and whether a holder may serve:

  - A member that learns that a tenure has ended reads its position, and publishes it as its answer.
  - The next holder counts the answers (`rules.py`), runs `promote`, and records that it serves (`holding.py`).
  - The others confirm that record by a transaction, and then run `follow`.

The caller keeps `known` up to date and feeds in results (`on_hook`, `on_state_written`, `on_report_written`). After
each input and at `wake_at`, it carries out the requests that `poll` returns, and stops the hook that `unwanted` names.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from tenure.common.backoff import backoff
from tenure.election.promotion.app import App, HookCall, HookName
from tenure.election.promotion.holding import Holding, Stage
from tenure.election.promotion.knowledge import Knowledge, Stored
from tenure.election.promotion.records import EMPTY, Activity, MemberReport, Position, PromotionState

POSITION_PERIOD = 1.0
CHASE_SPACING = 0.005  # the least between two readings of a follower that the leader waits for
REPORT_PERIOD = 15.0  # how often a position that nobody waits for is published, if it has changed
HOLDER_PATIENCE = 1.0  # how long a holder that does not serve yet bears with a failing `position`
UNHEALTHY_AFTER, UNHEALTHY_FAILURES = 2.0, 3  # both must be reached
FIRST_RETRY, LONGEST_RETRY = 0.005, 0.5  # of a write

RESTARTED = "its app has restarted"
NOT_RUNNING = "its app is not running"
LOST_DATA = "its app has lost data"
NOT_PROMOTED = "the group has been given hooks"


@dataclass(frozen=True, slots=True)
class StateWrite:
    """Commits only while `state.token` holds the election, and the keys have these versions."""

    state: PromotionState
    version: str | None
    reports: Mapping[str, str | None]  # by name
    roster_version: str | None  # None is no condition


@dataclass(frozen=True, slots=True)
class ReportWrite:
    """Commits only while the keys have these versions."""

    report: MemberReport
    version: str | None
    roster_version: str  # so a pod that has been replaced cannot speak for its name
    state_version: str | None  # None is no condition; else a commit confirms that `report.leader_token` serves


@dataclass(slots=True)
class _Writer:
    """The writes to one key, of which there is one at a time."""

    retry_at: float = -math.inf
    failures: int = 0
    written_at: float = -math.inf

    def done(self, now: float, committed: bool) -> None:
        self.failures = 0 if committed else self.failures + 1
        self.retry_at = now + backoff(self.failures, FIRST_RETRY, LONGEST_RETRY)
        self.written_at = now if committed else self.written_at


class Promoter:
    """The state machine. Times are seconds on the caller's clock."""

    def __init__(self, known: Knowledge) -> None:
        self.known = known
        self.app = App()
        self.holding: Holding | None = None
        self.running: HookCall | None = None
        self._void = False  # the app has restarted since `running` began, so its result means nothing
        self._ended_through = 0  # no tenure up to this token can acknowledge another write
        self._confirmed = 0  # the token that the next run of `follow` may be for
        self._chase: tuple[object, float] = None, 0.0  # what the leader waits for this member to reach, and since when
        self._state_writer, self._report_writer = _Writer(), _Writer()

    # Questions

    @property
    def watched(self) -> set[str]:
        """The names whose reports `known` should have."""
        known = self.known
        if not (self.holding and known.hooks.position):
            return {known.me.name}
        keepers = self._state.keepers if self._state else ()
        return {known.me.name, *keepers, *(member.name for member in known.roster.members)}

    @property
    def unwanted(self) -> HookCall | None:
        """The running hook, if it should be stopped."""
        call = self.running
        if call is None or self._void:
            return call
        if call.name is HookName.PROMOTE:
            return None if self.holding and self.holding.token == call.token and not self.holding.release else call
        if call.name is HookName.FOLLOW:
            return None if (state := self._followable) and state.token == call.token else call
        return None

    def objection(self, now: float) -> str:
        """Why this member should not hold the lease. A leader that serves is left to the health check."""
        app, holding = self.app, self.holding
        if not app.running:
            return NOT_RUNNING
        if now < app.retry_at(HookName.PROMOTE):
            return f"its promote hook failed: {app.failures[HookName.PROMOTE].message}"
        if (failures := app.failures.get(HookName.POSITION)) and self.known.hooks.position:
            serves = holding is not None and holding.stage in (Stage.SERVING, Stage.HANDING_OVER)
            if not holding or (not serves and now >= failures.since + HOLDER_PATIENCE):
                return "its position hook is failing"
        return ""

    def ill_health(self, now: float) -> str | None:
        """The verdict of `position` as a health check: empty if it answers, and None while that is open."""
        if not self.app.running:
            return NOT_RUNNING
        if (failures := self.app.failures.get(HookName.POSITION)) is None:
            return "" if self.app.current else None
        lasting = failures.count >= UNHEALTHY_FAILURES and now >= failures.since + UNHEALTHY_AFTER
        return f"its position hook failed: {failures.message}" if lasting or self.app.reading is None else None

    @property
    def has_left(self) -> bool:
        """Whether a member that is leaving has nothing more to tell the group."""
        own = self.known.reports.get(self.known.me.name)
        said = bool(own and own.value and own.value.activity is Activity.STOPPED)
        return said or not (self.known.hooks.copies and self._may_report)

    # Inputs

    def on_app(self, running: bool, *, restarted: bool = True) -> None:
        """The app has stopped or started. Without `restarted`, this is only the first news of it."""
        self.app.running, self.app.exited = running, restarted and not running
        self.app.retry_now()
        if restarted:
            self._void = self.running is not None
            self._forget_app(RESTARTED if running else NOT_RUNNING)

    def on_hook(self, now: float, error: str | None, position: Position = EMPTY) -> None:
        """The running hook has ended. `error` is empty if it succeeded, and None if it was stopped."""
        call, void = self.running, self._void
        self.running, self._void = None, False
        if call is None or void or error is None:
            return
        holding = self.holding if self.holding and self.holding.token == call.token else None
        if error:
            self.app.failed(now, call.name, error)
            if call.name is HookName.PROMOTE and holding:
                holding.end(f"its promote hook failed: {error}")
            return
        if call.name is HookName.POSITION and self.app.has_lost_data(position):
            self._forget_app(LOST_DATA)
            return
        self.app.succeeded(now, call, position)
        if call.name is HookName.PROMOTE and holding:
            holding.stage = Stage.PROMOTED

    def on_state_written(self, now: float, write: StateWrite, version: str | None) -> None:
        """`version` is the new one, or None unless the write is known to have committed."""
        self._state_writer.done(now, version is not None)
        if version:
            self.known.learn_state(Stored(write.state, version), unless_newer_than=write.version)

    def on_report_written(self, now: float, write: ReportWrite, version: str | None) -> None:
        self._report_writer.done(now, version is not None)
        if version:
            self.known.learn_own_report(Stored(write.report, version), unless_newer_than=write.version)
        if version and write.state_version:
            self._confirmed = write.report.leader_token

    def _forget_app(self, cause: str) -> None:
        self.app.forget()
        self._confirmed = 0
        if self.holding:
            self.holding.end(cause)

    # Output

    def poll(self, now: float) -> list[HookCall | StateWrite | ReportWrite]:
        """The requests to start now. The result of each must be fed back."""
        self._track_tenure(now)
        requests: list[HookCall | StateWrite | ReportWrite | None] = []
        while True:
            if self.holding:
                self.holding.advance(now)
            if self.running or not (call := self._next_hook(now)):
                break
            self.running = call
            self.app.began(call)
            if getattr(self.known.hooks, call.name):
                requests.append(call)
                break
            self.on_hook(now, "")  # a hook that is not set has nothing to do
        requests += [self._next_state_write(now), self._next_report_write(now)]
        return [request for request in requests if request]

    def wake_at(self, now: float) -> float:
        """When, with no input, a request falls due or the answer to a question changes."""
        times = [self._state_writer.retry_at, self._report_writer.retry_at, self._next_reading_at(now)]
        times += [failures.retry_at for failures in self.app.failures.values()]
        times += self.holding.wake_times() if self.holding else []
        return min([now + POSITION_PERIOD, *(time for time in times if time > now)])

    def _track_tenure(self, now: float) -> None:
        known = self.known
        shut = self.holding.token if self.holding and self.holding.stage is Stage.HANDING_OVER else 0
        self._ended_through = max(self._ended_through, known.ended_through, shut)
        self.app.learn_leader(self._state.served_token if self._state else 0)
        if known.held_token is None:
            self.holding = None
        elif self.holding is None or self.holding.token != known.held_token:
            self.holding = Holding(now, known.held_token, known, self.app)
            if known.past_promoting:
                self.holding.end(NOT_PROMOTED, known.me.uid)

    # Which hook to run

    def _next_hook(self, now: float) -> HookCall | None:
        known, app, holding = self.known, self.app, self.holding
        if not app.running or not known.newest_token:  # a hook may refuse a token below one that it has seen
            return None
        if self._should_demote() and (now >= app.retry_at(HookName.DEMOTE) or not app.demote_tried):
            return HookCall(HookName.DEMOTE, known.newest_token)
        if holding and holding.stage is Stage.PROMOTING and not holding.release:
            return HookCall(HookName.PROMOTE, holding.token, known.me)
        if (state := self._to_follow(now)) and self._may_follow(state):
            self._confirmed = 0
            return HookCall(HookName.FOLLOW, state.token, state.served_by)
        if now >= self._next_reading_at(now):
            question = holding.question if holding else None
            return HookCall(
                HookName.POSITION, known.newest_token, None, self._ended_through, app.intact_since, question
            )
        return None

    def _should_demote(self) -> bool:
        app, known = self.app, self.known
        if self.holding is None:
            replicates = bool(known.hooks.follow or known.hooks.copies)
            return app.may_be_primary or (known.leaving and app.may_follow and replicates)
        # A holder tries once, so that a `demote` which keeps failing holds up neither a promotion nor a release.
        gate_is_shut = self.holding.stage is Stage.HANDING_OVER or not known.past_promoting
        idle = self.holding.stage in (Stage.ASKING, Stage.HANDING_OVER)
        return gate_is_shut and idle and app.may_be_primary and not app.demote_tried

    def _may_follow(self, state: PromotionState) -> bool:
        return self._confirmed == state.token

    def _next_reading_at(self, now: float) -> float:
        known, app, holding = self.known, self.app, self.holding
        if not known.hooks.position:
            return math.inf
        if HookName.POSITION in app.failures:
            return app.retry_at(HookName.POSITION)
        is_successor = known.record is not None and known.record.successor == known.me.uid
        if (holding.stage is Stage.ASKING and not holding.state) if holding else is_successor:
            return app.read_at + POSITION_PERIOD  # the answers are on their way, and its last reading may do
        if not (app.current and app.reading) or app.reading.call.ended_through < self._ended_through:
            return -math.inf
        if holding and holding.question and app.reading.call.question != holding.question:
            return -math.inf
        if holding and holding.stage is Stage.HANDING_OVER:
            return math.inf
        goal = self._goal
        if goal != self._chase[0]:
            self._chase = goal, now
        if goal is None or app.reading.position >= goal:
            return app.read_at + POSITION_PERIOD
        # A follower that is far behind is asked less and less often.
        chased_for = app.read_at - self._chase[1]
        return app.read_at + (min(max(chased_for / 4, CHASE_SPACING), POSITION_PERIOD) if chased_for > 0 else 0.0)

    @property
    def _goal(self) -> Position | None:
        """The position at which this follower has news for the leader."""
        state = self._state
        if state is None or self.app.followed != state.token:
            return None
        return max(self._first_position(state), state.target or EMPTY)

    def _first_position(self, state: PromotionState) -> Position:
        # Only `copies` obliges `promote` to write an epoch.
        return Position(state.token if self.known.hooks.copies else 0, 0)

    # Whom to follow

    @property
    def _state(self) -> PromotionState | None:
        return self.known.state.value if self.known.state else None

    @property
    def _followable(self) -> PromotionState | None:
        """The state, if it names a leader whose tenure is not known to be over, and this member may follow it."""
        known, state = self.known, self._state
        if state is None or self.holding or known.leaving or not self._has_leader(state):
            return None
        if state.token <= known.ended_through or (state.served_by and state.served_by.name == known.me.name):
            return None
        return state if self._is_admitted(state) else None

    def _has_leader(self, state: PromotionState) -> bool:
        return state.serves(state.token)

    def _is_admitted(self, state: PromotionState) -> bool:
        return self.known.me.name in state.keepers or not (state.copies or self.known.hooks.copies)

    def _to_follow(self, now: float) -> PromotionState | None:
        state = self._followable
        return (
            state if state and self.app.followed != state.token and now >= self.app.retry_at(HookName.FOLLOW) else None
        )

    # What to write

    def _next_state_write(self, now: float) -> StateWrite | None:
        stored = self.known.state
        if not (self.holding and stored) or self.holding.release or now < self._state_writer.retry_at:
            return None
        state, reports = self.holding.wanted_state(stored.value)
        if state == stored.value or (stored.value and stored.value.token > state.token):
            return None
        self._state_writer.retry_at = math.inf
        founds_keepers = state.copies and not (stored.value and stored.value.copies and stored.value.served_token)
        return StateWrite(state, stored.version, reports, self.known.roster_version if founds_keepers else None)

    def _next_report_write(self, now: float) -> ReportWrite | None:
        known = self.known
        stored = known.reports.get(known.me.name)
        if stored is None or not self._may_report or now < self._report_writer.retry_at:
            return None
        report, state = self._report(now), self._to_follow(now)
        is_following = self.running is not None and self.running.name is HookName.FOLLOW
        confirms = state is not None and self._confirmed != state.token and self.app.running and not is_following
        if not confirms and not self._is_news(now, stored.value, report):
            return None
        self._report_writer.retry_at = math.inf
        state_version = known.state.version if confirms and known.state else None
        return ReportWrite(report, stored.version, known.roster_version, state_version)

    @property
    def _may_report(self) -> bool:
        known = self.known
        namesake = next((member for member in known.roster.members if member.name == known.me.name), None)
        return not known.roster.closed and (namesake.uid == known.me.uid if namesake else known.leaving)

    def _report(self, now: float) -> MemberReport:
        state, reading = self._followable, self.app.reading
        return MemberReport(
            uid=self.known.me.uid,
            activity=self._activity(),
            can_lead=self.known.can_lead,
            position=reading.position if reading else None,
            ended_through=reading.call.ended_through if reading else 0,
            intact_since=reading.call.intact_since if reading else 0,
            leader=state.served_by.name if state and state.served_by else "",
            leader_token=state.token if state else 0,
            error=self.app.error(now),
        )

    def _activity(self) -> Activity:
        app = self.app
        if self.holding:
            by_stage = {Stage.SERVING: Activity.SERVING, Stage.HANDING_OVER: Activity.DEMOTING}
            return by_stage.get(self.holding.stage, Activity.PROMOTING)
        if self.known.leaving and app.stopped:
            return Activity.STOPPED
        if state := self._followable:
            has_data = app.current and app.reading is not None and app.reading.position >= self._first_position(state)
            follows = app.followed == state.token and (has_data or not self.known.hooks.position)
            return Activity.FOLLOWING if follows else Activity.JOINING
        return Activity.DEMOTING if app.running and self._should_demote() else Activity.WAITING

    def _is_news(self, now: float, stored: MemberReport | None, report: MemberReport) -> bool:
        """A position that only creeps on, or an error in other words, waits for REPORT_PERIOD."""
        if stored is None or now >= self._report_writer.written_at + REPORT_PERIOD:
            return stored != report
        if replace(report, position=stored.position, error=stored.error) != stored:
            return True
        if (stored.error and stored.error.hook) != (report.error and report.error.hook):
            return True
        old, new, state = stored.position, report.position, self._state
        if old == new or old is None or new is None:
            return old != new
        is_awaited = state is None or report.ended_through >= state.served_token
        reached = state is not None and state.target is not None and old < state.target <= new
        return is_awaited or (reached and not self.holding) or new < old or new.epoch != old.epoch
