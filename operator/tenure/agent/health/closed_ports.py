"""Finds the group's ports on which the app does not listen, as with a wrong `targetPort`, before a client does."""

import asyncio

from tenure.agent.activity import AppActivity
from tenure.agent.health.listening import is_closed, listening_sockets
from tenure.agent.settings import Settings
from tenure.common import clock
from tenure.election.membership import Membership

PERIOD = 1.0
CLOSED_FOR = 5.0  # an app opens its ports one after another, so one is reported only after this long
_MOST_LISTED = 8


async def report(settings: Settings, membership: Membership, activity: AppActivity) -> None:
    """Keeps the member's presence up to date, for status to show. A closed port does not stop it from leading."""
    closed_since: dict[str, float] = {}
    while True:
        ports, now, sentences = _expected_ports(settings, membership), clock.now(), {}
        closed_since = {name: since for name, since in closed_since.items() if name in ports}
        for name, target in ports.items():
            port = target if isinstance(target, int) else settings.named_ports.get(target)
            if port and (activity.is_dormant(port) or not await is_closed(settings.address, port)):
                closed_since.pop(name, None)
            elif now - closed_since.setdefault(name, now) >= CLOSED_FOR:
                sentences[name] = _explain(settings, port) if port else f"the pod has no port named {target!r}"
        membership.report_closed_ports(sentences)
        await asyncio.sleep(PERIOD)


def _expected_ports(settings: Settings, membership: Membership) -> dict[str, int | str]:
    """The app's ports by the group's names for them. None until its containers run, as during init containers."""
    roster = membership.roster
    if roster is None or not ((member := roster.member(membership.me.uid)) and member.containers_running):
        return {}
    return {**roster.ungated_ports, **{gate.name: gate.target_port for gate in settings.gates}}


def _explain(settings: Settings, port: int) -> str:
    agents = {settings.api_port, settings.status_port, settings.forward_port, *(gate.port for gate in settings.gates)}
    apps = [each for each in listening_sockets() if each.port not in agents]
    if elsewhere := next((each.address for each in apps if each.port == port), None):
        return f"the app listens on port {port} only at {elsewhere}, and not at the pod's address {settings.address}"
    others = ", ".join(map(str, sorted({each.port for each in apps})[:_MOST_LISTED]))
    return f"nothing listens on its targetPort {port}" + (f"; the pod listens on {others}" if others else "")
