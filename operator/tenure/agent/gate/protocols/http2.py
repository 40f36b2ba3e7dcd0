"""HTTP/2 without TLS, and so gRPC. The gate follows frames and streams, and decodes no header.

A drain is the graceful shutdown of RFC 9113, 6.8:

1. A GOAWAY that allows every stream tells the client to open no more, and a PING follows it.
2. The answer to that PING comes after every stream that the client had opened. A second GOAWAY names the last of them.
3. Those streams finish. A later one never reaches the app, so the client may safely send it again.

A client with retries off fails a call that it is just starting when a GOAWAY arrives, and callers start their next call
when they get an answer. So the app is not read from shortly before the first GOAWAY until the PING is answered.
"""

import math
import struct
from collections.abc import Callable

from hyperframe.frame import (
    ContinuationFrame,
    DataFrame,
    GoAwayFrame,
    HeadersFrame,
    PingFrame,
    PushPromiseFrame,
    RstStreamFrame,
    SettingsFrame,
    WindowUpdateFrame,
)

from tenure.agent.gate.protocols.base import BrokenStreamError, Chunk, ParsingTracker

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
MAX_OPEN_STREAMS = 10_000
# On streams that came too late. Each earns a WINDOW_UPDATE, which would pile up for a client that does not read.
MAX_LATE_DATA_FRAMES = 10_000
# How long the answer to the PING is waited for. A client that has been silent for long may not be reading at all.
PING_TIMEOUT, PING_TIMEOUT_IF_SILENT = 1.0, 0.25
# The first GOAWAY waits until as many streams are open as ever were and the client has paused, or for the longer time.
CLIENT_PAUSE, LONGEST_HUSH = 0.002, 0.05
ANY_STREAM = 2**31 - 1

_OWN_PING = b"tenure\x00\x01"
# hyperframe makes several objects for each frame that it reads, which is too slow for every frame of every call.
_HEADER = struct.Struct("!BHBBI")  # the length in two parts, the type, the flags and the stream
_END_STREAM = _ACK = 0x1
_END_HEADERS = 0x4
_DATA, _HEADERS, _RST_STREAM, _SETTINGS = DataFrame.type, HeadersFrame.type, RstStreamFrame.type, SettingsFrame.type
_PUSH_PROMISE, _PING, _GOAWAY = PushPromiseFrame.type, PingFrame.type, GoAwayFrame.type
_CONTINUATION = ContinuationFrame.type
_HEADER_BLOCK = (_HEADERS, _PUSH_PROMISE, _CONTINUATION)

# Is given a frame's type, flags, stream and length, and its first bytes. Returns what passes in place of those bytes,
# or None to drop the whole frame.
_Judge = Callable[[int, int, int, int, bytes], bytes | None]


class _FrameStream:
    """One direction. It keeps back no more than a frame's header and the eight bytes that PING and GOAWAY need."""

    __slots__ = ("_dropping", "_kept", "_left", "in_header_block")

    def __init__(self) -> None:
        self.in_header_block = False
        self._kept = b""
        self._left = 0  # of the frame under way
        self._dropping = False

    @property
    def between_frames(self) -> bool:
        """Whether another frame may follow what has passed."""
        return not self._left and not self.in_header_block

    def feed(self, data: Chunk, judge: _Judge, interject: Callable[[], bytes] | None = None) -> Chunk:
        """What passes. `interject` is asked for frames of the gate's own wherever one may be inserted."""
        if len(data) < self._left and not self._dropping:
            self._left -= len(data)
            return data
        data, at, passed = self._kept + data, 0, []
        while True:
            step = min(self._left, len(data) - at)
            if not self._dropping:
                passed.append(data[at : at + step])
            at, self._left = at + step, self._left - step
            if interject and self.between_frames:
                passed.append(interject())
            if len(data) - at < _HEADER.size:
                break
            high, low, kind, flags, stream = _HEADER.unpack_from(data, at)
            length = high << 16 | low
            seen = min(length, 8) if kind in (_PING, _GOAWAY) else 0
            if (end := at + _HEADER.size + seen) > len(data):
                break
            if kind in _HEADER_BLOCK:
                self.in_header_block = not flags & _END_HEADERS
            beginning = judge(kind, flags, stream & ANY_STREAM, length, data[at:end])
            passed.append(beginning or b"")
            at, self._left, self._dropping = end, length - seen, beginning is None
        self._kept = data[at:]
        return b"".join(passed)


