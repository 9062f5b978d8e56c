"""Which of a run's states is read from outside it, and who holds that. A reader is in no roster, so no round awaits it.

1. Trainers and seeds each say which states they would serve, and a trainer whether it knows of one that is ahead.
2. The one to read leads among the seeds' and those of the trainers that aren't behind. So a hung or benched peer's
   state is never read, even if that peer is the only one to answer. Nor is a newcomer's, in a run that has work.
3. Of a run that has finished, only the final state is read, and after a rollback nothing that it has undone. An epoch
   or a generation that is asked for is read from a seed.
4. While there is no such state, all are asked again, until the time is up. That ends early if the run has no trainer
   left who could bring it.

`p2pavg.state.choice` says which of its holders donate.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

import trio

from p2pavg.dht.kademlia import Kademlia
from p2pavg.errors import P2PAvgError
from p2pavg.net.tasks import open_tasks
from p2pavg.net.wire import Contact
from p2pavg.reminders import listed, remind
from p2pavg.run.keeping.inquiry import Answers, inquire, snapshot_at
from p2pavg.run.keeping.messages import About, Following, Inquiry, best_of
from p2pavg.run.lineage import Lineage, leading, outranks
from p2pavg.state.download import NoStateError

T = TypeVar("T")
logger = logging.getLogger(__name__)

ASK_SECONDS = 0.5  # between two askings
STRAGGLER_SECONDS = 1.0  # how long the others have to answer, once one that could be the donor has


class NotServedError(P2PAvgError):
    """Nobody serves a run's state."""


class Found(NamedTuple):
    lineage: Lineage
    holders: list[Contact]
    answers: Answers


class Pick(NamedTuple):
    """One of the seeds' snapshots."""

    epoch: int | None  # by default the last
    generation: int | None  # whose history it is in; by default the present one

    def __str__(self) -> str:
        history = "" if self.generation is None else f" in the history of generation {self.generation}"
        return ("a snapshot" if self.epoch is None else f"epoch {self.epoch}") + history


def find_state(answers: Answers, pick: Pick | None = None) -> Found | None:
    record, final, era = answers.record, answers.final, answers.era
    sources = answers.seeds | {each: it for each, it in answers.trainers.items() if not it.is_behind}
    states = [
        (contact, it.lineage) for contact, about in sources.items() for it in about.served if it.lineage.era == era
    ]
    if pick:
        kept = [(seed, it) for seed, it in answers.snapshots(pick.generation) if pick.epoch in (None, it.lineage.epoch)]
        kept = [(seed, each) for seed, each in kept if seed not in answers.guests] or kept
        first = None if pick.epoch is None else snapshot_at(kept, pick.epoch)
        states = [(seed, each.lineage) for seed, each in ([first] if first else kept)]
    elif final:
        states = [(contact, each) for contact, each in states if each.head == final.head]
    elif record:
        states = [(contact, each) for contact, each in states if each.birth or outranks(each, record.lineage)]
    if (best := leading(each for _, each in states)) is None:
        return None
    return Found(best, list(dict.fromkeys(contact for contact, each in states if each.head == best.head)), answers)


def is_hopeless(answers: Answers, pick: Pick | None) -> bool:
    """For a state that `find_state` hasn't found."""
    is_settled = bool(answers.final or (pick and answers.record))
    return is_settled and not answers.trainers and bool(answers.seeds or not answers.errors)


def explain(answers: Answers, pick: Pick | None = None) -> str:
    snapshots = answers.snapshots(pick.generation if pick else None)
    epochs = sorted({each.lineage.epoch for _, each in snapshots if each.lineage.birth}, reverse=True)
    kept = f"The seeds have snapshots of epoch {listed(epochs)}" if epochs else "No seed that answers has a snapshot"
    excuses = answers.errors | {
        contact: "it is behind the others" if about.served else "it has yet to take a step, or shares no state"
        for contact, about in answers.trainers.items()
        if about.is_behind or not about.served
    }
    causes = listed((f"{contact}: {why}" for contact, why in excuses.items()), "; ")
    if pick and answers.record:
        facts = [f"no seed has {pick}", kept]
    elif answers.final:
        advice = "; ask for one by its epoch" if epochs else ""
        facts = [f"it has finished, at {answers.final}, and only its trainers have had that model", kept + advice]
    elif answers.record:
        facts = [f"it has reached {answers.record.lineage}", kept]
    else:
        return causes or "no peer of this network has that run_id. `p2pavg runs` lists the runs"
    return ". ".join(filter(None, [*facts, causes]))


def _wait_after(about: About) -> float:
    if not about.is_seed:
        return STRAGGLER_SECONDS if about.served and not about.is_behind else math.inf
    best, record = best_of(about.served), about.record
    return STRAGGLER_SECONDS if best and record and not outranks(record.lineage, best.lineage) else math.inf


class RunReader:
    """Its methods run on the network thread. `timeout` bounds each wait for a donor, and not a download that moves."""

    def __init__(
        self, dht: Kademlia, run_id: str, timeout: float, epoch: int | None = None, generation: int | None = None
    ) -> None:
        self.run_id, self.timeout = run_id, timeout
        self._dht, self._node = dht, dht.node
        self._pick = None if epoch is None and generation is None else Pick(epoch, generation)

    async def ask(self, seconds: float, following: Following | None = None) -> Answers:
        timeout = min(max(seconds, STRAGGLER_SECONDS), self._node.peer_timeout)
        return await inquire(self._dht, Inquiry(self.run_id, following=following), timeout, wait_after=_wait_after)

    async def read(self, download: Callable[[Found], Awaitable[T]]) -> T:
        """Raises NotServedError, or the NoStateError of `download`."""
        deadline = trio.current_time() + self.timeout
        found = await self._find(deadline)
        while True:
            try:
                return await download(found)
            except NoStateError:  # they may have died, and then others lead
                await trio.sleep(ASK_SECONDS)
                failed = found
                found = await self._find(max(deadline, trio.current_time() + self._node.peer_timeout))
                is_same = found.lineage.rank >= failed.lineage.rank and set(found.holders) & set(failed.holders)
                if trio.current_time() >= deadline and is_same:
                    raise

    async def _find(self, deadline: float) -> Found:
        answers, pick = Answers(), self._pick

        def tell() -> None:
            logger.warning("Waiting for run %r: %s", self.run_id, explain(answers, pick))

        async with open_tasks() as tasks:
            tasks.start_soon(remind, tell)
            while not (found := find_state(answers := await self.ask(deadline - trio.current_time()), pick)):
                if is_hopeless(answers, pick) or trio.current_time() >= deadline:
                    raise self.give_up(answers)
                await trio.sleep_until(min(trio.current_time() + ASK_SECONDS, deadline))
        return found

    def give_up(self, answers: Answers) -> NotServedError:
        why = explain(answers, self._pick)
        if is_hopeless(answers, self._pick):
            return NotServedError(f"nobody serves what was asked of the run {self.run_id!r}: {why}")
        return NotServedError(f"nobody has served the run {self.run_id!r} for {self.timeout:g} s: {why}")

    def tell_if_behind(self, got: Lineage, answers: Answers) -> None:
        """A trainer's weights may lack a round that is just landing, which is no news."""
        record = answers.record
        is_live = any(about.served and not about.is_behind for about in answers.trainers.values())
        if record and self._pick is None and not (is_live or answers.final) and outranks(record.lineage, got):
            logger.warning(
                "Run %r: the best state that anybody serves is of %s, which is behind its record, %s",
                *(self.run_id, got, record.lineage),
            )
