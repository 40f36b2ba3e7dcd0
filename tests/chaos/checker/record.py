"""P5 and the fence, from the apps' reads of the shared record and their appends to it.

Every append writes a value of its own, named by its last entry. So the record is linearizable just if no two values
must each have come before the other (Gibbons and Korach). A lost write shows as a stale read after it.
"""

import math
from dataclasses import dataclass

ACCEPTED, FENCED = 204, 409


@dataclass
class Value:
    entry: str | None
    token: int
    sent: float
    stood_after: float  # it was the record's value at some instant after this
    written_by: float = math.inf  # for ever, if nobody knows that it was written
    status: int | None = None


def _values(group):
    values = {None: Value(None, 0, -math.inf, -math.inf, -math.inf)}
    for append in group.apps["append"]:
        values[append["entry"]] = Value(append["entry"], append["token"], append["time"], append["time"])
    for outcome in group.apps["appended"]:
        value = values[outcome["entry"]]
        value.status = outcome["status"]
        if value.status == ACCEPTED:
            value.written_by = outcome["time"]
    for read in group.apps["read"]:
        if value := values.get(read["entry"]):
            value.written_by = min(value.written_by, read["time"])
            value.stood_after = max(value.stood_after, read["asked"])
    return values


def _written(values):
    return sorted((value for value in values.values() if value.written_by < math.inf), key=lambda v: v.written_by)


def linearizable(group, tenures):
    """P5. Shared data promises the same on ZooKeeper."""
    values = _values(group)
    for read in group.apps["read"]:
        value = values.get(read["entry"])
        unwritten = not value or value.status == FENCED or read["time"] < value.sent
        yield "reads", unwritten and f"{read['pod']} read {read['entry']}, which had not been written"
    written = _written(values)
    for index, value in enumerate(written):
        problem = None
        for later in (written[each] for each in range(index + 1, len(written))):
            if later.written_by >= value.stood_after:
                break
            if later.stood_after > value.written_by:
                problem = f"{value.entry} still stood at {value.stood_after:.3f}, after {later.entry} replaced it"
                break
        if value.entry or problem:
            yield "writes", problem


def no_stale_writes(group, tenures):
    """No write is accepted if it was sent after a newer tenure began, or lands after a write with a newer token."""
    values = _values(group)
    first_written = {}
    for value in _written(values):
        first_written.setdefault(value.token, value.written_by)
    for value in values.values():
        if value.entry:
            late = value.sent > tenures[value.token].ended_by
            overtaken = any(token > value.token and time < value.stood_after for token, time in first_written.items())
            accepted = (late or overtaken) and value.written_by < math.inf
            what = "appends with an older token" if late else "other appends"
            yield what, accepted and f"{value.entry} was accepted with the older token {value.token}"
