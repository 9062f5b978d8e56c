"""Tells the trainer, once each, what it could do better."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence

from p2pavg.allreduce.tensors.payload import Payload
from p2pavg.optim.engine.membership import RunOptions
from p2pavg.optim.engine.stepper import Stepper
from p2pavg.optim.replica.shared_state import find_obstacle
from p2pavg.run.advice import advise
from p2pavg.run.report import EpochReport

logger = logging.getLogger(__name__)


class Remarks:
    def __init__(
        self,
        stepper: Stepper,
        options: RunOptions,
        payloads: Sequence[Payload],
        has_stray_scheduler: Callable[[], bool],
    ) -> None:
        self._stepper, self._options, self._has_stray_scheduler = stepper, options, has_stray_scheduler
        values = sum(each.numel() for each in stepper.replica.shared)
        self._bytes_per_value = sum(each.offsets[-1] for each in payloads) / max(values, 1)
        # Whether this epoch's times will be worth advice. A stream's first has start-up costs, and a joiner's is short.
        self._typical = not options.cadence.streams
        self._advised = self._warned_of_scheduler = False

    @contextlib.contextmanager
    def around_call(self) -> Iterator[None]:
        stepper = self._stepper
        adoptions, report = stepper.adoptions, stepper.report
        yield
        if stepper.adoptions != adoptions and stepper.position.epoch:
            self._on_joined(stepper.position.epoch)
        if stepper.report and stepper.report is not report:
            self._on_epoch(stepper.report, is_first=report is None)

    def _on_joined(self, epoch: int) -> None:
        self._typical = False
        if self._has_stray_scheduler() and not self._warned_of_scheduler:
            self._warned_of_scheduler = True
            logger.warning(
                "This peer has joined at epoch %d, and a scheduler that was made outside the optimizer doesn't know. "
                "Pass it as scheduler=, a factory, and it follows the run",
                epoch,
            )

    def _on_epoch(self, report: EpochReport, *, is_first: bool) -> None:
        options, replica = self._options, self._stepper.replica
        typical, self._typical = self._typical, True
        if is_first and replica.is_settled and (obstacle := find_obstacle(replica)):
            logger.warning("Run %r: no peer will be able to join from this one, since %s", options.run_id, obstacle)
        if typical and not self._advised:
            if advice := advise(report, options.cadence, options.compression_name, self._bytes_per_value):
                self._advised = True
                logger.warning("Run %r: %s", options.run_id, advice)
