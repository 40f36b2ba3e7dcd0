"""`tenure pause`, and what `tenure resume` shares with it."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from tenure.cli import kubernetes
from tenure.common import clock
from tenure.controller.runtime.kinds import GROUPS, Obj, key_of, name_of

if TYPE_CHECKING:
    from tenure.controller.runtime.kube import Kube

POLL_PERIOD = 0.1
CONFIRM_LIMIT = 20.0


@click.command()
@click.argument("group")
@kubernetes.namespace
@kubernetes.context
def command(group: str, namespace: str | None, context: str | None) -> None:
    """Stop automatic changes of leader, and wait until every member knows."""
    set_paused(group, namespace, context, paused=True)


def set_paused(name: str, namespace: str | None, context: str | None, *, paused: bool) -> None:
    async def work(kube: "Kube") -> None:
        group = await _write(kube, (namespace or kube.namespace).strip(), kubernetes.without_kind(name), paused=paused)
        await _confirmed(kube, group, paused=paused)
        click.echo(f"{name_of(group)} is paused" if paused else f"{name_of(group)} is no longer paused")

    kubernetes.run(context, work)


async def _write(kube: "Kube", namespace: str, name: str, *, paused: bool) -> Obj:
    from tenure.controller.runtime.kube import StaleView

    give_up_at = clock.now() + CONFIRM_LIMIT
    while clock.now() < give_up_at:
        group = await kubernetes.read_group(kube, namespace, name)
        with suppress(StaleView):
            group = await kube.patch(GROUPS, group, {"spec": {"paused": paused}})
            if "paused" not in group["spec"]:
                raise click.ClickException("this cluster's Tenure is too old to pause a group: upgrade it and its CRDs")
            return group
        await asyncio.sleep(POLL_PERIOD)
    raise click.ClickException(f"{name} kept changing, so nothing was written; try again")


async def _confirmed(kube: "Kube", group: Obj, *, paused: bool) -> None:
    """Returns once the condition Paused says that this generation of the spec has reached every member."""
    from tenure.controller.groups import pause
    from tenure.controller.runtime.reporting import condition_of

    generation, give_up_at = group["metadata"]["generation"], clock.now() + CONFIRM_LIMIT
    while True:
        if group["spec"].get("paused") != paused:
            raise click.ClickException(
                "something else changed spec.paused back; if a GitOps tool owns it, set it there"
            )
        condition = condition_of(group, pause.CONDITION) or {}
        if condition.get("observedGeneration", 0) < generation:
            condition = {"reason": "", "message": "The operator has not seen it: check that it runs."}
        if condition["reason"] == (pause.PAUSED if paused else pause.NOT_PAUSED):
            return
        if condition["reason"] == pause.OLD_AGENTS or clock.now() > give_up_at:
            raise click.ClickException(
                f"spec.paused is now {str(paused).lower()}, but that is not in full effect. {condition['message']}"
            )
        await asyncio.sleep(POLL_PERIOD)
        group = await kubernetes.read_group(kube, *key_of(group))
