"""An averager's side on the network thread: it turns steps into rounds, and serves its state."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass

import trio

from p2pavg.allreduce.tensors.payload import Payload
from p2pavg.averaging.control import StepControl
from p2pavg.averaging.request import Agenda, RoundRequest, Signals
from p2pavg.averaging.rounds import Rounds, open_rounds
from p2pavg.averaging.settings import Settings
from p2pavg.averaging.snapshots import State, allocate, restore
from p2pavg.averaging.step import Step
from p2pavg.dht.kademlia import Kademlia
from p2pavg.matchmaking.report import AllreduceException, MatchmakingException
from p2pavg.matchmaking.schema import SchemaEntry
from p2pavg.net.tasks import open_tasks
from p2pavg.net.wire import Contact
from p2pavg.runtime import reject, resolve
from p2pavg.state.donor import Donor, copy_on_worker
from p2pavg.state.download import NoStateError, StateRequest, download
from p2pavg.state.messages import Offer
from p2pavg.state.snapshot import Snapshot

logger = logging.getLogger(__name__)

MAX_PENDING_STEPS = 64


@dataclass
class Sharing:
    """What the user's threads set, and the network thread reads."""

    take_snapshot: Callable[[], Snapshot]
    allowed: bool | None = None  # by default, unless the peer is a client or auxiliary
    priority: float = 0.0
    writes: int = 0  # rises whenever the user may have changed the state

    def offer(self, *, by_default: bool) -> Offer:
        return Offer(self.priority if (by_default if self.allowed is None else self.allowed) else None)


class Engine:
    def __init__(self, rounds: Rounds, tasks: trio.Nursery) -> None:
        self.rounds, self._tasks = rounds, tasks
        self.is_closing = False

    def submit(self, request: RoundRequest, signals: Signals, control: StepControl) -> None:
        if self.is_closing:
            reject(control, MatchmakingException("the averager was shut down"))
        elif sum(not each.signals.withdrawn for each in self.rounds.steps) >= MAX_PENDING_STEPS:
            reject(control, MatchmakingException(f"{MAX_PENDING_STEPS} earlier steps are still pending"))
        else:
            queued = self.rounds.step(request, signals)  # here, since tasks start in any order
            self._tasks.start_soon(self._run, queued, Agenda(request.payload), signals, control)

    async def _run(
        self, queued: AbstractAsyncContextManager[Step], agenda: Agenda, signals: Signals, control: StepControl
    ) -> None:
        try:
            async with queued as step:
                gathered = await step.find_group()
                while not await step.attempt(agenda):
                    gathered = await step.find_group()
            resolve(control, gathered)
        except AllreduceException as error:
            if not (signals.withdrawn and control.cancel()):  # a cancel that came too late for a round holds now
                reject(control, error)
        finally:
            reject(control, MatchmakingException("the averager was shut down"))

    async def download_state(self, timeout: float | None) -> State | None:
        """It is no warning that nobody shares one."""
        matchmaker, prefix = self.rounds.matchmaker, self.rounds.settings.prefix

        async def others() -> list[Contact]:
            return [each for each in await matchmaker.read_members() if each.peer_id != matchmaker.node.peer_id]

        request = StateRequest(
            prefix=prefix, holders=others, allocate=allocate, decode=restore, by_priority=True, timeout=timeout
        )
        try:
            return await download(matchmaker.node, request)
        except NoStateError as error:
            if error.failed or error.unasked:
                logger.warning("%s", error)
            return None


@asynccontextmanager
async def open_engine(
    dht: Kademlia, settings: Settings, payload: Payload, schema: Iterable[SchemaEntry], sharing: Sharing
) -> AsyncIterator[Engine]:
    async with open_rounds(dht, settings, schema, [payload]) as rounds, open_tasks() as tasks:
        engine, matchmaker = Engine(rounds, tasks), rounds.matchmaker
        donor = Donor(
            dht.node,
            settings.prefix,
            take_snapshot=lambda _: copy_on_worker(dht.node, settings.prefix, sharing.take_snapshot),
            offer=lambda: sharing.offer(by_default=matchmaker.member.serves and not settings.auxiliary),
            version=lambda: (sharing.priority, sharing.writes, rounds.last_round and rounds.last_round.round_id),
        )
        async with donor.serving():
            try:
                yield engine
            finally:  # after a failure too
                engine.is_closing = True
            await rounds.close()
