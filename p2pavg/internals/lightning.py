"""The Trainer's loops, the state of some callbacks, and the layout of a distributed checkpoint.

Its step, its pass and its last step can be read through the Trainer, but not set.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import lightning
from lightning.fabric.utilities import load
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint, WeightAveraging
from lightning.pytorch.core import optimizer as optimizers
from lightning.pytorch.strategies import ModelParallelStrategy

from p2pavg.internals import check_parts

RELEASES = ">=2.6,<2.7"


def _add(tracker: Any, amount: int) -> None:
    for name, count in vars(tracker).items():  # such as `ready` and `completed`
        setattr(tracker, name, count + amount)


def skip(trainer: Any, steps: int, passes: int) -> None:
    fit = trainer.fit_loop
    loop, epochs = fit.epoch_loop, fit.epoch_progress
    loop._batches_that_stepped += steps  # the loggers' step
    stepped = loop.automatic_optimization.optim_progress.optimizer.step
    for tracker, amount in ((stepped.total, steps), (epochs.total, passes), (epochs.current, passes)):
        _add(tracker, amount)
    fit._last_train_dl_reload_epoch = min(fit._last_train_dl_reload_epoch, trainer.current_epoch)
    loop.val_loop._last_val_dl_reload_epoch = min(loop.val_loop._last_val_dl_reload_epoch, trainer.current_epoch)


def move_in_pass(trainer: Any, batches: int) -> None:
    """After a batch. The pass has had that many, and takes the rest from the start of the data, as after a resume."""
    progress, fetcher = trainer.fit_loop.epoch_loop.batch_progress, trainer.fit_loop._data_fetcher
    _add(progress.current, batches - progress.current.ready)
    _add(progress.total, trainer.current_epoch * trainer.num_training_batches + batches - progress.total.ready)
    progress.is_last_batch = batches == trainer.num_training_batches
    if not progress.is_last_batch:
        restart_loaders(trainer)
        fetcher.fetched += batches


def begin_pass(trainer: Any, passes: int) -> None:
    """Outside a pass. The next is a whole one, after that many, wherever a checkpoint has left the loops."""
    fit = trainer.fit_loop
    fit.epoch_progress.reset()
    fit.epoch_progress.increment_by(passes)
    fit.epoch_loop._batches_that_stepped = trainer.global_step
    for loop in (fit, fit.epoch_loop, fit.epoch_loop.val_loop):
        loop.on_iteration_done()
    skip(trainer, 0, 0)


def start_even_if_done(trainer: Any) -> None:
    """Lightning calls no hook of training if the checkpoint that it has resumed is from the last step."""
    kind = type(trainer.fit_loop)

    def has_no_data(loop: Any) -> bool:
        loop.__class__ = kind
        return bool(loop.max_batches == 0 or trainer.limit_train_batches == 0)

    trainer.fit_loop.__class__ = type(kind.__name__, (kind,), {"skip": property(has_no_data)})


def forget_last_save(saver: ModelCheckpoint) -> None:
    """It would leave out a checkpoint at that step, and link `last.ckpt` to that file."""
    saver._last_global_step_saved, saver._last_checkpoint_saved = 0, ""


def only_tunes(finder: LearningRateFinder) -> bool:
    """The `Tuner`'s ends the fit before training begins."""
    return bool(getattr(finder, "_early_exit", False))


def averaged_model(callback: WeightAveraging) -> Any:
    return callback._average_model


def set_last_average(callback: WeightAveraging, step: int, passes: int) -> None:
    """It makes no update up to those."""
    callback._latest_update_step, callback._latest_update_epoch = step, passes


def configure_optimizers(module: Any) -> tuple[Any, list[Any]]:
    """A new optimizer, and its schedulers' configs."""
    made, configs = optimizers._init_optimizers_and_lr_schedulers(module)
    return made[0], configs


def may_stop_early(trainer: Any) -> bool:
    """By `min_epochs` and `min_steps`."""
    return bool(trainer.fit_loop._can_stop_early)


def set_limits(trainer: Any, steps: float, passes: int | None) -> None:
    trainer.fit_loop.epoch_loop.max_steps, trainer.fit_loop.max_epochs = steps, passes


def restart_loaders(trainer: Any) -> None:
    """With new workers, since persistent ones have a copy of the data's old order."""
    trainer.fit_loop._data_fetcher.combined_loader.reset()
    iter(trainer.fit_loop._data_fetcher)


def reload_if_due(trainer: Any) -> None:
    trainer.fit_loop.setup_data()


def resumed_batches(trainer: Any) -> int:
    """As training begins: the batches behind it, if it goes on in the middle of a checkpoint's pass."""
    loop = trainer.fit_loop.epoch_loop
    progress = loop.batch_progress
    goes_on = loop.restarting and not progress.is_last_batch and progress.current.ready < trainer.num_training_batches
    return int(progress.current.ready) if goes_on else 0


def saves_shards(strategy: Any) -> bool:
    return bool(strategy._save_distributed_checkpoint)


def add_to_shards(checkpoint: dict[str, Any], items: dict[str, Any]) -> str:
    """Return their key. Only the model's and the optimizers' states are stored from all ranks."""
    checkpoint["optimizer_states"].append(items)
    return f"optimizer_{len(checkpoint['optimizer_states']) - 1}"


def index_of_shards(folder: Path) -> Path:
    """The file that has all the rest."""
    return folder / load._METADATA_FILENAME


def check(trainer: Any) -> None:
    def counts() -> bool:
        step, passes = trainer.global_step, trainer.current_epoch
        skip(trainer, 2, 1)
        moved = trainer.global_step - step, trainer.current_epoch - passes
        skip(trainer, -2, -1)
        return bool(moved == (2, 1))

    fit, of_saver = trainer.fit_loop, {"_last_global_step_saved", "_last_checkpoint_saved"}
    of_average = {"_average_model", "_latest_update_step", "_latest_update_epoch"}
    parts = {
        "the fit loop's counters": counts,
        "the epoch loop's max_steps": lambda: fit.epoch_loop.max_steps == trainer.max_steps,
        "the fit loop's _data_fetcher": lambda: fit._data_fetcher.__iter__ and fit._data_fetcher.fetched >= 0,
        "the epoch loop's batch_progress": lambda: resumed_batches(trainer) >= 0 and fit.setup_data,
        "the fit loop's restart": lambda: isinstance(type(fit).skip, property) and fit.on_iteration_done,
        "ModelCheckpoint's last save": lambda: of_saver <= vars(ModelCheckpoint()).keys(),
        "WeightAveraging's state": lambda: of_average <= vars(WeightAveraging()).keys(),
        "the fit loop's limits": lambda: fit.max_epochs == trainer.max_epochs and fit._can_stop_early in (False, True),
        "_init_optimizers_and_lr_schedulers": lambda: optimizers._init_optimizers_and_lr_schedulers,
        "the kind of a checkpoint": lambda: saves_shards(ModelParallelStrategy()) and index_of_shards(Path()),
    }
    check_parts("lightning", lightning.__version__, RELEASES, parts)
