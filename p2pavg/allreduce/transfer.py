"""What the two ends of a lane share in one round: the strips and buffer sizes that follow from its plan, and messages.

A contributor opens a lane to a strip's owner, sends its part of the strip, and reads the mean back on the same lane.
Positions are byte offsets in the wire form, so after a reset each direction resumes behind its last whole frame.
"""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from p2pavg.matchmaking import blame
from p2pavg.matchmaking.blame import Timeouts
from p2pavg.matchmaking.messages import Digest, Member, Plan, Round
from p2pavg.matchmaking.report import ExchangeError
from p2pavg.net.identity import PeerID
from p2pavg.net.transport.frames import FrameBytes
from p2pavg.net.wire import Count, Message

BUFFER_BYTES = 30 << 20  # for all of a member's lanes in one round
CIPHER_BUFFERS = 4  # for each strip that two members exchange: both directions, of our lane and of theirs
SMALLEST_FRAME = 2 << 10
WINDOW_BYTES = 2 << 20  # from each member, so that a round can open with a burst long enough to measure


class Strip(NamedTuple):
    """A run of chunks that one owner reduces, with a lane of its own from every other member."""

    number: int
    owner: int
    start: int  # in wire bytes
    stop: int
    cuts: tuple[int, ...]  # batch i, which is encoded and reduced in one call, is the chunks cuts[i]:cuts[i + 1]


class Sizes(NamedTuple):
    frame: int  # the most bytes in one; a batch takes several only if it is a single chunk
    window: int  # the most unreduced bytes that an owner holds of one lane, unless one batch has more


def choose_sizes(plan: Plan) -> Sizes:
    """Frames shrink as a group grows. A window can't go below one chunk, so at last frames get smaller than that.

    With the default chunks, the buffers therefore outgrow `BUFFER_BYTES` beyond 320 members, to 52 MiB at 1,024.
    """
    allowance = BUFFER_BYTES // (max(len(plan.parts) - 1, 1) * plan.lanes)
    frame = max(min(plan.frame_bytes, allowance // (CIPHER_BUFFERS + 2)), SMALLEST_FRAME)
    return Sizes(frame, min(allowance - CIPHER_BUFFERS * frame, max(2 * frame, WINDOW_BYTES)))


def cut_strips(plan: Plan, offsets: Sequence[int], frame_bytes: int) -> list[Strip]:
    """Whole numbers only, so that every member gets the same strips."""
    total, weight = offsets[-1], sum(plan.parts) * plan.lanes
    ends = itertools.accumulate(part for part in plan.parts for _ in range(plan.lanes))
    bounds = [0, *(bisect.bisect_left(offsets, total * end // weight) for end in ends)]
    runs = [(index, lo, hi) for index, (lo, hi) in enumerate(itertools.pairwise(bounds)) if lo < hi]
    return [
        Strip(number, index // plan.lanes, offsets[lo], offsets[hi], _batches(offsets, lo, hi, frame_bytes))
        for number, (index, lo, hi) in enumerate(runs)
    ]


def _batches(offsets: Sequence[int], start: int, stop: int, frame_bytes: int) -> tuple[int, ...]:
    cuts = [start]
    while cuts[-1] < stop:
        fitting = bisect.bisect_right(offsets, offsets[cuts[-1]] + frame_bytes) - 1
        cuts.append(min(stop, max(fitting, cuts[-1] + 1)))
    return tuple(cuts)


class Opening(Message, frozen=True):
    round_id: Digest
    strip: Count
    attempt: Count
    position: Count  # up to where the mean has arrived
    frame_bytes: FrameBytes
    borrows: bool  # whether the mean may come as loans

    @property
    def wants_answer(self) -> bool:
        """Whether the owner sends `Resume`, before anything else but WAIT, and the part waits for it."""
        return self.attempt > 0 or self.borrows


class Resume(Message, frozen=True):
    position: Count  # up to where the part has arrived
    borrows: bool  # whether the part may come as loans


@dataclass
class Traffic:
    """Tensor bytes and broken lanes, by peer."""

    sent: Counter[PeerID] = field(default_factory=Counter)
    received: Counter[PeerID] = field(default_factory=Counter)
    resets: Counter[PeerID] = field(default_factory=Counter)

    def total(self) -> int:
        return self.sent.total() + self.received.total()


@dataclass(frozen=True)
class Seating:
    """A round as one member takes part in it. All of this is settled before the first byte moves."""

    round: Round
    seat: int  # this member's
    auxiliary: bool  # it only reduces for others
    timeouts: Timeouts
    sizes: Sizes

    @property
    def contributes(self) -> bool:
        return bool(self.round.seats[self.seat].weight)

    def member(self, seat: int) -> Member:
        return self.round.seats[seat].member

    def accuse(self, seat: int, detail: str) -> ExchangeError:
        return blame.accuse(self.member(self.seat), self.member(seat), detail)
