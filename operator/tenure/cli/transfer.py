"""`tenure transfer`."""

import asyncio
import json
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from tenure.cli import kubernetes
from tenure.common import clock, names
from tenure.controller.runtime.kinds import GROUPS, Obj, annotations, key_of, name_of

if TYPE_CHECKING:
    from tenure.controller.runtime.kube import Kube

POLL_PERIOD = 0.1
PICK_UP_LIMIT = 15.0  # for the operator to take the request
CATCH_UP_LIMIT = 15.0  # after which the leader's agent calls a transfer off
RUNTIME_LAG = 5.0  # status learns of run-time elections by polling


@click.command()
@click.argument("group")
@click.option("--election", default=names.DEFAULT_ELECTION, show_default=True, help="The election to hand over.")
@click.option("--to", "pod", metavar="POD", default="", help="The successor; by default the best member that can lead.")
@click.option(
    "--accept-data-loss",
    is_flag=True,
    help="Promote POD although it may lack acknowledged writes, which are then lost. It needs no live leader.",
)
@kubernetes.namespace
@kubernetes.context
def command(
    group: str, election: str, pod: str, accept_data_loss: bool, namespace: str | None, context: str | None
) -> None:
    """Hand leadership to another member, and wait until it leads."""
    if accept_data_loss and not pod.strip():
        raise click.UsageError("--accept-data-loss needs --to POD; `tenure status` names the pod that would lose least")

    async def transfer(kube: "Kube") -> None:
        where = (namespace or kube.namespace).strip()
        name, to = kubernetes.without_kind(group), kubernetes.without_kind(pod)
        click.echo(await _transfer(kube, where, name, election.strip(), to, accept_data_loss))

    kubernetes.run(context, transfer)


async def _transfer(kube: "Kube", namespace: str, name: str, election: str, to: str, accept_data_loss: bool) -> str:
    from tenure.controller.runtime.kube import StaleView

    group = await kubernetes.read_group(kube, namespace, name)
    before = check(group, election, to, accept_data_loss)
    if to == before.get("leader"):
        return f"{to} already leads {election}, with token {before['token']}"
    fields = {"election": election, "token": before.get("token", 0), "to": to}
    request = json.dumps(fields | ({"acceptDataLoss": True} if accept_data_loss else {}))
    give_up_at = clock.now() + PICK_UP_LIMIT
    while True:
        if names.TRANSFER_ANNOTATION not in annotations(group):
            with suppress(StaleView):
                await _annotate(kube, group, request)
                break
        if clock.now() > give_up_at:
            raise click.ClickException(
                f"an earlier transfer still waits, in the annotation {names.TRANSFER_ANNOTATION}"
            )
        await asyncio.sleep(POLL_PERIOD)
        group = await kubernetes.read_group(kube, namespace, name)
    after = await _successor(kube, group, before, request)
    leader = after.get("leader")
    outcome = f"{leader} leads {election}, with token {after['token']}"
    if leader is None:
        outcome = f"the Curator process {after['curatorLeader']} leads {election}"
    if (leader and leader == before.get("leader")) or to not in ("", leader):
        raise click.ClickException(f"{to or 'another member'} did not take over: {outcome}")
    return outcome


def check(group: Obj, election: str, to: str, accept_data_loss: bool = False) -> Obj:
    """The election's status, if the transfer can work."""
    status, name = group.get("status", {}), name_of(group)
    if not (entry := _election(group, election)):
        known = ", ".join(each["name"] for each in status.get("elections", ())) or "none yet"
        raise click.ClickException(f"{name} has no election {election!r}; it has {known}")
    if not entry.get("leader") and "curatorLeader" in entry:
        raise click.ClickException(f"the Curator process {entry['curatorLeader']} leads {election}: stop it instead")
    spec, leader = group["spec"], entry.get("leader")
    if accept_data_loss and (election != names.DEFAULT_ELECTION or "position" not in spec.get("hooks", {})):
        raise click.ClickException("--accept-data-loss is only for the election main of a group with hooks.position")
    if not leader and not accept_data_loss and not (spec.get("paused") and "token" in entry):
        raise click.ClickException(f"nobody leads {election}; `tenure status {name}` says why")
    members = {each["name"]: each for each in status.get("members", ()) if each["name"] != leader}
    lists_all_members = status.get("memberCount", 0) <= len(status.get("members", ()))
    if to in members and not members[to]["eligible"]:
        raise click.ClickException(f"{to} cannot lead: {members[to].get('reason')}")
    if to and to not in (leader, *members) and lists_all_members:
        raise click.ClickException(f"{to!r} is not a member of {name}; the others are {', '.join(members) or 'none'}")
    latched = any(e["name"] == election and "curatorLatch" in e for e in spec.get("elections", ()))
    if not to and lists_all_members and not latched and not any(each["eligible"] for each in members.values()):
        raise click.ClickException(f"no other member can lead; `tenure status {name}` says why")
    return entry


