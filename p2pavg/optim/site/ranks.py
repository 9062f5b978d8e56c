"""What each rank of a site says of itself before the first step, and what the first rank makes of that."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from p2pavg.internals.torch import is_fsdp1
from p2pavg.optim.site import tensors
from p2pavg.optim.site.tensors import is_sharded, local_part

logger = logging.getLogger(__name__)


class _Shard(NamedTuple):
    where: list[int]
    shape: tuple[int, ...]
    values: bytes
    whole: tuple[int, ...]  # the shape of all shards together
    mesh: list[int]  # its ranks


class Rank(NamedTuple):
    shapes: list[tuple[int, ...]]  # of the parameters that every rank should hold whole,
    values: bytes  # and their fingerprint
    is_flat: bool  # they are FSDP1's, and may be shards
    shards: list[_Shard]  # of the other parameters
    lacks_own_shards: bool  # they aren't those that its own checkpoint was saved with
    loaded_step: int | None  # of that checkpoint
    inner_fault: str | None  # why the inner optimizer's state is of no use


def _shard_of(tensor: Any) -> list[int]:
    """Which part of a DTensor this is. One that was unpickled still says where it was made."""
    where = tensor.device_mesh.get_coordinate() or ()
    return [index for index, placement in zip(where, tensor.placements, strict=False) if not placement.is_replicate()]


def _describe_shard(tensor: Any) -> _Shard:
    part, mesh = local_part(tensor), tensor.device_mesh.mesh.flatten().tolist()
    return _Shard(_shard_of(tensor), tuple(part.shape), tensors.fingerprint([part]), tuple(tensor.shape), mesh)


def _find_inner_fault(inner: torch.optim.Optimizer) -> str | None:
    for parameter, state in inner.state.items():
        for each in tensors.tensors_in(state):
            if is_sharded(each) and is_sharded(parameter) and each.placements == parameter.placements:  # type: ignore[attr-defined]
                if _shard_of(each) != _shard_of(parameter):
                    return "is another rank's shard (each rank has to load its own checkpoint)"
            if not tensors.are_finite([local_part(each)]):
                return "has a NaN or an infinity"
    return None


def describe_rank(
    parameters: Sequence[torch.Tensor],
    inner: torch.optim.Optimizer | None,
    *,
    loaded_step: int | None,
    lacks_own_model: bool,
) -> Rank:
    whole, sharded = [each for each in parameters if not is_sharded(each)], list(filter(is_sharded, parameters))
    return Rank(
        shapes=[tuple(each.shape) for each in whole],
        values=tensors.fingerprint(whole),
        is_flat=all(each.dim() == 1 and is_fsdp1(each) for each in whole),
        shards=list(map(_describe_shard, sharded)),
        lacks_own_shards=bool(sharded) and lacks_own_model,
        loaded_step=loaded_step,
        inner_fault=_find_inner_fault(inner) if inner else None,
    )


def find_other_step(ranks: Sequence[Rank], *, all_load: bool) -> str | None:
    """Unless `all_load`, the first rank's checkpoint is enough."""

    def describe(step: int | None) -> str:
        return "no checkpoint" if step is None else f"the checkpoint of step {step:,}"

    first = ranks[0].loaded_step
    for number, step in enumerate(each.loaded_step for each in ranks):
        if step != first and (all_load or None not in (first, step)):
            return f"rank 0 of process_group has loaded {describe(first)}, and rank {number} {describe(step)}"
    return None


def have_wrong_shards(ranks: Sequence[Rank]) -> bool:
    """Whether a rank has missed its part of the model's checkpoint, or has loaded the first rank's in its place."""
    for other in (each for each in ranks if each.loaded_step is not None):
        pairs = zip(ranks[0].shards, other.shards, strict=False)
        same = [a.values == b.values for a, b in pairs if a.where != b.where and a.shape == b.shape]
        if other.lacks_own_shards or (same and all(same)):
            return True
    return False


def _other_part(one: int, other: int) -> ValueError:
    return ValueError(
        f"ranks {one} and {other} of process_group hold different parts of the model on meshes of their own, as a "
        "pipeline's stages do, and one's would replace the other's. Give each part an optimizer, a run_id and a "
        "process_group of its own. If they are meant as replicas, load the same model on both"
    )


def check_replicas(ranks: Sequence[Rank]) -> None:
    """Raises ValueError if the first rank's parameters would replace other ones on another rank."""
    first, holders = ranks[0], dict[tuple[object, ...], tuple[int, _Shard]]()
    for number, other in enumerate(ranks):
        if other.shapes != first.shapes or (other.values != first.values and first.is_flat):
            raise ValueError(
                f"ranks 0 and {number} of process_group hold different parts of the model as plain tensors, as under "
                "FSDP1 (FullyShardedDataParallel) or in a pipeline, and one's would replace the other's. Shard with "
                "FSDP2 (fully_shard), or give each part an optimizer and a run_id of its own, with no process_group"
            )
        if [each.whole for each in other.shards] != [each.whole for each in first.shards]:
            raise _other_part(0, number)
        for index, own in enumerate(other.shards):
            holder, theirs = holders.setdefault((index, *own.where), (number, own))
            if theirs.mesh != own.mesh and theirs.values != own.values:
                raise _other_part(holder, number)
    if odd := [number for number, other in enumerate(ranks) if other.values != first.values]:
        logger.warning(
            "The parameters of rank %d of process_group differ from rank 0's, which replace them at the next exchange. "
            "Load the same model on all ranks. That ruins shards, unless they are DTensors (FSDP2)",
            odd[0],
        )
