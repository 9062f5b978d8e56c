"""What Lightning's schedulers and finetuning callbacks do at each step of the run, alike on all peers.

They go by the passes of a peer that began the run, whatever the length of this one's data. Schedulers that were
made from the trainer's number of steps are made again from the run's.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer

from p2pavg.integrations.attachment import Attachment
from p2pavg.integrations.lightning_finetuning import Finetuning, TrainerView
from p2pavg.internals import lightning as internals
from p2pavg.optim.engine.schedule import Rates
from p2pavg.optim.site.variable import Variable


class Pass(NamedTuple):
    batches: int  # 0 if that is unknown
    accumulation: int

    @property
    def steps(self) -> int:
        return math.ceil(self.batches / self.accumulation)

    def place(self, step: int) -> tuple[int, int]:
        """The passes before the one that has this step, and that one's batches so far."""
        passes, earlier = divmod(step - 1, self.steps or step)
        return passes, int(min((earlier + 1) * self.accumulation, self.batches or math.inf))

    def begun_by(self, step: float) -> float:
        """How many passes have any of the steps up to that one."""
        return math.ceil(step / self.steps) if self.steps and step < math.inf else math.inf


def _point_at(scheduler: Any, optimizer: torch.optim.Optimizer) -> None:
    scheduler.optimizer = optimizer
    for members in (each for each in vars(scheduler).values() if isinstance(each, list | tuple)):
        for each in members:
            if hasattr(each, "optimizer"):
                _point_at(each, optimizer)


