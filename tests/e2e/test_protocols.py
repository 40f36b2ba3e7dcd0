"""Ports with `appProtocol`, from the group's spec to the app's requests."""

import pytest

from tests.e2e.support import handovers, stock
from tests.e2e.support.world import HTTP


def test_kept_connections_fail_no_request_in_transfers_and_a_deletion(world):
    leader = world.start(replicas=2, ports=[HTTP | {"appProtocol": "http"}])
    world.service("mine")
    handovers.candidates(world, 2)
    assert world.kube.get("Service", "app-leader")["spec"]["ports"][0]["appProtocol"] == "http"
    world.load(*handovers.SERVICES).settled(leader.pod).stop()  # until every node has both routes

    load = world.load(*handovers.SERVICES, keep_alive=True, path="/kept/{sent}").settled(leader.pod)
    tenures = {(leader.pod, str(leader.token))}
    for change in (handovers.transfer, handovers.transfer, handovers.delete):
        leader = change(world, leader)
        tenures.add((leader.pod, str(leader.token)))
        load.settled(leader.pod)

    assert load.stop().failures() == []
    served = [entry for entry in world.served() if entry["path"].startswith("/kept/")]
    assert len(served) == len(load.answers()), "each request should have reached an app once"
    assert {(entry["pod"], entry["headers"]["Tenure-Token"]) for entry in served} == tenures


@pytest.mark.extended
@pytest.mark.disruptive
def test_stock_clients_with_no_retries_fail_no_request_in_any_planned_handover(world):
    # The drain may outlast the clients' timeout, so a busy connection that held it up would fail other requests.
    world.group(ports=stock.PORTS, drainTimeout="15s")
    with stock.Stock(world) as programs:
        programs.start_servers()
        world.service("mine", ports=stock.SERVICE_PORTS)
        handovers.candidates(world)
        leader = world.leader()
        programs.start_clients(*handovers.SERVICES)
        programs.reach(leader.pod)

        tenures = {(leader.pod, str(leader.token))}
        changes = [handovers.transfer] * 20 + [handovers.delete, handovers.drain, handovers.restart]
        for number, change in enumerate(changes):
            if number == 10:
                programs.add_slow_requests()
            handovers.candidates(world)
            leader = change(world, leader)
            tenures.add((leader.pod, str(leader.token)))
            programs.reach(leader.pod)
        report = programs.stop_clients()
        runs, tokens = programs.runs()

    print(report)
    assert report["failures"] == []
    assert len(report["answers"]) == 7 * len(handovers.SERVICES) and all(report["answers"].values())
    assert [name for name, count in runs.items() if count > 1] == []
    assert tokens == tenures
    # Each handover ends a WebSocket. One that is opened again through a pod that is leaving ends with that pod too.
    assert all(len(changes) <= report["closed_sockets"][name] <= len(changes) + 3 for name in handovers.SERVICES)
