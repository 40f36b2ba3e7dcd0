"""Replays one seed and tells its story, or tries fresh seeds for as long as it is told."""

import itertools
import secrets
import sys
import time
import traceback
from collections import Counter

import click

from tests.simulation.promotion import faults as promotion
from tests.simulation.system import Plan, System
from tests.simulation.world import World

SUBJECTS = {"system": lambda world: System(world, Plan.of(world.seed)).run(), "promotion": promotion.run}


@click.command(help=__doc__)
@click.option("--seed", type=int, help="Replay this seed.")
@click.option("--minutes", type=click.FloatRange(min=0), default=20, show_default=True, help="How long to try seeds.")
@click.option("--first", type=int, help="The first seed to try. Random by default.")
@click.option(
    "--subject",
    type=click.Choice(list(SUBJECTS)),
    help="What to simulate. By default --seed replays the system, and a search tries both in turn.",
)
def main(seed, minutes, first, subject):
    if seed is not None:
        replay(seed, subject or "system")
    else:
        first = secrets.randbelow(10**12) if first is None else first
        sys.exit(1 if soak(first, minutes, [subject] if subject else list(SUBJECTS)) else 0)


def replay(seed, subject):
    with World(seed) as world:
        try:
            SUBJECTS[subject](world)
        except Exception:
            print(world.tell())
            sys.exit(traceback.format_exc())
    print(f"{world.tell()}\nseed {seed} passed")


def soak(first, minutes, subjects):
    """Returns the seeds that failed."""
    end, counts, failed = time.monotonic() + 60 * minutes, Counter(), []
    print(f"trying seeds from {first} for {minutes:g} minutes", flush=True)
    for seed, subject in ((seed, subject) for seed in itertools.count(first) for subject in subjects):
        try:
            with World(seed) as world:
                SUBJECTS[subject](world)
            counts.update(world.counts, seconds=round(world.now))
        except Exception as error:
            if not failed:
                traceback.print_exc(file=sys.stdout)
            failed.append(seed)
            command = f"python -m tests.simulation --subject {subject} --seed {seed}"
            print(f"FAILED {error!r}; replay it with: {command}", flush=True)
        if time.monotonic() >= end:
            break
    for name, count in sorted(counts.items()):
        print(f"{count:>12,} {name.replace('_', ' ')}")
    print(f"{seed - first + 1} seeds in {time.process_time():.0f} s of CPU, {len(failed)} failed")
    return failed


if __name__ == "__main__":
    main()
