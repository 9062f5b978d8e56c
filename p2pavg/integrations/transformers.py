"""DiLoCo for Hugging Face's `Trainer`. See docs/frameworks.md.

The Trainer calls `on_optimizer_step` after the optimizer's step, and only then steps its scheduler, counts the step,
and decides whether to log, evaluate, save or stop. So the exchange happens in that hook, and all of those see the run's
step and, at the end, the run's model.

Once the step has gone back, the loop gets as many more passes as it needs to reach the last step.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import re
from pathlib import Path
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from transformers import EarlyStoppingCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from p2pavg.integrations.attachment import Attachment, CallbackBase
from p2pavg.integrations.pretrained import describe_folder
from p2pavg.internals import transformers as internals
from p2pavg.optim.engine.schedule import Rates

__all__ = ["DiLoCoCallback"]

logger = logging.getLogger(__name__)

# The Trainer loads optimizer.pt before any hook has seen the optimizer, but torch keeps a group's unknown keys.
_KEY = "p2pavg_callback"
_SHARDING = {"is_deepspeed_enabled": "DeepSpeed", "is_fsdp_enabled": "FSDP", "is_fsdp_xla_enabled": "FSDP"}
_BY_METRIC = ("ReduceLROnPlateau", "GreedyLR")
_HOW_TO_SHUFFLE = "use a dataset with a length and train_sampling_strategy='random'"


def _refuse_sharding(trainer: Any) -> None:
    used = [name for flag, name in _SHARDING.items() if getattr(trainer, flag, False)]
    if used or any(hasattr(each, "device_mesh") for each in trainer.model.parameters()):
        raise ValueError(
            f"DiLoCoCallback works on one device or under DDP, and not with {used[0] if used else 'a sharded model'}. "
            "For FSDP2, use DiLoCoOptimizer in a loop of your own"
        )


def _stoppers(trainer: Any) -> list[EarlyStoppingCallback]:
    return [each for each in trainer.callback_handler.callbacks if isinstance(each, EarlyStoppingCallback)]


def _has_converged(trainer: Any) -> bool:
    return any(each.early_stopping_patience_counter >= each.early_stopping_patience for each in _stoppers(trainer))


def _forget_best(trainer: Any) -> None:
    trainer.state.best_metric = trainer.state.best_global_step = trainer.state.best_model_checkpoint = None
    for each in _stoppers(trainer):
        each.early_stopping_patience_counter = 0


def _restart_notebook_bar(trainer: Any) -> None:
    """It ignores a step below the last that it has shown. Its class can't be imported without IPython."""
    for each in trainer.callback_handler.callbacks:
        if bar := getattr(each, "training_tracker", None):
            bar.last_value = None


def _set_aside_checkpoints(output: Path, step: int) -> None:
    """Those past `step`, which the Trainer would take for the latest when it resumes, and may when it rotates."""
    numbered = (re.fullmatch(r"checkpoint-([0-9]+)", each.name) for each in output.glob("checkpoint-*"))
    if names := [each[0] for each in numbered if each and int(each[1]) > step]:
        folders = (output / f"_undone-{count}" for count in itertools.count(1))  # push_to_hub leaves out "_*"
        (folder := next(each for each in folders if not each.exists())).mkdir()
        for name in names:
            (output / name).rename(folder / name)
        logger.warning("The run was rolled back, so the checkpoints past step %d were moved to %s", step, folder)


