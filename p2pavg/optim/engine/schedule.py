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

from p2pavg.internals.torch import note_step, takes_state_hooks
from p2pavg.optim.engine.holdings import nested
from p2pavg.optim.replica.combined import members_of
from p2pavg.optim.replica.torch_optimizers import SCHEDULED

logger = logging.getLogger(__name__)

SchedulerFactory = Callable[[torch.optim.Optimizer], LRScheduler]
_SCHEDULER_METHODS = ("step", "state_dict", "load_state_dict")
_HOOKS = "_p2pavg_rate_hooks"


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: group[key] for key in SCHEDULED if key in group}


def _written(own: Any, new: Any) -> Any:
    if isinstance(own, torch.Tensor) and new is not None:
        own.detach().copy_(torch.as_tensor(new, dtype=own.dtype))
        return own
    if isinstance(own, tuple | list) and isinstance(new, tuple | list) and len(own) == len(new):
        return type(new)(map(_written, own, new))
    return new.clone() if isinstance(new, torch.Tensor) else new


def set_rates(group: dict[str, Any], values: Mapping[str, Any]) -> None:
    """A tensor is written in place, as torch's schedulers do, since a captured or compiled step reads that memory."""
    group.update({key: _written(group.get(key), value) for key, value in values.items()})


def keep_rate_tensors(optimizer: torch.optim.Optimizer) -> None:
    """From now on its `load_state_dict` writes them in place too, whether for a checkpoint or a download."""
    held: list[dict[str, Any]] = []

    def before(own: torch.optim.Optimizer, _: object) -> None:
        held[:] = map(settings_of, own.param_groups)

    def after(own: torch.optim.Optimizer) -> None:
        for group, old in zip(own.param_groups, held, strict=False):
            group.update({key: _written(old[key], group[key]) for key in old if key in group})

    if takes_state_hooks(optimizer) and _HOOKS not in vars(optimizer):
        vars(optimizer)[_HOOKS] = [
            optimizer.register_load_state_dict_pre_hook(before),
            optimizer.register_load_state_dict_post_hook(after, prepend=True),
        ]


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
            groups, states = list(map(settings_of, optimizer.param_groups)), [each.state_dict() for each in schedulers]
            origin = copy.deepcopy({"step": step, "schedulers": states, "groups": groups})
        self.origin: dict[str, Any] = origin

    def _note_added_groups(self, step: int) -> None:
        """Each has its origin at the step at which it is first seen."""
        for group in self._optimizer.param_groups[len(self.origin["groups"]) :]:
            self.origin["groups"].append(copy.deepcopy(settings_of(group)) | {"added": step})

    def _set_groups(self, added: int | None) -> None:
        """To their origins: all, or those that were added at that step."""
        for group, values in zip(self._optimizer.param_groups, self.origin["groups"], strict=False):
            if added is None or values.get("added") == added:
                set_rates(group, settings_of(values))

    def rewind(self) -> int:
        """To the origin. Return its step."""
        for scheduler, state in zip(self._schedulers, copy.deepcopy(self.origin["schedulers"]), strict=True):
            if any("added" in each for each in self.origin["groups"]):
                state.update(_lengthened(state, scheduler.state_dict(), len(self._optimizer.param_groups)))
            scheduler.load_state_dict(state)
        self._set_groups(None)
        return int(self.origin["step"])

    def move(self, old: int, new: int) -> None:
        """The run's step goes back where this peer was further on than the lineage that it has to take."""
        self._note_added_groups(old)
        for each in self._schedulers:
            note_step(getattr(each, "optimizer", self._optimizer))  # which may be a framework's wrapper
        for step in range(old if old <= new else self.rewind(), new):
            self._replay(step + 1)
            self._set_groups(step + 1)


def _lengthened(old: Mapping[str, Any], now: Mapping[str, Any], groups: int) -> dict[str, Any]:
    """A scheduler's lists with an item for each group, such as `base_lrs`, with those that the trainer has added."""
    lists = (key for key, each in now.items() if isinstance(each, list) and len(each) == groups)
    return {key: old[key] + now[key][len(old[key]) :] for key in lists if isinstance(old.get(key), list)}


def last_epoch(scheduler: Any) -> int:
    """A chain has none of its own, but its `state_dict` has a list of its members' states."""

    def find(state: Mapping[str, Any]) -> int:
        members = (each[0] for each in state.values() if isinstance(each, list) and each and isinstance(each[0], dict))
        return int(state["last_epoch"]) if "last_epoch" in state else next(map(find, members), 0)

    return int(scheduler.last_epoch) if hasattr(scheduler, "last_epoch") else find(scheduler.state_dict())


