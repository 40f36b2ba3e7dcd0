"""Asks a member's agent, on its status port, what it knows of one tenure."""

from http import HTTPStatus
from urllib.parse import urlencode

import msgspec

from tenure.common import names, web_client
from tenure.controller.groups.routing.core import PodId


class Testimony(msgspec.Struct, frozen=True, rename="camel"):
    """Agents of 0.1.0 give only the first two."""

    uid: str
    ended: bool = False  # this agent will never again act under the token
    renewals: int | None = None  # the count in the newest record that it has seen, if that has the token
    may_lead: bool = False


async def ask(address: str, pod: PodId, election: str, token: int, timeout: float) -> Testimony | None:
    """None if that pod's agent does not answer in time."""
    if not address:
        return None
    target = f"{names.AGENT_EVIDENCE_PATH}?{urlencode({'election': election, 'token': token})}"
    try:
        response = await web_client.request("GET", address, names.STATUS_PORT, target, timeout=timeout)
        answer = msgspec.json.decode(response.body, type=Testimony) if response.status == HTTPStatus.OK else None
    except (web_client.RequestFailed, msgspec.MsgspecError, UnicodeError, RecursionError):
        return None
    return answer if answer and answer.uid == pod.uid else None  # another pod may have the address by now
