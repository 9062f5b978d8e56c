"""What a caller asks of one step. The caller's threads write it through StepControl, and the network thread reads it.

A cancel races with the round's `ready`. Whichever of `withdraw` and `promise` comes first wins.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from enum import Enum

from p2pavg.arguments import check_number


class AveragingStage(Enum):
    IDLE = 0
    LOOKING_FOR_GROUP = 1
    AWAITING_TRIGGER = 2
    RUNNING_ALLREDUCE = 3  # also while it waits for the others' triggers
    FINISHED = 4


class Request:
    def __init__(
        self, *, gather: bytes, weight: float, scheduled_time: float, timeout: float | None, allow_retries: bool
    ) -> None:
        self.gather, self.allow_retries = gather, allow_retries
        self.timeout = math.inf if timeout is None or timeout == math.inf else check_number("timeout", timeout)
        self.weight = check_number("weight", weight)
        self.scheduled_time = check_number("scheduled_time", scheduled_time)
        self.stage = AveragingStage.IDLE
        self.triggered = self.began = False
        self.promised = False  # `ready` is sent, so the round may be applied
        self.withdrawn = False
        self.returning = False  # after a cancel, the others should still await this peer's next step
        self.explain: Callable[[], str] | None = None  # while its step runs; only for the network thread
        self._guard = threading.RLock()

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
