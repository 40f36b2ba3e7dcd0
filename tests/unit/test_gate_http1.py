"""The HTTP/1 tracker. h11, which shares no code with it, plays the app and the client."""

import random

import h11
import pytest

from tenure.agent.gate.protocols import forwarding_tracker, trackers_for
from tenure.agent.gate.protocols.base import BrokenStreamError
from tenure.agent.gate.protocols.http1 import MAX_ANSWERS_IN_DRAIN
from tenure.agent.gate.protocols.http1_syntax import MAX_HEAD
from tenure.agent.gate.protocols.tcp import TcpTracker
from tenure.agent.settings import GatePort
from tests.support.tracked import Tracked, cut

GET = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"
POST = b"POST / HTTP/1.1\r\nHost: a\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
CLOSING_OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\nok"
FORGED = [(b"Tenure-Token", b"99"), (b"tenure_token", b"99"), (b"TENURE-TOKEN", b"")]
FIELDS = [(b"X-Empty", b""), (b"Cookie", b"a=" + b"b" * 300), (b"X-Text", "é: 1".encode()), (b"Accept", b"*/*")]


def with_token(request):
    return request.replace(b"\r\n\r\n", b"\r\nTenure-Token: 7\r\n\r\n", 1)


def lines(fields):
    return b"".join(b"%b: %b\r\n" % field for field in fields) + b"\r\n"


def random_message(rng, start_line, fields, trailers):
    """Its bytes, its body, and the trailers that it has. Bodies look like messages, to mislead a careless parser."""
    parts = [rng.choice([GET, OK, b"0\r\n\r\n", rng.randbytes(rng.randint(1, 200))]) for _ in range(rng.randrange(4))]
    body = b"".join(parts)
    if rng.random() < 0.5:
        return start_line + lines([*fields, (b"Content-Length", b"%d" % len(body))]) + body, body, []
    chunks = b"".join(b"%X%b\r\n%b\r\n" % (len(part), rng.choice([b"", b";a=b"]), part) for part in parts)
    head = start_line + lines([*fields, (b"Transfer-Encoding", b"chunked")])
    return head + chunks + b"0\r\n" + lines(trailers), body, trailers


def random_exchange(rng, number):
    """A request's bytes, what the app should see of it, and the answer's bytes."""
    method, target = rng.choice([b"GET", b"HEAD", b"POST", b"PURGE", b"BREW"]), b"/%d" % number
    fields, trailers = rng.sample(FIELDS + FORGED, rng.randrange(5)), rng.sample(FIELDS + FORGED, rng.randrange(3))
    start_line, fields = b"%b %b HTTP/1.1\r\n" % (method, target), [(b"Host", b"a"), *fields]
    request, body, trailers = random_message(rng, start_line, fields, trailers)
    honest = [[field for field in each if field not in FORGED] for each in (fields, trailers)]
    status = rng.choice([200, 200, 404, 204, 304])
    answer = random_message(rng, b"HTTP/1.1 %d X\r\n" % status, rng.sample(FIELDS, 2), rng.sample(FIELDS, 1))[0]
    if method == b"HEAD" or status in (204, 304):
        answer = answer[: answer.index(b"\r\n\r\n") + 4]
    interim = rng.choice([b"", b"HTTP/1.1 100 Continue\r\n\r\n", b"HTTP/1.1 103 Early Hints\r\nLink: <a>\r\n\r\n"])
    seen = (method, target, [*honest[0], (b"Tenure-Token", b"7")], body, honest[1])
    return rng.choice([b"", b"\r\n"]) + request, seen, interim + answer


def read_request(data):
    """None while it is not complete."""
    app, body = h11.Connection(h11.SERVER), b""
    if data:
        app.receive_data(data)
    while (event := app.next_event()) is not h11.NEED_DATA:
        if isinstance(event, h11.Request):
            head = event
        elif isinstance(event, h11.Data):
            body += event.data
        else:
            assert not app.trailing_data[0], "the app got a second request before it had answered the first"
            framing = (b"Content-Length", b"Transfer-Encoding")
            fields = [field for field in head.headers.raw_items() if field[0] not in framing]
            return head.method, head.target, fields, body, event.headers.raw_items()


@pytest.mark.parametrize("seed", range(2))
def test_however_a_stream_is_cut_the_app_gets_the_same_requests_and_the_client_the_same_answers(seed):
    rng = random.Random(seed)
    for _ in range(40):
        requests, expected, answers = zip(*(random_exchange(rng, n) for n in range(rng.randint(1, 5))), strict=True)
        gate, seen, reads, due = Tracked(), [], cut(rng, b"".join(requests)), []
        while reads or due:
            if due and (not reads or rng.random() < 0.5):
                gate.app_sends(due.pop(0))
            else:
                gate.client_sends(reads.pop(0))
            if gate.at_app and (request := read_request(gate.at_app)):
                assert not due and not gate.tracker.unused
                gate.at_app, due = b"", cut(rng, answers[len(seen)])
                seen.append(request)
        assert tuple(seen) == expected
        assert gate.at_client == b"".join(answers)
        assert gate.tracker.unused and not gate.tracker.held


