"""A learning-rate scheduler that can be moved to any position.

Replaying it gives the same bits as stepping did, for any scheduler, so only the position is saved or sent.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

SchedulerFactory = Callable[[torch.optim.Optimizer], LRScheduler]
_SCHEDULER_METHODS = ("step", "state_dict", "load_state_dict")
_SCHEDULED = ("lr", "momentum", "betas")


class Schedule:
    def __init__(self, optimizer: torch.optim.Optimizer, factory: SchedulerFactory | None) -> None:
        if factory is not None and not callable(factory):
            raise TypeError(f"scheduler must be a factory, such as lambda opt: StepLR(opt, 100), not {factory!r}")
        self.scheduler = scheduler = None if factory is None else factory(optimizer)
        if factory is not None and not all(hasattr(scheduler, name) for name in _SCHEDULER_METHODS):
            raise TypeError(f"scheduler must return a learning-rate scheduler, not {type(scheduler).__name__}")
        if isinstance(scheduler, ReduceLROnPlateau):
            raise ValueError("ReduceLROnPlateau can't be the scheduler: peers would see different metrics and diverge")
        self._optimizer, self._position = optimizer, 0
        groups = [{key: group[key] for key in _SCHEDULED if key in group} for group in optimizer.param_groups]
        self._start: Any = copy.deepcopy((scheduler and scheduler.state_dict(), groups))

    def rewind(self) -> None:
        if self.scheduler is not None:
            state, groups = copy.deepcopy(self._start)
            self.scheduler.load_state_dict(state)
            for group, start in zip(self._optimizer.param_groups, groups, strict=True):
                group.update(start)
            self._position = 0

    def seek(self, position: int) -> None:
        if self.scheduler is None:
            return
        if position < self._position:
            self.rewind()
        vars(self._optimizer)["_opt_called"] = True  # or torch warns that a replay comes before the first step
        while self._position < position:
            self.scheduler.step()
            self._position += 1
