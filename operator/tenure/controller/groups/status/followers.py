"""Which pods get the label `follower` in a group with hooks. No I/O.

The answer comes from status and not from the store. Operator replicas share one status, so two that hear from the store
at different times do not take turns to add and remove the label.
"""

from tenure.common import names
from tenure.controller.groups import objects
from tenure.controller.groups.members import MemberPod
from tenure.controller.runtime.kinds import Obj
from tenure.election.promotion.records import EMPTY


def is_follower(group: Obj, election: str, pod: MemberPod) -> bool:
    """Whether a member that does not lead may serve reads."""
    hooks = objects.spec_of(group).hooks
    if election != names.DEFAULT_ELECTION or not (hooks and hooks.follow):
        return True
    status, is_labelled = group.get("status", {}), pod.labels.get(names.role_label(election)) == names.FOLLOWER
    if "promotion" not in status:  # an operator that knows no hooks wrote it, and would put the label back
        return is_labelled
    entry: Obj = next((each for each in status.get("members", ()) if each.get("uid") == pod.uid), {})
    if not entry or entry.get("position") == str(EMPTY):
        return False
    route = objects.route_in_status(group, election)
    # While nobody leads, reads go on from the followers of the last leader.
    followed = entry.get("followedToken", 0)
    return followed >= route.token if route.pod else is_labelled or followed > route.token
