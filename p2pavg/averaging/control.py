"""The user's handle on one step."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from p2pavg.arguments import check_number
from p2pavg.averaging.request import AveragingStage, Signals
from p2pavg.errors import ShutdownError
from p2pavg.net.identity import PeerID
from p2pavg.runtime import Future, Runtime

logger = logging.getLogger(__name__)

EXPLAIN_SECONDS = 0.25


class StepControl(Future[dict[PeerID, Any]]):
    """A future for `{peer_id: gathered}`. Only `DecentralizedAverager.step` makes one."""

    def __init__(
        self, signals: Signals, allow_retries: bool, on_trigger: Callable[[], None], on_change: Callable[[], None]
    ) -> None:
        super().__init__()
        self._allow_retries = allow_retries
        self._signals, self._on_trigger, self._on_change = signals, on_trigger, on_change

    @property
    def stage(self) -> AveragingStage:
        return AveragingStage.FINISHED if self.done() else self._signals.stage

    @property
    def triggered(self) -> bool:
        return self._signals.triggered

    @property
    def began_allreduce(self) -> bool:
        return self._signals.began

    @property
    def allow_retries(self) -> bool:
        return self._allow_retries

    @property
    def weight(self) -> float:
        return self._signals.weight

    @weight.setter
    def weight(self, weight: float) -> None:
        self._signals.weight = check_number("weight", weight)
        if self._signals.began:
            logger.warning("A step's weight was set after its exchange began; set it before the trigger")
        self._on_change()

    @property
    def scheduled_time(self) -> float:
        """Until this DHT time, the group doesn't close without a peer that might still come."""
        return self._signals.scheduled_time

    @scheduled_time.setter
    def scheduled_time(self, time: float) -> None:
        self._signals.scheduled_time = check_number("scheduled_time", time)
        self._on_change()

    def allow_allreduce(self) -> None:
        """Let the step read the tensors and the weight. Harmless twice."""
        if not self._signals.triggered:
            self._on_trigger()
            self._signals.triggered = True
            self._on_change()

    def cancel(self) -> bool:
        """Withdraw from the step, which then leaves the tensors alone.

        Returns False once this peer has told the others that it is ready. That round runs to its end, and the step is
        cancelled only if the round is aborted.
        """
        first = not self._signals.withdrawn
        if not self._signals.withdraw():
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
            return self._signals.explain() if self._signals.explain else "it is about to start or to end"

        with contextlib.suppress(TimeoutError, ShutdownError):
            return Runtime.get().submit(explain).result(EXPLAIN_SECONDS)
        return "p2pavg's network thread is busy"
