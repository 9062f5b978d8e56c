"""A reader that follows a run to its end, and keeps a copy of its weights. Trainers that leave wait for it.

1. It takes a state that is `every` epochs past its copy. It takes any newer one that is final, or that a trainer which
   leaves has, or that only seeds have, or that is of a later era.
2. It never takes one that is less than its copy, which may be from before this reader started.
3. It ends once it has the final state, and fails if it can't have that. Until then it outlasts the trainers.
"""

from __future__ import annotations

import logging
import math
from typing import NamedTuple

import trio

from p2pavg.net.tasks import Signal
from p2pavg.reminders import REMINDER_SECONDS
from p2pavg.run.keeping.inquiry import Answers
from p2pavg.run.keeping.messages import MAX_SETTLED, Following, Transfer
from p2pavg.run.keeping.reader import Found, NotServedError, RunReader, explain, find_state, is_hopeless
from p2pavg.run.lineage import Lineage, outranks

logger = logging.getLogger(__name__)

POLL_SECONDS = 1.0


class Mark(NamedTuple):
    """What a file says of its lineage."""

    generation: int
    samples: int


NO_COPY = Mark(0, 0)


class Follower:
    """`mark` is that of a copy that it starts with. `poll` must run beside the calls of `wait`."""

    def __init__(self, reader: RunReader, every: int, mark: Mark = NO_COPY) -> None:
        self._reader, self._every, self._mark = reader, every, mark
        self._copy: Lineage | None = None
        self._settled: tuple[bytes, ...] = ()
        self._transfer = Transfer()
        self._answers, self._polled = Answers(), Signal()
        self._has_warned = False

    def on_progress(self, arrived: int, total: int) -> None:
        self._transfer = Transfer(arrived, total)

    async def poll(self) -> None:
        """It goes on during a download, and while the copy is written, so that the trainers know of this reader."""
        while True:
            self._answers = await self._reader.ask(math.inf, Following(self._settled, self._transfer))
            self._polled.notify()
            await trio.sleep(POLL_SECONDS)

    async def wait(self, taken: Lineage | None) -> bool:
        """Until there is a state to take, or return False at the end. `taken` is the one that the copy has got."""
        self._copy, self._transfer = taken or self._copy, Transfer()
        if taken and (final := self._answers.final) and final.head == taken.head:
            return False
        self._settle([taken.head] if taken else self._leavers_heads())  # a download that has failed holds nobody up
        served = reminded = trio.current_time()
        while True:
            await self._polled.wait()
            answers, now = self._answers, trio.current_time()
            if self._copy and answers.final and answers.final.head == self._copy.head:
                return False
            if found := find_state(answers):
                served = now
                if self._is_wanted(found):
                    return True
            elif is_hopeless(answers, None) or now - served >= self._reader.timeout:
                if answers.final or not (self._copy or answers.record):
                    raise self._reader.give_up(answers)
                logger.warning("The copy stays as it is: %s", self._reader.give_up(answers))
                served = reminded = now
            elif self._copy is None and now - max(served, reminded) >= REMINDER_SECONDS - POLL_SECONDS:
                logger.warning("Waiting for run %r: %s", self._reader.run_id, explain(answers))
                reminded = now
            self._settle(self._leavers_heads())

    def _leavers_heads(self) -> list[bytes]:
        return [each.lineage.head for it in self._answers.trainers.values() if it.is_leaving for each in it.served]

    def _settle(self, heads: list[bytes]) -> None:
        self._settled = tuple(dict.fromkeys([*heads, *self._settled]))[:MAX_SETTLED]

    def is_lesser(self, lineage: Lineage) -> bool:
        return outranks(self._copy, lineage) if self._copy else Mark(lineage.generation, lineage.samples) < self._mark

    def _is_wanted(self, found: Found) -> bool:
        lineage, answers = found.lineage, found.answers
        if self.is_lesser(lineage):
            less = f"{lineage}, which is less than the copy's {(self._copy or self._mark).samples}"
            if answers.final:
                raise NotServedError(
                    f"the run {self._reader.run_id!r} has finished at {less}. The copy stays as it is: pull the final "
                    "model to another path"
                )
            if not self._has_warned and answers.trainers:
                self._has_warned = True
                logger.warning("Run %r is at %s. The copy stays until it is overtaken", self._reader.run_id, less)
            return False
        if self._copy is None or lineage.head == self._copy.head:
            return self._copy is None
        stays = any(not answers.trainers[each].is_leaving for each in found.holders if each in answers.trainers)
        is_last = bool(answers.final) or not (stays or any(it.is_training for it in answers.trainers.values()))
        return is_last or lineage.era != self._copy.era or lineage.epoch >= self._copy.epoch + self._every