class Timetable:
    """Raises ValueError for what can't follow the run."""

    def __init__(self, trainer: Trainer, finetuning: Finetuning, saved: Mapping[str, Any]) -> None:
        self._trainer, self._finetuning = trainer, finetuning
        self._saved = {key: saved[key] for key in ("made_for", "finetuned") if key in saved}  # the rest is large
        batches = trainer.num_training_batches
        self.own_pass = self._pass = Pass(0 if math.isinf(batches) else int(batches), trainer.accumulate_grad_batches)
        self.own_length = math.inf if (total := trainer.estimated_stepping_batches) < 0 else total
        self._length = self.own_length  # that the schedulers were made for
        self._by_metric = [each.scheduler for each in trainer.lr_scheduler_configs if each.reduce_on_plateau]
        self._configs = [each for each in trainer.lr_scheduler_configs if not each.reduce_on_plateau]
        self._frequencies = [each.frequency for each in self._configs]
        self._refuse_what_drifts()
        self.rates = self._make_rates(trainer.global_step, saved.get("rates"))
        self._is_new = True

    @property
    def _by_pass(self) -> list[Any]:
        return [each.scheduler for each in self._configs if each.interval == "epoch"] + self._finetuning.callbacks

    def _refuse_what_drifts(self) -> None:
        if self._by_metric and self._configs:
            raise ValueError(
                f"DiLoCoCallback can't keep {type(self._by_metric[0]).__name__} in step on all peers together with "
                f"{type(self._configs[0].scheduler).__name__}. Use only one of them"
            )
        if self._by_pass and not self.own_pass.steps:
            raise ValueError(
                f"{type(self._by_pass[0]).__name__} counts passes over the data, whose length is unknown, so it would "
                "act at other steps on each peer. Set the Trainer's limit_train_batches to a number of batches, give "
                'the data a length, or give a scheduler "interval": "step"'
            )

    def _make_rates(self, step: int, origin: dict[str, Any] | None) -> Rates:
        schedulers = [each.scheduler for each in self._configs]
        return Rates(self._trainer.optimizers[0], schedulers, self._replay, step, origin)

    @property
    def finetuned(self) -> int:
        """The passes that the checkpoint's finetuning callbacks were called for."""
        guess = self.own_pass.begun_by(self._trainer.global_step) if self.own_pass.steps else 0
        return int(self._saved.get("finetuned", guess))

    def attach(self, attachment: Attachment) -> None:
        """Before it joins."""
        self._attachment = attachment
        # A first value comes with the state that has the run's length, but peers that differ in it need a download.
        first = (0, 0) if self.own_length == self._trainer.max_steps and not self._by_pass else self.own_pass
        self._runs_pass = Variable(attachment.optimizer._model, "pass", [*first, 0])
        self._finetuning.take_over(attachment.on_close)
        if self._by_metric:
            attachment.share_rates(self._by_metric, every_change=bool(self._finetuning.callbacks))

    def save(self) -> dict[str, Any]:
        made_for = [self._length, *self._pass]
        return {"rates": self.rates.origin, "made_for": made_for, "finetuned": self._finetuning.begun}

    def take_over(self) -> None:
        """Lightning no longer steps the schedulers."""
        for config in self._configs:
            self._attachment.on_close(functools.partial(setattr, config, "frequency", config.frequency))
            config.frequency = sys.maxsize

    def begin_step(self, step: int) -> None:
        """Before any batch of it, counted from 1."""
        if self._pass.steps:
            self._finetuning.begin_passes(int(self._pass.begun_by(step)))

    def _replay(self, step: int) -> None:
        self.begin_step(step)
        passes, batches = self._pass.place(step)
        for config, frequency in zip(self._configs, self._frequencies, strict=True):
            by_steps = config.interval == "step"
            if (by_steps or batches == self._pass.batches) and (batches if by_steps else passes + 1) % frequency == 0:
                self._trainer.lightning_module.lr_scheduler_step(config.scheduler, None)

    def move(self, old: int, new: int) -> None:
        if new < old:
            self._finetuning.rewind()
            if self._finetuning.callbacks:  # which add their groups again
                self.rates.origin["groups"] = [each for each in self.rates.origin["groups"] if "added" not in each]
            self.begin_step(min(self.rates.origin["step"], new))
        if not self._by_metric:
            self.rates.move(old, new)
        elif new < old:
            self.begin_step(new)
        if new < old:
            self._finetuning.drop_stray_state()

    def follow(self) -> bool:
        """After each call that may have changed the run's terms. Return whether they aren't this trainer's own."""
        batches, accumulation, is_written = self._runs_pass.read()
        terms = self._attachment.length, Pass(batches, accumulation) if batches else self.own_pass
        before = self._length, self._pass
        if not is_written:  # a seed keeps only what has changed
            self._runs_pass.write([*terms[1], 1])
        if self._is_new:
            length, *own = self._saved.get("made_for") or (self._length, *self._pass)
            before = length, Pass(*own)
        if terms != before or terms[0] != self._length:
            self._adapt(*terms, before)
        self._length, self._pass, self._is_new = *terms, False
        return terms != (self.own_length, self.own_pass)

    def _adapt(self, length: float, runs_pass: Pass, before: tuple[float, Pass]) -> None:
        self._pass, step = runs_pass, self._trainer.global_step
        is_other = length != before[0] or length != self._length
        remade = self._remake(length) if is_other and self._configs and length < math.inf else None
        if not remade and length != before[0] and (config := self._misfit(length)):
            self._attachment.refuse_other_length(type(config.scheduler).__name__)
        if remade or runs_pass != before[1]:
            self.move(step + 1, self.rates.origin["step"])
            if remade:
                self._take(*remade)
            self.move(self.rates.origin["step"], step)

    def _misfit(self, length: float) -> Any:
        """A scheduler that may have been made from this trainer's own length in some other way."""
        if self.own_length in (length, math.inf) or self._attachment.optimizer.last_round:
            return None
        has_as_many = self._pass.begun_by(length) == self.own_pass.begun_by(self.own_length)
        return next((each for each in self._configs if each.interval == "step" or not has_as_many), None)

    def _remake(self, length: float) -> tuple[torch.optim.Optimizer, list[Any]] | None:
        """None if the module doesn't ask for the trainer's number of steps."""
        trainer, module = self._trainer, self._trainer.lightning_module
        steps = {"estimated_stepping_batches": length, **({"max_steps": length} if trainer.max_steps != -1 else {})}
        view: Any = TrainerView(trainer, **steps)
        with self._finetuning.as_at_first(self._finetuning.begun):
            module.trainer = view
            try:
                optimizer, configs = internals.configure_optimizers(module)
            finally:
                module.trainer = trainer
        return (optimizer, configs) if view.was_read and len(configs) == len(self._configs) else None

    def _take(self, made: torch.optim.Optimizer, configs: list[Any]) -> None:
        inner = self._trainer.optimizers[0]
        self._finetuning.rewind()
        for group, new in zip(inner.param_groups, made.param_groups, strict=False):
            group.update({key: value for key, value in new.items() if key not in ("params", "param_names")})
        for config, new_config in zip(self._configs, configs, strict=True):
            _point_at(new_config.scheduler, inner)
            config.scheduler = new_config.scheduler
        self.rates = self._make_rates(0, None)
