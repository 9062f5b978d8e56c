"""The run's progress, under the names that Hivemind's trainers read."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from p2pavg.optim.ledger import Ledger
from p2pavg.optim.report import EpochReport
from p2pavg.optim.swarm import Swarm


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
    """On a site's other ranks, which have no `swarm`, it knows only of the site and its last round."""

    def __init__(self, ledger: Ledger, swarm: Swarm | None, last_round: Callable[[], EpochReport | None]) -> None:
        self._ledger, self._swarm, self._last_round = ledger, swarm, last_round

    @property
    def global_epoch(self) -> int:
        best = self._swarm and self._swarm.leader()
        return max(self._ledger.epoch, best.epoch if best else 0)

    @property
    def local_progress(self) -> LocalProgress:
        return LocalProgress(self._ledger.epoch, self._ledger.samples)

    @property
    def global_progress(self) -> GlobalProgress:
        swarm, own, report = self._swarm, self._ledger.lineage, self._last_round()
        alongside = swarm.on([own.head]) if swarm and own else ()
        samples = self._ledger.samples + sum(progress.samples for _, progress in alongside)
        num_peers = report.num_peers if report else 1 + len(swarm.others if swarm else ())
        return GlobalProgress(self.global_epoch, samples, num_peers)

    @contextlib.contextmanager
    def pause_updates(self) -> Iterator[None]:
        """Tells the others that this peer has paused, as for a checkpoint, so that their wait says so."""
        self._set_paused(True)
        try:
            yield
        finally:
            self._set_paused(False)

    def _set_paused(self, paused: bool) -> None:
        if self._swarm:
            self._swarm.paused = paused
            self._swarm.publish()
