"""A member's side of one strip that another owns: it sends its part, reads the mean, and redials after a reset."""

from __future__ import annotations

import bisect
import math

import trio

from p2pavg.allreduce.shares import Strip
from p2pavg.allreduce.transfer import DATA, MAX_FRAME_BYTES, MIN_FRAME_BYTES, WAIT, Opening, Resume, Transfer
from p2pavg.errors import ConnectionLostError, NetworkError, ProtocolError
from p2pavg.net import wire
from p2pavg.net.channel import MESSAGE, Channel
from p2pavg.net.lanes import send_request
from p2pavg.net.tasks import open_tasks

FIRST_PAUSE = 0.01
MAX_PAUSE = 1.0
MAX_FRUITLESS_RESETS = 32  # in a row, with no whole frame between them


class Contributor:
    def __init__(self, transfer: Transfer, number: int, strip: Strip, scratch: memoryview) -> None:
        self.owner = strip.owner
        self._transfer, self._number, self._strip, self._scratch = transfer, number, strip, scratch
        self._bounds = transfer.bounds(strip)
        self._mean_position = self._sent_position = self._bounds[0]
        self._frame_bytes = min(max(len(scratch), MIN_FRAME_BYTES), MAX_FRAME_BYTES)
        self._lane: Channel | None = None
        self._opened = self._heard = -math.inf
        self._problem = "its lane stayed silent"

    @property
    def remaining(self) -> int:
        return self._bounds[-1] - self._mean_position

    @property
    def silence(self) -> float:
        return self._transfer.node.pulse.now() - self._last_heard() if self.remaining else 0.0

    async def run(self) -> None:
        """Returns when the strip's mean is staged. Raises ExchangeError."""
        timeout = self._transfer.timeouts.reducer
        with self._transfer.node.pulse.patience(timeout, self._last_heard):
            await self._persist()
            return
        raise self._transfer.blame(self.owner, f"got nothing from it for {timeout:g} s: {self._problem}")

    def _last_heard(self) -> float:
        """A handshake alone is no progress."""
        return self._lane.heard if self._lane and self._lane.heard > self._opened else self._heard

    async def _persist(self) -> None:
        lanes, link = self._transfer.node.lanes, self._transfer.link(self.owner)
        attempt = fruitless = 0
        pause = FIRST_PAUSE
        while fruitless < MAX_FRUITLESS_RESETS:
            kept = lanes.reuse(link)
            before, lane = (self._mean_position, self._sent_position), None
            try:
                lane = kept or await lanes.dial(link)
                await self._use(lane, attempt, doubtful=kept is not None)
            except NetworkError as error:
                self._problem = str(error)
            else:
                lanes.keep(link, lane)
                return
            progressed = before != (self._mean_position, self._sent_position)
            if lane:
                attempt, fruitless = attempt + 1, 0 if progressed else fruitless + 1
                self._transfer.count_reset(self.owner)
                if not progressed:  # a frame counts only when whole, so it must fit between two resets
                    self._frame_bytes = max(self._frame_bytes // 4, MIN_FRAME_BYTES)
            pause = FIRST_PAUSE if progressed else min(2 * pause, MAX_PAUSE)
            await trio.sleep(pause)
        raise self._transfer.blame(self.owner, f"lost {fruitless} lanes to it in a row: {self._problem}")

    async def _use(self, lane: Channel, attempt: int, *, doubtful: bool) -> None:
        transfer = self._transfer
        opening = Opening(transfer.round.id, self._number, attempt, self._mean_position, self._frame_bytes)
        self._lane, self._opened = lane, lane.heard
        try:
            with transfer.using(lane, self.owner):
                await send_request(lane, transfer.round.seats[self.owner].member.mailbox, opening)
                async with open_tasks(wait=True) as tasks:
                    if not attempt:
                        tasks.start_soon(self._send_part, lane)
                    if doubtful:
                        await self._expect_life(lane)
                    if attempt:
                        await self._read_resume(lane)
                        tasks.start_soon(self._send_part, lane)
                    await self._read_mean(lane)
        except BaseException:
            lane.close()
            raise
        finally:
            self._heard, self._lane = self._last_heard(), None

    async def _expect_life(self, lane: Channel) -> None:
        with self._transfer.node.pulse.patience(self._transfer.timeouts.reducer / 3):
            await lane.stream.wait_readable()
            return
        raise ConnectionLostError("a lane kept from an earlier round was dead")

    async def _next_frame(self, lane: Channel, expected: int, limit: int) -> int:
        while True:
            kind, size = await lane.next_frame(limit)
            if kind == expected and size:
                return size
            if kind != WAIT or size:
                raise ProtocolError(f"it sent a frame of kind {kind} and {size} bytes where kind {expected} was due")
            await lane.read_body(0)

    async def _read_resume(self, lane: Channel) -> None:
        resume = wire.decode(await lane.read_body(await self._next_frame(lane, MESSAGE, MIN_FRAME_BYTES)), Resume)
        if not self._bounds[0] <= resume.position <= self._bounds[-1]:
            raise ProtocolError("it asked to resume outside its strip")
        self._sent_position = resume.position

    async def _send_part(self, lane: Channel) -> None:
        transfer, bounds, cuts = self._transfer, self._bounds, self._strip.cuts
        if not transfer.round.seats[transfer.seat].weight:
            return
        position = self._sent_position
        for batch in range(bisect.bisect_right(bounds, position) - 1, len(cuts) - 1):
            start, stop = bounds[batch : batch + 2]
            part = await transfer.compute(
                stop - start, transfer.payload.encode, *cuts[batch : batch + 2], self._scratch
            )
            while position < stop:
                frame = part[position - start :][: self._frame_bytes]
                await lane.send_bulk(frame, DATA)
                position += len(frame)
                transfer.traffic.sent[transfer.peer_id(self.owner)] += len(frame)

    async def _read_mean(self, lane: Channel) -> None:
        transfer = self._transfer
        while self.remaining:
            size = await self._next_frame(lane, DATA, min(self.remaining, self._frame_bytes))
            await lane.read_body_into(transfer.staging[self._mean_position : self._mean_position + size])
            self._mean_position += size
            transfer.traffic.received[transfer.peer_id(self.owner)] += size
