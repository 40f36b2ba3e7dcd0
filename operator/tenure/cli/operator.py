"""`tenure operator`."""

import json
from datetime import timedelta
from typing import Any

import click

from tenure.cli import options
from tenure.cli.options import setting
from tenure.common import durations, logs


def _names(context: click.Context, parameter: click.Parameter, text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(text.replace(",", " ").split()))


def _lifetime(context: click.Context, parameter: click.Parameter, text: str) -> timedelta:
    try:
        lifetime = timedelta(seconds=durations.seconds(text))
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if not timedelta(seconds=30) <= lifetime <= timedelta(hours=87600):
        raise click.BadParameter("it must be from 30s to 87600h")
    return lifetime


def _spec(context: click.Context, parameter: click.Parameter, text: str) -> dict[str, Any] | None:
    try:
        spec = json.loads(text.strip() or "null")
    except ValueError as error:
        raise click.BadParameter(f"it is not JSON: {error}") from None
    if not isinstance(spec, dict | None):
        raise click.BadParameter("it must be a JSON object, such as {}")
    return spec


@click.command()
@setting("--image", required=True, help="Tenure's image, for agents and Raft nodes.")
@setting("--zookeeper-image", default="", help="The image of managed ZooKeeper servers.")
@setting("--image-pull-secrets", default="", callback=_names, help="Secrets to pull those with, separated by commas.")
@setting("--image-pull-policy", type=click.Choice(["Always", "IfNotPresent", "Never"]), help="For those images.")
@setting("--watch-namespaces", "namespaces", default="", callback=_names, help="Serve only these, separated by commas.")
@setting("--status-port", default=8080, type=click.IntRange(1, 65535), help="For /healthz, /readyz and /metrics.")
@setting("--namespace", default="tenure-system", help="Of the webhook's Service and Secret, and the shared Ensemble.")
@setting("--shared-ensemble", default="", callback=_spec, help="Its spec, in JSON. New groups then use it by default.")
@setting("--webhook", default="", help="The name of its Service, Secret and configuration. Without it, none runs.")
@setting("--webhook-port", default=9443, type=click.IntRange(1, 65535), help="Where the webhook listens.")
@setting("--certificate-lifetime", default="8760h", callback=_lifetime, help="They renew after a third of it.")
@options.log_format
@options.log_level
def command(log_format: str, log_level: str, **settings: Any) -> None:
    """Run the operator. It uses the pod's service account, or else the kubeconfig."""
    import uvloop

    from tenure.controller import main
    from tenure.controller.runtime.context import OperatorOptions
    from tenure.controller.runtime.kube import ApiError

    logs.configure(log_format, log_level)
    try:
        uvloop.run(main.run(OperatorOptions(log_format=log_format, **settings)))
    except (ApiError, OSError) as error:
        raise click.ClickException(str(error)) from error
