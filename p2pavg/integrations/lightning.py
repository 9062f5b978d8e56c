"""DiLoCo for Lightning's `Trainer`. See docs/frameworks.md.

Lightning steps the optimizer and the schedulers, calls `on_train_batch_end`, and then saves, validates or stops. So the
exchange happens in that hook, and those see the run's step and, at the end, the run's model.

Once the run's step has jumped, this peer's passes over its data no longer begin where an unbroken trainer's would. It
is then *shifted*: the callback steps the schedulers and ends training, at the steps at which that trainer would.
After a rollback, or when its last pass would end too soon, it is put at that trainer's pass and batch.
"""

from __future__ import annotations

import functools
import logging
import math
import sys
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.types import LRSchedulerConfig

from p2pavg.integrations.attachment import Attachment, CallbackBase
from p2pavg.integrations.order import Order, Place
from p2pavg.internals import lightning as internals
from p2pavg.optim.engine.schedule import Rates

__all__ = ["DiLoCoCallback"]

logger = logging.getLogger(__name__)


def _find_obstacle(trainer: Any, module: LightningModule) -> str | None:
    strategy = trainer.strategy
    if isinstance(strategy, DeepSpeedStrategy) or not isinstance(strategy, SingleDeviceStrategy | DDPStrategy):
        return f"{type(strategy).__name__}, only on one device or under DDP"
    if not module.automatic_optimization:
        return "manual optimization"
    if any(isinstance(each, GradientAccumulationScheduler) for each in trainer.callbacks):
        return "GradientAccumulationScheduler, under which the run's last step isn't known"
    return None


def _has_converged(trainer: Trainer) -> bool:
    good = EarlyStoppingReason.PATIENCE_EXHAUSTED, EarlyStoppingReason.STOPPING_THRESHOLD
    return any(each.stopping_reason in good for each in trainer.early_stopping_callbacks)


def _forget_best(trainer: Trainer) -> None:
    """Their files stay."""
    worst = {"min": torch.tensor(math.inf), "max": torch.tensor(-math.inf)}
    for saver in trainer.checkpoint_callbacks:
        if isinstance(saver, ModelCheckpoint):
            saver.best_k_models, saver.kth_value = {}, worst[saver.mode]
            saver.best_model_path = saver.kth_best_model_path = ""
            saver.best_model_score = saver.current_score = None
            internals.forget_last_save(saver)
            if saver.monitor and not saver.every_n_epochs:  # it would give the next checkpoint an undone score
                trainer.callback_metrics.pop(saver.monitor, None)
    for stopper in trainer.early_stopping_callbacks:
        stopper.best_score, stopper.wait_count, stopper.stopped_epoch = worst[stopper.mode], 0, 0
        stopper.stopping_reason, stopper.stopping_reason_message = EarlyStoppingReason.NOT_STOPPED, None


def _loaders(trainer: Trainer) -> list[Any]:
    return CombinedLoader(trainer.train_dataloader).flattened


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

    def place(self, step: int) -> tuple[int, int]:
        """The passes before the one that has this step, and that one's batches so far."""
        passes, earlier = divmod(step - 1, self.steps_per_pass or step)
        return passes, int(min((earlier + 1) * self._accumulation, self._batches))

    def replay(self, step: int) -> None:
        passes, batches = self.place(step)
        for config, frequency in zip(self.configs, self._frequencies, strict=True):
            by_steps = config.interval == "step"
            if (by_steps or batches == self._batches) and (batches if by_steps else passes + 1) % frequency == 0:
                self._module.lr_scheduler_step(config.scheduler, None)


