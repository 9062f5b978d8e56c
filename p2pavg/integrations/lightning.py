"""DiLoCo for Lightning's `Trainer`. See docs/frameworks.md.

Lightning steps the optimizer and the schedulers, calls `on_train_batch_end`, and then saves, validates or stops. So the
exchange happens in that hook, and those see the run's step and, at the end, the run's model.

Once the run's step has jumped, this peer's passes over its data no longer begin where an unbroken trainer's would. It
is then *shifted*: the callback steps the schedulers and ends training, at the steps at which that trainer would.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.types import LRSchedulerConfig

from p2pavg.integrations import shuffling
from p2pavg.integrations.attachment import Attachment, Network, check_arguments
from p2pavg.integrations.rates import Rates, warn_of_own_pace
from p2pavg.optim import DiLoCoOptimizer

__all__ = ["DiLoCoCallback"]


def _find_obstacle(trainer: Any, module: LightningModule) -> str | None:
    strategy = trainer.strategy
    if isinstance(strategy, DeepSpeedStrategy) or not isinstance(strategy, SingleDeviceStrategy | DDPStrategy):
        return f"{type(strategy).__name__}, only on one device or under DDP"
    if not module.automatic_optimization:
        return "manual optimization"
    if any(isinstance(each, GradientAccumulationScheduler) for each in trainer.callbacks):
        return "GradientAccumulationScheduler, under which the run's last step isn't known"
    return None


def _loaders(trainer: Any) -> list[Any]:
    return list(trainer.fit_loop._combined_loader.flattened)


def _batch_size(loader: object) -> int | None:
    return getattr(loader, "batch_size", None) or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)


class _Timetable:
    """What an unbroken trainer does at each step."""

    def __init__(self, trainer: Trainer) -> None:
        self._module, self._batches = trainer.lightning_module, trainer.num_training_batches
        self._accumulation = trainer.accumulate_grad_batches
        self.steps_per_pass = None if math.isinf(self._batches) else math.ceil(self._batches / self._accumulation)
        self.total = math.inf if (total := trainer.estimated_stepping_batches) < 0 else total
        self.configs = [each for each in trainer.lr_scheduler_configs if not self.why_not_replayed(each)]
        self._frequencies = [each.frequency for each in self.configs]

    def why_not_replayed(self, config: LRSchedulerConfig) -> str | None:
        if config.reduce_on_plateau:
            return "goes by a metric"
        return "counts passes of an unknown length" if config.interval == "epoch" and not self.steps_per_pass else None

    def replay(self, step: int) -> None:
        passes, earlier = divmod(step - 1, self.steps_per_pass or step)
        batches = min((earlier + 1) * self._accumulation, self._batches)
        for config, frequency in zip(self.configs, self._frequencies, strict=True):
            by_steps = config.interval == "step"
            if (by_steps or batches == self._batches) and (batches if by_steps else passes + 1) % frequency == 0:
                self._module.lr_scheduler_step(config.scheduler, None)


class DiLoCoCallback(Callback):
    """Makes this Trainer a peer of the run `run_id`. The other options are `DiLoCoOptimizer`'s.

    `dht` may be a function that makes one, which only the first rank calls.
    """

    _attachment: Attachment
    _plan: _Timetable
    _rates: Rates

    def __init__(self, *, dht: Network, run_id: str, num_inner_steps: int, **options: Any) -> None:
        self._dht, self._options = dht, {"run_id": run_id, "num_inner_steps": num_inner_steps, **options}
        check_arguments(dht, self._options)
        self.optimizer: DiLoCoOptimizer | None = None  # once training has begun
        self._loaded: dict[str, Any] | None = None
        self._shifted = self._counts_samples = False
        self._step = self._samples = 0
        self._losses: list[torch.Tensor] = []
        self._reseeded: object = None  # the loaders

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._loaded = None
            if obstacle := _find_obstacle(trainer, pl_module):
                raise ValueError(f"DiLoCoCallback doesn't work with {obstacle}. Use DiLoCoOptimizer in your own loop")

    def state_dict(self) -> dict[str, Any]:
        if self._loaded or self.optimizer is None:
            return self._loaded or {}
        return {**self._attachment.save(), "rates": self._rates.origin, "shifted": self._shifted}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        inner, size = trainer.optimizers[0], _batch_size(_loaders(trainer)[0])
        self._counts_samples = size is None and "batch_size" not in self._options
        self._step, self._samples, self._losses, self._shifted = trainer.global_step, 0, [], False
        saved, self._plan = self._loaded, _Timetable(trainer)
        schedulers = [each.scheduler for each in self._plan.configs]
        self._rates = Rates(inner, schedulers, self._plan.replay, self._step, saved and saved.get("rates"))
        self._attachment = attachment = Attachment(
            self._dht,
            self._options,
            model=pl_module,
            inner=inner,
            batch_size=(size or 1) * trainer.accumulate_grad_batches * trainer.world_size,
            ranks=trainer.world_size,
        )
        self.optimizer = attachment.optimizer
        step, self._loaded = attachment.join(saved, self._step), None
        if saved and saved["shifted"]:
            self._shift(trainer)
        self._jump(trainer, step)
        for config in trainer.lr_scheduler_configs:
            if (why := self._plan.why_not_replayed(config)) and attachment.is_first_rank:
                warn_of_own_pace(config.scheduler, why)
        self._vary_data(trainer)

    def _vary_data(self, trainer: Any) -> None:
        if not (salt := self._attachment.salt):
            return
        shuffling.reseed_process(salt)
        if not self._reseed_loaders(trainer) and self._attachment.is_first_rank:
            shuffling.warn_of_fixed_order("give the DataLoader shuffle=True")
        loaders = _loaders(trainer)
        # Workers have drawn their first batches already. A loader that was resumed keeps its place.
        if any(getattr(each, "num_workers", 0) for each in loaders) or not self._plan.steps_per_pass:
            if not (trainer.ckpt_path and any(hasattr(each, "load_state_dict") for each in loaders)):
                iter(trainer.fit_loop._data_fetcher)

    def _reseed_loaders(self, trainer: Any) -> bool:
        self._reseeded = trainer.fit_loop._combined_loader
        shuffled = [shuffling.reseed_loader(each, self._attachment.salt) for each in _loaders(trainer)]
        return all(shuffled)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._attachment.salt and self._reseeded is not trainer.fit_loop._combined_loader:  # they were reloaded
            self._reseed_loaders(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if isinstance(outputs, Mapping) and isinstance(loss := outputs.get("loss"), torch.Tensor):
            self._losses.append(loss.detach().mean())
        if self._counts_samples:
            self._samples += extract_batch_size(batch) * trainer.world_size
        if (before := self._step) == trainer.global_step:  # gradients are being accumulated
            return
        losses, samples, self._losses, self._samples = self._losses, self._samples, [], 0
        # Lightning has divided each by the number of batches in a whole step.
        mean = float(torch.stack(losses).float().mean()) * trainer.accumulate_grad_batches if losses else None
        if self._shifted:
            self._rates.move(before, trainer.global_step)
        self._jump(trainer, self._attachment.after_step(mean, samples))
        if before < self._plan.total <= self._step:
            self._attachment.finish()
            trainer.should_stop |= self._shifted  # so that it validates, as after a last pass

    def _jump(self, trainer: Any, step: int) -> None:
        self._step = step
        if not (skipped := step - trainer.global_step):
            return
        self._shift(trainer)
        self._rates.move(trainer.global_step, step)
        fit_loop = trainer.fit_loop
        fit_loop.epoch_loop._batches_that_stepped += skipped  # the loggers' step
        _add(fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total, skipped)
        if per_pass := self._plan.steps_per_pass:  # rounded down, so that `max_epochs` isn't reached too soon
            passes = max(skipped // per_pass, -trainer.current_epoch)
            _add(fit_loop.epoch_progress.total, passes)
            _add(fit_loop.epoch_progress.current, passes)

    def _shift(self, trainer: Trainer) -> None:
        if not self._shifted:
            self._shifted = True
            for config in self._plan.configs:
                self._override(config, "frequency", sys.maxsize)
            if self._plan.total < math.inf:
                self._override(trainer.fit_loop.epoch_loop, "max_steps", self._plan.total)

    def _override(self, owner: object, name: str, value: object) -> None:
        self._attachment.on_close(functools.partial(setattr, owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._attachment.finish()
        self._attachment.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self.optimizer is not None:
            self._attachment.close()


def _add(tracker: object, amount: int) -> None:
    """To each of the counts, such as `ready` and `completed`, that Lightning keeps of one thing."""
    for name, count in vars(tracker).items():
        setattr(tracker, name, count + amount)
