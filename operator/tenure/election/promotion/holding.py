"""One tenure of a member with hooks, from the count of positions to the naming of a successor. No I/O.

ASKING --a position is allowed--> PROMOTING --hook--> PROMOTED --recorded--> SERVING --gate shut--> HANDING_OVER
"""

import math
from dataclasses import dataclass
from enum import Enum, auto

from msgspec.structs import replace

from tenure.election.promotion import keepers
from tenure.election.promotion.app import App, HookName, Reading
from tenure.election.promotion.knowledge import Knowledge
from tenure.election.promotion.records import EMPTY, Blocked, MemberReport, Position, PromotionState
from tenure.election.promotion.rules import Count, is_answer

BLOCKED_AFTER = 1.0  # how long answers may take before status says that nobody may lead
# Without `copies`: how long the others may take to answer after the holder has, and how long if all so far are empty.
ANSWER_WAIT, EMPTY_ANSWER_WAIT = 0.5, 30.0
TRANSFER_WAIT = 10.0  # for a successor to catch up while the leader still serves
CATCH_UP_WAIT = 5.0  # and for the last writes, after `demote`
PREFERENCE_WAIT = 0.25  # after that long, any successor that has caught up will do
RECENT = 0.5  # how old the holder's own position may be when it is promoted
MAX_TOKENS_SKIPPED = 1000  # to get above the epochs of a store that was rolled back

NOT_THE_HIGHEST = "another member has more of the data"
LOSS_ACCEPTED = "a person chose another member, and accepted a loss of data"
BEHIND_THE_DATA = "its token is not above the epoch in the data"
ECHOES_TOKEN = "gives the present token as its epoch, and must give the one that `promote` wrote into the data"
CALLED_OFF = "a transfer was called off"


class Stage(Enum):
    ASKING = auto()
    PROMOTING = auto()
    PROMOTED = auto()
    SERVING = auto()
    HANDING_OVER = auto()


@dataclass(frozen=True, slots=True)
class Release:
    """The tenure should end. With no successor, the election chooses one."""

    cause: str
    successor: str = ""


@dataclass(slots=True, eq=False)
class Succession:
    """The wait for a successor to catch up, before a transfer begins or after `demote`."""

    wanted: str  # a UID, or empty for any member
    optional: bool  # it is for a transfer, which can be called off
    since: float = math.inf
    successor: str | None = None  # once it is decided: a UID, or empty if nobody caught up
    called_off: str = ""  # why
    is_over: bool = False


@dataclass(frozen=True, slots=True)
class Question:
    """What the holder had learned when it began to read its own position."""

    token: int
    stage: Stage
    answers: dict[str, MemberReport] | None = None
    change: keepers.Change | None = None
    succession: Succession | None = None


