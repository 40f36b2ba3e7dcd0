"""The client for programs that use threads."""

import inspect
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Self

from tenure.client import base, turns
from tenure.client.base import ClientBase, LeadershipBase, Listener, NoToken, Token
from tenure.client.errors import Error, Fenced, Unavailable
from tenure.client.transport import TIMEOUT, target
from tenure.client.watcher import ElectionWatcher, LeadingPeriod
from tenure.common.clock import now
from tenure.common.names import DEFAULT_ELECTION


class Leadership(LeadershipBase):
    """One unbroken stretch of leading. Its writes are fenced by its own token and election."""

    def __init__(self, client: "Client", watcher: ElectionWatcher, period: LeadingPeriod) -> None:
        super().__init__(watcher, period)
        self._client = client

    def put(self, name: str, value: bytes | str) -> None:
        """Raises Fenced if the tenure is over."""
        self._client.put(name, value, token=self.token, election=self.election)

    def delete(self, name: str) -> None:
        self._client.delete(name, token=self.token, election=self.election)


class Client(ClientBase):
    """Talks to this pod's agent. Safe to share among threads."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Deposes the listeners and leaves the registered elections. Also done when the program exits."""
        self._close()

    def register(self, election: str) -> None:
        """Takes part in a run-time election, until `unregister` or until this process stops running."""
        self._register(election)

    def unregister(self, election: str) -> None:
        self._unregister(election)

    def add_listener(self, listener: Listener, election: str = DEFAULT_ELECTION) -> None:
        """Each listener is called on a thread of its own. A planned handover waits for `deposed` to return."""
        _refuse_coroutines(listener.elected, listener.deposed)
        self._listen(listener, election, listener.elected, listener.deposed)

    def lead(
        self, work: Callable[[Leadership], object], election: str = DEFAULT_ELECTION, *, program: str | None = None
    ) -> None:
        """Calls `work` each time this member comes to lead, as the body of a `leadership` block.

        If `work` raises Unavailable or Fenced, it is called again when this member can go on. Any other exception
        passes through. Returns when `work` returns while it still leads, or when the client is closed.
        """
        _refuse_coroutines(work)
        program = program or turns.program_of(sys._getframe(1))
        try:
            while True:
                with self._leadership(election, None, program) as leadership:
                    if self._work_through_outages(work, leadership):
                        return
        except Error:
            if not self._closed:
                raise

    def _work_through_outages(self, work: Callable[[Leadership], object], leadership: Leadership) -> bool:
        """Calls `work` again after each outage. True if it returned while this member still led."""
        while leadership.held:
            try:
                if inspect.iscoroutine(result := work(leadership)):  # as from a lambda around a coroutine function
                    result.close()
                    raise _never_awaited(result)
                return leadership.held
            except (Unavailable, Fenced) as error:
                self._report_interruption(leadership.election, error)
                leadership.wait_lost(base.RETRY)
        return False

    def leadership(
        self, election: str = DEFAULT_ELECTION, *, timeout: float | None = None, program: str | None = None
    ) -> AbstractContextManager[Leadership]:
        """Takes part in the election for the length of the block, which begins once this member leads.

        A thread cannot be cancelled, so the body must look at `held`. Raises TimeoutError if it could not begin.
        Copies of one program in a pod run the block one at a time. Processes that give the same `program` are copies;
        by default, those with the same command line that call this from the same function.
        """
        return self._leadership(election, timeout, program or turns.program_of(sys._getframe(1)))

    @contextmanager
    def _leadership(self, election: str, timeout: float | None, program: str) -> Iterator[Leadership]:
        limit = math.inf if timeout is None else timeout
        with closing(turns.Turn(self._agent, election, program)) as turn:
            # The turn comes first: a copy that only waits must not keep its member in a run-time election.
            waited = self._await_turn(turn, election, limit)
            try:
                watcher = self._open_block(election)
                self._take_part(watcher)
                watcher.await_first_answer()
                if (period := watcher.use(limit - waited, unless=lambda: bool(watcher.refusal))) is None:
                    self._raise_if_refused(watcher)
                    if watcher.closed:
                        self._raise_closed()
                    raise TimeoutError(f"this member did not come to lead {election!r} within {limit:g}s")
                try:
                    yield Leadership(self, watcher, period)
                finally:
                    watcher.release(period)
            finally:
                self._close_block(election)

    def _await_turn(self, turn: turns.Turn, election: str, limit: float) -> float:
        """Returns the seconds that it took."""
        began_at = now()
        while not turn.try_take():
            if self._closed:
                self._raise_closed()
            if now() - began_at >= limit:
                raise TimeoutError(f"another copy of this program kept its turn at {election!r} for {limit:g}s")
            time.sleep(turns.POLL)
        return now() - began_at

    def resign(self, election: str = DEFAULT_ELECTION) -> bool:
        """Begins a handover, and stays a candidate. False if this member did not lead."""
        return self._resign(election)

    def leader(self, election: str = DEFAULT_ELECTION) -> str | None:
        """The leader's name, if one is known."""
        return base.leader_field(self._agent.request("GET", target("elections", election)), "leader")

    def leader_address(self, election: str = DEFAULT_ELECTION) -> str | None:
        """The IP address of the leader's pod, if one is known."""
        return base.leader_field(self._agent.request("GET", target("elections", election)), "leaderAddress")

    def members(self) -> list[str]:
        return [member["name"] for member in self._agent.request("GET", "/v1/members").checked().json()["members"]]

    def get(self, name: str) -> bytes | None:
        """Never stale. None if there is no such value."""
        return base.value_of(self._agent.request("GET", target("data", name)))

    def put(
        self, name: str, value: bytes | str, *, token: Token = NoToken.UNFENCED, election: str = DEFAULT_ELECTION
    ) -> None:
        """With a token, raises Fenced unless that token still holds the election."""
        self._agent.request("PUT", base.write_target(name, token, election), base.as_bytes(value)).checked(Fenced)

    def delete(self, name: str, *, token: Token = NoToken.UNFENCED, election: str = DEFAULT_ELECTION) -> None:
        self._agent.request("DELETE", base.write_target(name, token, election)).checked(Fenced)

    def watch(self, name: str) -> Iterator[bytes | None]:
        """The value now and after each change. It may skip values, and is silent through an outage."""
        version: str | None = None
        while not self._closed:
            try:
                reply = self._agent.request("GET", base.watch_target(name, version), None, base.WATCH_WAIT + TIMEOUT)
                value = base.value_of(reply)
            except Unavailable:
                time.sleep(base.RETRY)
                continue
            if reply.version != version:
                version = reply.version
                yield value


def _refuse_coroutines(*functions: Callable[..., object]) -> None:
    for function in functions:
        if inspect.iscoroutinefunction(function):
            raise _never_awaited(function)


def _never_awaited(work: object) -> TypeError:
    name = getattr(work, "__qualname__", work)
    return TypeError(f"{name} is a coroutine function, which Client would never await; use tenure.AsyncClient")
