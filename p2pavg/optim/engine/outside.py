"""Schedulers that a trainer has made outside the optimizer, and steps itself.

1. Each peer notes in a companion where such a scheduler stands, and after how many steps it moves on.
2. Once a peer's step has jumped, as a joiner's does, its own counting is out of step. So from then on its scheduler is
   put where those notes say, before each step.
3. A cut by `ReduceLROnPlateau` is undone, and all peers take it at the step by which they will have heard. Their
   patience then starts anew, so that one plateau gives one cut. A lone peer takes it at once.
4. The outer optimizer's rates come with a download, so its scheduler is only moved once, after the jump.
5. A new peer whose scheduler can't be brought to the run's rate in these ways is refused, before it trains.

Every rank makes the same calls, and none is a collective.
"""

from __future__ import annotations

import copy
import math
import secrets
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from p2pavg.internals.torch import note_step
from p2pavg.optim.engine.schedule import Rates, last_epoch, set_rates, settings_of
from p2pavg.optim.engine.stepper import Stepper
from p2pavg.optim.site.finding import live_instances
from p2pavg.optim.site.variable import Variable

MAX_GROUPS = 512  # whose cuts are shared
_ADVICE = "Pass it to the optimizer as scheduler=, a factory, and don't step it yourself"


def _find(optimizers: Collection[object], own: Collection[object]) -> list[Any]:
    """In an order that all peers agree on, and without a chain's members. An optimizer doesn't know its schedulers."""
    live: list[Any] = live_instances(LRScheduler, *optimizers)
    places = {id(each): number for number, each in enumerate(optimizers)}
    found = [each for each in live if id(vars(each).get("optimizer")) in places]
    lists = (value for each in (*found, *own) for value in vars(each).values() if isinstance(value, list | tuple))
    taken = {*map(id, own), *(id(one) for members in lists for one in members)}
    found = [each for each in found if id(each) not in taken and "step" not in vars(each)]  # not an earlier run's
    return sorted(found, key=lambda each: (places[id(each.optimizer)], type(each).__name__))


