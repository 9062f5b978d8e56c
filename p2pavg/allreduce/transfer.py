"""What the two ends of a lane share in one round.

A contributor opens a lane to a strip's owner, sends its part of the strip, and reads the mean back on the same lane.
Positions are byte offsets in the wire form, so after a reset each direction resumes behind its last whole frame.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import trio

from p2pavg.allreduce import loans
from p2pavg.allreduce.frames import DATA, LOAN, WAIT, FrameBytes
from p2pavg.allreduce.meter import Meter
from p2pavg.allreduce.pace import Pace
from p2pavg.allreduce.payload import Payload
from p2pavg.allreduce.shares import Sizes, Strip
from p2pavg.errors import P2PAvgError, ProtocolError, Reason
from p2pavg.matchmaking.exclusion import Exclusion, Phase, exclude
from p2pavg.matchmaking.messages import Digest, Round
from p2pavg.net.channel import Channel
from p2pavg.net.identity import PeerID
from p2pavg.net.link import Link
from p2pavg.net.node import Node
from p2pavg.net.wire import Count, Message

T = TypeVar("T")

CPU_KERNELS = ("avx2", "portable")


class Opening(Message, frozen=True):
    round_id: Digest
    strip: Count
    attempt: Count
    position: Count  # up to where the mean has arrived
    frame_bytes: FrameBytes
    borrows: bool = False  # whether the mean may come as loans

    @property
    def wants_answer(self) -> bool:
        """Whether the owner sends `Resume`, before anything else but WAIT, and the part waits for it."""
        return self.attempt > 0 or self.borrows


class Resume(Message, frozen=True):
    position: Count  # up to where the part has arrived
    borrows: bool = False  # whether the part may come as loans


class Coming(NamedTuple):
    size: int
    loan: tuple[int, int] | None = None  # the addresses of the bytes and of their seal


class ExchangeError(P2PAvgError):
    """This member can't finish the round, through the fault of the one that `exclusion` names."""

    def __init__(self, exclusion: Exclusion) -> None:
        super().__init__(exclusion)
        self.exclusion = exclusion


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


async def run_kernel(node: Node, payload: Payload, size: int, function: Callable[..., T], *args: object) -> T:
    """Work on a device may wait for whatever the user has queued there, so it never runs on the network thread."""
    return await node.env.compute(size if payload.kernel in CPU_KERNELS else math.inf, function, *args)


@dataclass
class Transfer:
    node: Node
    round: Round
    seat: int
    payload: Payload
    staging: memoryview
    traffic: Traffic
    timeouts: Timeouts
    sizes: Sizes
    lender: loans.Lender
    pace: Pace
    meter: Meter = field(default_factory=Meter)
    lanes: dict[Channel, Link] = field(default_factory=dict)

    def peer_id(self, seat: int) -> PeerID:
        return self.round.seats[seat].member.contact.peer_id

    def link(self, seat: int) -> Link:
        return self.node.link(self.round.seats[seat].member.contact)

    def bounds(self, strip: Strip) -> Sequence[int]:
        """Batch i of the strip is the wire bytes bounds[i]:bounds[i + 1]."""
        return [self.payload.offsets[cut] for cut in strip.cuts]

    async def compute(self, size: int, function: Callable[..., T], *args: object) -> T:
        return await run_kernel(self.node, self.payload, size, function, *args)

    def blame(self, seat: int, detail: str) -> ExchangeError:
        """From here a dead peer and a dead link look alike. The coordinator tells them apart."""
        contact, own = self.round.seats[seat].member.contact, self.round.seats[self.seat].member
        return ExchangeError(exclude(contact, Phase.ALLREDUCE, Reason.UNREACHABLE, f"{own} {detail}"))

    @contextmanager
    def using(self, lane: Channel, seat: int, buffer: memoryview) -> Iterator[None]:
        self.lanes[lane] = self.link(seat)
        self.meter.watch(lane)
        lane.use_buffer(buffer)
        lane.stream.set_near(self.round.plan.near)
        try:
            yield
        finally:
            lane.drop_buffers()
            self.lanes.pop(lane).hear(lane.heard)

    async def send_data(self, lane: Channel, seat: int, data: memoryview, *, lend: bool) -> None:
        if lend:
            await lane.send(self.lender.lend(data), LOAN)
            lane.written += len(data)
        else:
            await lane.send_bulk(data, DATA)
        self.traffic.sent[self.peer_id(seat)] += len(data)

    async def next_data(self, lane: Channel, limit: int, *, may_wait: bool) -> Coming:
        """Skips WAIT frames, if the other end may send them. `read_data` must follow."""
        while (frame := await lane.next_frame(max(limit, loans.NOTE.size))) == (WAIT, 0) and may_wait:
            await lane.read_body(0)
        kind, coming = frame[0], Coming(frame[1])
        if frame == (LOAN, loans.NOTE.size) and lane.stream.peer_pid:
            address, size, seal = loans.NOTE.unpack(await lane.read_body(loans.NOTE.size))
            kind, coming = DATA, Coming(size, (address, seal))
        if kind != DATA or not 0 < coming.size <= limit:
            raise ProtocolError(f"it sent a frame of kind {kind} and {coming.size} bytes where data was due")
        return coming

    async def read_data(self, lane: Channel, seat: int, coming: Coming, room: memoryview) -> None:
        into = room[: coming.size]
        if coming.loan:
            await trio.lowlevel.checkpoint()  # many loans arrive in one read, and heartbeats need their turn
            arguments = (lane.stream.peer_pid, *coming.loan, self.round.id, into)
            await self.node.env.compute(coming.size, loans.borrow, *arguments)
            lane.arrived += coming.size
            lane.heard = self.node.pulse.now()
        else:
            await lane.read_body_into(into)
        self.traffic.received[self.peer_id(seat)] += coming.size

    def vouch(self, _now: float) -> None:
        """On a slow link heartbeats queue behind tensors, whose bytes are as good a sign of life."""
        for lane, link in self.lanes.items():
            link.hear(lane.heard)

    def count_reset(self, seat: int) -> None:
        self.traffic.resets[self.peer_id(seat)] += 1
        self.link(seat).resets += 1
