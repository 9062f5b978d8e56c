"""One round, from its group to its verdict: lock the tensors, check them, exchange, and apply or leave untouched."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

import trio

from p2pavg.allreduce.transfer import ExchangeError, Traffic, run_kernel
from p2pavg.averaging.request import Request
from p2pavg.averaging.resources import Resources
from p2pavg.errors import ProtocolError, Reason
from p2pavg.matchmaking.commit import Outcome
from p2pavg.matchmaking.exclusion import Phase, exclude
from p2pavg.matchmaking.group_bits import next_bits
from p2pavg.matchmaking.messages import Round
from p2pavg.net import values
from p2pavg.net.identity import PeerID
from p2pavg.net.tasks import open_tasks

T = TypeVar("T")

LOCK_PATIENCE = 0.9  # of the others' patience, so that this peer names the true cause before they guess at one


class Attempt:
    def __init__(self, resources: Resources, round_: Round, request: Request, traffic: Traffic) -> None:
        self.gathered: dict[PeerID, Any] = {}
        self.staged_at: float | None = None
        self._resources, self._round, self._request, self._traffic = resources, round_, request, traffic
        self._matchmaker, self._participant = resources.matchmaker, resources.matchmaker.participant
        self._node = resources.matchmaker.node
        self._seat = [seat.member.mailbox for seat in round_.seats].index(self._matchmaker.mailbox)
        # Alone, or with no weight at all, there is no mean to take.
        self._moves_data = len(round_.seats) > 1 and any(seat.weight for seat in round_.seats)
        self._locked = False

    def explain(self) -> str:
        missing, awaited = self._resources.butterfly.progress()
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

    async def run(self, check_wanted: Callable[[], None]) -> Outcome:
        """Raises ExchangeError if this peer's own fault ends its step."""
        participant = self._participant
        with self._resources.lock.exchanging():
            async with open_tasks() as tasks:
                tasks.start_soon(self._exchange)
                while participant.is_bound:
                    check_wanted()
                    await participant.changed.wait()
            while participant.outcome is None:
                await participant.changed.wait()
            if (outcome := participant.outcome).commit:
                size = max(self._resources.settings.target_group_size or 0, len(self._round.seats))
                participant.move_to(next_bits(participant.bits, self._seat, size))
                await self._apply()
            return outcome

    async def _exchange(self) -> None:
        settings = self._resources.settings
        try:
            self._read_gathered()
            if not self._moves_data:
                self._locked = True
                if self._round.seats[self._seat].weight:
                    await self._prepare()
                self._on_staged()
                return
            await self._prepare()
            async with open_tasks() as tasks:
                tasks.start_soon(self._resources.butterfly.run, self._round, self._seat, self._traffic, self._on_staged)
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

    def _read_gathered(self) -> None:
        for seat in self._round.seats:
            contact = seat.member.contact
            try:
                self.gathered[contact.peer_id] = values.unpack(seat.gather)
            except ProtocolError as error:
                detail = f"its gather data is unreadable: {error}"
                raise ExchangeError(exclude(contact, Phase.ALLREDUCE, Reason.SCHEMA_MISMATCH, detail)) from None

    async def _prepare(self) -> None:
        payload, settings = self._resources.payload, self._resources.settings
        seconds = LOCK_PATIENCE * min(settings.sender_timeout or math.inf, self._node.peer_timeout)
        with self._node.pulse.patience(seconds) as patience:
            await self._resources.lock.writer_gone()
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
        self._resources.payload.open()
        return self._resources.payload.find_non_finite() if self._round.seats[self._seat].weight else None

    def _on_staged(self) -> None:
        if self._participant.is_bound and self._request.promise():
            self.staged_at = trio.current_time()
            self._participant.mark_ready()

    async def _apply(self) -> None:
        resources = self._resources
        if self._moves_data and not resources.settings.auxiliary:
            await resources.lock.readers_gone()
            await self._compute(
                resources.payload.apply, resources.butterfly.staging, resources.settings.averaging_alpha
            )

    async def _compute(self, function: Callable[..., T], *args: object) -> T:
        payload = self._resources.payload
        return await run_kernel(self._node, payload, payload.offsets[-1], function, *args)

    def _own_fault(self, reason: Reason, detail: str) -> ExchangeError:
        return ExchangeError(exclude(self._node.contact, Phase.ALLREDUCE, reason, detail))
