"""The Trainer itself, which no hook is given, and the counters behind the loss that it logs.

Only the Trainer has each step's loss, however a subclass computes that. And after a jump of `state.global_step` alone,
it would divide losses by steps that weren't taken, and hand them to the loggers before any callback of the user's.

Its loop fixes the number of passes before the first, which is too few once the step has gone back.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from p2pavg.internals import check_parts

RELEASES = ">=5.27,<5.28"
_PARTS = ("_tr_loss", "_globalstep_last_logged", "_initial_global_step", "_run_epoch", "_finalize_training")


def _callers() -> Iterator[dict[str, Any]]:
    """The variables of each method of a Trainer that is under way, the innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(frame.f_locals.get("self"), transformers.Trainer):
            yield frame.f_locals


def _next_pass() -> dict[str, Any]:
    """The arguments of a pass that would follow the loop's last."""
    names = inspect.signature(transformers.Trainer._run_epoch).parameters.keys() - {"self", "epoch"}
    loop = next(each for each in _callers() if names <= each.keys())
    return {name: loop[name] for name in names} | {"epoch": loop["num_train_epochs"], "resume_from_checkpoint": None}


def calling_trainer() -> Any:
    """Call it as training begins."""
    if (trainer := next((each["self"] for each in _callers()), None)) is None:
        raise RuntimeError("DiLoCoCallback works only among the callbacks of a transformers.Trainer")
    parts = {f"Trainer.{name}": functools.partial(hasattr, trainer, name) for name in _PARTS}
    check_parts("transformers", transformers.__version__, RELEASES, {**parts, "the Trainer's loop": _next_pass})
    return trainer


def extend_loop(trainer: Any, goes_on: Callable[[], bool]) -> Callable[[], object]:
    """Call it as training begins. The loop then ends only once `goes_on()` is false. Return how to undo that."""
    state, arguments, finalize = trainer.state, _next_pass(), trainer._finalize_training

    def extended(*args: Any, **options: Any) -> Any:
        epochs = itertools.count(arguments.pop("epoch", 0))
        while trainer.state is state and goes_on():  # after Ctrl-C, a later `train` may come here without the callback
            trainer.control = trainer.callback_handler.on_epoch_begin(trainer.args, state, trainer.control)
            trainer._run_epoch(epoch=next(epochs), **arguments)
        return finalize(*args, **options)

    trainer._finalize_training = extended
    return lambda: vars(trainer).pop("_finalize_training", None)


def unlogged_loss(trainer: Any) -> torch.Tensor:
    """The sum over the steps since the last log."""
    return torch.clone(trainer._tr_loss)


def skip_steps(trainer: Any, steps: int) -> None:
    trainer.state.global_step += steps
    trainer._globalstep_last_logged += steps
    trainer._initial_global_step += steps
