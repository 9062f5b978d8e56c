"""Which values of a tensor a rank has, and where a run of its flat values meets them. It moves none."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from p2pavg.optim.site.tensors import is_sharded, local_part

Index = tuple[slice, ...]
Shard = tuple[tuple[range, ...], ...]  # for each dimension, the indices that the rank has, in its own order


class Piece(NamedTuple):
    """The values `start:stop` of one parameter, in row-major order."""

    parameter: int
    start: int
    stop: int
    size: int  # of the whole parameter

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.size

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view, unless a tensor that isn't contiguous is cut."""
        return tensor if self.is_whole else tensor.reshape(-1)[self.start : self.stop]


Fragment = Sequence[Piece]


class Overlap(NamedTuple):
    """A box of values that are in both."""

    offset: int  # in the run, of a larger box that is contiguous there,
    outer: tuple[int, ...]  # and its shape
    inner: Index  # in that box
    local: Index  # in the shard

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(each.stop - each.start for each in self.local)

    def in_run(self, values: torch.Tensor) -> torch.Tensor:
        return values.narrow(0, self.offset, math.prod(self.outer)).view(self.outer)[self.inner]


def shard_of(tensor: Any) -> Shard:
    """Raises ValueError if its values aren't simply cut among ranks."""
    if not is_sharded(tensor):
        return tuple((range(size),) for size in tensor.shape)
    if any(each.is_partial() for each in tensor.placements):
        raise ValueError(f"it has the placements {tensor.placements}, and only Shard and Replicate can be averaged")
    indices, mesh = [[range(size)] for size in tensor.shape], tensor.device_mesh
    for number, (each, own) in enumerate(zip(tensor.placements, mesh.get_coordinate() or (), strict=False)):
        if not each.is_replicate():  # a strided one cuts each of several parts, as FSDP2 does tensor parallelism's
            factor = getattr(each, "split_factor", 1)
            parts = (_chunk(indices[each.dim], factor, part) for part in range(factor))
            indices[each.dim] = [run for part in parts for run in _chunk(part, mesh.size(number), own)]
    shard = tuple(map(tuple, indices))
    if [sum(map(len, each)) for each in shard] != list(local := local_part(tensor).shape):
        raise ValueError(f"its shard is {list(local)}, which its placements {tensor.placements} don't explain")
    return shard


def _chunk(runs: Sequence[range], count: int, number: int) -> list[range]:
    """As `torch.chunk` cuts. DTensor's own functions get uneven strided shards wrong in torch 2.9."""
    size, found = -(-sum(map(len, runs)) // count), []
    start = number * size
    for run in runs:
        found.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return list(filter(None, found))


def count_values(shard: Shard) -> int:
    return math.prod(sum(map(len, each)) for each in shard)


def _boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[range, ...]]:
    """The flat values `start:stop`, in their order."""
    if start < stop and not shape:
        yield ()
    elif start < stop:
        row = math.prod(shape[1:])
        first, last = -(-start // row), stop // row
        if start % row:
            head = _boxes(shape[1:], start % row, min(stop - (first - 1) * row, row))
            yield from ((range(first - 1, first), *each) for each in head)
        if first < last:
            yield range(first, last), *map(range, shape[1:])
        if first <= last:
            yield from ((range(last, last + 1), *each) for each in _boxes(shape[1:], 0, stop % row))


def _meet(wanted: range, runs: Sequence[range]) -> Iterator[tuple[slice, slice]]:
    """In `wanted`, and in the runs as they follow each other."""
    before = 0
    for run in runs:
        if (lo := max(wanted.start, run.start)) < (hi := min(wanted.stop, run.stop)):
            yield slice(lo - wanted.start, hi - wanted.start), slice(before + lo - run.start, before + hi - run.start)
        before += len(run)


def overlaps(shape: Sequence[int], start: int, stop: int, shard: Shard) -> Iterator[Overlap]:
    offset = 0
    for box in _boxes(shape, start, stop):
        outer = tuple(map(len, box))
        for pairs in itertools.product(*map(_meet, box, shard)):
            yield Overlap(offset, outer, tuple(each[0] for each in pairs), tuple(each[1] for each in pairs))
        offset += math.prod(outer)
