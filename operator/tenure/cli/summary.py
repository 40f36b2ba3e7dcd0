"""A group's status in words and tables."""

import io
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tenure.controller.runtime.kinds import Obj

_GOOD = {"GateBypassed": "False", "Paused": "False"}  # every other condition is good when it is true
_UNBOUNDED = 4096  # the terminal wraps long lines, and a pipe gets them whole


def describe(group: Obj) -> str:
    elections = group.get("elections", ())
    tenures = [(election["name"], each) for election in elections for each in election.get("tenures", ())]
    with_data = group.get("members", ()) if "promotion" in group else ()
    parts = [
        "\n".join([_headline(group), _ensemble(group["ensemble"], group["namespace"]), *_problems(group)]),
        table(["ELECTION", "LEADER", "TOKEN", ""], map(_election, elections)),
        table(["MEMBER", "PRIORITY", "AGENT", "READY", "CAN LEAD"], map(_member, group.get("members", ()))),
        table(["MEMBER", "PHASE", "POSITION", "LAST HOOK ERROR"], map(_member_data, with_data)),
        table(["JOB", "LAST RUN", "RESULT", "ON", "MISSED"], map(_job, group.get("jobs", ()))),
        table(["TENURE OF", "TOKEN", "LEADER", "BEGAN", "GAP BEFORE", "ENDED BECAUSE"], (_tenure(*t) for t in tenures)),
    ]
    return "\n\n".join(filter(None, parts))


def lacks_a_leader(group: Obj) -> bool:
    """Whether the group has pods, and a declared election that neither a pod nor a Curator process leads."""
    declared = [each for each in group.get("elections", ()) if not each.get("runtime")]
    vacant = any("leader" not in each and "curatorLeader" not in each for each in declared)
    return vacant and bool(group.get("members")) and not group["deleting"]


def _condition(holder: Obj, kind: str) -> Obj:
    return next((each for each in holder.get("conditions", ()) if each["type"] == kind), {})


def _headline(group: Obj) -> str:
    title, elected = f"{group['namespace']}/{group['name']}", _condition(group, "LeaderElected")
    if group["deleting"]:
        return f"{title}: the group is being deleted, which takes up to its longest lease while the operator runs."
    if elected.get("status") == "False":
        return f"{title}: {elected['message']}"
    if group.get("leader"):
        doubt = f". {elected['message']}" if elected.get("status") == "Unknown" else ""
        return f"{title}: {group['leader']} leads with token {group['token']}{doubt}"
    if ready := _condition(group, "Ready"):
        return f"{title}: No pod leads: {ready['message'] if ready['status'] == 'False' else 'one is being elected.'}"
    return f"{title}: No pod leads: no operator has seen this group. Check that one runs and serves this namespace."


def _ensemble(ensemble: Obj, namespace: str) -> str:
    where = ensemble.get("namespace", namespace)
    title = f"Ensemble {'' if where == namespace else f'{where}/'}{ensemble['name']}"
    if ensemble.get("forbidden"):
        return title
    if "backend" not in ensemble:
        return f"{title}: missing"
    ready = _condition(ensemble, "Ready")
    words = ["ready" if ready.get("status") == "True" else f"not ready: {ready.get('message', 'no status yet')}"]
    words += [f"{ensemble['serving']} nodes serve"] if "serving" in ensemble else []
    words += [f"led by {ensemble['leader']}"] if "leader" in ensemble else []
    settled = _condition(ensemble, "Settled")
    if ready.get("status") == "True" and settled.get("status") == "False":
        words.append(f"not settled: {settled.get('message', '')}")
    return f"{title} ({ensemble['backend']}): {', '.join(words)}"


def _problems(group: Obj) -> list[str]:
    lines = [
        f"! {each['type']}={each['status']}: {each.get('message', '')}"
        for each in group.get("conditions", ())
        # The headline says why nobody leads, and a table which hooks fail.
        if each["type"] != "LeaderElected"
        and each.get("reason") not in ("NoLeader", "HookFailed")
        and each["status"] != _GOOD.get(each["type"], "True")
    ]
    if group.get("observedGeneration", group["generation"]) != group["generation"] and not group["deleting"]:
        lines.append("! The operator has not seen the latest spec. If that lasts, check that it runs.")
    return lines


def _election(election: Obj) -> Sequence[object]:
    note = "registered at run time" if election.get("runtime") else ""
    if "curatorLeader" in election:
        note = f"led by the Curator process {election['curatorLeader']}"
    return election["name"], election.get("leader"), election.get("token"), note


def _member(member: Obj) -> Sequence[object]:
    yes = "yes, on a preferred node" if member.get("preferred") else "yes"
    verdict = yes if member["eligible"] else f"no: {member.get('reason')}"
    ready = {True: "yes", False: "no", None: None}[member.get("ready")]
    return member["name"], member.get("priority"), member.get("agentVersion"), ready, verdict


def _member_data(member: Obj) -> Sequence[object]:
    return member["name"], member.get("phase"), member.get("position"), member.get("hookError")


def _job(job: Obj) -> Sequence[object]:
    return job["name"], job.get("lastScheduledTime"), job.get("lastResult"), job.get("lastMember"), job.get("missed", 0)


def _tenure(election: str, tenure: Obj) -> Sequence[object]:
    gap = f"{tenure['gapMs']} ms" if "gapMs" in tenure else None
    return election, tenure["token"], tenure["leader"], tenure.get("startedAt"), gap, tenure.get("endCause")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    grid = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*(Text("-" if cell is None else str(cell)) for cell in row))
    out = io.StringIO()
    Console(file=out, width=_UNBOUNDED, color_system=None).print(grid)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines()) if grid.row_count else ""
