"""Options that several commands share."""

import click

log_format = click.option(
    "--log-format",
    envvar="TENURE_LOG_FORMAT",
    type=click.Choice(["text", "json"], case_sensitive=False),
    default="text",
    show_default=True,
    show_envvar=True,
    help="How log lines are written.",
)
log_level = click.option(
    "--log-level",
    envvar="TENURE_LOG_LEVEL",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    show_default=True,
    show_envvar=True,
    help="The least severe lines to write.",
)
