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
        return max(self._stepper.place.epoch, best.epoch if best else 0)

    @property
    def local_progress(self) -> LocalProgress:
        place = self._stepper.place
        return LocalProgress(place.epoch, place.uncounted.samples)

    @property
    def global_progress(self) -> GlobalProgress:
        place, others, report = self._stepper.place, self._stepper.others, self._stepper.report
        samples = place.uncounted.samples + (others.samples_on(place.lineage) if place.lineage else 0)
        return GlobalProgress(self.global_epoch, samples, report.num_peers if report else 1 + others.count)

    @contextlib.contextmanager
    def pause_updates(self) -> Iterator[None]:
        """Tells the others that this peer has paused, as for a checkpoint, so that their wait says so."""
        self._stepper.set_paused(True)
        try:
            yield
        finally:
            self._stepper.set_paused(False)
