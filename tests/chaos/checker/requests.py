"""What the gate promises of each request, also of one on a kept connection that has moved to another leader."""

from collections import Counter


def once_and_with_their_token(group, tenures):
    for name, count in Counter(request["name"] for request in group.apps["request"]).items():
        yield "requests", count > 1 and f"the request {name} reached an app {count} times"
    for request in group.apps["request"]:
        if request["parsed"]:
            yield (
                "tokens",
                not _has_its_token(request, tenures) and f"{request} has no token of a tenure that served it",
            )


def _has_its_token(request, tenures):
    if len(request["tokens"]) != 1:
        return False
    if (token := request["tokens"][0]) not in tenures:
        # Too short a tenure for anybody else to hear of: the run ended first, or it lies in a gap between two tokens.
        below = [tenure for tenure in tenures.values() if tenure.token < token]
        return token > max(tenures) or bool(below and not below[-1].holders)
    tenure = tenures[token]
    in_time = tenure.began_after <= request["time"] and request["sent"] <= tenure.ended_by
    return in_time and tenure.may_be(request["pod"])
