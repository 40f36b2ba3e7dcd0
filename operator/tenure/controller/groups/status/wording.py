"""Lists of names and reasons, for the messages of conditions."""

from collections.abc import Mapping, Sequence

MAX_NAMED = 10


def by_reason(reasons: Mapping[str, str]) -> str:
    each = dict.fromkeys(reasons.values())
    return "; ".join(f"{listed([name for name in reasons if reasons[name] == why])}: {why}" for why in each)


def listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - MAX_NAMED} more" if len(items) > MAX_NAMED else ""
    return ", ".join(items[:MAX_NAMED]) + more
