"""Carries out a `StartRound`: measures the launched update, takes it through a round, and keeps the mean."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import TypeVar

import torch
import trio
from msgspec.structs import replace

from p2pavg.averaging.request import Agenda, RoundRequest, Signals
from p2pavg.averaging.rounds import Rounds
from p2pavg.averaging.tensor_lock import TensorLock
from p2pavg.errors import Reason
from p2pavg.matchmaking.report import AllreduceException, ExchangeError, RoundReport
from p2pavg.net import values, wire
from p2pavg.optim.engine.config import RunConfig
from p2pavg.optim.replica import parcels
from p2pavg.optim.replica.replica import Replica
from p2pavg.optim.replica.update_payload import Staged, UpdatePayload
from p2pavg.optim.sharded.encoding import ShardedPayload
from p2pavg.optim.site.lines import RankError
from p2pavg.run import masks
from p2pavg.run.events import Committed, RoundFailed, StartRound
from p2pavg.run.messages import Contribution, Update
from p2pavg.run.metrics import MetricLog
from p2pavg.run.weighing import Weighing, read_contributions
from p2pavg.status.messages import ReplicaStatus

T = TypeVar("T")


class RoundRunner:
    def __init__(self, rounds: Rounds, config: RunConfig, replica: Replica, metric_log: MetricLog) -> None:
        self.brought: ReplicaStatus | None = None  # to its last round, for a diagnosis to compare with the others'
        self._rounds, self._config, self._replica, self._metric_log = rounds, config, replica, metric_log
        self._node, self._fragments = rounds.matchmaker.node, config.rules.cadence.fragments

    def on_adoption(self) -> None:
        self.brought = None
        self._metric_log.clear()

    async def settle(self) -> None:
        """Finish the last landing on a worker, so that the trainer's thread seldom has to."""
        if not self._replica.is_settled:
            with contextlib.suppress(RankError):  # the site is leaving, and says why
                await self._compute(self._replica.settle_everywhere)

    async def attend(self, start: StartRound, signals: Signals, has_company: bool) -> Committed | RoundFailed:
        try:
            return await self._take_part(start, signals, has_company)
        except AllreduceException as error:
            own = [each.reason for each in error.report.excluded if each.peer_id == self._node.peer_id]
            if Reason.SCHEMA_MISMATCH in own or error.__cause__:
                return RoundFailed(fatal=error)
            return RoundFailed(None if signals.bowing_out else str(error))

    async def _take_part(self, start: StartRound, signals: Signals, has_company: bool) -> Committed | RoundFailed:
        began, own = trio.current_time(), start.contribution
        await self.settle()  # which needs the last mean in the buffers
        if self._replica.staged:
            await self._compute(self._replica.unstage)
        if start.with_update:
            own = await self._compute(self._measure, start, has_company)
            own = replace(own, metrics=self._metric_log.send())
        request = RoundRequest(
            payload=self._config.payloads[start.lineage.fragment],
            lock=TensorLock(),  # nothing else touches the buffers while a round is under way
            gather=values.pack(wire.encode(own)),
            timeout=self._config.options.round_timeout,
            # So that the same updates give the same bits, whichever peers bring them.
            seat_key=own.update.fingerprint if own.update else b"",
        )
        report, weighing, staged, extras = await self._average(request, signals, start)
        if (advance := weighing.advance(report.round_id or "", self._fragments)) is None:
            return RoundFailed("only auxiliary peers met")
        if weighing.is_void:
            return RoundFailed(is_void=True)
        mean: list[torch.Tensor] | None = []
        if start.with_update and advance.parent == start.lineage.head:
            await self._compute(self._replica.hold, advance, weighing, self._node.peer_id, extras, staged)
            mean, self.brought = None, _describe(own)
            self._metric_log.on_commit()
        elif not self._config.settings.auxiliary:
            copy = (
                () if advance.norm is None else await self._compute(self._replica.copy_mean, advance.fragment, staged)
            )
            mean = [*copy, *extras]
        seconds = trio.current_time() - began - report.seconds["matchmaking"]
        return Committed(report, weighing, advance, seconds, mean)

    async def _average(
        self, request: RoundRequest, signals: Signals, start: StartRound
    ) -> tuple[RoundReport, Weighing, Staged, list[torch.Tensor]]:
        """Each group that forms is weighed anew, and averages the fragment that its leading lineage is at."""
        key, run_id = self._node.gate.key, self._config.rules.run_id
        async with self._rounds.step(request, signals) as step:
            while True:
                gathered = await step.find_group()
                try:
                    weighing = Weighing(read_contributions(gathered, self._fragments, key, run_id, parcels.check))
                except ExchangeError as error:
                    await step.reject(error.exclusion)
                    continue
                fragment, parts = weighing.parent.fragment if weighing.parent else 0, weighing.extras
                payload, extras = self._config.payloads[fragment], list[torch.Tensor]()
                if parts:
                    extras = await self._compute(self._replica.extras.pack, parts, self._node.peer_id)
                    payload = await self._compute(
                        self._config.payload, None if weighing.is_closing else fragment, extras
                    )
                sends = start.with_update and len(gathered) > 1 and fragment == start.lineage.fragment
                if sends and isinstance(payload, ShardedPayload):
                    await self._compute(payload.fetch)
                if report := await step.attempt(Agenda(payload, weighing.unweighted, weighing.factors)):
                    staged = payload.take_staged() if isinstance(payload, UpdatePayload) else ()
                    return report, weighing, staged, extras and await self._compute(parcels.unpack, parts, extras)

    async def _compute(self, function: Callable[..., T], *args: object) -> T:
        return await self._node.env.compute(math.inf, function, *args)

    def _measure(self, start: StartRound, has_company: bool) -> Contribution:
        fragment, replica, own = start.lineage.fragment, self._replica, start.contribution
        update = replica.measure(fragment, own.unsent.steps)
        if not (own.unsent.samples or replica.has_copies):
            update = Update(0.0, update.digest, extras=update.extras)  # the buffers have an old mean
        if has_company and isinstance(payload := self._config.payloads[fragment], ShardedPayload):
            payload.fetch()  # now, so that nobody has to wait for it
        digest = update.digest if has_company and start.lineage.rounds else b""  # the root is one already
        return replace(own, update=replace(update, digest=digest, unused=masks.of(replica.unused)))


def _describe(own: Contribution) -> ReplicaStatus | None:
    if not (own.lineage and own.update and own.update.digest):
        return None
    return ReplicaStatus(own.lineage.epoch, own.lineage.head.hex(), own.update.digest.hex(), own.lineage.fragment)