class Holding:
    """Lives as long as one token is held. `advance` acts on all that is known, and the caller reads the attributes."""

    def __init__(self, now: float, token: int, known: Knowledge, app: App) -> None:
        self.token = token
        self.stage = Stage.ASKING
        self.release: Release | None = None
        self.succession: Succession | None = None
        self._known = known
        self._app = app
        self._began_at = now
        self._first_read_at = math.inf
        self._mark: Reading | None = None  # the first reading for the present question
        self._blocked: Blocked | None = None
        self._warning = ""
        self._written_off: list[str] | None = None  # set if the promotion may lose writes: the keepers given up on
        self._called_off: tuple[int, str] = 0, ""

    @property
    def state(self) -> PromotionState | None:
        """The stored state, once this tenure has written it. No earlier holder can change it after that."""
        state = self._known.state.value if self._known.state else None
        return state if state and state.token == self.token else None

    @property
    def question(self) -> Question | None:
        """What the holder's next reading of its own position must come after. None if it needs none."""
        if not (state := self.state) or not self._known.hooks.position or self.release:
            return None
        match self.stage:
            case Stage.ASKING:
                return Question(self.token, self.stage, answers=self._answers(state))
            case Stage.PROMOTED if self._known.hooks.copies:
                return Question(self.token, self.stage)
            case Stage.SERVING:
                change, waiting = keepers.pending_change(state, self._known), self._waiting_succession
                return Question(self.token, self.stage, None, change, waiting) if change or waiting else None
            case Stage.HANDING_OVER if self._app.demote_tried:
                return Question(self.token, self.stage)
        return None

    def wake_times(self) -> list[float]:
        since = self.succession.since if self.succession else math.inf
        waits = [since + wait for wait in (PREFERENCE_WAIT, CATCH_UP_WAIT, TRANSFER_WAIT)]
        return [*waits, self._began_at + BLOCKED_AFTER, self._first_read_at + ANSWER_WAIT]

    # Inputs

    def end(self, cause: str, successor: str = "") -> None:
        self.release = self.release or Release(cause, successor)

    def vet_transfer(self, now: float, wanted: str) -> Succession:
        self.succession = Succession(wanted, optional=True, since=now)
        return self.succession

    def hand_over(self, wanted: str, *, optional: bool) -> Succession:
        """The gate is shut for good."""
        self.stage, self.succession = Stage.HANDING_OVER, Succession(wanted, optional)
        return self.succession

    def advance(self, now: float) -> None:
        reading, question = self._app.reading if self._app.current else None, self.question
        if self._mark is None or self._mark.call.question != question:
            self._mark = reading if question and reading and reading.call.question == question else None
        if self.stage is Stage.ASKING and not self.release:
            self._count(now, reading)
        elif self.stage is Stage.PROMOTED and not self.release:
            self._confirm_promotion(now)
        if succession := self._waiting_succession:
            self._find_successor(now, succession)
        if (succession := self.succession) and succession.successor is not None:
            # The reason for calling a transfer off must be stored while this tenure can still write.
            stored = self.state is None or self.state.called_off_count >= self._called_off[0]
            succession.is_over = stored or self.release is not None

    # The state that should be stored

    def wanted_state(self, stored: PromotionState | None) -> tuple[PromotionState, dict[str, str | None]]:
        """Also gives the versions of the reports that it rests on, by name."""
        known = self._known
        state = replace(stored or PromotionState(token=0), token=self.token, blocked=self._blocked, target=None)
        state = keepers.with_settings(state, known)
        if self.stage in (Stage.ASKING, Stage.PROMOTING):
            return state, {}
        if not state.serves(self.token):
            # To save time the epoch is checked while the others begin to follow, but only for hooks that have worked.
            if self.question and not self._mark and (self._warning or not state.served_token):
                return state, {}
            state = self._with_promotion(state)
        state = keepers.with_newcomers(state, known)
        if self._called_off[0] > state.called_off_count:
            state = replace(state, called_off_count=self._called_off[0], called_off=self._called_off[1])
        if not (self._mark and isinstance(question := self._mark.call.question, Question)):
            return state, {}
        if self.stage is not Stage.PROMOTED:
            state = replace(state, target=self._mark.position)
        if not question.change:
            return state, {}
        return keepers.with_change(state, known, question.change, self._mark.position), dict(question.change.departed)

    def _with_promotion(self, state: PromotionState) -> PromotionState:
        if self._written_off is not None and state.copies:
            # This member's data is all that counts from here, and no other keeper is known to have it.
            state = replace(state, keepers=tuple(n for n in state.keepers if n not in self._written_off), copies=1)
        me = self._known.me
        return replace(state, served_token=self.token, served_by=me, accepted_loss="", warning=self._warning)

    # Before serving

    def _count(self, now: float, reading: Reading | None) -> None:
        known, state = self._known, self.state
        if not known.hooks.position:
            self.stage = Stage.PROMOTING
            return
        if not (state and reading):
            return
        state = keepers.with_settings(state, known)
        if self._is_proven_already(now, state, reading):
            self._promote("", [])
            return
        # Otherwise the reading must have begun after the answers, or two members could each defer to the other.
        if not isinstance(question := reading.call.question, Question) or question.token != self.token:
            return
        self._first_read_at = min(self._first_read_at, now)
        count = self._count_of(now, state, question.answers or {}, reading)
        highest = max(count.positions, key=count.positions.__getitem__)
        epoch, chosen = count.positions[highest].epoch, state.accepted_loss
        if self._echoes_token(reading):
            self._blocked = Blocked(reason=f"the position hook of {known.me.name} {ECHOES_TOKEN}")
        elif self.token <= epoch < self.token + MAX_TOKENS_SKIPPED:
            self.end(BEHIND_THE_DATA, known.me.uid)
        elif chosen == known.me.uid:
            self._accept_loss(count)
        elif chosen and any(each.uid == chosen and count.can_lead(each) for each in count.answers.values()):
            self._give_way(count, LOSS_ACCEPTED, chosen)
        elif epoch >= self.token and count.copies:
            reason = f"{highest} has the epoch {epoch}, far above the token {self.token}: its data is another group's"
            self._blocked = Blocked(reason=reason)
        elif count.allows(known.me.name):
            self._promote(count.warning(known.me.name, known.hooks.copies), [])
        elif successor := count.successor(known.order):
            self._give_way(count, NOT_THE_HIGHEST, successor)
        elif now >= self._began_at + BLOCKED_AFTER:
            self._blocked = count.blocked(known.order)

    def _is_proven_already(self, now: float, state: PromotionState, reading: Reading) -> bool:
        """A position only rises while its app runs, so a recent one that is far enough need not be read again."""
        if state.accepted_loss or self._app.echoed_token or now > self._app.read_at + RECENT:
            return False
        count = self._count_of(now, state, self._answers(state), reading)
        return count.proves(self._known.me.name) and max(count.positions.values()).epoch < self.token

    def _echoes_token(self, reading: Reading) -> bool:
        """Whether the epoch has kept pace with two tokens in a row, so that no token would ever get above it."""
        if reading.position.epoch != self.token:
            self._app.echoed_token = 0
            return False
        self._app.echoed_token = self._app.echoed_token or self.token
        return self._app.echoed_token != self.token

    def _answers(self, state: PromotionState) -> dict[str, MemberReport]:
        return {name: report for name, report in self._known.others.items() if is_answer(report, state)}

    def _count_of(self, now: float, state: PromotionState, answers: dict[str, MemberReport], own: Reading) -> Count:
        known = self._known
        mine = MemberReport(
            uid=known.me.uid,
            can_lead=True,
            position=own.position,
            ended_through=own.call.ended_through,
            intact_since=own.call.intact_since,
        )
        answers = answers | {known.me.name: mine}
        all_empty = all(answer.position == EMPTY for answer in answers.values())
        patient = now < self._first_read_at + (EMPTY_ANSWER_WAIT if all_empty else ANSWER_WAIT)
        asked = state.keepers or [member.name for member in known.roster.members if patient]
        return Count(state, state.copies, answers, asked)

    def _give_way(self, count: Count, cause: str, successor: str) -> None:
        if self._known.pinned:
            name = next(name for name, report in count.answers.items() if report.uid == successor)
            self._blocked = Blocked(reason=f"the group is paused, and {name} must lead", best=name, loses_nothing=True)
        else:
            self.end(cause, successor)

    def _accept_loss(self, count: Count) -> None:
        present = {member.name for member in self._known.roster.members}
        warning = f"{self._known.me.name} was promoted with --accept-data-loss, so acknowledged writes may be missing"
        gone = [name for name in count.missing if name not in present]
        self._promote("" if count.proves(self._known.me.name) else warning, gone)

    def _promote(self, warning: str, written_off: list[str]) -> None:
        self.stage, self._blocked, self._warning = Stage.PROMOTING, None, warning
        self._written_off = written_off if warning else None

    def _confirm_promotion(self, now: float) -> None:
        if self._mark and self._mark.position.epoch != self.token:
            found = f"it succeeded, but `position` then gave '{self._mark.position}', not the epoch {self.token}"
            self._app.failed(now, HookName.PROMOTE, found)
            self.end(f"its promote hook failed: {found}")
        elif self._is_recorded() and (self._mark or not self.question):
            self._app.failures.pop(HookName.PROMOTE, None)
            self.stage = Stage.SERVING

    def _is_recorded(self) -> bool:
        return self.state is not None and self.state.serves(self.token)

    # Handing over

    @property
    def _waiting_succession(self) -> Succession | None:
        return self.succession if self.succession and self.succession.successor is None else None

    def _find_successor(self, now: float, succession: Succession) -> None:
        known, final = self._known, self.stage is Stage.HANDING_OVER
        if final and not self._app.demote_tried and not self.release:
            return
        succession.since = min(succession.since, now)
        accepted = self.state.accepted_loss if self.state else ""
        if self.release or not known.hooks.position or (accepted and accepted == succession.wanted):
            succession.successor = succession.wanted
            return
        reports = {report.uid: report for report in known.others.values()}
        possible = [uid for uid in known.order if uid != known.me.uid]
        if succession.wanted and succession.optional:
            possible = [uid for uid in possible if uid == succession.wanted]
        possible.sort(key=lambda uid: uid != succession.wanted)
        mark = self._mark.position if self._mark and (not final or self._has_published(self._mark)) else None
        able = [uid for uid in possible if uid in reports and reports[uid].can_lead]
        caught_up = [uid for uid in able if mark and (reports[uid].position or EMPTY) >= mark]
        preferred = next((uid for uid in able if reports[uid].follows(self.token)), None)
        if caught_up and (preferred in (None, *caught_up) or now >= succession.since + PREFERENCE_WAIT):
            succession.successor = caught_up[0]
        elif now >= succession.since + (CATCH_UP_WAIT if final else TRANSFER_WAIT) or (mark and not possible):
            self._give_up(succession, self._why_behind(succession.wanted, mark))

    def _has_published(self, final: Reading) -> bool:
        """The successor needs this member's last position, which may be the only answer that it gets."""
        own = self._known.reports.get(self._known.me.name)
        return bool(own and own.value and (own.value.position, own.value.ended_through) == (final.position, self.token))

    def _give_up(self, succession: Succession, reason: str) -> None:
        succession.successor = ""
        if succession.optional:
            succession.called_off = reason
            self._called_off = max(self._called_off[0], self.state.called_off_count if self.state else 0) + 1, reason

    def _why_behind(self, wanted: str, mark: Position | None) -> str:
        if mark is None:
            return "the leader could not read its own position"
        name, report = next(((n, r) for n, r in self._known.others.items() if r.uid == wanted), ("", None))
        if report is None:
            return f"{'the successor has not' if wanted else 'no other member has'} caught up to {mark}"
        if not report.can_lead:
            return f"{name} cannot lead"
        return f"{name} has not caught up: it is at {report.position or 'no position'}, and the leader at {mark}"
