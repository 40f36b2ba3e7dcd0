"""On three real ZooKeeper servers, with no cluster: from the silent death of the leader's process (it is frozen for
good) until another believes that it leads, under Curator's LeaderLatch, kazoo's Election and Tenure. The first two
route no traffic, so no figure here includes routing.

    python -m tests.bench.recipes [--deaths 5]
"""

import argparse
import asyncio
import contextlib
import logging
import random
import tempfile
import time
from pathlib import Path

from tenure.store.connect import connect
from tests.bench.race import charts
from tests.bench.race.results import Results
from tests.support.contenders import KEYS, Contest, curator_classes, write_roster
from tests.support.waiting import eventually
from tests.support.zookeeper import ZooKeeperCluster, new_chroot

# ZooKeeper's sample configuration. It cuts Curator's default session of 60 s down to 20 ticks.
STOCK = {"tickTime": 2000, "initLimit": 10, "syncLimit": 5, "minSessionTimeout": 4000, "maxSessionTimeout": 40000}
DEFAULTS = {"Curator, defaults (40 s)": ("curator", 60), "kazoo, defaults (10 s)": ("kazoo", 10)}
TUNED = {"Curator, tuned (2 s)": ("curator", 2), "kazoo, tuned (2 s)": ("kazoo", 2), "Tenure, 2 s": ("tenure", 2)}
chance = random.Random(0)


async def enter(zk, contest, kind, seconds, count):
    """Starts the contenders one at a time, so that none is starved of its session."""
    path, names = new_chroot(), [f"{kind}-{number}" for number in range(count)]
    if kind == "tenure":
        store = connect(zk.address(path))
        await write_roster(store, names, seconds)
        for name in names:
            contest.member(name, zk.address(path))
            await eventually(lambda name=name: store.get(KEYS.member(name)), f"{name} to join", 60, 0.1)
        await store.close()
        return
    with zk.client() as client:
        client.ensure_path(path)
        for place, name in enumerate(names):
            getattr(contest, kind)(name, zk.hosts, path, seconds)
            await eventually(lambda place=place: len(client.get_children(path)) > place, f"{name} to join", 60, 0.1)


async def kill_leaders(contest, row, seconds, results):
    """Until one contender is left."""
    alive = list(contest.contenders)
    while len(alive) > 1:
        await contest.leader(*alive)
        # A session is kept up by a ping after each third of its timeout.
        await asyncio.sleep(0.5 + chance.uniform(0, min(seconds, STOCK["maxSessionTimeout"] / 1000) / 3))
        leader = await contest.leader(*alive)
        died = time.monotonic()
        leader.freeze()
        alive.remove(leader)
        successor = await contest.leader(*alive, since=died, timeout=90)
        results.add(row, seconds=successor.beliefs[-1].start - died)
        leader.kill()


async def race(zk, subjects, contests, deaths, results):
    with contextlib.ExitStack() as stack:
        entered = []
        for row, (kind, seconds) in [*subjects.items()] * contests:
            contest = stack.enter_context(Contest(zk.directory / f"contest-{len(entered)}"))
            await enter(zk, contest, kind, seconds, deaths + 1)
            entered.append((contest, row, seconds))
        await asyncio.gather(*(kill_leaders(*each, results) for each in entered))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deaths", type=int, default=5)
    deaths, results = parser.parse_args().deaths, Results("recipes")
    logging.getLogger("kazoo").setLevel(logging.ERROR)
    curator_classes()
    with tempfile.TemporaryDirectory() as scratch:
        with ZooKeeperCluster(Path(scratch, "tuned"), syncLimit=100) as zk:
            asyncio.run(race(zk, TUNED, 1, deaths, results))
        # Side by side, since each of these takes so long.
        with ZooKeeperCluster(Path(scratch, "stock"), **STOCK) as zk:
            asyncio.run(race(zk, DEFAULTS, deaths, 1, results))
    results.show()
    charts.draw()


if __name__ == "__main__":
    main()
