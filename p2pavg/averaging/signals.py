"""What may change while a round's request is pending. Any thread may be the caller, and the network thread runs it.

The caller writes the trigger, the weight, the scheduled time and the cancel. The round writes how far it has got.
A cancel races with the round's `ready`. Whichever of `withdraw` and `promise` comes first wins.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum

from p2pavg.arguments import check_number
from p2pavg.locks import SafeLock


class AveragingStage(Enum):
    IDLE = 0
    LOOKING_FOR_GROUP = 1
    AWAITING_TRIGGER = 2
    RUNNING_ALLREDUCE = 3  # also while it waits for the others' triggers
    FINISHED = 4


class Signals:
    def __init__(self, *, weight: float, scheduled_time: float = 0.0, triggered: bool = False) -> None:
        self.weight = check_number("weight", weight)
        self.scheduled_time = check_number("scheduled_time", scheduled_time)
        self.triggered = triggered
        self.withdrawn = False
        self.bowing_out = False  # a cancel that spares a round which has begun, so that the others lose nothing

        self.stage = AveragingStage.IDLE
        self.began = False
        self.promised = False  # `ready` is sent, so the round may be applied
        self.explain: Callable[[], str] | None = None  # while its step runs; only for the network thread
        self.remind: Callable[[], None] | None = None  # likewise; it logs that explanation
        self._guard = SafeLock()

    def advance(self, stage: AveragingStage) -> None:
        self.stage = stage
        self.began |= stage is AveragingStage.RUNNING_ALLREDUCE

    def withdraw(self) -> bool:
        """Return False if a promise came first. The wish is kept, in case that round is aborted."""
        with self._guard:
            self.withdrawn = True
            return not self.promised

    def promise(self) -> bool:
        """Return False if a withdrawal came first."""
        with self._guard:
            self.promised = not self.withdrawn
            return self.promised

    def release(self) -> None:
        """The promised round will not be applied."""
        with self._guard:
            self.promised = False
