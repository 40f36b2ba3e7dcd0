"""Traffic through real agents, while leaders stay or hand over as planned. The tests share one group."""

import hashlib
import json
import random
import socket
import ssl
import struct
import threading
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from tenure.agent.gate.core.frames import FrameKind
from tenure.agent.gate.sockets import EVENTS_PER_TURN
from tenure.common import tls
from tests.support.agents import BANNER_GATE, FORWARD, GATE, JOBS_GATE, Group
from tests.support.credentials import new_ca, write_credentials
from tests.support.raft import RaftCluster
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def ensemble(tmp_path_factory):
    with RaftCluster(tmp_path_factory.mktemp("raft"), size=1, tls=True) as ensemble:
        yield ensemble


@pytest.fixture(scope="module")
def running(ensemble, tmp_path_factory):
    with Group(ensemble, tmp_path_factory.mktemp("group"), drain_timeout_ms=60_000) as group:
        yield group.start()


@pytest.fixture
def group(running):
    running.lead(running.agents[0])
    yield running
    for agent in running.agents:
        wait_for(lambda agent=agent: agent.gauge("open_connections") == 0, f"{agent.name} to forget its connections")


@pytest.fixture(params=["leader", "follower"])
def entry(request, group):
    """The agent that the client dials."""
    return group.agents[request.param == "follower"]


def test_each_port_reaches_its_own_elections_leader_from_every_member(group):
    assert [agent.ask() for agent in group.agents] == ["a"] * 3
    assert [agent.ask(port=JOBS_GATE) for agent in group.agents] == ["c"] * 3
    assert group.agents[1].metric("connections_total", port="jobs", outcome="forwarded") == 1


def test_the_app_is_dialled_on_the_members_address(group, entry):
    assert entry.ask("peer") == group.agents[0].address


def test_the_server_may_speak_first_and_sees_the_clients_address(entry):
    with entry.connect(BANNER_GATE) as client:
        host, port = client.sock.getsockname()
        assert client.line() == f"a PROXY TCP4 {host} {entry.address} {port} {BANNER_GATE}"


@pytest.mark.parametrize("size", [0, 5_000_000])
def test_the_answer_comes_after_the_client_has_half_closed(entry, size):
    data = random.Random(1).randbytes(size)
    with entry.connect() as client:
        client.sock.sendall(b"digest\n" + data)
        client.sock.shutdown(socket.SHUT_WR)
        assert (client.line(), client.line()) == (hashlib.sha256(data).hexdigest(), "")


def test_the_client_may_go_on_after_the_app_has_half_closed(group, entry):
    with entry.connect() as client:
        assert client.ask("bye") == ""
        client.send(f"postscript {entry.name}")
        wait_for(lambda: f"postscript {entry.name}" in group.agents[0].app.heard, "the app to hear it")


def test_a_slow_client_slows_the_app_and_loses_nothing(group, entry):
    app, seen = group.agents[0].app, []
    before = app.flooded
    with entry.connect() as client:
        client.send("flood")
        wait_for(lambda: seen.append(app.flooded) or seen[-10:] == [app.flooded] * 10 != [before] * 10, "a stall")
        sent = app.flooded - before
        assert sent < 64 * 2**20
        assert client.lines.read(sent + 2**20) == bytes(sent + 2**20)


def test_a_slow_app_slows_the_client(group, entry):
    with entry.connect() as client:
        client.send("deaf")
        client.sock.settimeout(0.3)
        with pytest.raises(TimeoutError):
            for _ in range(128):
                client.sock.sendall(bytes(2**20))
        group.agents[0].app.listen_again()


def test_a_crowd_that_speaks_all_at_once_is_served_in_full(group):
    a = group.agents[0]
    with ExitStack() as stack:
        clients = [stack.enter_context(a.connect()) for _ in range(3 * EVENTS_PER_TURN)]
        wait_for(lambda: a.gauge("open_connections") == len(clients) and not a.gauge("held_connections"), "all")
        a.signal("SIGSTOP")
        try:
            for client in clients:
                client.send("who")
                client.sock.shutdown(socket.SHUT_WR)
        finally:
            a.signal("SIGCONT")
        assert {client.lines.read() for client in clients} == {b"a\n"}


