"""The states of one connection through the gate, and every move between them.

Theory of operation
-------------------

Several pods, the members of a group, run copies of one app. One member at a time holds a lease and leads. Its time as
leader is a tenure, which has a number, the token. Clients should reach only the leader's app, but Kubernetes may send a
client to any member. So each member has a gate, a TCP proxy that stands between the clients and its app.

A connection through the gate has two ends. Its *front* is the client. Its *back* is the app if this member leads, and
otherwise a *link* to the leader's gate. There the same link is the front of another connection, whose back is the app.
While nobody leads, a connection has no back, and the gate holds it.

One question decides what the gate may do with a connection: can an app have seen any of it?

- If not, the connection is *movable*. The gate can take its back away and attach another, and the client notices
  nothing. The client's first bytes are kept for that.
- Once a byte or a half-close has *passed* to or from an app, the connection belongs to that tenure. Sending its
  bytes elsewhere could run a request twice, so it can only end. Whatever is read from then on is checked against the
  lease before it is written (`guard.py`).
- Between the two lies OFFERED. The client's bytes have gone down a link, and only the leader knows whether they have
  passed. It answers TAKEN or RETURNED. If the link breaks first, the gate must assume that they have.

      +------------------------- RESTING <------------------+   +--> LINGERING --+
      |                                                     |   |                |
      | +-> DIALING_APP ------> AT_APP -------------------> SERVING -------------+
      v |                                                                        +--> CLOSING --> CLOSED
      HELD                                                                       |
        +-> DIALING_LEADER ---> AT_LEADER <--> OFFERED ---> FORWARDING ----------+

On a port whose protocol the gate parses (`protocols/`), the question is asked for each request. Once the app has
answered all that it has seen, the connection can outlast the tenure. It loses its back and *rests* until its client
speaks, and then starts again like a new one. If the client has been told that no more requests are taken, the
connection *lingers* until the client closes, because a close with unread input would destroy the end of the answer.

A client takes a clean close for the end of an answer, so the gate passes on the app's close and never makes one up.
When the gate has to end a connection, it resets it. The one exception is a protocol that knows for certain that no
answer is under way.

`connection.py` and `parsed_connection.py` react to what the ends report, and `gate.py` to the election and to time.
They change a state only by looking it up in TRANSITIONS, so a move that is not listed here cannot happen.
"""

from enum import IntEnum, auto


class ConnectionState(IntEnum):
    HELD = auto()  # no back
    DIALING_APP = auto()
    DIALING_LEADER = auto()  # a link is being made, or the leader has yet to answer READY
    AT_APP = auto()  # the app has accepted, and nothing has passed
    AT_LEADER = auto()  # the leader's app has accepted, and nothing has passed
    OFFERED = auto()
    SERVING = auto()  # bytes pass between the front and this member's app
    FORWARDING = auto()  # bytes pass between the client and the leader
    RESTING = auto()  # between two requests, with no back
    LINGERING = auto()  # after its last answer, with no back; what the client still sends is dropped
    CLOSING = auto()  # nothing more is read, and an end still has bytes to send
    CLOSED = auto()


class Move(IntEnum):
    DIAL_APP = auto()
    DIAL_LEADER = auto()
    ACCEPT = auto()  # the back is ready for bytes
    DETACH = auto()  # the back is taken away
    OFFER = auto()
    RETURN = auto()  # the leader says that nothing has passed
    PASS = auto()  # the first byte or half-close passes
    REST = auto()
    WAKE = auto()  # a resting client begins its next request
    LINGER = auto()
    CLOSE = auto()
    END = auto()  # by a reset, by giving it back to the member that forwarded it, or as the last bytes are sent


_S, _M = ConnectionState, Move

TRANSITIONS: dict[ConnectionState, dict[Move, ConnectionState]] = {
    _S.HELD: {_M.DIAL_APP: _S.DIALING_APP, _M.DIAL_LEADER: _S.DIALING_LEADER, _M.DETACH: _S.HELD, _M.END: _S.CLOSED},
    _S.DIALING_APP: {_M.ACCEPT: _S.AT_APP, _M.DETACH: _S.HELD, _M.END: _S.CLOSED},
    _S.DIALING_LEADER: {_M.ACCEPT: _S.AT_LEADER, _M.DETACH: _S.HELD, _M.END: _S.CLOSED},
    _S.AT_APP: {_M.PASS: _S.SERVING, _M.DETACH: _S.HELD, _M.END: _S.CLOSED},
    _S.AT_LEADER: {_M.OFFER: _S.OFFERED, _M.PASS: _S.FORWARDING, _M.DETACH: _S.HELD, _M.END: _S.CLOSED},
    _S.OFFERED: {_M.OFFER: _S.OFFERED, _M.PASS: _S.FORWARDING, _M.RETURN: _S.AT_LEADER, _M.END: _S.CLOSED},
    _S.SERVING: {_M.REST: _S.RESTING, _M.LINGER: _S.LINGERING, _M.CLOSE: _S.CLOSING, _M.END: _S.CLOSED},
    _S.RESTING: {_M.WAKE: _S.HELD, _M.CLOSE: _S.CLOSING, _M.END: _S.CLOSED},
    _S.LINGERING: {_M.CLOSE: _S.CLOSING, _M.END: _S.CLOSED},
    _S.FORWARDING: {_M.CLOSE: _S.CLOSING, _M.END: _S.CLOSED},
    _S.CLOSING: {_M.END: _S.CLOSED},
    _S.CLOSED: {},
}

# The states in which a connection waits for a back, for a limited time.
WAITING = frozenset({_S.HELD, _S.DIALING_APP, _S.DIALING_LEADER})
# The states in which it has had a back, and needs none now.
PARKED = frozenset({_S.RESTING, _S.LINGERING})
