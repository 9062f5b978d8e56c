"""Keeps a lane to the owner of one strip until its mean is staged: dials, resumes after a reset, and judges silence."""

from __future__ import annotations

import math

import trio

from p2pavg import _native
from p2pavg.allreduce.carrier import Carrier
from p2pavg.allreduce.transfer import Opening, Resume, Seating, Strip
from p2pavg.errors import ConnectionLostError, NetworkError, ProtocolError
from p2pavg.matchmaking.blame import MAX_FRUITLESS_RESETS
from p2pavg.net import wire
from p2pavg.net.lanes import send_request
from p2pavg.net.node import Node
from p2pavg.net.transport.channel import Channel
from p2pavg.net.transport.frames import MIN_FRAME_BYTES, read_answer

FIRST_PAUSE = 0.01
MAX_PAUSE = 1.0
SMALLEST_LOAN = 1 << 20  # for a shorter strip, agreeing on loans costs more than they save


class Contributor:
    def __init__(self, node: Node, seating: Seating, carrier: Carrier, strip: Strip) -> None:
        self.owner = strip.owner
        self._node, self._seating, self._carrier, self._strip = node, seating, carrier, strip
        self._sent = strip.start  # up to where the owner has said that it has the part
        self._frame_bytes = max(min(seating.sizes.frame, self.remaining), MIN_FRAME_BYTES)
        self._lane: Channel | None = None
        self._opened = self._heard = -math.inf
        self._problem = "its lane stayed silent"

    @property
    def remaining(self) -> int:
        return self._strip.stop - self._staged

    @property
    def silence(self) -> float:
        return self._node.pulse.now() - self._last_heard() if self.remaining else 0.0

    async def run(self) -> None:
        """Returns when the strip's mean is staged. Raises ExchangeError."""
        timeout = self._seating.timeouts.reducer
        with self._node.pulse.patience(timeout, lambda: self._last_heard() if self.remaining else math.inf):
            await self._persist()
            return
        raise self._seating.accuse(self.owner, f"got nothing from it for {timeout:g} s: {self._problem}")

    @property
    def _staged(self) -> int:
        return self._carrier.flow.staged(self._strip.number)

    def _has_answered(self) -> bool:
        """A handshake alone is no progress."""
        return self._lane is not None and self._carrier.heard(self._lane) > self._opened

    def _last_heard(self) -> float:
        return self._lane.heard if self._lane and self._has_answered() else self._heard

    async def _persist(self) -> None:
        lanes, link = self._node.lanes, self._carrier.link(self.owner)
        attempt = fruitless = 0
        pause = FIRST_PAUSE
        while fruitless < MAX_FRUITLESS_RESETS:
            kept = lanes.reuse(link)
            before, lane = (self._staged, self._sent), None
            try:
                lane = kept or await lanes.dial(link)
                await self._use(lane, attempt, doubtful=kept is not None)
            except NetworkError as error:
                self._problem = str(error)
            else:
                lanes.keep(link, lane)
                return
            progressed = before != (self._staged, self._sent)
            if lane:
                attempt, fruitless = attempt + 1, 0 if progressed else fruitless + 1
                self._carrier.count_reset(self.owner)
                if not progressed:  # a frame counts only when whole, so it must fit between two resets
                    self._frame_bytes = max(self._frame_bytes // 4, MIN_FRAME_BYTES)
            pause = FIRST_PAUSE if progressed else min(2 * pause, MAX_PAUSE)
            await trio.sleep(pause)
        raise self._seating.accuse(self.owner, f"lost {fruitless} lanes to it in a row: {self._problem}")

    async def _use(self, lane: Channel, attempt: int, *, doubtful: bool) -> None:
        self._lane, self._opened = lane, lane.heard
        seconds = self._seating.timeouts.reducer / 3 if doubtful else math.inf
        try:
            with self._node.pulse.patience(seconds, lambda: math.inf if self._has_answered() else -math.inf):
                with self._carrier.using(lane, self.owner):
                    await self._converse(lane, attempt)
                return
            raise ConnectionLostError("a lane kept from an earlier round was dead")
        except BaseException:
            lane.close()
            raise
        finally:
            self._heard, self._lane = self._last_heard(), None

    async def _converse(self, lane: Channel, attempt: int) -> None:
        seating, strip = self._seating, self._strip
        borrows = self.remaining >= SMALLEST_LOAN and _native.may_borrow(lane.stream.peer_pid or 0)
        opening = Opening(seating.round.id, strip.number, attempt, self._staged, self._frame_bytes, borrows)
        await send_request(lane, seating.member(self.owner).mailbox, opening)
        if opening.wants_answer:
            resume = wire.decode(await read_answer(lane, MIN_FRAME_BYTES), Resume)
            if not opening.position <= resume.position <= strip.stop:
                raise ProtocolError("it asked to resume outside its strip")
            self._sent, borrows = resume.position, borrows and resume.borrows
        position = self._sent if seating.contributes else strip.stop
        await self._carrier.carry(lane, strip.number, self.owner, position, self._frame_bytes, lend=borrows)
