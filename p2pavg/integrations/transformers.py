"""DiLoCo for Hugging Face's `Trainer`. See docs/frameworks.md.

The Trainer calls `on_optimizer_step` after the optimizer's step, and only then steps its scheduler, counts the step,
and decides whether to log, evaluate, save or stop. So the exchange happens in that hook, and all of those see the run's
step and, at the end, the run's model.

The loop gets as many passes as it needs to reach the run's last step. A stop that an evaluation asks for is for good,
and all peers share it. Any other takes only this peer out.
"""

from __future__ import annotations

import functools
import itertools
import logging
import math
import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import gather_object
from transformers import EarlyStoppingCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from p2pavg.integrations import transformers_state
from p2pavg.integrations.attachment import Attachment, CallbackBase
from p2pavg.integrations.best import Offer, Outcome
from p2pavg.integrations.order import Order, Place
from p2pavg.integrations.pretrained import describe_folder
from p2pavg.internals import transformers as internals
from p2pavg.optim.engine.schedule import Rates
from p2pavg.optim.replica.torch_optimizers import parameters_of

__all__ = ["DiLoCoCallback"]

logger = logging.getLogger(__name__)

_EARLIER_KEY = "p2pavg_callback"  # of the first parameter group, under which the state was in its format 1
_BY_METRIC = ("ReduceLROnPlateau", "GreedyLR")


def _refuse_obstacles(trainer: Any) -> None:
    layout = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    obstacles = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP on XLA": trainer.is_fsdp_xla_enabled,
        "FSDP1": trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2,
        "pipeline parallelism": getattr(layout, "pp_size", 1) > 1,
    }
    if used := [name for name, is_used in obstacles.items() if is_used]:
        raise ValueError(
            f"DiLoCoCallback doesn't work with {used[0]}. Shard the model with FSDP2: fsdp=True, and version 2 in "
            "fsdp_config or in Accelerate's config"
        )
    is_adapter = bool(getattr(trainer.model, "peft_config", None))
    if trainer.args.load_best_model_at_end and trainer.is_distributed_loading_by_transformers and not is_adapter:
        raise ValueError(
            "the Trainer can't load a checkpoint into a model that from_pretrained has sharded, so this peer would "
            "fail as the run ends. Turn load_best_model_at_end off, or shard with fsdp=True instead"
        )


def _refuse_mixed_checkpoints(step: int, token: str | None) -> None:
    """Only the first rank's state is read, and each rank's model and optimizer."""
    first, *others = gather_object([(step, token)])
    for rank, other in enumerate(others, 1):
        if other != first:
            raise ValueError(
                f"ranks 0 and {rank} have resumed different checkpoints, of steps {first[0]} and {other[0]}. Give "
                "every rank the same one in resume_from_checkpoint"
            )


def _unsharded_order(trainer: Any, inner: torch.optim.Optimizer) -> list[torch.Tensor] | None:
    """Under tensor parallelism the Trainer splits its two groups of parameters by their meshes."""
    meshes = [{getattr(each, "device_mesh", None) for each in group["params"]} for group in inner.param_groups]
    if any(len(each) > 1 for each in meshes) or len(set().union(*meshes)) < 2:
        return None
    decaying, named = set(trainer.get_decay_parameter_names(trainer.model)), trainer.model.named_parameters()
    places = {id(each): (name not in decaying, number) for number, (name, each) in enumerate(named)}
    return sorted(parameters_of(inner), key=lambda each: places.get(id(each), (True, math.inf)))


def _forget_best(trainer: Any) -> None:
    trainer.state.best_metric = trainer.state.best_global_step = trainer.state.best_model_checkpoint = None
    for each in trainer.callback_handler.callbacks:
        if isinstance(each, EarlyStoppingCallback):
            each.early_stopping_patience_counter = 0


def _final_metric(args: TrainingArguments, state: TrainerState) -> float | None:
    name = f"eval_{(args.metric_for_best_model or '').removeprefix('eval_')}"
    last = next((each for each in reversed(state.log_history) if name in each), None)
    return float(last[name]) if last and last["step"] == state.global_step and math.isfinite(last[name]) else None


def _offer_best(args: TrainingArguments, state: TrainerState) -> Offer | None:
    if not (folder := state.best_model_checkpoint) or state.best_metric is None or not Path(folder).is_dir():
        return None
    step = int(folder.rpartition("-")[2])  # the best evaluation may have had no checkpoint
    return Offer(step, float(state.best_metric), _final_metric(args, state), bool(args.greater_is_better))


def _set_length(trainer: Any, steps: int) -> None:
    trainer.state.max_steps = steps
    trainer.state.compute_steps(trainer.args, steps)  # of those that were given as a share of it
    for each in trainer.callback_handler.callbacks:
        for name in ("training_bar", "training_tracker"):
            if (bar := getattr(each, name, None)) is not None:
                bar.total = steps


