"""A message that lists the members says much the same of each, and goes to all of them. So a long one is deflated."""

from __future__ import annotations

import zlib
from typing import TypeVar

from p2pavg.errors import ProtocolError
from p2pavg.matchmaking.messages import Packed
from p2pavg.net import wire

M = TypeVar("M")

SHORTEST, LONGEST = 2 << 10, 4 << 20  # a longer one would hold the network thread up
WORTHWHILE = 0.9  # of its size


def pack(message: M, shortest: int = SHORTEST) -> M | Packed:
    if shortest <= len(data := wire.encode(message)) <= LONGEST:
        if len(deflated := zlib.compress(data, level=4)) < WORTHWHILE * len(data):
            return Packed(deflated)
    return message


def unpack(message: M | Packed, kind: type[M]) -> M:
    """Raises ProtocolError."""
    if not isinstance(message, Packed):
        return message
    inflater = zlib.decompressobj()
    try:
        data = inflater.decompress(message.data, LONGEST + 1)
    except zlib.error as error:
        raise ProtocolError(f"malformed message: {error}") from None
    if len(data) > LONGEST or not inflater.eof:
        raise ProtocolError(f"malformed message: it is cut short, or unpacks to over {LONGEST} bytes")
    return wire.decode(data, kind)
