"""The API that an agent offers its own pod. docs/openapi.yaml describes it."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable
from weakref import WeakKeyDictionary

from tenure.agent.api import params
from tenure.agent.api.data import MAX_VALUE_BYTES, Data
from tenure.agent.api.registry import Registry
from tenure.common import clock, web
from tenure.common.names import DEFAULT_ELECTION
from tenure.common.web import HttpError, Request, Response, json_response
from tenure.election.driver import Election
from tenure.election.keys import BadName, check_path
from tenure.election.membership import Membership
from tenure.election.phase import Phase
from tenure.election.records import BadValue, Record
from tenure.store.base import QuotaExceeded, Refused, StoreError

PLAIN_ANSWER = 0.25  # how long an answer without a hold is good for; a handover waits that long
FIRST_VIEW = 0.25  # how long the first question about an election waits for its record
LONGEST_GRACE = 3600.0  # how long extended holds may delay one handover
MAX_CONNECTIONS = 512
REMEMBERED_HOLDS = 1024

RouteHandler = Callable[[Request, str], Awaitable[Response]]


async def serve(membership: Membership, port: int) -> None:
    """Until cancelled. On loopback only, since whoever reaches it can resign."""
    async with asyncio.TaskGroup() as tasks:
        handler = Api(membership, tasks).handle
        await web.serve(handler, "127.0.0.1", port, max_body=MAX_VALUE_BYTES, max_connections=MAX_CONNECTIONS)


class Api:
    """Routes a request to its handler, and answers the questions about elections. `Data` serves shared values."""

    def __init__(self, membership: Membership, tasks: asyncio.TaskGroup) -> None:
        self._membership = membership
        self._tasks = tasks
        self._registry = Registry(membership, tasks)
        self._handed_back: deque[str] = deque(maxlen=REMEMBERED_HOLDS)
        self._graces: WeakKeyDictionary[Election, tuple[int | None, float]] = WeakKeyDictionary()  # token and end
        data = Data(membership)
        # A name may hold slashes, so it always comes last.
        self.routes: dict[str, dict[str, RouteHandler]] = {
            "/": {"GET": self._leader_name},
            "/v1/members": {"GET": self._members},
            "/v1/elections/{name}": {"GET": self._ask, "PUT": self._ask, "DELETE": self._unregister},
            "/v1/resign/{name}": {"POST": self._resign},
            "/v1/holds/{name}": {"PUT": self._extend, "DELETE": self._hand_back},
            "/v1/data/{name}": {"GET": data.get, "PUT": data.put, "DELETE": data.delete},
        }

    async def handle(self, request: Request) -> Response:
        *folders, name = request.path.split("/", 3)
        named = len(folders) == 3
        methods = self.routes.get("/".join([*folders, "{name}"]) if named else request.path)
        if methods is None:
            raise HttpError(404, f"there is nothing at {request.path[:80]!r}; try /v1/elections/main")
        if request.method not in methods:
            allowed = ", ".join(methods)
            raise HttpError(405, f"{request.method} is not allowed here; use {allowed}", {"Allow": allowed})
        try:
            return await methods[request.method](request, check_path(name) if named else "")
        except BadName as error:
            raise HttpError(400, str(error)) from None
        except QuotaExceeded as error:
            raise HttpError(429, str(error)) from None
        except Refused as error:
            raise HttpError(503, f"the store refused: {error}") from None
        except (StoreError, BadValue) as error:
            raise HttpError(503, f"the store is failing: {error}") from None

    async def _ask(self, request: Request, name: str) -> Response:
        params.allow(request, "waitMs", "token", "client", "hold")
        client, hold = params.identifier(request, "client") or "", params.identifier(request, "hold")
        known = None if request.query.get("token") in ("", "null") else params.number(request, "token") or None
        wait = params.wait(request)
        self._refuse_other_case(name)
        is_new = name not in self._membership.elections
        election = self._registry.ask(name, client, register=request.method == "PUT")
        if self._registry.is_registered(name, client):
            wait = min(wait, self._registry.registration_lifetime / 3)  # each request renews the registration
        if is_new and request.method == "GET":
            await _await_change(request, election, None, FIRST_VIEW)
        await _await_change(request, election, known, request.received_at + wait - clock.now())
        if hold and hold in self._handed_back:  # else a long poll that was left behind would delay the release
            raise HttpError(409, f"the hold {hold!r} was handed back; use a new one")
        if hold and request.client_left and request.client_left.done():
            raise HttpError(400, "a hold is not granted on a connection that the client has closed")
        leader, valid_for = self._answer(election, request.received_at, hold)
        self._registry.remember(name, request.received_at + valid_for)
        return json_response(
            {
                "isLeader": valid_for > 0,
                "leader": leader.holder.name if leader and leader.holder else None,
                "leaderAddress": (leader.holder.address or None) if leader and leader.holder else None,
                "token": leader.token if leader else None,
                "validForMs": math.floor(valid_for * 1000),
            }
        )

    def _declared(self) -> set[str]:
        roster = self._membership.roster
        return {DEFAULT_ELECTION, *(election.name for election in (roster.elections if roster else ()))}

    def _refuse_other_case(self, name: str) -> None:
        """`Main` would be a second election, with a leader of its own."""
        for declared in self._declared():
            if name != declared and name.lower() == declared.lower():
                raise HttpError(400, f"{name!r} differs from the declared election {declared!r} only in letter case")

    async def _leader_name(self, request: Request, _: str) -> Response:
        leader = self._answer(self._membership.election(DEFAULT_ELECTION), request.received_at, None)[0]
        return json_response({"name": leader.holder.name if leader and leader.holder else ""})

    def _answer(self, election: Election, asked_at: float, hold: str | None) -> tuple[Record | None, float]:
        """The leader, and for how long the caller may act. If that is no time at all, this member is not named."""
        leader = _leader(election)
        if leader is None or leader.holder != self._membership.me:
            return leader, 0.0
        valid_for = election.promise(asked_at, math.inf if hold else PLAIN_ANSWER, hold)
        return (leader, valid_for) if valid_for >= 0.001 else (None, 0.0)

    async def _unregister(self, request: Request, name: str) -> Response:
        params.allow(request, "client")
        self._registry.unregister(name, params.identifier(request, "client") or "")
        self._refuse_other_case(name)
        if name in self._declared():
            raise HttpError(409, f"every member takes part in {name!r}; to hand over, POST /v1/resign/{name}")
        return Response(204)

    async def _extend(self, request: Request, hold: str) -> Response:
        """Gives work that is stopping more time. A planned handover renews the lease while it waits for the hold."""
        params.allow(request, "election")
        name = check_path(request.query.get("election", DEFAULT_ELECTION))
        election = self._membership.elections.get(name)
        valid_for = election.extend(request.received_at, self._grace_left(election), hold) if election else 0.0
        if valid_for < 0.001:
            raise HttpError(409, f"the hold {hold!r} on {name!r} is over, or cannot be extended any further")
        self._registry.remember(name, request.received_at + valid_for)
        return json_response({"validForMs": math.floor(valid_for * 1000)})

    def _grace_left(self, election: Election) -> float:
        """For how long holds may still delay this tenure's handover."""
        if election.phase is not Phase.DRAINING:
            return math.inf
        token = election.held_token()
        if election not in self._graces or self._graces[election][0] != token:
            self._graces[election] = token, clock.now() + LONGEST_GRACE
        return self._graces[election][1] - clock.now()

    async def _hand_back(self, request: Request, hold: str) -> Response:
        params.allow(request)
        self._handed_back.append(hold)
        for election in list(self._membership.elections.values()):
            election.hand_back(hold)
        return Response(204)

    async def _resign(self, request: Request, name: str) -> Response:
        params.allow(request, "token")
        self._refuse_other_case(name)
        token, election = params.token(request), self._membership.elections.get(name)
        if election is None or (held := election.held_token()) is None:
            raise HttpError(409, f"this member does not lead {name!r}")
        if token not in (None, held):
            raise HttpError(409, f"token {token} does not hold {name!r}")
        # Not awaited: the release may wait for a hold that the caller hands back only after this answer.
        self._tasks.create_task(election.step_down("the application resigned"))
        await asyncio.sleep(0)
        return Response(204)

    async def _members(self, request: Request, _: str) -> Response:
        params.allow(request)
        if (roster := self._membership.roster) is None:
            raise HttpError(503, "the agent has not read the group's members from the store yet")
        members = [
            {"name": each.name, "address": each.address, "priority": each.priority, "terminating": each.terminating}
            for each in roster.members
        ]
        return json_response({"self": self._membership.me.name, "members": members})


def _leader(election: Election) -> Record | None:
    """A member that holds the lease but is not serving, as during a handover, tells its own app that nobody leads."""
    return election.leader() if election.phase in (Phase.FOLLOWING, Phase.SERVING) else None


async def _await_change(request: Request, election: Election, known_token: int | None, seconds: float) -> None:
    def differs() -> bool:
        leader = _leader(election)
        return (leader.token if leader else None) != known_token

    if seconds <= 0 or differs():
        return
    changed = asyncio.Event()
    unsubscribe = election.subscribe(lambda: changed.set() if differs() else None)
    try:
        async with request.long_poll(seconds):
            await changed.wait()
    finally:
        unsubscribe()
