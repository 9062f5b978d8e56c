"""How a download shares a link with the rounds that go on meanwhile.

1. While a donor exchanges in a round, it sends nothing. But it pauses for at most `MOST_PAUSED` of a download's time,
   so that a joiner gets in even where rounds leave the link no rest. Having paused that much it sends for
   `STINT_SECONDS`, since only a piece that met no pause tells the joiner that it may ask for more.
2. What a joiner has asked for is soon in some queue, where a round would wait behind it. So it asks for only as much as
   arrives within a few round trips, which also keeps a slow donor from delaying the end.
3. A delay that even the smallest pieces meet is another program's queue, and counts as part of the round trip.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from p2pavg.net.node import Node
from p2pavg.net.tasks import Signal

MOST_PAUSED = 0.75

SMALLEST_PIECE = 16 << 10
LARGEST_PIECE = 32 << 20
PIECES_ASKED = 2  # of one donor at a time, so that its lane doesn't idle for a round trip between them
# From asking for a piece to its last byte. Half of it still has to cover a lost packet's second trip.
PIECE_SECONDS, PIECE_ROUND_TRIPS, LONGEST_PIECE_SECONDS = 0.1, 5, 2.0
STINT_SECONDS = LONGEST_PIECE_SECONDS


class Exchanges:
    """Those of a node's rounds, under any prefix, to which all its donors give way."""

    def __init__(self) -> None:
        self.count = 0
        self.ended = Signal()

    @contextmanager
    def one_more(self) -> Iterator[None]:
        self.count += 1
        try:
            yield
        finally:
            self.count -= 1
            self.ended.notify()


_exchanges: weakref.WeakKeyDictionary[Node, Exchanges] = weakref.WeakKeyDictionary()


def exchanges_of(node: Node) -> Exchanges:
    return _exchanges.setdefault(node, Exchanges())


def may_pause(paused: float, elapsed: float) -> bool:
    """In seconds, since the download began."""
    return paused < MOST_PAUSED * elapsed


def longest_pause(elapsed: float) -> float:
    """That can begin so many seconds into a download."""
    return elapsed * MOST_PAUSED / (1 - MOST_PAUSED)


class Pieces:
    """How much to ask of one donor."""

    def __init__(self) -> None:
        self.size = SMALLEST_PIECE
        self._round_trip = math.inf

    def on_piece(self, to_first_byte: float, to_last_byte: float) -> None:
        """The seconds since it was asked for. One that the donor has paused says nothing of the link."""
        self._round_trip = min(self._round_trip, to_first_byte)
        limit = min(PIECE_SECONDS + PIECE_ROUND_TRIPS * self._round_trip, LONGEST_PIECE_SECONDS)
        if to_last_byte < limit / 2:
            self.size = min(2 * self.size, LARGEST_PIECE)
        elif to_last_byte > limit and self.size > SMALLEST_PIECE:
            self.size //= 2
        elif self.size == SMALLEST_PIECE:
            self._round_trip = to_first_byte
