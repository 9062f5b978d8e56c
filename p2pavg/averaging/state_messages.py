"""What a joiner and a donor tell each other.

The joiner asks every member for an `Offer`, opens a lane to the best one and sends `Fetch`. A donor that can't be
dialled is sent `Push` instead, and opens the lane itself. It answers with WAIT frames until it has a snapshot, then
with one `Answer`, and then with the snapshot's bytes in DATA frames.
"""

from __future__ import annotations

from p2pavg.allreduce.frames import FrameBytes
from p2pavg.averaging.state_format import Manifest
from p2pavg.matchmaking.messages import Digest
from p2pavg.net.wire import Count, Finite, Message, Method, Text


class Ask(Message, frozen=True):
    pass


class Offer(Message, frozen=True):
    mailbox: Count | None  # for lanes; None if it shares nothing
    priority: Finite
    load: Count  # the downloads that it is serving


class Fetch(Message, frozen=True):
    checksum: Digest  # of a snapshot that has partly arrived, from this donor or another
    position: Count  # up to where
    frame_bytes: FrameBytes
    max_load: Count | None  # above it, an equal donor is less busy


class Push(Message, frozen=True):
    mailbox: Count
    fetch: Fetch


class Answer(Message, frozen=True):
    manifest: Manifest | None = None
    refusal: Text | None = None  # with neither, it is over `max_load`


def offer_method(prefix: str) -> Method[Ask, Offer]:
    return Method(f"state.offer/{prefix}", Ask, Offer)


def push_method(prefix: str) -> Method[Push, Ask]:
    return Method(f"state.push/{prefix}", Push, Ask)
