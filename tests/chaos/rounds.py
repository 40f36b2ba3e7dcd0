"""A run's course. Each round deals what the profile plans for that seed, and then waits for all to heal."""

import contextlib
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.chaos.faults import Blow, deal
from tests.chaos.profiles import LEASE, STORM_SECONDS, plan_for_databases
from tests.e2e.support.kube import UNREACHABLE

HEALING_LIMIT = 150
# A rolling ZooKeeper pauses for 35 s after each server, and the StatefulSet controller may take twice that to go on.
ROLL_LIMIT = 2 * 70
SUCCESSOR_LIMIT = 20


class Rounds:
    def __init__(self, stage, seed):
        self._stage, self._seed = stage, seed
        self._over = threading.Event()  # cuts every fault short
        self._dealt = []

    def run(self, faults=None, minutes=None):
        """Until that many faults have taken effect, or no storm fits in the time. Ends early if a round never heals."""
        end = time.monotonic() + 60 * minutes - STORM_SECONDS if minutes else None
        with ThreadPoolExecutor(32) as self._pool:
            try:
                for number in itertools.count():
                    trouble = self._round(number)
                    landed = sum(each.result() for each in self._dealt)
                    print(f"Round {number + 1}: {landed} faults so far; {trouble or 'healed'}", flush=True)
                    if trouble or (faults and landed >= faults) or (end and time.monotonic() > end):
                        return trouble
            finally:
                self._over.set()

    def _deal(self, kind, group, seconds, over=None, **options):
        draw = random.Random(f"{self._seed}/fault/{len(self._dealt)}")
        blow = Blow(self._stage, group, draw, seconds, over or self._over, **options)
        self._dealt.append(self._pool.submit(deal, kind, blow))
        return blow

    def _round(self, number):
        began = time.time()
        profile = self._stage.profile
        if outage := profile.outage(number):
            self._drill(outage)
        start = time.monotonic()
        plan = profile.plan(self._seed, number, self._stage.groups)
        if databases := self._stage.databases:
            plan = sorted(plan + plan_for_databases(self._seed, number, databases.recipes))
        for due, kind, group, seconds in plan:
            time.sleep(max(0, start + due - time.monotonic()))
            self._deal(kind, group, seconds)
        for each in self._dealt:
            each.result()
        healed = time.time()
        trouble = self._heal(healed, rolling=any(blow[1:3] == ("roll ensemble", "zookeeper") for blow in plan))
        self._stage.note("round", began=began, healed=healed, ended=time.time(), trouble=trouble)
        return trouble

    def _drill(self, outage):
        """For P6: the control plane goes down with nothing else wrong, and a little later each leader freezes."""
        stage, over = self._stage, threading.Event()
        try:
            blow = self._deal(outage, None, 3 * SUCCESSOR_LIMIT, over)
            assert blow.in_effect.wait(SUCCESSOR_LIMIT), f"'{outage}' had no effect, so P6 would go unchecked"
            began = time.time()
            time.sleep(1.5 * LEASE)
            struck, tokens = time.time(), {group: stage.leader(group)[0] for group in stage.groups}
            for group in stage.groups:
                self._deal("freeze agent", group, SUCCESSOR_LIMIT, over, aim=1)
            blow.until(lambda: all(stage.leader(group)[0] > old for group, old in tokens.items()), SUCCESSOR_LIMIT)
            stage.note("drill", outage=outage, began=began, struck=struck, ended=time.time())
        finally:
            over.set()

    def _heal(self, since, rolling):
        """Waits for all to be well. The only help is to spare pods the kubelet's back-off, which grows to minutes."""
        stage, down_since = self._stage, {}
        while (trouble := stage.trouble(since)) and time.time() < since + HEALING_LIMIT + rolling * ROLL_LIMIT:
            for kube, pods in ((stage.world.kube, stage.world.pods), (stage.cluster.system, stage.operators)):
                for name, pod in pods.now.items():
                    uid = pod["metadata"]["uid"]
                    if not _backing_off(pod):
                        down_since.pop(uid, None)
                    elif time.time() > down_since.setdefault(uid, time.time()) + 2:
                        with contextlib.suppress(*UNREACHABLE):
                            kube.delete("Pod", name, grace=1)
            time.sleep(0.25)
        return trouble


def _backing_off(pod):
    containers = pod["status"].get("initContainerStatuses", []) + pod["status"].get("containerStatuses", [])
    down = any(each["restartCount"] and "running" not in each["state"] for each in containers)
    return down and "deletionTimestamp" not in pod["metadata"]
