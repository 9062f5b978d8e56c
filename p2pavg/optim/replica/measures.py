"""What a round needs to know of a fragment's values, from each rank's part of them.

The ranks' readings in a row are those of a single process, so sites of any layout declare the same.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import xxhash

from p2pavg.averaging.snapshots import bytes_of
from p2pavg.optim.replica.spread import Spread
from p2pavg.optim.site import tensors
from p2pavg.optim.site.tensors import as_real

SAMPLE_VALUES, FEWEST_VALUES = 8192, 1024  # for the signs: of the model, and of a fragment
Sample = npt.NDArray[np.float64]


class Reading(NamedTuple):
    """Of an update."""

    norms: list[float | None]  # None for a NaN or an infinity
    scattered: bytes  # values from all over it
    update: Sample
    shared: Sample  # of the values that it set out from

    @classmethod
    def of_all(cls, parts: Sequence[Reading]) -> Reading:
        norms, scattered, update, shared = zip(*parts, strict=True)
        return cls([*itertools.chain(*norms)], b"".join(scattered), np.concatenate(update), np.concatenate(shared))

    @property
    def norm(self) -> float | None:
        finite = [each for each in self.norms if each is not None]
        return min(math.hypot(*finite), tensors.LARGEST_NORM) if len(finite) == len(self.norms) else None

    @property
    def fingerprint(self) -> bytes:
        return xxhash.xxh3_128_digest(self.scattered)


class Meter:
    """Its methods take the rank's part of each of the fragment's pieces, in host memory."""

    def __init__(self, spread: Spread, rank: int) -> None:
        self._spread, self._rank = spread, rank
        self._spans = [
            [each for tile in spread.tiles_of(rank) for each in spread.spans(fragment, tile, rank)]
            for fragment in range(len(spread.fragments))
        ]

    def read(self, fragment: int, update: Sequence[torch.Tensor], shared: Sequence[torch.Tensor]) -> Reading:
        flat = [each.reshape(-1) for each in update]
        norms = [tensors.norm([flat[number][start:stop]]) for number, start, stop in self._spans[fragment]]
        scattered = b"".join(
            bytes_of(each[-before % stride :: stride].clone(memory_format=torch.contiguous_format))
            for each, (before, size) in zip(flat, self._places(fragment), strict=True)
            for stride in [size // tensors.SAMPLE_VALUES + 1]
        )
        return Reading(norms, scattered, self.sample(fragment, update), self.sample(fragment, shared))

    def _places(self, fragment: int) -> Iterator[tuple[int, int]]:
        """Of each piece, how many values come before the rank's, and how many it has in all."""
        pairs = zip(self._spread.fragments[fragment], self._spread.cuts[fragment][self._rank], strict=True)
        return ((own.start - piece.start, piece.stop - piece.start) for piece, own in pairs)

    def sample(self, fragment: int, values: Sequence[torch.Tensor]) -> Sample:
        """The stride has no small factor, or it might meet only one column of a matrix."""
        places = [
            (as_real(each).reshape(-1), before * (1 + each.is_complex()), size * (1 + each.is_complex()))
            for each, (before, size) in zip(values, self._places(fragment), strict=True)
        ]
        wanted = max(SAMPLE_VALUES // len(self._spread.fragments), FEWEST_VALUES)
        stride = -(-sum(size for *_, size in places) // wanted)
        while math.gcd(stride, 2 * 3 * 5 * 7) > 1:
            stride += 1
        parts = [each[-before % stride :: stride].float() for each, before, _ in places]
        sample: Sample = torch.cat(parts).double().numpy()
        return sample

    def digests(self, fragment: int, values: Sequence[torch.Tensor]) -> bytes:
        memory = [(bytes_of(each.contiguous()), each.itemsize) for each in values]
        return b"".join(
            xxhash.xxh3_128_digest(view[start * width : stop * width])
            for number, start, stop in self._spans[fragment]
            for view, width in [memory[number]]
        )