# Each is a request's head, and then what the client and the app send by turns.
SWITCHED = b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
OLD_OK = b"HTTP/1.0 200 OK\r\nConnection: keep-alive\r\nContent-Length: 2\r\n\r\nok"
EXPECTING = POST + b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(GET)
KEEPING = [
    (EXPECTING, b"", b"HTTP/1.1 100 Continue\r\n\r\n", GET, OK),
    (EXPECTING, GET, OK),
    (b"GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n", b"", OLD_OK),
]
ENDING = [
    (b"GET / HTTP/1.0\r\n\r\n", b"", b"HTTP/1.0 200 OK\r\n\r\n" + OK * 2),
    (b"GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n", GET, SWITCHED + OK, GET, b"\x81\0"),
    (b"CONNECT a:443 HTTP/1.1\r\n\r\n", b"", b"HTTP/1.1 200 OK\r\n\r\n", b"\x16" + GET, OK),
]


@pytest.mark.parametrize("seed", range(2))
def test_however_they_are_cut_100_continue_http_1_0_and_upgrades_pass_unchanged(seed):
    rng = random.Random(seed)
    for _ in range(40):
        gate, at_app, at_client = Tracked(), b"", b""
        for head, first, *turns in [*rng.choices(KEEPING, k=rng.randrange(3)), rng.choice(ENDING)]:
            for number, data in enumerate([head + first, *turns]):
                for read in cut(rng, data):
                    (gate.app_sends if number % 2 else gate.client_sends)(read)
            at_app += with_token(head) + first + b"".join(turns[1::2])
            at_client += b"".join(turns[::2])
        assert (gate.at_app, gate.at_client) == (at_app, at_client) and not gate.tracker.unused


@pytest.mark.parametrize(
    "request_",
    [
        POST + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
        POST + b"Transfer-Encoding: chunked\r\nContent-Length: 1\r\n\r\n",
        POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\n",
        POST + b"Content-Length: +1\r\n\r\n",
        POST + b"Content-Length: 1, 1\r\n\r\n",
        POST + b"Content-Length:\r\n\r\n",
        POST + b"Content-Length : 1\r\n\r\n",
        POST + b"Transfer-Encoding: gzip\r\n\r\n",
        POST + b"Transfer-Encoding:\r\n\r\n",
        POST + b"Transfer-Encoding: chunked\r\nTransfer-Encoding: identity\r\n\r\n",
        POST + b"X: a\r\n Tenure-Token: 99\r\n\r\n",
        POST + b"X:\r\n Tenure-Token: 99\r\n\r\n",
        b"GET / HTTP/1.1\r\n Tenure-Token: 99\r\n\r\n",
        POST + b"X: a\rTenure-Token: 99\r\n\r\n",
        b"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n",
        b"GET /\r\n\r\n",
        b"G(T / HTTP/1.1\r\n\r\n",
        CHUNKED + b"1\r\nab\r\n",
        CHUNKED + b"0x1\r\na\r\n",
        CHUNKED + b"1\na\r\n",
        CHUNKED + b"1;\ra\r\n",
        CHUNKED + b"1;" + b"a" * 5000,
        CHUNKED + b"0\r\nno colon\r\n\r\n",
    ],
    ids=lambda request: repr(request[-45:]),
)
def test_ambiguous_framing_gets_a_400_after_the_answers_before_it(request_):
    gate = Tracked().client_sends(GET + request_).app_sends(OK).client_sends(GET)
    assert gate.at_app == with_token(GET)
    assert gate.at_client.startswith(OK + b"HTTP/1.1 400 ") and gate.tracker.finished


def test_a_head_may_be_as_long_as_the_limit_and_no_longer():
    def head(size):
        return (POST + b"X: ").ljust(size - 4, b"a") + b"\r\n\r\n"

    assert Tracked().client_sends(head(MAX_HEAD)).at_app == with_token(head(MAX_HEAD))
    gate = Tracked().client_sends(head(MAX_HEAD + 1))
    assert gate.at_client.startswith(b"HTTP/1.1 431 ") and not gate.at_app


