"""DiLoCo for Lightning's `Trainer`. See docs/frameworks.md.

Lightning steps the optimizer and the schedulers, calls `on_train_batch_end`, and then saves, validates or stops. So the
exchange happens in that hook, and those see the run's step and, at the end, the run's model.

Once the run's step has jumped, this peer's passes over its data no longer begin where an unbroken trainer's would. It
is then *shifted*: the callback steps the schedulers and ends training, at the steps at which that trainer would.
After a rollback, or when its last pass would end too soon, it is put at that trainer's pass and batch. A peer whose
data is of another length than the run's first peer's is shifted too, and so is one that knows of an early stop.

On data of unknown length, a peer that runs out of passes before the others do votes to stop, and gets more passes.
"""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.model_helpers import is_overridden

from p2pavg.integrations import lightning_sharded as sharded
from p2pavg.integrations import lightning_stock as stock
from p2pavg.integrations.attachment import Attachment, CallbackBase, check_version
from p2pavg.integrations.lightning_best import agree_on_best
from p2pavg.integrations.lightning_finetuning import Finetuning
from p2pavg.integrations.lightning_timetable import Timetable
from p2pavg.integrations.order import Order, Place
from p2pavg.integrations.running_out import do_all_run_out
from p2pavg.internals import lightning as internals

__all__ = ["DiLoCoCallback"]

logger = logging.getLogger(__name__)


def _loaders(trainer: Trainer) -> list[Any]:
    return CombinedLoader(trainer.train_dataloader).flattened


def _batch_size(loader: object) -> int | None:
    return getattr(loader, "batch_size", None) or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)


