"""Replays one seed and tells its story, or tries fresh seeds for as long as it is told."""

import itertools
import secrets
import sys
import time
import traceback
from collections import Counter

import click

from tests.simulation.system import Plan, System, simulate
from tests.simulation.world import World


@click.command(help=__doc__)
@click.option("--seed", type=int, help="Replay this seed.")
@click.option("--minutes", type=click.FloatRange(min=0), default=20, show_default=True, help="How long to try seeds.")
@click.option("--first", type=int, help="The first seed to try. Random by default.")
def main(seed, minutes, first):
    if seed is not None:
        replay(seed)
    else:
        sys.exit(1 if soak(secrets.randbelow(10**12) if first is None else first, minutes) else 0)


def replay(seed):
    with World(seed) as world:
        try:
            System(world, Plan.of(seed)).run()
        except Exception:
            print(world.tell())
            sys.exit(traceback.format_exc())
    print(f"{world.tell()}\nseed {seed} passed")


def soak(first, minutes):
    """Returns the seeds that failed."""
    end, counts, failed = time.monotonic() + 60 * minutes, Counter(), []
    print(f"trying seeds from {first} for {minutes:g} minutes", flush=True)
    for seed in itertools.count(first):
        try:
            world = simulate(seed)
            counts.update(world.counts, seconds=round(world.now))
        except Exception as error:
            if not failed:
                traceback.print_exc(file=sys.stdout)
            failed.append(seed)
            print(f"FAILED {error!r}; replay it with: python -m tests.simulation --seed {seed}", flush=True)
        if time.monotonic() >= end:
            break
    for name, count in sorted(counts.items()):
        print(f"{count:>12,} {name.replace('_', ' ')}")
    print(f"{seed - first + 1} seeds in {time.process_time():.0f} s of CPU, {len(failed)} failed")
    return failed


if __name__ == "__main__":
    main()
