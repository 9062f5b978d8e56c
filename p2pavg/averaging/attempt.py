"""One round, from its group to its verdict: lock the tensors, check them, exchange, and apply or leave untouched."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

import trio

from p2pavg.allreduce.butterfly import Butterfly, Exchange
from p2pavg.allreduce.transfer import Traffic
from p2pavg.averaging.request import RoundRequest, Signals
from p2pavg.averaging.settings import Settings
from p2pavg.errors import Reason
from p2pavg.matchmaking.blame import LOCK_PATIENCE
from p2pavg.matchmaking.commit import Outcome
from p2pavg.matchmaking.matchmaker import Matchmaker
from p2pavg.matchmaking.messages import Member, Round
from p2pavg.matchmaking.participant import next_bits
from p2pavg.matchmaking.report import ExchangeError, Phase, exclude
from p2pavg.net.tasks import open_tasks

T = TypeVar("T")


class Attempt:
    def __init__(
        self, settings: Settings, matchmaker: Matchmaker, round_: Round, request: RoundRequest, signals: Signals
    ) -> None:
        """`round_` and `request` have the agenda's weights and payload."""
        self.round = round_
        self.staged_at: float | None = None
        self._settings, self._matchmaker, self._signals = settings, matchmaker, signals
        self._participant, self._node = matchmaker.participant, matchmaker.node
        self._payload, self._lock = request.payload, request.lock
        self._seat = [seat.member.mailbox for seat in round_.seats].index(matchmaker.mailbox)
        self._exchange: Exchange | None = None
        self._locked = False

    def progress(self) -> tuple[int, list[Member]]:
        return self._exchange.progress() if self._exchange else (0, [])

    @property
    def silences(self) -> dict[int, float]:
        return self._exchange.silences if self._exchange else {}

    def explain(self) -> str:
        missing, awaited = self.progress()
        if self._participant.holding:
            return self._matchmaker.explain()
        if outcome := self._participant.outcome:
            if outcome.commit:
                return "the round is committed, and is applied once no state download reads the tensors"
            return "its round was aborted, and it is about to try again"
        if not self._locked:
            return "a thread of this process holds get_tensors()"
        if awaited:
            return f"{missing / 1e6:.1f} MB of the mean are missing; data is due from {', '.join(map(str, awaited))}"
        return self._matchmaker.explain()

    async def run(self, butterfly: Butterfly, traffic: Traffic, check_wanted: Callable[[], None]) -> Outcome:
        """Raises ExchangeError if this peer's own fault ends its step."""
        participant = self._participant
        with self._lock.exchanging():
            async with open_tasks() as tasks:
                tasks.start_soon(self._stage, butterfly, traffic)
                while participant.is_bound:
                    check_wanted()
                    await participant.changed.wait()
            while participant.outcome is None:
                await participant.changed.wait()
            if (outcome := participant.outcome).commit:
                size = max(self._settings.target_group_size or 0, len(self.round.seats))
                participant.move_to(next_bits(participant.bits, self._seat, size))
                await self._apply()
            return outcome

    async def _stage(self, butterfly: Butterfly, traffic: Traffic) -> None:
        settings, seats = self._settings, self.round.seats
        try:
            if len(seats) == 1 or not any(seat.weight for seat in seats):  # there is no mean to take
                self._locked = True
                if self.round.seats[self._seat].weight:
                    await self._prepare()
                self._on_staged()
                return
            await self._prepare()
            self._exchange = butterfly.exchange(self.round, self._seat, self._payload, traffic)
            async with open_tasks() as tasks:
                tasks.start_soon(self._exchange.run, self._on_staged)
                await trio.sleep(settings.allreduce_timeout or math.inf)
                if self.staged_at is None:
                    raise self._own_fault(
                        Reason.CANCELLED, f"its allreduce_timeout of {settings.allreduce_timeout:g} s ran out"
                    )
                await trio.sleep_forever()
        except ExchangeError as error:
            if error.exclusion.peer_id == self._node.peer_id:
                raise
            self._participant.mark_failed(error.exclusion)

    async def _prepare(self) -> None:
        payload, settings = self._payload, self._settings
        seconds = LOCK_PATIENCE * min(settings.sender_timeout or math.inf, self._node.peer_timeout)
        with self._node.pulse.patience(seconds) as patience:
            await self._lock.writer_gone()
        if patience.cancelled_caught:
            raise self._own_fault(Reason.UNRESPONSIVE, f"its tensors stayed locked by get_tensors() for {seconds:g} s")
        self._locked = True
        try:
            index = await self._compute(self._open_and_check)
        except ValueError as error:
            raise self._own_fault(Reason.SCHEMA_MISMATCH, str(error)) from None
        if index is not None:
            raise self._own_fault(Reason.NON_FINITE, f"{payload.label(index)} has a NaN or an infinity")

    def _open_and_check(self) -> int | None:
        self._payload.open()
        return self._payload.find_non_finite() if self.round.seats[self._seat].weight else None

    def _on_staged(self) -> None:
        if self._participant.is_bound and self._signals.promise():
            self.staged_at = trio.current_time()
            self._participant.mark_ready()

    async def _apply(self) -> None:
        if self._exchange and not self._settings.auxiliary:
            await self._lock.readers_gone()
            await self._compute(self._payload.apply, self._exchange.mean, self._settings.averaging_alpha)

    async def _compute(self, function: Callable[..., T], *args: object) -> T:
        """Work on a device may wait for whatever the user has queued there, so it never runs on the network thread."""
        size = math.inf if self._payload.uses_device else self._payload.offsets[-1]
        return await self._node.env.compute(size, function, *args)

    def _own_fault(self, reason: Reason, detail: str) -> ExchangeError:
        return ExchangeError(exclude(self._node.contact, Phase.ALLREDUCE, reason, detail))
