"""A peer's membership of one prefix, and its steps, which the averager and the optimizers both stand on."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

import trio

from p2pavg.allreduce.butterfly import Butterfly
from p2pavg.allreduce.planner import plan_round
from p2pavg.allreduce.tensors.payload import Payload
from p2pavg.averaging.request import RoundRequest, Signals
from p2pavg.averaging.settings import Settings
from p2pavg.averaging.status import StepHistory
from p2pavg.averaging.step import Step
from p2pavg.dht.kademlia import Kademlia
from p2pavg.matchmaking.blame import Timeouts
from p2pavg.matchmaking.matchmaker import MatchConfig, Matchmaker
from p2pavg.matchmaking.report import RoundReport
from p2pavg.matchmaking.schema import Schema, SchemaEntry

_matchmakers: weakref.WeakKeyDictionary[Kademlia, dict[str, Matchmaker]] = weakref.WeakKeyDictionary()


class Rounds:
    def __init__(self, settings: Settings, matchmaker: Matchmaker, butterfly: Butterfly) -> None:
        self.settings, self.matchmaker = settings, matchmaker
        self.last_round: RoundReport | None = None  # that was applied
        self.steps: deque[Step] = deque()  # the first is running
        self._butterfly = butterfly
        self.history = StepHistory(settings, matchmaker, butterfly.failed_lanes, self.steps)

    def step(self, request: RoundRequest, signals: Signals) -> AbstractAsyncContextManager[Step]:
        """It is queued at once, so the caller must enter the block, which begins after any earlier request's.

        That raises AllreduceException, with the tensors untouched.
        """
        self.steps.append(step := Step(self.settings, self.matchmaker, self._butterfly, request, signals))
        return self._running(step)

    @asynccontextmanager
    async def _running(self, step: Step) -> AsyncIterator[Step]:
        try:
            async with step.running(lambda: self.steps[0] is step):
                yield step
        finally:
            self.steps.remove(step)
            self.history.record(step)
            if step.applied and step.report:
                self.last_round = step.report
                self._note_breaks(step.report, trio.current_time() - step.started)
            self.wake()

    def _note_breaks(self, report: RoundReport, seconds: float) -> None:
        if report.resets and report.attempts == 1:  # an abort also breaks lanes between members that did no wrong
            self.matchmaker.path.suspect()  # a lane that stalled may have been resumed in smaller frames
            for entry in self.matchmaker.roster.entries.values():
                if (contact := entry.member.contact).peer_id in report.resets:
                    self.matchmaker.node.link(contact).note_break(within=seconds)

    def wake(self) -> None:
        """Call when a request's signals have changed."""
        self.matchmaker.participant.changed.notify()

    async def close(self) -> None:
        """End the steps, but let one that has promised see its round through."""
        for step in self.steps:
            step.stopping = True
        self.wake()
        with trio.move_on_after(self.settings.shutdown_timeout):
            while self.steps:
                await self.matchmaker.participant.changed.wait()


def describe(payload: Payload) -> list[SchemaEntry]:
    """The payload's part of a schema."""
    entries = [
        SchemaEntry(f"tensor {index}", f"{spec.dtype}{list(spec.shape)} with {spec.codec}", payload.label(index))
        for index, spec in enumerate(payload.specs)
    ]
    return [*entries, SchemaEntry("part_size_bytes", str(payload.chunk_bytes))]


@asynccontextmanager
async def open_rounds(
    dht: Kademlia, settings: Settings, schema: Iterable[SchemaEntry], payloads: Iterable[Payload]
) -> AsyncIterator[Rounds]:
    """`payloads` are only for a diagnosis."""
    siblings, node, shown = _matchmakers.setdefault(dht, {}), dht.node, list(payloads)
    if settings.prefix in siblings:
        raise ValueError(
            f"this DHT already has an averager with the prefix {settings.prefix!r}; shut that one down first, "
            "or give each peer a DHT of its own"
        )
    config = MatchConfig(
        settings.prefix,
        Schema.of(schema),
        plan_round,
        settings.initial_group_bits,
        settings.client_mode,
        settings.straggler_timeout,
        settings.request_timeout,
        settings.shutdown_timeout,
    )
    timeouts = Timeouts(settings.sender_timeout or node.peer_timeout, settings.reducer_timeout or node.peer_timeout)
    butterfly = Butterfly(node, timeouts, auxiliary=settings.auxiliary)
    siblings[settings.prefix] = matchmaker = Matchmaker(dht, config, siblings)
    try:
        async with matchmaker.running():
            rounds = Rounds(settings, matchmaker, butterfly)
            with (
                butterfly.listening(matchmaker.mailbox),
                dht.reporter.including(lambda: rounds.history.status(shown)),
            ):
                yield rounds
    finally:
        del siblings[settings.prefix]
