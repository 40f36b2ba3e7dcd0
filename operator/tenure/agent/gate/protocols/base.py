"""The interface of a protocol."""

# Bytes on their way through the gate. A view is of a shared buffer, so whoever keeps one must copy it.
Chunk = bytes | memoryview


class BrokenStreamError(Exception):
    """A peer has broken the protocol, and nothing but a reset can tell the other one so."""


class RequestTracker:
    """Follows one connection at the leader's gate, so that a handover can come between two of its requests.

    It sees each chunk after the lease has been checked, and does no I/O. What it returns is what passes, so it may add
    to a chunk, change it or keep a part of it back. It may raise BrokenStreamError.
    """

    __slots__ = ()

    def from_client(self, data: Chunk, now: float) -> Chunk:
        raise NotImplementedError

    def from_app(self, data: Chunk, now: float) -> Chunk:
        raise NotImplementedError

    def seems_idle(self, now: float) -> bool:
        """A guess that no request is under way. A connection that is ended on a guess gets a reset, not a close."""
        return False


class ParsingTracker(RequestTracker):
    """Knows where requests begin and end. The connection reads these attributes after each call, and acts on them."""

    def __init__(self, token: int, forwarded: bool) -> None:
        self.token = token
        self.forwarded = forwarded
        self.draining = False
        self.unused = False  # all that the app has seen is answered, so the rest may go to another app
        self.endless = False  # it carries a stream that no handover should wait for
        self.finished = False  # its last answer is complete. Nothing more passes, and both ends get a clean close.
        self.mutes_app = False  # the app should not be read for now; `take_notice` is called until that changes
        self.complaint = ""  # for the log: why the gate has answered in the app's place
        self.held = b""  # from the client, and not passed yet
        self.blocked = False  # `held` waits for the app, and not for more from the client
        self.released = b""  # was held, and is to be treated as if it had just been read
        self.successor: RequestTracker | None = None  # follows the connection from now on

    def begin_drain(self) -> None:
        """The client should use this connection for no new request."""
        self.draining = True

    def take_notice(self, now: float) -> bytes:
        """What the gate itself has to say to the client at this point of the stream, if it is draining or finished."""
        return b""
