"""The protocol on a node's port, and its limits.

A frame is a four-byte length and one MessagePack array, whose first item says which struct it is. Whoever dials
sends Hello and gets Welcome. A request has an id, which its answer repeats.
"""

import re
from enum import IntEnum

from msgspec import Struct, msgpack

from tenure.common import names
from tenure.raft.core.machine import Command, Purge
from tenure.raft.core.messages import Message, RaftMember

VERSION = 1

MAX_FRAME_BYTES = 1024 * 1024
MAX_KEY_BYTES = 1024
MAX_VALUE_BYTES = 256 * 1024
MAX_VERSION_BYTES = 128
MAX_TXN_OPERATIONS = 64
MAX_TXN_BYTES = 512 * 1024

_KEY = re.compile(r"[ -.0-~]+(?:/[ -.0-~]+)*")

Endpoint = tuple[str, int]


class Junk(ValueError):
    """The other side does not speak this protocol."""


class _Frame(Struct, frozen=True, array_like=True, gc=False):
    pass


class Hello(_Frame, frozen=True, tag=10):
    version: int
    node: str = ""  # given by a node that will send Raft messages
    port: int = 0  # at which that node is reached


class Welcome(_Frame, frozen=True, tag=11):
    node: str
    expires_in: float | None  # seconds until the dialler's certificate ends, and the connection with it


class Notice(_Frame, frozen=True, tag=12):
    """Sent to each client after Welcome and whenever it changes, so that none has to search for a new leader."""

    cluster: str
    term: int
    serving: bool
    others: tuple[Endpoint, ...]


class Code(IntEnum):
    NOT_LEADER = 1  # nothing was done
    BUSY = 2  # nothing was done
    REFUSED = 3  # nothing was done, and asking again will not help
    UNKNOWN = 4


class Failed(_Frame, frozen=True, tag=13):
    id: int  # 0: the connection itself
    code: Code
    reason: str
    over_quota: bool = False  # tell the caller at once. A client of 0.1.0 goes by the code alone


class Get(_Frame, frozen=True, tag=20):
    id: int
    key: str
    quorum: bool = False  # do not use the lease


class Watch(_Frame, frozen=True, tag=21):
    """Answered by a GetResult now and after each change, until the node stops leading."""

    id: int
    key: str


class Unwatch(_Frame, frozen=True, tag=22):
    id: int


class GetResult(_Frame, frozen=True, tag=23):
    id: int
    item: tuple[bytes, str] | None  # value and version


class List(_Frame, frozen=True, tag=24):
    id: int
    folder: str
    after: str


class Page(_Frame, frozen=True, tag=25):
    id: int
    items: list[tuple[str, bytes, str]]
    more: bool


class Propose(_Frame, frozen=True, tag=26):
    id: int
    command: Command


class Done(_Frame, frozen=True, tag=27):
    id: int
    version: str | None  # None: a check failed


class NodeStatus(Struct, frozen=True):
    """What a node reports of itself to the operator."""

    id: str
    address: str
    cluster: str = ""
    role: str = "follower"
    term: int = 0
    leader: str = ""
    last_index: int = 0
    last_term: int = 0
    commit: int = 0
    members: tuple[RaftMember, ...] = ()
    members_index: int = 0
    ready: bool = False
    version: str = ""
    serving: bool = False  # it leads, and knows what is committed
    active: tuple[str, ...] = ()  # from the leader: the members that answer it
    caught_up: tuple[str, ...] = ()
    rolled_back: tuple[str, ...] = ()  # from the leader: the members that have lost entries which they acknowledged


class Order(Struct, frozen=True):
    """What the operator may tell a node to do."""

    at: str  # the node's advertised address
    node: str  # and its identity, so that an order never reaches its replacement
    cluster: str


class Bootstrap(Order, frozen=True, tag="bootstrap"):
    members: tuple[RaftMember, ...]


class ChangeMembers(Order, frozen=True, tag="members"):
    members: tuple[RaftMember, ...]
    after: int  # the `members_index` that this follows from


class TransferLeadership(Order, frozen=True, tag="transfer"):
    to: str = ""


