"""`make chaos`: see docs/chaos.md."""

import argparse
import random
import signal
import sys

from tests.chaos.profiles import PROFILES
from tests.chaos.run import run
from tests.e2e.support.cluster import ROOT, Cluster

parser = argparse.ArgumentParser(description="Breaks a cluster at random, and checks the promises.")
parser.add_argument("--seed", type=int, default=random.randrange(10**6))
parser.add_argument("--profile", choices=PROFILES, default="faults", help="what to deal (default: faults)")
length = parser.add_mutually_exclusive_group()
length.add_argument("--minutes", type=float, default=5, help="start rounds for about this long (default: 5)")
length.add_argument("--faults", type=int, help="start rounds until this many faults have taken effect")
options = parser.parse_args()
if options.minutes <= 0 or (options.faults is not None and options.faults <= 0):
    parser.error("--minutes and --faults must be above 0")

signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))
folder = ROOT / f"out/chaos/seed-{options.seed}"
print(f"Seed {options.seed}; the files go to {folder}", flush=True)
cluster = Cluster()
cluster.may_disrupt = True
try:
    minutes = None if options.faults else options.minutes
    report = run(
        cluster, folder, options.seed, options.faults, minutes, options.profile, databases=options.profile == "faults"
    )
    print(report, flush=True)
finally:
    cluster.restore()
sys.exit(not report.passed)
