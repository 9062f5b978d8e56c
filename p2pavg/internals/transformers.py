"""The Trainer itself, which no hook is given, and the counters behind the loss that it logs.

Only the Trainer has each step's loss, however a subclass computes that. And after a jump of `state.global_step` alone,
it would divide losses by steps that weren't taken, and hand them to the loggers before any callback of the user's.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
import transformers

from p2pavg.internals import check_parts

RELEASES = ">=5.27,<5.28"
_PARTS = ("_tr_loss", "_globalstep_last_logged", "_initial_global_step")


def calling_trainer() -> Any:
    """Call it as training begins."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(trainer := frame.f_locals.get("self"), transformers.Trainer):
            parts = {f"Trainer.{name}": functools.partial(hasattr, trainer, name) for name in _PARTS}
            check_parts("transformers", transformers.__version__, RELEASES, parts)
            return trainer
    raise RuntimeError("DiLoCoCallback works only among the callbacks of a transformers.Trainer")


def unlogged_loss(trainer: Any) -> torch.Tensor:
    """The sum over the steps since the last log."""
    return torch.clone(trainer._tr_loss)


def skip_steps(trainer: Any, steps: int) -> None:
    trainer.state.global_step += steps
    trainer._globalstep_last_logged += steps
    trainer._initial_global_step += steps