class Recover(Order, frozen=True, tag="recover"):
    """Become the only member of the new cluster `into`, keeping all data but the keys that end in one of `drop`."""

    into: str
    drop: tuple[str, ...] = ()


class Reset(Order, frozen=True, tag="reset"):
    """Forget everything, identity included."""


AnyOrder = Bootstrap | ChangeMembers | TransferLeadership | Recover | Reset


class AdminRequest(_Frame, frozen=True, tag=30):
    """Answered by a Report."""

    id: int
    order: AnyOrder | None
    hints: dict[str, Endpoint]  # where advertised addresses are now, in case DNS does not know


class Report(_Frame, frozen=True, tag=31):
    id: int
    status: NodeStatus


Request = Get | List | Propose | Watch | Unwatch | AdminRequest
Answer = Failed | GetResult | Page | Done | Report
Frame = Message | Hello | Welcome | Notice | Request | Answer

_encode = msgpack.Encoder().encode
_decode = msgpack.Decoder(Frame).decode


def encode(frame: Frame) -> bytes:
    body = _encode(frame)
    return len(body).to_bytes(4) + body


class Decoder:
    """Turns one connection's bytes into frames."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self.frame_bytes = 0  # of the last frame

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next(self) -> Frame | None:
        """None until a whole frame has arrived. Raises Junk."""
        buffer = self._buffer
        if len(buffer) < 4:
            return None
        end = 4 + int.from_bytes(buffer[:4])
        if end > 4 + MAX_FRAME_BYTES:
            raise Junk(f"a frame of {end - 4} bytes is over the limit of {MAX_FRAME_BYTES}")
        if len(buffer) < end:
            return None
        try:
            frame: Frame = _decode(buffer[4:end])
        except (ValueError, RecursionError) as error:
            raise Junk(f"a frame cannot be read: {error}") from None
        del buffer[:end]
        self.frame_bytes = end
        return frame


def parse_address(address: str) -> Endpoint:
    """`HOST`, `HOST:PORT` or `[IPV6]:PORT`."""
    match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+))(?::([0-9]{1,5}))?", address.strip(), re.ASCII)
    if not match or not 0 < int(match[3] or names.RAFT_PORT) < 65536:
        raise ValueError(f"{address!r} is not an address of the form HOST or HOST:PORT")
    return (match[1] or match[2]).lower(), int(match[3] or names.RAFT_PORT)


def format_address(endpoint: Endpoint) -> str:
    host, port = endpoint
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def key_fault(key: str) -> str | None:
    if len(key) > MAX_KEY_BYTES:
        return f"a key of {len(key)} characters is over the limit of {MAX_KEY_BYTES}"
    return None if _KEY.fullmatch(key) else f"the key {key!r} is not a path of printable ASCII"


def folder_fault(folder: str) -> str | None:
    return key_fault(folder[:-1]) if folder.endswith("/") else f"the folder {folder[:80]!r} must end in a slash"


def command_fault(command: Command) -> str | None:
    """The limit that the command breaks, if any."""
    if isinstance(command, Purge):
        return folder_fault(command.folder)
    keys = [*command.checks, *command.puts, *command.deletes]
    if len(keys) > MAX_TXN_OPERATIONS:
        return f"a transaction of {len(keys)} operations is over the limit of {MAX_TXN_OPERATIONS}"
    size = 0
    for key in keys:
        if fault := key_fault(key):
            return fault
    for key, value in command.puts.items():
        if len(value) > MAX_VALUE_BYTES:
            return f"a value of {len(value)} bytes is over the limit of {MAX_VALUE_BYTES}"
        if key in command.deletes:
            return f"the key {key!r} is both put and deleted"
        size += len(key) + len(value)
    if size > MAX_TXN_BYTES:
        return f"a transaction of {size} bytes is over the limit of {MAX_TXN_BYTES}"
    for version in command.checks.values():
        if version and len(version) > MAX_VERSION_BYTES:
            return f"a version of {len(version)} characters is over the limit of {MAX_VERSION_BYTES}"
    return None
