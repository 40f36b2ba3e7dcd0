"""What two members say on a link, over which one forwards connections to the other, one after another.

Each frame is a kind (one byte), a length (four) and a payload. Frames, and not the bare stream, because TLS
as asyncio offers it has no half-close, and because the leader must be able to give a connection back.

    member                          leader
    HELLO (names the tenure)  ->
                              <-    READY     it leads, and its app has accepted
    DATA, END                 <->   DATA, END
                              <-    TAKEN     something has passed; DATA and END say so too
                              <-    RETURNED  in place of READY or TAKEN: nothing has reached the app
                              <-    FREE      after the member's END: the link can take another HELLO

END is a half-close. A link that closes without one stands for a reset.
Links are used again because a handshake costs some twenty times as much as the rest of a short connection.
"""

from enum import IntEnum

from tenure.agent.settings import PortNumber
from tenure.election.records import Value

# The payloads of a RETURNED that mean "look for another leader" and "ask again, and go on waiting". Any other is a
# cause to log before trying again.
TENURE_OVER = b"that tenure is over"
NOT_SERVING_YET = b"its app is not ready to lead yet"

Address = tuple[str, PortNumber]


class FrameKind(IntEnum):
    HELLO = 1
    READY = 2
    TAKEN = 3
    RETURNED = 4
    DATA = 5
    END = 6
    FREE = 7


class ForwardRequest(Value, frozen=True, kw_only=True):
    """The payload of HELLO, also called the preamble."""

    group: str  # the key prefix, which holds the group's UID
    election: str
    port: str
    uid: str  # of the member that is meant: its address may have passed to another pod
    token: int
    client: Address | None = None
    dialed: Address | None = None
