"""The `tenure` command. Each subcommand's module is imported only when it is asked for."""

import importlib

import click

from tenure.version import VERSION

_COMMANDS = ("agent", "crds", "dev", "node", "operator", "run", "status", "transfer")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="tenure")
def main() -> None:
    """One leader for any Kubernetes workload."""
