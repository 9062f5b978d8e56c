"""The run's progress, under the names that Hivemind's trainers read."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from p2pavg.optim.engine.stepper import Stepper


@dataclass(frozen=True)
class LocalProgress:
    epoch: int
    samples_accumulated: int


@dataclass(frozen=True)
class GlobalProgress:
    epoch: int
    samples_accumulated: int
    num_peers: int  # in the last round; before the first, those that are present


class Tracker:
    """On a site's other ranks it knows only of the site and its last round."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper

    @property
    def global_epoch(self) -> int:
        best = self._stepper.others.leader()
        return max(self._stepper.position.epoch, best.epoch if best else 0)

    @property
    def local_progress(self) -> LocalProgress:
        position = self._stepper.position
        return LocalProgress(position.epoch, position.uncounted.samples)

    @property
    def global_progress(self) -> GlobalProgress:
        position, others, report = self._stepper.position, self._stepper.others, self._stepper.report
        samples = position.uncounted.samples + (others.samples_on(position.lineage) if position.lineage else 0)
        return GlobalProgress(self.global_epoch, samples, report.num_peers if report else 1 + others.count)

    @contextlib.contextmanager
    def pause_updates(self) -> Iterator[None]:
        """Tells the others that this peer has paused, as for a checkpoint, so that their wait says so."""
        self._stepper.set_paused(True)
        try:
            yield
        finally:
            self._stepper.set_paused(False)
