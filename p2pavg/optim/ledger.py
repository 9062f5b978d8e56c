"""Where a peer stands in its run."""

from __future__ import annotations

from dataclasses import dataclass

from p2pavg.matchmaking.lineage import Lineage


@dataclass
class Ledger:
    lineage: Lineage | None = None  # known from the first step, or from a checkpoint
    step: int = 0  # calls of `step` in this epoch
    samples: int = 0  # behind what this peer will contribute to this epoch
    joining: bool = False  # it entered this epoch late, and leaves it when the others do
    checked: bool = False  # the model has been read since the optimizer was made, or a checkpoint loaded
    visible: bool = False  # the shared state is that of `lineage`, so others may take it
    inner_resets: int = 0  # rises whenever the inner optimizer's state has become useless

    @property
    def epoch(self) -> int:
        return self.lineage.epoch if self.lineage else 0

    @property
    def current(self) -> Lineage:
        if self.lineage is None:
            raise RuntimeError("this peer has no lineage before its first step")
        return self.lineage
