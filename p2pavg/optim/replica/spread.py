"""Each fragment as the same number of *tiles*, and which of them a rank keeps.

Tiles end where the codecs' blocks do, and don't depend on the number of ranks. So the ranks' encoded parts in a row are
the fragment's wire form, and whatever is measured tile by tile is the same on every site. A rank has the tiles that
`torch.chunk` would give it, which lets a checkpoint be a DTensor with a row for each.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from p2pavg.optim.site.shards import Fragment, Piece

BLOCK_VALUES = 1024  # as in native/kernels/job.h
MOST_TILES = 192  # which most numbers of ranks divide


class Span(NamedTuple):
    """Of a fragment's piece, counted from that piece's start."""

    number: int
    start: int
    stop: int


class Spread:
    def __init__(self, fragments: Sequence[Fragment], ranks: int) -> None:
        self.fragments, self.ranks = fragments, ranks
        sizes = [[piece.stop - piece.start for piece in each] for each in fragments]
        self._blocks = [[0, *itertools.accumulate(-(-size // BLOCK_VALUES) for size in each)] for each in sizes]
        whole = {piece.parameter: -(-piece.size // BLOCK_VALUES) for each in fragments for piece in each}
        self.count = max(1, min(MOST_TILES, sum(whole.values())))  # whatever the fragments
        self._dealt = [0, *itertools.accumulate(each[-1] for each in self._blocks)]
        self.tiles = [self._cut_tiles(number, each) for number, each in enumerate(sizes)]  # of each fragment
        self.cuts = [[self._cut(number, rank) for rank in range(ranks)] for number in range(len(fragments))]

    def tiles_of(self, rank: int) -> range:
        each = -(-self.count // self.ranks)
        return range(self.count)[rank * each : (rank + 1) * each]

    def _value_at(self, fragment: int, number: int, tile: int) -> int:
        """Where in that piece the tile begins, or else the piece's nearer end.

        All the fragments' blocks are dealt to the tiles in turn, which gives each tile its number of them.
        """
        blocks, piece = self._blocks[fragment], self.fragments[fragment][number]
        before, after = (n // self.count * tile + min(n % self.count, tile) for n in self._dealt[fragment:][:2])
        block = after - before
        return min(max(block - blocks[number], 0) * BLOCK_VALUES, piece.stop - piece.start)

    def _cut_tiles(self, fragment: int, sizes: Sequence[int]) -> list[list[Span]]:
        tiles, tile = [list[Span]() for _ in range(self.count)], 0
        for number, size in enumerate(sizes):
            start = 0
            while start < size:
                if start < (stop := self._value_at(fragment, number, tile + 1)):
                    tiles[tile].append(Span(number, start, stop))
                start, tile = stop, tile + (stop < size)
        return tiles

    def _cut(self, fragment: int, rank: int) -> Fragment:
        """The rank's part of every piece, which may be empty."""
        own = self.tiles_of(rank)
        return [
            piece._replace(
                start=piece.start + self._value_at(fragment, number, own.start),
                stop=piece.start + self._value_at(fragment, number, own.stop),
            )
            for number, piece in enumerate(self.fragments[fragment])
        ]

    def spans(self, fragment: int, tile: int, rank: int) -> list[Span]:
        """A tile of that rank's, counted from the starts of its own parts."""
        pieces, own = self.fragments[fragment], self.cuts[fragment][rank]
        return [
            Span(number, start - before, stop - before)
            for number, start, stop in self.tiles[fragment][tile]
            for before in [own[number].start - pieces[number].start]
        ]

    def local(self, rank: int, parameters: int) -> tuple[list[Fragment], list[int]]:
        """The fragments, in flat tensors that have only that rank's values of each parameter, and their sizes."""
        sizes, starts = [0] * parameters, []
        for piece in (piece for cut in self.cuts for piece in cut[rank]):
            starts.append(sizes[piece.parameter])
            sizes[piece.parameter] += piece.stop - piece.start
        at = iter(starts)
        fragments: list[Fragment] = [
            [Piece(index, start := next(at), start + stop - first, sizes[index]) for index, first, stop, _ in cut[rank]]
            for cut in self.cuts
        ]
        return fragments, sizes
