"""Learning-rate schedulers that can be moved to any step of the run.

Replaying one gives the same bits as stepping did, for any scheduler, so only the step is saved or sent.
"""

from __future__ import annotations

import contextlib
import copy
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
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
        if not origin or len(origin["schedulers"]) != len(schedulers):
            groups = [{key: group[key] for key in _SCHEDULED if key in group} for group in optimizer.param_groups]
            states = [each.state_dict() for each in schedulers]
            origin = copy.deepcopy({"step": step, "schedulers": states, "groups": groups})
        self.origin: dict[str, Any] = origin

    def rewind(self) -> int:
        """To the origin. Return its step."""
        origin = copy.deepcopy(self.origin)
        for scheduler, state in zip(self._schedulers, origin["schedulers"], strict=True):
            scheduler.load_state_dict(state)
        for group, values in zip(self._optimizer.param_groups, origin["groups"], strict=True):
            group.update(values)
        return int(origin["step"])

    def move(self, old: int, new: int) -> None:
        """The run's step goes back where this peer was further on than the lineage that it has to take."""
        for each in self._schedulers:
            note_step(getattr(each, "optimizer", self._optimizer))  # which may be a framework's wrapper
        for step in range(old if old <= new else self.rewind(), new):
            self._replay(step + 1)


def _last_epoch(scheduler: Any) -> int:
    """A chain has none of its own, but its `state_dict` has a list of its members' states."""

    def find(state: Mapping[str, Any]) -> int:
        members = (each[0] for each in state.values() if isinstance(each, list) and each and isinstance(each[0], dict))
        return int(state["last_epoch"]) if "last_epoch" in state else next(map(find, members), 0)

    return int(scheduler.last_epoch) if hasattr(scheduler, "last_epoch") else find(scheduler.state_dict())


class Schedule:
    """It alone moves the optimizer's scheduler. A trainer's `step()` is ignored, and a state that it loads is noted."""

    def __init__(self, optimizer: torch.optim.Optimizer, factory: SchedulerFactory | None) -> None:
        if factory is not None and not callable(factory):
            raise TypeError(f"scheduler must be a factory, such as lambda opt: StepLR(opt, 100), not {factory!r}")
        scheduler: Any = None if factory is None else factory(optimizer)
        if factory is not None and not all(hasattr(type(scheduler), name) for name in _SCHEDULER_METHODS):
            raise TypeError(f"scheduler must return a learning-rate scheduler, not {type(scheduler).__name__}")
        if isinstance(scheduler, ReduceLROnPlateau):
            raise ValueError("ReduceLROnPlateau can't be the scheduler: peers would see different metrics and diverge")
        self.scheduler, self._optimizer, self._position = scheduler, optimizer, 0
        self.loaded: int | None = None  # the position in a state that the trainer has loaded since the last seek
        self._rates = Rates(optimizer, [] if scheduler is None else [scheduler], lambda _: scheduler.step())
        self._moving = self._warned = False
        if hasattr(scheduler, "__dict__"):
            self._take_over(scheduler)

    def _take_over(self, scheduler: Any) -> None:
        """Through attributes of the instance, which its `state_dict` and its copies leave out.

        To undo a trainer's step afterwards wouldn't do, since OneCycleLR raises in one that goes past its end.
        """
        kind: Any = type(scheduler)
        first_epoch = _last_epoch(scheduler)

        def step(*args: Any, **options: Any) -> None:
            if self._moving:
                kind.step(scheduler, *args, **options)
            elif not self._warned:
                self._warned = True
                logger.warning("The optimizer steps its scheduler itself, so the trainer's scheduler.step() is ignored")

        def load_state_dict(*args: Any, **options: Any) -> None:
            kind.load_state_dict(scheduler, *args, **options)
            if not self._moving:
                self.loaded = max(_last_epoch(scheduler) - first_epoch, 0)

        def without_own(state: Any) -> Any:
            if not isinstance(state, dict):
                return state
            return {key: value for key, value in state.items() if key not in own or value is not own[key]}

        own: dict[str, object] = {
            "step": step,
            "load_state_dict": load_state_dict,
            "state_dict": lambda: without_own(kind.state_dict(scheduler)),
            "__getstate__": lambda: without_own(kind.__getstate__(scheduler)),
        }
        vars(scheduler).update(own)

    @contextlib.contextmanager
    def _move(self) -> Iterator[None]:
        self._moving = True
        try:
            yield
        finally:
            self._moving = False

    def rates(self) -> tuple[float, ...]:
        """Of the groups that have a plain one."""
        given = (group.get("lr") for group in self._optimizer.param_groups)
        numbers = (each.item() if isinstance(each, torch.Tensor) and each.numel() == 1 else each for each in given)
        return tuple(float(each) for each in numbers if isinstance(each, int | float) and math.isfinite(each))

    def rewind(self) -> None:
        if self.scheduler is not None:
            with self._move():
                self._position = self._rates.rewind()

    def seek(self, position: int) -> None:
        if self.scheduler is None:
            return
        if self.loaded not in (None, position):
            logger.warning("The scheduler was loaded at step %d, and is moved to the run's, %d", self.loaded, position)
        if self.loaded is not None or position < self._position:
            self.loaded = None
            self.rewind()
        with self._move():
            while self._position < position:  # one at a time, so that Ctrl-C in a long replay loses no count
                self._rates.move(self._position, self._position + 1)
                self._position += 1