class _Note(NamedTuple):
    writer: int  # 0 until there is one
    position: int  # the scheduler's own count,
    step: int  # since this step of the run
    moves: int  # it goes on by so many
    period: int  # after so many steps. 0 if that isn't known

    def position_at(self, step: int) -> int:
        return self.position + ((step - self.step) // self.period * self.moves if self.period else 0)


class _Counted:
    """A scheduler that goes by its own count."""

    def __init__(self, scheduler: Any, stepper: Stepper, key: str) -> None:
        self.scheduler, self._shared = scheduler, Variable(stepper.site.model, key, [0] * len(_Note._fields))
        self._first: tuple[int, int] | None = None  # a position and its step, from which the period is measured
        self._own, self._name = self.note, 1 + secrets.randbits(62)

    @property
    def note(self) -> _Note:
        return _Note(*self._shared.read())

    def start_anew(self) -> None:
        self._first = None

    def drop_own_note(self) -> None:
        """A download leaves it where the run has none."""
        if self.note.writer == self._name:
            self._shared.numbers.zero_()

    def observe(self, step: int) -> None:
        own, position = self._own, last_epoch(self.scheduler)
        if self._first is None or position < own.position:
            own = self.note
            if own.position_at(step) != position or not own.writer:
                own = _Note(self._name, position, step, 0, 0)
            self._first = own.position, own.step
        elif position > own.position:
            moves, steps = position - self._first[0], max(step - self._first[1], 1)
            own = _Note(self._name, position, step, max(round(moves / steps), 1), max(round(steps / moves), 1))
        elif own.position_at(step) > position + own.moves:  # it has stopped, as one for the warm-up may
            own = own._replace(moves=0, period=0)
        if own != self._own or not self.note.writer:
            self._shared.write(own)
        self._own = own


class _Plateau:
    """Its companion has the step of the last cut, and the bits of the rates before and after it."""

    def __init__(self, scheduler: Any, stepper: Stepper, key: str) -> None:
        self.scheduler, self._stepper = scheduler, stepper
        self._shared = Variable(stepper.site.model, key, [0] * (1 + 2 * MAX_GROUPS))
        self._first = self._seen = self._rates()
        self._count = scheduler.last_epoch
        self._taken: list[float] | None = None  # the run's rates, when it last looked

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.scheduler.optimizer.param_groups[:MAX_GROUPS]]

    def _set(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self.scheduler.optimizer.param_groups, rates, strict=False):
            set_rates(group, {"lr": rate})
        self.scheduler.get_last_lr()[: len(rates)] = rates

    @property
    def has_cut(self) -> bool:
        return bool(self._shared.numbers[0])

    def _due(self) -> list[float]:
        """Empty before the first cut."""
        numbers = self._shared.numbers
        rates = numbers[1:].view(torch.float64).view(2, MAX_GROUPS)[int(self._stepper.global_step + 1 >= numbers[0])]
        return [each for each in rates.tolist() if not math.isnan(each)] if self.has_cut else []

    def _heard_by(self) -> int:
        stepper, cadence = self._stepper, self._stepper.cadence
        if not stepper.report or stepper.report.num_peers < 2:
            return stepper.global_step
        ahead = cadence.overlap if cadence.streams else -stepper.position.step
        return stepper.global_step + (cadence.steps + ahead if cadence.steps else 1)

    def propose(self) -> None:
        """Rates that others have set, for a warm-up say, are let be."""
        scheduler, numbers, rates = self.scheduler, self._shared.numbers, self._rates()
        if self._taken is None:  # its first call, or the first since a checkpoint was loaded
            self._count = scheduler.last_epoch
        changes = zip(self._seen, rates, scheduler.min_lrs, strict=False)
        is_cut = any(new < old and new <= 1.001 * max(old * scheduler.factor, least) for old, new, least in changes)
        if is_cut and scheduler.last_epoch != self._count:
            self._set(self._seen)
            if self._stepper.global_step + 1 >= numbers[0]:  # one at a time
                both = numbers[1:].view(torch.float64).view(2, MAX_GROUPS).fill_(math.nan)
                for row, values in zip(both, (self._seen, rates), strict=True):
                    row[: len(values)] = row.new_tensor(values)
                numbers[0] = self._heard_by() + 1
        self._count = scheduler.last_epoch

    def follow(self, *, jumped: bool) -> None:
        due, scheduler = self._due(), self.scheduler
        if jumped or (self._taken is not None and due != self._taken):
            if (rates := due or (self._first if self._taken else [])) and rates != self._rates()[: len(rates)]:
                self._set(rates)
                scheduler.num_bad_epochs, scheduler.cooldown_counter = 0, scheduler.cooldown
        self._taken, self._seen = due, self._rates()

    def start_anew(self) -> None:
        self._taken = None

    def forget_best(self) -> None:
        self.scheduler.best = self.scheduler.mode_worse


class _Where(NamedTuple):
    step: int
    epoch: int
    adoptions: int
    rollbacks: int


