"""Typed msgpack: every message from a peer is checked against its declared type as it is decoded."""

from __future__ import annotations

import functools
from typing import Annotated, Any, Generic, TypeVar, cast

import msgpack
import msgspec

from p2pavg.errors import ProtocolError
from p2pavg.net.address import Address
from p2pavg.net.identity import PeerID

T = TypeVar("T")
Request = TypeVar("Request")
Response = TypeVar("Response")

MAX_MESSAGE = 32 << 20
MAX_ADDRESSES = 16
MAX_NEARBY = 4  # addresses of a peer's own network, or of one via
MAX_VIAS = 3
MAX_NAME = 128
MAX_TEXT = 2000
MAX_FINITE = 1.7e308
MAX_DEPTH = 1024  # msgpack's own limit on nesting

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**63 - 1)]
Name = Annotated[str, msgspec.Meta(max_length=MAX_NAME)]
Text = Annotated[str, msgspec.Meta(max_length=MAX_TEXT)]
Finite = Annotated[float, msgspec.Meta(ge=-MAX_FINITE, le=MAX_FINITE)]
NonNegative = Annotated[float, msgspec.Meta(ge=0, le=MAX_FINITE)]


class Message(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """Fields travel by position."""


class Via(Message, frozen=True):
    """A neighbour to which a peer stays connected, and which passes requests on to it."""

    peer_id: PeerID
    incarnation: Count
    name: Name
    addresses: Annotated[tuple[Address, ...], msgspec.Meta(max_length=MAX_NEARBY)]
    relays: bool

    @property
    def contact(self) -> Contact:
        return Contact(self.peer_id, self.incarnation, self.name, self.addresses)


class Ways(Message, frozen=True):
    """How to reach a peer where its addresses don't."""

    nearby: Annotated[tuple[Address, ...], msgspec.Meta(max_length=MAX_NEARBY)]  # where it listens, in its own network
    vias: Annotated[tuple[Via, ...], msgspec.Meta(max_length=MAX_VIAS)] = ()
    keeps_ports: bool = False  # its router does, so a punch is likely to work


class Contact(Message, frozen=True):
    """One incarnation of a peer, and where to dial it. A client has no addresses, nor has a peer behind NAT."""

    peer_id: PeerID
    incarnation: Count
    name: Name
    addresses: Annotated[tuple[Address, ...], msgspec.Meta(max_length=MAX_ADDRESSES)]
    revision: Count = 0  # rises with each change; 0 for a via, which is known only by hearsay
    ways: Ways | None = None

    @property
    def dialable(self) -> bool:
        return bool(self.addresses)

    @property
    def behind_nat(self) -> bool:
        """Whether it listens where outsiders can't dial it, and has to be reached by another route."""
        return not self.addresses and self.ways is not None and bool(self.ways.nearby)

    @property
    def listens(self) -> bool:
        """Whether it takes connections and lanes, by one route or another."""
        return self.dialable or self.behind_nat

    def __str__(self) -> str:
        return label(self.name, self.peer_id)


class Method(Generic[Request, Response]):
    """The name and types of a remote call. Its handler may run twice for one call, after a reset."""

    def __init__(self, name: str, request: type[Request], response: type[Response]) -> None:
        self.name, self.request, self.response = name, request, response


def printable(text: str) -> str:
    """Another peer's words, made safe for a log line or a terminal, and short enough to be passed on."""
    if not text.isprintable():
        text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    return text if len(text) <= MAX_TEXT else text[: MAX_TEXT - 3] + "..."


def label(name: str, peer_id: PeerID) -> str:
    """How messages refer to a peer. Names need not be unique, so the end of its id follows."""
    return f"{printable(name)} (..{str(peer_id)[-6:]})"


encode = msgspec.msgpack.Encoder().encode


def check_structure(data: bytes | bytearray | memoryview | msgspec.Raw) -> None:
    """Refuse what would hurt a decoder: deep nesting, and containers that claim more items than follow.

    msgspec recurses on the C stack, which Python's recursion limit doesn't always protect. `skip` is a loop that builds
    nothing. Each level takes a byte at least, so a short message needs no check.
    """
    if len(data) <= MAX_DEPTH:
        return
    unpacker = msgpack.Unpacker(read_size=len(data), max_buffer_size=len(data))
    try:
        unpacker.feed(data)
        unpacker.skip()
    except msgpack.StackError:
        raise ProtocolError(f"malformed message: nested more than {MAX_DEPTH} deep") from None
    except (msgpack.UnpackException, ValueError):
        raise ProtocolError("malformed message: it is cut short, or isn't msgpack") from None


def decode(data: bytes | bytearray | memoryview | msgspec.Raw, kind: type[T]) -> T:
    check_structure(data)
    try:
        message: T = _decoder(cast("Any", kind)).decode(data)
    except (msgspec.MsgspecError, RecursionError, UnicodeDecodeError, OverflowError) as error:
        raise ProtocolError(f"malformed message: {printable(str(error))}") from None
    return message


@functools.cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind)
