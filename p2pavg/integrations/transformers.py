"""DiLoCo for Hugging Face's `Trainer`. See docs/frameworks.md.

The Trainer calls `on_optimizer_step` after the optimizer's step, and only then steps its scheduler, counts the step,
and decides whether to log, evaluate, save or stop. So the exchange happens in that hook, and all of those see the run's
step and, at the end, the run's model.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from transformers import EarlyStoppingCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from p2pavg.integrations.attachment import Attachment, CallbackBase
from p2pavg.integrations.pretrained import describe_folder
from p2pavg.internals import transformers as internals
from p2pavg.optim.engine.schedule import Rates

__all__ = ["DiLoCoCallback"]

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


def _has_converged(trainer: Any) -> bool:
    stoppers = (each for each in trainer.callback_handler.callbacks if isinstance(each, EarlyStoppingCallback))
    return any(each.early_stopping_patience_counter >= each.early_stopping_patience for each in stoppers)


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
        try:
            attachment.optimizer.describe_for_readers(functools.partial(describe_folder, given["model"]))
            step = attachment.join(saved, state.global_step, state.max_steps)
            self._rates = self._find_rates(inner, given["lr_scheduler"], state.global_step, saved and saved["rates"])
            self._jump(state, step)
            attachment.vary_data([given["train_dataloader"]], _HOW_TO_SHUFFLE)
        except BaseException:
            attachment.close()
            raise
        attachment.on_close(inner.register_state_dict_post_hook(self._on_save).remove)

    def _find_rates(self, inner: torch.optim.Optimizer, scheduler: Any, step: int, origin: Any) -> Rates:
        if not any(each.__name__ in _BY_METRIC for each in type(scheduler).__mro__):
            return Rates(inner, [scheduler], lambda _: scheduler.step(), step, origin)
        self._attachment.warn_of_own_pace(scheduler, "goes by a metric")
        return Rates(inner, [], lambda _: None, step, origin)

    def _on_save(self, optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
        saved["param_groups"][0][_KEY] = {**self._attachment.save(), "rates": self._rates.origin}

    def _jump(self, state: TrainerState, step: int) -> None:
        if skipped := step - state.global_step:
            self._rates.move(state.global_step, step)
            internals.skip_steps(self._trainer, skipped)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        self._loss_before = internals.unlogged_loss(self._trainer)

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        attachment, step = self._attachment, state.global_step
        try:
            if step < state.max_steps:  # the Trainer takes one step even in a run that is over, which `finish` undoes
                step = attachment.after_step(float(internals.unlogged_loss(self._trainer) - self._loss_before))
            if step >= state.max_steps:
                attachment.finish(again=True)
        except BaseException:
            attachment.close()
            raise
        self._jump(state, step - 1)  # the Trainer has yet to count this one

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        """After an early stop, the summary is the last thing before `load_best_model_at_end` replaces the model."""
        if self._trainer is not None and "train_runtime" in given["logs"]:
            self._end(state, control)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        self._end(state, control)

    def _end(self, state: TrainerState, control: TrainerControl) -> None:
        trainer, self._trainer = self._trainer, None
        try:
            is_cut_short = control.should_training_stop and state.global_step < state.max_steps
            self._attachment.finish(ends_run=not is_cut_short or (trainer is not None and _has_converged(trainer)))
        finally:
            self._attachment.close()