def _clear_in_notebook_bar(trainer: Any, name: str) -> None:
    """Its class can't be imported without IPython."""
    for each in trainer.callback_handler.callbacks:
        if bar := getattr(each, "training_tracker", None):
            setattr(bar, name, None)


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
    _rates: Rates
    _loss_before: torch.Tensor
    _best: Outcome | None = None  # on which the peers have agreed

    def on_init_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        internals.note_pretrained(given["model"])

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        trainer, inner = internals.calling_trainer(), given["optimizer"]
        _refuse_obstacles(trainer)
        folder, token = internals.resumed_checkpoint(trainer)
        _refuse_mixed_checkpoints(state.global_step, token)
        while isinstance(inner, AcceleratedOptimizer):
            inner = inner.optimizer
        saved, scheduler = inner.param_groups[0].pop(_EARLIER_KEY, None), given["lr_scheduler"]
        self._attachment = attachment = Attachment(
            self._dht,
            self._options,
            model=given["model"],
            inner=inner,
            batch_size=trainer.get_total_train_batch_size(args),
            ranks=args.world_size,
            order=_unsharded_order(trainer, inner),
        )
        self._trainer, self.optimizer, self._best = trainer, attachment.optimizer, None
        attachment.on_close(functools.partial(setattr, self, "_trainer", None))
        self._needs_more_data = self._was_rolled_back = self._is_pass_empty = False
        self._is_by_metric = any(each.__name__ in _BY_METRIC for each in type(scheduler).__mro__)
        try:
            if folder and not saved:
                saved = transformers_state.load(folder, token, attachment.optimizer)
            self._nonce = attachment.optimizer._stepper.site.run(lambda: secrets.token_hex(8))
            internals.mark_pretrained(given["model"])
            attachment.describe_for_readers(functools.partial(describe_folder, given["model"]))
            if self._is_by_metric:
                attachment.share_rates([scheduler])
            place = Place(*internals.resumed_place(), args.ignore_data_skip) if state.global_step else None
            step = attachment.join(saved, state.global_step, state.max_steps)
            self._find_rates(scheduler, state, saved and saved["rates"])
            self._jump(state, step)
            replicas = args.world_size // (trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size())
            self._order = order = Order(args.gradient_accumulation_steps, replicas, framework_skips=True)
            attachment.on_close(order.close)
            order.wrap(given["train_dataloader"])
            order.start(attachment.salt, saved, place)
        except BaseException:
            attachment.close()
            raise
        hooks = internals.Hooks(
            place=lambda: (order.passes, order.batches),
            before_reports=self._before_reports,
            after_evaluation=self._after_evaluation,
            goes_on=self._goes_on,
            ends=self._ends,
            save=self._save,
            on_error=attachment.close,
        )
        attachment.on_close(internals.extend_loop(trainer, hooks))

    def _find_rates(self, scheduler: Any, state: TrainerState, origin: Any) -> None:
        """A resumed scheduler is behind if its checkpoint had no optimizer, and has the rate of the old length."""
        step = state.global_step
        if self._is_by_metric:
            self._rates = Rates(self._attachment.optimizer.inner_optimizer, [], lambda _: None)
        elif step and internals.makes_scheduler(self._trainer):
            self._follow(internals.remake_scheduler(self._trainer, state.max_steps), 0, step)
        else:
            self._follow(scheduler, min(getattr(scheduler, "last_epoch", step), step), step, origin)

    def _follow(self, scheduler: Any, position: int, step: int, origin: Any = None) -> None:
        inner = self._attachment.optimizer.inner_optimizer
        self._rates = Rates(inner, [scheduler], lambda _: scheduler.step(), position, origin)
        self._rates.move(position, step)

    def _save(self, folder: Path) -> str:
        """Each node may write a trainer_state.json, so all ranks have the same token."""
        attachment, own = self._attachment, {"rates": self._rates.origin, "order": self._order.save()}
        token = f"{self._nonce}-{attachment.optimizer.rollbacks}-{self._trainer.state.global_step}"
        transformers_state.save(folder, token, attachment.optimizer, lambda: attachment.save() | own)
        return token

    def _jump(self, state: TrainerState, step: int) -> None:
        if self._attachment.take_rollback():
            _forget_best(self._trainer)
            self._was_rolled_back = True
        if self._attachment.length != state.max_steps:
            self._take_length(state)
        if skipped := step - state.global_step:
            self._rates.move(state.global_step, step)
            internals.skip_steps(self._trainer, skipped)
        if skipped < 0:
            _clear_in_notebook_bar(self._trainer, "last_value")  # it ignores a step below that
            self._needs_more_data = True

    def _take_length(self, state: TrainerState) -> None:
        trainer, length = self._trainer, self._attachment.length
        if math.isinf(length):
            raise ValueError("the run has no last step, and this trainer needs one. Give every peer the same max_steps")
        if not self._is_by_metric:
            if not internals.makes_scheduler(trainer):
                self._attachment.refuse_other_length("the scheduler that the Trainer was given")
            self._follow(internals.remake_scheduler(trainer, int(length)), 0, state.global_step)
        _set_length(trainer, int(length))
        self._needs_more_data = True

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        self._is_pass_empty = True
        self._order.begin_pass()

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        self._order.end_pass()

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        self._loss_before, self._is_pass_empty = internals.unlogged_loss(self._trainer), False
        self._order.before_batch(self._attachment.optimizer.slot)

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any
    ) -> None:
        attachment, step, reading = self._attachment, state.global_step, self._trainer.accelerator.gradient_state
        ends_pass = reading.end_of_dataloader or not reading.in_dataloader
        # Here, since the Trainer's own callback may save as the step ends, before this one is called.
        self._order.after_batches(self._trainer.current_gradient_accumulation_steps, ends_pass=ends_pass)
        is_over = step >= attachment.last_step  # the Trainer takes one step even then, which `finish` undoes
        has_finished = False
        with attachment.interruptible(functools.partial(internals.is_save_requested, self._trainer)):
            if not is_over:
                step = attachment.after_step(float(internals.unlogged_loss(self._trainer) - self._loss_before))
            has_finished = step >= attachment.last_step and attachment.finish(again=True)
        step = step if has_finished else attachment.optimizer.global_step
        self._jump(state, step - 1)  # the Trainer has yet to count this one
        if self._trainer.accelerator.optimizer_step_was_skipped:  # it counts that step, but its scheduler doesn't
            self._rates.move(step - 1, step)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        if state.global_step == self._rates.origin["step"] and not self._is_by_metric:
            self._rates.rewind()  # the jump couldn't take them to the step before that
        if self._attachment.last_step <= state.global_step < state.max_steps:  # as the Trainer does at its own end
            control.should_training_stop = True
            control.should_evaluate |= args.eval_strategy == "steps"
            control.should_save |= args.save_strategy == "steps"
        if self._was_rolled_back:  # no sooner: a first step reads what was resumed, and an evaluation may be under way
            _forget_best(self._trainer)
            self._was_rolled_back, saves = False, args.save_strategy != "no"
            control.should_save |= saves
            if saves and args.should_save and args.output_dir:
                _set_aside_checkpoints(Path(args.output_dir), state.global_step)

    def _finish(self, *, ends_run: bool) -> bool:
        """Between steps. Return False if training has to go on."""
        attachment, trainer = self._attachment, self._trainer
        has_finished = attachment.finish(ends_run=ends_run)
        if not has_finished or trainer.state.global_step < attachment.last_step:
            self._jump(trainer.state, attachment.optimizer.global_step)
        if ends_run and not has_finished:
            trainer.control.should_training_stop, self._needs_more_data = False, True
        return has_finished or not ends_run

    def _before_reports(self) -> None:
        trainer = self._trainer
        if trainer.control.should_training_stop and trainer.state.global_step < self._attachment.last_step:
            self._finish(ends_run=False)

    def _after_evaluation(self, has_converged: bool) -> None:
        attachment, trainer = self._attachment, self._trainer
        attachment.settle_rates()
        if has_converged:
            attachment.vote_to_stop()
            trainer.control.should_training_stop = trainer.state.global_step >= attachment.last_step
            if trainer.control.should_training_stop:
                self._finish(ends_run=True)

    def _goes_on(self) -> bool:
        """The loop is out of passes, or was stopped."""
        trainer, attachment = self._trainer, self._attachment
        is_early, is_stopped = trainer.state.global_step < attachment.last_step, trainer.control.should_training_stop
        if is_early and not is_stopped:
            return True
        if not self._finish(ends_run=not is_early):
            return True
        if is_early and self._needs_more_data and self._is_pass_empty:
            attachment.ask_for_restart()
        return False

    def _ends(self, load_best: Callable[[], object]) -> bool:
        """Return whether the Trainer may load its own best checkpoint."""
        trainer, attachment = self._trainer, self._attachment
        args, state = trainer.args, trainer.state
        if args.load_best_model_at_end:
            self._best = attachment.take_best(_offer_best(args, state), load_best)
        attachment.close()
        _clear_in_notebook_bar(trainer, "predicted_remaining")  # or it raises, if it began two steps ago
        if self._best and not self._best.is_own:
            internals.save_locally(trainer, str(self._best_folder(args)))
        elif args.load_best_model_at_end and not self._best and self._best_folder(args).is_dir():  # resumed at the end
            own, state.best_model_checkpoint = state.best_model_checkpoint, str(self._best_folder(args))
            load_best()
            state.best_model_checkpoint, self._best = own, Outcome(None)
        return self._best is None

    def _best_folder(self, args: TrainingArguments) -> Path:
        """For a model that the peers have agreed on, and that none of this one's checkpoints has."""
        return Path(args.output_dir or "", f"_best-{self._attachment.state_name}")  # push_to_hub leaves out "_*"

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        """No sooner, or `save_total_limit=1` would leave no checkpoint to resume."""
        if self._best and not self._best.is_own:
            state.best_model_checkpoint = str(self._best_folder(args))
            if winner := self._best.winner:
                state.best_global_step, state.best_metric = winner.step, winner.metric
            elif self.optimizer and self.optimizer.last_round:
                state.best_global_step, state.best_metric = state.global_step, _final_metric(args, state)
