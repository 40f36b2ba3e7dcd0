"""Checks P1, P2 and P4 on what a scenario left behind: watch histories, and the apps' logs of what they served.

A group's status names each tenure's token and holder. Whatever follows the leader (the requests served, the
label, each EndpointSlice but for its detours) must pass through those tenures in order. A tenure too short to reach the
status shows as a skipped token, and may have been anybody's.
"""

import itertools
import math

from tenure.common import names

# After a store's data is lost, tokens start again from the clock. Such a leap is not a count of tenures.
_LEAP = 100


def violations(groups, pods, slices, served):
    """One sentence for each broken promise. The first three are lists of `Moment`s."""
    found = list(_two_labels(pods))
    for (group, election), seen in _statuses(groups).items():
        problems = list(_token_faults(seen))
        tenures = _tenures(seen)
        if fault := _out_of_order(_gated(groups, served, group, election), tenures):
            problems.append(f"P1: {fault[1]} served a request at {fault[0]:.3f}, outside its tenures")
        if fault := _out_of_order(_labelled(pods, group, election), tenures):
            problems.append(f"P4: the label went to {fault[1]}, which held no newer token")
        for name, route in _routes(slices, pods, names.leader_service(group, election)).items():
            if fault := _out_of_order(route, tenures):
                problems.append(f"P4: the slice {name} went to {fault[1]}, which held no newer token")
        found += [f"{problem} ({group}/{election}: {[tenure[:2] for tenure in tenures]})" for problem in problems]
    return found


def _statuses(groups):
    """{(group, election): [(time, token, holder or None)]}, for each election of each group that was ever seen."""
    seen = {}
    for moment in groups:
        for name, group in moment.objects.items():
            seen.setdefault((name, names.DEFAULT_ELECTION), [])
            for election in group.get("status", {}).get("elections", []):
                if election.get("token"):
                    entry = (moment.time, int(election["token"]), election.get("leader") or None)
                    seen.setdefault((name, election["name"]), []).append(entry)
    return seen


def _token_faults(seen):
    changes = [change for change, _ in itertools.groupby(entry[1:] for entry in seen)]
    held = {}
    for token, holder in changes:
        if holder and token in held:
            yield f"P2: token {token} was held by {held[token]}, and again by {holder}"
        if holder:
            held[token] = holder
    for (before, _), (after, _) in itertools.pairwise(changes):
        if after < before:
            yield f"P2: the token fell from {before} to {after}"


def _tenures(seen):
    """[(token, holder or None if unknown, a time by which a later tenure had begun)], oldest first."""
    holders = dict.fromkeys(sorted({token for _, token, _ in seen}))
    for before, after in itertools.pairwise(list(holders)):
        holders |= dict.fromkeys(range(before + 1, after) if after - before < _LEAP else [before + 1])
    began = {}
    for time, token, holder in seen:
        if holder:
            holders[token] = holder
            began.setdefault(token, time)
    return [
        (token, holders[token], min((time for later, time in began.items() if later > token), default=math.inf))
        for token in sorted(holders)
    ]


def _out_of_order(steps, tenures):
    """The first (time, pod) that fits no tenure from the previous step's on. A time of 0 is not held to the clock."""
    remaining = iter(tenures)
    current, over = None, 0
    for time, pod in steps:
        while current != pod or time > over:
            if not (tenure := next(remaining, None)):
                return time, pod
            current, over = tenure[1] or pod, tenure[2]


def _gated(groups, served, group, election):
    """The requests that an election's gates passed. An app port that two elections share proves nothing."""
    users = {}
    for moment in groups:
        for port in moment.objects.get(group, {}).get("spec", {}).get("ports", []):
            target = port.get("targetPort", port["port"])
            target = {"http": 8080, "admin": 8081}.get(target, target)
            users.setdefault(target, set()).add(port.get("election", names.DEFAULT_ELECTION))
    return sorted(
        (entry["time"], entry["pod"])
        for entry in served
        if entry["group"] == group and entry["via_agent"] and entry["method"] == "GET"
        if users.get(entry["port"]) == {election}
    )


def _leaders(moment):
    """{(group, role label): the pods that have it as `leader`}"""
    leaders = {}
    for name, pod in moment.objects.items():
        labels = pod["metadata"].get("labels", {})
        for key, value in labels.items():
            if value == names.LEADER and key.startswith(("tenure.dev/role", "role.tenure.dev/")):
                leaders.setdefault((labels.get(names.GROUP_LABEL), key), []).append(name)
    return leaders


def _two_labels(pods):
    clashes = (
        f"P4: {' and '.join(sorted(holders))} had {label}=leader at once"
        for moment in pods
        for (_, label), holders in _leaders(moment).items()
        if len(holders) > 1
    )
    return dict.fromkeys(clashes)


def _labelled(pods, group, election):
    return [(0, pod) for moment in pods for pod in _leaders(moment).get((group, names.role_label(election)), [])]


def is_detour(endpoint_slice):
    """Whether a slice is marked as leading to a standby, while the leader of its token is suspected to have died."""
    marks = endpoint_slice["metadata"].get("annotations", {})
    return any(
        pulse.endswith(":suspected") and marks.get(name.removesuffix(".pulse")) == pulse.split(":")[0] + ":leading"
        for name, pulse in marks.items()
    )


def _routes(slices, pods, service):
    """{slice: [(0, pod)]} for the slices of one Service."""
    owners = {pod.get("status", {}).get("podIP"): name for moment in pods for name, pod in moment.objects.items()}
    routes = {}
    for moment in slices:
        for name, body in moment.objects.items():
            if body["metadata"].get("labels", {}).get("kubernetes.io/service-name") == service and not is_detour(body):
                for endpoint in body.get("endpoints") or []:
                    if endpoint.get("conditions", {}).get("ready") is False:
                        continue  # a former leader that drains gets no new connections
                    pod = endpoint.get("targetRef", {}).get("name") or owners.get(endpoint["addresses"][0])
                    routes.setdefault(name, []).append((0, pod))
    return routes
