"""The run's state in a checkpoint folder of the Trainer, which would load it onto every GPU if it were the optimizer's.

    p2pavg_state.pt    the callback's state, with the outer state unless the site is sharded. Only the first rank reads
                       it, onto the CPU, and tells the others what they need
    p2pavg_shards/     a sharded site's outer state, as a distributed checkpoint

Both have a *token*, which trainer_state.json names. The Trainer writes that file last, so a save that was broken off
never passes for a whole one, even over an earlier checkpoint of the same step.
"""

from __future__ import annotations

import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException

from p2pavg.integrations.attachment import check_version
from p2pavg.optim import DiLoCoOptimizer
from p2pavg.optim.checkpoint import packing

logger = logging.getLogger(__name__)

FILE, SHARDS = "p2pavg_state.pt", "p2pavg_shards"


def _refusal(path: Path, why: str) -> ValueError:
    return ValueError(
        f"the run's state in {path} {why}. Copy the checkpoint's whole folder, from the first rank's machine, or "
        "resume from an earlier one, or start without one and take the state of the others"
    )


def save(folder: Path, token: str, optimizer: DiLoCoOptimizer, make_state: Callable[[], dict[str, Any]]) -> None:
    """A collective only on a sharded site."""
    site = optimizer._stepper.site
    if not (site.is_first_rank or site.is_sharded):
        return
    state: dict[str, Any] = make_state() | {"token": token}
    if site.is_sharded:
        site.run(lambda: _clear(folder))
        parts = packing.split(state.pop("outer"), is_first_rank=site.is_first_rank)
        state_dict_saver.save(parts | {"token": token}, checkpoint_id=folder / SHARDS)
    if site.is_first_rank:
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(state, folder / FILE)


def _clear(folder: Path) -> None:
    (folder / FILE).unlink(missing_ok=True)  # first, since it vouches for the shards
    shutil.rmtree(folder / SHARDS, ignore_errors=True)


def load(folder: Path, token: str | None, optimizer: DiLoCoOptimizer) -> dict[str, Any] | None:
    """Every rank calls it. None for a checkpoint that was saved without the state. Raises ValueError."""
    site, own = optimizer._stepper.site, dict[str, Any]()

    def read() -> dict[str, Any] | None:
        own.update(_read_file(folder, token))
        if "outer" in own:
            return own | {"outer": packing.join(packing.split(own["outer"], is_first_rank=False))}
        return own or None

    if (shared := site.run(read)) is None:
        return None
    state = own or shared
    return state if "outer" in state else state | {"outer": _read_shards(folder / SHARDS, state["token"], optimizer)}


def _read_file(folder: Path, token: str | None) -> dict[str, Any]:
    path = folder / FILE
    if token is None:
        if path.exists():
            logger.warning("%s is left from another save than the rest of that checkpoint, and is ignored", path)
        return {}
    if not path.exists():
        if any(folder.glob("optimizer*")):
            raise _refusal(path, "is missing")
        return {}  # only the model was kept
    try:
        state: dict[str, Any] = dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # torch has many kinds for a damaged file
        raise _refusal(path, "can't be read") from error
    check_version(state)
    _check_token(path, state.get("token"), token)
    return state


def _read_shards(path: Path, token: str, optimizer: DiLoCoOptimizer) -> dict[str, Any]:
    fresh = optimizer.state_averager.optimizer.state_dict()
    parts = packing.split(fresh, is_first_rank=optimizer._stepper.site.is_first_rank) | {"token": ""}
    try:
        state_dict_loader.load(parts, checkpoint_id=path)
    except CheckpointException as error:  # which every rank gets
        raise _refusal(path, "is missing, damaged, or of another model") from error
    _check_token(path, parts.pop("token"), token)
    return packing.join(parts)


def _check_token(path: Path, found: object, token: str) -> None:
    if found != token:
        raise _refusal(path, "is from another save than the rest of that checkpoint, as when one was broken off")
