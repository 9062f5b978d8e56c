"""Learning-rate schedulers that can be moved to any step of the run.

Replaying one gives the same bits as stepping did, for any scheduler, so only the step is saved or sent.
"""

from __future__ import annotations

import copy
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from p2pavg.internals.torch import note_step

logger = logging.getLogger(__name__)

SchedulerFactory = Callable[[torch.optim.Optimizer], LRScheduler]
_SCHEDULER_METHODS = ("step", "state_dict", "load_state_dict")
_SCHEDULED = ("lr", "momentum", "betas")  # what a scheduler may change in each group


class Rates:
    """`replay(step)` does to the schedulers what is due after that step, counted from 1.

    They are at `step` now. `origin` is that of the checkpoint which they were loaded from, if it has one.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        schedulers: Sequence[Any],
        replay: Callable[[int], object],
        step: int = 0,
        origin: dict[str, Any] | None = None,
    ) -> None:
        self._optimizer, self._schedulers, self._replay = optimizer, schedulers, replay
        self.origin = origin if origin and len(origin["schedulers"]) == len(schedulers) else self.snapshot(step)

    def snapshot(self, step: int) -> dict[str, Any]:
        groups = [{key: group[key] for key in _SCHEDULED if key in group} for group in self._optimizer.param_groups]
        states = [each.state_dict() for each in self._schedulers]
        return copy.deepcopy({"step": step, "schedulers": states, "groups": groups})

    def restore(self, snapshot: dict[str, Any]) -> int:
        """Return its step."""
        snapshot = copy.deepcopy(snapshot)
        for scheduler, state in zip(self._schedulers, snapshot["schedulers"], strict=True):
            scheduler.load_state_dict(state)
        for group, values in zip(self._optimizer.param_groups, snapshot["groups"], strict=True):
            group.update(values)
        return int(snapshot["step"])

    def move(self, old: int, new: int) -> None:
        """The run's step goes back where this peer was further on than the lineage that it has to take."""
        for each in self._schedulers:
            note_step(getattr(each, "optimizer", self._optimizer))  # which may be a framework's wrapper
        for step in range(old if old <= new else self.restore(self.origin), new):
            self._replay(step + 1)


def _last_epoch(state: Mapping[str, Any]) -> int:
    """From a scheduler's `state_dict`. A chain has none of its own, but a list of its members' states."""
    members = (each[0] for each in state.values() if isinstance(each, list) and each and isinstance(each[0], dict))
    return int(state["last_epoch"]) if "last_epoch" in state else next(map(_last_epoch, members), 0)


class Schedule:
    """An optimizer's own scheduler. What the trainer does to it shows in its `last_epoch`, and is undone."""

    def __init__(self, optimizer: torch.optim.Optimizer, factory: SchedulerFactory | None) -> None:
        if factory is not None and not callable(factory):
            raise TypeError(f"scheduler must be a factory, such as lambda opt: StepLR(opt, 100), not {factory!r}")
        scheduler: Any = None if factory is None else factory(optimizer)
        if factory is not None and not all(hasattr(scheduler, name) for name in _SCHEDULER_METHODS):
            raise TypeError(f"scheduler must return a learning-rate scheduler, not {type(scheduler).__name__}")
        if isinstance(scheduler, ReduceLROnPlateau):
            raise ValueError("ReduceLROnPlateau can't be the scheduler: peers would see different metrics and diverge")
        self.scheduler, self._optimizer, self._position = scheduler, optimizer, 0
        self.loaded: int | None = None  # the position in a state that the trainer has loaded since the last seek
        self._rates = Rates(optimizer, [] if scheduler is None else [scheduler], lambda _: scheduler.step())
        self._first_epoch = self._left_at = 0 if scheduler is None else self._epoch()
        self._latest: dict[str, Any] | None = None  # kept once the trainer has stepped it, to save a replay each time

    def _epoch(self) -> int:
        epoch = getattr(self.scheduler, "last_epoch", None)
        return _last_epoch(self.scheduler.state_dict()) if epoch is None else int(epoch)

    def rates(self) -> tuple[float, ...]:
        """Of the groups that have a plain one."""
        given = (group.get("lr") for group in self._optimizer.param_groups)
        numbers = (each.item() if isinstance(each, torch.Tensor) and each.numel() == 1 else each for each in given)
        return tuple(float(each) for each in numbers if isinstance(each, int | float) and math.isfinite(each))

    def rewind(self) -> None:
        if self.scheduler is not None:
            if (epoch := self._epoch()) != self._left_at:
                self.loaded = max(epoch - self._first_epoch, 0)
            self._position, self._left_at = self._rates.restore(self._rates.origin), self._epoch()

    def seek(self, position: int) -> None:
        if self.scheduler is None:
            return
        if (stepped := self._epoch() - self._left_at) > 0:
            if self._latest is None:
                logger.warning("The optimizer steps its scheduler itself, so the trainer's scheduler.step() is ignored")
            self._position = self._rates.restore(self._latest or self._rates.origin)
        elif stepped < 0:
            self.rewind()
        if self.loaded not in (None, position):
            logger.warning("The scheduler was loaded at step %d, and is moved to the run's, %d", self.loaded, position)
        self._rates.move(self._position, position)
        self._position, self._left_at, self.loaded = position, self._epoch(), None
        if stepped > 0 or self._latest:
            self._latest = self._rates.snapshot(position)
