"""Changing the installed chart for the length of one test."""

import contextlib
import json

from tests.e2e.support.cluster import OPERATOR_NAMESPACE

RELEASE = ("tenure", "--namespace", OPERATOR_NAMESPACE)


@contextlib.contextmanager
def reinstalling(cluster, directory):
    """Gives a function that installs a chart with changes to the present values, which come back at the end.

    Its `without` names the values that an older chart would refuse.
    """
    values = directory / "values.json"
    present = json.loads(cluster.helm("get", "values", *RELEASE, "--output", "json").stdout)

    def install(*changes, chart="charts/tenure", without=()):
        values.write_text(json.dumps({name: value for name, value in present.items() if name not in without}))
        flags = ("--install", "--force-conflicts", "--wait", "--values", values, *(f"--set={c}" for c in changes))
        cluster.helm("upgrade", *RELEASE, chart, *flags)
        cluster.wait_for_operator()

    try:
        yield install
    finally:
        install()
