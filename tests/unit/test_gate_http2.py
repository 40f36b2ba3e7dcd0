"""The HTTP/2 tracker, between an app made of h2 and a client that writes its own frames."""

import random

import h2.config
import h2.connection
import h2.events
import hpack
import pytest
from hyperframe import frame as frames

from tenure.agent.gate.protocols.base import BrokenStreamError
from tenure.agent.gate.protocols.http2 import (
    ANY_STREAM,
    CLIENT_PAUSE,
    LONGEST_HUSH,
    MAX_LATE_DATA_FRAMES,
    PING_TIMEOUT,
    PREFACE,
)
from tests.support.tracked import Tracked, cut

REQUEST = [(":method", "POST"), (":path", "/"), (":scheme", "http"), (":authority", "a")]
OPENING = PREFACE + frames.SettingsFrame().serialize()


def request(encoder, stream):
    """A header block in two frames, and a body."""
    block = encoder.encode([*REQUEST, ("x-stream", str(stream))])
    parts = [
        frames.HeadersFrame(stream, block[:3]),
        frames.ContinuationFrame(stream, block[3:], flags=["END_HEADERS"]),
        frames.DataFrame(stream, b"question", flags=["END_STREAM"]),
    ]
    return b"".join(part.serialize() for part in parts)


def whole_frames(data):
    """The frames that are complete, and the rest."""
    found = []
    while len(data) >= 9:
        frame, length = frames.Frame.parse_frame_header(memoryview(data[:9]))
        if len(data) < 9 + length:
            break
        frame.parse_body(memoryview(data[9 : 9 + length]))
        found.append(frame)
        data = data[9 + length :]
    return found, data


def split_last_header_block(data):
    """As a server does with trailers that are too long for one frame."""
    found = whole_frames(data)[0]
    if found and isinstance(last := found[-1], frames.HeadersFrame):
        found[-1:] = [
            frames.HeadersFrame(last.stream_id, flags=["END_STREAM"]),
            frames.ContinuationFrame(last.stream_id, last.data, flags=["END_HEADERS"]),
        ]
    return b"".join(frame.serialize() for frame in found)


def of_kind(kind, found):
    return [frame for frame in found if isinstance(frame, kind)]


def run_a_drain(rng):
    """Calls, cut at random, and a drain at a random moment. The client may ignore the PING and both GOAWAYs."""
    gate, encoder, polite = Tracked(), hpack.Encoder(), rng.random() < 0.5
    app = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
    app.initiate_connection()
    up, down = cut(rng, OPENING), cut(rng, app.data_to_send())
    opened, run, unanswered, got = [], [], [], []
    drain_at = rng.choice([0, 5, 50, 300])
    for step in range(100_000):
        if step == drain_at:
            gate.tracker.begin_drain()
        if rng.random() < 0.1 and len(opened) < 8 and not (polite and of_kind(frames.GoAwayFrame, got)):
            opened.append(2 * len(opened) + 1)
            up += cut(rng, request(encoder, opened[-1]))
        if up and rng.random() < 0.5:
            gate.client_sends(up.pop(0))
        elif down and not gate.tracker.mutes_app:
            gate.app_sends(down.pop(0))
        gate.now += PING_TIMEOUT / (2000 if polite else 20)
        gate.follow()
        events, gate.at_app = app.receive_data(gate.at_app), b""
        assert not of_kind(h2.events.PingAckReceived, events)
        run += [event.stream_id for event in of_kind(h2.events.RequestReceived, events)]
        unanswered += [event.stream_id for event in of_kind(h2.events.StreamEnded, events)]
        if unanswered and rng.random() < 0.2:
            stream = unanswered.pop(rng.randrange(len(unanswered)))
            app.send_headers(stream, [(":status", "200")])
            app.send_data(stream, b"answer")
            app.send_headers(stream, [("x-long", "")], end_stream=True)
        down += cut(rng, split_last_header_block(app.data_to_send()))
        new, gate.at_client = whole_frames(gate.at_client)
        got += new
        for ping in of_kind(frames.PingFrame, new) if polite else ():
            up += cut(rng, frames.PingFrame(opaque_data=ping.opaque_data, flags=["ACK"]).serialize())
        if gate.tracker.finished:
            assert not gate.at_client
            return polite, opened, run, got
    raise AssertionError("the drain never ended")


