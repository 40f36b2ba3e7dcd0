"""How a `Mark` is stored: one annotation for each election, such as `mark.tenure.dev/main: 7:leading`. No I/O.

A slice's `Pulse` has another, such as `mark.tenure.dev/main.pulse: 7:120:suspected`. It names its token, because
release 0.1.0 leaves it in place when it writes a later mark.
"""

import re

from tenure.common import names
from tenure.controller.groups.routing.core import NO_PULSE, Mark, Pulse
from tenure.controller.runtime import kinds
from tenure.controller.runtime.kinds import Obj

# The format has an annotation of its own, because release 0.1.0 reads any other value of a mark as no mark at all.
# That release writes format 1 without saying so. No election has a dot in its name.
FORMAT_ANNOTATION, FORMAT = names.MARK_PREFIX + "format.version", "1"

_VALUE = re.compile(r"([0-9]{1,19}):(leading|ended)")
_PULSE = re.compile(r"([0-9]{1,19}):([0-9]{1,19}):(renewed|suspected)")
_AHEAD_OF_ALL = Mark(10**19)


def is_readable(obj: Obj) -> bool:
    return kinds.annotations(obj).get(FORMAT_ANNOTATION, FORMAT) == FORMAT


def mark_of(obj: Obj, election: str) -> Mark:
    """A mark in a newer format counts as ahead of every route, so that this release never turns it back."""
    if not is_readable(obj):
        return _AHEAD_OF_ALL
    found = _VALUE.fullmatch(kinds.annotations(obj).get(names.MARK_PREFIX + election, ""))
    return Mark(int(found[1]), found[2] == "ended") if found else Mark()


def annotations(election: str, mark: Mark) -> dict[str, str]:
    state = "ended" if mark.ended else "leading"
    return {names.MARK_PREFIX + election: f"{mark.token}:{state}", FORMAT_ANNOTATION: FORMAT}


def pulse_of(obj: Obj, election: str) -> Pulse:
    found = _PULSE.fullmatch(kinds.annotations(obj).get(f"{names.MARK_PREFIX}{election}.pulse", ""))
    if found and mark_of(obj, election) == Mark(int(found[1]), ended=False):
        return Pulse(int(found[2]), found[3] == "suspected")
    return NO_PULSE


def pulse_annotations(election: str, token: int, pulse: Pulse) -> dict[str, str]:
    state = "suspected" if pulse.suspected else "renewed"
    return {f"{names.MARK_PREFIX}{election}.pulse": f"{token}:{pulse.renewals}:{state}"}
