"""A whole group in one process, for `tenure dev` and for users' tests. It writes the roster in the operator's place."""

import asyncio
import random
import secrets
import sys
import tempfile
import threading
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from tenure.agent.settings import Settings
from tenure.client.blocking import Client
from tenure.client.errors import Error, Unavailable
from tenure.client.transport import Reply, target
from tenure.common import clock, web_client
from tenure.common.durations import millis
from tenure.common.names import API_PORT, DEFAULT_ELECTION, FOLLOWER
from tenure.election.admin import request_transfer
from tenure.election.job_triggers import request_run
from tenure.election.keys import Keys
from tenure.election.promotion.admin import accept_data_loss
from tenure.election.records import Record, State, decode, encode
from tenure.local import ports, promotion, services, watch
from tenure.local.agents import POLL, START_TIMEOUT, LocalAgents, cancel
from tenure.local.app import LocalApp
from tenure.local.manifest import File, Manifest, ServicePort, read
from tenure.local.ports import HOST
from tenure.local.roster import as_the_app_is, first_roster
from tenure.store.base import Committed, StoreError, Unknown
from tenure.store.connect import connect

STRAGGLER_WAIT = 5.0  # once a member can lead, how long the start waits for the others
RECORD_WAIT = 1.0  # for the record of an election that was registered a moment ago

T = TypeVar("T")


