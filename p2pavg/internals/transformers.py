"""The Trainer itself, which no hook is given, and the counters behind the loss that it logs.

Only the Trainer has each step's loss, however a subclass computes that. And after a jump of `state.global_step` alone,
it would divide losses by steps that weren't taken, and hand them to the loggers before any callback of the user's.

Its loop fixes the number of passes and the schedule before the first, and the run may need others. And no hook is told
of an error, of who has asked for a stop, or of the best checkpoint before that replaces the model.

`on_save` comes after a checkpoint is complete, pushed and counted in the rotation, and not at all for one that a signal
has asked for. Nor is any hook told which checkpoint is resumed.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from accelerate.utils import save_fsdp_model
from transformers.trainer_utils import has_length

from p2pavg.internals import check_parts
from p2pavg.internals.torch import is_pretrained

RELEASES = ">=5.27,<5.28"
_COUNTERS = ("_tr_loss", "_globalstep_last_logged", "_initial_global_step", "_created_lr_scheduler")
_METHODS = ("_run_epoch", "_maybe_log_save_evaluate", "_evaluate", "_finalize_training", "_load_best_model")
_SAVING = ("_save_checkpoint", "_save_optimizer_and_scheduler")
# In trainer_state.json, within the control's state. Under a name of its own, the Trainer would warn that it ignores it.
_TOKEN = "p2pavg_token"
_PRETRAINED = "_p2pavg_pretrained"


class Hooks(NamedTuple):
    place: Callable[[], tuple[int, int]]  # a pass's number, and the batches to leave out of it
    before_reports: Callable[[], object]  # a step's or a pass's log, evaluation and checkpoint
    after_evaluation: Callable[[bool], object]  # and a scheduler's step by its metric. Whether it has asked for a stop
    goes_on: Callable[[], bool]  # with another pass, once the loop has ended
    ends: Callable[[Callable[[], object]], bool]  # given how to load the best checkpoint. Whether the Trainer should
    save: Callable[[Path], str]  # into a checkpoint that gets the optimizer. A token for its trainer_state.json
    on_error: Callable[[], object]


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
    return {name: loop[name] for name in names} | {"epoch": max(loop["num_train_epochs"], loop["epochs_trained"])}


def calling_trainer() -> Any:
    """Call it as training begins."""
    if (trainer := next((each["self"] for each in _callers()), None)) is None:
        raise RuntimeError("DiLoCoCallback works only among the callbacks of a transformers.Trainer")
    parts = {f"Trainer.{name}": functools.partial(hasattr, trainer, name) for name in (*_COUNTERS, *_METHODS, *_SAVING)}
    check_parts("transformers", transformers.__version__, RELEASES, {**parts, "the Trainer's loop": _next_pass})
    return trainer


@contextlib.contextmanager
def _replaced(owner: object, name: str, method: Callable[..., Any]) -> Iterator[None]:
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    setattr(owner, name, method)
    try:
        yield
    finally:
        vars(owner).pop(name, None)
        vars(owner).update(before)


def extend_loop(trainer: Any, hooks: Hooks) -> Callable[[], object]:
    """Call it as training begins. Return how to undo it."""
    state, arguments, stack = trainer.state, _next_pass(), contextlib.ExitStack()

    def wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
        method = getattr(owner, name)

        def wrapper(*args: Any, **options: Any) -> Any:
            if trainer.state is not state:  # another callback raised as training began, and this is a later `train`
                return method(*args, **options)
            try:
                return around(method, *args, **options)
            except BaseException:
                hooks.on_error()
                raise

        stack.enter_context(_replaced(owner, name, wrapper))

    def run_pass(method: Callable[..., Any], **options: Any) -> Any:
        is_first, (passes, batches) = options["epoch"] == options["epochs_trained"], hooks.place()
        options |= {"epoch": passes, "epochs_trained": passes if is_first else -1}
        options["steps_trained_in_current_epoch"] = batches
        if not has_length(options["train_dataloader"]):  # a stream's pass is cut at the trainer's own last step
            steps = max(options["num_update_steps_per_epoch"], state.max_steps)
            options["num_update_steps_per_epoch"] = steps
            options["steps_in_epoch"] = steps * trainer.args.gradient_accumulation_steps
        return method(**options)

    def report(method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        hooks.before_reports()
        return method(*args, **options)

    def evaluate(method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        was_stopping, metrics = trainer.control.should_training_stop, method(*args, **options)
        hooks.after_evaluation(trainer.control.should_training_stop and not was_stopping)
        return metrics

    def save(method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        save_optimizer, describe, note = trainer._save_optimizer_and_scheduler, trainer.control.state, {}

        def save_both(output_dir: str) -> None:
            note[_TOKEN] = hooks.save(Path(output_dir))
            save_optimizer(output_dir)

        with (
            _replaced(trainer, "_save_optimizer_and_scheduler", save_both),
            _replaced(trainer.control, "state", lambda: describe() | note),
        ):
            return method(*args, **options)

    def finalize(method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        epochs, load_best = itertools.count(arguments.pop("epoch")), trainer._load_best_model
        while hooks.goes_on():
            trainer.control = trainer.callback_handler.on_epoch_begin(trainer.args, state, trainer.control)
            trainer._run_epoch(epoch=next(epochs), **arguments)
        with _replaced(trainer, "_load_best_model", load_best if hooks.ends(load_best) else lambda: None):
            return method(*args, **options)

    wrap(trainer.callback_handler, "on_epoch_begin", operator.call)
    wrap(trainer, "_run_epoch", run_pass)
    wrap(trainer, "_maybe_log_save_evaluate", report)
    wrap(trainer, "_evaluate", evaluate)
    wrap(trainer, "_save_checkpoint", save)
    wrap(trainer, "_finalize_training", finalize)
    return stack.close


def resumed_place() -> tuple[int, int]:
    """As training begins: the passes and batches that the Trainer would leave out."""
    arguments = _next_pass()
    return arguments["epochs_trained"], arguments["steps_trained_in_current_epoch"]


def resumed_checkpoint(trainer: Any) -> tuple[Path | None, str | None]:
    """As training begins: the folder, and the token that it was saved with."""
    folder, control = _next_pass()["resume_from_checkpoint"], trainer.state.stateful_callbacks.get("TrainerControl", {})
    return None if folder is None else Path(folder), control.get(_TOKEN)


def is_save_requested(trainer: Any) -> bool:
    """By SIGTERM, under `enable_jit_checkpoint`. The Trainer saves and stops as the step ends."""
    managers = (getattr(each, "jit_manager", None) for each in trainer.callback_handler.callbacks)
    return any(each.is_checkpoint_requested for each in managers if each)


def makes_scheduler(trainer: Any) -> bool:
    """As against having been given one. A subclass that makes its own seldom notes that."""
    return trainer._created_lr_scheduler or type(trainer).create_scheduler is not transformers.Trainer.create_scheduler


def remake_scheduler(trainer: Any, steps: int) -> Any:
    """At its start."""
    for group in trainer.optimizer.param_groups:
        if isinstance(group.get("initial_lr"), float):
            group["lr"] = group["initial_lr"]
    trainer.lr_scheduler = None
    trainer.create_scheduler(num_training_steps=steps)
    trainer.callback_handler.lr_scheduler = trainer.lr_scheduler
    return trainer.lr_scheduler


def save_locally(trainer: Any, folder: str) -> None:
    """Without a push to the Hub, and as the Trainer loads a best checkpoint."""
    trainer.save_model(folder, _internal_call=True)
    if trainer.is_fsdp_enabled:
        accelerator = trainer.accelerator
        save_fsdp_model(accelerator.state.fsdp_plugin, accelerator, trainer.model, folder, adapter_only=True)


def note_pretrained(model: torch.nn.Module) -> None:
    """Before FSDP2 replaces the parameters by new ones, which lack the mark of those that were loaded from a file."""
    for module in model.modules():
        if names := [name for name, each in module.named_parameters(recurse=False) if is_pretrained(each)]:
            vars(module)[_PRETRAINED] = names


def mark_pretrained(model: torch.nn.Module) -> None:
    for module in model.modules():
        names = vars(module).pop(_PRETRAINED, ())
        for name, each in module.named_parameters(recurse=False):
            if name in names:
                vars(each)["_is_hf_initialized"] = True


def unlogged_loss(trainer: Any) -> torch.Tensor:
    """The sum over the steps since the last log."""
    return torch.clone(trainer._tr_loss)


def skip_steps(trainer: Any, steps: int) -> None:
    trainer.state.global_step += steps
    trainer._globalstep_last_logged += steps
    trainer._initial_global_step += steps
