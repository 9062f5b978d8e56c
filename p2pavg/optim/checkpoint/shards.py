"""A sharded site's outer state in a checkpoint: one DTensor of bytes, whose rows `p2pavg.optim.sharded.rows` describes.

Its shape doesn't depend on the number of ranks, so `torch.distributed.checkpoint` loads it at another, and torch can
put it together. The optimizer's own "state" has the counts, and None for each tensor that is in the rows.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from p2pavg.optim.checkpoint.formats import SavedPosition
from p2pavg.optim.replica import optimizer_state
from p2pavg.optim.replica.outer_step import count_kinds, is_elementwise
from p2pavg.optim.replica.replica import Replica
from p2pavg.optim.sharded.replica import Loaded, Recut, ShardedReplica
from p2pavg.optim.sharded.rows import Contents, Rows, State, kinds_in, without_values
from p2pavg.optim.sharded.store import form
from p2pavg.optim.site.site import Site
from p2pavg.optim.site.tensors import are_finite, is_sharded, local_part, tensors_in, wide
from p2pavg.run.position import Cadence

SHARDS = "p2pavg_shards"


def _mark(record: SavedPosition) -> str:
    return f"{record.head} {record.global_step} {bool(record.launched)}"


def _indices(replica: Replica, groups: Sequence[Mapping[str, Any]]) -> dict[Any, int]:
    """Of the parameters, by their keys in a `state_dict` with those groups."""
    numbers = {id(each): index for index, each in enumerate(replica.shared)}
    return {key: numbers[id(each)] for key, each in optimizer_state.owners_of(replica.optimizer, groups).items()}


def _by_index(replica: Replica, saved: Mapping[str, Any]) -> State:
    return {
        index: saved["state"][key]
        for key, index in _indices(replica, saved["param_groups"]).items()
        if key in saved["state"]
    }


def _by_key(replica: Replica, groups: Sequence[Mapping[str, Any]], state: State) -> dict[Any, Any]:
    return {key: state[index] for key, index in _indices(replica, groups).items() if index in state}


def _present(state: State) -> State:
    return {index: {name: each for name, each in items.items() if each is not None} for index, items in state.items()}


def _check(shards: object) -> torch.Tensor:
    if not (isinstance(shards, torch.Tensor) and shards.dtype == torch.uint8 and shards.dim() == 2):
        raise ValueError(f"this checkpoint's {SHARDS!r} is damaged")
    return shards


def _is_whole(shards: Any) -> bool:
    return bool(local_part(_check(shards)).shape == shards.shape)


def _made_at(shards: Any) -> list[int]:
    """The number of ranks, and the rank."""
    return [shards.device_mesh.size(), *shards.device_mesh.get_coordinate()]


def make_room(site: Site, replica: Replica, cadence: Cadence) -> dict[str, torch.Tensor]:
    """For a site that isn't sharded to load one's checkpoint into. Its pages cost nothing until they are written."""
    if not is_elementwise(replica.optimizer):
        return {}
    layout = Rows([form(each.shape, wide(each.dtype)) for each in site.parameters], cadence.fragments)
    shape = layout.spread.count, layout.width(count_kinds(replica.optimizer), overlaps=cadence.overlap > 0)
    return {SHARDS: torch.from_numpy(np.zeros(shape, np.uint8))}


def put_together(
    replica: Replica, shards: Any, saved: Mapping[str, Any], record: SavedPosition
) -> tuple[dict[Any, Any], Sequence[torch.Tensor], Sequence[torch.Tensor]]:
    """For one that isn't sharded: the whole state, shared values and fragment in flight. Raises ValueError."""
    if not _is_whole(shards):
        raise ValueError(
            "this checkpoint has only one rank's part of the outer state. To load it without sharding, save it with "
            "torch.distributed.checkpoint"
        )
    layout, state = Rows(replica.forms, record.rows_fragments or 1), _by_index(replica, saved)
    rows, is_flying = local_part(shards).cpu(), bool(record.launched)
    if fault := layout.find_fault(rows, state, _mark(record), is_flying=is_flying):
        raise ValueError(f"this checkpoint {fault}")
    whole = layout.unfold(rows, replica.forms, state, record.fragment, is_flying=is_flying)
    return _by_key(replica, saved["param_groups"], whole.state), whole.shared, whole.launched


