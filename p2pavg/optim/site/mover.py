"""Moves values between the model's own shards and runs of flat values in host memory, by all-to-alls.

A *cut* says which runs each rank has. Every rank calls these methods with the same one, on its trainer's thread. Each
all-to-all carries a bounded number of each rank's flat values, so nothing is ever put together whole.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from p2pavg.optim.site.copier import Copier, scratch
from p2pavg.optim.site.group import Group
from p2pavg.optim.site.shards import Fragment, Overlap, Piece, Shard, overlaps
from p2pavg.optim.site.tensors import local_part, wide

BATCH_VALUES = 1 << 20
CUDA_BATCH_VALUES = 1 << 22  # where a launch costs more than its bytes
ALIGNMENT = 16  # bytes, which suits every dtype
Cut = Sequence[Fragment]


class Held(NamedTuple):
    """A tensor of the model."""

    tensor: torch.Tensor
    shards: Sequence[Shard]  # each rank's


class _Run(NamedTuple):
    piece: Piece
    number: int  # of the rank's piece that it is part of,
    offset: int  # and where


class _Transfer(NamedTuple):
    run: _Run
    overlap: Overlap
    dtype: torch.dtype


def blend(new: torch.Tensor, own: torch.Tensor, keep: float) -> torch.Tensor:
    """Each operation rounds by itself, so the bits don't depend on strides, as `lerp`'s do."""
    return (own.to(new.dtype) - new).mul_(keep).add_(new)


def _batches(pieces: Fragment, limit: int) -> Iterator[list[_Run]]:
    batch, room = list[_Run](), limit
    for number, piece in enumerate(pieces):
        start = piece.start
        while start < piece.stop:
            stop = min(piece.stop, start + room)
            batch.append(_Run(piece._replace(start=start, stop=stop), number, start - piece.start))
            start, room = stop, room - (stop - start)
            if not room:
                yield batch
                batch, room = [], limit
    if batch:
        yield batch


def _part(run: _Run, values: Sequence[torch.Tensor]) -> torch.Tensor:
    return values[run.number].reshape(-1).narrow(0, run.offset, run.piece.stop - run.piece.start)


class Mover:
    def __init__(self, group: Group, copier: Copier) -> None:
        self._group, self._copier, self._ranks = group, copier, range(len(group.ranks))

    def pull(self, model: Sequence[Held], cut: Cut, into: Sequence[torch.Tensor]) -> None:
        """From the model. Of ranks that have the same shard, the first gives it. `into` must be contiguous."""
        rank, device = self._group.rank, self._group.device

        def transfers(runs: Sequence[_Run], holder: int) -> list[_Transfer]:
            given = [run for run in runs if (all_ := model[run.piece.parameter].shards).index(all_[holder]) == holder]
            return _transfers(model, given, holder, lambda dtype: dtype)

        for batch in self._batches(cut):
            sent, expected = [transfers(runs, rank) for runs in batch], [transfers(batch[rank], r) for r in self._ranks]
            targets = {run: _part(run, into) for run in batch[rank]}
            if device.type != "cpu":
                targets = {run: torch.empty_like(each, device=device) for run, each in targets.items()}
            for each, values in self._exchange(sent, expected, lambda each: _in_model(model, each)):
                each.overlap.in_run(targets[each.run]).copy_(values)
            for run in targets if device.type != "cpu" else ():
                self._copier.copy_out(targets[run], _part(run, into))

    def push(self, model: Sequence[Held], cut: Cut, values: Sequence[torch.Tensor], keep: float) -> None:
        """Into the model, which keeps the share `keep` of its own."""
        rank, travels_as = self._group.rank, wide if keep else lambda dtype: dtype
        for batch in self._batches(cut):
            sent = [_transfers(model, batch[rank], holder, travels_as) for holder in self._ranks]
            expected = [_transfers(model, runs, rank, travels_as) for runs in batch]
            own = {run: self._copier.bring(_part(run, values), self._group.device) for run in batch[rank]}
            for each, new in self._exchange(sent, expected, lambda each, own=own: each.overlap.in_run(own[each.run])):  # type: ignore[misc]
                old = _in_model(model, each)
                old.copy_(blend(new.to(old.device), old, keep) if keep else new)

    def _batches(self, cut: Cut) -> Iterator[Sequence[Sequence[_Run]]]:
        limit = BATCH_VALUES if self._group.device.type == "cpu" else CUDA_BATCH_VALUES
        return itertools.zip_longest(*(_batches(each, limit) for each in cut), fillvalue=())

    def _exchange(
        self,
        sent: Sequence[Sequence[_Transfer]],
        expected: Sequence[Sequence[_Transfer]],
        source: Callable[[_Transfer], torch.Tensor],
    ) -> list[tuple[_Transfer, torch.Tensor]]:
        outgoing, sizes, places = self._lay_out(sent)
        for each, place in places:
            place.copy_(source(each))
        incoming, expected_sizes, places = self._lay_out(expected)
        self._group.exchange(outgoing, sizes, incoming, expected_sizes)
        return places

    def _lay_out(
        self, transfers: Sequence[Sequence[_Transfer]]
    ) -> tuple[torch.Tensor, list[int], list[tuple[_Transfer, torch.Tensor]]]:
        """A buffer, its number of bytes for each rank, and each transfer's place in it."""
        sizes = [sum(map(_room, each)) for each in transfers]
        size, device = sum(sizes), self._group.device
        on_host = size and device.type == "cpu"
        buffer = torch.from_numpy(scratch(size)) if on_host else torch.empty(size, dtype=torch.uint8, device=device)
        flat = list(itertools.chain(*transfers))
        places = [
            (each, room.view(each.dtype)[: math.prod(each.overlap.shape)].view(each.overlap.shape))
            for each, room in zip(flat, buffer.split_with_sizes(list(map(_room, flat))), strict=True)
        ]
        return buffer, sizes, places


def _room(transfer: _Transfer) -> int:
    size = math.prod(transfer.overlap.shape) * transfer.dtype.itemsize
    return size + -size % ALIGNMENT


def _transfers(
    model: Sequence[Held], runs: Sequence[_Run], holder: int, travels_as: Callable[[torch.dtype], torch.dtype]
) -> list[_Transfer]:
    return [
        _Transfer(run, each, travels_as(tensor.dtype))
        for run in runs
        for tensor, shards in [model[run.piece.parameter]]
        for each in overlaps(tensor.shape, run.piece.start, run.piece.stop, shards[holder])
    ]


def _in_model(model: Sequence[Held], transfer: _Transfer) -> torch.Tensor:
    return local_part(model[transfer.run.piece.parameter].tensor)[transfer.overlap.local]
