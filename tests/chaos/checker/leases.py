"""P1, P2 and P3. Like every check, each yields (what it looked at, None or what was wrong with it)."""

import itertools

LONGEST_DRAIN = 4  # the default drainTimeout, and a lease for a timer that fires late


def one_holder(group, tenures):
    """P1: every promise to an app runs out before anybody hears of a newer tenure."""
    for tenure in tenures.values():
        if tenure.held_until > 0 and tenure.ended_by < float("inf"):
            overlap = tenure.held_until - tenure.ended_by
            problem = f"token {tenure.token} was held for {overlap:.3f} s after a newer one, at {tenure.ended_by:.3f}"
            yield "changes of tenure", overlap > 0 and problem


def tokens_rise(group, tenures):
    """P2: a token has one holder, and comes back neither to an app nor to the status."""
    for tenure in tenures.values():
        if tenure.holders:
            yield "tenures", len(tenure.holders) > 1 and f"token {tenure.token} was held by {sorted(tenure.holders)}"
        else:
            yield "tenures too short to be seen", None
    for answer in group.apps["answer"]:
        if answer["isLeader"]:
            tenure = tenures[answer["token"]]
            resumed = answer["asked"] > min(tenure.given_up_by, tenure.ended_by)
            yield "promises to apps", resumed and f"token {tenure.token} led again at {answer['asked']:.3f}"
    tokens = [token for token, _ in itertools.groupby(status.get("token", 0) for _, status in group.statuses)]
    for before, after in itertools.pairwise(tokens):
        yield "tokens in status", after < before and f"the status went from token {before} to {after}"


def _could_hold(tenures, pod, start, end, new=False):
    """Whether the pod may have held the lease at some instant of that period.

    A member that is handing over tells its app no while it drains open connections, but takes no `new` one.
    """
    grace = 0 if new else LONGEST_DRAIN
    return any(
        tenure.began_after <= end and start <= min(tenure.ended_by, tenure.given_up_by + grace)
        for tenure in tenures.values()
        if tenure.may_be(pod)
    )


def _answers(group):
    return [result for result in group.clients if not result["error"]]


def gate_shuts(group, tenures):
    """P3: a gate read each request between its sending and its logging, and each reply between that and its arrival."""
    logged = {}
    for request in group.apps["request"]:
        pod, sent = request["pod"], request["sent"]
        logged[pod, sent] = request["time"]
        held = _could_hold(tenures, pod, sent, request["time"], new=not request["kept"])
        yield "requests", not held and f"{pod} got the request sent at {sent:.3f} without the lease"
    for answer in _answers(group):
        pod, sent = answer["pod"], answer["sent"]
        if (pod, sent) not in logged:
            yield "replies", f"{pod} replied to the request sent at {sent:.3f}, which is not in its log"
        else:
            held = _could_hold(tenures, pod, logged[pod, sent], answer["time"])
            yield "replies", not held and f"{pod} replied at {logged[pod, sent]:.3f} without the lease"


def no_stale_answers(group, tenures):
    """No older leader answers a request that was sent after a newer tenure began."""
    for answer in _answers(group):
        held = _could_hold(tenures, answer["pod"], answer["sent"], answer["time"])
        yield "answers", not held and f"{answer['pod']} was deposed, and answered one sent at {answer['sent']:.3f}"
