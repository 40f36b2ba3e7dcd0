"""Durations on the command line."""

import re

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "": 1}
_PART = r"(\d+(?:\.\d+)?) ?(ms|s|m|$)"


def seconds(text: str) -> float:
    """From `2s`, `1500ms`, `1m30s`, or a bare number of seconds."""
    cleaned = text.strip().lower()
    if not re.fullmatch(f"(?:{_PART})+", cleaned):
        raise ValueError(f"{text!r} is not a duration such as 2s, 1500ms or 1m30s")
    return sum(float(count) * _UNITS[unit] for count, unit in re.findall(_PART, cleaned))
