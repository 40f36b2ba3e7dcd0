"""P4, from the watch history of pods and EndpointSlices."""

import itertools


def labelled(pods):
    return [pod for pod in pods.values() if pod["metadata"]["labels"].get("tenure.dev/role") == "leader"]


def _token(body):
    """The token for which the operator says that it wrote this. The apps' logs say whose it was."""
    return int(body["metadata"].get("annotations", {}).get("mark.tenure.dev/main", "0").partition(":")[0])


def _is_detour(body):
    """Whether the slice leads to a standby, while the holder of its token is suspected to have died."""
    pulse = body["metadata"].get("annotations", {}).get("mark.tenure.dev/main.pulse", "")
    return pulse.startswith(f"{_token(body)}:") and pulse.endswith(":suspected")


def _steps(what, route, tenures):
    newest = 0
    for (token, pod), _ in itertools.groupby(route):
        if token < newest:
            yield f"moves of {what}", f"{what} went back from token {newest} to {token}, on {pod}"
        else:
            held = tenures[token].may_be(pod) if token in tenures else min(tenures) < token < max(tenures)
            yield f"moves of {what}", not held and f"{what} went to {pod}, which did not hold token {token}"
        newest = max(newest, token)


def one_route(group, tenures):
    label = []
    for (_, before), (time, pods) in itertools.pairwise([(0, {}), *group.pods]):
        if pods != before:
            leaders = [(_token(pod), pod["metadata"]["name"]) for pod in labelled(pods)]
            yield "states of the pods", len(leaders) > 1 and f"{leaders} had the label at once, at {time:.3f}"
            label += leaders[:1]
    yield from _steps("the label", label, tenures)
    routes = {}
    for _, slices in group.slices:
        for name, body in slices.items():
            routes.setdefault(name, []).extend(
                (_token(body), endpoint["targetRef"]["name"])
                for endpoint in body.get("endpoints") or []
                if endpoint["conditions"]["ready"] and not _is_detour(body)
            )
    for route in routes.values():
        yield from _steps("the slice", route, tenures)
