"""The agent: all its parts, started together and stopped in order."""

import asyncio
import logging
import os
from contextlib import AsyncExitStack
from functools import partial
from typing import TYPE_CHECKING

from tenure.agent import hooks, jobs
from tenure.agent.activity import AppActivity
from tenure.agent.api import routes as api
from tenure.agent.curator import latch as curator
from tenure.agent.gate.forwarding_port import bind_forwarding_port
from tenure.agent.gate.server import GateServer
from tenure.agent.health import Checker
from tenure.agent.leaving import Leaving
from tenure.agent.settings import Settings
from tenure.agent.status import StatusPort
from tenure.agent.traffic import TrafficThread, run_on
from tenure.common import web
from tenure.election.membership import Membership
from tenure.election.records import Holder
from tenure.store.connect import connect

if TYPE_CHECKING:
    from tenure.agent.commands import ContainerRunner

log = logging.getLogger(__name__)


async def run(settings: Settings, stop: asyncio.Event | None = None, leave: asyncio.Event | None = None) -> None:
    """Runs until `stop` is set, then hands over and returns. If cancelled, it releases nothing, as in a crash.

    `leave` hands over for good and keeps forwarding. Raises OSError or ValueError if the agent cannot start.
    """
    async with AsyncExitStack() as stack:
        forwards = stack.enter_context(bind_forwarding_port(settings))
        store = connect(settings.store, settings.credentials)
        stack.push_async_callback(store.close)
        me = Holder(
            uid=settings.uid,
            name=settings.member,
            nonce=os.urandom(8).hex(),
            address=settings.address,
            forward_port=forwards.getsockname()[1],
        )
        membership = Membership(store, settings.keys, me)
        runners: dict[str, ContainerRunner] = {}
        if settings.runners:
            from tenure.agent import commands

            runners = await stack.enter_async_context(commands.listening(settings.runner_sockets, settings.runners))
        activity = AppActivity()
        checker = Checker(settings, membership, activity)
        leaving = Leaving(membership)
        traffic = stack.enter_context(TrafficThread())
        gate_server = GateServer(settings, membership, activity, traffic.call)
        stack.callback(gate_server.close)
        stack.callback(traffic.stop)  # before the sockets that it uses are closed
        handle_status: web.Handler = StatusPort(membership, gate_server, checker, leaving).handle
        if settings.leader_commands:
            from tenure.agent.on_leader import containers

            handle_status = containers.attach(membership, settings, runners, activity, handle_status)

        async def leave_when_told() -> None:
            await (leave or asyncio.Event()).wait()
            leaving.begin()

        try:
            async with asyncio.TaskGroup() as group:
                parts = [
                    curator.run(membership),  # before the membership, or an election could open without its latch
                    hooks.run(membership, settings, checker, leaving, runners),  # likewise, or without `promote`
                    api.serve(membership, settings.api_port),
                    membership.run(),
                    checker.run(),
                    jobs.run(membership, settings, runners),
                    leaving.run(),
                    leave_when_told(),
                    run_on(traffic.loop, gate_server.serve, forwards),
                    run_on(traffic.loop, web.serve, handle_status, settings.address, settings.status_port),
                    traffic.watch(partial(membership.set_ineligible, "gate")),
                ]
                tasks = [group.create_task(part) for part in parts]
                log.info("%s has started as a member of %s/%s", me.name, settings.namespace, settings.group)
                await (stop or asyncio.Event()).wait()
                leaving.begin()
                await leaving.released()
                await run_on(traffic.loop, gate_server.linger)
                for task in tasks:
                    task.cancel()
        except ExceptionGroup as failed:
            raise failed.exceptions[0] from None
