"""One run: a group is drawn from the seed, suffers, is healed, and must then serve every acknowledged write."""

from tenure.election.records import Health
from tests.simulation.promotion.group import Group
from tests.simulation.promotion.pods import PORT
from tests.simulation.world import FASTEST, SLOWEST, World

SECONDS = 30.0
RECOVERY = 60.0  # a member whose `promote` kept failing waits 30 s, and so does one whose app did
HOOKS = "position", "promote", "follow", "demote"


def simulate(seed):
    """Returns the world as it ended. Raises on a failure, with the end of the story as a note."""
    with World(seed) as world:
        run(world)
    return world


def run(world):
    rng = world.random
    size = rng.choice([2, 3, 3, 3, 5])
    group = Group(
        world, size, rng.choice([0, 1, 2, 2, 2, 2, min(3, size)]), health=rng.choice([None, None, Health(port=PORT)])
    )
    group.longest_hook, group.hook_failures = rng.choice([0.02, 0.2, 1.0]), rng.choice([0, 0, 0.03])
    group.store.latency, group.store.loss = rng.choice([0.002, 0.03]), rng.choice([0, 0, 0.02])
    group.store.watch_lag = rng.choice([0.002, 0.05, 1.0])
    world.note("plan", f"{size} members, {group.copies} copies")
    if rng.random() < 0.2:  # the hooks are added to a server that has data already
        disk = group.disks[rng.choice(group.names)]
        disk.log, disk.whole, group.acknowledged = [(0, -1)], True, {-1}
    faults = Faults(group, rng.sample(FAULTS, rng.randint(2, 8)), rng.choice([0.5, 1.5, 4.0]))
    world.run(SECONDS)
    world.note("healing", "all faults end")
    faults.heal()
    group.expect("the StatefulSet's pods", faults.has_settled)
    group.await_all_following(RECOVERY)
    group.writing = False
    group.expect("a leader", group.leader)
    owed = group.acknowledged if group.promised else group.leader().disk.values()
    group.expect("every member to have the writes", lambda: all(owed <= p.disk.values() for p in group.pods.values()))


class Faults:
    """Also the StatefulSet's controller. Each fault returns what mends it, if anything must."""

    def __init__(self, group, kinds, spacing):
        self.group, self.world, self.kinds, self.spacing = group, group.world, kinds, spacing
        self.healed = False
        self._mends = {}
        self._keep_pods()
        self.world.after(self.world.span(0.1, 8.0), self._strike)

    def heal(self):
        group, self.healed = self.group, True
        for mend in list(self._mends):
            self._mend(mend)
        group.longest_hook, group.hook_failures, group.store.loss, group.store.watch_lag = 0.02, 0, 0, 0.002
        # A pod that was scaled away while it held the last writes is needed once more.
        group.size = max([group.size, *(1 + "abcdefgh".index(name) for name in group.status_keepers)])

    def has_settled(self):
        pods = self.group.living
        return sorted(pod.member for pod in pods) == list(self.group.names) and not any(pod.terminating for pod in pods)

    def _keep_pods(self):
        group = self.group
        for name in group.names:
            if all(pod.member != name for pod in group.living) and self.world.chance(0.5):
                group.add_pod(name).clock.set_rate(self.world.random.choice([SLOWEST, FASTEST, 1.0]))
        for name, pod in list(group.pods.items()):
            if name not in group.names and not pod.terminating:
                group.delete_pod(pod)
        self.world.after(0.3, self._keep_pods)

    def _strike(self):
        if self.healed:
            return
        world, group = self.world, self.group
        world.after(world.random.expovariate(1 / self.spacing), self._strike)
        if not group.living:
            return
        fault = world.random.choice(self.kinds)
        pod = (world.chance(0.5) and group.leader()) or world.random.choice(group.living)
        world.note("fault", f"{fault.__name__} {pod.name}")
        world.counts[f"faults: {fault.__name__}"] += 1
        if mend := fault(group, pod):
            self._mends[mend := lambda mend=mend: mend()] = f"{fault.__name__} {pod.name}"
            world.after(world.span(0.05, 15.0), self._mend, mend)

    def _mend(self, mend):
        if mend in self._mends:
            self.world.note("mended", self._mends.pop(mend))
            mend()


