"""The fixed seeds. `python -m tests.simulation --seed N` tells the whole story of one."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.simulation.faults import FAULTS
from tests.simulation.system import simulate

BLOCK, BLOCKS = 60, 3
ROOT = Path(__file__).parents[2]
MUST_HAPPEN = [
    "API conflicts",
    "Raft leaders",
    "closings",
    "detours",
    "fenced writes refused",
    "lease reads",
    "membership changes",
    "operations linearized",
    "quorum reads",
    "recoveries",
    "promises",
    "snapshots installed",
    "tenures",
    "unsynced writes dropped",
    "wrong suspicions",
]


@pytest.mark.parametrize(
    "first", [pytest.param(n * BLOCK, marks=pytest.mark.xdist_group(f"seeds-{n}")) for n in range(BLOCKS)]
)
def test_the_promises_hold_and_the_system_recovers(first):
    counts = Counter()
    for seed in range(first, first + BLOCK):
        try:
            counts += simulate(seed).counts
        except Exception as error:
            error.add_note(f"Replay it with: python -m tests.simulation --seed {seed}")
            raise
    assert [name for name in [*FAULTS, *MUST_HAPPEN] if not counts[name]] == []


def test_a_seed_tells_the_same_story_in_any_process():
    def story(hash_seed):
        command = [sys.executable, "-m", "tests.simulation", "--seed", "3"]
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True).stdout

    simulate(2)
    here = simulate(3).tell()
    assert here.count("fault") > 20
    assert story("1") == story("2") == f"{here}\nseed 3 passed\n"
