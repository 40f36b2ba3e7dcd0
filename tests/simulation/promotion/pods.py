"""A pod: the production agent's election, health check and hooks, beside the model of a replicating server."""

import asyncio
import itertools

from tenure.agent import hooks
from tenure.agent.activity import AppActivity
from tenure.agent.commands import CommandResult
from tenure.agent.health import Checker
from tenure.agent.leaving import Leaving
from tenure.agent.settings import Settings
from tenure.common.observers import Observers
from tenure.election.keys import Keys
from tenure.election.membership import Membership
from tenure.election.records import Holder
from tests.simulation.promotion.store import Client
from tests.simulation.world import Machine
from tests.support.replicated_log import Refusal, Server

KEYS = Keys.of("shop", "db", "group-1")
PORT = 5432


class Runner:
    """Stands in for the agent's link to the runner in the app's container."""

    def __init__(self, pod):
        self.app_start = None
        self._pod = pod
        self._observers = Observers()
        self.subscribe = self._observers.subscribe

    def report(self, start):
        self.app_start = start
        self._observers.notify()

    async def run(self, argv, variables, *, timeout, token):
        pod, (name,) = self._pod, argv
        world, server = pod.world, pod.server
        world.counts[f"{name} hooks"] += 1

        def act():
            if server is None or pod.server is not server:
                raise Refusal("the container has stopped")
            return server.run_hook(name, int(variables["TENURE_TOKEN"]), variables["TENURE_LEADER_ADDRESS"])

        slowness = pod.slow_hooks.get(name, 0) or world.span(0.002, pod.group.longest_hook)
        before = slowness * (1 if name in pod.slow_hooks else world.random.random())
        try:
            async with asyncio.timeout(timeout):
                pod.port_closed = name in pod.group.restarting_hooks
                await asyncio.sleep(before)
                if name in pod.broken_hooks or world.chance(pod.group.hook_failures):
                    raise Refusal("it failed before it had done anything")
                output = act()
                await asyncio.sleep(slowness - before + pod.port_closed)
                if world.chance(pod.group.hook_failures):
                    raise Refusal("it failed when it had done its work")
                return CommandResult(status=0, stdout=output)
        except Refusal as refusal:
            return CommandResult(status=1, error="exited with status 1", tail=str(refusal))
        except TimeoutError:
            return CommandResult(error=f"timed out after {timeout:g}s")
        finally:
            pod.port_closed = False


class Pod(Machine):
    """The process is the agent. The server starts and stops apart from it, and the disk belongs to the name."""

    def __init__(self, group, name, number, *, has_hooks=True):
        super().__init__(group.world, f"{name}.{number}")
        self.group, self.member, self.uid, self.has_hooks = group, name, self.name, has_hooks
        self.address = f"10.0.{number // 256}.{number % 256}"
        self.disk = group.disks[name]
        self.server = self.election = self.runner = self.leaving = None
        self.priority = 100
        self.terminating = self.gone = self.port_closed = False
        self.cut_off = False  # from the store
        self.isolated = False  # from the other servers
        self.lagging = False  # its server takes nothing from its source
        self.stale_entries = None
        self.slow_hooks, self.broken_hooks = {}, set()
        self._starts = itertools.count(1)
        self._app_start = self._served = None

    def start(self):
        if not self.gone:
            super().start()

    def boot(self):
        me = Holder(uid=self.uid, name=self.member, nonce=str(next(self._starts)), address=self.address)
        settings = Settings(
            group="db",
            member=self.member,
            store="",
            address=self.address,
            app_port=PORT,
            runners=("db",),
            hooks_container="db",
            has_hooks=True,
        )
        membership = Membership(Client(self, self.group.store), KEYS, me)
        self.election = membership.election("main")
        checker = Checker(settings, membership, AppActivity())
        self.leaving, self.runner = Leaving(membership), Runner(self)
        if self.has_hooks:
            self.process.spawn(hooks.run(membership, settings, checker, self.leaving, {"db": self.runner}))
        for part in (membership, checker, self.leaving):
            self.process.spawn(part.run())
        self.process.later(0.01, self._report_app)

    def start_server(self):
        if self.server is None and not self.gone:
            self.server, self._app_start = Server(self.disk, self._find), str(next(self._starts))
            self.do(self._report_app)

    def stop_server(self):
        self.server = self._app_start = None
        self.do(self._report_app)

    def restart_server(self):
        self.stop_server()
        self.start_server()

    def power_off(self):
        self.crash()
        self.stop_server()

    def power_on(self):
        self.start()
        self.start_server()

    def gate_token(self):
        """The token under which the gate passes bytes at this instant."""
        is_running = self.process and not self.process.paused
        return self.election.snapshot.acting_token(self.clock.now()) if is_running else None

    def after_step(self):
        if (token := self.gate_token()) and token != self._served:
            self._served = token
            self.group.gate_opened(self)

    def _report_app(self):
        if self.runner.app_start != self._app_start:
            if self.runner.app_start and self._app_start:
                self.runner.report(None)
            self.runner.report(self._app_start)

    def _find(self, address):
        other = self.group.by_address[address]
        return None if self.isolated or other.isolated else other.server
