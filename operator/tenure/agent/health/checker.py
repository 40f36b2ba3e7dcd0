"""Runs the group's health check on this member's app, and keeps the member from leading while it fails."""

import asyncio
import logging
import math
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from tenure.agent.activity import AppActivity
from tenure.agent.health import closed_ports, requests
from tenure.agent.health.listening import has_queue, is_closed, is_full, refused
from tenure.agent.health.verdict import Failure, Verdict
from tenure.agent.settings import Settings
from tenure.common import clock
from tenure.common.proxy_protocol import proxy_header
from tenure.common.waiting import wait_for_event
from tenure.election.membership import HEALTH, Membership
from tenure.election.records import Health

log = logging.getLogger(__name__)

WATCH_PERIOD = 0.25  # how often a leader looks whether its app still listens, whatever the check's own period
WATCH_SPACING = 0.02  # and how often at most, however many of the gate's connections fail
STARTING_PERIOD = 1.0  # the longest wait between requests to an app that has never been healthy
LONGEST_REQUEST = 60.0  # how long a request may wait behind the app's clients


@dataclass(frozen=True, slots=True)
class KubeletReport:
    """The app's health as the roster relays it from the kubelet, for when the agent has nothing to check itself."""

    failure: Failure | None


class Checker:
    """Decides whether the app is healthy. The member cannot lead from the moment this is made until it is.

    One task runs the check that the roster asks for, and is replaced when that changes. Another watches a leader's
    port far more often, so that a crash ends the tenure at once. A third reports closed ports.
    """

    def __init__(self, settings: Settings, membership: Membership, activity: AppActivity) -> None:
        self._settings = settings
        self._membership = membership
        self._activity = activity
        self._verdict = Verdict()
        self._first_port = settings.app_port or next((gate.target_port for gate in settings.gates), None)
        self._check: Health | KubeletReport | None = None
        self.has_position_hook = False  # its answers are then the default check; see `record_position`
        self._checks_position = False
        self._paused_until = -math.inf
        self._containers_started_at = math.inf
        self._gate_failed = asyncio.Event()
        activity.subscribe_refused(lambda _port: self._gate_failed.set())
        membership.set_ineligible(HEALTH, self._verdict.reason)

    @property
    def healthy(self) -> bool:
        return self._verdict.reason is None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No check that overlaps the block counts as failed. A hook may well restart the app's server."""
        self._paused_until = math.inf
        try:
            yield
        finally:
            self._paused_until = clock.now()

    def record_position(self, failure: str) -> None:
        """Takes a verdict of the `position` hook, which is empty if it answers."""
        if self._checks_position:
            self._record(Failure(failure, certain=True) if failure else None)

    async def run(self) -> None:
        changed = asyncio.Event()
        unsubscribe = self._membership.subscribe(changed.set)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._watch_for_crash())
                group.create_task(closed_ports.report(self._settings, self._membership, self._activity))
                checking: asyncio.Task[None] | None = None
                while True:
                    changed.clear()
                    if (check := self._wanted_check()) != self._check:
                        if checking:
                            checking.cancel()
                        self._check, checking = check, group.create_task(self._repeat(check)) if check else None
                    await changed.wait()
        finally:
            unsubscribe()

    def _wanted_check(self) -> Health | KubeletReport | None:
        if (roster := self._membership.roster) is None:
            return None
        self._checks_position = self.has_position_hook and not (roster.health or roster.probed_container)
        if self._checks_position:
            return None
        member = roster.member(self._membership.me.uid)
        # A mistyped name must not depose every member. The group's condition Synced reports it.
        if (container := roster.probed_container) and not (member and member.lacks_probed_container):
            ready = member is not None and member.probe_ready
            # The kubelet's first "ready" shows that the start-up probe and the initial delay are over. From then on
            # the agent runs the probe itself if it can, which is quicker and needs no control plane.
            if (probe := self._settings.probes.get(container)) and (ready or not self._verdict.starting):
                return replace(probe, initial_delay_ms=0)
            return KubeletReport(None if ready else Failure(f"its container {container!r} is not ready", certain=True))

        running = member is not None and member.containers_running
        if running:
            self._containers_started_at = min(self._containers_started_at, clock.now())
        check = roster.health or (Health(port=self._first_port) if self._first_port else None)
        if check is None or (check.initial_delay_ms and self._containers_started_at == math.inf):
            return KubeletReport(None if running else Failure("its app's containers are not running", certain=True))
        return check

    async def _repeat(self, check: Health | KubeletReport) -> None:
        if isinstance(check, KubeletReport):
            while True:
                if not self._is_excused(clock.now(), check.failure):
                    self._record(check.failure)
                await asyncio.sleep(WATCH_PERIOD)
        if check.initial_delay_ms:
            await asyncio.sleep(self._containers_started_at + check.initial_delay_ms / 1000 - clock.now())
        while True:
            started = clock.now()
            if not self._is_excused(started, failure := await self._run_once(check)):
                self._record(failure, check.failure_threshold, check.success_threshold)
            await asyncio.sleep(max(started + self._period(check) - clock.now(), WATCH_SPACING))

    def _is_excused(self, started: float, failure: Failure | None) -> bool:
        return failure is not None and started <= self._paused_until

    def _period(self, check: Health) -> float:
        period = check.period_ms / 1000
        if self.healthy or check.success_threshold > 1:
            return period
        # An app that comes up should not wait a long period to be noticed. Looking at its port costs it nothing.
        if not requests.sends_request(check):
            return min(period, WATCH_PERIOD)
        return min(period, STARTING_PERIOD) if self._verdict.starting else period

    async def _run_once(self, check: Health) -> Failure | None:
        host, port = self._target(check)
        if port is None:
            return Failure(f"its pod has no port named {check.port!r} for the health check", certain=True)
        if self._activity.is_dormant(port):
            return None
        if requests.sends_request(check):
            preamble = proxy_header(None, None) if port in self._settings.proxied_ports else b""
            return await self._within_timeout(check, host, port, requests.ask(check, host, port, preamble))
        if await is_closed(host, port):
            return refused(port)
        if is_full(host, port) and not self._is_answering(check):
            return Failure(f"its app has stopped accepting the connections that wait on port {port}")
        return None

    async def _within_timeout(
        self, check: Health, host: str, port: int, request: Coroutine[Any, Any, Failure | None]
    ) -> Failure | None:
        """The request's result. Its timeout starts again while the app answers clients, up to LONGEST_REQUEST.

        An overloaded app has the request in a queue behind theirs. A handover would only move that queue to an app
        that is just as slow, and cut the requests under way. But a server whose handlers all hang still sends bytes,
        such as TLS handshakes and HTTP/2 acknowledgements, and the gate cannot tell those from answers. So only an
        app that is behind in accepting connections is excused for longer.
        """
        timeout = check.timeout_ms / 1000
        longest = max(LONGEST_REQUEST, timeout * check.failure_threshold)
        give_up_at = clock.now() + longest
        waits = waits_with_queue = 0
        answer = asyncio.create_task(request)
        try:
            while not (await asyncio.wait([answer], timeout=timeout))[0]:
                if not self._is_answering(check):
                    return Failure(f"its app's health check failed: timed out after {timeout:g}s", timed_out=True)
                waits, waits_with_queue = waits + 1, waits_with_queue + has_queue(host, port)
                if clock.now() >= give_up_at:
                    hung = Failure(f"its app's health check failed: no answer for {longest:g}s", certain=True)
                    return None if 2 * waits_with_queue > waits else hung
                self._verdict.excuse_timeouts()
            return answer.result()
        finally:
            answer.cancel()

    def _is_answering(self, check: Health) -> bool:
        """Whether a healthy app has answered a client through the gate, on any port, since about the last check."""
        since = clock.now() - max(check.timeout_ms, check.period_ms) / 1000
        ports = (gate.target_port for gate in self._settings.gates)
        return self.healthy and any(self._activity.last_sent_at(port) >= since for port in ports)

    async def _watch_for_crash(self) -> None:
        was_open = False
        while True:
            if prompted := await wait_for_event(self._gate_failed, WATCH_PERIOD):
                self._gate_failed.clear()
            # A process that dies may close its connections just before its listener, so a failure gets two looks.
            for _ in range(2 if prompted else 1):
                was_open = await self._look_at_port(was_open) if self.healthy and (prompted or self._leads()) else False
                await asyncio.sleep(WATCH_SPACING if prompted else 0)

    async def _look_at_port(self, was_open: bool) -> bool:
        """Records a failure if the app's port has closed, and returns whether it is open."""
        check = self._check
        host, port = self._target(check) if isinstance(check, Health) else (self._settings.address, self._first_port)
        if port is None or self._activity.is_dormant(port):
            return False
        started, closed = clock.now(), await is_closed(host, port)
        # A probe that is a command may pass with the port closed, as in an app that opens it only once it leads.
        if closed and (was_open or isinstance(check, Health)) and not self._is_excused(started, refused(port)):
            self._record(refused(port))
        return not closed

    def _target(self, check: Health) -> tuple[str, int | None]:
        port = check.port if isinstance(check.port, int) else self._settings.named_ports.get(check.port)
        return check.host or self._settings.address, port

    def _leads(self) -> bool:
        return any(election.held_token() is not None for election in self._membership.elections.values())

    def _record(self, failure: Failure | None, failure_threshold: int = 1, success_threshold: int = 1) -> None:
        was_healthy = self.healthy
        self._verdict.record(clock.now(), failure, failure_threshold, success_threshold)
        if was_healthy and not self.healthy:
            log.warning("this member cannot lead: %s", self._verdict.reason)
        elif self.healthy and not was_healthy:
            log.info("the app is healthy")
        self._membership.set_ineligible(HEALTH, self._verdict.reason)
