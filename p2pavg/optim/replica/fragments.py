"""The trainable values as fragments of about equal size, the same on every peer."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Sequence

import torch

from p2pavg.optim.site.copier import pinned_empty
from p2pavg.optim.site.shards import Fragment, Piece

SNAP = 0.1  # of a fragment: a cut this near to the end of a tensor moves there
ALIGNMENT = 16  # values


def whole(sizes: Sequence[int]) -> Fragment:
    return [Piece(index, 0, size, size) for index, size in enumerate(sizes)]


def cut(sizes: Sequence[int], count: int, *, through_tensors: bool) -> list[Fragment]:
    """Raises ValueError if there isn't something for each fragment."""
    if count == 1:
        return [whole(sizes)]
    most = sum(sizes) if through_tensors else sum(map(bool, sizes))
    if count > most:
        what = "values" if through_tensors else "tensors, and this outer optimizer needs each whole"
        raise ValueError(f"num_fragments={count} is too many: use at most {most}, as there are {most} trainable {what}")
    return _cut_evenly(sizes, count) if through_tensors else _deal(sizes, count)


def _cut_evenly(sizes: Sequence[int], count: int) -> list[Fragment]:
    ends = list(itertools.accumulate(sizes))
    cuts = []
    for number in range(1, count + 1):
        nearest = min(ends, key=lambda end: abs(end * count - number * ends[-1]))
        even = number * ends[-1] // count
        cuts.append(nearest if abs(nearest - even) <= SNAP * (ends[-1] // count) else even)
    fragments: list[list[Piece]] = [[] for _ in cuts]
    for index, (size, end) in enumerate(zip(sizes, ends, strict=True)):
        first = end - size
        for start, stop in itertools.pairwise([first, *(each for each in cuts if first < each < end), end]):
            fragments[bisect.bisect_left(cuts, stop)].append(Piece(index, start - first, stop - first, size))
    return list(fragments)


def _deal(sizes: Sequence[int], count: int) -> list[Fragment]:
    """The largest tensor first, each to the fragment that is smallest so far."""
    fragments: list[list[Piece]] = [[] for _ in range(count)]
    totals = [0] * count
    for piece in sorted(whole(sizes), key=lambda each: -each.size):
        smallest = totals.index(min(totals))
        fragments[smallest].append(piece)
        totals[smallest] += piece.size
    return [sorted(each) for each in fragments]


def lay_out(
    fragments: Sequence[Fragment], tensors: Sequence[torch.Tensor], *, pinned: bool = False
) -> list[list[torch.Tensor]]:
    """Host scratch for each piece of `tensors`. The fragments share it, so it is only as large as the largest."""
    needed: Counter[torch.dtype] = Counter()
    offsets = []
    for fragment in fragments:
        taken: Counter[torch.dtype] = Counter()
        for piece in fragment:
            dtype, size = tensors[piece.parameter].dtype, piece.stop - piece.start
            offsets.append(taken[dtype])
            taken[dtype] += size + -size % ALIGNMENT
        needed |= taken
    dtypes = {tensor.dtype for tensor in tensors}
    flat = {
        dtype: pinned_empty(needed[dtype], dtype) if pinned else torch.empty(needed[dtype], dtype=dtype, device="cpu")
        for dtype in dtypes
    }
    starts = iter(offsets)

    def take(piece: Piece) -> torch.Tensor:
        like = tensors[piece.parameter]
        values = flat[like.dtype].narrow(0, next(starts), piece.stop - piece.start)
        return values.view(like.shape) if piece.is_whole else values

    return [[take(piece) for piece in fragment] for fragment in fragments]
