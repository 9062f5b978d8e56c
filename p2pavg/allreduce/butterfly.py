"""The butterfly all-reduce: every member sends each owner its part, and stages the means that come back.

It never writes to the tensors. Applying the staged result is the commit's business.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec
import numpy as np
import trio

from p2pavg.allreduce.contributor import Contributor
from p2pavg.allreduce.frames import wait_aloud
from p2pavg.allreduce.loans import Lender
from p2pavg.allreduce.meter import Bandwidth
from p2pavg.allreduce.owner import Owner
from p2pavg.allreduce.pace import Pace, lead_for
from p2pavg.allreduce.payload import Payload
from p2pavg.allreduce.shares import BUFFER_BYTES, choose_sizes, cut_strips
from p2pavg.allreduce.transfer import Opening, Timeouts, Traffic, Transfer
from p2pavg.matchmaking.messages import Member, Plan, Round
from p2pavg.net import wire
from p2pavg.net.channel import Channel
from p2pavg.net.gil import haste
from p2pavg.net.link import Link
from p2pavg.net.node import Node
from p2pavg.net.tasks import Signal, open_tasks

ALIGNMENT = 64


def _allocate(size: int) -> memoryview:
    """Pages that are never written cost no memory. numpy asks for huge ones, which make loans a quarter cheaper."""
    return memoryview(np.empty(size, np.uint8).data)


class _Arena:
    """Where a round's buffers come from. It is kept, since fresh pages cost more than what is done in them."""

    def __init__(self, size: int) -> None:
        self._block = _allocate(size)
        self._taken = 0

    def reset(self) -> None:
        self._taken = 0

    def take(self, size: int) -> memoryview:
        start, self._taken = self._taken, self._taken + size + -size % ALIGNMENT
        return self._block[start : start + size] if self._taken <= len(self._block) else _allocate(size)


class _Exchange:
    def __init__(self, transfer: Transfer, buffers: _Arena, tasks: trio.Nursery, *, receives: bool) -> None:
        self.transfer, self.tasks = transfer, tasks
        strips = cut_strips(transfer.round.plan, transfer.payload.offsets, transfer.sizes.frame)
        buffers.reset()
        self.owners = {
            number: Owner(transfer, strip, buffers.take)
            for number, strip in enumerate(strips)
            if strip.owner == transfer.seat
        }
        self.contributors = [
            Contributor(transfer, number, strip, buffers.take)
            for number, strip in enumerate(strips)
            if strip.owner != transfer.seat and receives
        ]
        self.seats = {
            (seat.member.contact.peer_id, seat.member.contact.incarnation): index
            for index, seat in enumerate(transfer.round.seats)
        }

    async def stage(self) -> None:
        async with open_tasks(wait=True) as working:
            for owner in self.owners.values():
                working.start_soon(owner.run)
            for contributor in self.contributors:
                working.start_soon(contributor.run)


class Butterfly:
    def __init__(self, node: Node, payload: Payload, timeouts: Timeouts, *, auxiliary: bool) -> None:
        self.staging = _allocate(payload.offsets[-1])
        self.bandwidth = Bandwidth()
        self._node, self._payload, self._timeouts, self._auxiliary = node, payload, timeouts, auxiliary
        self._buffers = _Arena(min(BUFFER_BYTES, 8 * len(self.staging)))
        self._exchange: _Exchange | None = None
        self._began = Signal()
        self._silences: dict[int, float] = {}  # of the owners, by mailbox, when the last exchange ended

    @contextmanager
    def listening(self, mailbox: int) -> Iterator[None]:
        self._node.lanes.handlers[mailbox] = self._on_lane
        try:
            yield
        finally:
            del self._node.lanes.handlers[mailbox]

    def progress(self) -> tuple[int, list[Member]]:
        """How many bytes of the mean are missing, and whose data is awaited."""
        if (exchange := self._exchange) is None:
            return 0, []
        owners, seats = exchange.owners.values(), exchange.transfer.round.seats
        awaited = [seat for owner in owners for seat in owner.awaited]
        awaited = awaited or [each.owner for each in exchange.contributors if each.remaining]
        missing = sum(owner.remaining for owner in owners) + sum(each.remaining for each in exchange.contributors)
        return missing, [seats[seat].member for seat in dict.fromkeys(awaited)]

    def out_of_reach(self, accused: int | None) -> list[int]:
        """The mailboxes that should own no share after a lane failed. One that this member accused may be fine."""
        silent = [mailbox for mailbox, seconds in self._silences.items() if seconds > self._timeouts.reducer / 2]
        lively = min(3 * self._timeouts.keepalive, self._timeouts.sender / 2)
        if accused is None or self._silences.get(accused, math.inf) < lively:
            return silent
        return [*silent, accused]

    async def run(self, round_: Round, seat: int, traffic: Traffic, on_staged: Callable[[], None]) -> None:
        """Stage the mean, call `on_staged`, and serve the others until cancelled. Raises ExchangeError."""
        sizes, lender, pace = choose_sizes(round_.plan), Lender(round_.id), self._pace(round_.plan, seat)
        transfer = Transfer(
            self._node, round_, seat, self._payload, self.staging, traffic, self._timeouts, sizes, lender, pace
        )
        async with open_tasks() as serving:
            self._exchange = exchange = _Exchange(transfer, self._buffers, serving, receives=not self._auxiliary)
            self._node.pulse.add(transfer.vouch)
            self._began.notify()
            serving.start_soon(transfer.meter.run)
            try:
                with haste():
                    await exchange.stage()
                    on_staged()
                    self._learn(transfer)
                    await trio.sleep_forever()
            finally:
                lender.take_back()
                self._exchange = None
                self._node.pulse.remove(transfer.vouch)
                by_silence = sorted(exchange.contributors, key=lambda each: each.silence)
                self._silences = {round_.seats[each.owner].member.mailbox: each.silence for each in by_silence}

    def _pace(self, plan: Plan, seat: int) -> Pace:
        """A long path needs all the window that TCP will give, so only short ones get a limit."""
        parts_bytes = len(self.staging) * (1 - plan.parts[seat] / sum(plan.parts))
        return Pace(lead_for(self.bandwidth.estimate if plan.near else None, parts_bytes), self._timeouts.sender)

    def _learn(self, transfer: Transfer) -> None:
        transfer.meter.sample()
        tried_uplink = self._auxiliary or transfer.round.seats[transfer.seat].weight
        self.bandwidth.record(transfer.meter.up if tried_uplink else 0, transfer.meter.down)

    async def _on_lane(self, link: Link, lane: Channel, request: msgspec.Raw) -> bool:
        opening = wire.decode(request, Opening)
        if (exchange := await self._await_round(lane, opening.round_id)) is None:
            return False
        seat = exchange.seats.get((link.contact.peer_id, link.contact.incarnation))
        if seat is None or opening.strip not in exchange.owners:
            return False
        reusable, done = False, trio.Event()

        async def serve() -> None:  # as a task of the round, so that it can't touch its buffers afterwards
            nonlocal reusable
            try:
                reusable = await exchange.owners[opening.strip].serve(seat, lane, opening)
            finally:
                done.set()

        exchange.tasks.start_soon(serve)
        await done.wait()
        return reusable

    async def _await_round(self, lane: Channel, round_id: bytes) -> _Exchange | None:
        """A contributor may hear of a round before its owner does."""
        with self._node.pulse.patience(2 * self._node.peer_timeout):
            while self._exchange is None or self._exchange.transfer.round.id != round_id:
                await wait_aloud(lane, self._began, self._timeouts.keepalive)
            return self._exchange
        return None
