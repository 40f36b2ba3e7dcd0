"""Which slices may lead to a standby, and how the last release reads their marks."""

import json
import subprocess
import sys

from tenure.controller.groups.routing import marks, services, slices
from tenure.controller.groups.routing.core import NO_PULSE, Mark, Pulse
from tenure.controller.runtime.owned import adopted
from tests.support.objects import HTTP, group, member_pod, service
from tests.support.release import release_environment

READ_MARK = """
import json, sys
from tenure.controller.groups.objects import mark_of
print(mark_of(json.loads(sys.argv[1]), "main"))
"""


def may_detour(app, users_service=None, standby=None):
    own = adopted(services.leader_services(app)[0], app)
    own["spec"] |= {"ipFamilies": ["IPv4"]}
    leader, standby = member_pod("a", app), standby or member_pod("b", app, ips=["10.0.0.2"])
    targets = services.targets(app, [users_service or own], [])
    return [target.kind.kind for target in targets if slices.can_stand_by(app, target, standby, leader)]


def test_only_a_slice_whose_every_port_is_a_gate_of_the_standby_may_detour():
    app = group()
    assert may_detour(app) == may_detour(app, service()) == ["EndpointSlice"]
    assert may_detour(group(gate="None")) == may_detour(app, service(target=8080)) == []
    mixed = service()
    mixed["spec"]["ports"].append({"name": "direct", "port": 81, "protocol": "TCP", "targetPort": 8081})
    assert may_detour(app, mixed) == []
    assert may_detour(app, standby=member_pod("b", app, phase="Failed")) == []
    assert may_detour(app, standby=member_pod("b", group(ports=[HTTP | {"gatePort": 5000}]))) == []


def test_the_last_release_reads_a_detours_mark_and_a_pulse_that_it_leaves_behind_counts_for_nothing():
    written = marks.annotations("main", Mark(7, False)) | marks.pulse_annotations("main", 7, Pulse(30, True))
    body = {"metadata": {"annotations": written}}
    command = [sys.executable, "-c", READ_MARK, json.dumps(body)]
    assert subprocess.check_output(command, env=release_environment(), text=True) == "Mark(token=7, ended=False)\n"
    assert marks.pulse_of(body, "main") == Pulse(30, True)
    for later in ("7:ended", "8:leading"):
        written["mark.tenure.dev/main"] = later
        assert marks.pulse_of(body, "main") == NO_PULSE
