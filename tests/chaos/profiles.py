"""What each round of a run deals. A plan is [(seconds from the round's start, kind, group, seconds that it lasts)]."""

import random

LEASE = 2
STORM_SECONDS = 36
# How often each kind comes in one storm. More of these, and there would seldom be a leader to go wrong.
EVERY_STORM = {
    "kill app": 2,
    "kill agent": 2,
    "kill store": 2,
    "kill operator": 1,
    "freeze app": 4,
    "freeze agent": 5,
    "freeze store": 4,
    "freeze operator": 2,
    "cut node": 1,
    "cut node one way": 1,
    "cut link": 2,
    "cut member": 4,
    "cut store": 3,
    "lose packets": 2,
    "starve CPU": 1,
    "transfer": 4,
}
# The drill's outage, and the faults that take long to get over. Rounds take these in turn.
IN_TURN = [
    ("freeze all operators", ["stop node", "roll workload"]),
    ("stop API server", ["roll ensemble"]),
]
# What each database gets in one storm, beside the faults of the nodes and stores that it shares.
DATABASE_STORM = ["kill database", "freeze database", "kill agent", "freeze agent", "cut member", *["transfer"] * 2]
DATABASE_IN_TURN = ["kill database with its volume", "roll database"]
FLOODS = ["flood with connections", "flood with downloads", "flood status port"]
HEALTH = {"httpGet": {"path": "/healthz", "port": 8080}}


class FaultProfile:
    """A drill without the control plane, and then a storm of overlapping faults, to try the promises."""

    name = "faults"

    def spec(self):
        return {"health": HEALTH | {"period": "500ms", "failureThreshold": 2}, "leaseDuration": f"{LEASE}s"}

    def outage(self, number):
        return IN_TURN[number % len(IN_TURN)][0]

    def plan(self, seed, number, groups):
        draw = random.Random(f"{seed}/{number}")
        kinds = [(kind, 0, STORM_SECONDS - 2) for kind, count in EVERY_STORM.items() for _ in range(count)]
        kinds += [(kind, STORM_SECONDS / 3, STORM_SECONDS / 2) for kind in IN_TURN[number % len(IN_TURN)][1]]
        # From a hiccup that a lease rides out to twice its length.
        return sorted(
            (draw.uniform(first, last), kind, draw.choice(groups), draw.uniform(0.15, 2) * LEASE)
            for kind, first, last in kinds
        )


class LoadProfile:
    """Heavy traffic, a slow store and a busy machine, at default settings. None of these may end a tenure.

    Each round also has one transfer, so that leaders change under load and the checker has an end to account for.
    """

    name = "load"

    def spec(self):
        return {"health": HEALTH}

    def outage(self, number):
        return None

    def plan(self, seed, number, groups):
        draw, turn = random.Random(f"{seed}/{number}"), STORM_SECONDS / len(FLOODS)
        floods = enumerate(draw.sample(FLOODS, len(FLOODS)))
        blows = [(position * turn, kind, draw.choice(groups), turn) for position, kind in floods]
        for kind, group in [*(("slow store", group) for group in groups), ("starve CPU", None)]:
            seconds = draw.uniform(0.25, 0.5) * STORM_SECONDS
            blows.append((draw.uniform(0, STORM_SECONDS - seconds), kind, group, seconds))
        blows.append((draw.uniform(0, STORM_SECONDS - 10), "transfer", draw.choice(groups), 0))
        return sorted(blows, key=lambda blow: blow[0])


def plan_for_databases(seed, number, groups):
    draw = random.Random(f"{seed}/{number}/databases")
    kinds = [*DATABASE_STORM, DATABASE_IN_TURN[number % len(DATABASE_IN_TURN)]]
    return [
        (draw.uniform(0, STORM_SECONDS - 2), kind, group, draw.uniform(0.15, 2) * LEASE)
        for group in groups
        for kind in kinds
    ]


PROFILES = {profile.name: profile for profile in (FaultProfile(), LoadProfile())}
