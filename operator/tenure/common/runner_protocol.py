"""How the runner is started in an app's container, and what it and the agent say to each other.

They exchange lines of JSON on a Unix socket. That is a file in a volume of the pod, so the network cannot reach it.
The runner connects, and listens nowhere. Times are on `clock.now`, which all containers of a pod share. Readers skip
fields and types that they do not know.

    runner: hello {version, start}          `start` is new at each start of the container
    agent:  welcome {}                      the runner may now start the app
    agent:  run {id, argv, variables, lane, token, capture, expand, stop_at, kill_at}
    agent:  lead {id, variables, stop_at, kill_at}      start the container's command, which runs only on the leader
    agent:  extend {id, stop_at, kill_at}   new times for SIGTERM and SIGKILL
    agent:  stop {id, grace, signal}        that signal now, and SIGKILL after `grace` seconds
    agent:  expect_exit {id}                do not exit if that command does
    agent:  exit {id, reason}               exit once that command has ended, for the kubelet to restart the container
    agent:  terminating {}                  the pod is being deleted
    runner: ended {id, status, error, stdout, tail}     sent once the command's processes are dead
"""

import re
from collections.abc import Mapping

VERSION = 1
MAX_MESSAGE = 1 << 20  # bytes
KEPT_OUTPUT = 4096  # how many of the last bytes that a command printed are reported
MAX_OUTPUT = 8 << 20  # a command whose output is captured is killed when it has printed more bytes than this
EXPIRED = "was still running at its deadline"  # an `error`

RUNNER_VOLUME = "/.tenure"  # where a pod's containers find the runner and the sockets
LAUNCHER, LOADER, INTERPRETER, LIBRARIES = "bin/launch", "bin/tenure-runner", "bin/python", "lib"  # in that volume
ALWAYS, ON_LEADER = "always", "leader"  # when the container's own command runs

# If no later deadline comes, SIGTERM and SIGKILL come this long before it, as shares of the time that it granted.
_TERM_SHARE, _KILL_SHARE = 0.3, 0.12
_LONGEST_KILL_MARGIN = 1.0


def socket_name(container: str) -> str:
    return f"{container}.sock"


def runner_command(volume: str, container: str, mode: str) -> list[str]:
    """What goes in front of a container's `command`."""
    loader = [f"{volume}/{LOADER}", "--inhibit-cache", "--library-path", f"{volume}/{LIBRARIES}"]
    python = [f"{volume}/{INTERPRETER}", "-I", "-S", "-X", "utf8", "-m", "tenure.runner"]
    return [f"{volume}/{LAUNCHER}", *loader, *python, f"{volume}/{socket_name(container)}", mode]


def expanded(argument: str, variables: Mapping[str, str]) -> str:
    """As the kubelet treats a container's command: `$(NAME)` is that variable if there is one, and `$$` is `$`."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else variables.get(m[1], m[0]), argument)


def stop_times(deadline: float, granted: float) -> tuple[float, float]:
    """When to send SIGTERM and SIGKILL, for processes to be dead at a `deadline` that was `granted` seconds away."""
    return deadline - _TERM_SHARE * granted, deadline - min(_KILL_SHARE * granted, _LONGEST_KILL_MARGIN)
