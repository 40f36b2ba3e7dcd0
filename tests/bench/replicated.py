"""On the local cluster, for the PostgreSQL and Redis recipes: each event's time until a write commits, and lost writes.

hack/cluster run .venv/bin/python -m tests.bench.replicated [--trials 3] [--recipe redis] [--together] [EVENT...]
"""

import argparse
import sys

from tests.bench.race.results import Results
from tests.bench.race.scene import scene
from tests.e2e.support.cluster import Cluster
from tests.e2e.support.recipe_events import EVENTS, Deployed
from tests.e2e.support.recipes import RECIPES


def main():
    events = {event.__name__: event for event in EVENTS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("events", nargs="*", default=list(events), help=", ".join(events))
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--recipe", choices=RECIPES, help="by default both")
    parser.add_argument("--backend", choices=["Raft", "ZooKeeper"], default="Raft")
    parser.add_argument("--together", action="store_true", help="quicker, but each recipe may delay the other")
    parser.add_argument("--keep", action="store_true", help="add to the trials of earlier runs")
    options = parser.parse_args()
    if unknown := set(options.events) - set(events):
        parser.error(f"no such event: {', '.join(sorted(unknown))}")

    cluster, results, lost_any = Cluster(), Results("replicated", options.keep), False
    groups = [options.recipe] if options.recipe else list(RECIPES)
    for side_by_side in [groups] if options.together else [[group] for group in groups]:
        with scene(cluster, options.backend, "replicated") as world:
            deployed = Deployed(world, side_by_side, rate=20, seconds=300 * options.trials * len(options.events))
            try:
                for name in options.events * options.trials:
                    for group, (seconds, lost) in deployed.undergo(events[name]).items():
                        results.add(f"{group} on {options.backend}: {name}", seconds=seconds, lost=lost)
                        lost_any |= bool(lost)
            finally:
                deployed.writers.stop()
    results.show("lost")
    sys.exit(lost_any)


if __name__ == "__main__":
    main()
