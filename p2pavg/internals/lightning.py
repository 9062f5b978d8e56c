"""The Trainer's loops. Its step, its pass and its last step can be read through the Trainer, but not set."""

from __future__ import annotations

from typing import Any

import lightning

from p2pavg.internals import check_parts

RELEASES = ">=2.6,<2.7"


def skip(trainer: Any, steps: int, passes: int) -> None:
    loop, epochs = trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_progress
    loop._batches_that_stepped += steps  # the loggers' step
    stepped = loop.automatic_optimization.optim_progress.optimizer.step
    for tracker, amount in ((stepped.total, steps), (epochs.total, passes), (epochs.current, passes)):
        for name, count in vars(tracker).items():  # such as `ready` and `completed`
            setattr(tracker, name, count + amount)


def set_max_steps(trainer: Any, steps: float) -> None:
    trainer.fit_loop.epoch_loop.max_steps = steps


def restart_loaders(trainer: Any) -> None:
    iter(trainer.fit_loop._data_fetcher)


def check(trainer: Any) -> None:
    def counts() -> bool:
        step, passes = trainer.global_step, trainer.current_epoch
        skip(trainer, 2, 1)
        moved = trainer.global_step - step, trainer.current_epoch - passes
        skip(trainer, -2, -1)
        return bool(moved == (2, 1))

    parts = {
        "the fit loop's counters": counts,
        "the epoch loop's max_steps": lambda: trainer.fit_loop.epoch_loop.max_steps == trainer.max_steps,
        "the fit loop's _data_fetcher": lambda: hasattr(trainer.fit_loop._data_fetcher, "__iter__"),
    }
    check_parts("lightning", lightning.__version__, RELEASES, parts)
