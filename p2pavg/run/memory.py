"""What a trainer knows of its run's record, and what that allows it. Pure.

1. It recalls the record before its first step, and adds to it every lineage that it has or hears of.
2. A peer that has had no round under this run_id, whether it is fresh or a fork, never starts a run that has work. It
   downloads, and if nobody serves the run it is *stranded*: it waits, and fails after `load_state_timeout`. It fails at
   once if the run has finished. It is also stranded while nobody who might have the record has ever answered.
3. A *founder* began before there was any work. It may go on after missing the first epoch, or the crash of its only
   partner at that moment would end the run.
4. A peer that has resumed goes on even if nobody has the newest state, and says how far the record is ahead. So
   does one with another library's checkpoint, unless the run has finished.
5. A finished run can be trained further, with a warning.
6. The run has finished once this trainer has, and nobody trains on from that head.
7. A peer of an earlier era than the record's never goes on. It is stranded until somebody serves the later one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from p2pavg.run import events as e
from p2pavg.run.lineage import Lineage, leading, outranks
from p2pavg.run.messages import Activity
from p2pavg.run.orders import RunOrders
from p2pavg.run.peers import Peers
from p2pavg.run.position import Position
from p2pavg.run.record import Record, merged, new_run_advice, pull_command, updated

RECALL_SECONDS = 2.0  # between two, while stranded
FOUNDING_EPOCHS = 1


class Stranded(NamedTuple):
    since: float
    timeout: float


class Memory:
    def __init__(self, run_id: str, emit: Callable[[e.Action], None]) -> None:
        self.record: Record | None = None
        self.is_recalling = False
        self._run_id, self._emit = run_id, emit
        self._recalled_at = -math.inf
        self._is_founder = False
        self._silence: str | None = None  # of all recalls so far; empty once one had an answer
        self._finish: tuple[Lineage, bytes] | None = None  # this trainer's, and the record's head at that moment
        self._compared: bytes | None = None  # the head of the record when it was last compared with this peer's
        self._owes_comparison = self._knows_of_end = False

    @property
    def is_finishing(self) -> bool:
        """Whether its trainer has finished, and the run will have unless another trains on."""
        return self._finish is not None

    def recall(self) -> None:
        if not self.is_recalling:
            self.is_recalling = True
            self._emit(e.Recall())

    def on_recall(self, recalled: e.Recalled, now: float) -> None:
        self.record, self.is_recalling, self._recalled_at = merged([self.record, recalled.record]), False, now
        self._silence = "" if self._silence == "" else recalled.silence

    def on_orders(self, orders: RunOrders) -> None:
        before, self.record = self.record, orders.applied_to(self.record)
        if self.record != before and self._recalled_at > -math.inf:
            self.recall()  # for what the seeds now serve

    def on_entry(self) -> None:
        self._is_founder, self._owes_comparison = self.record is None and not self._silence, True

    def on_reset(self) -> None:
        self._finish = None

    def on_finish(self, own: Lineage, *, ends_run: bool) -> None:
        self._knows_of_end = True
        if ends_run and own.birth and self.record:
            self._finish = own, self.record.lineage.head

    def observe(self, own: Lineage | None, others: Peers) -> None:
        live = {own, *others.lineages}
        if best := leading(replace(each, has_donor=True) for each in live if each):
            self.record = updated(self.record, self._run_id, best)
        if self._finish and self.record:
            end, known = self._finish
            if self.record.lineage.head != known or (best and best.head != end.head):
                self._finish = None
            elif all(each.activity is Activity.IDLE for each in others.on([end.head])):
                self.record, self._finish = updated(self.record, self._run_id, end, finished=True), None

    def supersedes(self, lineage: Lineage) -> bool:
        return self.record is not None and self.record.lineage.era > lineage.era

    def bars(self, lineage: Lineage) -> bool:
        """Whether to train from there would start the run again."""
        is_imported = lineage.samples > 0 and not lineage.forked
        if self.record is None:
            return bool(self._silence) and not is_imported
        if lineage.birth or not outranks(self.record.lineage, replace(lineage, has_donor=True)):
            return False
        is_founder = self._is_founder and self.record.lineage.epoch <= FOUNDING_EPOCHS
        return self.record.finished is not None or not (is_imported or is_founder)

    def wait(self, stranded: Stranded, own: Lineage, now: float) -> tuple[str | None, float]:
        """Why to give up, if it is time to, and when to be called again."""
        is_current, deadline = self._recalled_at >= stranded.since, stranded.since + stranded.timeout
        if is_current and self.record and (end := self.record.finished):
            return (
                f"it has finished, at {end}, and no trainer or seed serves it now. Nothing was overwritten. Its model "
                f"is what its trainers saved, and {pull_command(self._run_id)} gets it while a seed that kept it is "
                f"up. To train it further, resume a checkpoint. {new_run_advice(self._run_id)}"
            ), math.inf
        if now >= deadline:
            return f"no state within {stranded.timeout:g} s: {self.explain(own)}", math.inf
        if not is_current or now >= self._recalled_at + RECALL_SECONDS:
            self.recall()
        return None, deadline if self.is_recalling else min(deadline, self._recalled_at + RECALL_SECONDS)

    def explain(self, own: Lineage) -> str:
        if self.record is None:
            return f"this peer can't tell whether the run has work, and so won't start it, since {self._silence}"
        if own.birth:
            return (
                f"an owner has rolled the run back, and no trainer or seed serves {self.record.lineage} now. This peer "
                f"won't go on from {own}. Start the seed that has the snapshot"
            )
        return (
            f"the run has reached {self.record.lineage}, and no trainer or seed serves it now. This "
            "peer won't start it from scratch. Start a seed that kept it, or resume any trainer from its checkpoint. "
            f"{new_run_advice(self._run_id)}"
        )

    def on_proceed(self, position: Position, *, steps: bool) -> None:
        own, record = position.current, self.record
        if steps:
            self._finish = None
        if record is None:
            return
        if steps and record.finished and record.finished.head == own.head and not self._knows_of_end:
            self._knows_of_end = True
            text = f"it had finished, at {own}, and steps from here train it further"
            self._emit(e.Say(f"{text}. For a new run, choose another run_id"))
        if self._owes_comparison and not (self.is_recalling or position.launched):
            self._owes_comparison = False
            if outranks(best := record.lineage, replace(own, has_donor=True)) and self._compared != best.head:
                self._compared = best.head
                self._emit(
                    e.Say(
                        f"its record is {best.epoch - own.epoch} epochs and {best.samples - own.samples} samples "
                        f"ahead, at {best}, but nobody serves that state. This peer goes on from {own}"
                    )
                )

    def on_catch_up(self) -> None:
        """It may end with less than the record has."""
        self._owes_comparison = True
