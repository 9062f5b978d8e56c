"""What a joiner and a donor tell each other.

The joiner asks each holder for an `Offer`, opens a lane to the best ones and sends `Fetch`. A donor answers with WAIT
frames until it has a snapshot, then with one `FetchAnswer`, and then with the DATA frames that each `PieceRequest` asks
for, or with more WAIT frames while it pauses. A joiner with nothing to ask for sends WAIT frames, and an empty message
once the snapshot may be dropped.
"""

from __future__ import annotations

import hashlib
from typing import Annotated

import msgspec

from p2pavg.net.transport.frames import FrameBytes
from p2pavg.net.wire import Count, Finite, Message, Method, Text
from p2pavg.state.snapshot import Checksum, Manifest

MAX_WHICH = 256


class Ask(Message, frozen=True):
    pass


class Offer(Message, frozen=True):
    priority: Finite | None = None  # None if it shares nothing
    load: Count = 0  # the downloads that it is serving


class Fetch(Message, frozen=True):
    checksum: Checksum  # of a snapshot that has partly arrived, from this donor or another
    frame_bytes: FrameBytes
    max_load: Count | None  # above it, an equal donor is less busy
    helper: bool  # it will be asked for pieces only if its snapshot is the same as another donor's
    which: Annotated[bytes, msgspec.Meta(max_length=MAX_WHICH)] = b""  # of the donor's states, in its owner's words


class PieceRequest(Message, frozen=True):
    start: Count
    stop: Count


class FetchAnswer(Message, frozen=True):
    manifest: Manifest | None = None
    refusal: Text | None = None  # with neither, it is over `max_load`


def mailbox(prefix: str) -> int:
    """Where a node's donor for this prefix takes lanes."""
    return int.from_bytes(hashlib.sha256(prefix.encode()).digest()[:8]) >> 2


def offer_method(prefix: str) -> Method[Ask, Offer]:
    return Method(f"state.offer/{mailbox(prefix)}", Ask, Offer)  # a prefix may be longer than a method's name
