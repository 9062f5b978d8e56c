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
from p2pavg.optim.sharded.rows import Contents, Rows, State, kinds_in, without_values
from p2pavg.optim.sharded.store import form
from p2pavg.optim.site.mover import wide
from p2pavg.optim.site.site import Site
from p2pavg.optim.site.tensors import are_finite, is_sharded, local_part, tensors_in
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


def _explain_part(record: SavedPosition) -> str:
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
    forms = [form(each.shape, wide(each.dtype)) for each in site.parameters]
    layout = _lay_out(forms, cadence.fragments, cadence.overlap)
    shape = layout.spread.count, layout.width(count_kinds(replica.optimizer))
    return {SHARDS: torch.from_numpy(np.zeros(shape, np.uint8))}


def put_together(
    replica: Replica, shards: Any, saved: Mapping[str, Any], record: SavedPosition
) -> tuple[dict[Any, Any], Sequence[torch.Tensor], Sequence[torch.Tensor]]:
    """For a replica that is cut otherwise: the whole state, shared values and fragment in flight. Raises ValueError."""
    if not is_whole(shards):
        raise ValueError(f"this checkpoint {_explain_part(record)}")
    layout, state = _lay_out(replica.forms, len(record.landed), record.overlap_steps), _by_index(replica, saved)
    if fault := layout.find_fault(0, rows := local_part(shards).cpu(), state, _mark(record)):
        raise ValueError(f"this checkpoint {fault}")
    whole = layout.unfold(0, rows, replica.forms, state, record.fragment, is_flying=bool(record.launched))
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
        state = _present(_by_index(replica, saved))
        own = loaded.contents if loaded else replica.contents(state, record.fragment, is_flying=bool(record.launched))
        kinds = max(count_kinds(replica.optimizer), len(kinds_in(own.state)))
        saved[SHARDS], saved["state"] = self._make(replica.rows.width(kinds)), {}
        if own.shared and (loaded or replica.has_values):
            replica.rows.fold(self._site.rank, local_part(saved[SHARDS]), own, _mark(record))
            record.has_tensors, saved["state"] = True, _by_key(replica, groups, without_values(own.state))
        return None

    def _make(self, width: int) -> torch.Tensor:
        """In host memory whatever the mesh's device, as FSDP2's offloaded shards are."""
        from torch.distributed.tensor import DTensor, Shard

        spread = self._replica.spread
        shape = torch.Size([spread.count, width])
        own = torch.empty(len(spread.tiles_of(self._site.rank)), width, dtype=torch.uint8, device="meta")
        meta = DTensor.from_local(own, self._mesh, [Shard(0)], shape=shape, stride=(width, 1))
        return torch.zeros_like(meta, device="cpu")

    def fits(self, record: SavedPosition) -> bool:
        replica = self._replica
        return (len(record.landed), record.overlap_steps > 0) == (len(replica.fragments), replica.rows.overlaps)

    def read_whole(
        self, saved: Mapping[str, Any], fragment: int, shared: Sequence[torch.Tensor], launched: Sequence[torch.Tensor]
    ) -> Loaded:
        return Loaded(Contents(shared, _present(_by_index(self._replica, saved)), fragment, launched))

    def read_own(self, shards: Any, saved: Mapping[str, Any], record: SavedPosition) -> Loaded:
        """The faults of one rank's file are for all to raise, later."""
        replica, rank, mark = self._replica, self._site.rank, _mark(record)
        state, rows, fault = _by_index(replica, saved), local_part(_check(shards)), None
        if not self.fits(record):
            fault = _explain_part(record)
        elif is_whole(shards) and len(rows) == replica.spread.count:
            rows = rows[(own := replica.spread.tiles_of(rank)).start : own.stop]
        elif is_sharded(shards) and [(mesh := shards.device_mesh).size(), *mesh.get_coordinate()] != [
            self._site.size,
            rank,
        ]:
            fault = "is another rank's"
        if fault := fault or replica.rows.find_fault(rank, rows := rows.cpu(), state, mark):
            return Loaded(Contents((), {}, 0, ()), mark, fault)
        contents = replica.rows.unfold(
            rank, rows, replica.shared, state, record.fragment, is_flying=bool(record.launched)
        )
        is_finite = are_finite(tensors_in([contents.shared, contents.state]))
        return Loaded(contents, mark, None if is_finite else "has a NaN or an infinity in its outer state")
