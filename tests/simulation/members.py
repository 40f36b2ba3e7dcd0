"""Member pods, each with the production agent's Membership and an application, and the checks of P1 and P2."""

import asyncio
import math
from contextlib import suppress

from tenure.common import clock
from tenure.controller.groups.routing.testimony import Testimony
from tenure.election.fencing import StaleToken, fenced_txn
from tenure.election.keys import Keys
from tenure.election.membership import Membership
from tenure.election.phase import Phase, Step
from tenure.election.records import Holder
from tenure.store.base import StoreError
from tests.simulation.client import Client
from tests.simulation.world import Machine

GROUP_UID = "group-1"
KEYS = Keys.of("shop", "billing", GROUP_UID)
ELECTION = "main"
FENCED = KEYS.data("fenced")


class Referee:
    """Sees every member at the same true instant, which no member can."""

    def __init__(self, world):
        self.world = world
        self.members = []
        self.newest_token = 0
        self.closed = False  # the operator has closed the election and waited
        self._ended = set()
        self._fenced_token = 0

    def leader(self):
        return next((member for member in self.members if member.token() is not None), None)

    def tenure_began(self, member, token):
        # Overlaps begin only here: a promise is given within a tenure, so it only prolongs one.
        world = self.world
        world.counts["tenures"] += 1
        for other in self.members:
            for held, how in other.claims():
                same = other is member and held == token
                world.check(same, "P1", f"{member.name} leads with {token} while {other.name} {how} {held}")
        world.check(token > self.newest_token, "P2", f"{member.name} leads with {token} after {self.newest_token}")
        resumed = (member, token) in self._ended
        world.check(not resumed, "P2", f"{member.name} leads with {token}, which it said had ended")
        world.check(not self.closed, "closing", f"{member.name} leads after the group was closed")
        self.newest_token = token

    def said_ended(self, member, token):
        self._ended.add((member, token))  # a standby is asked too, and speaks only for itself
        self.world.check(member.token() != token, "P2", f"{member.name} says {token} ended, and leads with it")

    def evidence_found(self, operator, token):
        for member in self.members:
            holds = member.token() == token
            self.world.check(not holds, "P4", f"{operator.name} takes {token} for ended while {member.name} leads")

    def group_closed(self):
        self.closed = True
        self.world.counts["closings"] += 1
        for member in self.members:
            for token, how in member.claims():
                self.world.check(False, "closing", f"the wait is over, and {member.name} {how} {token}")

    def fenced_write_applied(self, token):
        self.world.counts["fenced writes"] += 1
        self.world.check(token >= self._fenced_token, "P2", f"token {token} wrote after {self._fenced_token} did")
        self._fenced_token = token


