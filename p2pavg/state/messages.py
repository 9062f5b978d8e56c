"""What a joiner and a donor tell each other.

The joiner asks each member for an `Offer`, opens a lane to the best ones and sends `Fetch`. A donor answers with WAIT
frames until it has a snapshot, then with one `FetchAnswer`, and then with the DATA frames that each `PieceRequest` asks
for. A joiner with nothing to ask for sends WAIT frames, and an empty message once the snapshot may be dropped.
"""

from __future__ import annotations

import hashlib

from p2pavg.matchmaking.messages import Digest
from p2pavg.net.transport.frames import FrameBytes
from p2pavg.net.wire import MAX_NAME, Count, Finite, Message, Method, Text
from p2pavg.state.snapshot import Manifest


class Ask(Message, frozen=True):
    pass


class Offer(Message, frozen=True):
    mailbox: Count | None  # for lanes; None if it shares nothing
    priority: Finite
    load: Count  # the downloads that it is serving


class Fetch(Message, frozen=True):
    checksum: Digest  # of a snapshot that has partly arrived, from this donor or another
    frame_bytes: FrameBytes
    max_load: Count | None  # above it, an equal donor is less busy
    helper: bool  # it will be asked for pieces only if its snapshot is the same as another donor's


class PieceRequest(Message, frozen=True):
    start: Count
    stop: Count


class FetchAnswer(Message, frozen=True):
    manifest: Manifest | None = None
    refusal: Text | None = None  # with neither, it is over `max_load`


def offer_method(prefix: str) -> Method[Ask, Offer]:
    return Method(method_name("state.offer", prefix), Ask, Offer)


def method_name(method: str, prefix: str) -> str:
    """A prefix may be longer than a method's name. Then its hash stands in, behind a sign that no other name has."""
    name = f"{method}/{prefix}"
    return name if len(name) <= MAX_NAME else f"{method}#{hashlib.sha256(prefix.encode()).hexdigest()}"
