"""Hands a round's lanes to its flow, in either role, and is the only one to count what they carry."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import trio

from p2pavg import _native
from p2pavg.allreduce.meter import Meter
from p2pavg.allreduce.pumps import TaskPump, ThreadPump
from p2pavg.allreduce.sealing import Sealer
from p2pavg.allreduce.transfer import Traffic
from p2pavg.errors import ConnectionLostError
from p2pavg.matchmaking.messages import Round
from p2pavg.net.link import Link
from p2pavg.net.node import Node
from p2pavg.net.transport.channel import Channel

VOUCHED_TICKS = 3  # how long the flow goes on saying that this member is alive, if this thread stalls


@dataclass
class _Carried:
    link: Link
    wire: _native.Wire | None = None
    counted: tuple[int, ...] = (0, 0, 0, 0)


class Carrier:
    def __init__(self, node: Node, round_: Round, flow: _native.Flow, traffic: Traffic) -> None:
        self.flow = flow
        self._node, self._round, self._traffic = node, round_, traffic
        self._pump = ThreadPump(flow) if node.env.has_real_sockets else TaskPump(flow)
        self._meter = Meter(self._count_all)
        self._carried: dict[Channel, _Carried] = {}
        self._on_staged: Callable[[], None] | None = None  # until it has been called
        self._waits: dict[trio.Event, Callable[[], object]] = {}

    async def run(self, tasks: trio.Nursery, on_staged: Callable[[], None], *, is_brief: bool) -> None:
        """The flow moves until this is cancelled. From then on, its memory and what was lent may change.

        A round that `is_brief` is expected to end before the meter's first sample.
        """
        self._on_staged = on_staged
        self._vouch(0)
        self._node.pulse.add(self._vouch)
        try:
            if not is_brief:
                tasks.start_soon(self._meter.run)
            await self._pump.run(tasks, self._on_news)
        finally:
            self._on_staged = None
            self.flow.stop()
            self._node.pulse.remove(self._vouch)

    def rates(self) -> tuple[float, float]:
        """Up and down, in bytes a second, or 0 where too little has moved to tell."""
        self._meter.sample()
        return self._meter.up, self._meter.down

    def link(self, seat: int) -> Link:
        return self._node.link(self._round.seats[seat].member.contact)

    async def until(self, condition: Callable[[], object]) -> None:
        """It is looked at when a lane breaks, when the whole mean is staged, and at each tick."""
        if not condition():
            self._waits[met := trio.Event()] = condition
            try:
                await met.wait()
            finally:
                del self._waits[met]

    @contextmanager
    def using(self, lane: Channel, seat: int) -> Iterator[None]:
        self._carried[lane] = _Carried(self.link(seat))
        self._meter.watch(lane)
        lane.stream.begin_bulk(near=self._round.plan.near)
        try:
            yield
        finally:
            self._carried.pop(lane).link.hear(lane.heard)

    async def carry(
        self,
        lane: Channel,
        strip: int,
        seat: int,
        position: int,
        frame_bytes: int,
        sealer: Sealer | None = None,
        *,
        lend: bool,
    ) -> None:
        """Returns when the lane has done all its work, even if this is cancelled by then. Raises NetworkError.

        What the lane sends goes on from `position`. `sealer` is given if this use of the lane has one already.
        """
        self._carried[lane].wire = wire = (sealer or Sealer(lane)).make_wire()
        self.flow.attach(wire, strip, seat, position, frame_bytes, lend, trio.current_time())
        lane.on_close = functools.partial(self._recall, wire)
        try:
            async with self._pump.watching(wire, lane.stream):
                await self.until(lambda: wire.ending)
        except (trio.Cancelled, BaseExceptionGroup):  # the verdict may outrun the news that the last frame has left
            self.flow.detach(wire)
            if wire.ending is not _native.Ending.DONE:
                raise
        finally:
            lane.on_close = None
            self.flow.detach(wire)
            self._count(lane)
        if wire.ending is _native.Ending.DAMAGE:
            raise lane.damage(wire.problem)
        if wire.ending is _native.Ending.LOST:
            raise ConnectionLostError(wire.problem)

    def heard(self, lane: Channel) -> float:
        self._count(lane)
        return lane.heard

    def count_reset(self, seat: int) -> None:
        link = self.link(seat)
        self._traffic.resets[link.contact.peer_id] += 1
        link.resets += 1

    def _recall(self, wire: _native.Wire) -> None:
        """The flow must let go of a descriptor before the system can give its number to another socket."""
        self.flow.detach(wire)
        self._end_waits()

    def _on_news(self) -> None:
        if self._on_staged and self.flow.is_staged:
            on_staged, self._on_staged = self._on_staged, None
            on_staged()
        self._end_waits()

    def _end_waits(self) -> None:
        for met, condition in self._waits.items():
            if condition():
                met.set()

    def _count(self, lane: Channel) -> None:
        if (carried := self._carried.get(lane)) is None or carried.wire is None:
            return
        *counts, heard = carried.wire.counts()
        written, arrived, sent, received = (now - before for now, before in zip(counts, carried.counted, strict=True))
        carried.counted, peer_id = tuple(counts), carried.link.contact.peer_id
        lane.note_carried(written, arrived, heard)
        if sent:
            self._traffic.sent[peer_id] += sent
        if received:
            self._traffic.received[peer_id] += received

    def _count_all(self) -> None:
        for lane in self._carried:
            self._count(lane)

    def _vouch(self, _now: float) -> None:
        """On a slow link heartbeats queue behind tensors, whose bytes are as good a sign of life."""
        self.flow.vouch(trio.current_time() + VOUCHED_TICKS * self._node.pulse.interval)
        for lane, carried in self._carried.items():
            carried.link.hear(self.heard(lane))
        self._end_waits()
