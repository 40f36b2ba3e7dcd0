"""A container whose command runs only on the leader."""

from pydantic import Field

from tenure.common import names
from tenure.resources.fields import DNS_LABEL, ElectionName, Model, duration


class RunOnLeaderSpec(Model):
    container: str = Field(max_length=63, pattern=DNS_LABEL)
    """The container's name. It needs a `command`."""
    election: ElectionName = names.DEFAULT_ELECTION
    """Whose leader runs it."""
    grace: str = duration("10s", "0s", "1h")
    """In a planned handover, how long the `preStop` hook and the command together get before SIGKILL."""
