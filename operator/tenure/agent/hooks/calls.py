"""Makes one call of a hook: a command in the app's container, or a POST to the app."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from tenure.agent.commands import ContainerRunner
from tenure.agent.headers import BadSecret, header_values
from tenure.agent.settings import Settings
from tenure.common import web_client
from tenure.common.proxy_protocol import proxy_header
from tenure.election.promotion.app import HookCall, HookName
from tenure.election.promotion.records import EMPTY, Position
from tenure.election.records import Hook

MAX_OUTPUT = 4096  # bytes of an HTTP answer that are kept
SHOWN_LINES, SHOWN_CHARACTERS = 3, 300  # of a failed hook's output, in status

_POSITION = re.compile(r"([0-9]{1,19})[ \t]+([0-9]{1,19})(\+?)")


class HookFailed(Exception):
    """The message is a short clause, such as "timed out after 5s", and then the end of the hook's output."""


def parse_position(output: str) -> Position:
    """Raises HookFailed."""
    text = output.strip()
    if len(text) > 1 and text[0] == text[-1] == '"':  # a web framework sends a string as JSON
        text = text[1:-1].strip()
    if text.lower() == "empty":
        return EMPTY
    if (match := _POSITION.fullmatch(text)) and max(int(match[1]), int(match[2])) < 2**63:
        return Position(int(match[1]), int(match[2]), or_more=bool(match[3]))
    given = repr(text[-SHOWN_CHARACTERS:]) if text else "nothing"
    raise HookFailed(f'it must print "EPOCH OFFSET" or "empty", and printed {given}')


def _with_output(cause: str, output: str) -> str:
    lines = [line.strip() for line in output.splitlines() if line.strip()][-SHOWN_LINES:]
    shown = "".join(char if char.isprintable() else " " for char in " | ".join(lines)[-SHOWN_CHARACTERS:])
    return f"{cause}: {shown}" if shown else cause


@dataclass(frozen=True, slots=True)
class HookCaller:
    """`runner` is that of the hooks' container, if this pod has one."""

    settings: Settings
    container: str
    runner: ContainerRunner | None

    def port_of(self, hook: Hook) -> int | None:
        return hook.port if isinstance(hook.port, int) else self.settings.named_ports.get(hook.port)

    async def call(self, hook: Hook, call: HookCall) -> Position:
        """The position, if the hook is `position`. Cancelling this kills a command. Raises HookFailed."""
        leader, address = (call.leader.name, call.leader.address) if call.leader else ("", "")
        if hook.command:
            variables = {
                "TENURE_TOKEN": str(call.token),
                "TENURE_MEMBER": self.settings.member,
                "TENURE_LEADER": leader,
                "TENURE_LEADER_ADDRESS": address,
            }
            output = await self._execute(hook, None if call.name is HookName.POSITION else call.token, variables)
        else:
            body = {"token": call.token, "member": self.settings.member, "leader": leader, "leaderAddress": address}
            output = await self._post(hook, call.token, body)
        return parse_position(output) if call.name is HookName.POSITION else EMPTY

    async def _execute(self, hook: Hook, token: int | None, variables: Mapping[str, str]) -> str:
        """The runner refuses a `token` below one that it has seen. `position` changes nothing, so it has none."""
        if self.runner is None:
            where = f"a container {self.container!r} with" if self.container else "a container with"
            raise HookFailed(f"this pod was made without {where} the runner, so it must be replaced")
        result = await self.runner.run(hook.command, variables, timeout=hook.timeout_ms / 1000, token=token)
        if result.error:
            raise HookFailed(_with_output(result.error, result.tail))
        return result.stdout

    async def _post(self, hook: Hook, token: int, body: Mapping[str, object]) -> str:
        settings = self.settings
        if (port := self.port_of(hook)) is None:
            raise HookFailed(f"the pod has no port named {hook.port!r}")
        try:
            headers = header_values(hook.headers, settings.job_secrets)
            response = await web_client.request(
                "POST",
                settings.address,
                port,
                hook.path,
                headers=headers | {"Content-Type": "application/json", "Tenure-Token": str(token)},
                body=msgspec.json.encode(body),
                preamble=proxy_header(None, None) if port in settings.proxied_ports else b"",
                timeout=hook.timeout_ms / 1000,
                max_body=MAX_OUTPUT,
            )
        except (BadSecret, web_client.RequestFailed) as error:
            raise HookFailed(str(error)) from None
        output = response.body.decode(errors="replace")
        if not 200 <= response.status < 300:
            raise HookFailed(_with_output(f"HTTP {response.status}", output))
        return output