def test_forwarded_connections_share_links_and_never_each_others_bytes(group):
    a, b, _ = group.agents

    def links():
        """Those that were closed lately count too."""
        to_leader = f"{socket.inet_aton(a.address)[::-1].hex()}:{FORWARD:04x}".upper()
        return {
            line.split()[1] for line in Path("/proc/net/tcp").read_text().splitlines() if line.split()[2] == to_leader
        }

    before = links()
    for size in range(30):
        with b.connect() as client:
            client.sock.sendall(b"digest\n" + bytes(size))
            client.sock.shutdown(socket.SHUT_WR)
            assert client.lines.read().decode() == hashlib.sha256(bytes(size)).hexdigest() + "\n"
        assert b.gauge("open_connections") == 0
    assert len(links() - before) < 15


@pytest.mark.parametrize("closes_first", ["client", "app"])
def test_concurrent_connections_to_the_app_share_a_few_source_ports(group, closes_first):
    def source_port(_):
        with group.agents[0].connect() as client:
            port = client.ask("source port")
            if closes_first == "app":
                client.send("bye")
            else:
                client.sock.shutdown(socket.SHUT_WR)
            assert client.line() == ""
            return int(port)

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(source_port, range(400)))) < 40


def test_an_apps_reset_reaches_the_client_as_a_reset_after_its_last_bytes(entry):
    with entry.connect() as client:
        assert client.ask("abort") == "a"
        with pytest.raises(ConnectionResetError):
            client.line()


def test_a_slow_client_gets_all_of_an_answer_that_was_sent_before_a_handover(group, entry):
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        sock.settimeout(20)
        sock.connect((entry.address, GATE))
        sock.sendall(b"zeros 12000\n")
        assert sock.recv(1) == b"\0"
        group.lead(group.agents[2])
        with sock.makefile("rb") as rest:
            assert rest.read(11999) == bytes(11999)


def test_tls_passes_through(group, entry):
    with entry.connect() as client:
        group.agents[0].app.tls = tls.Credentials(group.credentials).server()
        assert client.ask("starttls") == "go"
        with tls.Credentials(group.credentials).client().wrap_socket(client.sock.dup()) as secure:
            secure.sendall(b"who\n")
            assert secure.recv(100) == b"a\n"


def test_a_handover_moves_unused_connections_resets_idle_ones_and_waits_for_busy_ones(group, entry):
    a, _, c = group.agents
    with entry.connect() as unused, entry.connect() as idle, entry.connect() as busy:
        assert idle.ask() == "a"
        busy.send(f"wait {entry.name}")
        wait_for(lambda: f"wait {entry.name}" in a.app.heard, "the request to reach the app")
        group.begin_transfer(c)
        with pytest.raises(ConnectionResetError):
            idle.line()
        with entry.connect() as new:
            new.send("who")
            wait_for(lambda: entry.gauge("held_connections") == 2, "both to be held")
            assert a.gauge("leader")
            a.app.listen_again()
            assert busy.line() == "a"
            with pytest.raises(ConnectionResetError):
                busy.line()
            assert (new.line(), unused.ask()) == ("c", "c")


def test_a_connection_that_outlasts_the_drain_is_reset_before_the_successor_serves(group, entry):
    a, _, c = group.agents
    group.configure(drain_timeout_ms=100)
    try:
        with entry.connect() as busy:
            busy.send(f"wait for ever {entry.name}")
            wait_for(lambda: f"wait for ever {entry.name}" in a.app.heard, "the request to reach the app")
            group.lead(c)
            assert a.gauge("open_connections") == 0
            with pytest.raises(ConnectionResetError):
                busy.line()
    finally:
        a.app.listen_again()
        group.configure(drain_timeout_ms=60_000)


def test_through_many_transfers_each_request_is_answered_and_reaches_one_app_once(group):
    done = threading.Event()

    def keep_asking(agent):
        answers = {}
        while not done.wait(0.002) and len(answers) < 2000:
            request = f"who {agent.name} {threading.get_ident()} {len(answers)}"
            answers[request] = agent.ask(request)
        return answers

    with ThreadPoolExecutor(6) as pool:
        clients = [pool.submit(keep_asking, agent) for agent in group.agents * 2]
        try:
            for agent in group.agents[::-1] * 3:
                group.lead(agent)
        finally:
            done.set()
    answered = sorted(item for client in clients for item in client.result().items())
    heard = sorted((line, agent.name) for agent in group.agents for line in agent.app.heard if line.startswith("who "))
    assert answered == heard
    assert {name for _, name in heard} == {"a", "b", "c"}


