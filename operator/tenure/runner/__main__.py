"""`python -m tenure.runner SOCKET always|leader COMMAND...`"""

import os
import sys

from tenure.common.runner_protocol import ON_LEADER
from tenure.runner.container import Runner
from tenure.runner.launcher import restored
from tenure.runner.processes import set_title
from tenure.runner.tree import CannotRun


def given_environment() -> dict[str, str]:
    """The variables that this process was started with. Python adds LC_CTYPE to its own."""
    if sys.platform != "linux":
        return dict(os.environ)
    with open("/proc/self/environ", "rb") as file:
        entries = [os.fsdecode(restored(entry)).partition("=") for entry in file.read().split(b"\0")]
    return {name: value for name, _, value in entries if name}


def main() -> int:
    path, mode, *command = sys.argv[1:]
    # The command may hold a password that the app hides once it runs. And `pgrep -f APP` should find the app alone.
    set_title(b"tenure-runner")
    try:
        return Runner(path, command, given_environment(), on_leader=mode == ON_LEADER).run()
    except CannotRun as error:
        print(f"tenure: {error}", file=sys.stderr)
        return error.status


if __name__ == "__main__":
    sys.exit(main())