@pytest.mark.parametrize(
    ("sent", "passed"),
    [
        (b"GET / HTTP/1.0\n\n", b"GET / HTTP/1.0\r\n\r\n"),
        ("GET /é?{a}|b HTTP/1.1\r\nX:1 \r\n\r\n".encode(),) * 2,
        (POST + b"X:\nTenure-Token: 99\n\r\n", POST + b"X: \r\n\r\n"),
        (b"OPTIONS * HTTP/1.1\r\n\r\n",) * 2,
        (POST + b"Connection: tenure-token, TE\r\n\r\n", POST + b"Connection: te\r\n\r\n"),
        (POST + b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n\r\n", POST + b"\r\n"),
    ],
)
def test_what_the_app_gets_for_an_unusual_head(sent, passed):
    assert Tracked().client_sends(sent).at_app == with_token(passed)


def test_bodies_pass_as_they_come_and_an_early_answer_does_not_end_an_upload():
    head = POST + b"Content-Length: 6\r\n\r\n"
    gate = Tracked().client_sends(head + b"ab").app_sends(OK[:-1])
    assert (gate.at_app, gate.at_client) == (with_token(head) + b"ab", OK[:-1])
    assert not gate.app_sends(b"k").client_sends(b"cd").tracker.unused
    assert gate.client_sends(b"ef" + GET).at_app == with_token(head) + b"abcdef" + with_token(GET)


def test_a_body_that_awaits_100_continue_passes_after_it_and_ends_the_connection_if_it_is_refused():
    head, go_on = POST + b"Expect: 100-continue\r\nContent-Length: 2\r\n\r\n", b"HTTP/1.1 100 Continue\r\n\r\n"
    gate = Tracked().client_sends(head).app_sends(go_on).client_sends(b"ab").app_sends(OK)
    assert (gate.at_app, gate.at_client, gate.tracker.unused) == (with_token(head) + b"ab", go_on + OK, True)
    gate = Tracked().client_sends(head).app_sends(OK).client_sends(GET)
    assert (gate.at_app, gate.at_client, gate.tracker.finished) == (with_token(head), CLOSING_OK, True)


def test_only_the_apps_consent_makes_a_tunnel():
    ask = b"GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
    consent = b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
    gate = Tracked().client_sends(ask + b"early").app_sends(consent + b"hello").client_sends(GET)
    assert (gate.at_app, gate.at_client) == (with_token(ask) + b"early" + GET, consent + b"hello")
    assert gate.tracker.endless
    assert Tracked().client_sends(ask + GET).app_sends(OK).at_app == with_token(ask) + with_token(GET)
    assert Tracked().client_sends(GET).app_sends(consent).at_client.startswith(b"HTTP/1.1 502 ")


def test_an_answer_that_ends_by_closing_is_never_taken_for_complete():
    tracker = Tracked().client_sends(GET).app_sends(b"HTTP/1.0 200 OK\r\n\r\n" + OK).tracker
    assert not (tracker.unused or tracker.finished or tracker.endless)


@pytest.mark.parametrize(("request_", "endless"), [(GET, True), (POST + b"\r\n", False)])
def test_a_handover_waits_for_an_event_stream_only_if_it_is_not_safe_to_ask_again(request_, endless):
    answer = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream; charset=utf-8\r\n\r\n"
    assert Tracked().client_sends(request_).app_sends(answer).tracker.endless is endless


@pytest.mark.parametrize("forwarded", [False, True], ids=["in a drain", "forwarded"])
def test_the_last_answer_that_is_due_says_close(forwarded):
    gate = Tracked(forwarded=forwarded).client_sends(GET * 2)
    gate.tracker.draining = not forwarded
    gate.app_sends(OK).app_sends(OK.replace(b"\r\n\r\n", b"\r\nConnection: keep-alive\r\nKeep-Alive: max=5\r\n\r\n"))
    assert gate.client_sends(GET).at_app == with_token(GET) * 2
    assert gate.at_client == OK + CLOSING_OK and gate.tracker.finished


def test_a_forwarded_pipeline_cannot_hold_up_a_drain_for_ever():
    gate = Tracked(forwarded=True).client_sends(GET * 100)
    gate.tracker.begin_drain()
    for _ in range(MAX_ANSWERS_IN_DRAIN):
        gate.app_sends(OK)
    assert gate.at_client.endswith(OK + CLOSING_OK) and gate.at_app == with_token(GET) * MAX_ANSWERS_IN_DRAIN


def test_an_app_that_says_too_much_gets_no_further_request():
    gate = Tracked().client_sends(GET * 2).app_sends(OK + b"more")
    assert (gate.at_app, gate.at_client, gate.tracker.finished) == (with_token(GET), OK, True)


def test_an_answer_that_breaks_half_way_can_only_be_reset():
    gate = Tracked().client_sends(GET).app_sends(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
    with pytest.raises(BrokenStreamError):
        gate.app_sends(b"no size\r\n")


def test_tls_and_other_protocols_are_plain_tcp_with_the_ports_own_pause():
    gate = Tracked().client_sends(b"\x16\x03\x01" + GET)
    assert gate.at_app == b"\x16\x03\x01" + GET and isinstance(gate.tracker, TcpTracker)
    port = GatePort(name="db", port=1, target_port=2, app_protocol="postgresql", idle_after_ms=3000)
    tracker = trackers_for(port)(7, False)
    tracker.from_app(b"ready", 10.0)
    assert not tracker.seems_idle(12.9) and tracker.seems_idle(13.0)


def test_a_member_that_forwards_http_does_not_take_a_pause_of_seconds_for_the_end_of_an_answer():
    tracker = forwarding_tracker(GatePort(name="web", port=1, target_port=2, app_protocol="grpc"))
    tracker.from_app(b"settings", 10.0)
    assert not tracker.seems_idle(19.9) and tracker.seems_idle(20.0)
