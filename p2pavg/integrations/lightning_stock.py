"""What Lightning's own callbacks need in order to leave one model on all peers, and which of them can't."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, callbacks
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException

from p2pavg.integrations import lightning_sharded as sharded
from p2pavg.integrations.attachment import Attachment
from p2pavg.internals import lightning as internals
from p2pavg.optim.site.crew import TICK_SECONDS

SIGTERM_SECONDS = 3.0  # of waiting, in which a round may still end. `docker stop` kills after 10
_OWN_LOOP = "Use DiLoCoOptimizer in your own loop"
_REFUSED = {
    callbacks.GradientAccumulationScheduler: f"under which the run's last step isn't known. {_OWN_LOOP}",
    callbacks.StochasticWeightAveraging: "whose average and batch norm would be each peer's own. Use WeightAveraging",
    callbacks.ModelPruning: "whose masks would be each peer's own. Prune before or after the run",
}
_REFUSED_IF_SHARDED = {
    callbacks.WeightAveraging: "under ModelParallelStrategy, since Lightning can't average a sharded model. Use DDP",
    callbacks.BaseFinetuning: "under ModelParallelStrategy, since Lightning can't resume its groups. Use DDP",
}
_STRATEGIES = SingleDeviceStrategy, DDPStrategy, ModelParallelStrategy
_CONVERGED = EarlyStoppingReason.PATIENCE_EXHAUSTED, EarlyStoppingReason.STOPPING_THRESHOLD


def _of_kind(trainer: Any, kind: Any) -> list[Any]:
    return [each for each in trainer.callbacks if isinstance(each, kind)]


def _find_obstacle(trainer: Trainer, module: LightningModule) -> str | None:
    strategy = trainer.strategy
    if isinstance(strategy, DeepSpeedStrategy) or not isinstance(strategy, _STRATEGIES):
        return (
            f"{type(strategy).__name__}. Use one device or DDP, or shard the model with FSDP2: pass "
            "strategy=ModelParallelStrategy(), and call fully_shard in configure_model"
        )
    if not module.automatic_optimization:
        return f"manual optimization. {_OWN_LOOP}"
    if any(not internals.only_tunes(each) for each in _of_kind(trainer, callbacks.LearningRateFinder)):
        return "LearningRateFinder, whose rate would be each peer's own. Run Tuner.lr_find once, and give all its rate"
    refused = _REFUSED | _REFUSED_IF_SHARDED if sharded.is_in_use(trainer) else _REFUSED
    found = (f"{type(each).__name__}, {why}" for kind, why in refused.items() for each in _of_kind(trainer, kind))
    return next(found, None)


def refuse_obstacles(trainer: Trainer, module: LightningModule) -> None:
    if obstacle := _find_obstacle(trainer, module):
        raise ValueError(f"DiLoCoCallback doesn't work with {obstacle}")


def put_behind(trainer: Any, own: Callback) -> None:
    """An average must replace the model only after the run has finished, and finetuning must find the first groups."""
    place, later = trainer.callbacks.index(own), (callbacks.WeightAveraging, callbacks.BaseFinetuning)
    earlier = trainer.callbacks[:place]
    stay, move = ([each for each in earlier if isinstance(each, later) == moves] for moves in (False, True))
    trainer.callbacks = [*stay, own, *move, *trainer.callbacks[place + 1 :]]


class Averages:
    """Each peer averages its own weights, and the rounds average those averages."""

    def __init__(self, trainer: Trainer, attachment: Attachment) -> None:
        self._trainer, self._callbacks = trainer, _of_kind(trainer, callbacks.WeightAveraging)
        for number, each in enumerate(self._callbacks):
            attachment.optimizer._model.attach(f"average {number}", internals.averaged_model(each))

    def update_early(self, *of_batch: Any) -> None:
        """For the last step, so that the last round has it."""
        for each in self._callbacks:
            each.on_train_batch_end(self._trainer, self._trainer.lightning_module, *of_batch)
            each.on_train_epoch_end(self._trainer, self._trainer.lightning_module)

    def skip_to_now(self, *, ends_pass: bool) -> None:
        for each in self._callbacks:
            internals.set_last_average(each, self._trainer.global_step, self._trainer.current_epoch - (not ends_pass))


def divert_early_stops(trainer: Trainer, attachment: Attachment, on_converged: Callable[[], object]) -> None:
    """A stop for divergence or a NaN stays this peer's own."""

    def diverted(stopper: callbacks.EarlyStopping, hook: Callable[..., None], *arguments: object) -> None:
        was_stopping, trainer.should_stop = trainer.should_stop, False
        hook(*arguments)
        is_good = stopper.stopping_reason in _CONVERGED
        has_converged = trainer.should_stop and trainer.strategy.reduce_boolean_decision(is_good, all=False)
        trainer.should_stop = was_stopping or (trainer.should_stop and not has_converged)
        if has_converged:
            on_converged()

    for each in trainer.early_stopping_callbacks:
        for name in ("on_train_epoch_end", "on_validation_end"):
            vars(each)[name] = functools.partial(diverted, each, functools.partial(getattr(type(each), name), each))
            attachment.on_close(functools.partial(vars(each).pop, name, None))


def stop_waiting_on_sigterm(trainer: Trainer, attachment: Attachment) -> None:
    """Lightning only notes the signal, and would be killed before the batch ends and it can save."""
    ticks = itertools.count()

    def check() -> None:
        if trainer.received_sigterm and next(ticks) * TICK_SECONDS >= SIGTERM_SECONDS:
            raise SIGTERMException

    attachment.optimizer._stepper.site.crew.on_wait.append(check)


def forget_best(trainer: Trainer) -> None:
    """Their files stay."""
    worst = {"min": torch.tensor(math.inf), "max": torch.tensor(-math.inf)}
    for saver in _of_kind(trainer, callbacks.ModelCheckpoint):
        saver.best_k_models, saver.kth_value = {}, worst[saver.mode]
        saver.best_model_path = saver.kth_best_model_path = ""
        saver.best_model_score = saver.current_score = None
        internals.forget_last_save(saver)
        if saver.monitor and not saver.every_n_epochs:  # it would give the next checkpoint an undone score
            trainer.callback_metrics.pop(saver.monitor, None)
    for stopper in trainer.early_stopping_callbacks:
        stopper.best_score, stopper.wait_count, stopper.stopped_epoch = worst[stopper.mode], 0, 0
        stopper.stopping_reason, stopper.stopping_reason_message = EarlyStoppingReason.NOT_STOPPED, None
