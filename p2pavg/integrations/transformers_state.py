"""The run's state in a checkpoint folder of the Trainer, which would load it onto every GPU if it were the optimizer's.

    p2pavg_state.pt    the callback's state, with the outer one. Only the first rank reads it, onto the CPU, and tells
                       the others what they need
    p2pavg_shards/     the tensor of a sharded site's outer state, as a distributed checkpoint

Both have a *token*, which trainer_state.json names. The Trainer writes that file last, so a save that was broken off
never passes for a whole one, even over an earlier checkpoint of the same step.
"""

from __future__ import annotations

import contextlib
import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader

from p2pavg.integrations.attachment import check_version
from p2pavg.optim import DiLoCoOptimizer
from p2pavg.optim.checkpoint import packing
from p2pavg.optim.checkpoint.shards import SHARDS
from p2pavg.optim.site.tensors import is_sharded

logger = logging.getLogger(__name__)

FILE = "p2pavg_state.pt"


def _refusal(path: Path, why: str) -> ValueError:
    return ValueError(
        f"the run's state in {path} {why}. Copy the checkpoint's whole folder, from the first rank's machine, or "
        "resume from an earlier one, or start without one and take the state of the others"
    )


def save(folder: Path, token: str, optimizer: DiLoCoOptimizer, make_state: Callable[[], dict[str, Any]]) -> None:
    """A collective only on a sharded site. A signal's handler may call it while the optimizer waits."""
    site = optimizer._stepper.site
    if not (site.is_first_rank or site.is_sharded):
        return
    state: dict[str, Any] = make_state() | {"token": token}
    if site.is_first_rank:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / FILE).unlink(missing_ok=True)  # first, since it vouches for the shards
        shutil.rmtree(folder / SHARDS, ignore_errors=True)
    if SHARDS in state["outer"]:
        dist.barrier()
        state_dict_saver.save({SHARDS: state["outer"].pop(SHARDS), "token": token}, checkpoint_id=folder / SHARDS)
        state["cut"] = True
    if site.is_first_rank:
        torch.save(state, folder / FILE)


def load(folder: Path, token: str | None, optimizer: DiLoCoOptimizer) -> dict[str, Any] | None:
    """Every rank calls it. None for a checkpoint that was saved without the state. Raises ValueError."""
    site, shards, own = optimizer._stepper.site, optimizer._checkpoints.shards, dict[str, Any]()

    def read() -> dict[str, Any] | None:
        """What the other ranks need, with the width of any rows that they are to read."""
        own.update(_read_file(folder, token))
        if not own:
            return None
        shared = own | {"outer": packing.for_later_ranks(own["outer"])}
        if own.get("cut"):
            with _reading_shards(folder):
                form: Any = FileSystemReader(folder / SHARDS).read_metadata().state_dict_metadata[SHARDS]
                if shards:
                    return own | {"outer": {}, "width": form.size[1]}
                room = torch.empty(form.size, dtype=torch.uint8, device="cpu")
            own["outer"][SHARDS] = _read_shards(folder, own["token"], room)
        return shared

    if (shared := site.run(read)) is None:
        return None
    state = own or shared
    if shards and "width" in shared:
        state["outer"][SHARDS] = _read_shards(folder, state["token"], shards.make(shared["width"]))
    return state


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


@contextlib.contextmanager
def _reading_shards(folder: Path) -> Iterator[None]:
    try:
        yield
    except (Exception, CheckpointException) as error:
        raise _refusal(folder / SHARDS, "is missing, damaged, or of another model") from error


def _read_shards(folder: Path, token: str, room: torch.Tensor) -> torch.Tensor:
    """A collective if `room` is sharded."""
    found = {SHARDS: room, "token": ""}
    with _reading_shards(folder):
        state_dict_loader.load(found, checkpoint_id=folder / SHARDS, no_dist=not is_sharded(room))
    _check_token(folder / SHARDS, found["token"], token)
    return room


def _check_token(path: Path, found: object, token: str) -> None:
    if found != token:
        raise _refusal(path, "is from another save than the rest of that checkpoint, as when one was broken off")