class DiLoCoCallback(CallbackBase, TrainerCallback):
    """Makes this Trainer a peer of the run `run_id`. The other options are `DiLoCoOptimizer`'s.

    `dht` may be a function that makes one, which only the first rank calls.
    """

    _trainer: Any = None  # while it trains
    _loss_before: torch.Tensor

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        trainer, inner = internals.calling_trainer(), given["optimizer"]
        _refuse_sharding(trainer)
        while isinstance(inner, AcceleratedOptimizer):
            inner = inner.optimizer
        saved = inner.param_groups[0].pop(_KEY, None)
        self._attachment = attachment = Attachment(
            self._dht,
            self._options,
            model=given["model"],
            inner=inner,
            batch_size=trainer.get_total_train_batch_size(args),
            ranks=args.world_size,
        )
        self._trainer, self.optimizer = trainer, attachment.optimizer
        attachment.on_close(functools.partial(setattr, self, "_trainer", None))
        self._went_back = self._owes_checkpoint = self._is_pass_empty = False
        try:
            attachment.optimizer.describe_for_readers(functools.partial(describe_folder, given["model"]))
            step = attachment.join(saved, state.global_step, state.max_steps)
            self._rates = self._find_rates(inner, given["lr_scheduler"], state.global_step, saved and saved["rates"])
            self._jump(state, step)
            attachment.vary_data([given["train_dataloader"]], _HOW_TO_SHUFFLE)
        except BaseException:
            attachment.close()
            raise
        attachment.on_close(internals.extend_loop(trainer, self._goes_on))
        attachment.on_close(inner.register_state_dict_post_hook(self._on_save).remove)

    def _find_rates(self, inner: torch.optim.Optimizer, scheduler: Any, step: int, origin: Any) -> Rates:
        if not any(each.__name__ in _BY_METRIC for each in type(scheduler).__mro__):
            return Rates(inner, [scheduler], lambda _: scheduler.step(), step, origin)
        self._attachment.warn_of_own_pace(scheduler, "goes by a metric")
        return Rates(inner, [], lambda _: None, step, origin)

    def _on_save(self, optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
        saved["param_groups"][0][_KEY] = {**self._attachment.save(), "rates": self._rates.origin}

    def _jump(self, state: TrainerState, step: int) -> None:
        if self._attachment.take_rollback():
            _forget_best(self._trainer)
            self._owes_checkpoint = True
        if skipped := step - state.global_step:
            self._rates.move(state.global_step, step)
            internals.skip_steps(self._trainer, skipped)
        if skipped < 0:
            _restart_notebook_bar(self._trainer)
            self._went_back = True

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        self._is_pass_empty = True

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        self._loss_before, self._is_pass_empty = internals.unlogged_loss(self._trainer), False

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        attachment, step = self._attachment, state.global_step
        try:
            if step < state.max_steps:  # the Trainer takes one step even in a run that is over, which `finish` undoes
                step = attachment.after_step(float(internals.unlogged_loss(self._trainer) - self._loss_before))
            if step >= state.max_steps and not attachment.finish(again=True):
                step = attachment.optimizer.global_step
        except BaseException:
            attachment.close()
            raise
        self._jump(state, step - 1)  # the Trainer has yet to count this one

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        if state.global_step == self._rates.origin["step"]:  # the jump couldn't take them to the step before that
            self._rates.rewind()
        if self._owes_checkpoint and args.save_strategy != "no":  # no sooner: a first step reads what was resumed
            control.should_save, self._owes_checkpoint = True, False
            if args.should_save and args.output_dir:
                _set_aside_checkpoints(Path(args.output_dir), state.global_step)

    def _goes_on(self) -> bool:
        """The loop is out of passes, or was stopped. `load_best_model_at_end` has yet to replace the model."""
        trainer, attachment = self._trainer, self._attachment
        state, control = trainer.state, trainer.control
        is_early = state.global_step < state.max_steps
        if is_early and self._went_back and not control.should_training_stop:
            return True
        is_short = is_early and self._went_back and self._is_pass_empty
        ends_run = not (is_early and control.should_training_stop) or _has_converged(trainer)
        with contextlib.ExitStack() as stack:
            stack.callback(attachment.close)
            if not attachment.finish(ends_run=ends_run):
                self._jump(state, attachment.optimizer.global_step)
                if ends_run:
                    control.should_training_stop = False
                    stack.pop_all()
                    return True
        if is_short:
            attachment.ask_for_restart()
        return False
