"""The status port. It is open to the whole network, so nothing here can change anything."""

import asyncio

from tenure.agent import metrics
from tenure.agent.gate.server import GateServer
from tenure.agent.health import Checker
from tenure.agent.leaving import Leaving
from tenure.agent.traffic import run_on
from tenure.common import web
from tenure.common.names import AGENT_EVIDENCE_PATH, AGENT_PROBE_PATH, AGENT_WAIT_PATH, DEFAULT_ELECTION
from tenure.election.membership import Membership


class StatusPort:
    """Made on the main thread. `handle` runs on the traffic thread, and asks the main one about the elections.

    Requests of one kind ask one at a time. So a flood of them queues here, and not in the loop that renews the lease.
    """

    def __init__(self, membership: Membership, gate_server: GateServer, checker: Checker, leaving: Leaving) -> None:
        self._main = asyncio.get_running_loop()
        self._membership = membership
        self._gate_server = gate_server
        self._checker = checker
        self._leaving = leaving
        self._metrics_turn, self._evidence_turn = asyncio.Lock(), asyncio.Lock()
        self._has_released = False

    async def handle(self, request: web.Request) -> web.Response:
        if request.method not in ("GET", "HEAD"):
            raise web.HttpError(405, "this port is read-only", {"Allow": "GET, HEAD"})
        if request.path == AGENT_PROBE_PATH:
            return web.Response(body=b"ok\n")  # whoever leads, and whatever the state of the store
        if request.path == AGENT_WAIT_PATH:
            if not self._has_released and await run_on(self._main, self._leaving.released):
                self._has_released = True
            return web.json_response({"released": self._has_released})
        if request.path == AGENT_EVIDENCE_PATH:
            return await self._evidence(request.query)
        if request.path == "/metrics":
            return await self._metrics()
        raise web.HttpError(404, f"there is no {request.path!r} on the status port")

    async def _metrics(self) -> web.Response:
        async with self._metrics_turn:
            figures = await run_on(self._main, metrics.read_member_figures, self._membership, self._checker)
        body = metrics.AgentCollector(figures, self._gate_server).render()
        return web.Response(body=body, content_type=metrics.CONTENT_TYPE)

    async def _evidence(self, query: dict[str, str]) -> web.Response:
        try:
            token = int(query.get("token", ""))
        except ValueError:
            raise web.HttpError(400, "token must be a whole number") from None
        async with self._evidence_turn:
            answer = await run_on(self._main, self._testify, query.get("election", DEFAULT_ELECTION), token)
        return web.json_response({"uid": self._membership.me.uid} | answer)

    async def _testify(self, name: str, token: int) -> dict[str, object]:
        """Runs on the main thread: a snapshot does not show a token whose write is still on its way."""
        # `Membership.election` would make a missing one, which would let any pod start watches in the store.
        election = self._membership.elections.get(name)
        if election is None:
            return {"ended": True}
        # The operator routes early only to a member that could take over, and that has seen no later renewal.
        record = election.record
        renewals = record.renewals if record and record.token == token else None
        return {"ended": election.ended(token), "renewals": renewals, "mayLead": election.candidacy.may_lead}