class DiLoCoCallback(CallbackBase, Callback):
    """Makes this Trainer a peer of the run `run_id`. The other options are `DiLoCoOptimizer`'s.

    `dht` may be a function that makes one, which only the first rank calls.
    """

    _plan: _Timetable
    _loaded: dict[str, Any] | None = None  # from a checkpoint, until training begins

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._loaded = None
            if obstacle := _find_obstacle(trainer, pl_module):
                raise ValueError(f"DiLoCoCallback doesn't work with {obstacle}. Use DiLoCoOptimizer in your own loop")
            self._watch_loaders(trainer)

    def _watch_loaders(self, trainer: Trainer) -> None:
        """Lightning begins to read a loader before any hook has seen it."""
        self._order = order = Order(trainer.accumulate_grad_batches, trainer.world_size, framework_skips=False)
        strategy = trainer.strategy
        process = functools.partial(type(strategy).process_dataloader, strategy)
        vars(strategy)["process_dataloader"] = lambda it: order.wrap(process(it)) if trainer.training else process(it)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if vars(trainer.strategy).pop("process_dataloader", None):
            self._order.close()

    def state_dict(self) -> dict[str, Any]:
        if self._loaded or self.optimizer is None:
            return self._loaded or {}
        own = {"rates": self._rates.origin, "shifted": self._shifted, "order": self._order.save()}
        return self._attachment.save() | own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._loaded:  # the run may have been rolled back since
            internals.start_even_if_done(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        internals.check(trainer)
        inner, size = trainer.optimizers[0], _batch_size(_loaders(trainer)[0])
        self._counts_samples = size is None and "batch_size" not in self._options
        self._step, self._samples, self._shifted = trainer.global_step, 0, False
        self._may_fall_short = self._is_pass_empty = False
        self._losses: list[torch.Tensor] = []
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
        self.optimizer, is_resumed = attachment.optimizer, bool(self._step or saved)
        step, self._loaded = attachment.join(saved, self._step, self._plan.total), None
        if saved and saved["shifted"]:
            self._shift(trainer)
        passes = trainer.current_epoch
        went_back = self._jump_outside_pass(trainer, step)
        for config in trainer.lr_scheduler_configs:
            if why := self._plan.why_not_replayed(config):
                attachment.warn_of_own_pace(config.scheduler, why)
        internals.reload_if_due(trainer)
        batches, data = internals.resumed_batches(trainer), getattr(trainer, "datamodule", None)
        place = Place(passes, batches, not batches, data is not None and is_overridden("load_state_dict", data))
        self._order.keep(_loaders(trainer))
        self._order.start(attachment.salt, saved, place if is_resumed else None)
        if went_back or self._order.is_changed:
            internals.restart_loaders(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_pass_empty = True
        self._order.keep(_loaders(trainer))
        self._order.begin_pass(trainer.current_epoch)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._order.before_batch(self._attachment.optimizer.slot)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._is_pass_empty = False
        self._order.after_batches(1)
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
        step = self._attachment.after_step(mean, samples)
        if before < self._plan.total <= step and not self._attachment.finish():
            step = self._attachment.optimizer.global_step
        was_rolled_back = self._jump(trainer, step)
        if was_rolled_back and not self._plan.steps_per_pass and trainer.max_epochs != -1 and trainer.is_global_zero:
            logger.warning(
                "The data's length is unknown, so the passes that were rolled back can't be given back. If max_epochs "
                "ends training before max_steps does, this trainer raises, and has to be started again"
            )
        if step >= self._plan.total:
            trainer.should_stop |= self._shifted  # so that it validates, as after a last pass
        elif self._shifted and (was_rolled_back or self._is_out_of_passes(trainer, batch_idx)):
            self._realign(trainer)

    def _is_out_of_passes(self, trainer: Trainer, batch_idx: int) -> bool:
        return (batch_idx + 1, trainer.current_epoch + 1) == (trainer.num_training_batches, trainer.max_epochs)

    def _realign(self, trainer: Trainer) -> None:
        if not (per_pass := self._plan.steps_per_pass) or not self._step:
            return
        passes, batches = self._plan.place(self._step)
        steps = self._step - passes * per_pass
        internals.skip(trainer, -steps, passes - trainer.current_epoch)
        if bar := trainer.progress_bar_callback:  # which takes its title and length from where the pass begins
            bar.on_train_epoch_start(trainer, trainer.lightning_module)
        internals.skip(trainer, steps, 0)
        self._order.begin_pass(passes)
        internals.move_in_pass(trainer, batches)

    def _jump_outside_pass(self, trainer: Trainer, step: int) -> bool:
        """Return whether it went back, and so has left the pass that a checkpoint was saved in."""
        goes_back, per_pass = step < trainer.global_step, self._plan.steps_per_pass
        self._jump(trainer, step)
        if goes_back:
            internals.begin_pass(trainer, step // per_pass if per_pass else 0)
        return goes_back

    def _jump(self, trainer: Trainer, step: int) -> bool:
        """Return whether it was for a rollback."""
        self._step, skipped = step, step - trainer.global_step
        if was_rolled_back := self._attachment.take_rollback():
            _forget_best(trainer)
        if not skipped:
            return was_rolled_back
        self._may_fall_short |= skipped < 0 and (was_rolled_back or self._plan.total < math.inf)
        self._shift(trainer)
        self._rates.move(trainer.global_step, step)
        per_pass = self._plan.steps_per_pass  # passes are rounded down, so that `max_epochs` isn't reached too soon
        internals.skip(trainer, skipped, max(skipped // per_pass, -trainer.current_epoch) if per_pass else 0)
        return was_rolled_back

    def _shift(self, trainer: Trainer) -> None:
        if not self._shifted:
            self._shifted = True
            for config in self._plan.configs:
                self._attachment.on_close(functools.partial(setattr, config, "frequency", config.frequency))
                config.frequency = sys.maxsize
            if self._plan.total < math.inf:
                self._attachment.on_close(functools.partial(internals.set_max_steps, trainer, trainer.max_steps))
                internals.set_max_steps(trainer, self._plan.total)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._order.end_pass()
        if self._may_fall_short and self._is_pass_empty:  # Lightning would go on with empty passes for ever
            self.on_train_end(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        attachment, is_early = self._attachment, self._step < self._plan.total
        is_short = is_early and self._may_fall_short and (self._is_pass_empty or not trainer.should_stop)
        ends_run = not is_short and (not (is_early and trainer.should_stop) or _has_converged(trainer))
        if not attachment.finish(ends_run=ends_run):
            self._jump_outside_pass(trainer, attachment.optimizer.global_step)
            is_short |= ends_run
        attachment.close()
        if is_short:
            attachment.ask_for_restart()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")
        if self.optimizer is not None:
            self._attachment.close()
