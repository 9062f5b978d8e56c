"""The outer state as rows of bytes, one for each tile. This is a stored format.

A row has a stamp, then room for the fragment in flight if the run overlaps, then the tile's shared values in every
fragment, and then those of each kind of the optimizer's state, in the order of their names. The rest is zeros.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import xxhash

from p2pavg.averaging.snapshots import bytes_of
from p2pavg.optim.replica.outer_step import COUNT
from p2pavg.optim.replica.spread import Spread

STAMP_BYTES = 16  # half for the model's shapes and the fragments, and half for the position
State = Mapping[int, Mapping[str, torch.Tensor | None]]  # by parameter. None stands for a tensor that is in the rows


class Contents(NamedTuple):
    """A rank's flat parts."""

    shared: Sequence[torch.Tensor]
    state: State
    fragment: int
    launched: Sequence[torch.Tensor]  # of that fragment, if it is in flight


def kinds_in(state: State) -> list[str]:
    return sorted({name for items in state.values() for name in items if name != COUNT})


class Rows:
    def __init__(self, spread: Spread, forms: Sequence[torch.Tensor], *, overlaps: bool) -> None:
        self.spread, self._forms, self.overlaps = spread, forms, overlaps
        sizes = [
            [sum((stop - start) * forms[pieces[n].parameter].itemsize for n, start, stop in tile) for tile in tiles]
            for pieces, tiles in zip(spread.fragments, spread.tiles, strict=True)
        ]
        self._launched, self._values = overlaps * max(map(max, sizes)), max(map(sum, zip(*sizes, strict=True)))
        layout = [(tuple(each.shape), each.dtype) for each in forms], len(spread.fragments), overlaps
        self._layout = xxhash.xxh3_64_digest(repr(layout).encode())

    def width(self, kinds: int) -> int:
        return STAMP_BYTES + self._launched + (1 + kinds) * self._values

    def _stamp(self, mark: str) -> torch.Tensor:
        stamp = self._layout + xxhash.xxh3_64_digest(mark.encode())
        return torch.tensor(list(stamp), dtype=torch.uint8, device="cpu")

    def find_fault(self, rank: int, rows: torch.Tensor, state: State, mark: str) -> str | None:
        half = STAMP_BYTES // 2
        fits = len(rows) == len(self.spread.tiles_of(rank)) and rows.shape[1] >= self.width(len(kinds_in(state)))
        if not fits or (rows[:, :half] != self._stamp(mark)[:half]).any():
            return "is of another model"
        return (
            "has parts that were saved at different steps"
            if (rows[:, :STAMP_BYTES] != self._stamp(mark)).any()
            else None
        )

    def fold(self, rank: int, rows: torch.Tensor, contents: Contents, mark: str) -> None:
        rows[:, :STAMP_BYTES] = self._stamp(mark)
        for row, values in self._pairs(rank, rows, contents):
            row[:] = values

    def unfold(
        self,
        rank: int,
        rows: torch.Tensor,
        like: Sequence[torch.Tensor],
        state: State,
        fragment: int,
        *,
        is_flying: bool,
    ) -> Contents:
        """Into new tensors, with the shapes of those that are `like` the rank's shared values."""

        def empty(index: int) -> torch.Tensor:
            return torch.empty(like[index].shape, dtype=like[index].dtype, device="cpu")

        shared = list(map(empty, range(len(like))))
        pieces = self.spread.local(rank, len(like))[0][fragment] if is_flying else ()
        launched = [torch.empty_like(piece.of(shared[piece.parameter])) for piece in pieces]
        contents = Contents(shared, _with(state, empty), fragment, launched)
        for row, values in self._pairs(rank, rows.contiguous(), contents):
            values[:] = row
        return contents

    def _pairs(self, rank: int, rows: torch.Tensor, contents: Contents) -> Iterator[tuple[memoryview, memoryview]]:
        spread, state = self.spread, contents.state
        fragments, sizes = spread.local(rank, len(self._forms))
        kinds = [[state.get(index, {}).get(name) for index in range(len(sizes))] for name in kinds_in(state)]
        memory = [[None if each is None else bytes_of(each) for each in kind] for kind in (contents.shared, *kinds)]
        launched = list(map(bytes_of, contents.launched))
        for tile, row in zip(spread.tiles_of(rank), map(bytes_of, rows), strict=True):
            at, flying = STAMP_BYTES + self._launched, STAMP_BYTES
            for fragment, pieces in enumerate(fragments):
                for number, start, stop in spread.spans(fragment, tile, rank):
                    index, width = pieces[number].parameter, self._forms[pieces[number].parameter].itemsize
                    first, size = (pieces[number].start + start) * width, (stop - start) * width
                    for slot, kind in enumerate(memory):
                        if (values := kind[index]) is not None:
                            yield row[at + slot * self._values :][:size], values[first:][:size]
                    at += size
                    if launched and fragment == contents.fragment:
                        yield row[flying:][:size], launched[number][start * width :][:size]
                        flying += size


def _with(state: State, values: Callable[[int], torch.Tensor | None]) -> State:
    def count(each: object) -> torch.Tensor:
        return torch.as_tensor(each, dtype=torch.float32).to("cpu", copy=True)

    return {
        index: {name: count(each) if name == COUNT else values(index) for name, each in items.items()}
        for index, items in state.items()
    }


def without_values(state: State) -> State:
    return _with(state, lambda _: None)
