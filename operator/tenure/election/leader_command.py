"""What an agent is told about a container whose command runs only on the leader."""

from tenure.common.names import DEFAULT_ELECTION
from tenure.election.records import Health, Part

DEFAULT_GRACE_MS = 10_000
LONGEST_START = 600.0  # for `postStart`, and for the command to come up once its start-up probe has passed
READY_PATH = "/v1/ready/"  # on the status port, followed by the container's name


class Handler(Part, frozen=True, kw_only=True, omit_defaults=True):
    """The action of a container's probe or lifecycle hook: a command, a request or a sleep."""

    command: tuple[str, ...] = ()
    request: Health | None = None  # its timing is not used
    sleep_ms: int = 0


class Probe(Part, frozen=True, kw_only=True):
    handler: Handler
    initial_delay_ms: int = 0
    period_ms: int = 10_000
    timeout_ms: int = 1000
    success_threshold: int = 1
    failure_threshold: int = 3


class LeaderCommand(Part, frozen=True, kw_only=True, omit_defaults=True):
    container: str
    election: str = DEFAULT_ELECTION
    grace_ms: int = DEFAULT_GRACE_MS
    ports: tuple[int, ...] = ()  # the app's ports to which the election's traffic goes, if this command may serve them
    foreign_ports: tuple[int, ...] = ()  # those that are known to be another container's
    stop_signal: str = "SIGTERM"
    # The container's own, which the agent runs in the kubelet's place, afresh in each tenure.
    startup: Probe | None = None
    liveness: Probe | None = None
    readiness: Probe | None = None
    post_start: Handler | None = None
    pre_stop: Handler | None = None
