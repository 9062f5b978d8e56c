"""The outer state as rows of bytes, one for each tile. This is a stored format.

A row has a stamp, then the tile's shared values in every fragment, then those of each kind of the optimizer's state in
the order of their names, and then those of the fragment in flight. Each kind has the room of the fullest row. The rest
is zeros, so that the shape is the same for all the usual settings of streaming, and a resume may change them. With
the default outer optimizer, that makes 10.4 bytes a parameter in place of 8.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import xxhash

from p2pavg.averaging.snapshots import bytes_of
from p2pavg.optim.replica.fragments import cut
from p2pavg.optim.replica.outer_step import COUNT
from p2pavg.optim.replica.spread import BLOCK_VALUES, Spread

STAMP_BYTES = 16  # half for the model's shapes and the fragments, and half for the position
USUAL_FRAGMENTS = 64  # at most. Each may cut a block in two
USUAL_FLIGHT = 0.6  # the largest of two fragments or more
State = Mapping[int, Mapping[str, torch.Tensor | None]]  # by parameter. None stands for a tensor that is in the rows


class Contents(NamedTuple):
    """A rank's flat parts, or whole tensors."""

    shared: Sequence[torch.Tensor]
    state: State
    fragment: int
    launched: Sequence[torch.Tensor]  # of that fragment, if it is in flight


class Run(NamedTuple):
    """Values that follow each other in a row, and in a rank's flat part of a parameter. All count bytes."""

    at: int  # among the row's values of one kind
    size: int
    parameter: int
    first: int  # in that part
    fragment: int
    number: int  # of the fragment's piece,
    start: int  # and where it is in the rank's part of that


def kinds_in(state: State) -> list[str]:
    return sorted({name for items in state.values() for name in items if name != COUNT})


def _with(state: State, values: Callable[[int], torch.Tensor | None]) -> State:
    def count(each: object) -> torch.Tensor:
        return torch.as_tensor(each, dtype=torch.float32).to("cpu", copy=True)

    return {
        index: {name: count(each) if name == COUNT else values(index) for name, each in items.items()}
        for index, items in state.items()
    }


def without_values(state: State) -> State:
    return _with(state, lambda _: None)


class Rows:
    """As one rank of so many has them. `forms` have the whole shapes and dtypes of the shared parameters."""

    def __init__(self, forms: Sequence[torch.Tensor], fragments: int, rank: int = 0, ranks: int = 1) -> None:
        self.spread = spread = Spread(cut([each.numel() for each in forms], fragments, through_tensors=True), ranks)
        self._forms, self._rank, self._local = forms, rank, spread.local(rank, len(forms))[0]
        sizes = [
            [sum((stop - start) * forms[pieces[n].parameter].itemsize for n, start, stop in tile) for tile in tiles]
            for pieces, tiles in zip(spread.fragments, spread.tiles, strict=True)
        ]
        self._flight, self._kind = max(map(max, sizes)), max(map(sum, zip(*sizes, strict=True)))
        layout = [(tuple(each.shape), each.dtype) for each in forms], fragments
        self._layout = xxhash.xxh3_64_digest(repr(layout).encode())

    def width(self, kinds: int, *, overlaps: bool) -> int:
        forms, needed = self._forms, self.offset(1 + kinds) + overlaps * self._flight
        block = BLOCK_VALUES * max(each.itemsize for each in forms)
        blocks = sum(-(-each.numel() // BLOCK_VALUES) for each in forms) + USUAL_FRAGMENTS
        whole, count = sum(each.nbytes for each in forms), self.spread.count
        kind, flight = (min(math.ceil(share * blocks / count) * block, whole) for share in (1, USUAL_FLIGHT))
        return max(needed, STAMP_BYTES + (1 + kinds) * kind + flight)

    def offset(self, kind: int) -> int:
        """In a row. The shared values are kind 0."""
        return STAMP_BYTES + kind * self._kind

    def _stamp(self, mark: str) -> torch.Tensor:
        return torch.tensor(list(self._layout + xxhash.xxh3_64_digest(mark.encode())), dtype=torch.uint8, device="cpu")

    def stamp(self, rows: torch.Tensor, mark: str) -> None:
        rows[:, :STAMP_BYTES] = self._stamp(mark)

    def find_fault(self, rows: torch.Tensor, state: State, mark: str, *, is_flying: bool) -> str | None:
        needed = self.offset(1 + len(kinds_in(state))) + is_flying * self._flight
        fits = len(rows) == len(self.spread.tiles_of(self._rank)) and rows.shape[1] >= needed
        if not fits or (differs := rows[:, :STAMP_BYTES] != self._stamp(mark))[:, : STAMP_BYTES // 2].any():
            return "is of another model"
        return "has parts that were saved at different steps" if differs.any() else None

    def runs(self, tile: int) -> Iterator[Run]:
        at = 0
        for fragment, pieces in enumerate(self._local):
            for number, start, stop in self.spread.spans(fragment, tile, self._rank):
                index, width = pieces[number].parameter, self._forms[pieces[number].parameter].itemsize
                first, size = (pieces[number].start + start) * width, (stop - start) * width
                yield Run(at, size, index, first, fragment, number, start * width)
                at += size

    def fold(self, rows: torch.Tensor, contents: Contents) -> None:
        for row, values in self._pairs(rows, contents):
            row[:] = values

    def unfold(
        self, rows: torch.Tensor, like: Sequence[torch.Tensor], state: State, fragment: int, *, is_flying: bool
    ) -> Contents:
        """Into new tensors, with the shapes of those that are `like` the rank's shared values."""

        def empty(index: int) -> torch.Tensor:
            return torch.empty(like[index].shape, dtype=like[index].dtype, device="cpu")

        shared = list(map(empty, range(len(like))))
        launched = [torch.empty_like(each.of(shared[each.parameter])) for each in self._local[fragment] if is_flying]
        contents = Contents(shared, _with(state, empty), fragment, launched)
        for row, values in self._pairs(rows.contiguous(), contents):
            values[:] = row
        return contents

    def _pairs(self, rows: torch.Tensor, contents: Contents) -> Iterator[tuple[memoryview, memoryview]]:
        state, indices = contents.state, range(len(self._forms))
        kinds = [contents.shared, *([state.get(i, {}).get(name) for i in indices] for name in kinds_in(state))]
        memory = [[None if each is None else bytes_of(each) for each in kind] for kind in kinds]
        launched = list(map(bytes_of, contents.launched))
        for tile, row in zip(self.spread.tiles_of(self._rank), map(bytes_of, rows), strict=True):
            flight = row[self.offset(len(kinds)) :]
            for run in self.runs(tile):
                for number, kind in enumerate(memory):
                    if (values := kind[run.parameter]) is not None:
                        yield row[self.offset(number) + run.at :][: run.size], values[run.first :][: run.size]
                if launched and run.fragment == contents.fragment:
                    yield flight[: run.size], launched[run.number][run.start :][: run.size]
                    flight = flight[run.size :]
