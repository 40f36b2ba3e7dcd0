"""What an agent and the runner in an app's container say to each other: lines of JSON on a Unix socket.

The socket is a file in a volume of the pod, so the network cannot reach it. The runner connects, and listens nowhere.
Times are on `clock.now`, which all containers of a pod share. Readers skip fields that they do not know.

    runner: hello {version, start}      `start` is new at each start of the container
    agent:  welcome {}                  the runner may now start the app
    agent:  run {id, argv, variables, lane, token, capture, until}
    agent:  lead {id, variables, until} start the container's own command, which runs only on the leader
    agent:  extend {id, until}          all of its processes are dead by `until`
    agent:  stop {id, grace}            SIGTERM now, and SIGKILL after `grace` seconds
    agent:  exit {id, reason}           stop the container's command and exit, so that the kubelet restarts it
    runner: ended {id, status, error, stdout, tail}
"""

VERSION = 1
RUNNER_VOLUME = "/.tenure"  # where a pod's containers find the runner and the sockets
MAX_MESSAGE = 1 << 20  # bytes
KEPT_OUTPUT = 4096  # how many of the last bytes that a command printed are reported
MAX_OUTPUT = 8 << 20  # a command whose output is captured is killed when it has printed more bytes than this
EXPIRED = "was still running at its deadline"  # an `error`


def socket_name(container: str) -> str:
    return f"{container}.sock"