def forward_to(group, agent, credentials, preamble=None, /, **changes):
    """The kind of the first frame that a member's preamble gets, or None if the link is closed."""
    hello = {"group": group.keys.prefix, "election": "main", "port": "line", "uid": agent.name}
    hello = preamble or json.dumps(hello | {"token": int(agent.gauge("token"))} | changes).encode()
    with ExitStack() as stack:
        link = stack.enter_context(socket.create_connection((agent.address, FORWARD), 20))
        try:
            if credentials:
                link = stack.enter_context(tls.Credentials(credentials).client().wrap_socket(link))
            link.sendall(struct.pack("!BI", FrameKind.HELLO, len(hello)) + hello)
            return next((kind for kind in link.recv(1) if kind in list(FrameKind)), None)
        except (ConnectionError, ssl.SSLError):
            return None


def test_the_forwarding_port_serves_only_its_own_group(group, ensemble, tmp_path):
    a, identity = group.agents[0], tls.GROUP + group.keys.prefix
    assert forward_to(group, a, group.credentials) == FrameKind.READY
    assert forward_to(group, a, None) is None
    assert forward_to(group, a, write_credentials(tmp_path / "neighbour", ensemble.ca, f"{tls.GROUP}x/y/z/")) is None
    foreign = write_credentials(tmp_path / "foreign", new_ca(), identity)
    (foreign / tls.CA_FILE).write_bytes(ensemble.ca.cert)
    assert forward_to(group, a, foreign) is None


@pytest.mark.parametrize(
    "wrong",
    [
        {"uid": "b"},
        {"token": 1},
        {"group": "x/"},
        {"port": "no"},
        {"format": 2},
        {"client": ["x\r\n", 1], "dialed": ["::1", 1]},
    ],
)
def test_a_stale_or_unreadable_forward_is_given_back(group, wrong):
    assert forward_to(group, group.agents[0], group.credentials, **wrong) == FrameKind.RETURNED


def test_a_preamble_of_2000_brackets_gets_one_line_with_the_cause(group):
    c = group.agents[2]
    for _ in range(2):
        assert forward_to(group, c, group.credentials, b'{"x":' + b"[" * 2000) == FrameKind.RETURNED
    (line,) = [line for line in c.log.read_text().splitlines() if "preamble" in line]
    assert "maximum recursion depth exceeded" in line


def test_a_follower_never_forwards_a_forwarded_connection(group):
    assert forward_to(group, group.agents[1], group.credentials) == FrameKind.RETURNED


def test_evidence_tells_an_ended_tenure_from_a_running_one(group):
    a, b, _ = group.agents
    question = f"/v1/evidence?election=main&token={a.gauge('token'):.0f}"
    assert json.loads(a.get(question)).items() >= {"uid": "a", "ended": False}.items()
    group.lead(b)
    assert json.loads(a.get(question)).items() >= {"uid": "a", "ended": True}.items()


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("POST", "/v1/released", 405), ("GET", "/v1/evidence?token=x", 400), ("GET", "/", 404)],
)
def test_the_status_port_refuses_what_it_does_not_serve(group, method, path, status):
    with pytest.raises(urllib.error.HTTPError) as error:
        group.agents[0].get(path, method)
    assert error.value.code == status
    error.value.close()


def test_a_leaving_agent_ends_a_busy_forwarded_connection_between_two_requests(ensemble, tmp_path):
    with Group(ensemble, tmp_path, "ab", drain_timeout_ms=100) as group:
        a, b = group.start().agents
        group.lead(a)
        with b.connect() as client:
            assert client.ask() == "a"
            b.signal("SIGTERM")
            answered, give_up_at = 1, time.monotonic() + 20
            with pytest.raises(ConnectionResetError):
                while time.monotonic() < give_up_at:
                    answered += client.ask() == "a"
        assert b.process.wait(20) == 0
        assert a.app.heard.count("who") == answered, "the request that failed should have reached no app"
