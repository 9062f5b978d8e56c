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
from p2pavg.optim.replica.fragments import cut
from p2pavg.optim.replica.outer_step import count_kinds, is_elementwise
from p2pavg.optim.replica.replica import Replica
from p2pavg.optim.replica.spread import Spread
from p2pavg.optim.sharded.replica import Loaded, ShardedReplica
from p2pavg.optim.sharded.rows import Contents, Rows, State, empty_like, without_values
from p2pavg.optim.sharded.store import form
from p2pavg.optim.site.mover import wide
from p2pavg.optim.site.site import Site
from p2pavg.optim.site.tensors import is_sharded, local_part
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


def is_whole(shards: Any) -> bool:
    return bool(local_part(_check(shards)).shape == shards.shape)


def explain_part(record: SavedPosition) -> str:
    return (
        "has only one rank's part of the outer state, which a sharded site loads with "
        f"num_fragments={len(record.landed)} and overlap_steps={record.overlap_steps}. For any other use, put it "
        "together with get_state_dict's full_state_dict=True, or with dcp_to_torch_save"
    )


def _lay_out(forms: Sequence[torch.Tensor], fragments: int, overlap: int) -> Rows:
    spread = Spread(cut([each.numel() for each in forms], fragments, through_tensors=True), 1)
    return Rows(spread, forms, overlaps=overlap > 0)


def make_room(site: Site, replica: Replica, cadence: Cadence) -> dict[str, torch.Tensor]:
    """For a site that isn't sharded to load one's checkpoint into. Its pages cost nothing until they are written."""
    if not is_elementwise(replica.optimizer):
        return {}
    layout = _lay_out(
        [form(each.shape, wide(each.dtype)) for each in site.parameters], cadence.fragments, cadence.overlap
    )
    return {
        SHARDS: torch.from_numpy(
            np.zeros((layout.spread.count, layout.width(count_kinds(replica.optimizer))), np.uint8)
        )
    }


def put_together(
    replica: Replica, shards: Any, saved: Mapping[str, Any], record: SavedPosition
) -> tuple[dict[Any, Any], list[torch.Tensor], list[torch.Tensor]]:
    """For a replica that is cut otherwise: the whole state, shared values and fragment in flight. Raises ValueError."""
    forms, rows = replica.forms, local_part(_check(shards)).cpu().contiguous()
    layout, state = _lay_out(forms, len(record.landed), record.overlap_steps), _by_index(replica, saved)
    if fault := layout.find_fault(0, rows, state, _mark(record)):
        raise ValueError(f"this checkpoint {fault}")
    shared = [torch.empty(each.shape, dtype=each.dtype, device="cpu") for each in forms]
    pieces = layout.spread.fragments[record.fragment] if record.launched else ()
    launched = [torch.empty_like(piece.of(shared[piece.parameter])) for piece in pieces]
    state = empty_like(state, shared)
    layout.unfold(0, rows, Contents(shared, state, record.fragment, launched))
    return _by_key(replica, saved["param_groups"], state), shared, launched


class Shards:
    """One rank's side."""

    def __init__(self, replica: ShardedReplica) -> None:
        self._site, self._replica, self._mesh = replica.site, replica, replica.site.group.mesh()

    def save(
        self, saved: dict[str, Any], record: SavedPosition
    ) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]:
        """Put the rows in. But whole tensors that it has loaded stay so until the next call, and are returned."""
        replica, rank, loaded = self._replica, self._site.rank, self._replica.loaded
        if loaded and loaded.rows is None and (record.root is not None or loaded.state):
            saved["state"] = _by_key(replica, saved["param_groups"], loaded.state)
            return loaded.shared, loaded.launched
        given = loaded.rows if loaded else None
        width = replica.rows.width(count_kinds(replica.optimizer)) if given is None else given.shape[1]
        saved[SHARDS] = self._make(width)
        rows, state = local_part(saved[SHARDS]), loaded.state if loaded else _present(_by_index(replica, saved))
        if given is not None and not (loaded and loaded.fault):
            rows.copy_(given)
        elif replica.has_values and not loaded:
            replica.rows.fold(rank, rows, replica.contents(state, record.fragment, is_flying=bool(record.launched)))
        else:
            saved["state"] = {}
            return (), ()
        replica.rows.stamp(rows, _mark(record))
        record.has_tensors, saved["state"] = True, _by_key(replica, saved["param_groups"], without_values(state))
        return (), ()

    def _make(self, width: int) -> torch.Tensor:
        """In host memory whatever the mesh's device, as FSDP2's offloaded shards are."""
        from torch.distributed.tensor import DTensor, Shard

        spread = self._replica.spread
        own = torch.empty(len(spread.tiles_of(self._site.rank)), width, dtype=torch.uint8, device="meta")
        meta = DTensor.from_local(
            own, self._mesh, [Shard(0)], shape=torch.Size([spread.count, width]), stride=(width, 1)
        )
        return torch.zeros_like(meta, device="cpu")

    def fits(self, record: SavedPosition) -> bool:
        return (len(record.landed), record.overlap_steps > 0) == (
            len(self._replica.fragments),
            self._replica.rows.overlaps,
        )

    def read(self, shards: Any, saved: Mapping[str, Any], record: SavedPosition) -> Loaded:
        """The faults of one rank's file are for all to raise, later. The first rank has checked any whole tensors."""
        replica, state = self._replica, _by_index(self._replica, saved)
        state = _present(state) if shards is None else without_values(state)
        loaded = Loaded(state, _mark(record), record.fragment, is_flying=bool(record.launched))
        if shards is None:
            return loaded
        own, rows, fault = replica.spread.tiles_of(self._site.rank), local_part(_check(shards)), None
        if not self.fits(record):
            fault = explain_part(record)
        elif is_whole(shards):
            rows = rows[own.start : own.stop] if len(rows) == replica.spread.count else rows
        elif is_sharded(shards) and (shards.device_mesh.size(), *shards.device_mesh.get_coordinate()) != (
            self._site.size,
            self._site.rank,
        ):
            fault = "is another rank's"
        rows = rows.to("cpu", copy=True).contiguous()
        return loaded._replace(
            rows=rows, fault=fault or replica.rows.find_fault(self._site.rank, rows, state, _mark(record))
        )
