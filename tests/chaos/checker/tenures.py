"""What is certain about each tenure, whichever process was frozen when.

No time in a log is taken for the instant of an event. An app notes the time before it asks and after it hears, so
each is a bound on one side, and a freeze can only make a bound looser.
"""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field


@dataclass
class Tenure:
    token: int
    holders: set = field(default_factory=set)  # empty if nobody saw it
    began_by: float = math.inf  # when anybody first heard of it
    held_until: float = -math.inf  # the end of the last promise to its app
    given_up_by: float = math.inf  # when its agent had said that it leads no more
    began_after: float = -math.inf  # when the last promise of an older tenure ran out
    ended_by: float = math.inf  # when anybody first heard of a newer one

    def may_be(self, pod):
        return not self.holders or pod in self.holders


def promised_until(answer):
    return answer["asked"] + answer["validForMs"] / 1000


def tenures_of(group):
    """{token: Tenure}, oldest first. A gap in the tokens gets one tenure that may have been anybody's."""
    found = {}
    sightings = [(answer["time"], answer) for answer in group.apps["answer"]] + group.statuses
    for time, seen in sightings:
        if seen.get("leader"):
            tenure = found.setdefault(seen["token"], Tenure(seen["token"]))
            tenure.holders.add(seen["pod"] if seen.get("isLeader") else seen["leader"])
            tenure.began_by = min(tenure.began_by, time)

    last_token, refusals = {}, defaultdict(int)
    for answer in group.apps["answer"]:
        pod = answer["pod"]
        if answer["isLeader"]:
            tenure = found[answer["token"]]
            tenure.held_until = max(tenure.held_until, promised_until(answer))
            last_token[pod], refusals[pod] = answer["token"], 0
        elif pod in last_token:
            refusals[pod] += 1
            # One refusal may mean only that less than a millisecond was left to promise.
            if refusals[pod] == 2:
                tenure = found[last_token[pod]]
                tenure.given_up_by = min(tenure.given_up_by, answer["time"])

    for older, newer in itertools.pairwise(sorted(found)):
        if newer > older + 1:
            found[older + 1] = Tenure(older + 1)
    ordered = [found[token] for token in sorted(found)]
    for older, newer in itertools.pairwise(ordered):
        newer.began_after = max(older.began_after, older.held_until)
    for newer, older in itertools.pairwise(reversed(ordered)):
        older.ended_by = min(newer.ended_by, newer.began_by)
    return {tenure.token: tenure for tenure in ordered}