class OutsideSchedulers:
    """`optimizers` are all that one may have been made on. `own` are those that the optimizer steps itself."""

    def __init__(self, stepper: Stepper, optimizers: Sequence[Any], own: Sequence[Any]) -> None:
        self._stepper, self._optimizers, self._own = stepper, optimizers, own
        self._are_downloaded = stepper.replica.optimizer in optimizers  # their rates
        self._is_outer = self._are_downloaded and stepper.replica.has_copies
        self._downloaded: list[dict[str, Any]] = []  # each group's rates, until the notes say enough to replay them
        self._counted: list[_Counted] = []
        self._plateaus: list[_Plateau] = []
        self._rates: Rates | None = None
        self._has_looked = self._follows = self._has_jumped = False  # the last, since this peer's last step
        self._steps = self._loads = 0  # that this peer has taken; and of checkpoints
        self._is_new = False  # it has joined with no history of its own, and is yet to be checked
        self._before = self._where()

    def _where(self) -> _Where:
        stepper = self._stepper
        return _Where(stepper.global_step, stepper.position.epoch, stepper.adoptions, stepper.rollbacks)

    def attach(self) -> None:
        """Before the model is first read."""
        if self._has_looked:
            return
        self._has_looked, stepper = True, self._stepper
        has_none = self._own or (self._is_outer and "initial_lr" not in self._optimizers[0].param_groups[0])
        for number, each in enumerate([] if has_none else _find(self._optimizers, ())):
            key = f"{'outer ' * self._is_outer}scheduler {number}, {type(each).__name__}"
            if isinstance(each, ReduceLROnPlateau):
                self._plateaus.append(_Plateau(each, stepper, key))
            else:
                self._counted.append(_Counted(each, stepper, key))
        if self._counted:
            self._rates = Rates(self._optimizers[0], [each.scheduler for each in self._counted], lambda _: None)

    def before_call(self, *, steps: bool) -> None:
        """Once the model has been read. Raises ValueError."""
        self._before = self._where()
        if self._loads != self._stepper.loads:  # the trainer loads its schedulers itself
            self._loads, self._follows = self._stepper.loads, False
            for each in self._counted:
                each.start_anew()
            for plateau in self._plateaus:
                plateau.start_anew()
        for plateau in self._plateaus:
            plateau.propose()
            plateau.follow(jumped=False)
        if not steps:
            return
        if self._is_new:
            self._check()
        if self._follows:
            self._move()
            self._follows = not self._is_outer
        for each in self._counted:
            if not (self._follows and each.note.period):
                each.observe(self._stepper.global_step)
        self._steps, self._has_jumped = self._steps + 1, False

    def after_call(self) -> None:
        old, new = self._before, self._where()
        adopted = new.adoptions != old.adoptions
        if (adopted or new.step > old.step + 1) and (old.epoch or new.epoch):
            self._is_new |= adopted and not old.epoch and not self._is_outer
            self._follows = self._has_jumped = True
            for each in self._counted:
                each.start_anew()
                if adopted and not old.epoch:
                    each.drop_own_note()
            if adopted and self._are_downloaded:
                self._downloaded = copy.deepcopy(list(map(settings_of, self._optimizers[0].param_groups)))
            self._move()
        for plateau in self._plateaus:
            plateau.follow(jumped=adopted)
            if new.rollbacks != old.rollbacks:
                plateau.forget_best()

    def _move(self) -> None:
        """One whose period isn't known yet is only moved by a jump, and then goes on as the trainer steps it."""
        if self._rates is None:
            return
        schedulers, step = [each.scheduler for each in self._counted], self._stepper.global_step
        targets = [
            note.position_at(step) if note.period or (note.writer and self._has_jumped) else last_epoch(scheduler)
            for note, scheduler in zip((each.note for each in self._counted), schedulers, strict=True)
        ]
        is_known = all(each.note.period for each in self._counted)
        if (self._downloaded and is_known) or any(
            target < last_epoch(each) for target, each in zip(targets, schedulers, strict=True)
        ):
            self._rates.rewind()
        left = [target - last_epoch(each) for target, each in zip(targets, schedulers, strict=True)]
        if min(left) < 0:
            name = type(schedulers[left.index(min(left))]).__name__
            raise ValueError(f"the run has gone back to before the checkpoint that {name} was loaded from. {_ADVICE}")
        for turn in range(max(left)):
            for each in (each for each, count in zip(schedulers, left, strict=True) if turn < count):
                note_step(each.optimizer)
                each.step()
        if is_known:
            self._downloaded = []
        elif self._has_jumped:
            for group, rates in zip(self._optimizers[0].param_groups, self._downloaded, strict=False):
                set_rates(group, rates)

    def _check(self) -> None:
        """One that the trainer has put ahead by itself is let be."""
        followed = [each.scheduler for each in self._counted if each.note.writer]
        followed += [each.scheduler for each in self._plateaus if not (each.has_cut and self._counted)]
        for each in _find(self._optimizers, self._own):
            is_plateau = isinstance(each, ReduceLROnPlateau)
            if each not in followed and (is_plateau or last_epoch(each) <= self._steps):
                advice = "Make it the only scheduler, before the optimizer's first call" if is_plateau else _ADVICE
                raise ValueError(
                    f"this peer has joined at step {self._stepper.global_step}, and its {type(each).__name__} can't be "
                    f"brought to the run's learning rate. {advice}"
                )
        self._is_new = False
