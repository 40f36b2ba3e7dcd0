"""`tenure resume`."""

import click

from tenure.cli import kubernetes
from tenure.cli.pause import set_paused


@click.command()
@click.argument("group")
@kubernetes.namespace
@kubernetes.context
def command(group: str, namespace: str | None, context: str | None) -> None:
    """End a pause, and wait until every member knows."""
    set_paused(group, namespace, context, paused=False)
