"""What a round needs to know of a fragment's values, from each rank's part of them.

The ranks' readings in a row are those of a single process, so sites of any layout declare the same.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import xxhash

from p2pavg.allreduce.tensors.torch_bridge import DTYPE_FORMATS
from p2pavg.optim.replica import passes
from p2pavg.optim.replica.spread import Span, Spread
from p2pavg.optim.replica.update_payload import Staged
from p2pavg.optim.site import tensors

SAMPLE_VALUES, FEWEST_VALUES = 8192, 1024  # for the signs: of the model, and of a fragment
Sample = npt.NDArray[np.float64]
_Flat = npt.NDArray[Any]


class Reading(NamedTuple):
    """Of an update."""

    norms: list[float | None]  # None for a NaN or an infinity
    digests: bytes  # of the shared values
    scattered: bytes  # values from all over it
    update: Sample
    shared: Sample  # of the values that it set out from

    @classmethod
    def of_all(cls, parts: Sequence[Reading]) -> Reading:
        norms, digests, scattered, update, shared = zip(*parts, strict=True)
        samples = np.concatenate(update), np.concatenate(shared)
        return cls([*itertools.chain(*norms)], b"".join(digests), b"".join(scattered), *samples)

    @property
    def norm(self) -> float | None:
        finite = [each for each in self.norms if each is not None]
        return min(math.hypot(*finite), tensors.LARGEST_NORM) if len(finite) == len(self.norms) else None

    @property
    def fingerprint(self) -> bytes:
        return xxhash.xxh3_128_digest(self.scattered)

    @property
    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(self.digests)


class Meter:
    """Its methods take the rank's part of each of the fragment's pieces, in host memory."""

    def __init__(self, spread: Spread, rank: int) -> None:
        self._spans = [
            [each for tile in spread.tiles_of(rank) for each in spread.spans(fragment, tile, rank)]
            for fragment in range(len(spread.fragments))
        ]
        # Of each piece, how many values come before the rank's, and how many it has in all.
        self._places = [
            [(own.start - piece.start, piece.stop - piece.start) for piece, own in zip(pieces, cut[rank], strict=True)]
            for pieces, cut in zip(spread.fragments, spread.cuts, strict=True)
        ]

    def subtract(
        self,
        fragment: int,
        shared: Sequence[torch.Tensor],
        launched: Sequence[torch.Tensor],
        update: Sequence[torch.Tensor],
        dtypes: Sequence[torch.dtype],
    ) -> Reading:
        """Write the update of a model with those dtypes, in the same pass that measures it. It may be `launched`.

        A bf16 model set out from the rounded values. Counting the rounding as progress would undo the fp32 state.
        """
        starts, ends, moves = (list(map(_flat, each)) for each in (shared, launched, update))
        formats = [DTYPE_FORMATS[each.to_real()] for each in dtypes]
        pieces = list(zip(map(_real, starts), map(_real, ends), map(_real, moves), formats, strict=True))
        spans = self._spans[fragment]
        if any(each.is_complex for each in dtypes):
            spans = [Span(at, *(each * (1 + dtypes[at].is_complex) for each in bounds)) for at, *bounds in spans]
        squares, digests = passes.engine.subtract(pieces, spans, passes.count_threads(sum(map(len, moves))))
        norms = [
            math.sqrt(each) if each < math.inf else tensors.norm([torch.from_numpy(_real(moves[at])[start:stop])])
            for each, (at, start, stop) in zip(squares, spans, strict=True)
        ]
        scattered = b"".join(
            each[-before % stride :: stride].tobytes()
            for each, (before, size) in zip(moves, self._places[fragment], strict=True)
            for stride in [size // tensors.SAMPLE_VALUES + 1]
        )
        return Reading(norms, digests, scattered, self._sample(fragment, moves), self._sample(fragment, starts))

    def sample(self, fragment: int, values: Sequence[torch.Tensor], staged: Staged = ()) -> Sample:
        """Of those values, or of the mean that is staged for them."""
        return self._sample(fragment, list(map(_flat, values)), staged)

    def _sample(self, fragment: int, values: Sequence[_Flat], staged: Staged = ()) -> Sample:
        """The stride has no small factor, or it might meet only one column of a matrix."""
        places = [
            (_real(each), before * width, size * width)
            for each, (before, size) in zip(values, self._places[fragment], strict=True)
            for width in [1 + (each.dtype.kind == "c")]
        ]
        wanted = max(SAMPLE_VALUES // len(self._places), FEWEST_VALUES)
        stride = -(-sum(size for *_, size in places) // wanted)
        while math.gcd(stride, 2 * 3 * 5 * 7) > 1:
            stride += 1
        parts = [each[-before % stride :: stride] for each, before, _ in places]
        for number, mean in enumerate(staged):
            parts[number] = np.empty_like(parts[number])
            passes.engine.decode(mean, -places[number][1] % stride, stride, parts[number])
        with np.errstate(all="ignore"):  # fp64 may be beyond fp32's range
            return np.concatenate(parts).astype(np.float32).astype(np.float64)


def _flat(tensor: torch.Tensor) -> _Flat:
    """numpy takes a view in a tenth of torch's time."""
    return tensor.numpy().ravel()


def _real(values: _Flat) -> _Flat:
    return values.view(values.real.dtype) if values.dtype.kind == "c" else values