def _set(subject, **values):
    """Returns what sets them all to false."""
    vars(subject).update(values)
    return lambda: vars(subject).update(dict.fromkeys(values, False))


def crash_node(group, pod):
    pod.power_off()
    return pod.power_on


def crash_agent(group, pod):
    pod.crash()
    return pod.start


def freeze_agent(group, pod):
    pod.pause()
    return pod.resume


def crash_server(group, pod):
    pod.stop_server()
    return pod.start_server


def crash_all(group, pod):
    mends = [crash_node(group, each) for each in group.living]
    return lambda: [group.world.after(group.world.span(0.01, 3.0), mend) for mend in mends]


def wipe_disk(group, pod):
    """As far as P7 allows: fewer than `copies` members are empty at once."""
    names = {*group.status_keepers, *(each.member for each in group.living), pod.member}
    if sum(name == pod.member or not group.disks[name].whole for name in names) >= _fewest_copies(group):
        return
    if group.world.chance(0.5):
        group.destroy_pod(pod)
    pod.stop_server()
    pod.disk.wipe()
    pod.start_server()


def _fewest_copies(group):
    return min(group.copies, group.state.copies)


def delete_pod(group, pod):
    group.delete_pod(pod)


def delete_all(group, pod):
    for each in group.living:
        group.delete_pod(each)


def force_delete(group, pod):
    group.force_delete(pod)
    pod.cut_off = group.world.chance(0.5)
    return lambda: group.destroy_pod(pod)


def scale(group, pod):
    group.size = group.world.random.randint(max(group.copies, 2), 5)


def change_copies(group, pod):
    """The servers' own setting is never below the spec's."""
    group.copies = group.world.random.randint(1, min(group.size, 3))
    group.app_copies = max(group.app_copies, group.copies)

    def lower():
        if 0 < group.state.copies <= group.copies:
            group.app_copies = group.copies

    group.world.after(3.0, lower)
    return lambda: setattr(group, "size", max(group.size, group.app_copies))


def cut_from_store(group, pod):
    return _set(pod, cut_off=True)


def isolate(group, pod):
    return _set(pod, cut_off=True, isolated=True)


def lag(group, pod):
    return _set(pod, lagging=True)


def read_stale(group, pod):
    pod.stale_entries = dict(group.store.entries)

    def mend():
        pod.stale_entries = None

    return mend


def slow_hook(group, pod):
    pod.slow_hooks[name := group.world.random.choice(HOOKS)] = group.world.span(0.3, 15.0)
    return lambda: pod.slow_hooks.pop(name, None)


def break_hook(group, pod):
    pod.broken_hooks.add(name := group.world.random.choice(HOOKS))
    return lambda: pod.broken_hooks.discard(name)


def change_priority(group, pod):
    pod.priority = group.world.random.choice([0, 50, 200])
    return lambda: setattr(pod, "priority", pod.priority or 100)


def transfer(group, pod):
    group.transfer(group.world.random.choice([None, *group.living]))


def pause_group(group, pod):
    return _set(group, paused=True)


def stop_operator(group, pod):
    return _set(group, operator_down=True)


def lose_store(group, pod):
    group.store.restore({})


FAULTS = [
    *(crash_node, crash_agent, freeze_agent, crash_server, crash_all, wipe_disk, delete_pod, delete_all, force_delete),
    *(scale, change_copies, cut_from_store, isolate, lag, read_stale, slow_hook, break_hook, change_priority),
    *(transfer, pause_group, stop_operator, lose_store),
]
