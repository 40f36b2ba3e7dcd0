"""The `tenure` command. Each subcommand's module is imported only when it is asked for."""

import importlib
import sys

import click

from tenure.common.extras import advice_for_command
from tenure.version import VERSION

_COMMANDS = (
    "agent",
    "crds",
    "dev",
    "jobs",
    "node",
    "operator",
    "pause",
    "resume",
    "run",
    "status",
    "transfer",
    "trigger",
)
_LINUX_ONLY = ("agent", "node", "operator", "run")


class _Commands(click.Group):
    """Imports a subcommand on demand, so that an agent does not hold the operator's libraries in memory."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except ModuleNotFoundError as error:
            raise click.ClickException(advice_for_command(ctx.invoked_subcommand or "", error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="tenure")
@click.pass_context
def main(context: click.Context) -> None:
    """One leader for any Kubernetes workload."""
    command = context.invoked_subcommand
    if command in _LINUX_ONLY and sys.platform != "linux":
        raise click.ClickException(f"`tenure {command}` runs only on Linux, such as in Tenure's image.")
    if command == "dev" and sys.platform == "win32":
        raise click.ClickException("`tenure dev` runs only on Linux and macOS. On Windows, use WSL.")