class Shards:
    """One rank's side."""

    def __init__(self, replica: ShardedReplica) -> None:
        self._site, self._replica, self._mesh = replica.site, replica, replica.site.group.mesh()

    def save(self, saved: dict[str, Any], record: SavedPosition) -> Contents | None:
        """Put the rows in. But whole tensors that it has loaded stay so until the next call, and are returned."""
        replica, loaded, groups = self._replica, self._replica.loaded, saved["param_groups"]
        if loaded and loaded.mark is None and (record.root is not None or loaded.contents.state):
            saved["state"] = _by_key(replica, groups, loaded.contents.state)
            return loaded.contents
        state, layout, recut = _present(_by_index(replica, saved)), replica.rows, loaded and loaded.recut
        own = loaded.contents if loaded else replica.contents(state, record.fragment, is_flying=bool(record.launched))
        kinds = max(count_kinds(replica.optimizer), len(kinds_in(own.state)))
        width = recut.rows.shape[1] if recut else layout.width(kinds, overlaps=record.overlap_steps > 0)
        saved[SHARDS], saved["state"] = self.make(width), {}
        if recut:
            local_part(saved[SHARDS]).copy_(recut.rows)
            layout = Rows(replica.forms, recut.fragments)
        elif own.shared and (loaded or replica.has_values):
            layout.fold(local_part(saved[SHARDS]), own)
        else:
            return None
        layout.stamp(local_part(saved[SHARDS]), _mark(record))
        record.has_tensors, record.rows_fragments = True, len(layout.spread.fragments)
        saved["state"] = _by_key(replica, groups, without_values(own.state))
        return None

    def make(self, width: int) -> torch.Tensor:
        """In host memory whatever the mesh's device, as FSDP2's offloaded shards are."""
        from torch.distributed.tensor import DTensor, Shard

        spread = self._replica.spread
        shape = torch.Size([spread.count, width])
        own = torch.empty(len(spread.tiles_of(self._site.rank)), width, dtype=torch.uint8, device="meta")
        meta = DTensor.from_local(own, self._mesh, [Shard(0)], shape=shape, stride=(width, 1))
        return torch.zeros_like(meta, device="cpu")

    def read_whole(
        self, saved: Mapping[str, Any], fragment: int, shared: Sequence[torch.Tensor], launched: Sequence[torch.Tensor]
    ) -> Loaded:
        return Loaded(Contents(shared, _present(_by_index(self._replica, saved)), fragment, launched))

    def read_own(self, shards: Any, saved: Mapping[str, Any], record: SavedPosition) -> Loaded:
        """The faults of one rank's file are for all to raise, later."""
        replica, site, mark, is_flying = self._replica, self._site, _mark(record), bool(record.launched)
        state, rows, fault = _by_index(replica, saved), local_part(_check(shards)), None
        if _is_whole(shards) and len(rows) == replica.spread.count:
            rows = rows[(own := replica.spread.tiles_of(site.rank)).start : own.stop]
        elif is_sharded(shards) and _made_at(shards) != [site.size, site.rank]:
            fault = "is another rank's"
        layout = Rows(replica.forms, fragments := record.rows_fragments or 1, site.rank, site.size)
        if fault := fault or layout.find_fault(rows := rows.cpu(), state, mark, is_flying=is_flying):
            return Loaded(Contents((), {}, 0, ()), mark, fault)
        if fragments != len(replica.fragments):
            recut = Recut(rows.clone(memory_format=torch.contiguous_format), fragments)
            return Loaded(Contents((), without_values(state), 0, ()), mark, recut=recut)
        contents = layout.unfold(rows, replica.shared, state, record.fragment, is_flying=is_flying)
        is_finite = are_finite(tensors_in([contents.shared, contents.state]))
        return Loaded(contents, mark, None if is_finite else "has a NaN or an infinity in its outer state")
