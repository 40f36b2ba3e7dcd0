"""The placement rule on two operator replicas whose views are late, among members that fail, flap and are replaced.

The rule is the production code. The lease is not simulated: an election here simply has a token and a leader.
"""

import random
from collections import Counter, deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from tenure.election import candidacy, placement
from tenure.election.placement import Move, PlacementView, Rebalancing, Seat
from tenure.election.records import Declared, Member, Presence, Roster
from tests.simulation.world import EPOCH_MS, Violation

AFTER = 10  # rebalanceAfter, in seconds; the simulation advances a second at a time
LONGEST_LAG = 3  # of a replica's view


@dataclass
class Pod:
    member: Member
    joined: set[str]  # run-time elections
    healthy: bool = True
    well_since: int = 0  # healthy, ready and caught up
    recoveries: int = 1
    behind: bool = False
    crashes_when_leading: bool = False


@dataclass
class Replica:
    since: dict = field(default_factory=dict)
    seen_at: int = 0


class Placements:
    def __init__(self, seed, members=3, declared=12, runtime=0, preferences=((100, False),)):
        self.random, self.now, self.paused = random.Random(seed), 0, False
        self.declared = ["main", *(f"declared-{n}" for n in range(1, declared))]
        self.runtime = [f"runtime/{n}" for n in range(runtime)]
        self.seats = dict.fromkeys(self.declared + self.runtime, Seat(1))
        self.pods, self.moves, self.state = {}, [], Rebalancing()
        self._preferences, self._made = preferences, 0
        self._handovers = {}  # by election: the move, and when its leader lets go
        self._replicas, self._views = [Replica(), Replica()], deque(maxlen=LONGEST_LAG + 1)
        for _ in range(members):
            self.add_pod()
            self._elect()  # so the first pod takes all that it can, as in a real start

    def add_pod(self):
        self._made += 1
        uid, (priority, preferred) = f"pod{self._made}", self.random.choice(self._preferences)
        joined = {name for name in self.runtime if self.random.random() < 0.6}
        pod = Pod(Member(uid=uid, name=uid, priority=priority, preferred=preferred), joined, well_since=self.now)
        self.pods[uid] = pod
        return pod

    def replace_pod(self, pod):
        del self.pods[pod.member.uid]
        self._elect()
        return self.add_pod()

    def set_healthy(self, pod, healthy):
        if healthy and not pod.healthy:
            pod.well_since, pod.recoveries = self.now, pod.recoveries + 1
        pod.healthy = healthy
        self._elect()

    def blink(self, pod):
        """It fails and recovers between two views."""
        self.set_healthy(pod, False)
        self.set_healthy(pod, True)

    def loads(self):
        return Counter(seat.leader for seat in self.seats.values())

    def takes_part(self, pod, election):
        return election in self.declared or election in pod.joined

    def run(self, seconds, each_second=lambda: None):
        for _ in range(seconds):
            self.now += 1
            each_second()
            self._hand_over()
            self._views.append((self.now, self._view()))
            for replica in self.random.sample(self._replicas, 2):
                self._rebalance(replica)

    def come_to_rest(self, within):
        """Runs until nothing has moved for a long time. No election may then have a better member."""
        give_up_at = self.now + within
        while True:
            made = len(self.moves)
            self.run(3 * AFTER)
            if len(self.moves) == made and not self._handovers and not self._improvements():
                return
            self._check(self.now < give_up_at, "rest", f"{len(self.moves)} moves, and still {self._improvements()}")

    def _improvements(self):
        """The design's "better", written out again so that the rule is not its own judge."""
        loads = self.loads()

        def beats(one, other):
            ours, theirs = (one.priority, one.preferred), (other.priority, other.preferred)
            return ours > theirs or (ours == theirs and loads[one.uid] + 2 <= loads[other.uid])

        return [
            (name, uid)
            for name, seat in self.seats.items()
            for uid, pod in self.pods.items()
            if seat.leader and self._could_take(pod, name) and beats(pod.member, self.pods[seat.leader].member)
        ]

    def _could_take(self, pod, election):
        caught_up = not (pod.behind and election == "main")
        return pod.healthy and pod.member.ready and caught_up and self.takes_part(pod, election)

    def _check(self, holds, promise, detail):
        if not holds:
            raise Violation(promise, f"at {self.now} s: {detail}")

    def _elect(self, successors=None):
        for name, seat in self.seats.items():
            able = [uid for uid, pod in self.pods.items() if pod.healthy and self.takes_part(pod, name)]
            if seat.leader not in able:
                wanted = (successors or {}).get(name)
                winner = wanted if wanted in able else self.random.choice(able) if able else ""
                self.seats[name] = Seat(seat.token + bool(winner), winner)

    def _hand_over(self):
        for name, (move, at) in list(self._handovers.items()):
            if self.seats[name].token != move.token:
                del self._handovers[name]
            elif self.now >= at:
                del self._handovers[name]
                self.seats[name] = Seat(move.token)
                self._elect({name: move.to})
        for pod in self.pods.values():
            if pod.crashes_when_leading and self.loads()[pod.member.uid]:
                self.blink(pod)

    def _view(self):
        members = tuple(pod.member for pod in self.pods.values())
        presences = {
            uid: Presence(
                uid=uid,
                version="",
                ineligible="" if pod.healthy else "its app is down",
                able_since_ms=pod.recoveries,
                joined=tuple(map(candidacy.election_digest, pod.joined)),
            )
            for uid, pod in self.pods.items()
        }
        return PlacementView(
            roster=Roster(
                members=members, paused=self.paused, elections=tuple(Declared(name=n) for n in self.declared)
            ),
            presences=presences,
            seats=dict(self.seats),
            behind={uid for uid, pod in self.pods.items() if pod.behind},
        )

    def _rebalance(self, replica):
        """As `Rebalancer.rebalance`, without its last look at the member."""
        replica.seen_at, view = self.random.choice([each for each in self._views if each[0] >= replica.seen_at])
        unix_ms = EPOCH_MS + 1000 * self.now
        replica.since = placement.timed(replica.since, view, self.now)
        self.state = placement.reviewed(self.state, view, unix_ms)
        move = placement.next_move(view, self.state, replica.since, 1000 * AFTER, self.now, unix_ms)
        if not isinstance(move, Move) or self.seats[move.election].token != move.token:
            return
        self._check(not self._handovers, "one at a time", f"{move} while {list(self._handovers)} is being handed over")
        self._check(not view.roster.paused, "pause", f"{move} during a pause")
        if pod := self.pods.get(move.to):
            self._check(self.takes_part(pod, move.election), "fit", f"{move}, which takes no part in it")
            # A failure that no replica can have seen yet is excused.
            steady = not LONGEST_LAG <= self.now - pod.well_since < AFTER
            self._check(steady, "steady", f"{move}, which has been well only since {pod.well_since} s")
        self._check(view.roster.member(move.to).ready, "fit", f"{move}, which is not ready")
        self._check(move.election != "main" or move.to not in view.behind, "fit", f"{move}, which is behind")
        self.state = placement.with_move(self.state, move)
        self.moves.append(move)
        self._handovers[move.election] = move, self.now + self.random.randint(1, 3)

    def strike(self):
        """One random fault, or none."""
        pod, fault = self.random.choice(list(self.pods.values())), self.random.randrange(60)
        if fault < 2:
            self.set_healthy(pod, not pod.healthy)
        elif fault == 2:
            self.blink(pod)
        elif fault == 3:
            self.replace_pod(pod)
        elif fault == 4:
            pod.member = replace(pod.member, ready=not pod.member.ready)
        elif fault == 5:
            pod.behind = not pod.behind
        elif fault == 6:
            self.paused = not self.paused
