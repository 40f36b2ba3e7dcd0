"""Options that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


def setting(flag: str, *name: str, **details: Any) -> Callable[[F], F]:
    """An option that can also be given as a variable: `--log-level` as `TENURE_LOG_LEVEL`."""
    variable = f"TENURE_{flag.removeprefix('--').replace('-', '_').upper()}"
    return click.option(flag, *name, envvar=variable, show_envvar=True, show_default=True, **details)


log_format = setting(
    "--log-format",
    type=click.Choice(["text", "json"], case_sensitive=False),
    default="text",
    help="How log lines are written.",
)
log_level = setting(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    help="The least severe lines to write.",
)