class LocalGroup:
    """Real agents named member-1, member-2 and so on, with a store, on a thread of their own. Use it with `with`.

    `manifest` is one or more files with a LeadershipGroup, and `group` chooses among several. `command` is run once
    for each member, and has `start_timeout` seconds to become healthy. `output` gets its lines, and the group's news.
    `members` and `lease`, in seconds, replace the manifest's, and `elections` are declared beside its own. `store` is
    the address of a store to use in place of the embedded one. `port` is the first agent's, and the others count up
    from it; 0 takes any free ones. So do Services, unless `well_known_ports` asks for their own numbers. With None
    it is the usual one, unless the group runs programs.
    """

    def __init__(
        self,
        members: int | None = None,
        *,
        manifest: File | Sequence[File] | None = None,
        group: str | None = None,
        command: Sequence[File] = (),
        lease: float | None = None,
        elections: Sequence[str] = (),
        store: str | None = None,
        credentials: Path | None = None,
        port: int | None = 0,
        well_known_ports: bool = False,
        start_timeout: float = 60.0,
        output: Callable[[str], object] = print,
    ) -> None:
        if isinstance(members, str | Path):
            raise TypeError(f"give the file as manifest={str(members)!r}")
        if isinstance(command, str):
            raise TypeError(f"command must be a list of arguments, such as {command.split()!r}")
        self._manifest = Manifest() if manifest is None else read(manifest, group)
        self._roster = first_roster(self._manifest, members, lease, elections)
        self.members = [member.name for member in self._roster.members]
        self.has_programs = bool(command or (self._manifest.pod and self._manifest.pod.has_programs))
        if port is None:
            # Copies that ignore TENURE_AGENT_URL must not all reach one agent on the usual port, and all lead at once.
            port = 0 if self.has_programs else API_PORT
        if port + len(self.members) - 1 > 65535:
            raise ValueError(f"{len(self.members)} ports from {port} on do not fit below 65536")
        self.elections = [election.name for election in self._roster.elections]
        self.jobs = [job.name for job in self._roster.jobs]
        self.has_hooks = bool(self._roster.hooks)
        self.urls: dict[str, str] = {}  # of each member's agent
        self.services: dict[str, dict[int, int]] = {}  # by a Service's name and port, the port on 127.0.0.1
        self._command, self._output, self._start_timeout = list(map(str, command)), output, start_timeout
        self._address, self._credentials, self._first_port = store, credentials, port
        self._well_known_ports = well_known_ports
        self._uid = secrets.token_hex(8)
        self._keys = Keys.of("local", self._manifest.name, self._uid)
        self._leaders: dict[str, tuple[str | None, int]] = {}  # with their tokens, of the elections that have a Service
        self._programs: list[asyncio.Task[None]] = []
        self._clients: list[Client] = []
        self._stack = AsyncExitStack()
        self._agents = LocalAgents((), 0, self._stack, self._run_agent)

    def __enter__(self) -> Self:
        # What runs the agents is imported only now, so that a conftest.py which names the fixture loads on Windows.
        if sys.platform == "win32":
            raise Error("LocalGroup needs Linux or macOS; on Windows, use WSL")
        import uvloop

        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="local group", daemon=True)
        self._thread.start()
        try:
            self._call(self._open())
            if self.has_programs and self._manifest.pod:  # a promotion, or a start on the leader, is still to come
                self.leader(timeout=self._start_timeout)
            elif self.has_programs or not ports.is_needed_to_lead(self._manifest):
                self.leader()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with ExitStack() as last_first:
            last_first.callback(self._loop.close)
            last_first.callback(self._thread.join)
            last_first.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            last_first.callback(lambda: self._call(self._close()))
            for client in self._clients:
                last_first.callback(client.close)

    def client(self, member: str) -> Client:
        """A new client of that member's agent. It is closed with the group."""
        self._clients.append(Client(self.urls[self._known(member)]))
        return self._clients[-1]

    def environment(self, member: str) -> dict[str, str]:
        """The variables for a copy of the app that you start yourself: TENURE_AGENT_URL, PORT and the like."""
        return dict(self._app.variables[self._known(member)])

    def leader(self, election: str = DEFAULT_ELECTION, *, timeout: float | None = None) -> str:
        """Waits until a running member leads, and returns its name. Raises TimeoutError."""
        return self._call(self._await_leader(election, timeout))[0]

    def depose(self, election: str = DEFAULT_ELECTION, *, to: str | None = None, accept_data_loss: bool = False) -> str:
        """A planned handover. Returns the next leader's name. Raises ValueError, and Error if it is called off."""
        hooks = self._roster.hooks
        if accept_data_loss and not (to and election == DEFAULT_ELECTION and hooks and hooks.position):
            raise ValueError("accepting a loss of data needs a member, the election main and hooks.position")
        return self._call(self._depose(election, self._known(to) if to else "", accept_data_loss))

    def followers(self, count: int | None = None, *, timeout: float = 60.0) -> list[str]:
        """Waits until `count` members follow the leader, by default all others that run. Raises TimeoutError."""
        if not self.has_hooks:
            raise ValueError("the group has no hooks, so no member follows another")
        return self._call(self._await_followers(count, timeout))

    def path(self, member: str, path: str) -> Path:
        """Where a path in one of the pod's volumes is for that member. Raises ValueError."""
        if not self._app.pod or (local := self._app.pod.path(self._known(member), path)) == path:
            raise ValueError(f"{path} is in none of the volumes that the group imitates")
        return Path(local)

    def crash(self, member: str) -> None:
        """Stops an agent without a handover, so that its leases have to run out."""
        self._call(self._agents.crash(self._known(member)))

    def restart(self, member: str) -> None:
        """Starts a member's agent anew, at the same URL."""
        self.crash(member)
        self._call(self._agents.start(member))

    def kill(self, member: str) -> None:
        """Kills a member's copy of the command. Its agent lives on, and the copy starts again after a pause."""
        if not self.has_programs:
            raise ValueError("the group was given no command, so it has no program to kill")
        for program in self._app.programs[self._known(member)]:
            program.kill()

    def wipe(self, member: str) -> None:
        """As `kill`, and the copy starts again with empty volumes, as when a pod has lost its disk."""
        if not (self._app.pod and self.has_programs):
            raise ValueError("the group runs no container's command, so it has no volumes to wipe")
        self._app.wipe(self._known(member))

    def trigger(self, job: str) -> None:
        """Asks the leader to run a job now, and does not wait for the result. Raises ValueError."""
        if job not in (jobs := self.jobs):
            raise ValueError(f"the group has no job {job!r}" + (f"; it has {', '.join(jobs)}" if jobs else ""))
        self._call(request_run(self._store, self._keys, job, secrets.token_hex(8)))

    def on_elected(self, callback: Callable[[str, str, int], object]) -> None:
        """Calls back with the member, the election and the token, now and for later tenures of any election."""
        self._call(self._watch(callback))

    def _known(self, member: str) -> str:
        if member not in self.members:
            raise ValueError(f"{member!r} is none of {', '.join(self.members)}")
        return member

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        except StoreError as error:
            raise Unavailable(f"the store is failing: {error}") from error
        finally:
            future.cancel()

    async def _open(self) -> None:
        manifest, output = self._manifest, self._output
        agents = self._agents = LocalAgents(self.members, self._first_port, self._stack, self._run_agent)
        self.urls |= {member: f"http://{HOST}:{port}" for member, port in agents.api_ports.items()}
        app = self._app = LocalApp(
            manifest, self._command, self.urls, self._stack, output, well_known_ports=self._well_known_ports
        )
        self._roster = as_the_app_is(app.pod.with_local_commands(self._roster) if app.pod else self._roster, app)
        for note in manifest.notes():
            output(f"Note: {note}")
        address = self._address or await self._embed_store()
        self._store = connect(address, self._credentials)
        self._stack.push_async_callback(self._store.close)
        await self._create_group(address)
        if self._address:
            self._stack.push_async_callback(self._purge)
        agents.configure(manifest, app, self._uid, address, self._credentials)
        await asyncio.gather(*map(agents.start, self.members))
        self._open_services()
        for job in self._roster.jobs:
            self._spawn(watch.report_runs(self._store, self._keys, job.name, output))
        if app.has_programs or ports.is_needed_to_lead(manifest):
            self._spawn(watch.report_health(self._store, self._keys, output))
        if self._roster.hooks:
            self._spawn(promotion.report(self._store, self._keys, output))
        if app.has_programs:
            self._spawn(self._publish_programs())
            self._programs = [asyncio.create_task(each.run()) for own in app.programs.values() for each in own]
            await self._await_programs()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._stack.push_async_callback(cancel, asyncio.create_task(work))

    async def _follow_tenures(self, election: str, callback: Callable[[str | None, int], object]) -> None:
        if self._roster.hooks and election == DEFAULT_ELECTION:
            await promotion.tenures(self._store, self._keys, callback)
        else:
            await watch.tenures(self._store, self._keys, election, callback)

    def _open_services(self) -> None:
        def set_leader(election: str, member: str | None, token: int) -> None:
            self._leaders[election] = member, token

        for election in {port.election for port in self._app.listeners}:
            self._spawn(self._follow_tenures(election, partial(set_leader, election)))
        for port, listener in self._app.listeners.items():
            self.services.setdefault(port.service, {})[port.port] = listener.getsockname()[1]
            self._spawn(services.serve(listener, partial(self._destinations, port)))

    async def _destinations(self, port: ServicePort) -> list[tuple[str, int]]:
        leader, token = self._leaders.get(port.election, (None, 0))
        members = random.sample(list(self._agents.running), len(self._agents.running))
        if port.role == FOLLOWER:
            members = [member for member in members if member != leader]
            if port.election == DEFAULT_ELECTION and self._roster.hooks and self._roster.hooks.follow:
                following: list[str] = []
                with suppress(StoreError):
                    following = await promotion.followers(self._store, self._keys, token)
                members = [member for member in members if member in following]
        elif port.role and port.gate:
            # Any gate will do, since it holds a connection or forwards it. The leader's saves a hop.
            members.sort(key=lambda member: member != leader)
        elif port.role:
            members = [leader] if leader else []
        numbers = [
            self._agents.gates[m][port.gate].port if port.gate else self._app.ports[m][port.target] for m in members
        ]
        return [(self._app.addresses[member], number) for member, number in zip(members, numbers, strict=True)]

    async def _publish_programs(self) -> None:
        """Tells the agents whose program runs, as the operator does with the kubelet's reports."""
        while await self._app.changed.wait():
            self._app.changed.clear()
            self._roster = as_the_app_is(self._roster, self._app)
            if not isinstance(await self._store.txn({}, {self._keys.roster: encode(self._roster)}), Committed):
                self._app.changed.set()
                await asyncio.sleep(watch.POLL)

    async def _await_programs(self) -> None:
        give_up_at, nobody_able_at = clock.now() + self._start_timeout, clock.now()
        while True:
            await asyncio.sleep(5 * POLL)
            self._app.check_start()
            reasons = await watch.objections(self._store, self._keys)
            if (able := list(reasons.values()).count("")) == 0:
                nobody_able_at = clock.now()
            if able == len(self.members) or clock.now() > nobody_able_at + STRAGGLER_WAIT:
                return
            if not able and clock.now() > give_up_at:
                raise TimeoutError(f"no member became healthy within {self._start_timeout:g}s{await self._problems()}")

    async def _embed_store(self) -> str:
        from tenure.raft.server.serving import single_node

        directory = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="tenure-"))
        return await self._stack.enter_async_context(single_node(Path(directory)))

    async def _create_group(self, address: str) -> None:
        # Nobody has ever led under this new UID, so the records start released and spare the wait of one lease.
        record = encode(Record(state=State.RELEASED, token=clock.unix_ms(), lease_ms=self._roster.lease_ms))
        keys = self._keys
        puts = {key: record for name in self.elections for key in (keys.record(name), keys.tenure(name))}
        puts[keys.roster] = encode(self._roster)
        give_up_at = clock.now() + START_TIMEOUT
        while isinstance(outcome := await self._store.txn({keys.roster: None}, puts), Unknown):
            if clock.now() > give_up_at:
                raise Unavailable(f"no answer from the store at {address}: {outcome.cause}")
            await asyncio.sleep(POLL)

    async def _purge(self) -> None:
        with suppress(StoreError):
            await self._store.purge(self._keys.prefix)

    async def _close(self) -> None:
        await asyncio.gather(*map(self._agents.crash, list(self._agents.running)))
        await asyncio.gather(*map(cancel, self._programs))
        await self._stack.aclose()
        await self._loop.shutdown_asyncgens()

    async def _run_agent(self, settings: Settings) -> None:
        from tenure.agent import sidecar

        await sidecar.run(settings)

    async def _await_leader(self, election: str, timeout: float | None, after: int = 0) -> tuple[str, int]:
        hooks_ms = self._roster.hooks.promotion_ms if self._roster.hooks else 0
        timeout = START_TIMEOUT + (2 * self._roster.lease_ms + hooks_ms) / 1000 if timeout is None else timeout
        give_up_at, path = clock.now() + timeout, target("elections", election)
        while True:
            for member in list(self._agents.running):
                with suppress(web_client.RequestFailed):
                    response = await web_client.request("GET", HOST, self._agents.api_ports[member], path, timeout=1)
                    answer = Reply(response.status, response.body).checked().json()
                    if answer["isLeader"] and answer["token"] > after:
                        return member, answer["token"]
            if clock.now() > give_up_at:
                raise TimeoutError(f"no member came to lead {election!r} within {timeout:g}s{await self._problems()}")
            await asyncio.sleep(POLL)

    async def _await_followers(self, count: int | None, timeout: float) -> list[str]:
        give_up_at = clock.now() + timeout
        while True:
            _, token = await self._await_leader(DEFAULT_ELECTION, max(give_up_at - clock.now(), 0))
            found = [m for m in await promotion.followers(self._store, self._keys, token) if m in self._agents.running]
            if len(found) >= (len(self._agents.running) - 1 if count is None else count):
                return sorted(found)
            if clock.now() > give_up_at:
                raise TimeoutError(f"only {len(found)} came to follow within {timeout:g}s{await self._problems()}")
            await asyncio.sleep(5 * POLL)

    async def _problems(self) -> str:
        """For the end of an error's message."""
        found = [f"{member}: {why}" for member, why in (await watch.objections(self._store, self._keys)).items() if why]
        found += await promotion.problems(self._store, self._keys) if self._roster.hooks else []
        return "".join(f"; {each}" for each in found)

    async def _watch(self, callback: Callable[[str, str, int], object]) -> None:
        async def follow(election: str) -> None:
            await self._follow_tenures(election, lambda member, token: member and callback(member, election, token))

        self._spawn(watch.elections(self._store, self._keys, self.elections, follow))

    async def _require(self, election: str) -> None:
        give_up_at = clock.now() + RECORD_WAIT
        while await self._store.get(self._keys.record(election)) is None:
            if clock.now() > give_up_at:
                raise ValueError(f"{election!r} is none of {', '.join(self.elections)}, and nobody has registered it")
            await asyncio.sleep(POLL)

    async def _depose(self, election: str, to: str, accept_loss: bool) -> str:
        await self._require(election)
        store, keys, roster = self._store, self._keys, self._roster
        if not (accept_loss or roster.paused):  # both are for when no live leader may come
            await self._await_leader(election, None)
        entry = await store.get(keys.tenure(election))
        record = decode(entry.value, Record) if entry else Record(state=State.RELEASED, token=0, lease_ms=0)
        before = await promotion.read_state(store, keys)
        holds = record.state is State.HELD and record.holder is not None and record.holder.name == to
        if accept_loss:
            await accept_data_loss(store, keys, record.token, to)
        if not holds:
            await request_transfer(store, keys, election, record.token, to)
        # A handover waits for one run of each job, then for busy connections, then for the commands' grace,
        # the successor's catching up and the hooks.
        longest_ms = sum(job.timeout_ms for job in roster.jobs) + roster.drain_timeout_ms
        longest_ms += sum(millis(each.grace) for each in self._manifest.spec.run_on_leader or ())
        longest_ms += 15_000 + 3 * roster.hooks.promotion_ms if roster.hooks else 0
        give_up_at = clock.now() + START_TIMEOUT + (longest_ms + 2 * roster.lease_ms) / 1000
        while True:
            try:
                return (await self._await_leader(election, watch.POLL, after=record.token - holds))[0]
            except TimeoutError:
                if (state := await promotion.read_state(store, keys)).called_off_count > before.called_off_count:
                    raise Error(f"the transfer was called off: {state.called_off}") from None
                if clock.now() > give_up_at:
                    raise TimeoutError(f"no successor came to lead {election!r}{await self._problems()}") from None
