"""`spec.placement`: where a group's leaders should sit."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from tenure.common.durations import millis
from tenure.resources.fields import Model, duration, rule, rules

_LABEL_NAME = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_KEYS = rule(
    f"self.all(k, k.matches('^([a-z0-9][-a-z0-9.]*/)?{_LABEL_NAME}$'))",
    "each key must be the name of a Node's label, such as topology.kubernetes.io/zone",
)

LabelValue = Annotated[str, Field(max_length=63, pattern=f"^({_LABEL_NAME})?$")]


class PlacementSpec(Model):
    prefer_nodes: dict[str, LabelValue] = Field(default={}, max_length=8, json_schema_extra=rules(_KEYS))
    """Among members of one priority, those on a Node with all these labels are preferred. The others can still lead."""
    rebalance_after: str | None = duration(None, "1s", "24h")
    """Hand over to a member that has been better than the leader for this long. By default never."""

    @property
    def rebalance_after_ms(self) -> int | None:
        return millis(self.rebalance_after) if self.rebalance_after else None

    def prefers(self, node_labels: Mapping[str, str]) -> bool:
        return bool(self.prefer_nodes) and self.prefer_nodes.items() <= node_labels.items()