class Schedulers:
    """Those of several optimizers, in the form of one."""

    def __init__(self, schedulers: Sequence[Any]) -> None:
        self.schedulers = tuple(schedulers)

    @property
    def last_epoch(self) -> int:
        return last_epoch(self.schedulers[0])

    def get_last_lr(self) -> list[Any]:
        return [rate for each in self.schedulers for rate in each.get_last_lr()]

    def step(self) -> None:
        for each in self.schedulers:
            each.step()

    def state_dict(self) -> dict[str, Any]:
        return {"schedulers": [each.state_dict() for each in self.schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if len(saved := state_dict.get("schedulers", ())) != len(self.schedulers):
            raise ValueError(f"this is not the state_dict of {len(self.schedulers)} schedulers, one for each optimizer")
        for each, state in zip(self.schedulers, saved, strict=True):
            each.load_state_dict(state)


class Schedule:
    """It alone moves the optimizer's scheduler. A trainer's `step()` is ignored, and a state that it loads is noted.

    When a group is added the scheduler is made anew, so that the group's rate doesn't depend on when a peer added it.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, factory: SchedulerFactory | None) -> None:
        if factory is not None and not callable(factory):
            raise TypeError(f"scheduler must be a factory, such as lambda opt: StepLR(opt, 100), not {factory!r}")
        self._optimizer, self._factory, self._position = optimizer, factory, 0
        self.loaded: int | None = None  # the position in a state that the trainer has loaded since the last seek
        self._moving = self._warned = False
        self._unscheduled: dict[int, dict[str, Any]] = {}  # each group's settings, by the id of its list of parameters
        self.own: list[Any] = []
        self.scheduler: Any = None
        self._make()
        for each in nested(optimizer):
            keep_rate_tensors(each)

    def _make(self) -> None:
        if self._factory is None:
            return
        for group in self._optimizer.param_groups:
            own = settings_of(group) | ({"lr": group["initial_lr"]} if self.own and "initial_lr" in group else {})
            set_rates(group, self._unscheduled.setdefault(id(group["params"]), copy.deepcopy(own)))
        made = [self._factory(each) for each in members_of(self._optimizer)]
        for each in made:
            if not all(hasattr(type(each), name) for name in _SCHEDULER_METHODS):
                raise TypeError(f"scheduler must return a learning-rate scheduler, not {type(each).__name__}")
            if isinstance(each, ReduceLROnPlateau):
                raise ValueError(
                    "ReduceLROnPlateau can't be the scheduler: peers would see different metrics and diverge"
                )
            if hasattr(each, "__dict__"):
                self._take_over(each)
        self.own += made
        self.scheduler, self._position = made[0] if len(made) == 1 else Schedulers(made), 0
        self._rates = Rates(self._optimizer, made, lambda _: self.scheduler.step())

    def _see_groups(self) -> None:
        if len(self._optimizer.param_groups) != len(self._rates.origin["groups"]):
            self._make()

    def _take_over(self, scheduler: Any) -> None:
        """Through attributes of the instance, which its `state_dict` and its copies leave out.

        To undo a trainer's step afterwards wouldn't do, since OneCycleLR raises in one that goes past its end.
        """
        kind: Any = type(scheduler)
        first_epoch = last_epoch(scheduler)

        def step(*args: Any, **options: Any) -> None:
            if self._moving:
                kind.step(scheduler, *args, **options)
            elif not self._warned:
                self._warned = True
                logger.warning("The optimizer steps its scheduler itself, so the trainer's scheduler.step() is ignored")

        def load_state_dict(*args: Any, **options: Any) -> None:
            kind.load_state_dict(scheduler, *args, **options)
            if not self._moving:
                self.loaded = max(last_epoch(scheduler) - first_epoch, 0)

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
            self._see_groups()
            with self._move():
                self._position = self._rates.rewind()

    def seek(self, position: int) -> None:
        if self.scheduler is None:
            return
        self._see_groups()
        if self.loaded not in (None, position):
            logger.warning("The scheduler was loaded at step %d, and is moved to the run's, %d", self.loaded, position)
        if self.loaded is not None or position < self._position:
            self.loaded = None
            self.rewind()
        with self._move():
            while self._position < position:  # one at a time, so that Ctrl-C in a long replay loses no count
                self._rates.move(self._position, self._position + 1)
                self._position += 1
