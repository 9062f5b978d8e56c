"""Lightning's `ModelParallelStrategy`: which ranks share a batch, and its checkpoints.

Lightning stores a callback's state from the first rank only, and here each rank has a part of the outer state. So a
distributed checkpoint gets that as one more optimizer's state, and the callback's "outer" is only its key. For a single
file the parts are gathered. All of this uses Lightning's process group, since it also runs in a signal's handler while
the site's own is busy, and after the site has ended.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.checkpoint import state_dict_loader
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard, empty

from p2pavg.integrations import shuffling
from p2pavg.internals import lightning as internals
from p2pavg.optim.checkpoint import packing
from p2pavg.optim.replica.torch_optimizers import parameters_of

GATHERED_VALUES = 2**24  # at a time, on the device


def is_in_use(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, ModelParallelStrategy)


def count_replicas(trainer: Trainer, loader: object) -> int:
    """How many different batches the ranks take at a time. The model may have a mesh other than the strategy's."""
    if not isinstance(strategy := trainer.strategy, ModelParallelStrategy):
        return trainer.world_size
    for each in shuffling.parts(loader):
        if isinstance(each, torch.utils.data.DistributedSampler):
            return each.num_replicas
    for module in (wrapped := [each for each in trainer.lightning_module.modules() if isinstance(each, FSDPModule)]):
        module.reshard()  # a validation leaves whole copies in the parameters' places
    for parameter in (each for module in wrapped for each in module.parameters() if isinstance(each, DTensor)):
        copies = len(list(itertools.takewhile(lambda it: it.is_replicate(), parameter.placements)))
        return math.prod(parameter.device_mesh.shape[: copies + 1])  # later dimensions are tensor parallel
    return int(strategy.distributed_sampler_kwargs["num_replicas"])


class Stored(NamedTuple):
    """An outer state that is still in its distributed checkpoint."""

    path: Path
    key: str

    def read(self, fresh: dict[str, Any] | None = None) -> dict[str, Any]:
        """Every rank calls it, and gets its rows. The first gets all if `fresh` is cut otherwise, as by fragments."""
        mesh = DeviceMesh.from_group(cast(dist.ProcessGroup, dist.group.WORLD), "cpu")
        wanted = packing.split(fresh, is_first_rank=not dist.get_rank()) if fresh else None
        parts: dict[str, Any] = {}
        for path, item in FileSystemReader(self.path).read_metadata().state_dict_metadata.items():
            key, _, name = path.partition(".")
            if key != self.key or (wanted and name not in wanted):
                continue
            if not isinstance(item, TensorStorageMetadata):
                parts[name] = None
            elif wanted and not dist.get_rank() and getattr(wanted[name], "shape", None) != item.size:
                parts[name] = torch.empty(item.size, dtype=item.properties.dtype, device="cpu")
            else:
                parts[name] = empty(item.size, dtype=item.properties.dtype, device_mesh=mesh, placements=[Shard(0)])
        state_dict_loader.load(loaded := {self.key: parts}, checkpoint_id=self.path)
        return packing.join(loaded[self.key])


def locate(trainer: Trainer, state: dict[str, Any]) -> dict[str, Any]:
    """The callback's state from the checkpoint that is being loaded. Every rank calls it."""
    if not isinstance(key := state.get("outer"), str):
        return state
    if not (path := trainer.strategy.broadcast(Path(trainer.ckpt_path or "").resolve())).is_dir():
        raise ValueError(
            f"{path} was made from a distributed checkpoint, and lacks part of DiLoCoCallback's state. Resume from "
            "that folder, or save with ModelParallelStrategy(save_distributed_checkpoint=False)"
        )
    return state | {"outer": Stored(path, key)}


def store(trainer: Trainer, checkpoint: dict[str, Any], state: dict[str, Any]) -> dict[str, Any]:
    """Return the callback's state, as the first rank is to save it. Every rank calls it."""
    outer = state["outer"].read() if isinstance(state["outer"], Stored) else state["outer"]
    if trainer.optimizers and not trainer.optimizers[0].state:
        checkpoint["optimizer_states"][0] = _new_optimizer_state(trainer)
    if internals.saves_shards(trainer.strategy):
        parts = packing.split(outer, is_first_rank=trainer.is_global_zero)
        return state | {"outer": internals.add_to_shards(checkpoint, parts)}
    whole = {key: _gather(trainer, each) for key, each in outer.items() if isinstance(each, DTensor)}
    return state | {"outer": outer | whole}


def _new_optimizer_state(trainer: Trainer) -> dict[str, Any]:
    """A rollback empties it. Lightning can't load that, and torch makes a state only if there are no gradients."""
    inner = trainer.optimizers[0]
    gradients = {each: each.grad for each in parameters_of(inner)}
    try:
        inner.zero_grad()
        return trainer.strategy.optimizer_state(inner)
    finally:
        inner.state.clear()
        for each, gradient in gradients.items():
            each.grad = gradient


def _gather(trainer: Trainer, tensor: DTensor) -> torch.Tensor | None:
    """Onto the first rank's host. Each rank has some of its rows."""
    own, device = tensor.to_local().reshape(-1), trainer.strategy.root_device
    whole, start = torch.empty(tensor.numel() * trainer.is_global_zero, dtype=own.dtype, device="cpu"), 0
    for rank in range(trainer.world_size):
        size = trainer.strategy.broadcast(len(own), rank)
        for first in range(0, size, GATHERED_VALUES):
            part = torch.empty(min(GATHERED_VALUES, size - first), dtype=own.dtype, device=device)
            if rank == trainer.global_rank:
                part.copy_(own[first : first + len(part)])
            dist.broadcast(part, rank)
            if trainer.is_global_zero:
                whole[start + first :][: len(part)].copy_(part)
        start += size
    return whole.view(tensor.shape) if trainer.is_global_zero else None


def load_weights(trainer: Trainer, path: Path) -> int | None:
    """Into the model. Return the checkpoint's step, or None if it can't be reached. Every rank calls it.

    The strategy would load the optimizer too, and fails for a compiled model.
    """
    strategy, module = trainer.strategy, trainer.lightning_module
    if strategy.reduce_boolean_decision((index := internals.index_of_shards(path)).is_file()):
        planner = DefaultLoadPlanner(allow_partial_load=True)
        state_dict_loader.load({"state_dict": get_model_state_dict(module)}, checkpoint_id=path, planner=planner)
        return int(torch.load(index, "cpu", mmap=True, weights_only=False)["global_step"])
    if not strategy.broadcast(path.is_file()):
        return None
    whole: Mapping[str, Any] = torch.load(path, "cpu", mmap=True, weights_only=False) if trainer.is_global_zero else {}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True, strict=False)
    set_model_state_dict(module, whole.get("state_dict", {}), options=options)
    return strategy.broadcast(whole.get("global_step"))
