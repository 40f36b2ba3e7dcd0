"""`tenure status`."""

import asyncio
import json
from http import HTTPStatus
from typing import TYPE_CHECKING

import click

from tenure.cli import kubernetes
from tenure.common.names import DEFAULT_ELECTION
from tenure.controller.runtime.kinds import ENSEMBLES, GROUPS, Key, Obj, key_of

if TYPE_CHECKING:
    from tenure.controller.runtime.kube import Kube

WATCH_PERIOD = 0.5
EXIT_NO_LEADER = 3  # 1 is an error, and 2 a wrong command line


@click.command()
@click.argument("group", required=False)
@kubernetes.namespace
@click.option("-A", "--all-namespaces", is_flag=True, help="Look in every namespace.")
@kubernetes.context
@click.option("-w", "--watch", is_flag=True, help="Print again after each change.")
@click.option("-o", "--output", type=click.Choice(["text", "json"], case_sensitive=False), default="text")
def command(
    group: str | None, namespace: str | None, all_namespaces: bool, context: str | None, watch: bool, output: str
) -> None:
    """Show who leads, who could, and why the last tenures ended.

    With no GROUP, show every group in the namespace. The exit code is 3 if a group has pods and no leader.
    """
    from tenure.cli.summary import describe, lacks_a_leader
    from tenure.controller.runtime.kube import ApiError

    name = None if group is None else kubernetes.without_kind(group)

    def render(found: list[Obj], where: str | None) -> str:
        if output == "json":
            value = found[0] if name and where else {"items": found}
            return json.dumps(value, indent=None if watch else 2)
        nothing = f"There is no LeadershipGroup in {f'namespace {where}' if where else 'any namespace'}."
        return "\n\n".join(map(describe, found)) or nothing

    async def show(kube: "Kube") -> None:
        where = None if all_namespaces else (namespace or kube.namespace).strip()
        found = await _read(kube, where, name)
        click.echo(shown := render(found, where))
        if not watch and any(map(lacks_a_leader, found)):
            raise click.exceptions.Exit(EXIT_NO_LEADER)
        complaint = ""
        while watch:
            await asyncio.sleep(WATCH_PERIOD)
            try:
                text, complaint = render(await _read(kube, where, name), where), ""
            except ApiError as error:
                if not complaint:
                    click.echo(complaint := f"Error: {error}", err=True)
                continue
            if text != shown:
                click.echo(text if output == "json" else f"\n---\n{text}")
            shown = text

    kubernetes.run(context, show)


async def _read(kube: "Kube", namespace: str | None, name: str | None) -> list[Obj]:
    """Each group's status, with its name and its ensemble's status."""
    if namespace and name is not None:
        groups = [await kubernetes.read_group(kube, namespace, name)]
    else:
        groups = [each for each in await kube.list(GROUPS, namespace) if name in (None, key_of(each)[1])]
        if name is not None and not groups:
            raise click.ClickException(f"no namespace has a LeadershipGroup {name!r}")
    ensembles: dict[Key, Obj] = {}
    if groups and namespace is None:
        ensembles = {key_of(each): _ensemble_details(each) for each in await kube.list(ENSEMBLES, None)}
    elif groups:
        ensembles = {key: await _read_ensemble(kube, key) for key in set(map(_ensemble_key, groups))}
    return [_summary(group, ensembles.get(_ensemble_key(group), {})) for group in groups]


def _ensemble_key(group: Obj) -> Key:
    namespace, name = key_of(group)
    named = group.get("status", {}).get("ensemble") or group.get("spec", {}).get("ensembleRef", {})
    return named.get("namespace") or namespace, named.get("name", name)


async def _read_ensemble(kube: "Kube", key: Key) -> Obj:
    from tenure.controller.runtime.kube import ApiError

    try:
        found = await kube.get(ENSEMBLES, *key)
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        return {"forbidden": True}  # a shared Ensemble is usually in a namespace that its tenants may not read
    return _ensemble_details(found) if found else {}


def _ensemble_details(ensemble: Obj) -> Obj:
    health = {
        field: value for field, value in ensemble.get("status", {}).items() if field not in ("bootstrap", "groups")
    }
    return {"backend": ensemble["spec"]["backend"], **health}


def _summary(group: Obj, ensemble_details: Obj) -> Obj:
    (namespace, name), (ensemble_namespace, ensemble_name) = key_of(group), _ensemble_key(group)
    ensemble = {"name": ensemble_name, "namespace": ensemble_namespace, **ensemble_details}
    metadata, status = group["metadata"], group.get("status", {})
    declared = {DEFAULT_ELECTION, *(each["name"] for each in group.get("spec", {}).get("elections", ()))}
    # An election that was removed from the spec keeps an entry with its last token, which only the operator needs.
    elections = [each for each in status.get("elections", ()) if each["name"] in declared or each.get("runtime")]
    status = status | {"elections": elections}
    identity = {"namespace": namespace, "name": name, "generation": metadata["generation"]}
    return {**identity, "deleting": "deletionTimestamp" in metadata, **status, "ensemble": ensemble}
