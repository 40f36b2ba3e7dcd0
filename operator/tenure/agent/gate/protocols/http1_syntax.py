"""The parts of an HTTP/1 message: its head, which llhttp parses, and the ways in which its body ends (RFC 9112).

llhttp gets only heads. It does not say at which byte a message ends, nor know that an answer to HEAD has no body.
"""

import re
from collections.abc import Iterable

import httptools

MAX_HEAD = 64 * 1024  # a start line with its header fields, and also the trailer fields
MAX_CHUNK_LINE = 4096

TOKEN_FIELDS = frozenset({b"tenure-token", b"tenure_token"})  # CGI and WSGI give both spellings the same name
# A head's other fields mean nothing to the gate.
_NOTED = TOKEN_FIELDS | {b"content-length", b"transfer-encoding", b"content-type", b"connection", b"upgrade", b"expect"}
_HEAD_END = re.compile(rb"\n\r?\n")
_BARE_LINE_FEED = re.compile(rb"(?<!\r)\n")
_METHOD = re.compile(rb"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_NOT_ASCII = re.compile(rb"[\x80-\xff]")
_CHUNK_LINE = re.compile(rb"([0-9A-Fa-f]{1,16})[ \t]*(?:;[\t\x20-\x7e\x80-\xff]*)?\r\n")

Field = tuple[bytes, bytes]


class MalformedError(Exception):
    """A message that the gate and the app might read differently. `status` is the answer to such a request."""

    def __init__(self, cause: str, status: str = "400 Bad Request") -> None:
        super().__init__(cause)
        self.status = status


def find_head_end(data: bytes, start: int, searched: int = 0) -> int:
    """The position after the empty line, or 0 if that is still to come. `searched` bytes are known to lack it."""
    if found := _HEAD_END.search(data, start + searched - 2 if searched > 2 else start, start + MAX_HEAD):
        return found.end()
    if len(data) - start >= MAX_HEAD:
        raise MalformedError(f"its header is longer than {MAX_HEAD} bytes", "431 Request Header Fields Too Large")
    return 0


def list_items(value: bytes) -> list[bytes]:
    """The items of a value such as `keep-alive, Upgrade`, in lower case."""
    return [item for each in value.lower().split(b",") if (item := each.strip())]


def _with_crlf(text: bytes) -> bytes:
    return text if text.count(b"\n") == text.count(b"\r\n") else _BARE_LINE_FEED.sub(b"\r\n", text)


class Head:
    """A start line and its fields. Raises MalformedError."""

    __slots__ = ("fields", "keeps_alive", "noted", "text", "version")
    text: bytes

    def on_header(self, name: bytes, value: bytes) -> None:
        """Called by llhttp."""
        self.fields.append((name, value))
        if (name := name.lower()) in _NOTED:
            self.noted[name] = self.noted[name] + b"," + value if name in self.noted else value

    def keep_fields(self, fields: Iterable[Field]) -> None:
        start_line = self.text[: self.text.index(b"\n") + 1]
        self.text = b"".join([start_line, *(b"%b: %b\r\n" % field for field in fields), b"\r\n"])

    def without(self, names: frozenset[bytes]) -> list[Field]:
        return [field for field in self.fields if field[0].lower() not in names]

    def _feed(self, parser: httptools.HttpRequestParser | httptools.HttpResponseParser, text: bytes) -> None:
        self.fields: list[Field] = []
        self.noted: dict[bytes, bytes] = {}  # the fields that matter to the gate, by name in lower case
        try:
            parser.feed_data(text)
        except httptools.HttpParserUpgrade:
            pass
        except httptools.HttpParserError as error:
            raise MalformedError(str(error)) from None
        self.version = parser.get_http_version()
        self.keeps_alive = self.version == "1.1"
        if b"connection" in self.noted:
            options = list_items(self.noted[b"connection"])
            self.keeps_alive = b"close" not in options and (self.keeps_alive or b"keep-alive" in options)

    def _is_chunked(self) -> bool:
        return list_items(self.noted[b"transfer-encoding"])[-1:] == [b"chunked"]


class RequestHead(Head):
    __slots__ = ("method",)

    def __init__(self, text: bytes) -> None:
        self.text = _with_crlf(text)
        self.method = text[: text.find(b" ")]
        try:
            self._feed(httptools.HttpRequestParser(self), self.text)
        except MalformedError:
            if not _METHOD.fullmatch(self.method) or self.method == b"CONNECT":
                raise
            # llhttp knows only a list of methods, and no UTF-8 in a target. Neither matters to the gate.
            line, _, fields = self.text[len(self.method) :].partition(b"\n")
            self._feed(httptools.HttpRequestParser(self), b"GET%b\n%b" % (_NOT_ASCII.sub(b"x", line), fields))
        if self.version != "1.1" and self.version != "1.0":
            raise MalformedError("it is neither HTTP/1.1 nor HTTP/1.0")

    def body(self) -> "Body | None":
        if b"transfer-encoding" not in self.noted:
            return _counted(self.noted[b"content-length"]) if b"content-length" in self.noted else None
        if b"content-length" in self.noted or self.version == "1.0" or not self._is_chunked():
            raise MalformedError("its Transfer-Encoding leaves the body's length in doubt")
        return ChunkedBody(dropped_trailers=TOKEN_FIELDS)


class AnswerHead(Head):
    __slots__ = ("status",)

    def __init__(self, text: bytes) -> None:
        self.text = _with_crlf(text)
        self._feed(parser := httptools.HttpResponseParser(self), self.text)
        self.status = parser.get_status_code()
        if self.status < 100:
            raise MalformedError("it has no status")

    def body(self, method: bytes) -> "Body | None":
        if method == b"HEAD" or self.status == 204 or self.status == 304:
            return None
        if b"transfer-encoding" in self.noted:
            return ChunkedBody(dropped_trailers=frozenset()) if self._is_chunked() else Body()
        return _counted(self.noted[b"content-length"]) if b"content-length" in self.noted else Body()


def _counted(length: bytes) -> "Body | None":
    try:
        count = int(length)
    except ValueError:
        raise MalformedError("its Content-Length is not a number") from None
    return CountedBody(count) if count else None


class Body:
    """A body that ends when its connection does. The other kinds end sooner."""

    __slots__ = ("complete",)

    def __init__(self) -> None:
        self.complete = False

    def take(self, data: bytes, start: int, passed: list[bytes]) -> int:
        """Adds what may pass of `data[start:]` to `passed`, and says where it stopped. Raises MalformedError.

        If it stops early and is not complete, it needs the rest again together with what comes next.
        """
        passed.append(data[start:])
        return len(data)


class CountedBody(Body):
    __slots__ = ("left",)

    def __init__(self, length: int) -> None:
        self.complete = False
        self.left = length

    def take(self, data: bytes, start: int, passed: list[bytes]) -> int:
        passed.append(part := data[start : start + self.left])
        self.left -= len(part)
        self.complete = not self.left
        return start + len(part)


class ChunkedBody(Body):
    """Passes each chunk as it is. A size line or the trailer passes only once it is whole and valid."""

    __slots__ = ("_dropped_trailers", "_in_trailer", "_left", "_line_end_due")

    def __init__(self, dropped_trailers: frozenset[bytes]) -> None:
        super().__init__()
        self._dropped_trailers = dropped_trailers
        self._left = 0  # of the chunk's data
        self._line_end_due = False  # after the chunk's data
        self._in_trailer = False

    def take(self, data: bytes, start: int, passed: list[bytes]) -> int:
        at = start
        while at < len(data) and not self._in_trailer and (step := self._step(data, at)):
            at += step
        passed.append(data[start:at])
        return self._take_trailer(data, at, passed) if self._in_trailer else at

    def _step(self, data: bytes, at: int) -> int:
        """The length of the next piece, or 0 if more must come first."""
        if self._left:
            step = min(self._left, len(data) - at)
            self._left -= step
            return step
        if self._line_end_due:
            if not b"\r\n".startswith(data[at : at + 2]):
                raise MalformedError("a chunk is longer than its size says")
            self._line_end_due = at + 2 > len(data)
            return 0 if self._line_end_due else 2
        if line := _CHUNK_LINE.match(data, at, at + MAX_CHUNK_LINE):
            self._left = int(line[1], 16)
            self._line_end_due = self._left > 0
            self._in_trailer = not self._left
            return line.end() - at
        if len(data) - at >= MAX_CHUNK_LINE or data.find(b"\n", at) >= 0:
            raise MalformedError("a chunk's size is not valid")
        return 0

    def _take_trailer(self, data: bytes, at: int, passed: list[bytes]) -> int:
        if data.startswith(b"\r\n", at):
            end, text = at + 2, b"\r\n"
        elif data.startswith(b"\n", at):
            raise MalformedError("its last line does not end in CRLF")
        elif end := find_head_end(data, at):
            start_line = b"HTTP/1.1 200 OK\r\n"
            trailer = AnswerHead(start_line + data[at:end])
            if not self._dropped_trailers.isdisjoint(trailer.noted):
                trailer.keep_fields(trailer.without(self._dropped_trailers))
            text = trailer.text[len(start_line) :]
        else:
            return at
        passed.append(text)
        self.complete = True
        return end