class Member(Machine):
    """The process is the agent. The application outlives it, and goes on trusting what it was promised."""

    def __init__(self, referee, ensemble, name, uid, *, stale_reads=False):
        super().__init__(referee.world, uid)
        self.referee, self.ensemble, self.uid, self.pod_name = referee, ensemble, uid, name
        self.membership = self.election = None
        self.gone = False
        self.longest_stop = 0.01
        self.gate_stalled = False
        self._gate_work = None  # the token and deadline under which the gate may still be passing bytes
        self._stale_reads = stale_reads
        self._promises = {}  # grantee -> token and end, on this machine's clock
        self._lives = 0
        self._tenure = None, 0.0  # token and deadline after the last step
        referee.members.append(self)

    def token(self):
        """The token whose lease the agent holds at this instant, as another thread would read it."""
        return self.election.snapshot.held_token(self.clock.now()) if self.process else None

    def claims(self):
        if (token := self.token()) is not None:
            yield token, "leads with"
        if self.process and self._gate_work and self.clock.now() < self._gate_work[1]:
            yield self._gate_work[0], "has a gate that is open for"
        for token, until in self._promises.values():
            if self.clock.now() < until:
                yield token, "has promised its application"

    def start(self):
        if not self.gone:
            super().start()

    def end(self):
        """The whole pod ends, application and all."""
        self.crash()
        self.gone = True
        self._promises.clear()

    def boot(self):
        self._lives += 1
        self._tenure, self._gate_work = (None, 0.0), None
        me = Holder(uid=self.uid, name=self.pod_name, nonce=str(self._lives), address=self.uid)
        self.membership = Membership(Client(self, self.ensemble, stale_reads=self._stale_reads), KEYS, me)
        self.election = self.membership.election(ELECTION)
        self.election.add_step(Step.DRAIN, self._take_a_while)
        self.election.add_step(Step.SHUT, self._shut_gate)
        if self.longest_stop > 0.01:
            self.election.add_step(Step.PROMOTE, self._take_a_while)
        self.process.spawn(self.membership.run())
        self.process.spawn(self._ask_plainly())
        self.process.spawn(self._ask_like_the_library(f"library {self._lives}"))
        self.process.spawn(self._write_fenced())

    def after_step(self):
        token, (before, deadline) = self.token(), self._tenure
        self._tenure = token, self.election.deadline
        snapshot = self.election.snapshot
        if snapshot.phase is Phase.SERVING or (self._gate_work and self._gate_work[0] == snapshot.token):
            self._gate_work = snapshot.token, snapshot.deadline
        if token is None:
            return
        if token != before:
            self.referee.tenure_began(self, token)
        elif self.clock.now() >= deadline:
            self.world.check(False, "P2", f"{self.name} leads again with {token}, which had lapsed")

    def evidence(self, token, answer):
        """The agent's answer to the operator."""
        if ended := self.election.ended(token):
            self.referee.said_ended(self, token)
        record = self.election.record
        renewals = record.renewals if record and record.token == token else None
        answer(Testimony(self.uid, ended, renewals, self.election.candidacy.may_lead))

    def step_down(self, to_uid=""):
        self.do(lambda: self.process.spawn(self.election.step_down("the application stepped down", to_uid)))

    def set_healthy(self, healthy):
        self.do(lambda: self.membership.set_ineligible("health", None if healthy else "its app is down"))

    async def _take_a_while(self, token):
        await asyncio.sleep(self.world.span(0.001, self.longest_stop))

    async def _shut_gate(self, token):
        while self.gate_stalled:
            await asyncio.sleep(0.05)
        self._gate_work = None

    def _ask(self, seconds, grantee, *, extending=False):
        asked_at, token = clock.now(), self.election.held_token()
        if valid_for := (self.election.extend if extending else self.election.promise)(asked_at, seconds, grantee):
            self.world.counts["promises"] += 1
            _, until = self._promises.get((grantee, token), (token, -math.inf))
            self._promises = {key: promise for key, promise in self._promises.items() if promise[1] > asked_at}
            self._promises[grantee, token] = token, max(until, asked_at + valid_for - 1e-9)

    async def _ask_plainly(self):
        while True:
            await asyncio.sleep(self.world.span(0.05, 1.0))
            self._ask(0.25, None)

    async def _ask_like_the_library(self, grantee):
        """Takes the longest answers. When told to stop it hands them back, asks for grace, or lets them run out."""
        while True:
            await asyncio.sleep(self.world.span(0.05, 0.8))
            self._ask(math.inf, grantee)
            if self.election.phase is Phase.DRAINING and self.world.chance(0.3):
                self._ask(math.inf, grantee, extending=True)
            elif self.election.serving_token() is None and self.world.chance(0.5):
                self._promises = {key: promise for key, promise in self._promises.items() if key[0] != grantee}
                self.election.hand_back(grantee)

    async def _write_fenced(self):
        """Careless on purpose: it writes with its last token until the store refuses."""
        token = None
        while True:
            await asyncio.sleep(self.world.span(0.1, 1.5))
            if token := self.election.held_token() or token:
                with suppress(StoreError):
                    try:
                        await fenced_txn(self.membership.store, KEYS, ELECTION, token, {}, {FENCED: b"%d" % token})
                    except StaleToken:
                        self.world.counts["fenced writes refused"] += 1
                        token = None
