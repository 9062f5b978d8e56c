"""An owner's end of the lanes: it takes those that contributors open, and serves the strips that this member owns."""

from __future__ import annotations

import logging
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import msgspec
import trio

from p2pavg import _native
from p2pavg.allreduce.carrier import Carrier
from p2pavg.allreduce.sealing import Sealer
from p2pavg.allreduce.transfer import Opening, Resume, Seating, Strip
from p2pavg.errors import NetworkError, ProtocolError
from p2pavg.matchmaking.blame import MAX_VIOLATIONS
from p2pavg.net import wire
from p2pavg.net.link import Link
from p2pavg.net.node import Node
from p2pavg.net.tasks import Signal
from p2pavg.net.transport.channel import Channel
from p2pavg.net.transport.frames import WAIT

logger = logging.getLogger(__name__)

Admit = Callable[[Link, Channel, Opening, Sealer], Awaitable[bool]]  # returns whether the lane can be used again


class _Guest:
    """Another member, and its lane of the moment."""

    def __init__(self) -> None:
        self.attempt = -1
        self.violations = 0
        self.problem = ""  # what ended its last lane
        self.lane: Channel | None = None
        self.heard = -math.inf  # on its earlier lanes
        self.received = -1  # up to where its part had arrived when `violations` and `problem` were last cleared
        self.scope = trio.CancelScope()
        self.turn = trio.StrictFIFOLock()


class Owner:
    def __init__(self, node: Node, seating: Seating, carrier: Carrier, strip: Strip) -> None:
        self._node, self._seating, self._carrier, self._strip = node, seating, carrier, strip
        self._flow = carrier.flow
        self._guests = {seat: _Guest() for seat in range(len(seating.round.seats)) if seat != seating.seat}
        self._holdup: tuple[int, int] | None = None  # how much remained at the last tick, and who was awaited
        self._holdup_began = self._last_tick = node.pulse.now()

    @property
    def remaining(self) -> int:
        return self._strip.stop - self._flow.staged(self._strip.number)

    @property
    def awaited(self) -> list[int]:
        return self._flow.awaited(self._strip.number)

    async def run(self) -> None:
        """Returns when the strip's mean is staged. Raises ExchangeError."""
        with self._node.pulse.patience(0, self._deadline):
            await self._carrier.until(lambda: not self.remaining)
            return
        _, seat = self._holdup or (0, self._seating.seat)
        problem = self._updated(seat).problem if self._holdup else ""
        raise self._seating.accuse(seat, f"got none of the data that it owes for {self._timeout(seat):g} s{problem}")

    def _deadline(self) -> float:
        """Is asked at each tick. A member's silence counts only while its part is the first that is missing."""
        awaited = self.awaited
        holdup = (self.remaining, awaited[0]) if awaited else None
        if holdup != self._holdup:
            self._holdup, self._holdup_began = holdup, self._last_tick
        self._last_tick = self._node.pulse.now()
        if not awaited:
            return math.inf
        guest = self._guests[awaited[0]]
        heard = self._carrier.heard(guest.lane) if guest.lane else guest.heard
        return max(self._holdup_began, heard) + self._timeout(awaited[0])

    def _timeout(self, seat: int) -> float:
        has_come = seat not in self._guests or self._guests[seat].attempt >= 0
        return self._seating.timeouts.sender + (0 if has_come else self._seating.round.delivery_time)

    def _updated(self, seat: int) -> _Guest:
        """A whole frame of its part clears a guest's record."""
        guest = self._guests[seat]
        if (received := self._flow.received(self._strip.number, seat)) != guest.received:
            guest.received, guest.violations, guest.problem = received, 0, ""
        return guest

    async def serve(self, seat: int, lane: Channel, opening: Opening, sealer: Sealer) -> bool:
        """Return whether the lane did all its work, and can be used again. A later attempt replaces an earlier one.

        Raises ExchangeError if the other end keeps breaking the protocol.
        """
        guest = self._guests.get(seat)
        if guest is None or opening.attempt <= guest.attempt:
            return False
        if not self._strip.start <= opening.position <= self._flow.staged(self._strip.number):
            self._on_violation(seat, "it asked to resume outside what it was sent")
            return False
        if opening.attempt:
            self._carrier.count_reset(seat)
        guest.scope.cancel()
        guest.attempt, guest.scope = opening.attempt, trio.CancelScope()
        guest.heard = max(guest.heard, lane.heard)
        with guest.scope:
            async with guest.turn:
                guest.lane = lane
                try:
                    with self._carrier.using(lane, seat):
                        await self._converse(seat, lane, opening, sealer)
                    return True
                except ProtocolError as error:
                    self._on_violation(seat, str(error))
                except NetworkError as error:  # the other end redials, or `run` names it
                    self._updated(seat).problem = f": {error}"
                finally:
                    guest.heard, guest.lane = lane.heard, None
        return False

    def _on_violation(self, seat: int, what: str) -> None:
        """Only this end knows whose fault it is. The other sees resets, and in the end would blame this one."""
        guest = self._updated(seat)
        guest.violations, guest.problem = guest.violations + 1, f": {what}"
        if guest.violations >= MAX_VIOLATIONS:
            raise self._seating.accuse(seat, f"closed {guest.violations} of its lanes in a row: {what}")
        logger.warning("Closing a lane from %s, which broke the protocol: %s", self._seating.member(seat), what)

    async def _converse(self, seat: int, lane: Channel, opening: Opening, sealer: Sealer) -> None:
        number, pid = self._strip.number, lane.stream.peer_pid or 0
        if opening.wants_answer:
            resume = Resume(self._flow.received(number, seat), opening.borrows and _native.may_borrow(pid))
            await lane.send(wire.encode(resume))
        lend = opening.borrows and bool(pid)
        await self._carrier.carry(lane, number, seat, opening.position, opening.frame_bytes, sealer, lend=lend)


class _Open(NamedTuple):
    round_id: bytes
    admit: Admit
    tasks: trio.Nursery


class Reception:
    """Holds each lane until its round has begun here."""

    def __init__(self, node: Node, keepalive: float) -> None:
        self._node, self._keepalive = node, keepalive
        self._open: _Open | None = None
        self._opened = Signal()

    @contextmanager
    def admitting(self, round_id: bytes, admit: Admit, tasks: trio.Nursery) -> Iterator[None]:
        """Lanes are served by the round's own `tasks`, so that none can touch its buffers afterwards."""
        self._open = _Open(round_id, admit, tasks)
        self._opened.notify()
        try:
            yield
        finally:
            self._open = None

    async def on_lane(self, link: Link, lane: Channel, request: msgspec.Raw) -> bool:
        opening = wire.decode(request, Opening)
        sealer = Sealer(lane)
        if (round_ := await self._await_round(lane, opening, sealer)) is None:
            return False
        reusable, done = False, trio.Event()

        async def serve() -> None:
            nonlocal reusable
            try:
                reusable = await round_.admit(link, lane, opening, sealer)
            finally:
                done.set()

        round_.tasks.start_soon(serve)
        await done.wait()
        return reusable

    async def _await_round(self, lane: Channel, opening: Opening, sealer: Sealer) -> _Open | None:
        """A contributor may hear of a round before its owner does."""
        with self._node.pulse.patience(2 * self._node.peer_timeout):
            while self._open is None or self._open.round_id != opening.round_id:
                with trio.move_on_after(self._keepalive) as idle:
                    await self._opened.wait()
                if idle.cancelled_caught:  # unless the contributor awaits an answer, its flow reads the lane already
                    await (lane.send(b"", WAIT) if opening.wants_answer else sealer.send_wait())
            return self._open
        return None
