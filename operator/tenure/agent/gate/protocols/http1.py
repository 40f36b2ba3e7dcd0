"""HTTP/1.1 and HTTP/1.0.

The app gets one request at a time. A head passes only once it is whole and valid, and a pipelined request is held until
the one before it is answered. So a request that the app has not begun to see can still go to another leader, and one
that it has is never sent again. Bodies are streamed.
"""

from tenure.agent.gate.protocols.base import BrokenStreamError, Chunk, ParsingTracker
from tenure.agent.gate.protocols.http1_syntax import (
    TOKEN_FIELDS,
    AnswerHead,
    Body,
    CountedBody,
    MalformedError,
    RequestHead,
    find_head_end,
    list_items,
)

MAX_ANSWERS_IN_DRAIN = 16  # to the pipelined requests of a forwarded connection, which cannot go to the next leader

_KEEP_ALIVE_FIELDS = frozenset({b"connection", b"keep-alive"})
_H2C_FIELDS = frozenset({b"upgrade", b"http2-settings"})
_OWN_ANSWER = (
    "HTTP/1.1 {}\r\nContent-Type: text/plain; charset=utf-8\r\nContent-Length: {}\r\nConnection: close\r\n\r\n"
)


class Http1Tracker(ParsingTracker):
    """Follows one exchange at a time: a request and its answer. It is over when both are complete."""

    def __init__(self, token: int, forwarded: bool) -> None:
        super().__init__(token, forwarded)
        self.unused = True
        self._head_ending = b"Tenure-Token: %d\r\n\r\n" % token
        self._request: RequestHead | None = None  # of the exchange under way
        self._request_body: Body | None = None  # while it is not complete
        self._answer_body: Body | None = None
        self._answer_begun = False  # its final head has passed
        self._awaits_continue = False  # the client may be keeping its body back
        self._last = False  # the connection ends with this exchange
        self._answers_in_drain = 0
        self._from_app = b""  # the beginning of a head, a chunk's size or a trailer
        self._notice = b""

    def take_notice(self, now: float) -> bytes:
        notice, self._notice = self._notice, b""
        return notice

    # Requests

    def from_client(self, data: Chunk, now: float) -> Chunk:
        if self.finished:
            return b""
        if self._request_body and _is_inside(self._request_body, data):
            self._awaits_continue = False
            return data
        searched, data, at = len(self.held), self.held + data, 0
        passed: list[bytes] = []
        try:
            if not self._request:
                if data[0] in b"\r\n":  # some clients end a body with an empty line
                    searched, data = 0, data.lstrip(b"\r\n")
                if at := find_head_end(data, 0, searched):
                    head = self._begin_exchange(RequestHead(data[:at]))
                    if at == len(data) and not self._request_body:  # as most requests are
                        self.held = b""
                        return head
                    passed.append(head)
            if self._request_body and at < len(data):
                self._awaits_continue = False
                at = self._request_body.take(data, at, passed)
        except MalformedError as error:
            self._answer_for_app(error.status, f"the request is not valid: {error}")
            return b""
        self.held = data[at:]
        if self._request_body and self._request_body.complete:
            self._request_body = None
            self._end_exchange_if_over()
        self.blocked = bool(self.held and self._request and not self._request_body)
        return b"".join(passed)

    def _begin_exchange(self, request: RequestHead) -> bytes:
        self._request_body = request.body()
        self._request, self.unused, self._last = request, False, not request.keeps_alive
        if request.noted:
            self._awaits_continue = request.noted.get(b"expect", b"").strip().lower() == b"100-continue"
            _drop_what_would_hide_the_token(request)
        return request.text[:-2] + self._head_ending

    # Answers

    def from_app(self, data: Chunk, now: float) -> Chunk:
        if self.finished:
            return b""
        if self._answer_body and _is_inside(self._answer_body, data):
            return data
        request = self._request
        if not request or (self._answer_begun and not self._answer_body):
            if not bytes(data).strip(b"\r\n"):
                return b""
            # Nobody asked, as with the 408 before an app closes an idle connection. Nothing can follow that.
            self._finish()
            return data
        searched, data, at = len(self._from_app), self._from_app + data, 0
        passed: list[bytes] = []
        try:
            while not self._answer_begun:
                while at < len(data) and data[at] in b"\r\n":  # some apps end a body with an empty line
                    searched, at = 0, at + 1
                if not (end := find_head_end(data, at, searched)):
                    break
                passed.append(self._read_answer_head(request, AnswerHead(data[at:end])))
                searched, at = 0, end
            if self._answer_body and at < len(data):
                at = self._answer_body.take(data, at, passed)
        except MalformedError as error:
            self._answer_for_app("502 Bad Gateway", f"the app's answer is not valid: {error}")
            return b""
        if self._answer_body and self._answer_body.complete:
            self._answer_body = None
        if self._answer_body or not self._answer_begun:
            self._from_app = data[at:]
        else:
            # An app that says more than it announced would have the rest taken for its next answer.
            if at < len(data) and data[at:].strip(b"\r\n"):
                self._last = True
            self._from_app = b""
            self._end_exchange_if_over()
        return b"".join(passed)

    def _read_answer_head(self, request: RequestHead, answer: AnswerHead) -> bytes:
        status = answer.status
        if status == 101 or (request.method == b"CONNECT" and 200 <= status < 300):
            if status == 101 and b"upgrade" not in request.noted:
                raise MalformedError("it switches protocols unasked")
            self._begin_tunnel()
            return answer.text
        if status < 200:
            self._awaits_continue = self._awaits_continue and status != 100
            return answer.text
        self._answer_body = answer.body(request.method)
        self._answer_begun = True
        if self._answer_body and request.method == b"GET" and b"content-type" in answer.noted:
            self.endless = answer.noted[b"content-type"].lower().startswith(b"text/event-stream")
        if self._awaits_continue and self._request_body:
            # The body may come now or never, so nobody can tell where the next request would begin.
            self._request_body, self._last = None, True
        elif self.forwarded or self.draining:
            # The client should connect again, to the leader. A request that it has sent already is not lost for that.
            self._answers_in_drain += self.draining
            self._last = self._last or not self._has_next_request() or self._answers_in_drain >= MAX_ANSWERS_IN_DRAIN
        if not answer.keeps_alive:
            self._last = True
        elif self._last:
            answer.keep_fields([*answer.without(_KEEP_ALIVE_FIELDS), (b"Connection", b"close")])
        return answer.text

    def _has_next_request(self) -> bool:
        return self.blocked and bool(self.held.strip(b"\r\n"))

    def _begin_tunnel(self) -> None:
        """From here on, each direction is like a body that ends with the connection."""
        self._request_body, self._answer_body = Body(), Body()
        self._answer_begun = self.endless = True
        self._release_held()

    # The end of an exchange

    def _end_exchange_if_over(self) -> None:
        if not self._answer_begun or self._answer_body or self._request_body:
            return
        if self._last:
            self._finish()
            return
        self._request, self.unused = None, True
        self._answer_begun = self._awaits_continue = self.endless = False
        if self.held:
            self._release_held()

    def _release_held(self) -> None:
        self.released, self.held, self.blocked = self.held, b"", False

    def _answer_for_app(self, status: str, cause: str) -> None:
        if self._answer_begun:
            raise BrokenStreamError(cause)
        body = f"Tenure's gate: {cause}\n".encode()
        head = _OWN_ANSWER.format(status, len(body)).encode()
        self._notice = head if self._request and self._request.method == b"HEAD" else head + body
        self.complaint = cause
        self._finish()

    def _finish(self) -> None:
        self.finished = True
        self.unused = self.blocked = self.endless = False
        self.held = self.released = self._from_app = b""


def _is_inside(body: Body, data: Chunk) -> bool:
    """Counts a chunk that lies wholly before the body's end. Such a chunk passes without being copied."""
    if type(body) is CountedBody and body.left > len(data):
        body.left -= len(data)
        return True
    return type(body) is Body


def _drop_what_would_hide_the_token(request: RequestHead) -> None:
    """A client's own token, its order to proxies to drop the gate's, and a switch to HTTP/2, which has none."""
    noted, dropped = request.noted, TOKEN_FIELDS
    if b"upgrade" in noted and not {b"h2c", b"h2"}.isdisjoint(list_items(noted[b"upgrade"])):
        dropped |= _H2C_FIELDS
    options = list_items(noted[b"connection"]) if b"connection" in noted else ()
    if dropped.isdisjoint(noted) and dropped.isdisjoint(options):
        return
    fields = request.without(dropped | {b"connection"})
    if kept := [option for option in options if option not in dropped]:
        fields.append((b"Connection", b", ".join(kept)))
    request.keep_fields(fields)
    request.noted = {name: value for name, value in noted.items() if name not in dropped}