@pytest.mark.parametrize("seed", range(2))
def test_however_the_streams_are_cut_exactly_those_up_to_the_last_goaway_run_and_are_answered(seed):
    rng, refused = random.Random(seed), 0
    for _ in range(20):
        polite, opened, run, got = run_a_drain(rng)
        first, last = (frame.last_stream_id for frame in of_kind(frames.GoAwayFrame, got))
        assert isinstance(got[0], frames.SettingsFrame) and first == ANY_STREAM
        assert run == [stream for stream in opened if stream <= last]
        assert sorted(frame.stream_id for frame in got if "END_STREAM" in frame.flags) == run
        assert run == opened or not polite
        for frame, following in zip(got, [*got[1:], None], strict=True):
            if isinstance(frame, frames.HeadersFrame | frames.ContinuationFrame) and "END_HEADERS" not in frame.flags:
                assert isinstance(following, frames.ContinuationFrame)
        refused += len(opened) - len(run)
    assert refused, "no stream came too late"


def test_the_first_goaway_waits_until_every_caller_waits_and_answers_follow_only_the_pings_answer():
    gate, encoder = Tracked(), hpack.Encoder()
    gate.client_sends(OPENING + request(encoder, 1) + request(encoder, 3))
    gate.app_sends(frames.SettingsFrame().serialize() + frames.DataFrame(1, flags=["END_STREAM"]).serialize())
    gate.at_client = b""
    gate.tracker.begin_drain()
    gate.follow().now += 2 * CLIENT_PAUSE
    assert gate.follow().tracker.mutes_app and not gate.at_client, "one caller may be starting its next call"
    gate.client_sends(request(encoder, 5)).now += 2 * CLIENT_PAUSE
    goaway, ping = whole_frames(gate.follow().at_client)[0]
    assert isinstance(goaway, frames.GoAwayFrame) and gate.tracker.mutes_app
    gate.client_sends(frames.PingFrame(opaque_data=ping.opaque_data, flags=["ACK"]).serialize())
    assert not gate.tracker.mutes_app


def after_the_last_goaway():
    """Stream 1 is open."""
    gate, encoder = Tracked(), hpack.Encoder()
    gate.client_sends(OPENING + request(encoder, 1)).app_sends(frames.SettingsFrame().serialize())
    gate.tracker.begin_drain()
    gate.follow().now += LONGEST_HUSH
    gate.follow().now += PING_TIMEOUT
    gate.follow().at_client = gate.at_app = b""
    return gate, encoder


def test_a_late_stream_costs_the_client_no_window_and_headers_after_it_are_never_decoded_wrongly():
    gate, encoder = after_the_last_goaway()
    gate.client_sends(request(encoder, 3))
    assert (gate.at_app, gate.at_client) == (b"", frames.WindowUpdateFrame(0, len(b"question")).serialize())
    with pytest.raises(BrokenStreamError):
        gate.client_sends(frames.HeadersFrame(1, encoder.encode([("x", "1")]), flags=["END_HEADERS"]).serialize())


def test_a_client_cannot_make_the_gate_queue_window_updates_for_ever():
    gate, _ = after_the_last_goaway()
    late = frames.DataFrame(3, b"x").serialize()
    gate.client_sends(late * MAX_LATE_DATA_FRAMES)
    with pytest.raises(BrokenStreamError, match="too late"):
        gate.client_sends(late)


def test_the_apps_own_goaway_cannot_raise_the_last_stream():
    gate, _ = after_the_last_goaway()
    gate.app_sends(frames.GoAwayFrame(last_stream_id=ANY_STREAM, additional_data=b"why").serialize())
    assert gate.at_client == frames.GoAwayFrame(last_stream_id=1, additional_data=b"why").serialize()


@pytest.mark.parametrize("side", ["client_sends", "app_sends"])
def test_a_cancelled_stream_holds_up_no_drain(side):
    gate, _ = after_the_last_goaway()
    assert not gate.tracker.finished
    assert getattr(gate, side)(frames.RstStreamFrame(1).serialize()).tracker.finished