async def _successor(kube: "Kube", group: Obj, before: Obj, request: str) -> Obj:
    from tenure.common.durations import millis
    from tenure.controller.runtime.kube import StaleView

    spec, asked_at = group["spec"], clock.now()
    # Status has the lease also when the spec leaves it to the back end.
    limit = PICK_UP_LIMIT + RUNTIME_LAG + (millis(spec["drainTimeout"]) + 2 * group["status"]["largestLeaseMs"]) / 1000
    limit += _hooks_seconds(spec) if before["name"] == names.DEFAULT_ELECTION else 0
    limit += _commands_seconds(spec, before["name"])
    called_off = _called_off(group)
    # The leader first lets each of its jobs finish one run.
    jobs = {each["name"]: each for each in spec.get("jobs", ()) if each["election"] == before["name"]}
    while clock.now() < asked_at + limit:
        await asyncio.sleep(POLL_PERIOD)
        group = await kubernetes.read_group(kube, *key_of(group))
        entry = _election(group, before["name"])
        if _called_off(group) not in (0, called_off):
            raise click.ClickException(
                f"the transfer was called off: {group['status']['promotion']['calledOffBecause']}"
            )
        if entry["token"] > before.get("token", 0) if "leader" in entry else "curatorLeader" in entry:
            return entry
        for job in group["status"].get("jobs", ()):
            run = job.get("running", {})
            if job["name"] in jobs and run and run.get("member") == before.get("leader") and "result" not in run:
                limit += millis(jobs.pop(job["name"])["timeout"]) / 1000
                click.echo(f"{before['leader']} serves on until its run of the job {job['name']} has ended", err=True)
        if annotations(group).get(names.TRANSFER_ANNOTATION) == request and clock.now() > asked_at + PICK_UP_LIMIT:
            # Withdrawn, so that it does not fire by surprise when the operator comes back.
            with suppress(StaleView):
                await _annotate(kube, group, None)
                raise click.ClickException(
                    f"nobody took the request in {PICK_UP_LIMIT:g}s: check the operator and the ensemble"
                )
    raise click.ClickException(f"no successor after {limit:g}s; `tenure status {name_of(group)}` shows the state")


def _hooks_seconds(spec: Obj) -> float:
    """How long the hooks may hold up a handover: `demote`, the successor's catching up, `position` and `promote`."""
    from tenure.resources.hooks import HooksSpec

    if "hooks" not in spec:
        return 0.0
    hooks = HooksSpec.model_validate(spec["hooks"]).record(None)
    return CATCH_UP_LIMIT + (2 * hooks.promotion_ms + (hooks.demote.timeout_ms if hooks.demote else 0)) / 1000


def _commands_seconds(spec: Obj, election: str) -> float:
    """How long `runOnLeader` may hold up a handover: the old command's grace, and the new one's start."""
    from tenure.common.durations import millis
    from tenure.election.leader_command import LONGEST_START

    graces = [millis(each["grace"]) / 1000 for each in spec.get("runOnLeader", ()) if each["election"] == election]
    return max(graces) + LONGEST_START if graces else 0.0


def _called_off(group: Obj) -> int:
    return int(group["status"].get("promotion", {}).get("transfersCalledOff", 0))


def _election(group: Obj, name: str) -> Obj:
    return next((each for each in group.get("status", {}).get("elections", ()) if each["name"] == name), {})


async def _annotate(kube: "Kube", group: Obj, value: str | None) -> None:
    await kube.patch(GROUPS, group, {"metadata": {"annotations": {names.TRANSFER_ANNOTATION: value}}})