class Http2Tracker(ParsingTracker):
    """Counts the client's streams that the app has yet to answer in full."""

    def __init__(self, token: int, forwarded: bool) -> None:
        super().__init__(token, forwarded)
        self._client, self._app = _FrameStream(), _FrameStream()
        self._preface_due = PREFACE
        self._settings_sent = False  # by the app: they must be the first frame that the client gets
        self._open: set[int] = set()
        self._newest = 0  # of the client's streams that have passed
        self._announced = ANY_STREAM  # the lowest last stream of any GOAWAY, since a later one may not be higher
        self._last_stream = ANY_STREAM  # the gate drops those above it
        self._heard_at = -math.inf  # from the client
        self._answered_at = -math.inf  # when something last passed from the app
        self._most_open = 0
        self._hush_until: float | None = None  # None until a drain has muted the app
        self._ping_expires_at: float | None = None  # None until the first GOAWAY is sent
        self._ping_answered = False
        self._final_sent = False
        self._headers_dropped = False
        self._late_data_frames = 0
        self._window_owed = 0  # for data that was dropped, and that the app will therefore never make room for

    def from_client(self, data: Chunk, now: float) -> Chunk:
        if self.finished:
            return b""
        self._heard_at = now
        if not self._preface_due:
            return self._client.feed(data, self._judge_client_frame)
        preface = bytes(data[: len(self._preface_due)])
        if not self._preface_due.startswith(preface):
            raise BrokenStreamError("the client does not speak HTTP/2")
        self._preface_due = self._preface_due[len(preface) :]
        return preface + self._client.feed(data[len(preface) :], self._judge_client_frame)

    def from_app(self, data: Chunk, now: float) -> Chunk:
        if self.finished:
            return b""
        self._answered_at = now
        # A busy app's reads may never end between two frames, so a drain's frames go inside them.
        return self._app.feed(data, self._judge_app_frame, (lambda: self._own_frames(now)) if self.draining else None)

    def take_notice(self, now: float) -> bytes:
        if not self.draining or self.finished or not self._app.between_frames:
            self.mutes_app = False
            return b""
        frames = self._own_frames(now)
        self.mutes_app = self._settings_sent and not self._final_sent and not self._is_past_hush(now)
        self.finished = self._final_sent and not self._open
        return frames

    def _own_frames(self, now: float) -> bytes:
        if not self._settings_sent:
            return b""
        if self._ping_expires_at is None:
            if not self._is_hushed(now):
                return b""
            silent = now >= self._heard_at + PING_TIMEOUT and not self._preface_due
            self._ping_expires_at = now + (PING_TIMEOUT_IF_SILENT if silent else PING_TIMEOUT)
            ping = PingFrame(opaque_data=_OWN_PING)
            return GoAwayFrame(last_stream_id=self._announced).serialize() + ping.serialize()
        if not self._final_sent and (self._ping_answered or now >= self._ping_expires_at):
            self._final_sent = True
            self._announced, self._last_stream = min(self._newest, self._announced), self._newest
            return GoAwayFrame(last_stream_id=self._announced).serialize()
        if owed := min(self._window_owed, ANY_STREAM):
            self._window_owed -= owed
            return WindowUpdateFrame(0, window_increment=owed).serialize()
        return b""

    def _is_hushed(self, now: float) -> bool:
        """Whether the client is unlikely to be starting a call, or has had its time."""
        active_at = max(self._heard_at, self._answered_at)
        if self._hush_until is None:
            self._hush_until = active_at + LONGEST_HUSH
        all_wait = 0 < self._most_open <= len(self._open) and now >= active_at + CLIENT_PAUSE
        return all_wait or now >= self._hush_until

    def _is_past_hush(self, now: float) -> bool:
        """A client that is slow to answer the PING is not starved of answers for that."""
        return self._ping_expires_at is not None and now >= (self._hush_until or 0.0) + LONGEST_HUSH

    def _judge_client_frame(self, kind: int, flags: int, stream: int, length: int, beginning: bytes) -> bytes | None:
        if stream > self._last_stream and stream % 2:
            self._headers_dropped |= kind == _HEADERS
            if kind == _DATA:
                self._window_owed += length
                self._late_data_frames += 1
                if self._late_data_frames > MAX_LATE_DATA_FRAMES:
                    raise BrokenStreamError("the client goes on sending on streams that came too late")
            return None
        if kind == _HEADERS:
            if self._headers_dropped:
                # Header compression has state, and the app has missed a block. It could decode this one wrongly.
                raise BrokenStreamError("the client sent trailers after a stream that came too late")
            if stream > self._newest:
                if len(self._open) >= MAX_OPEN_STREAMS:
                    raise BrokenStreamError(f"the client has {MAX_OPEN_STREAMS} streams open")
                self._newest = stream
                if stream <= self._announced:
                    self._open.add(stream)
                    self._most_open = max(self._most_open, len(self._open))
        elif kind == _RST_STREAM:
            self._open.discard(stream)
        elif kind == _PING and flags & _ACK and self._ping_expires_at is not None and beginning.endswith(_OWN_PING):
            self._ping_answered = True
            return None
        return beginning

    def _judge_app_frame(self, kind: int, flags: int, stream: int, length: int, beginning: bytes) -> bytes:
        if kind == _RST_STREAM or (flags & _END_STREAM and kind in (_DATA, _HEADERS)):
            self._open.discard(stream)
        elif kind == _SETTINGS:
            self._settings_sent = True
        elif kind == _GOAWAY and length >= 8:
            header, last, code = beginning[:-8], int.from_bytes(beginning[-8:-4]), beginning[-4:]
            self._announced = min(last & ANY_STREAM, self._announced)
            self._open = {each for each in self._open if each <= self._announced}
            return header + self._announced.to_bytes(4) + code
        return beginning
