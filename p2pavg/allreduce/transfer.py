"""What the two ends of a lane share in one round.

A contributor opens a lane to a strip's owner, sends its part of the strip, and reads the mean back on the same lane.
Positions are byte offsets in the wire form, so after a reset each direction resumes behind its last whole frame.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from p2pavg.allreduce.shares import Sizes
from p2pavg.errors import Reason
from p2pavg.matchmaking.exclusion import ExchangeError, Phase, exclude
from p2pavg.matchmaking.messages import Digest, Member, Round
from p2pavg.net.identity import PeerID
from p2pavg.net.transport.frames import FrameBytes
from p2pavg.net.wire import Count, Message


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
class Timeouts:
    """How long a lane may carry nothing."""

    sender: float
    reducer: float

    @property
    def keepalive(self) -> float:
        return self.reducer / 10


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

    def blame(self, seat: int, detail: str) -> ExchangeError:
        """From here a dead peer and a dead link look alike. The coordinator tells them apart."""
        detail = f"{self.member(self.seat)} {detail}"
        return ExchangeError(exclude(self.member(seat).contact, Phase.ALLREDUCE, Reason.UNREACHABLE, detail))