class DiLoCoCallback(CallbackBase, Callback):
    """Makes this Trainer a peer of the run `run_id`. The other options are `DiLoCoOptimizer`'s.

    `dht` may be a function that makes one, which only the first rank calls.
    """

    _plan: Timetable
    _shifted: bool
    _loaded: dict[str, Any] | None = None  # from a checkpoint, until training begins
    _left_at: int | None = None  # the step at which the last `fit` ended

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._loaded = None
            stock.refuse_obstacles(trainer, pl_module)
            stock.put_behind(trainer, self)
            self._finetuning = Finetuning(trainer)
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
        return {**self._attachment.save(), **self._plan.save(), "shifted": self._shifted, "order": self._order.save()}

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if sharded.is_in_use(trainer) and (state := checkpoint["callbacks"].get(self.state_key)):
            checkpoint["callbacks"][self.state_key] = sharded.store(trainer, checkpoint, state)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """It takes its state out, or Lightning would copy the whole outer state on every rank."""
        if state := checkpoint["callbacks"].pop(self.state_key, None):
            check_version(state)
            self.load_state_dict(sharded.locate(trainer, state))
            if trainer.state.fn == "fit":  # the run may have been rolled back since
                internals.start_even_if_done(trainer)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finetuning.count_groups()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        internals.check(trainer)
        saved, passes, self.optimizer = self._loaded, trainer.current_epoch, None
        if not saved and self._left_at == trainer.global_step:  # `fit` again, with new schedulers
            saved = self._loaded = {**self._attachment.save(), "shifted": self._shifted}
        self._step, self._samples, self._validated_at, self._left_at = trainer.global_step, 0, -1, None
        self._shifted = self._may_fall_short = self._is_pass_empty = self._has_converged = self._owes_finish = False
        self._needs_passes, self._ran_out_at = False, math.inf
        self._losses: list[torch.Tensor] = []
        self._limits, is_resumed = (trainer.max_steps, trainer.max_epochs), bool(self._step or saved)
        attachment = self._attach(trainer, saved)
        if saved and isinstance(stored := saved.get("outer"), sharded.Stored):
            saved = saved | {"outer": stored.read(attachment.optimizer.state_averager.optimizer.state_dict())}
        step = attachment.join(saved, self._step, self._plan.own_length)
        self.optimizer, self._loaded = attachment.optimizer, None
        self._shift(trainer, if_only=bool(saved and saved["shifted"]))
        went_back = self._jump_outside_pass(trainer, step)
        internals.reload_if_due(trainer)
        batches, data = internals.resumed_batches(trainer), getattr(trainer, "datamodule", None)
        place = Place(passes, batches, not batches, data is not None and is_overridden("load_state_dict", data))
        self._order.keep(_loaders(trainer))
        self._order.start(attachment.salt, saved, place if is_resumed else None)
        if went_back or self._order.is_changed:
            internals.restart_loaders(trainer)

    def _attach(self, trainer: Trainer, saved: Mapping[str, Any] | None) -> Attachment:
        size = _batch_size(loader := _loaders(trainer)[0])
        self._order.ranks = replicas = sharded.count_replicas(trainer, loader)
        self._counts_samples = size is None and "batch_size" not in self._options
        self._plan = plan = Timetable(trainer, self._finetuning, saved or {})
        with self._finetuning.as_at_first(plan.finetuned):
            self._attachment = attachment = Attachment(
                self._dht,
                self._options,
                model=trainer.lightning_module,
                inner=trainer.optimizers[0],
                batch_size=(size or 1) * trainer.accumulate_grad_batches * replicas,
                ranks=trainer.world_size,
            )
        attachment.on_close(functools.partial(internals.set_limits, trainer, *self._limits))
        plan.attach(attachment)
        self._averages = stock.Averages(trainer, attachment)
        stock.divert_early_stops(trainer, attachment, functools.partial(self._on_converged, trainer))
        stock.stop_waiting_on_sigterm(trainer, attachment)
        return attachment

    @property
    def _last_step(self) -> float:
        return min(self._ran_out_at, self._attachment.last_step)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_pass_empty = True
        self._order.keep(_loaders(trainer))
        self._order.begin_pass(trainer.current_epoch)
        self._attachment.settle_rates()
        self._plan.begin_step(self._step + 1)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._order.before_batch(self._attachment.optimizer.slot)
        self._plan.begin_step(self._step + 1)
        self._attachment.settle_rates()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        attachment, plan, self._is_pass_empty = self._attachment, self._plan, False
        self._order.after_batches(1)
        if isinstance(outputs, Mapping) and isinstance(loss := outputs.get("loss"), torch.Tensor):
            self._losses.append(loss.detach().mean())
        if self._counts_samples:
            self._samples += extract_batch_size(batch) * self._order.ranks
        if self._step == trainer.global_step:  # gradients are being accumulated
            return
        before, self._step = self._step, trainer.global_step
        losses, samples, self._losses, self._samples = self._losses, self._samples, [], 0
        # Lightning has divided each by the number of batches in a whole step.
        mean = float(torch.stack(losses).float().mean()) * trainer.accumulate_grad_batches if losses else None
        if self._shifted:
            plan.move(before, self._step)
        is_out_of_passes = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        is_unforeseen = not plan.own_pass.steps or (not self._shifted and self._step < self._last_step < math.inf)
        runs_out = is_out_of_passes and is_unforeseen and not self._may_fall_short
        if self._step >= self._last_step and not (self._shifted or is_out_of_passes or self._step == trainer.max_steps):
            if trainer.strategy.broadcast(bool(attachment.optimizer._stepper.others.peers)):
                logger.warning("The passes have grown, and the run ends at step %d. Give max_steps", self._step)
                self._shift(trainer)
        if runs_out or self._step >= self._last_step:
            self._averages.update_early(outputs, batch, batch_idx)
        was_rolled_back = self._jump(trainer, attachment.after_step(mean, samples))
        if runs_out and self._step < self._last_step and not self._may_fall_short:
            self._on_running_out(trainer)
        elif self._has_converged:
            self._on_converged(trainer)
        if self._step >= self._last_step:
            self._owes_finish = attachment.finish()
            step = self._step if self._owes_finish else attachment.optimizer.global_step
            was_rolled_back |= self._jump(trainer, step)
        if self._step >= self._last_step:
            self._averages.skip_to_now(ends_pass=True)
            trainer.should_stop |= self._shifted  # so that it validates, as after a last pass
        elif self._shifted and (was_rolled_back or is_out_of_passes):
            self._realign(trainer)

    def _on_running_out(self, trainer: Trainer) -> None:
        if do_all_run_out(self._attachment.optimizer, self._attachment.patience):
            self._ran_out_at = self._step
        else:
            self._needs_passes = True
            self._on_converged(trainer)

    def _on_converged(self, trainer: Trainer) -> None:
        self._has_converged = True
        if internals.may_stop_early(trainer):
            if self._step < self._last_step:
                self._attachment.vote_to_stop()
            self._shift(trainer)
            trainer.should_stop |= self._step >= self._last_step

    def _realign(self, trainer: Trainer) -> None:
        if not (own := self._plan.own_pass).steps or not self._step:
            return
        passes, batches = own.place(self._step)
        steps = self._step - passes * own.steps
        internals.skip(trainer, -steps, passes - trainer.current_epoch)
        if bar := trainer.progress_bar_callback:  # which takes its title and length from where the pass begins
            bar.on_train_epoch_start(trainer, trainer.lightning_module)
        internals.skip(trainer, steps, 0)
        self._order.begin_pass(passes)
        self._averages.skip_to_now(ends_pass=False)
        internals.move_in_pass(trainer, batches)

    def _jump_outside_pass(self, trainer: Trainer, step: int) -> bool:
        """Return whether it went back, and so has left the pass that a checkpoint was saved in."""
        goes_back, per_pass = step < trainer.global_step, self._plan.own_pass.steps
        self._jump(trainer, step)
        if goes_back:
            internals.begin_pass(trainer, step // per_pass if per_pass else 0)
            self._averages.skip_to_now(ends_pass=False)
        return goes_back

    def _jump(self, trainer: Trainer, step: int) -> bool:
        """After each call that may have moved the run's step or its end. Return whether it was for a rollback."""
        self._step, skipped, per_pass = step, step - trainer.global_step, self._plan.own_pass.steps
        if was_rolled_back := self._attachment.take_rollback():
            stock.forget_best(trainer)
            self._has_converged, self._ran_out_at = False, math.inf
        is_other = self._plan.follow()
        self._shift(trainer, if_only=is_other or bool(skipped) or self._last_step != self._plan.own_length)
        if skipped:
            self._may_fall_short |= skipped < 0 and (was_rolled_back or self._last_step < math.inf)
            self._plan.move(trainer.global_step, step)
            # Passes are rounded down, so that `max_epochs` isn't reached too soon.
            internals.skip(trainer, skipped, max(skipped // per_pass, -trainer.current_epoch) if per_pass else 0)
            self._averages.skip_to_now(ends_pass=False)
        if was_rolled_back and not per_pass and trainer.max_epochs != -1 and trainer.is_global_zero:
            logger.warning(
                "The data's length is unknown, so the passes that were rolled back can't be given back. If max_epochs "
                "ends training before max_steps does, this trainer raises, and has to be started again"
            )
        return was_rolled_back

    def _shift(self, trainer: Trainer, *, if_only: bool = True) -> None:
        """It also gives the trainer the run's end, and the passes that it needs for that."""
        if not (if_only or self._shifted):
            return
        if not self._shifted:
            self._shifted = True
            self._plan.take_over()
        (steps, passes), length = self._limits, self._attachment.length
        if self._needs_passes or (length != self._plan.own_length and passes != -1):
            needed = math.inf if self._needs_passes else self._plan.own_pass.begun_by(length)
            steps, passes = -1, -1 if needed == math.inf else max(passes or 0, int(needed))
            self._may_fall_short |= needed == math.inf
        internals.set_limits(trainer, steps if self._last_step == math.inf else self._last_step, passes)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.optimizer is not None and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._validated_at = self._step
            self._finish_again(trainer)

    def _finish_again(self, trainer: Trainer) -> None:
        """Later hooks of the last batch may have moved the model, as a momentum teacher's does."""
        if self._owes_finish:
            self._owes_finish = False
            if not self._attachment.finish(again=True):
                trainer.should_stop, self._may_fall_short = False, True
                self._jump(trainer, self._attachment.optimizer.global_step)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._order.end_pass()
        self._finish_again(trainer)
        if self._may_fall_short and self._is_pass_empty:  # Lightning would go on with empty passes for ever
            self.on_train_end(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        attachment, is_early = self._attachment, self._step < self._last_step
        is_short = is_early and self._may_fall_short and (self._is_pass_empty or not trainer.should_stop)
        ends_run = not is_short and not (is_early and trainer.should_stop)
        if not attachment.finish(ends_run=ends_run):
            self._jump_outside_pass(trainer, attachment.optimizer.global_step)
            is_short |= ends_run
        elif not is_short:
            agree_on_best(trainer, attachment, has_validated=self._validated_at == self._step and not is_early)
        self._left_at = trainer.global_step
        if is_short:
            attachment.ask_for_restart()  # `on_exception` closes it, and the swarm learns that it has failed
        attachment.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")
        if hasattr(self, "_attachment"):
            self._attachment.close()
