"""After the finish, every peer's `best_model_path` gets the same weights, and the model stays the run's.

A rank of a sharded model handles only its own shards. Otherwise only the first rank reads the checkpoint.
"""

from __future__ import annotations

import contextlib
import itertools
import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from p2pavg.integrations import lightning_sharded as sharded
from p2pavg.integrations.attachment import Attachment
from p2pavg.integrations.best import Offer
from p2pavg.optim.site.tensors import local_part


class _Best(NamedTuple):
    step: int | None = None
    state: Mapping[str, Any] = {}


def _tensors(module: LightningModule) -> dict[str, torch.Tensor]:
    return {name: local_part(each) for name, each in module.state_dict().items() if isinstance(each, torch.Tensor)}


def _copy(module: LightningModule) -> dict[str, torch.Tensor]:
    return {name: each.to("cpu", copy=True) for name, each in _tensors(module).items()}


def _put(module: LightningModule, state: Mapping[str, torch.Tensor]) -> None:
    for name, each in _tensors(module).items():
        each.copy_(state[name])


def _holds(trainer: Trainer, state: Mapping[str, Any]) -> bool:
    """Every rank calls it."""
    tensors = _tensors(trainer.lightning_module).items()
    holds = all(name in state and torch.equal(state[name].cpu(), each.cpu()) for name, each in tensors)
    agree = trainer.strategy.reduce_boolean_decision if sharded.is_in_use(trainer) else trainer.strategy.broadcast
    return agree(holds)


def _read(trainer: Trainer, path: str, final: Mapping[str, torch.Tensor]) -> _Best:
    if sharded.is_in_use(trainer):
        best = _Best(sharded.load_weights(trainer, Path(path)), _copy(trainer.lightning_module))
        _put(trainer.lightning_module, final)
        return best
    if trainer.is_global_zero:
        with contextlib.suppress(FileNotFoundError):
            checkpoint = trainer.strategy.load_checkpoint(path, weights_only=False)  # its own file
            return _Best(checkpoint["global_step"], checkpoint["state_dict"])
    return _Best()


def _offer(trainer: Trainer, saver: ModelCheckpoint, best: _Best, *, has_validated: bool) -> Offer | None:
    is_final, metric = _holds(trainer, best.state), trainer.callback_metrics.get(saver.monitor or "")
    if best.step is None or saver.best_model_score is None:
        return None
    # The last step's would be taken for the run's model, which a weight average isn't.
    step = trainer.global_step if is_final else min(best.step, trainer.global_step - 1)
    last = float(metric) if has_validated and metric is not None else None
    return Offer(step, float(saver.best_model_score), last, saver.mode == "max")


def _save(trainer: Trainer, saver: ModelCheckpoint) -> str:
    names = (f"best-of-run{f'-v{each}' if each else ''}{saver.FILE_EXTENSION}" for each in itertools.count())
    paths = (posixpath.join(str(saver.dirpath), each) for each in names)
    path = next(each for each in paths if not saver.file_exists(each, trainer))
    # That strategy loads the optimizer even for a test.
    trainer.save_checkpoint(path, weights_only=saver.save_weights_only or not sharded.is_in_use(trainer))
    return path


def agree_on_best(trainer: Trainer, attachment: Attachment, *, has_validated: bool) -> None:
    saver, module = trainer.checkpoint_callback, trainer.lightning_module
    if not isinstance(saver, ModelCheckpoint) or not saver.monitor or not saver.save_top_k:
        return
    if not trainer.strategy.broadcast(bool(attachment.optimizer._stepper.others.peers)):
        return
    final = _copy(module)
    path = trainer.strategy.broadcast(None if saver.best_model_score is None else saver.best_model_path)

    def load() -> None:
        if sharded.is_in_use(trainer):
            _put(module, best.state)
        else:
            module.load_state_dict(best.state, strict=False)

    try:
        best = _read(trainer, path, final) if path else _Best()
        outcome = attachment.take_best(_offer(trainer, saver, best, has_validated=has_validated), load)
        if outcome and not (outcome.is_own or _holds(trainer, best.state)):
            saver.best_model_path = _save(trainer, saver)
            saver.best_model_score = torch.tensor(outcome.winner.metric) if outcome.winner else None
    finally:
        _put(module, final)
