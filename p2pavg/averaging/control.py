"""The handle on one step, shared between the user's threads and the network thread."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
from collections.abc import Callable
from enum import Enum
from typing import Any, SupportsFloat

from p2pavg.errors import ShutdownError
from p2pavg.net.identity import PeerID
from p2pavg.runtime import Future, Runtime

logger = logging.getLogger(__name__)

EXPLAIN_SECONDS = 0.25


class AveragingStage(Enum):
    IDLE = 0
    LOOKING_FOR_GROUP = 1
    AWAITING_TRIGGER = 2
    RUNNING_ALLREDUCE = 3  # also while it waits for the others' triggers
    FINISHED = 4


def to_float(name: str, value: SupportsFloat) -> float:
    """A tensor of one element counts as a number."""
    if isinstance(value, SupportsFloat):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return float(value.detach() if hasattr(value, "detach") else value)
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    raise TypeError(f"{name} must be a number, not {type(value).__name__}{shape}")


def check_number(name: str, value: SupportsFloat, *, zero: bool = True) -> float:
    number = to_float(name, value)
    if not (0 <= number < 1e300 and (zero or number)):
        raise ValueError(f"{name} must be finite and {'at least' if zero else 'above'} 0, not {value!r}")
    return number


class StepControl(Future[dict[PeerID, Any]]):
    """A future for `{peer_id: gathered}`. `DecentralizedAverager.step` makes it."""

    def __init__(
        self,
        *,
        gather: bytes,
        weight: float,
        scheduled_time: float,
        timeout: float | None,
        allow_retries: bool,
        on_trigger: Callable[[], None],
        on_change: Callable[[], None],
    ) -> None:
        super().__init__()
        self.allow_retries = allow_retries
        self._gather = gather
        self._timeout = None if timeout is None or timeout == math.inf else check_number("timeout", timeout)
        self._weight = check_number("weight", weight)
        self._scheduled_time = check_number("scheduled_time", scheduled_time)
        self._on_trigger, self._on_change = on_trigger, on_change
        self._stage = AveragingStage.IDLE
        self._triggered = self._began = False
        self._guard = threading.RLock()
        self._promised = False  # `ready` is sent, so the round may be applied
        self._unwanted = False
        self._returning = False  # after a cancel, the others should still await this peer's next step
        self._explain: Callable[[], str] | None = None  # while its step runs; only for the network thread

    @property
    def stage(self) -> AveragingStage:
        return AveragingStage.FINISHED if self.done() else self._stage

    @property
    def triggered(self) -> bool:
        return self._triggered

    @property
    def began_allreduce(self) -> bool:
        return self._began

    @property
    def weight(self) -> float:
        return self._weight

    @weight.setter
    def weight(self, weight: float) -> None:
        self._weight = check_number("weight", weight)
        if self._began:
            logger.warning("A step's weight was set after its exchange began; set it before the trigger")
        self._on_change()

    @property
    def scheduled_time(self) -> float:
        """Until this DHT time, the group doesn't close without a peer that might still come."""
        return self._scheduled_time

    @scheduled_time.setter
    def scheduled_time(self, time: float) -> None:
        self._scheduled_time = check_number("scheduled_time", time)
        self._on_change()

    def allow_allreduce(self) -> None:
        """Let the step read the tensors and the weight. Harmless twice."""
        if not self._triggered:
            self._on_trigger()
            self._triggered = True
            self._on_change()

    def cancel(self) -> bool:
        """Withdraw from the step, which then leaves the tensors alone.

        Returns False once this peer has told the others that it is ready. That round runs to its end, and the step is
        cancelled only if the round is aborted.
        """
        with self._guard:
            first, self._unwanted = not self._unwanted, True
            if self._promised:
                return False
        cancelled = super().cancel()
        if first:
            self._on_change()
        return cancelled

    def result(self, timeout: float | None = None) -> dict[PeerID, Any]:
        try:
            return super().result(timeout)
        except TimeoutError:
            raise TimeoutError(
                f"the step isn't done after {timeout:g} s and is still running; cancel() withdraws it. "
                f"It is waiting because {self._waiting_for()}"
            ) from None

    def _waiting_for(self) -> str:
        async def explain() -> str:
            return self._explain() if self._explain else "it is about to start or to end"

        with contextlib.suppress(TimeoutError, ShutdownError):
            return Runtime.get().submit(explain).result(EXPLAIN_SECONDS)
        return "p2pavg's network thread is busy"

    def _advance(self, stage: AveragingStage) -> None:
        self._stage = stage
        self._began |= stage is AveragingStage.RUNNING_ALLREDUCE

    def _promise(self) -> bool:
        """From here on a cancel is refused. Return False if one came first."""
        with self._guard:
            self._promised = not self._unwanted
            return self._promised

    def _release(self) -> None:
        with self._guard:
            self._promised = False
        if self._unwanted:
            self.cancel()
